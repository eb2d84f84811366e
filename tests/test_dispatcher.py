"""The dispatcher alone, fed with facts."""

from hypothesis import given
from hypothesis import strategies as st

from covey.dispatch import messages as m
from covey.dispatch.dispatcher import BATCH, Dispatcher
from covey.model.attempt import Attempt
from covey.model.task import Check, Command, Task
from covey.model.verdict import Verdict


def tasks(count, **fields):
    return ((n, Task(f"t{n}", Command(b"/"), Check(), **fields)) for n in range(count))


def ended(start, verdict):
    return m.AttemptEnded(start.run, start.position, Attempt(start.attempt, verdict))


def test_late_and_repeated_reports_are_ignored():
    dispatcher = Dispatcher(1)
    (first,) = dispatcher.handle(m.Submitted(1, tasks(1, retries=1)))
    (second,) = dispatcher.handle(ended(first, Verdict.FAIL))
    assert dispatcher.handle(ended(first, Verdict.PASS)) == []
    finish, close = dispatcher.handle(ended(second, Verdict.PASS))
    assert (finish.record.verdict, close) == (Verdict.FLAKY, m.Close(1, ""))
    assert dispatcher.handle(ended(second, Verdict.PASS)) == []


def test_tasks_are_made_only_when_they_are_due():
    stream = tasks(10**9)
    assert len(Dispatcher(2).handle(m.Submitted(1, stream))) == 2
    assert next(stream)[0] == 2


def test_a_stop_is_heard_amid_skipped_tasks():
    dispatcher = Dispatcher(1)
    assert len(dispatcher.handle(m.Submitted(1, tasks(10**9, skip="no")))) == BATCH
    assert dispatcher.has_more
    assert dispatcher.handle(m.StopAsked(1, "stop"))[-1] == m.Close(1, "stop")


@given(st.randoms(use_true_random=False), st.integers(1, 3))
def test_each_started_task_of_several_runs_gets_one_result(random, slots):
    dispatcher, busy, started, finished, closed, stopped = Dispatcher(slots), {}, set(), [], {}, set()

    def feed(fact):
        for step in dispatcher.handle(fact):
            if isinstance(step, m.Start):
                assert step.slot < slots and step.slot not in busy and step.run not in stopped
                busy[step.slot] = step
                started.add((step.run, step.position))
            elif isinstance(step, m.Finish):
                finished.append((step.run, step.record.position))
            elif isinstance(step, m.Close):
                closed[step.run] = step.stop_reason

    for run in (1, 2):
        feed(m.Submitted(run, tasks(5, retries=1), random.choice([None, 2])))
    while len(closed) < 2:
        run, dice = random.choice([1, 2]), random.randint(0, 20)
        if dice == 20:
            stopped.add(run)
            feed(m.StopAsked(run, "stop"))
        elif dice > 17:
            feed(m.PauseAsked(run))
        elif busy:
            start = busy.pop(random.choice(sorted(busy)))
            feed(ended(start, random.choice([Verdict.PASS, Verdict.FAIL, Verdict.ERROR])))
        else:
            feed(m.UnpauseAsked(1))
            feed(m.UnpauseAsked(2))
    assert not busy and sorted(finished) == sorted(started)
    assert all(reason or sum(number == run for number, _ in finished) == 5 for run, reason in closed.items())
