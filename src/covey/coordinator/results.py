"""Completes each attempt with what only the coordinator knows, and records each result."""

from __future__ import annotations

import functools
import os
import re
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from covey.coordinator.children import ChildTasks, NeededOutputs
from covey.coordinator.files import FileTracker
from covey.coordinator.resume import ResumeState, device_part
from covey.coordinator.work import WorkFolders
from covey.model.attempt import Attempt, Contents, error_attempt, set_cases, unpack_cases
from covey.model.events import Event, TaskEnded
from covey.model.failure import FAILING_CASES
from covey.model.reads import Observed
from covey.model.result import Result, ResultOrigin, TaskRecord
from covey.model.task import Task
from covey.model.text import to_bytes
from covey.model.verdict import Verdict
from covey.model.worker import Worker
from covey.protocol.slot import AttemptFinished
from covey.protocol.worker import WorkerOrder
from covey.scheduler import messages as m
from covey.store.cache import CacheChange
from covey.store.database import CHECKPOINTS_FOLDER
from covey.store.last_results import LastResults
from covey.store.writer import RunWriter
from covey.suite.plan import Plan

if TYPE_CHECKING:
    from covey.coordinator.cache import ResultCache
    from covey.coordinator.checkpoints import CheckpointKeeper


_END_BYTES = 2000
_NOT_FOUND_STATUS = 127
_WORKERS_FAULT = rb"No space left on device|Disk quota exceeded|^the runner found it at first, but not"
_SIGNAL_SPREAD = 0.25
"""The seconds that may pass between a signal to a whole job reaching a task, and reaching covey."""


