"""Sets a run's workers side by side: their verdicts in a table, and two of them as the sides of a diff."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from covey.model.errors import InputError, suggest
from covey.model.ids import without_repeat
from covey.model.result import record_of, stands_for_tests
from covey.model.verdict import SEVERITY, Verdict
from covey.reports.diff_sides import DiffSide
from covey.reports.json_reading import JsonRow
from covey.reports.table import verdict_table
from covey.reports.text import Palette
from covey.store.run import Run, matrix_of, recorded_results

WORKER = "worker"
"""The name that stands for where a task ran, wherever an axis may, unless the run has an axis of that name."""


def means_workers(run: Run, name: str) -> bool:
    return name == WORKER and all(WORKER not in space.axes() for space in matrix_of(run).spaces.values())


def _attempts(run: Run) -> Iterator[tuple[str, JsonRow]]:
    """Yields the worker and the row of each attempt that ran to a verdict, also if its worker was then blamed."""
    for result in recorded_results(run):
        for attempt in record_of(result).attempts:
            has_ended = not attempt.lost or attempt.reason.startswith(f"on {attempt.worker}: ")
            is_listing = attempt.children and attempt.verdict is Verdict.PASS and stands_for_tests(result)
            if has_ended and not (attempt.cached or attempt.verdict is Verdict.CANCELLED or is_listing):
                reason = attempt.reason.removeprefix(f"on {attempt.worker}: ")
                yield attempt.worker, JsonRow(without_repeat(result.id), attempt.verdict, reason, attempt.seconds)


def worker_lines(run: Run, paint: Palette) -> Iterator[str]:
    """Yields a table of the attempts' verdicts by worker."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for worker, attempt in _attempts(run):
        counts[worker][attempt.verdict] += 1
    return verdict_table(WORKER, sorted(counts.items()), paint)


class WorkerSide(DiffSide):
    """The tasks that ran on one worker, each at its worst there. Retries and --repeat bring a task to several."""

    def __init__(self, run: Run, worker: str) -> None:
        super().__init__(run)
        self.label = f"{WORKER}={worker}"
        self._worst: dict[str, JsonRow] = {}
        known: dict[str, None] = {}
        for name, attempt in _attempts(run):
            known[name] = None
            earlier = self._worst.get(attempt.id)
            if name == worker and not (earlier and SEVERITY[earlier.verdict] >= SEVERITY[attempt.verdict]):
                self._worst[attempt.id] = attempt
        if worker not in known:
            raise InputError(f"{self.label}: no task of run {run.number} ran there; {suggest(worker, known)}")

    def _of_run(self, run: Run) -> Iterator[JsonRow]:
        self.selection = self.label
        return iter(self._worst.values())
