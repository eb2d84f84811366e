"""The dispatcher alone, fed with facts."""

import pytest
from support.scheduling import Work, assigned, ended, on_one_host, opened, starts, task

from covey.model.task import ONE_CPU, ChildTask, Resources
from covey.model.verdict import Verdict
from covey.model.worker import Worker
from covey.scheduler import messages as m
from covey.scheduler.placement import BATCH
from covey.scheduler.scheduler import Scheduler


def hosts(*capacities, **labels):
    return [
        Worker(f"w{n}", capacity, {name: [values[n]] for name, values in labels.items()}, 100 * n, is_remote=True)
        for n, capacity in enumerate(capacities)
    ]


def test_late_and_repeated_reports_are_ignored():
    dispatcher, (first,) = on_one_host(Work(1, lambda _: {"retries": 1}), Resources(1))
    (second,) = dispatcher.handle(ended(first, Verdict.FAIL))
    assert dispatcher.handle(ended(first)) == []
    finish, close = dispatcher.handle(ended(second))
    assert (finish.record.verdict, close) == (Verdict.FLAKY, m.EndRun(""))
    assert dispatcher.handle(ended(second)) == []


def test_tasks_are_made_only_when_they_are_due():
    work = Work(10**7)
    assert len(on_one_host(work, Resources(2))[1]) == work.made == 2


def test_tasks_that_one_need_sets_free_are_made_one_by_one():
    work = Work(5000, needs={n: [0] for n in range(1, 5000)})
    dispatcher, (build,) = on_one_host(work, Resources(2))
    while dispatcher.has_more:
        assert dispatcher.handle(m.Continued()) == []
    assert len(starts(dispatcher.handle(ended(build)))) == 2
    assert (work.made, dispatcher.has_more) == (3, False)


def test_a_stop_is_heard_amid_skipped_tasks():
    dispatcher, first = on_one_host(Work(10**7, lambda _: {"skip": "no"}), Resources(1))
    assert len(first) == BATCH
    assert dispatcher.has_more
    assert dispatcher.handle(m.StopRequested("stop"))[-1] == m.EndRun("stop")


@pytest.mark.parametrize(
    ("small", "large"),
    [(Resources(1), Resources(4)), (Resources(1, 1), Resources(1, 4)), (Resources(1, 0, 1), Resources(2, 0, 4))],
)
def test_small_tasks_do_not_starve_a_large_one(small, large):
    dispatcher, order = on_one_host(Work(100, lambda n: {"demand": large if n == 2 else small}), Resources(4, 4, 4))
    for start in order:
        order += starts(dispatcher.handle(ended(start)))
    assert [start.position for start in order[:3]] == [0, 1, 2] and len(order) == 100


def test_tasks_that_wait_for_a_gpu_leave_the_cores_to_others():
    work = Work(60, lambda n: {"demand": Resources(1, 0, int(n < 50))})
    assert [start.position for start in on_one_host(work, Resources(3, 0, 1))[1]] == [0, 50, 51]


def test_short_tasks_travel_in_bulk_and_long_ones_singly():
    def packet(seconds, **history):
        dispatcher, (first,) = opened(Work(10_000), hosts(Resources(1)), expected=history)
        return len(starts(dispatcher.handle(ended(first, seconds=seconds))))

    assert [packet(0), packet(0.009), packet(0.1), packet(1)] == [1 + BATCH, 71, 8, 1]
    assert packet(0, **{"t[n=4]": 30.0}) == 3


def test_a_slot_that_falls_idle_gets_what_another_has_lined_up():
    dispatcher, (first, other) = opened(Work(100), hosts(Resources(1), Resources(1)))
    line = starts(dispatcher.handle(ended(first, seconds=0)))
    while not isinstance((step := dispatcher.handle(ended(other))[-1]), m.Recall):
        other = step
    assert step.slot == first.slot and len(line) > 10
    (moved,) = dispatcher.handle(m.TaskReturned(line[-1].position))
    assert (moved.slot, moved.position) == (other.slot, line[-1].position)


def test_labelled_tasks_travel_in_bulk_while_another_worker_has_nothing_to_do():
    work = Work(2000, lambda _: {"demand": Resources(labels=(("os", ("b",)),))})
    dispatcher, (first,) = opened(work, hosts(Resources(1), Resources(1), os=["a", "b"]))
    while dispatcher.has_more:
        assert dispatcher.handle(m.Continued()) == []
    packet = starts(dispatcher.handle(ended(first, seconds=0)))
    assert {start.slot for start in packet} == {100} and len(packet) > 200


def test_a_large_task_is_not_starved_on_many_workers():
    work = Work(500, lambda n: {"demand": Resources(4) if n == 12 else ONE_CPU})
    dispatcher, order = opened(work, hosts(*[Resources(4)] * 3))
    for start in order:
        order += starts(dispatcher.handle(ended(start)))
    assert [start.position for start in order].index(12) < 24 and len(order) == 500


def test_the_wait_for_a_worker_counts_neither_pauses_nor_preflights():
    dispatcher, (announce,) = opened(Work(2), [], patience=10)
    assert announce.event.reason == "no worker has joined"
    assert dispatcher.handle(m.TimePassed(9)) == dispatcher.handle(m.TimePassed(99, awaits_workers=True)) == []
    dispatcher.handle(m.PauseRequested(True))
    dispatcher.handle(m.TimePassed(99))
    assert len(dispatcher.handle(m.PauseRequested(False))) == 1
    *finishes, close = dispatcher.handle(m.TimePassed(1))
    assert [step.record.verdict for step in finishes] == [Verdict.ERROR] * 2 and close == m.EndRun("")


def test_failures_from_before_a_restart_count_towards_the_limit():
    dispatcher, (first,) = on_one_host(Work(9), Resources(1), max_failures=3, failures=2)
    assert dispatcher.handle(ended(first, Verdict.FAIL))[-1] == m.EndRun("--max-failures 3 reached")


def test_a_run_that_is_paused_before_it_opens_starts_nothing():
    dispatcher = Scheduler(assigned(Work(1)))
    for fact in (m.WorkerAdded(Worker("host", Resources(1))), m.PauseRequested(True), m.RunOpened()):
        assert starts(dispatcher.handle(fact)) == []
    assert len(starts(dispatcher.handle(m.PauseRequested(False)))) == 1


def test_a_parent_is_not_green_without_its_children_when_a_held_error_stops_the_run():
    dispatcher, (first, _) = opened(Work(3), hosts(Resources(1), Resources(1)), max_failures=1)
    (parent,) = dispatcher.handle(ended(first, Verdict.ERROR))
    steps = dispatcher.handle(ended(parent, children=[ChildTask(task("t[n=2]/child"))]))
    verdicts = {step.record.id: step.record.verdict for step in steps if isinstance(step, m.RecordResult)}
    assert verdicts == {"t[n=0]": "error", "t[n=2]/child": "cancelled", "t[n=2]": "cancelled"}


def test_a_thousand_different_waits_neither_spin_nor_are_all_looked_at():
    work = Work(1000, lambda position: {"demand": Resources(1, 2000 + position)})
    dispatcher, steps = on_one_host(work, Resources(2, 3000))
    for position in range(1000):
        (start,) = [step for step in steps if isinstance(step, m.StartAttempt)]
        assert start.position == position and not dispatcher.has_more and work.made < position + 100
        steps = dispatcher.handle(ended(start))
