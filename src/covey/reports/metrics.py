"""Tabulates metrics by axis values, and finds the row that did best."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

from msgspec import Struct

from covey.model.errors import InputError, suggest
from covey.model.ids import readable_id, root_id
from covey.model.result import Result, measurements_of, stands_for_children
from covey.model.text import count
from covey.model.verdict import Verdict
from covey.reports.table import table
from covey.reports.text import DIM, Palette, printable
from covey.reports.workers import WORKER
from covey.store.run import Run, request_of, result_again

_Key = tuple[str, tuple[tuple[str, str], ...]]  # a task's name, and values by their axes
_OF_EVERY_TASK = ("seconds", "cpu_seconds", "peak_memory")


class MetricRow(Struct, frozen=True):
    """A metric's figures over the tasks that have some axis values, and have passed."""

    axes: dict[str, str]
    mean: float
    lowest: float
    highest: float
    tasks: int
    median: float = math.nan
    deviation: float = math.nan
    """The sample's standard deviation, which a single task does not have."""
    failed: int = 0
    """How many further tasks with these values have not passed, or lack a finite value."""
    task: str = ""
    """The name of those tasks. Tasks with different names do different work, and so never share a row."""


class MetricTable(Struct, frozen=True):
    """A metric by axis values, with the row that did best."""

    metric: str
    rows: list[MetricRow]
    best: Result | None
    """The best task of the best row."""
    left_out: int
    """Tasks that have the metric, but are red, `xfail` or `quarantined`, or have no finite value."""
    best_row: MetricRow | None = None
    """That with the best mean, among those in which the smallest share of tasks has failed."""
    failed_rows: list[MetricRow] = []
    """Those in which no task has passed. Their figures are NaN."""


def has_failed(verdict: Verdict) -> bool:
    """Says whether the figures of a result with this verdict are not to be trusted."""
    return verdict.red or verdict in (Verdict.XFAIL, Verdict.QUARANTINED)


class Sample(Struct, gc=False):
    """What the tables need of one result."""

    id: str
    task: str
    axes: dict[str, str]  # without that of --repeat
    values: dict[str, str]  # all that --by can name
    measured: dict[str, float]
    verdict: Verdict
    is_parent: bool


def samples_of(run: Run) -> Iterator[Sample]:
    has_turns = bool(request_of(run).selection.repeat)
    for result in run.results():
        axes = result.axes
        values = {WORKER: result.worker or "-", **axes, **result.fields}
        if has_turns:
            axes.pop("repeat", None)
        yield Sample(
            id=result.id,
            task=result.task,
            axes=axes,
            values=values,
            measured=measurements_of(result),
            verdict=result.verdict,
            is_parent=stands_for_children(result),
        )


class MetricTally:
    """One metric's values in a run, in groups by the axes `by`, or without those by all axes."""

    def __init__(self, run: Run, metric: str, by: Sequence[str]) -> None:
        self._run = run
        self.metric = metric
        self.by = by
        self._groups: dict[_Key, list[tuple[float, str]]] = defaultdict(list)  # values, with their tasks' ids
        self._failed = Counter[_Key]()
        self._reporting = set[str]()
        self._left_out = 0

    def add(self, sample: Sample) -> None:
        axes = ((axis, sample.values.get(axis, "-")) for axis in self.by) if self.by else sample.axes.items()
        key = sample.task, tuple(axes)
        value = sample.measured.get(self.metric)
        if value is not None:
            self._reporting.add(sample.task)
        if has_failed(sample.verdict) or not math.isfinite(value or 0) or (value is None and self._lacks(sample)):
            self._failed[key] += not sample.is_parent
            self._left_out += value is not None
        elif value is not None:
            self._groups[key].append((value, sample.id))

    def _lacks(self, sample: Sample) -> bool:
        """Says whether a result without the metric should have had it."""
        has_run = bool(sample.measured) and sample.verdict is not Verdict.SKIP
        return has_run and self.metric not in _OF_EVERY_TASK and sample.id == root_id(sample.id)

    @cached_property
    def rows(self) -> list[MetricRow]:
        return [_row(key, [value for value, _ in own], self._failed[key]) for key, own in self._groups.items()]

    def best_id(self, row: MetricRow, maximize: bool) -> str:
        choose = max if maximize else min
        return choose(self._groups[_key_of(row)], key=lambda each: each[0])[1]

    def table(self, maximize: bool, top: int | None = None) -> MetricTable:
        sign = -1 if maximize else 1
        ranked = sorted(self.rows, key=lambda row: (row.failed / (row.failed + row.tasks), sign * row.mean))
        best_row = next(iter(ranked), None)
        best = result_again(self._run, self.best_id(best_row, maximize)) if best_row else None
        empty = [
            _row(key, [], number)
            for key, number in self._failed.items()
            if number and key[0] in self._reporting and key not in self._groups
        ]
        rows = self.rows if top is None else ranked[:top]
        return MetricTable(self.metric, rows, best, left_out=self._left_out, best_row=best_row, failed_rows=empty)


