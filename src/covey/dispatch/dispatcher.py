"""Gives tasks to slots, retries them, and sees that each gets one result."""

import heapq
from collections import deque

from msgspec import Struct

from covey.dispatch import messages as m
from covey.model.attempt import Attempt
from covey.model.events import RunPaused, RunStopping, RunUnpaused
from covey.model.result import Record
from covey.model.task import Task
from covey.model.verdict import Verdict

BATCH = 256
"""A long stream of skipped tasks is cut into answers of this size, so that a stop is heard."""

_RETRIED = (Verdict.FAIL, Verdict.TIMEOUT)


class _Job(Struct):
    position: int
    task: Task
    attempts: list[Attempt]
    slot: int = -1


class _Run:
    def __init__(self, submitted: m.Submitted) -> None:
        self.number, self.tasks, self.max_failures = submitted.run, submitted.tasks, submitted.max_failures
        self.running: dict[int, _Job] = {}
        self.retries: deque[_Job] = deque()
        self.failures = 0
        self.exhausted = self.paused = False
        self.stop_reason = ""


class Dispatcher:
    def __init__(self, slots: int) -> None:
        self.has_more = False
        """Whether it wants to be nudged."""
        self._free = list(range(slots))
        self._runs: dict[int, _Run] = {}
        self._out: list[m.Instruction] = []

    def handle(self, fact: m.Fact) -> list[m.Instruction]:
        self._out = []
        if isinstance(fact, m.Submitted):
            self._runs[fact.run] = _Run(fact)
        elif not isinstance(fact, m.Nudged) and (run := self._runs.get(fact.run)):
            if isinstance(fact, m.AttemptEnded):
                self._on_attempt(run, fact.position, fact.attempt)
            elif isinstance(fact, m.StopAsked):
                self._stop(run, fact.reason, fact.at_once)
            else:
                self._set_paused(run, isinstance(fact, m.PauseAsked))
        self.has_more = False
        for run in list(self._runs.values()):
            self._fill(run)
            if not (run.running or run.retries) and (run.exhausted or run.stop_reason):
                del self._runs[run.number]
                self._out.append(m.Close(run.number, run.stop_reason))
        return self._out

    def _on_attempt(self, run: _Run, position: int, attempt: Attempt) -> None:
        job = run.running.get(position)
        if job is None or attempt.number != len(job.attempts) + 1:
            return  # late or repeated
        del run.running[position]
        heapq.heappush(self._free, job.slot)
        job.attempts.append(attempt)
        if attempt.verdict in _RETRIED and attempt.number <= job.task.retries and not run.stop_reason:
            run.retries.append(job)
        else:
            self._finish(run, job)

    def _finish(self, run: _Run, job: _Job) -> None:
        verdict, reason = _outcome(job.attempts)
        record = Record(job.position, job.task.id, verdict, reason, job.task.command, job.attempts)
        self._out.append(m.Finish(run.number, record))
        if verdict.red and not run.stop_reason:
            run.failures += 1
            if run.failures == run.max_failures:
                self._stop(run, f"--max-failures {run.failures} reached", at_once=False)

    def _stop(self, run: _Run, reason: str, at_once: bool) -> None:
        if not run.stop_reason:
            run.stop_reason = reason
            self._out.append(m.Announce(run.number, RunStopping(reason)))
        elif not at_once:
            return
        self._out += [m.Cancel(job.slot, run.stop_reason, at_once) for job in run.running.values()]
        while run.retries:
            self._finish(run, run.retries.popleft())

    def _set_paused(self, run: _Run, paused: bool) -> None:
        if paused != run.paused:
            run.paused = paused
            self._out += [(m.Freeze if paused else m.Thaw)(job.slot) for job in run.running.values()]
            self._out.append(m.Announce(run.number, RunPaused() if paused else RunUnpaused()))

    def _fill(self, run: _Run) -> None:
        while self._free and not (run.paused or run.stop_reason):
            if len(self._out) >= BATCH:
                self.has_more = True
                return
            if run.retries:
                job = run.retries.popleft()
            elif due := next(run.tasks, None):
                job = _Job(*due, [])
            else:
                run.exhausted = True
                return
            if job.task.skip:
                self._out.append(m.Finish(run.number, Record(job.position, job.task.id, Verdict.SKIP, job.task.skip)))
                continue
            job.slot = heapq.heappop(self._free)
            run.running[job.position] = job
            self._out.append(m.Start(job.slot, run.number, job.position, job.task, len(job.attempts) + 1))


def _outcome(attempts: list[Attempt]) -> tuple[Verdict, str]:
    last = attempts[-1]
    if len(attempts) > 1:
        before = attempts[-2]
        if last.verdict is Verdict.PASS:
            return Verdict.FLAKY, f"passed on attempt {last.number}, after: {before.reason}"
        if last.verdict is Verdict.SKIP:  # a retry that declines to run clears nothing
            return before.verdict, f"{before.reason}; attempt {last.number} skipped itself"
    return last.verdict, last.reason
