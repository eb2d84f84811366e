"""A metric by axis values, and the task that did best."""

import math
import statistics
from collections.abc import Iterator, Sequence

from msgspec import Struct

from covey.model.errors import InputError, suggest
from covey.model.result import Result
from covey.reports.table import table
from covey.reports.text import DIM, Palette, printable
from covey.store.run import Run, recorded_results


class MetricRow(Struct, frozen=True):
    axes: dict[str, str]
    mean: float
    lowest: float
    highest: float
    tasks: int


class MetricTable(Struct, frozen=True):
    metric: str
    rows: list[MetricRow]
    best: Result | None
    left_out: int
    """Tasks that have the metric, but are red or have no finite value."""


def metric_table(
    run: Run, metric: str, *, by: Sequence[str] = (), maximize: bool = False, top: int | None = None
) -> MetricTable:
    """Only green tasks count. Without `by`, each combination of values is a row. `top` keeps the best rows."""
    by = [by] if isinstance(by, str) else by
    groups: dict[tuple[tuple[str, str], ...], list[float]] = {}
    names, axes, best, left_out = {"seconds": None}, dict[str, None](), None, 0
    sign = -1 if maximize else 1
    for result in recorded_results(run):
        metrics = {"seconds": result.seconds, **result.metrics} if result.attempts else {}
        names |= dict.fromkeys(metrics)
        if (value := metrics.get(metric)) is None:
            continue
        axes |= dict.fromkeys(values := result.axes)
        if result.verdict.red or not math.isfinite(value):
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
    for row in found.rows:
        figures = [f"{row.lowest:.6g}", f"{row.highest:.6g}", f"{row.tasks:,}"] if several else []
        rows.append([*(row.axes.get(axis, "-") for axis in axes), f"{row.mean:.6g}", *figures])
    yield from table(heads, rows, len(axes), paint)
    if found.left_out:
        yield paint(f"Left out as red or not finite: {found.left_out:,}", DIM)
    if best := found.best:
        value = best.metrics.get(found.metric, best.seconds)
        yield f"Best ({'highest' if maximize else 'lowest'}): {printable(f'{best.id} with {found.metric}')} {value:.6g}"
