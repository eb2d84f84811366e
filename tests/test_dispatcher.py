"""The dispatcher alone, fed with facts."""

import pytest

from covey.dispatch import messages as m
from covey.dispatch.dispatcher import Dispatcher
from covey.dispatch.starter import BATCH
from covey.model.attempt import Attempt
from covey.model.command import Command
from covey.model.matrix import Matrix, Span
from covey.model.task import ONE_CPU, Check, Demand, Task
from covey.model.verdict import Verdict
from covey.model.worker import Worker


def task(id, group=False, **fields):
    return Task(id, Command(b"/", [] if group else [b"x"]), Check(), **fields)


class Work:
    def __init__(self, size, make=lambda position: {}, needs=None):
        self.matrix, self.make, self.edges, self.made = Matrix({"t": Span("n", 0, size)}), make, needs or {}, 0

    def task(self, position):
        self.made += 1
        return task(f"t[n={position}]", **self.make(position))

    def needs(self, position):
        return self.edges.get(position, ())


def submitted(work, run=1):
    return m.Submitted(run, work, iter(work.matrix.positions()))


def ended(start, verdict=Verdict.PASS, children=(), seconds=1):
    attempt = Attempt(start.attempt, verdict, slot=start.slot, seconds=seconds)
    return m.AttemptEnded(start.run, start.position, attempt, children)


def on_one_host(capacity):
    dispatcher = Dispatcher()
    dispatcher.handle(m.Joined(Worker("host", capacity)))
    return dispatcher


def starts(steps):
    return [step for step in steps if isinstance(step, m.Start)]


def test_late_and_repeated_reports_are_ignored():
    dispatcher = on_one_host(Demand(1))
    (first,) = dispatcher.handle(submitted(Work(1, lambda _: {"retries": 1})))
    (second,) = dispatcher.handle(ended(first, Verdict.FAIL))
    assert dispatcher.handle(ended(first)) == []
    finish, close = dispatcher.handle(ended(second))
    assert (finish.record.verdict, close) == (Verdict.FLAKY, m.Close(1, ""))
    assert dispatcher.handle(ended(second)) == []


def test_tasks_are_made_only_when_they_are_due():
    work = Work(10**7)
    assert len(on_one_host(Demand(2)).handle(submitted(work))) == work.made == 2


def test_tasks_that_one_need_sets_free_are_made_one_by_one():
    work, dispatcher = Work(5000, needs={n: [0] for n in range(1, 5000)}), on_one_host(Demand(2))
    (build,) = dispatcher.handle(submitted(work))
    while dispatcher.has_more:
        assert dispatcher.handle(m.Nudged()) == []
    assert len(starts(dispatcher.handle(ended(build)))) == 2
    assert (work.made, dispatcher.has_more) == (3, False)


def test_a_stop_is_heard_amid_skipped_tasks():
    dispatcher = on_one_host(Demand(1))
    assert len(dispatcher.handle(submitted(Work(10**7, lambda _: {"skip": "no"})))) == BATCH
    assert dispatcher.has_more
    assert dispatcher.handle(m.StopAsked(1, "stop"))[-1] == m.Close(1, "stop")


@pytest.mark.parametrize(
    ("small", "large"), [(Demand(1), Demand(4)), (Demand(1, 1), Demand(1, 4)), (Demand(1, 0, 1), Demand(2, 0, 4))]
)
def test_small_tasks_do_not_starve_a_large_one(small, large):
    dispatcher = on_one_host(Demand(4, 4, 4))
    order = starts(dispatcher.handle(submitted(Work(100, lambda n: {"demand": large if n == 2 else small}))))
    for start in order:
        order += starts(dispatcher.handle(ended(start)))
    assert [start.position for start in order[:3]] == [0, 1, 2] and len(order) == 100


def test_tasks_that_wait_for_a_gpu_leave_the_cores_to_others():
    work = Work(60, lambda n: {"demand": Demand(1, 0, int(n < 50))})
    assert [start.position for start in on_one_host(Demand(3, 0, 1)).handle(submitted(work))] == [0, 50, 51]


def on_hosts(*capacities, **labels):
    dispatcher = Dispatcher()
    for number, capacity in enumerate(capacities):
        own = {name: [values[number]] for name, values in labels.items()}
        dispatcher.handle(m.Joined(Worker(f"w{number}", capacity, own, 100 * number, is_remote=True)))
    return dispatcher


def test_short_tasks_travel_in_bulk_and_long_ones_singly():
    def packet(seconds, **history):
        dispatcher = on_hosts(Demand(1))
        work = Work(10_000)
        (first,) = dispatcher.handle(m.Submitted(1, work, iter(range(10_000)), expected=history))
        return len(starts(dispatcher.handle(ended(first, seconds=seconds))))

    assert [packet(0), packet(0.009), packet(0.1), packet(1)] == [1 + BATCH, 71, 8, 1]
    assert packet(0, **{"t[n=4]": 30.0}) == 3


def test_a_slot_that_falls_idle_gets_what_another_has_lined_up():
    dispatcher = on_hosts(Demand(1), Demand(1))
    first, other = dispatcher.handle(submitted(Work(100)))
    line = starts(dispatcher.handle(ended(first, seconds=0)))
    while not isinstance((step := dispatcher.handle(ended(other))[-1]), m.Recall):
        other = step
    assert step.slot == first.slot and len(line) > 10
    (moved,) = dispatcher.handle(m.Returned(1, line[-1].position))
    assert (moved.slot, moved.position) == (other.slot, line[-1].position)


def test_labelled_tasks_travel_in_bulk_while_another_worker_has_nothing_to_do():
    dispatcher = on_hosts(Demand(1), Demand(1), os=["a", "b"])
    (first,) = dispatcher.handle(submitted(Work(2000, lambda _: {"demand": Demand(labels=(("os", ("b",)),))})))
    while dispatcher.has_more:
        assert dispatcher.handle(m.Nudged()) == []
    packet = starts(dispatcher.handle(ended(first, seconds=0)))
    assert {start.slot for start in packet} == {100} and len(packet) > 200


def test_a_large_task_is_not_starved_on_many_workers():
    dispatcher = on_hosts(*[Demand(4)] * 3)
    order = starts(dispatcher.handle(submitted(Work(500, lambda n: {"demand": Demand(4) if n == 12 else ONE_CPU}))))
    for start in order:
        order += starts(dispatcher.handle(ended(start)))
    assert [start.position for start in order].index(12) < 24 and len(order) == 500


def test_the_wait_for_a_worker_counts_neither_pauses_nor_preflights():
    dispatcher = on_hosts()
    (announce,) = dispatcher.handle(m.Submitted(1, Work(2), iter(range(2)), patience=10))
    assert announce.event.reason == "no worker has joined"
    assert dispatcher.handle(m.Ticked(9)) == dispatcher.handle(m.Ticked(99, awaits_workers=True)) == []
    dispatcher.handle(m.PauseAsked(1, True))
    dispatcher.handle(m.Ticked(99))
    assert len(dispatcher.handle(m.PauseAsked(1, False))) == 1
    *finishes, close = dispatcher.handle(m.Ticked(1))
    assert [step.record.verdict for step in finishes] == [Verdict.ERROR] * 2 and close == m.Close(1, "")
