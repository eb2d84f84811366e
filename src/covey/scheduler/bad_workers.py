"""Tells a broken worker from broken tasks.

A remote worker is suspected after several errors in a row, or after several failures of a kind of task that has never
passed there. Until then those results are held back. It gets no more tasks, and one of them, the canary, runs
elsewhere. If that goes well, the worker is at fault: it is set aside, wholly or for that kind, and all run again.
"""

from collections import Counter, defaultdict
from collections.abc import Callable

from msgspec import Struct, field
from msgspec.structs import replace

from covey.model.failure import SHARED_FAILURE
from covey.model.ids import task_name
from covey.model.verdict import Verdict
from covey.scheduler import messages as m
from covey.scheduler.cluster import ClusterResources
from covey.scheduler.resources import WorkerResources
from covey.scheduler.results import TaskFinalizer
from covey.scheduler.tasks import TaskEntry, TaskTable

_ERRORS = ""  # in place of a kind, which is a task's name
_FIRST_THRESHOLD = 3
_FIRST_THRESHOLD_OF_ERRORS = 5
_MAX_CHANCE = 0.01  # that a healthy worker has so many failures, at the rate of the others
_MAX_CANARIES = 2  # since the first may fail anywhere
_IDLE_HOLD_SECONDS = 1.0
_BUSY_HOLD_SECONDS = 20.0  # and so many times the length of the failure as make a threshold
FAILURES = (Verdict.FAIL, Verdict.TIMEOUT, Verdict.ERROR)


class Trial(Struct):
    """A test of whether a worker is to blame for the failures of one kind of task, or for its errors."""

    kind: str
    example: str
    canary: TaskEntry | None = None  # None while there is no other worker yet
    canaries: int = 0


class WorkerRecord(Struct):
    """The passes, failures and held errors of one worker."""

    passed: set[str] = set()
    failures: Counter[str] = field(default_factory=Counter)  # by kind, until one passes; and its errors in a row
    thresholds: dict[str, int] = {}
    held: list[TaskEntry] = []
    held_seconds: float = 0.0
    patience: float = 0.0  # for how long they are held while it is busy
    trial: Trial | None = None
    is_bad: bool = False


