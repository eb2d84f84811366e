"""The scheduler alone, fed with events."""

import pytest
from support.scheduling import Tasks, ended, on_one_host, opened, scheduler_for, starts, task

from covey.model.task import ONE_CPU, ChildTask, Resources
from covey.model.verdict import Verdict
from covey.model.worker import Worker
from covey.protocol.slot import ReturnPrefetched
from covey.scheduler import messages as m
from covey.scheduler.placement import BATCH


def hosts(*capacities, **labels):
    return [
        Worker(f"w{n}", capacity, {name: [values[n]] for name, values in labels.items()}, 100 * n, is_remote=True)
        for n, capacity in enumerate(capacities)
    ]


def test_late_and_repeated_reports_are_ignored():
    scheduler, (first,) = on_one_host(Tasks(1, lambda _: {"retries": 1}), Resources(1))
    (second,) = scheduler.handle(ended(first, Verdict.FAIL))
    assert scheduler.handle(ended(first)) == []
    finish, close = scheduler.handle(ended(second))
    assert (finish.record.verdict, close) == (Verdict.FLAKY, m.EndRun(""))
    assert scheduler.handle(ended(second)) == []


def test_the_slots_that_a_packet_frees_are_filled_at_its_end():
    scheduler, running = on_one_host(Tasks(5), Resources(2))
    assert scheduler.handle(m.PacketBegan()) == []
    for start in running:
        (result,) = scheduler.handle(ended(start))
        assert (result.record.position, result.record.verdict) == (start.position, Verdict.PASS)
    assert scheduler.has_more
    assert [(start.slot, start.position) for start in scheduler.handle(m.WorkContinued())] == [(0, 2), (1, 3)]


def test_tasks_are_made_only_when_they_are_due():
    tasks = Tasks(10**7)
    assert len(on_one_host(tasks, Resources(2))[1]) == tasks.made == 2


def test_tasks_that_one_need_sets_free_are_made_one_by_one():
    tasks = Tasks(5000, needs={n: [0] for n in range(1, 5000)})
    scheduler, (build,) = on_one_host(tasks, Resources(2))
    while scheduler.has_more:
        assert scheduler.handle(m.WorkContinued()) == []
    assert len(starts(scheduler.handle(ended(build)))) == 2
    assert (tasks.made, scheduler.has_more) == (3, False)


def test_a_stop_is_obeyed_amid_skipped_tasks():
    scheduler, first = on_one_host(Tasks(10**7, lambda _: {"skip": "no"}), Resources(1))
    assert len(first) == BATCH
    assert scheduler.has_more
    assert scheduler.handle(m.StopRequested("stop"))[-1] == m.EndRun("stop")


@pytest.mark.parametrize(
    ("small", "large"),
    [(Resources(1), Resources(4)), (Resources(1, 1), Resources(1, 4)), (Resources(1, 0, 1), Resources(2, 0, 4))],
)
def test_small_tasks_do_not_starve_a_large_one(small, large):
    scheduler, order = on_one_host(Tasks(100, lambda n: {"demand": large if n == 2 else small}), Resources(4, 4, 4))
    for start in order:
        order += starts(scheduler.handle(ended(start)))
    assert [start.position for start in order[:3]] == [0, 1, 2]
    assert len(order) == 100


def test_tasks_that_wait_for_a_gpu_leave_the_cores_to_others():
    tasks = Tasks(60, lambda n: {"demand": Resources(1, 0, int(n < 50))})
    assert [start.position for start in on_one_host(tasks, Resources(3, 0, 1))[1]] == [0, 50, 51]


def starts_after_a_task_of(seconds, history):
    scheduler, (first,) = opened(Tasks(10_000), hosts(Resources(1)), expected=history)
    return len(starts(scheduler.handle(ended(first, seconds=seconds))))


@pytest.mark.parametrize(("seconds", "count"), [(0, 1 + BATCH), (0.009, 71), (0.1, 8), (1, 1)])
def test_the_shorter_a_task_was_the_more_are_prefetched(seconds, count):
    assert starts_after_a_task_of(seconds, history={}) == count


def test_prefetching_ends_at_a_task_that_the_history_says_is_long():
    assert starts_after_a_task_of(0, history={"t[n=4]": 30.0}) == 3


