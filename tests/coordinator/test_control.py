"""pause, unpause, stop and status from another process."""

import os
import tempfile
import time

import pytest
from support import missing, wait_until

import covey

SUITE = """
    axes.n = [1, 2]
    [tasks]
    slow = { run = "touch up{n}; until test -e go; do sleep 0.05; done", timeout = 600 }
    after = { run = "true", needs = "slow", over = "n" }
    wide = { run = "true", cpus = 2 }
    group = { needs = "slow" }
"""


@pytest.fixture
def running(project):
    """The process of a run whose two slow tasks have started. It is stopped if the test leaves it running."""
    process = project.suite(SUITE).start_run("-j3")
    wait_until(lambda: (project / "up1").exists() and (project / "up2").exists())
    yield process
    if process.returncode is None:
        process.terminate()
        project.finish(process)


def states(**options):
    return {task.id: task.state for task in covey.status(**options).tasks}


def frozen(project):
    return sum(process.status() == "stopped" for process in project.processes("sh"))


def test_status_says_what_runs_and_why_the_rest_wait(project, running):
    lines = project.covey("status").out.splitlines()
    assert [line.partition(" (")[0] for line in lines] == [
        "running  slow[n=1]",
        "running  slow[n=2]",
        "waiting  after[n=1]: needs slow[n=1]",
        "waiting  after[n=2]: needs slow[n=2]",
        "waiting  wide: waits for 2 cpus",
        "waiting  group: needs slow[n=1] and 1 more",
        "Run 1 is running: no result yet; 6 to go",
    ]


def test_a_pattern_that_matches_no_unfinished_task_is_refused(project, running):
    assert "matches no unfinished task" in project.refusal("pause", "-k", "x")


def test_stop_returns_once_every_task_is_cancelled(project, running):
    assert project.covey("stop").status == 0
    assert covey.open_run().counts == {"cancelled": 6}
    assert project.finish(running).status == 1


def test_a_stopped_run_is_over_and_cannot_be_paused(project, running):
    project.covey("stop")
    project.finish(running)
    assert "Run 1 is over" in project.covey("status").out
    assert "nothing to pause" in project.refusal("pause")


@pytest.mark.slow
def test_pause_freezes_processes_and_timeouts(project):
    process = project.start_run("--timeout", "3", "-j1", "-a", "n=1,2", "--", "until test -e go; do sleep 0.05; done")
    project.wait_for("sh")
    covey.pause()  # a command could take the whole timeout to start
    wait_until(lambda: frozen(project))
    project.write("go")
    time.sleep(3)  # the task's whole timeout
    assert set(states().values()) == {"paused"}
    project.covey("unpause")
    assert project.finish(process).status == 0


def test_a_paused_run_is_unpaused_only_as_a_whole(project, running):
    covey.pause()
    assert "without -k" in project.refusal("unpause", "-k", "*")
    covey.unpause()


def test_one_task_is_paused_while_the_rest_go_on(project, running):
    project.covey("pause", "-k", "slow[n=1]")
    wait_until(lambda: frozen(project))
    project.write("go")
    wait_until(lambda: states() == {"slow[n=1]": "paused", "after[n=1]": "waiting", "group": "waiting"})
    project.covey("unpause", "-k", "slow*")
    assert project.finish(running).status == 0


def test_one_task_is_stopped_and_resumed_later(project, running):
    project.covey("stop", "-k", "slow[n=1]")
    project.write("go")
    verdicts = project.finish(running).verdicts
    assert list(verdicts.values()) == ["cancelled", "pass", "blocked", "pass", "pass", "blocked"]
    assert project.run("--resume").status == 0


def test_a_group_stands_for_its_members(project, running):
    assert project.covey("stop", "-k", "group").out == "Stopping 3 tasks of run 1\n"
    assert list(project.finish(running).verdicts.values()).count("cancelled") == 3


def test_a_parent_stands_for_its_children(project):
    project.write("lines", "\n".join(f'{{"name": "{n}", "run": "sleep 99"}}' for n in range(3)))
    process = project.suite("tasks.t.run = 'cat lines >{children}'").start_run("-j2")
    sleeps = project.wait_for("sleep", 2)
    covey.pause(match="t")
    wait_until(lambda: all(sleep.status() == "stopped" for sleep in sleeps))
    assert states() == {"t/0": "paused", "t/1": "paused", "t/2": "paused", "t": "waiting"}
    covey.stop(match="t")
    assert project.finish(process).verdicts == dict.fromkeys(["t", "t/0", "t/1", "t/2"], "cancelled")


def test_with_several_runs_one_must_be_named(project, running):
    other = project.start("run", "--", "sleep", "999")
    wait_until(lambda: len(covey.list_runs()) == 2)
    assert "name one of 1, 2" in project.refusal("stop")
    for number, process in ((2, other), (1, running)):
        covey.stop(number, at_once=True)
        assert project.finish(process).status == 1


def test_a_running_run_cannot_be_removed(project, running):
    assert "still running" in project.refusal("rm", "1")


def test_only_the_owner_can_stop_a_run(project):
    if os.geteuid():
        missing("root, to be another user")
    with tempfile.TemporaryDirectory(dir="/tmp") as state:
        os.chmod(state, 0o777)
        process = project.start("run", "--state", state, "--", "sleep", "99", umask=0)
        project.wait_for("sleep")
        assert covey.status(state=state).unfinished == 1
        os.seteuid(65534)
        try:
            with pytest.raises(covey.InputError, match="only its owner"):
                covey.stop(state=state)
        finally:
            os.seteuid(0)
        assert covey.stop(state=state).unfinished == 1
        project.finish(process)
