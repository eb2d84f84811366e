"""Compares stored runs, and copies out what they kept."""

import itertools
import os
import re
from collections.abc import Iterable

from covey.api.arguments import Path, Store, Words, stored_run, words
from covey.model.errors import InputError
from covey.model.ids import id_matcher
from covey.reports.diff import AxisValueSide, Diff, DiffSide, compare
from covey.reports.tree import write_result
from covey.reports.workers import WorkerSide, means_workers
from covey.store.run import Run, earlier_runs, recorded_results, request_of
from covey.suite.template import NAME

Source = Run | int | Path


def diff(
    before: Source | None = None, after: Source | None = None, *, run: Run | int | None = None, state: Store = None
) -> Diff:
    """Compares two runs. Each side is a run, its number, or a file that --json wrote.

    By default they are the last two runs that were made without --failed.

    Two texts such as "py=3.11" and "py=3.12" compare two values of an axis within `run`, by default the latest.
    """
    one = _value(before)
    other = _value(after)
    if one or other or run is not None:
        if not (one and other and one[0] == other[0]):
            raise InputError(
                "to compare within one run, as --run does, give two values of one axis, such as: cc=gcc cc=tcc"
            )
        run = stored_run(run, state)
        if means_workers(run, one[0]):
            return compare(WorkerSide(run, one[1]), WorkerSide(run, other[1]))
        return compare(AxisValueSide(run, *one, other[1]), AxisValueSide(run, *other, other[1]))
    passed_over: list[int] = []
    if after is None:
        latest = stored_run(None, state)
        runs = itertools.chain([latest], earlier_runs(latest))
        whole = _first_whole(runs, passed_over)
        # With no whole run to compare it with, the latest run will do after all.
        if whole is None or (before is None and _first_whole(earlier_runs(whole), []) is None):
            whole = latest
            passed_over.clear()
        after = whole
    later = after if isinstance(after, str | os.PathLike) else stored_run(after, state)
    if before is None:
        before = _run_before(later, state, passed_over)
    found = compare(
        DiffSide(before if isinstance(before, str | os.PathLike) else stored_run(before, state)), DiffSide(later)
    )
    found.passed_over = sorted(passed_over)
    return found


def _run_before(later: Run | Path, state: Store, passed_over: list[int]) -> Run:
    """Returns the run to compare `later` with. For a file, that is the latest."""
    if isinstance(later, Run):
        runs = earlier_runs(later)
    else:
        latest = stored_run(None, state)
        runs = itertools.chain([latest], earlier_runs(latest))
    partial: list[int] = []
    if whole := _first_whole(runs, partial):
        passed_over += partial
        return whole
    if partial:
        return stored_run(partial[0], state)
    assert isinstance(later, Run)
    raise InputError(f"there is no run before run {later.number} to compare it with; name a --json file")


def _first_whole(runs: Iterable[Run], passed_over: list[int]) -> Run | None:
    """Returns the first that is no --failed run, since such a run has only what was red already."""
    for run in runs:
        if not request_of(run).failed_in:
            return run
        passed_over.append(run.number)
    return None


def _value(side: Source | None) -> tuple[str, str] | None:
    """Returns the axis and the value of a side such as cc=gcc, unless that is a file's name."""
    parts = re.fullmatch(rf"({NAME})=(.*)", side, re.DOTALL) if isinstance(side, str) else None
    return (parts[1], parts[2]) if parts and not os.path.exists(parts[0]) else None


def fetch(run: Run | int | None, folder: Path, *, match: Words = (), state: Store = None) -> dict[str, str]:
    """Writes each task's verdict, output and kept files below the folder. Returns their folders by id."""
    run = stored_run(run, state)
    patterns = words(match, "-k")
    matches = id_matcher(patterns or ["*"])
    results = (result for result in recorded_results(run) if matches(result.id))
    folders = {result.id: os.fsdecode(write_result(result, os.fsencode(folder))) for result in results}
    if patterns and not folders:
        raise InputError(f"-k {patterns[0]} matches no result of run {run.number}; it must match a whole id")
    return folders
