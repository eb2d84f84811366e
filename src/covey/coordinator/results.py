"""Completes each attempt with what only the coordinator knows, and keeps each result."""

from __future__ import annotations

import functools
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from covey.coordinator.children import Trees
from covey.model.attempt import Attempt, Contents, set_cases, unpack_cases
from covey.model.events import Event, TaskEnded
from covey.model.failure import FAILING_CASES
from covey.model.result import Result, ResultOrigin, TaskRecord
from covey.model.verdict import Verdict
from covey.protocol.slot import AttemptFinished
from covey.scheduler import messages as m
from covey.store.cache import CacheChange
from covey.store.writer import RunWriter
from covey.suite.plan import Plan

if TYPE_CHECKING:
    from covey.coordinator.cache import ResultCache


_SIGNAL_SPREAD = 0.25
"""The seconds that may pass between a signal to a whole job reaching a task, and reaching covey."""


class ResultRecorder:
    def __init__(
        self,
        plan: Plan,
        writer: RunWriter,
        origin: ResultOrigin,
        trees: Trees,
        caching: ResultCache | None,
        tell: Callable[[Event], None],
        resumes_by_itself: bool,
    ) -> None:
        self.writer = writer
        self.trees = trees
        self.caching = caching
        self._plan = plan
        self._origin = origin
        self._tell = tell
        self._resumes_by_itself = resumes_by_itself
        self._contents: dict[int, Contents] = {}
        self._failed: dict[int, Attempt] = {}
        """For each task that is being retried, its latest attempt with cases."""
        self._just_ended: deque[tuple[float, TaskRecord]] = deque(maxlen=1000)
        self._stop_signal = ""

    def before_only_try(self, start: m.StartAttempt, worker: str) -> None:
        """A run that goes on by itself after a crash must know that this task may have run."""
        if self._resumes_by_itself:
            cause = "the server died, and may have run it"
            task = start.task
            lost = Attempt(start.attempt, Verdict.ERROR, cause, worker, start.slot, time.time(), lost=True)
            reason = f"{cause}; it has rerun = false"
            self.writer.add_fallback(TaskRecord(start.position, task.id, Verdict.ERROR, reason, task, [lost]))

    def fact_of(self, start: m.StartAttempt, ended: AttemptFinished) -> m.AttemptEnded:
        attempt = ended.attempt
        position = start.position
        task = start.task
        fact = m.AttemptEnded(position, attempt)
        attempt.losses = start.losses
        if ended.contents:
            self._contents.setdefault(position, {}).update(ended.contents)
        if task.retries:
            if earlier := self._failed.get(position):
                carry_cases_over(attempt, earlier, self._contents[position])
            if attempt.cases and not attempt.lost and task.is_retried_after(attempt):
                self._failed[position] = attempt
        if attempt.children or attempt.files:
            self.trees.after_attempt(task, fact, functools.partial(self._read, ended.contents))
        if task.cache and self.caching:
            self.caching.after_attempt(position, ended)
        return fact

    def keep(self, record: TaskRecord) -> None:
        origin = self._origin
        if contents := self._contents.pop(record.position, None):  # the store may not have them yet
            origin = replace(origin, read=functools.partial(self._read, contents))
        if self._failed:
            self._failed.pop(record.position, None)
        self.writer.add(record, contents, self.caching.change_for(record) if self.caching else None)
        self._plan.note(record)
        if record.verdict not in (Verdict.PASS, Verdict.CANCELLED) and _may_have_been_signalled(record):
            self._just_ended.append((time.monotonic(), record))
            if self._stop_signal:
                self._doubt_latest()
        self._tell(TaskEnded(Result(record, origin)))

    def on_stop_signal(self, stop_reason: str) -> None:
        """Marks the results that the signal may have made, by reaching their tasks before it reached covey."""
        if not self._resumes_by_itself:
            self._stop_signal = stop_reason
            self._doubt_latest()

    def _doubt_latest(self) -> None:
        while self._just_ended:
            ended, record = self._just_ended.pop()
            if time.monotonic() - ended < _SIGNAL_SPREAD:
                last = replace(record.attempts[-1], interference=f"it ended just as the run was {self._stop_signal}")
                forget = CacheChange("", record.id, forget=True) if self.caching else None
                self.writer.add(replace(record, attempts=[*record.attempts[:-1], last]), None, forget)

    def _read(self, contents: Contents, digest: str) -> bytes:
        return contents.get(digest) or self._origin.read(digest)


def _may_have_been_signalled(record: TaskRecord) -> bool:
    """A task that began within the spread is unlikely to be among the processes that the sender has listed."""
    return bool(record.attempts) and not record.attempts[-1].cached and record.attempts[-1].seconds > _SIGNAL_SPREAD


def carry_cases_over(retry: Attempt, earlier: Attempt, contents: Contents) -> None:
    """A case that the retry left out or skipped keeps its verdict, so only running it again clears its failure."""
    if not earlier.cases or retry.lost or (retry.verdict.red and not retry.cases):
        return
    now = {case.name: case for case in unpack_cases(contents[retry.cases])} if retry.cases else {}
    cases = []
    still_red = []
    for before in unpack_cases(contents[earlier.cases]):
        case = now.pop(before.name, None)
        if case is None or (case.verdict is Verdict.SKIP and before.verdict is not Verdict.SKIP):
            case = before
            if case.verdict.red:
                still_red.append(case)
        cases.append(case)
    set_cases(retry, [*cases, *now.values()], contents)
    if still_red and not retry.verdict.red:
        retry.verdict = Verdict.FAIL
        retry.reason = f"the case {still_red[0].name[:200]} failed in attempt {earlier.number}, and did not run again"
        retry.failure = FAILING_CASES
