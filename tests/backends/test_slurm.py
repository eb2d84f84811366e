"""`--on slurm` and the recipes of examples/slurm, under a real Slurm whose two nodes are network namespaces."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support import REPOSITORY, read_entries, require, require_modules, wait_until
from support.clusters import Network

pytestmark = pytest.mark.slow

CONFIGURATION = """
ClusterName=test
SlurmctldHost=a({a})
SlurmUser=root
AuthInfo=socket={own}/munge.socket
StateSaveLocation={own}
SlurmdSpoolDir={own}/spool-%n
SlurmctldPidFile={own}/controller.pid
SlurmdPidFile={own}/%n.pid
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
ReturnToService=2
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
KillWait=5
NodeName=a NodeAddr={a} CPUs=2
NodeName=b NodeAddr={b} CPUs=2
PartitionName=all Nodes=a,b Default=YES
"""


@pytest.fixture
def slurm(project, tmp_path_factory, monkeypatch):
    """Yields the words before a command that runs on the first node."""
    require("slurmctld", "slurmd", "sbatch", "munged")
    require_modules("distributed", "cryptography", "mpi4py", "dask_jobqueue")
    own = tmp_path_factory.mktemp("slurm")
    monkeypatch.setenv("SLURM_CONF", str(own / "slurm.conf"))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    with Network("a", "b") as network:
        (own / "slurm.conf").write_text(CONFIGURATION.format(own=own, **network.addresses))
        (own / "hosts").write_text("".join(f"{address} {host}\n" for host, address in network.addresses.items()))
        (own / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # which, unused, touches no control group
        (own / "key").write_bytes(os.urandom(128))

        def on(host):
            return [*network.on(host), "sh", "-ec", 'mount --bind "$0" /etc/hosts; exec "$@"', own / "hosts"]

        files = [f"--{option}={own}/munge.{option}" for option in ("socket", "pid-file", "seed-file")]
        daemons = [subprocess.Popen([*on("a"), "munged", "-Ff", f"--key-file={own}/key", *files])]
        try:
            wait_until((own / "munge.socket").exists)
            for host, daemon in (("a", "slurmctld"), ("a", "slurmd"), ("b", "slurmd")):
                daemons.append(subprocess.Popen([*on(host), daemon, "-D"]))
            wait_until(lambda: subprocess.run([*on("a"), "sinfo", "-ho%t"], capture_output=True).stdout == b"idle\n")
            yield on("a")
        finally:
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait(30)


@pytest.mark.parametrize("recipe", ["mpi", "dask"])
def test_a_recipe_runs_on_both_nodes_and_can_be_cancelled_and_resumed(project, slurm, recipe):
    project.suite("""
        axes.n.range = [1, 40]
        tasks.t.run = '''echo $(uname -n)${PMI_RANK:-} >>log
        [ {n} -lt 30 ] || [ -e go ] || sleep 999; sleep 0.5; [ {n} != 3 ]'''
    """)
    submit = [*slurm, "sbatch", "--wait", "-N2", REPOSITORY / f"examples/slurm/{recipe}.sbatch", "--json", "r.jsonl"]
    with subprocess.Popen(submit) as sbatch:
        project.wait_for("sleep", 1)
        wait_until(lambda: "28 pass" in project.covey("status").out)
        subprocess.run([*slurm, "scancel", "1"], check=True)
        sbatch.wait(90)
    # sbatch returns once the job is marked as cancelled, but it stays in the queue until its processes have ended.
    wait_until(lambda: not subprocess.run([*slurm, "squeue", "-h"], capture_output=True, check=True).stdout)
    verdicts = [entry["verdict"] for entry in read_entries("r.jsonl").values()]
    assert verdicts == ["pass", "pass", "fail", *["pass"] * 26, *["cancelled"] * 11]
    assert {*project.log()} == {"a", "b"}
    project.write("go")
    assert subprocess.run([*submit, "--resume"], timeout=120).returncode == 1
    assert len(project.log()) == 11


@pytest.fixture
def queue(project, slurm):
    """Sends the project's runs to Slurm, and yields a function that lists the jobs' states. None may be left."""

    def states():
        return subprocess.run([*slurm, "squeue", "-ho%t"], capture_output=True, text=True, check=True).stdout.split()

    project.launcher = slurm
    project.run_options = ["--on", "slurm"]
    yield states
    wait_until(lambda: not states())


def test_jobs_come_with_the_backlog_and_go_when_they_are_idle(project, queue, monkeypatch):
    monkeypatch.setenv("COVEY_SILENCE", "8")
    process = project.suite("""
        axes.n.range = [1, 6]
        tasks.wide.run = "echo {n}$(uname -n) >>log; until test -e first; do sleep 0.1; done"
        tasks.last = { run = "touch began; until test -e second; do sleep 0.1; done", needs = "wide" }
    """).start_run("--max-workers", "2", "-j2")
    wait_until(lambda: (project / "log").exists() and len((project / "log").read_text().split()) == 4, 90)
    assert queue() == ["R", "R"]
    project.write("first")
    wait_until(lambda: (project / "began").exists() and queue() == ["R"])
    project.write("second")
    outcome = project.finish(process)
    assert outcome.status == 0
    assert "warning" not in outcome.out
    assert {word[1] for word in project.log()} == {"a", "b"}


def test_a_rejected_job_stops_the_run_with_slurms_message(project, queue):
    outcome = project.suite("tasks.t.run = 'true'").run("--batch-option=--partition=none")
    assert outcome.status == 3
    assert "slurm has rejected the job: sbatch: error: invalid partition specified: none" in outcome.err


def test_a_job_that_no_node_could_take_stops_the_run(project, queue):
    outcome = project.suite("tasks.t.run = 'true'").run("-j8")
    assert outcome.status == 3
    assert "never start a job with 8 cores" in outcome.err


def test_jobs_that_give_no_worker_stop_the_run_with_their_output(project, queue, monkeypatch):
    monkeypatch.setenv("DASK_JOBQUEUE__SLURM__JOB_SCRIPT_PROLOGUE", "['echo no such module; exit 1']")
    outcome = project.suite("tasks.t.run = 'true'").run()
    assert outcome.status == 3
    assert re.search("3 jobs in a row gave no worker; job .* had joined: no such module", outcome.err)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_job_outlasts_covey(project, queue, number):
    process = project.suite("axes.n.range = [1, 9]\ntasks.t.run = 'sleep 999; : {n}'").start_run("-j2")
    project.wait_for("sleep", 4)
    assert sorted(queue()) == ["PD", "PD", "R", "R"]
    process.send_signal(number)
    project.finish(process)
    wait_until(lambda: not queue(), 20)


def test_a_lost_node_loses_no_result(project, queue):
    process = project.suite("tasks.t.run = 'test -e second || { touch second; sleep 999; }'").start_run()
    (sleep,) = project.wait_for("sleep")
    step = next(each for each in sleep.parents() if each.name() == "slurmstepd")
    # The worker dies before its task, or it could report the task's death as a failure.
    for each in step.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            each.kill()
    outcome = project.finish(process)
    assert (outcome.only["verdict"], outcome.only["attempts"]) == ("pass", 2)


def test_a_task_is_not_started_in_a_job_that_would_end_first(project, queue, slurm):
    suite = "tasks.first.run = 'test -e now && sleep 35 || :'\n"
    suite += "tasks.long = { run = 'echo $SLURM_JOB_ID >>log; test -e now || sleep 25', needs = 'first' }"
    assert project.suite(suite).covey("run").status == 0
    project.log()
    project.write("now")
    outcome = project.run("--batch-option=--time=1")
    assert (outcome.status, outcome.entries["long"]["attempts"]) == (0, 1)
    assert outcome.entries["long"]["worker"] != outcome.entries["first"]["worker"]


def test_a_jobs_time_limit_loses_no_result(project, queue, slurm):
    process = project.suite("tasks.t.run = 'test -e second || { touch second; sleep 999; }'").start_run()
    project.wait_for("sleep")
    subprocess.run([*slurm, "scontrol", "update", "JobId=1", "EndTime=now+1"], check=True)
    outcome = project.finish(process)
    assert (outcome.only["verdict"], outcome.only["attempts"]) == ("pass", 2)