class ResultRecorder:
    """A recorder that completes attempts for the scheduler, and gives results to the store, cache and listener."""

    def __init__(
        self,
        plan: Plan,
        writer: RunWriter,
        origin: ResultOrigin,
        emit: Callable[[Event], None],
        *,
        tracker: FileTracker,
        resume: ResumeState,
        is_on_server: bool,
        last_results: LastResults,
        work: WorkFolders,
    ) -> None:
        self._plan = plan
        self.writer = writer
        self._origin = origin
        self._emit = emit
        self.tracker = tracker
        self.cache: ResultCache | None = None
        self.outputs = NeededOutputs(plan, resume.run, work, origin.folder)
        self.children = ChildTasks(plan, resume, self.outputs, last_results)
        self._is_on_server = is_on_server
        self._contents: dict[int, Contents] = {}  # of the tasks that have no result yet
        self._failed: dict[int, Attempt] = {}  # for each task that is being retried, its latest attempt with cases
        self._just_ended: deque[tuple[float, TaskRecord]] = deque(maxlen=1000)
        self._stop_signal = ""
        self._checkpoints: CheckpointKeeper | None = None

    def before_only_attempt(self, start: m.StartAttempt, worker: str) -> None:
        """On a server, which resumes a run by itself after a crash, stores that a task may have run."""
        if self._is_on_server:
            task = start.task
            lost = error_attempt(start.attempt, "the server died, and may have run it", worker, start.slot, lost=True)
            reason = f"{lost.reason}; {task.why_not_rerun}"
            self.writer.add_fallback(TaskRecord(start.position, task.id, Verdict.ERROR, reason, task, attempts=[lost]))

    def checkpoint_keeper(
        self, send: Callable[[int, WorkerOrder], None], warn: Callable[[str], object]
    ) -> CheckpointKeeper:
        if not self._checkpoints:
            from covey.coordinator.checkpoints import CheckpointKeeper

            store = os.path.realpath(self._origin.folder)
            folder = os.path.join(store, CHECKPOINTS_FOLDER, str(self._origin.run))
            self._checkpoints = CheckpointKeeper(to_bytes(store), to_bytes(folder), send, warn)
        return self._checkpoints

    def on_observed(self, task: Task, observed: Observed) -> None:
        """Takes what a slot has seen, also of an attempt that is discarded, since later ones refer to its sets."""
        if observed.read_sets:
            self.tracker.files.read_sets.unstored.update(observed.read_sets)
        if observed.disturbance and self.cache:
            self.cache.on_disturbed(task, observed)

    def on_attempt(
        self, start: m.StartAttempt, finished: AttemptFinished, worker: Callable[[int], Worker]
    ) -> m.AttemptEnded:
        """Completes an attempt, and returns the scheduler's event for it."""
        attempt = finished.attempt
        position = start.position
        task = start.task
        attempt.losses = start.losses
        event = m.AttemptEnded(position, attempt)
        if finished.contents:
            self._contents.setdefault(position, {}).update(finished.contents)
        if attempt.verdict.red and worker(start.slot).is_remote:
            attempt.is_remote = True
            event.blames_worker = _blames_worker(finished)
        if self.tracker.is_in_use:
            if not attempt.cached:
                is_awaited = self.children.is_awaited(task) or bool(attempt.children)
                self.tracker.after_attempt(position, task, attempt, is_awaited)
            self.children.add_parents_files(task, attempt)
        if start.device:
            attempt.declared = attempt.declared | device_part(self._plan, start.device)
        if self.cache and (task.cache or task.test):  # before it is retried, since a verification may forbid that
            self.cache.on_attempt(start, finished, worker(start.slot))
        if finished.observed and finished.observed.lost_write and self.children.is_plainly_needed(task):
            advice = "which the tasks that need it do not get; pass files on with {out} or {work}"
            attempt.notes.append(f"it wrote {finished.observed.lost_write} in its own copy of the folder, {advice}")
        if task.command.gathers and self.outputs.gathered and not attempt.cached:
            attempt.notes += self.outputs.gathered.notes_for(task)
        if task.retries:
            if earlier := self._failed.get(position):
                _merge_earlier_cases(attempt, earlier, self._contents[position])
            if attempt.cases and not attempt.lost and task.is_retried_after(attempt):
                self._failed[position] = attempt
        if (attempt.children or attempt.files) and not task.is_retried_after(attempt):
            self.outputs.on_last_attempt(task, event)
            if attempt.children:
                self.children.add_to(event, task, functools.partial(self._read, finished.contents))
        return event

    def record(self, record: TaskRecord) -> None:
        record = self.children.checked(record)
        origin = self._origin
        if contents := self._contents.pop(record.position, None):  # the store may not have them yet
            origin = replace(origin, read=functools.partial(self._read, contents))
        if self._failed:
            self._failed.pop(record.position, None)
        changes = self.cache.changes_with(record) if self.cache else ()
        if self.tracker.is_in_use and (read_sets := self.tracker.files.read_sets.take_unstored()):
            self.writer.add_to_cache([], read_sets)
        self.writer.add(record, contents, changes)
        self._plan.on_result(record)
        if self._checkpoints and record.task and record.verdict in (Verdict.PASS, Verdict.FLAKY):
            self._checkpoints.remove(record.task)
        if record.verdict not in (Verdict.PASS, Verdict.CANCELLED) and _may_have_been_signalled(record):
            self._just_ended.append((time.monotonic(), record))
            if self._stop_signal:
                self._mark_latest_as_interfered()
        result = Result(record, origin)
        if self.outputs.gathered:
            # Of its contents it needs only the series, which the store may not have yet either.
            series = {each.series: origin.read(each.series) for each in record.attempts[-1:] if each.series}
            self.outputs.gathered.add(Result(record, replace(origin, read=series.__getitem__)))
        self._emit(TaskEnded(result))

    def close(self) -> None:
        """Stores what the cache has held back."""
        if self.cache and (changes := self.cache.confirmed()):
            self.writer.add_to_cache(changes, self.tracker.files.read_sets.take_unstored())

    def on_stop_signal(self, stop_reason: str) -> None:
        """Marks the results that the signal may have made, by reaching their tasks before it reached covey."""
        if not self._is_on_server:
            self._stop_signal = stop_reason
            self._mark_latest_as_interfered()

    def _mark_latest_as_interfered(self) -> None:
        while self._just_ended:
            ended, record = self._just_ended.pop()
            if time.monotonic() - ended < _SIGNAL_SPREAD:
                last = replace(record.attempts[-1], interference=f"it ended just as the run was {self._stop_signal}")
                forget = [CacheChange("", record.id, forget=True)] if self.cache else []
                self.writer.add(replace(record, attempts=[*record.attempts[:-1], last]), None, forget)

    def _read(self, contents: Contents, digest: str) -> bytes:
        return contents.get(digest) or self._origin.read(digest)


def _blames_worker(finished: AttemptFinished) -> bool:
    """Says whether an attempt has failed for lack of a program or a test's module, or of room on a disk."""
    attempt = finished.attempt
    ends = [finished.contents.get(each.digest, b"")[-_END_BYTES:] for each in (attempt.stderr, attempt.stdout) if each]
    text = b"\n".join([attempt.reason.encode(), *ends])
    is_unknown_command = attempt.exit_status == _NOT_FOUND_STATUS and re.search(rb"not found|No such file", text)
    return bool(finished.lacked == "program" or is_unknown_command or re.search(_WORKERS_FAULT, text))


def _may_have_been_signalled(record: TaskRecord) -> bool:
    """Says whether the task is old enough to have been among the processes that a signal's sender listed."""
    return bool(record.attempts) and not record.attempts[-1].cached and record.attempts[-1].seconds > _SIGNAL_SPREAD


def _merge_earlier_cases(retry: Attempt, earlier: Attempt, contents: Contents) -> None:
    """Gives a retry the cases that it left out or skipped, so that only running a case again clears its failure."""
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
