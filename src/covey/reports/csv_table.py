"""A run as one CSV table, with a row for each task."""

from collections.abc import Callable

from covey.model.result import Result, stands_for_children
from covey.model.result_table import write_table
from covey.reports.target import Path, writing
from covey.store.run import Run

_LAST_COLUMNS: dict[str, Callable[[Result], object]] = {
    "attempts": lambda result: result.attempts,
    "cached": lambda result: result.cached,
    "worker": lambda result: result.worker or "",
    "reason": lambda result: result.reason,
}


def write_csv(run: Run, path: Path) -> None:
    """Writes what `--csv` does. The path `-` is standard output."""
    with writing(path) as file:
        write_table(lambda: (each for each in run.results() if not stands_for_children(each)), _LAST_COLUMNS, file)
