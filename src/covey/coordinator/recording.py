"""Completes each attempt with what only the coordinator knows, and keeps each result."""

from __future__ import annotations

import functools
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from covey.coordinator.retrying import carry_cases_over
from covey.coordinator.trees import Trees
from covey.dispatch import messages as m
from covey.model.attempt import Attempt, Contents
from covey.model.events import Event, TaskEnded
from covey.model.result import Origin, Record, Result
from covey.model.verdict import Verdict
from covey.runner.messages import Ended
from covey.store.cache import CacheChange
from covey.store.writer import RunWriter
from covey.suite.plan import Plan

if TYPE_CHECKING:
    from covey.coordinator.caching import Caching

_SIGNAL_SPREAD = 0.25
"""The seconds that may pass between a signal to a whole job reaching a task, and reaching covey."""


class Recorder:
    def __init__(
        self,
        plan: Plan,
        writer: RunWriter,
        origin: Origin,
        trees: Trees,
        caching: Caching | None,
        tell: Callable[[Event], None],
        resumes_by_itself: bool,
    ) -> None:
        self.writer, self.trees, self.caching = writer, trees, caching
        self._plan, self._origin, self._tell = plan, origin, tell
        self._resumes_by_itself = resumes_by_itself
        self._contents: dict[int, Contents] = {}
        self._failed: dict[int, Attempt] = {}
        """For each task that is being retried, its latest attempt with cases."""
        self._just_ended: deque[tuple[float, Record]] = deque(maxlen=1000)
        self._stop_signal = ""

    def before_only_try(self, start: m.Start, worker: str) -> None:
        """A run that goes on by itself after a crash must know that this task may have run."""
        if self._resumes_by_itself:
            cause, task = "the server died, and may have run it", start.task
            lost = Attempt(start.attempt, Verdict.ERROR, cause, worker, start.slot, time.time(), lost=True)
            reason = f"{cause}; it has rerun = false"
            self.writer.add_fallback(Record(start.position, task.id, Verdict.ERROR, reason, task, [lost]))

    def fact_of(self, start: m.Start, ended: Ended) -> m.AttemptEnded:
        attempt, position, task = ended.attempt, start.position, start.task
        fact, attempt.losses = m.AttemptEnded(position, attempt), start.losses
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

    def keep(self, record: Record) -> None:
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


def _may_have_been_signalled(record: Record) -> bool:
    """A task that began within the spread is unlikely to be among the processes that the sender has listed."""
    return bool(record.attempts) and not record.attempts[-1].cached and record.attempts[-1].seconds > _SIGNAL_SPREAD
