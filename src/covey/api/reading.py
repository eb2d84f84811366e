"""Compares stored runs, and copies out what they kept."""

import os

from covey.api.arguments import Path, Store, Words, stored_run, words
from covey.model.errors import InputError
from covey.model.ids import id_matcher
from covey.reports.diff import Diff, compare
from covey.reports.sides import Side
from covey.reports.tree import write_result
from covey.store.run import Run, earlier_runs, recorded_results

Source = Run | int | Path


def diff(before: Source | None = None, after: Source | None = None, *, state: Store = None) -> Diff:
    """Each side is a run, its number, or a file that --json wrote. By default they are the last two runs."""
    later = after if isinstance(after, str | os.PathLike) else stored_run(after, state)
    if before is None:
        latest = later if isinstance(later, Run) else stored_run(None, state)
        if (before := latest if latest is not later else next(earlier_runs(latest), None)) is None:
            raise InputError(f"there is no run before run {latest.number} to compare it with; name a --json file")
    return compare(Side(before if isinstance(before, str | os.PathLike) else stored_run(before, state)), Side(later))


def fetch(run: Run | int | None, folder: Path, *, match: Words = (), state: Store = None) -> dict[str, str]:
    """Writes each task's verdict, output and kept files below the folder. Returns their folders by id."""
    run, patterns = stored_run(run, state), words(match, "-k")
    matches = id_matcher(patterns or ["*"])
    results = (result for result in recorded_results(run) if matches(result.id))
    folders = {result.id: os.fsdecode(write_result(result, os.fsencode(folder))) for result in results}
    if patterns and not folders:
        raise InputError(f"-k {patterns[0]} matches no result of run {run.number}; it must match a whole id")
    return folders
