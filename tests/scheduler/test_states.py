"""The states of a task, and the check that they agree with the scheduler's containers."""

import re

import pytest
from support import REPOSITORY
from support.scheduling import Tasks, ended, on_one_host, opened, starts, task

from covey.model.task import ChildTask, Resources
from covey.model.verdict import Verdict
from covey.model.worker import Worker
from covey.scheduler import messages as m
from covey.scheduler.tasks import TRANSITIONS, TaskState


def states(scheduler, size):
    return [scheduler.table.state(position).name for position in range(size)]


def busy_scheduler():
    """Returns a scheduler with a task in each of four states, and the start of the one that runs."""
    tasks = Tasks(4, lambda position: {"demand": Resources(1, 1, gpus=int(position == 3))}, needs={1: [0]})
    scheduler, instructions = on_one_host(tasks, Resources(2, 1), worker_timeout=5)
    return scheduler, *starts(instructions)


def test_each_task_has_the_state_of_what_it_waits_for():
    scheduler, _ = busy_scheduler()
    assert states(scheduler, 4) == ["RUNNING", "WAITING_ON_NEEDS", "QUEUED", "UNSCHEDULABLE"]


def test_a_task_whose_turn_comes_during_its_pause_is_paused():
    scheduler, first = busy_scheduler()
    scheduler.handle(m.PauseRequested(True, [1]))
    scheduler.handle(ended(first))
    assert states(scheduler, 3) == ["DONE", "PAUSED", "RUNNING"]


def test_a_parent_waits_on_its_children():
    scheduler, (first,) = on_one_host(Tasks(2), Resources(1))
    scheduler.handle(ended(first, children=[ChildTask(task("t[n=0]/a")), ChildTask(task("t[n=0]/b"))]))
    assert states(scheduler, 4) == ["WAITING_ON_CHILDREN", "NEW", "RUNNING", "READY"]


def test_an_error_on_one_of_several_workers_is_held_for_a_moment():
    workers = [Worker(f"w{n}", Resources(1), first_slot=n, is_remote=True) for n in range(2)]
    scheduler, (first, _) = opened(Tasks(2), workers)
    scheduler.handle(ended(first, Verdict.ERROR))
    assert states(scheduler, 1) == ["ERROR_HELD"]
    scheduler.handle(m.TimePassed(1))
    assert states(scheduler, 1) == ["DONE"]


def test_a_transition_that_is_not_in_the_table_is_refused():
    scheduler, first = busy_scheduler()
    scheduler.handle(ended(first))
    with pytest.raises(AssertionError, match=r"t\[n=0\] cannot go from DONE to DONE"):
        scheduler.table.finish(0, Verdict.PASS)


@pytest.mark.parametrize(
    "damage",
    [
        lambda scheduler: scheduler.table.queues.clear(),
        lambda scheduler: scheduler.table.waiting_on_needs.clear(),
        lambda scheduler: scheduler.table.unschedulable.clear(),
        lambda scheduler: scheduler.table.ready.append(0),
        lambda scheduler: scheduler.cluster.release(scheduler.table.running[0].allocation),
    ],
)
def test_validate_finds_a_lost_task_a_doubled_one_and_a_doubled_resource(damage):
    scheduler, _ = busy_scheduler()
    scheduler.validate()
    damage(scheduler)
    with pytest.raises(AssertionError):
        scheduler.validate()


def test_the_manual_has_the_table_of_transitions():
    rows = re.findall(r"(?m)^\| `([A-Z_]+)` \|.*\|(.*)\|$", (REPOSITORY / "docs/architecture.md").read_text())
    documented = {
        TaskState[state]: {TaskState[name] for name in re.findall("`([A-Z_]+)`", after)} for state, after in rows
    }
    assert documented == TRANSITIONS
