"""Tabulates a metric by axis values, and finds the task that did best."""

import math
import statistics
from collections.abc import Iterator, Sequence

from msgspec import Struct

from covey.model.errors import InputError, suggest
from covey.model.ids import readable_id
from covey.model.result import Result
from covey.model.verdict import Verdict
from covey.reports.table import table
from covey.reports.text import DIM, Palette, printable
from covey.reports.workers import WORKER
from covey.store.run import Run, recorded_results


class MetricRow(Struct, frozen=True):
    """A metric's figures over the tasks that have some axis values."""

    axes: dict[str, str]
    mean: float
    lowest: float
    highest: float
    tasks: int


class MetricTable(Struct, frozen=True):
    """A metric by axis values, with the task that did best."""

    metric: str
    rows: list[MetricRow]
    best: Result | None
    left_out: int
    """Tasks that have the metric, but are red, `xfail` or `quarantined`, or have no finite value."""


def metric_table(
    run: Run, metric: str, *, by: Sequence[str] = (), maximize: bool = False, top: int | None = None
) -> MetricTable:
    """Returns a metric by axis values, over the tasks that passed.

    Without `by`, each combination of values is a row. `top` keeps the best rows.
    """
    by = [by] if isinstance(by, str) else by
    groups: dict[tuple[tuple[str, str], ...], list[float]] = {}
    names = {"seconds": None}
    axes = dict[str, None]()
    best = None
    left_out = 0
    sign = -1 if maximize else 1
    for result in recorded_results(run):
        metrics = {"seconds": result.seconds, **result.metrics} if result.attempts else {}
        names |= dict.fromkeys(metrics)
        if metric not in metrics:
            continue
        value = metrics[metric]
        values = {WORKER: result.worker or "-", **result.axes} if WORKER in by else result.axes
        axes |= dict.fromkeys(values)
        if result.verdict.red or result.verdict in (Verdict.XFAIL, Verdict.QUARANTINED) or not math.isfinite(value):
            left_out += 1
            continue
        key = tuple((axis, values.get(axis, "-")) for axis in by or values)
        groups.setdefault(key, []).append(value)
        if best is None or sign * value < best[0]:
            best = sign * value, result
    if metric not in names:
        raise InputError(f"--metric {metric}: no task of run {run.number} reported it; {suggest(metric, names)}")
    for axis in by:
        if axis not in axes:
            raise InputError(f"--by {axis}: no task with {metric} has this axis; {suggest(axis, axes)}")
    rows = [
        MetricRow(dict(key), statistics.mean(found), min(found), max(found), len(found))
        for key, found in groups.items()
    ]
    if top is not None:
        rows = sorted(rows, key=lambda row: sign * row.mean)[:top]
    return MetricTable(metric, rows, best and best[1], left_out)


def metric_lines(found: MetricTable, maximize: bool, paint: Palette) -> Iterator[str]:
    axes = list({axis: None for row in found.rows for axis in row.axes})
    several = any(row.tasks > 1 for row in found.rows)
    heads = [*axes, *([f"mean {found.metric}", "min", "max", "tasks"] if several else [found.metric])]
    rows = []
    digits = _digits_needed({row.mean for row in found.rows})
    for row in found.rows:
        figures = [_figure(row.lowest, digits), _figure(row.highest, digits), f"{row.tasks:,}"] if several else []
        rows.append([*(row.axes.get(axis, "-") for axis in axes), _figure(row.mean, digits), *figures])
    yield from table(heads, rows, len(axes), paint)
    if found.left_out:
        yield paint(f"Left out as not passed or not finite: {found.left_out:,}", DIM)
    if best := found.best:
        value = _figure(best.metrics.get(found.metric, best.seconds or 0), digits)
        what = printable(f"{readable_id(best.id)} with {found.metric}")
        yield f"Best ({'highest' if maximize else 'lowest'}): {what} {value}"


def _digits_needed(values: set[float]) -> int:
    """Returns the fewest digits that keep the values apart, but for the noise of arithmetic."""
    return max(range(6, 13), key=lambda digits: len({f"{value:.{digits}g}" for value in values}))


def _figure(value: float, digits: int) -> str:
    return f"{value:.0f}" if 10**digits <= abs(value) < 1e15 else f"{value:.{digits}g}"
