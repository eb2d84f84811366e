"""What covey inherits from its caller: the locale, signal handlers, and a limit on processes."""

import os
import random
import subprocess
import sys

import pytest
from support import missing, mpiexec, require, wait_until


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("value", ["C", "POSIX", "", "no_SUCH.locale", "C.UTF-8", None])
def test_lc_ctype_reaches_tasks_as_it_was_given(project, monkeypatch, value):
    for name in ("LC_ALL", "LC_CTYPE", "LANG"):
        monkeypatch.delenv(name, raising=False)
    if value is not None:
        monkeypatch.setenv("LC_CTYPE", value)
    project.suite('axes.v.command = "echo is${LC_CTYPE-unset}"\ntasks.t.run = "echo {v} is${LC_CTYPE-unset}"')
    expected = f"is{'unset' if value is None else value}"
    project.run("--ship")
    assert project.stdout("t*").decode().split() == [expected, expected]
    python("import covey; covey.run('covey.toml')")
    assert project.stdout("t*").decode().split() == [expected, expected]


CALLER = """
import contextlib, os, signal, threading, covey
def reap(*_):
    with contextlib.suppress(ChildProcessError):
        os.waitpid(-1, os.WNOHANG)
signal.signal(signal.SIGCHLD, {handler})
if {has_thread}:
    threading.Thread(target=threading.Event().wait, daemon=True).start()
try:
    print({call})
except covey.CoveyError as error:
    print(error)
"""


@pytest.mark.parametrize("has_thread", [False, True])
@pytest.mark.parametrize("handler", ["signal.SIG_IGN", "reap"])
def test_the_status_of_an_axis_command_survives_the_callers_way_with_sigchld(project, handler, has_thread):
    project.suite('axes.n.command = "echo a; exit 4"\ntasks.t.run = "true {n}"')
    out = python(CALLER.format(handler=handler, has_thread=has_thread, call="covey.run('covey.toml')"))
    assert out.endswith("the command failed with exit status 4\n")


def test_the_statuses_of_tasks_and_of_a_drivers_program_survive_an_ignored_sigchld(project, monkeypatch):
    project.write("bin/adb", "#!/bin/sh\necho 'S1 device'; exit 5", executable=True)
    monkeypatch.setenv("PATH", f"{project / 'bin'}:{os.environ['PATH']}")
    project.suite('tasks.host.run = "exit 3"\ntasks.phone = { run = "true", device = "android" }')
    call = "[result.reason for result in covey.run('covey.toml').results()]"
    out = python(CALLER.format(handler="signal.SIG_IGN", has_thread=False, call=call))
    assert "exit status 3" in out
    assert "adb ended with exit status 5" in out


@pytest.mark.slow
def test_a_task_under_a_launcher_can_be_an_mpi_program(project):
    project.launcher = mpiexec(1)
    assert project.run("--", sys.executable, "-c", "from mpi4py import MPI").status == 0


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--ship"], ["--on", "dask"]], ids=["local", "ship", "dask"])
def test_a_low_limit_on_processes_gives_a_clear_end(project, options):
    require("setpriv", "prlimit")
    if os.geteuid():
        missing("root, to become a user who has no other processes")
    project.suite("""
        axes.n.command = "echo 1; echo 2; echo 3"
        services.s = { run = ["sh", "-c", "echo up; exec sleep 99"], ready = "up" }
        tasks.t = { run = ["sleep", "0.0{n}"], services = "s" }
    """)
    user = random.randrange(40_000, 60_000)
    rights = "+dac_override,+dac_read_search"
    become = ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups", f"--inh-caps={rights}"]
    become.append(f"--ambient-caps={rights}")
    for limit in range(1, 100):
        launcher = [*become, "prlimit", f"--nproc={limit}"]
        outcome = project.covey("run", "-j2", "--wait=1", "--state", f"state-{limit}", *options, launcher=launcher)
        assert "Traceback" not in outcome.err, (limit, outcome)
        wait_until(lambda: not project.processes())
        if outcome.status == 0:
            break
        assert outcome.status in (1, 3), (limit, outcome)
        assert "the limit on processes is reached" in outcome.out + outcome.err, (limit, outcome)
    assert outcome.status == 0
    assert limit > 3
