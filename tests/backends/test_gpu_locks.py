"""Runs on one host share out its GPUs."""

import pytest
from support import read_until, wait_until

pytestmark = pytest.mark.slow

HOLD = "echo $CUDA_VISIBLE_DEVICES >>log; until test -e go; do sleep 0.05; done"


def start(project, state, gpus, *options):
    project.write(f"{state}.toml", f"tasks.t = {{ run = '{HOLD}', gpus = {gpus}, timeout = 30 }}")
    return project.start("run", f"{state}.toml", "--state", state, "--gpus", "2", *options)


def holders(project):
    return (project / "log").read_text().split() if (project / "log").exists() else []


@pytest.mark.parametrize("options", [(), ("--ship",)])
def test_a_second_run_takes_the_free_gpu_and_a_third_waits(project, options):
    runs = [start(project, "one", 1), start(project, "two", 1)]
    wait_until(lambda: len(holders(project)) == 2)
    assert sorted(holders(project)) == ["0", "1"]
    project.write("third.toml", "tasks.t = { run = 'test $CUDA_VISIBLE_DEVICES = 0,1', gpus = 2, timeout = 0.9 }")
    third = project.start("run", "third.toml", "--gpus", "2", *options)
    read_until(third, b"another run has those of")
    project.write("go")
    assert [project.finish(run).status for run in (*runs, third)] == [0, 0, 0]


def test_a_task_that_waits_for_a_gpu_can_be_stopped_and_a_killed_run_frees_its_own(project):
    first = start(project, "one", 2)
    wait_until(lambda: holders(project))
    stopped = start(project, "two", 1)
    read_until(stopped, b"another run has those of")
    stopped.terminate()
    assert "1 cancelled" in project.finish(stopped).out
    first.kill()
    project.finish(first)
    wait_until(lambda: not project.processes("sleep"))
    project.write("go")
    assert project.finish(start(project, "three", 2)).status == 0


def test_many_tasks_of_two_runs_never_share_a_gpu(project):
    task = "mkdir gpu$CUDA_VISIBLE_DEVICES; sleep 0.0{n}; rmdir gpu$CUDA_VISIBLE_DEVICES"
    project.suite(f"axes.n.range = [1, 30]\ntasks.t = {{ run = '{task}', gpus = 1 }}")
    runs = [project.start("run", "--gpus", "3", "-j3", "--state", state) for state in "ab"]
    assert [project.finish(run).status for run in runs] == [0, 0]