class BadWorkerDetector:
    """The part of the scheduler that watches failures. It calls `remove_worker` with a bad one's name and reason."""

    def __init__(
        self,
        table: TaskTable,
        cluster: ClusterResources,
        finalizer: TaskFinalizer,
        instructions: list[m.Instruction],
        remove_worker: Callable[[str, str], None],
    ) -> None:
        self._table = table
        self._cluster = cluster
        self._finalizer = finalizer
        self._instructions = instructions
        self._remove_worker = remove_worker
        self.records: dict[WorkerResources, WorkerRecord] = defaultdict(WorkerRecord)
        self._passes = Counter[str]()  # by kind, as is the next
        self._findings = Counter[str]()  # the failures on workers where that kind has passed
        self._void_canaries: set[int] = set()  # the positions of those whose worker has cleared itself meanwhile
        self._awaits_workers = False

    def takes(self, entry: TaskEntry, worker: WorkerResources, event: m.AttemptEnded) -> bool:
        """Learns from an attempt, and says whether it is held or run again, and so is not its task's result yet."""
        if entry.excused:
            self._on_rerun_ended(entry, event)
        if event.attempt.verdict not in FAILURES or event.attempt.cached:
            return False
        table = self._table
        record = self.records[worker]
        kind = task_name(entry.task.id)
        is_error = event.attempt.verdict is Verdict.ERROR
        is_stopped = entry.stop_reason or table.stop_reason
        may_rerun = entry.losses < entry.task.max_reruns and not (is_stopped or event.children)
        may_rerun &= event.attempt.failure != SHARED_FAILURE  # alone, such a test would pass anywhere
        entry.avoided |= {worker.worker.name}
        if record.is_bad or worker.worker.name in table.set_aside.get(kind, ()):
            return may_rerun and self._rerun_elsewhere(entry)
        record.failures[_ERRORS] = record.failures[_ERRORS] + 1 if is_error else 0
        is_unproven = kind not in record.passed and self._is_numerous(entry, kind)
        (record.failures if is_unproven else self._findings)[kind] += 1
        has_others = len(self._cluster.workers) > 1 or self._awaits_workers
        if not (may_rerun and has_others):
            return False
        suspected = None if record.trial or entry.excused else self._suspected(record, kind)
        if suspected is None and event.blames_worker:
            return self._rerun_elsewhere(entry)
        is_retried = entry.task.is_retried_after(event.attempt)
        if suspected is None and (entry.excused or is_retried or not (is_error or is_unproven)):
            return False
        table.hold_error(entry)
        record.held.append(entry)
        if is_unproven:
            record.patience = max(record.patience, _BUSY_HOLD_SECONDS + _FIRST_THRESHOLD * event.attempt.seconds)
        if suspected is not None:
            record.trial = Trial(suspected, event.attempt.reason)
            self._cluster.set_open(worker, False)
            self._continue_trial(worker, record, record.trial)
        return True

    def on_success(self, entry: TaskEntry, worker: WorkerResources, verdict: Verdict) -> None:
        """Notes an attempt that has not failed. The failures that this releases may stop the run."""
        record = self.records[worker]
        kind = task_name(entry.task.id)
        if verdict is Verdict.PASS:
            self._passes[kind] += 1
            record.passed.add(kind)
        if not record.failures:
            return
        if verdict is Verdict.PASS:
            self._findings[kind] += record.failures.pop(kind, 0)
        if record.trial and record.trial.kind in record.passed:
            self._acquit(worker, record, record.trial)
        elif not record.trial:
            del record.failures[_ERRORS]
            self._release(record, lambda held: task_name(held.task.id) not in record.failures)

    def on_time_passed(self, seconds: float, awaits_workers: bool) -> None:
        self._awaits_workers = awaits_workers
        for worker, record in list(self.records.items()):
            if record.trial:
                self._continue_trial(worker, record, record.trial)
            elif record.held:
                record.held_seconds += seconds
                is_busy = worker.is_open and worker.cpus < worker.capacity.cpus
                limit = max(_IDLE_HOLD_SECONDS, record.patience if is_busy else 0)
                if record.held_seconds >= limit or not (self._table.running or awaits_workers):
                    self._release(record)

    def _is_numerous(self, entry: TaskEntry, kind: str) -> bool:
        """Says whether the run may have enough tasks of a kind to tell anything by."""
        table = self._table
        return entry.position in table.children or table.config.source.matrix.spaces[kind].size > _FIRST_THRESHOLD

    def _suspected(self, record: WorkerRecord, kind: str) -> str | None:
        """Returns what a worker has failed at often enough to be tried for."""
        if record.failures[_ERRORS] >= record.thresholds.get(_ERRORS, _FIRST_THRESHOLD_OF_ERRORS):
            return _ERRORS
        failures = record.failures[kind]
        rate = self._findings[kind] / (self._findings[kind] + self._passes[kind] + 1)
        if failures <= record.failures[_ERRORS] or rate**failures >= _MAX_CHANCE:  # errors alone are judged as such
            return None
        return kind if failures >= record.thresholds.get(kind, _FIRST_THRESHOLD) else None

    def _could_go_elsewhere(self, entry: TaskEntry, avoided: frozenset[str]) -> bool:
        return not self._cluster.why_never(replace(entry.requirements, excluded_workers=avoided))

    def _rerun_elsewhere(self, entry: TaskEntry) -> bool:
        could = self._could_go_elsewhere(entry, entry.avoided)
        if could:
            self._table.run_again(entry)
        return could

    def _continue_trial(self, worker: WorkerResources, record: WorkerRecord, trial: Trial) -> None:
        """Sends a canary if there is none, and ends the trial if none can tell."""
        table = self._table
        canary = trial.canary
        if canary and canary.allocation:
            return
        suspects = frozenset(
            other.worker.name for other, its in self.records.items() if its.trial or its.failures[trial.kind]
        )
        candidates = [canary] if canary else [entry for entry in reversed(record.held) if _is_about(entry, trial)]
        undecided = (entry for entry in candidates if not table.verdict(entry.position))
        chosen = next((entry for entry in undecided if self._could_go_elsewhere(entry, suspects)), None)
        if chosen and not canary and trial.canaries < _MAX_CANARIES:
            record.held = [entry for entry in record.held if entry is not chosen]
            chosen.avoided |= suspects
            trial.canary = chosen
            trial.canaries += 1
            table.run_again(chosen)
        elif not (chosen and canary) and (trial.canaries or not self._awaits_workers):
            self._acquit(worker, record, trial)

    def _on_rerun_ended(self, entry: TaskEntry, event: m.AttemptEnded) -> None:
        """Decides about a suspected worker, if this task that has just ended is its canary."""
        verdict = event.attempt.verdict
        if entry.position in self._void_canaries:
            self._void_canaries.remove(entry.position)
            if not (verdict.red or event.children):
                _restore_failure(entry)
        for worker, record in list(self.records.items()):
            if (trial := record.trial) and trial.canary is entry:
                trial.canary = None
                is_better = verdict is not Verdict.ERROR if trial.kind == _ERRORS else verdict is Verdict.PASS
                if is_better and verdict is not Verdict.CANCELLED:
                    self._set_aside(worker, record, trial)
                else:
                    self._continue_trial(worker, record, trial)

    def _acquit(self, worker: WorkerResources, record: WorkerRecord, trial: Trial) -> None:
        if trial.canary and trial.kind in record.passed:
            self._void_canaries.add(trial.canary.position)
        if trial.canary:
            trial.canary.avoided = frozenset()
            self._table.reconsider()
        record.trial = None
        record.thresholds[trial.kind] = 2 * record.failures[trial.kind]
        self._cluster.set_open(worker, True)
        self._release(record)

    def _set_aside(self, worker: WorkerResources, record: WorkerRecord, trial: Trial) -> None:
        table = self._table
        name = worker.worker.name
        failures = record.failures.pop(trial.kind, 0)
        record.trial = None
        if trial.kind == _ERRORS:
            record.is_bad = True
            self._remove_worker(name, f"is set aside: {failures} errors in a row, such as: {trial.example}")
        else:
            table.set_aside.setdefault(trial.kind, set()).add(name)
            table.reconsider()
            self._cluster.set_open(worker, True)
            cause = f"all {failures} failed there, and it passes elsewhere; such as: {trial.example}"
            self._instructions.append(m.Warn(f"{name} is set aside for the task {trial.kind}: {cause}"))
        held, record.held = record.held, []
        for entry in (entry for entry in held if not table.verdict(entry.position)):
            if not ((record.is_bad or _is_about(entry, trial)) and self._rerun_elsewhere(entry)):
                record.held.append(entry)

    def _release(self, record: WorkerRecord, is_due: Callable[[TaskEntry], bool] = lambda _: True) -> None:
        """Lets held failures count."""
        table = self._table
        due = [*filter(is_due, record.held)]
        record.held = [entry for entry in record.held if not is_due(entry)]
        if not record.held:
            record.held_seconds = record.patience = 0.0
        for entry in due:
            if table.verdict(entry.position):  # an earlier one has stopped the run
                continue
            if entry.task.is_retried_after(entry.attempts[-1]) and not table.stop_reason:
                table.make_ready(entry.key)
            else:
                self._finalizer.finish_attempts(entry)


def _is_about(entry: TaskEntry, trial: Trial) -> bool:
    if trial.kind == _ERRORS:
        return entry.attempts[-1].verdict is Verdict.ERROR
    return task_name(entry.task.id) == trial.kind


def _restore_failure(canary: TaskEntry) -> None:
    """Makes a failure count again that was taken for a healthy worker's fault. Its pass is a retry, or only a note."""
    passed = canary.attempts[-1]
    failed = canary.attempts[-2]
    if not failed.reason.startswith(prefix := f"on {failed.worker}: "):  # it was lost once more in between
        return
    failed.lost = False
    failed.reason = failed.reason.removeprefix(prefix)
    canary.losses -= 1
    canary.excused -= 1
    passed.losses = canary.losses
    passed.notes = [note for note in passed.notes if not note.startswith(f"attempt {failed.number} does not count")]
    if not canary.task.is_retried_after(failed):
        canary.attempts.pop()
        failed.notes.append(f"it passed on {passed.worker}, but others of its kind pass on {failed.worker}")
