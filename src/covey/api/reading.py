"""Compares stored runs, asks their history, and copies out what they kept."""

from __future__ import annotations

import itertools
import os
import re
from typing import TYPE_CHECKING

from covey.api.arguments import Path, RunName, Store, Words, run_or_file, server_of, state_folder, stored_run, words
from covey.model.errors import InputError
from covey.model.history import FlakyTable, History
from covey.model.ids import id_matcher
from covey.model.text import escape_surrogates
from covey.reports.diff import Diff, checked_problems, compare as compare_verdicts
from covey.reports.diff_sides import AxisValueSide, DiffSide
from covey.reports.tree import write_result
from covey.reports.workers import WorkerSide, means_workers
from covey.store.database import Database
from covey.store.flakiness import flaky_table
from covey.store.history import history_of
from covey.store.run import Run, earlier_runs, first_whole, recorded_results, run_before
from covey.suite import scalars
from covey.suite.place import Place
from covey.suite.template import NAME

if TYPE_CHECKING:
    from covey.reports.comparison import Comparison

Source = Run | int | Path


def diff(
    before: Source | None = None,
    after: Source | None = None,
    *,
    run: RunName | None = None,
    state: Store = None,
    fail_on: Words | None = None,
) -> Diff:
    """Compares two runs. Each side is a run, its number, name or commit, or a file that --json wrote.

    By default they are the last run without --failed, and the latest before it that is comparable.

    Two texts such as "py=3.11" and "py=3.12" compare two values of an axis within `run`, by default the latest.
    """
    problems = checked_problems(None if fail_on is None else words(fail_on, "--fail-on"))
    earlier, later, passed_over = _sides(before, after, run, state)
    found = compare_verdicts(earlier, later, problems)
    found.passed_over = sorted(passed_over)
    return found


def compare(
    before: Source | None = None,
    after: Source | None = None,
    *,
    metric: str = "seconds",
    threshold: float | str = "2%",
    maximize: bool = False,
    over: Words = (),
    exact: bool = False,
    run: RunName | None = None,
    state: Store = None,
) -> Comparison:
    """Compares a metric between two runs, or two values of an axis, which are given as for `diff`.

    A task's samples are its turns under --repeat, and its values of the axes `over`.
    """
    from covey.reports.comparison import Rules, compare_sides

    rules = Rules(scalars.share(threshold, Place("--threshold")), maximize, exact)
    earlier, later, _ = _sides(before, after, run, state)
    if isinstance(earlier, WorkerSide):
        raise InputError("two workers do not run the same tasks; make an axis of them, and use it in `labels`")
    return compare_sides(earlier, later, scalars.string(metric, Place("--metric")), words(over, "--over"), rules)


def _sides(
    before: Source | None, after: Source | None, run: RunName | None, state: Store
) -> tuple[DiffSide, DiffSide, list[int]]:
    """Returns what a user means to compare, with the runs that were passed over in choosing it."""
    one = _axis_value(before)
    other = _axis_value(after)
    if not (one or other or run is not None):
        earlier, later, passed_over = default_sides(before, after, state)
        return DiffSide(earlier), DiffSide(later), passed_over
    if not (one and other and one[0] == other[0]):
        raise InputError(
            "to compare within one run, as --run does, give two values of one axis, such as: cc=gcc cc=tcc"
        )
    run = stored_run(run, state)
    if means_workers(run, one[0]):
        return WorkerSide(run, one[1]), WorkerSide(run, other[1]), []
    return AxisValueSide(run, *one, other[1]), AxisValueSide(run, *other, other[1]), []


def default_sides(before: Source | None, after: Source | None, state: Store) -> tuple[Run | str, Run | str, list[int]]:
    """Returns the two sides of a diff, with the runs that were passed over in choosing those that are not given."""
    passed_over: list[int] = []
    if after is None:
        latest = stored_run(None, state)
        runs = itertools.chain([latest], earlier_runs(latest))
        whole = first_whole(runs, passed_over)
        # With no whole run to compare it with, the latest run will do after all.
        if whole is None or (before is None and first_whole(earlier_runs(whole), []) is None):
            whole = latest
            passed_over.clear()
        after = whole
    later = run_or_file(after, state)
    if before is None:
        return _run_before(later, state, passed_over), later, passed_over
    judged = later if isinstance(later, Run) else None
    return run_or_file(before, state, is_baseline=True, judged=judged), later, passed_over


def _run_before(later: Run | str, state: Store, passed_over: list[int]) -> Run:
    """Returns the run to compare `later` with. For a file, that is the latest."""
    if not isinstance(later, Run):
        latest = stored_run(None, state)
        return first_whole(itertools.chain([latest], earlier_runs(latest)), passed_over) or latest
    if earlier := run_before(later, passed_over):
        return earlier
    raise InputError(f"there is no run before run {later.number} to compare it with; name a --json file")


def _axis_value(side: Source | None) -> tuple[str, str] | None:
    """Returns the axis and the value of a side such as cc=gcc, unless that is a file's name."""
    parts = re.fullmatch(rf"({NAME})=(.*)", side, re.DOTALL) if isinstance(side, str) else None
    return (parts[1], parts[2]) if parts and not os.path.exists(parts[0]) else None


def history(id: str, *, state: Store = None) -> History:
    """Returns the results of a task, test or case in all runs that the history has. A pattern must match one."""
    text = escape_surrogates(scalars.string(id, Place("the id")))
    if server := server_of(state):
        return server.history(text)
    return history_of(Database(state_folder(state)), text)


def flaky(*, last: int | None = None, state: Store = None) -> FlakyTable:
    """Ranks the tasks and cases that have both passed and failed on the same code, in all or the `last` runs."""
    last = last if last is None else scalars.integer(last, Place("--last"), 1, 1 << 30)
    if server := server_of(state):
        return server.flaky(last)
    return flaky_table(Database(state_folder(state)), last)


def write_markdown(run: Run, path: Path, *, baseline: Run | Path | None = None, fail_on: Words | None = None) -> None:
    """Writes what `--markdown` does. Without a baseline, failures are new since the last comparable run."""
    from covey.reports.markdown import write_summary

    gate = None if baseline is None else diff(baseline, run, fail_on=fail_on)
    write_summary(run, path, gate)


def fetch(run: RunName | None, folder: Path, *, match: Words = (), state: Store = None) -> dict[str, str]:
    """Writes each task's verdict, output and kept files below the folder. Returns their folders by id."""
    run = stored_run(run, state)
    patterns = words(match, "-k")
    matches = id_matcher(patterns or ["*"])
    results = (result for result in recorded_results(run) if matches(result.id))
    folders = {result.id: os.fsdecode(write_result(result, os.fsencode(folder))) for result in results}
    if patterns and not folders:
        raise InputError(f"-k {patterns[0]} matches no result of run {run.number}; it must match a whole id")
    return folders
