"""The line that reproduces a task, run for each kind of task."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import mpiexec, require, wait_until

import covey

pytestmark = pytest.mark.slow


def pasted(project, id, *options):
    """Runs the line in a folder that has another suite, and returns its exit status and output."""
    shown = project.covey("show", id, *options).out
    (line,) = [line.removeprefix("reproduce: ") for line in shown.splitlines() if line.startswith("reproduce: ")]
    elsewhere = project.write("elsewhere/covey.toml", "tasks.t.run = 'true'").parent
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run(
        ["sh", "-c", line], cwd=elsewhere, env=environment, capture_output=True, text=True, timeout=120
    )
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize(
    "fields",
    [
        "run = 'cat; exit 3'\nstdin = '{needs.gen}/in'",
        "run = 'cat; exit 3'\nstdin = ['{needs.gen}/absent', '{needs.gen}/in', '/dev/null']",
        "run = 'cat; exit 3'\nstdin = '{shared}/in'\nneeds = 'gen'",
        "run = '{ cat {needs.gen}/in; exit 3; } | cat'\npipefail = true",
        "run = ['./a=b']\nenv.SAID = 'hello'",
        "run = 'echo n 1 >>$COVEY_METRICS; echo hello; exit 3'",
        "run = 'test {device.name}{cpus}{slot} = host10; echo hello; exit 3'",
    ],
)
def test_the_line_runs_a_task_of_this_host_again(project, fields):
    project.write("a=b", "#!/bin/sh\necho $SAID; exit 3", executable=True)
    project.suite(f"tasks.gen.run = 'echo hello | tee {{shared}}/in >{{out}}/in'\n[tasks.t]\n{fields}")
    assert project.run("-j1").entries["t"]["exit_status"] == 3
    assert pasted(project, "t") == (3, "hello\n")


def test_the_line_runs_the_child_of_an_ad_hoc_task(project):
    project.write("lines", '{"name": "c", "run": "cat {needs.parent}/f; exit 3"}')
    project.run("-a", "v=hello", "--", "echo {v} >{out}/f; cat lines >{children}")
    assert pasted(project, "cmd[v=hello]/c") == (3, "hello\n")


KINDS = {
    "gang": "gang.size = 3",
    "device": "device = 'd'\n[devices.d]\nkind = 'command'\nprefix = ['env']\nshell = true",
    "service": "services = 's'\n[services.s]\nrun = 'echo up; sleep 99'\nready = 'up'",
}


def other_suite(project, kind):
    axes = "axes.v = { values = ['usual', 'ra,re'], default = 'usual' }"
    project.write("sub/other.toml", f"{axes}\n[tasks.t]\nrun = 'echo said {{v}} on $WHERE; exit 3'\n{KINDS[kind]}")
    return ["sub/other.toml", "-s", "v=ra\\,re"]


@pytest.mark.parametrize("kind", KINDS)
def test_the_line_calls_covey_for_what_only_covey_can_start(project, kind):
    assert project.run(*other_suite(project, kind), "-j3", "--state", "state").status == 1
    status, output = pasted(project, "t[v=ra%2Cre]", "--state", "state")
    assert status == 1
    assert "said ra,re" in output


@pytest.mark.parametrize("kind", ["gang", "device"])
def test_it_runs_on_the_same_cluster(project, cluster, kind):
    cluster.workers("a", options=["-j3"], WHERE="the cluster")
    assert (
        project.run(*other_suite(project, kind), "--on", os.path.relpath(cluster.join), "--state", "state").status == 1
    )
    status, output = pasted(project, "t[v=ra%2Cre]", "--state", "state")
    assert status == 1
    assert "said ra,re on the cluster" in output


def test_it_runs_under_mpi_again(project):
    project.launcher = mpiexec(3)
    project.suite("[tasks.t]\nrun = 'echo of {gang.size}; exit 3'\ngang.size = 'all'")
    assert project.run("--on", "mpi", "-j1").status == 1
    status, output = pasted(project, "t")
    assert status == 1
    assert "of 2" in output


def test_it_runs_on_the_same_server(project, server):
    assert project.run("--on", server.url, *other_suite(project, "service")).status == 1
    status, output = pasted(project, "t[v=ra%2Cre]", "--on", server.url)
    assert status == 1
    assert "said ra,re" in output
    assert "Run 2" in output


def test_the_line_runs_a_gang_that_an_ad_hoc_task_has_added(project):
    project.write("lines", '{"name": "c", "run": "echo said {v}; exit 3", "gang": {"size": 2}}')
    project.run("-j2", "-a", "v=a b,c", "--", "cat lines >{children} # {v}")
    status, output = pasted(project, "cmd[v=a b]/c")
    assert status == 1
    assert "said a b" in output
    assert "said c" not in output


def test_a_suite_that_was_built_in_python_says_what_to_call(project):
    covey.run(covey.Suite().task("t", run="false", gang={"size": 1}))
    assert pasted(project, "t") == (
        1,
        "its suite was built in Python; call covey.run(suite, match='t', cache=False) there\n",
    )


def test_the_line_runs_a_task_whose_worker_was_lost(project, cluster):
    require("sleep")
    (worker,) = cluster.workers("a", options=["-j1"])
    project.suite(
        "[tasks.t]\nrerun = false\nrun = 'test -e {root}/again || sleep 99; touch {shared}/f; echo {shared} {cpus}'"
    )
    process = project.start_run("--on", cluster.join)
    project.wait_for("sleep")
    worker.kill()
    assert project.finish(process).verdicts == {"t": "error"}
    wait_until(lambda: not project.processes("sleep"))
    project.write("again")
    assert pasted(project, "t") == (0, f"{project / '.covey/shared'} 1\n")
