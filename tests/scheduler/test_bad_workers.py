"""Which failures are put down to a worker, and which stay red."""

import random

import pytest
from support.scheduling import Tasks, ended, scheduler_for

from covey.model.task import Resources
from covey.model.verdict import Verdict
from covey.model.worker import Worker
from covey.scheduler import messages as m

PASS = Verdict.PASS
FAIL = Verdict.FAIL


class Run:
    """Thirty tasks on workers of one slot. `judge` gives the verdict and seconds for a worker and a position."""

    def __init__(self, judge, joins=(0, 0, 0), blames=False, **fields):
        self.results = {}
        self.warnings = []
        scheduler = scheduler_for(Tasks(30, lambda _: fields), worker_timeout=1)
        joining = dict(enumerate(joins))
        running = []
        for now in (tick / 10 for tick in range(100_000)):
            events = [m.RunOpened()] if not now else []
            for slot in [slot for slot, at in joining.items() if at <= now]:
                del joining[slot]
                events.append(m.WorkerAdded(Worker("abc"[slot], Resources(1), first_slot=slot, is_remote=True)))
            events += [m.TimePassed(0.1, bool(joining)), *(event for at, event in running if at <= now)]
            running = [(at, event) for at, event in running if at > now]
            for event in events:
                for each in scheduler.handle(event):
                    if isinstance(each, m.StartAttempt):
                        verdict, seconds = judge("abc"[each.slot], each.position)
                        end = ended(each, verdict)
                        end.attempt.worker = "abc"[each.slot]
                        end.blames_worker = blames and verdict is FAIL
                        running.append((now + seconds, end))
                    elif isinstance(each, m.RecordResult):
                        self.results[each.record.position] = each.record
                    elif isinstance(each, m.Warn):
                        self.warnings.append(each.text)
                    elif isinstance(each, m.EndRun):
                        return
                scheduler.validate()
        raise AssertionError("the run does not end")

    def with_verdict(self, verdict):
        return sorted(position for position, record in self.results.items() if record.verdict is verdict)

    def attempts(self):
        return sum(len(record.attempts) for record in self.results.values())


@pytest.mark.parametrize("joins", [(0, 0, 0), (0, 5, 5), (5, 0, 0)])
@pytest.mark.parametrize("seconds", [0.1, 10])
def test_a_worker_that_only_fails_is_set_aside_and_real_failures_stay(joins, seconds):
    run = Run(lambda worker, n: (FAIL, seconds) if worker == "a" else (FAIL if n in (2, 20) else PASS, 10), joins)
    assert run.with_verdict(FAIL) == [2, 20]
    assert [text.partition(":")[0] for text in run.warnings] == ["a is set aside for the task t"]
    assert run.attempts() <= 35


def test_a_failure_on_a_worker_where_others_pass_stays_red():
    run = Run(lambda worker, n: (FAIL if worker == "a" and n < 6 else PASS, 1))
    assert (run.with_verdict(FAIL), run.warnings, run.attempts()) == ([0, 3], [], 30)


def test_tasks_that_fail_everywhere_blame_no_worker():
    run = Run(lambda *_: (FAIL, 1))
    assert (len(run.with_verdict(FAIL)), run.warnings, run.attempts()) == (30, [], 30)


def test_a_retry_goes_to_another_worker():
    failed = set()
    run = Run(lambda _, n: (PASS if n != 9 or n in failed else failed.add(n) or FAIL, 1), retries=1)
    first, second = run.results[9].attempts
    assert (run.with_verdict(Verdict.FLAKY), first.worker != second.worker) == ([9], True)


def test_what_is_missing_everywhere_is_red_after_a_try_on_each():
    run = Run(lambda _, n: (FAIL if n == 9 else PASS, 1), blames=True)
    assert sorted(attempt.worker for attempt in run.results[9].attempts) == ["a", "b", "c"]
    assert run.with_verdict(FAIL) == [9]


@pytest.mark.parametrize("seed", range(40))
def test_a_failure_is_excused_only_with_a_warning(seed):
    rng = random.Random(seed)
    rates = {worker: rng.choice([0, 0.3, 0.7, 1]) for worker in "abc"}
    run = Run(lambda worker, _: (FAIL if rng.random() < rates[worker] else PASS, rng.choice([0.1, 2])))
    assert len(run.results) == 30
    for position in run.with_verdict(PASS):
        for attempt in run.results[position].attempts[:-1]:
            assert any(text.startswith(f"{attempt.worker} is set aside") for text in run.warnings)