def test_a_slot_that_falls_idle_gets_what_another_has_prefetched():
    scheduler, (first, other) = opened(Tasks(100), hosts(Resources(1), Resources(1)))
    prefetched = starts(scheduler.handle(ended(first, seconds=0)))
    instruction = other
    while not isinstance(instruction, m.SendOrder):
        other = instruction
        instruction = scheduler.handle(ended(other))[-1]
    assert instruction == m.SendOrder(first.slot, ReturnPrefetched())
    assert len(prefetched) > 10
    (moved,) = scheduler.handle(m.TaskReturned(prefetched[-1].position))
    assert (moved.slot, moved.position) == (other.slot, prefetched[-1].position)


def test_labelled_tasks_are_prefetched_while_another_worker_has_nothing_to_do():
    tasks = Tasks(2000, lambda _: {"demand": Resources(labels=(("os", ("b",)),))})
    scheduler, (first,) = opened(tasks, hosts(Resources(1), Resources(1), os=["a", "b"]))
    while scheduler.has_more:
        assert scheduler.handle(m.WorkContinued()) == []
    packet = starts(scheduler.handle(ended(first, seconds=0)))
    assert {start.slot for start in packet} == {100}
    assert len(packet) > 200


def test_a_large_task_is_not_starved_on_many_workers():
    tasks = Tasks(500, lambda n: {"demand": Resources(4) if n == 12 else ONE_CPU})
    scheduler, order = opened(tasks, hosts(*[Resources(4)] * 3))
    for start in order:
        order += starts(scheduler.handle(ended(start)))
    assert [start.position for start in order].index(12) < 24
    assert len(order) == 500


def test_the_wait_for_a_worker_counts_neither_pauses_nor_preflights():
    scheduler, (announce,) = opened(Tasks(2), [], worker_timeout=10)
    assert announce.event.reason == "no worker has joined"
    assert scheduler.handle(m.TimePassed(9)) == scheduler.handle(m.TimePassed(99, awaits_workers=True)) == []
    scheduler.handle(m.PauseRequested(True))
    scheduler.handle(m.TimePassed(99))
    assert len(scheduler.handle(m.PauseRequested(False))) == 1
    *finishes, close = scheduler.handle(m.TimePassed(1))
    assert [instruction.record.verdict for instruction in finishes] == [Verdict.ERROR] * 2
    assert close == m.EndRun("")


def test_failures_from_before_a_restart_count_towards_the_limit():
    scheduler, (first,) = on_one_host(Tasks(9), Resources(1), max_failures=3, failures=2)
    assert scheduler.handle(ended(first, Verdict.FAIL))[-1] == m.EndRun("--max-failures 3 reached")


def test_a_run_that_is_paused_before_it_opens_starts_nothing():
    scheduler = scheduler_for(Tasks(1))
    for event in (m.WorkerAdded(Worker("host", Resources(1))), m.PauseRequested(True), m.RunOpened()):
        assert starts(scheduler.handle(event)) == []
    assert len(starts(scheduler.handle(m.PauseRequested(False)))) == 1


def test_a_parent_is_not_green_without_its_children_when_a_held_error_stops_the_run():
    scheduler, (first, _) = opened(Tasks(3), hosts(Resources(1), Resources(1)), max_failures=1)
    (parent,) = scheduler.handle(ended(first, Verdict.ERROR))
    instructions = scheduler.handle(ended(parent, children=[ChildTask(task("t[n=2]/child"))]))
    verdicts = {
        instruction.record.id: instruction.record.verdict
        for instruction in instructions
        if isinstance(instruction, m.RecordResult)
    }
    assert verdicts == {"t[n=0]": "error", "t[n=2]/child": "cancelled", "t[n=2]": "cancelled"}


def test_a_thousand_different_waits_neither_spin_nor_are_all_looked_at():
    tasks = Tasks(1000, lambda position: {"demand": Resources(1, 2000 + position)})
    scheduler, instructions = on_one_host(tasks, Resources(2, 3000))
    for position in range(1000):
        (start,) = [instruction for instruction in instructions if isinstance(instruction, m.StartAttempt)]
        assert start.position == position
        assert not scheduler.has_more
        assert tasks.made < position + 100
        instructions = scheduler.handle(ended(start))