def metric_table(
    run: Run, metric: str, *, by: Sequence[str] = (), maximize: bool = False, top: int | None = None
) -> MetricTable:
    """Returns a metric by the values of axes, or of their fields, over the tasks that passed.

    Without `by`, each combination of values is a row, with all its turns. `top` keeps the best rows.
    """
    tally = MetricTally(run, metric, [by] if isinstance(by, str) else by)
    metrics = {"seconds": None}
    known_axes = dict[str, None]()
    for sample in samples_of(run):
        tally.add(sample)
        metrics |= dict.fromkeys(sample.measured)
        if metric in sample.measured:
            known_axes |= dict.fromkeys(sample.values)
    if metric not in metrics:
        raise InputError(f"--metric {metric}: no task of run {run.number} reported it; {suggest(metric, metrics)}")
    for axis in tally.by:
        if axis not in known_axes:
            raise InputError(f"--by {axis}: no task with {metric} has this axis; {suggest(axis, known_axes)}")
    return tally.table(maximize, top)


def _row(key: _Key, values: list[float], failed: int) -> MetricRow:
    task, axes = key
    if not values:
        return MetricRow(
            dict(axes), mean=math.nan, lowest=math.nan, highest=math.nan, tasks=0, failed=failed, task=task
        )
    mean = statistics.mean(values) if values[1:] else values[0]
    deviation = math.hypot(*(value - mean for value in values)) / math.sqrt(len(values) - 1) if values[1:] else math.nan
    return MetricRow(
        axes=dict(axes),
        mean=mean,
        lowest=min(values),
        highest=max(values),
        tasks=len(values),
        median=statistics.median(values),
        deviation=deviation,
        failed=failed,
        task=task,
    )


def _key_of(row: MetricRow) -> _Key:
    return row.task, tuple(row.axes.items())


def metric_lines(tables: Sequence[MetricTable], maximize: bool, is_cut: bool, paint: Palette) -> Iterator[str]:
    """Yields one table of several metrics. The first decides its order."""
    first = tables[0]
    of_tables = [{_key_of(row): row for row in (*each.rows, *each.failed_rows)} for each in tables]
    keys = [*map(_key_of, first.rows)] if is_cut else list({key: None for rows in of_tables for key in rows})
    heads = list({axis: None for _, axes in keys for axis, _ in axes})
    cells = [[dict(axes).get(axis, "-") for _, axes in keys] for axis in heads]
    if has_names := len({task for rows in of_tables for task, _ in rows}) > 1:
        heads.insert(0, "task")
        cells.insert(0, [task for task, _ in keys])
    labels = len(heads)
    several = any(row.tasks + row.failed > 1 for rows in of_tables for row in rows.values())
    for found, rows in zip(tables, of_tables, strict=True):
        figures = {found.metric: "mean"}
        if several:
            figures = {f"mean {found.metric}": "mean", "median": "median", "sd": "deviation"}
            figures |= {"min": "lowest", "max": "highest"} if len(tables) == 1 else {}
        digits = digits_needed({row.mean for row in found.rows})
        for head, field in figures.items():
            heads.append(head)
            own = 3 if field == "deviation" else digits
            cells.append([figure(getattr(rows[key], field), own) if key in rows else "-" for key in keys])
    for head in ("tasks", "failed"):
        numbers = [max(getattr(rows[key], head) for rows in of_tables if key in rows) for key in keys]
        if any(numbers) and (several or head == "failed"):
            heads.append("passed" if head == "tasks" and any(row.failed for row in of_tables[0].values()) else head)
            cells.append([f"{number:,}" for number in numbers])
    yield from table(heads, list(zip(*cells, strict=True)), labels, paint)
    if first.left_out:
        yield paint(f"Left out as not passed or not finite: {first.left_out:,}", DIM)
    for found in tables:
        yield from best_lines(found, maximize, has_names, paint)


def best_lines(found: MetricTable, maximize: bool, has_names: bool, paint: Palette) -> Iterator[str]:
    """Yields what there is to say of the best row. `has_names` says whether rows differ in their tasks' names."""
    best = found.best
    row = found.best_row
    if not (best and row):
        return
    value = figure(row.mean, digits_needed({each.mean for each in found.rows}))
    sign = -1 if maximize else 1
    if passed_over := sum(sign * each.mean < sign * row.mean for each in found.rows):
        rows = count(passed_over, "row")
        yield paint(f"Not taken for the best {printable(found.metric)}, since tasks have failed there: {rows}", DIM)
    what = f"{readable_id(best.id)} with {found.metric} {value}"
    if row.tasks + row.failed > 1 or row.axes.keys() != best.axes.keys():
        name = ", ".join([row.task] * has_names + [*map("=".join, row.axes.items())]) or row.task
        failed = f"; {row.failed:,} more failed" if row.failed else ""
        what = f"{name} with mean {found.metric} {value} over {count(row.tasks, 'task')}{failed}"
    yield f"Best ({'highest' if maximize else 'lowest'}): {printable(what)}"


def digits_needed(values: set[float]) -> int:
    """Returns the fewest digits that keep the values apart, but for the noise of arithmetic."""
    return max(range(6, 13), key=lambda digits: len({f"{value:.{digits}g}" for value in values}))


def figure(value: float, digits: int) -> str:
    if math.isnan(value):
        return "-"
    return f"{value:.0f}" if 10**digits <= abs(value) < 1e15 else f"{value:.{digits}g}"
