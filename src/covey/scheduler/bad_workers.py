"""Tells a broken worker from broken tasks.

An error on a remote worker is held back for a moment. After several in a row the worker gets no more tasks, and one
of them, the canary, runs on a healthy worker. If it is no error there, the worker is at fault and all run again.
"""

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from covey.model.verdict import Verdict
from covey.scheduler.cluster import ClusterResources
from covey.scheduler.resources import WorkerResources
from covey.scheduler.results import TaskFinalizer
from covey.scheduler.tasks import TaskEntry, TaskTable

_FIRST_THRESHOLD = 5
_HOLD_SECONDS = 1.0


class ErrorStreak(Struct):
    """The errors that one worker has had in a row."""

    errors: int = 0
    threshold: int = _FIRST_THRESHOLD  # at so many, a canary is sent
    held: list[TaskEntry] = []
    held_seconds: float = 0.0
    canary: TaskEntry | None = None
    example: str = ""  # the reason of the canary's error


class BadWorkerDetector:
    """The part of the scheduler that watches errors. It calls `remove_worker` with a bad one's name and the reason."""

    def __init__(
        self,
        table: TaskTable,
        cluster: ClusterResources,
        finalizer: TaskFinalizer,
        remove_worker: Callable[[str, str], None],
    ) -> None:
        self._table = table
        self._cluster = cluster
        self._finalizer = finalizer
        self._remove_worker = remove_worker
        self.streaks: dict[WorkerResources, ErrorStreak] = {}
        self._bad: set[WorkerResources] = set()

    def on_other_verdict(self, entry: TaskEntry, worker: WorkerResources) -> None:
        """Ends a worker's streak after an attempt that was no error. The errors that it releases may stop the run."""
        self._check_canary(entry)
        streak = self.streaks.get(worker)
        if streak and not streak.canary:
            self._release(self.streaks.pop(worker))

    def on_error(self, entry: TaskEntry, worker: WorkerResources) -> bool:
        """Counts an error, and says whether it is held or run again, and so is not the task's result yet."""
        table = self._table
        self._check_canary(entry)
        may_rerun = entry.task.rerun and not (entry.losses or entry.stop_reason or table.stop_reason)
        if worker in self._bad:
            if may_rerun:
                table.run_again(entry)
            return may_rerun
        streak = self.streaks.setdefault(worker, ErrorStreak())
        streak.errors += 1
        if not may_rerun or (len(self._cluster.workers) < 2 and not streak.canary):
            return False
        if streak.errors < streak.threshold or streak.canary:
            table.hold_error(entry)
            streak.held.append(entry)
            return True
        suspects = frozenset(suspect.worker.name for suspect in self.streaks)
        if self._cluster.why_never(replace(entry.requirements, excluded_workers=suspects)):
            self._release(streak)
            return False
        entry.excluded_workers = suspects
        streak.canary = entry
        streak.example = entry.attempts[-1].reason
        self._cluster.set_open(worker, False)
        table.run_again(entry)
        return True

    def on_time_passed(self, seconds: float) -> None:
        for worker, streak in list(self.streaks.items()):
            if canary := streak.canary:
                requirements = replace(canary.requirements, excluded_workers=canary.excluded_workers)
                if self._table.verdict(canary.position) or self._cluster.why_never(requirements):
                    self._decide(worker, is_bad=False)
                    self._table.reconsider()
            elif streak.held:
                streak.held_seconds += seconds
                if streak.held_seconds >= _HOLD_SECONDS:
                    self._release(streak)

    def _check_canary(self, entry: TaskEntry) -> None:
        """Decides about a suspected worker, if this task that has just ended is its canary."""
        if not entry.excluded_workers:
            return
        for worker, streak in list(self.streaks.items()):
            if streak.canary is entry:
                self._decide(worker, is_bad=entry.attempts[-1].verdict not in (Verdict.ERROR, Verdict.CANCELLED))

    def _decide(self, worker: WorkerResources, is_bad: bool) -> None:
        streak = self.streaks[worker]
        if streak.canary:
            streak.canary.excluded_workers = frozenset()
            streak.canary = None
        if not is_bad:
            streak.threshold = 2 * streak.errors
            self._cluster.set_open(worker, True)
            self._release(streak)
            return
        del self.streaks[worker]
        self._bad.add(worker)
        reason = f"is set aside: {streak.errors} errors in a row, such as: {streak.example}"
        self._remove_worker(worker.worker.name, reason)
        for entry in streak.held:
            if not self._table.verdict(entry.position):
                self._table.run_again(entry)

    def _release(self, streak: ErrorStreak) -> None:
        """Makes the held errors their tasks' results."""
        held, streak.held = streak.held, []
        streak.held_seconds = 0.0
        for entry in held:
            if not self._table.verdict(entry.position):
                self._finalizer.finish_attempts(entry)
