"""The view's plots and comparisons. Each is what `covey report --metric` or `covey compare` prints.

A page cannot ask for more once it is written, so it gets those most likely to be wanted, up to fixed limits.
"""

import contextlib
import itertools
import math
import shlex
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from covey.model.errors import InputError
from covey.model.ids import unescape
from covey.model.statistics import DEFAULT_THRESHOLD
from covey.reports import comparison
from covey.reports.diff_sides import AxisValueSide, DiffSide
from covey.reports.metrics import MetricTally, best_lines, digits_needed, figure, samples_of
from covey.reports.text import PLAIN, printable
from covey.store.run import Run

_MAX_SAMPLES = 500_000  # tasks times plots
_MAX_PLOTS = 300
_MAX_POINTS = 20_000  # of one plot
_MAX_ALL_POINTS = 60_000
_MAX_COMPARED = 50_000  # tasks times comparisons
_MAX_COMPARISONS = 60
_MAX_VALUES_IN_ALL_PAIRS = 4  # the values of a larger axis are compared only with its first
_MAX_VALUES_COMPARED = 12
_MAX_CELLS = 500

Axes = Mapping[str, Sequence[str]]


class Point(Struct, array_like=True, gc=False):
    """A row of a metric's table."""

    task: str
    values: list[str]
    mean: float
    text: str
    passed: int
    failed: int
    lowest_id: str
    highest_id: str


class Best(Struct):
    """The lowest or the highest point of a plot, by its index, and what the terminal says of it."""

    point: int | None
    id: str
    lines: list[str]


class Plot(Struct):
    """A metric by up to two axes. One without any has no points, but names the best task."""

    metric: str
    by: Sequence[str]
    points: list[Point]
    best: dict[str, Best]  # for "lowest" and "highest"
    left_out: int
    failed_points: int


class Compared(Struct):
    """A comparison, with its rows and conclusion for "lowest" and for "highest" being the better."""

    title: str
    command: str
    heads: list[str]
    rows: dict[str, list[tuple[str, list[str], str, float | None, tuple[float, float] | None]]]
    lines: dict[str, list[str]]
    left_out: int


def plots(run: Run, sizes: Mapping[str, Mapping[str, int]]) -> list[Plot]:
    """Returns the likeliest plots. `sizes` has for each metric the number of values of each of its axes."""
    tallies = []
    points = 0
    in_turns = itertools.zip_longest(*itertools.starmap(_plot_choices, sizes.items()))
    for metric, by in filter(None, itertools.chain(*in_turns)):
        own = min(run.tasks, math.prod(sizes[metric][axis] for axis in by)) if by else 0
        if own <= _MAX_POINTS and points + own <= _MAX_ALL_POINTS:
            points += own
            tallies.append(MetricTally(run, metric, by))
        if len(tallies) == _MAX_PLOTS or len(tallies) * run.tasks > _MAX_SAMPLES:
            break
    tallies = tallies[: _MAX_SAMPLES // (run.tasks or 1)]
    if not tallies:
        return []
    for sample in samples_of(run):
        for tally in tallies:
            tally.add(sample)
    return [*map(_plot, tallies)]


def _plot_choices(metric: str, sizes: Mapping[str, int]) -> Iterator[tuple[str, tuple[str, ...]]]:
    singles = [(axis,) for axis in sizes]
    pairs = [*itertools.combinations(sizes, 2)]
    for by in [*pairs[:1], *singles[:1], (), *singles[1:], *pairs[1:]]:
        if by or metric != "seconds" or not sizes:
            yield metric, by


def _plot(tally: MetricTally) -> Plot:
    rows = tally.rows
    has_names = len({row.task for row in rows}) > 1
    shown = rows if tally.by or len(rows) <= _MAX_POINTS // 100 else []
    digits = digits_needed({row.mean for row in shown})
    points = [
        Point(
            task=row.task,
            values=[printable(row.axes[axis]) for axis in tally.by],
            mean=row.mean,
            text=figure(row.mean, digits),
            passed=row.tasks,
            failed=row.failed,
            lowest_id=tally.best_id(row, maximize=False),
            highest_id=tally.best_id(row, maximize=True),
        )
        for row in shown
    ]
    best = {}
    for direction in ("lowest", "highest"):
        table = tally.table(maximize=direction == "highest")
        index = next((at for at, row in enumerate(shown) if row is table.best_row), None)
        lines = [*best_lines(table, direction == "highest", has_names, PLAIN)]
        best[direction] = Best(index, table.best.id if table.best else "", lines)
    return Plot(printable(tally.metric), tally.by, points, best, table.left_out, len(table.failed_rows))


def comparisons(run: Run, previous: Run | None, metrics: Sequence[str], axes: Axes) -> tuple[list[Compared], int]:
    """Compares a run with the previous one, and pairs of its axes' values. It also returns how many it leaves out."""
    pairs = [(axis, *pair) for axis, values in axes.items() for pair in _pairs(values)]
    choices = [(metric, pair) for metric in metrics for pair in [*([None] if previous else []), *pairs]]
    most = min(_MAX_COMPARISONS, _MAX_COMPARED // (run.tasks or 1))
    found = []
    for metric, pair in choices[:most]:
        with contextlib.suppress(InputError):  # the sides have nothing in common
            if pair:
                axis, one, other = pair
                sides: tuple[DiffSide, DiffSide] = (
                    AxisValueSide(run, axis, one, other),
                    AxisValueSide(run, axis, other, other),
                )
                values = (unescape(value).replace(",", "\\,") for value in (one, other))
                words = [*(f"{axis}={value}" for value in values), "--run", str(run.number)]
            elif previous:
                sides = DiffSide(previous), DiffSide(run)
                words = [str(previous.number), str(run.number)]
            compared = comparison.compare_sides(*sides, metric, (), comparison.Rules(DEFAULT_THRESHOLD))
            found.append(_compared(compared, shlex.join(["covey", "compare", *words, "--metric", metric])))
    return found, max(0, len(choices) - most)


def _pairs(values: Sequence[str]) -> list[tuple[str, str]]:
    if len(values) <= _MAX_VALUES_IN_ALL_PAIRS:
        return [*itertools.combinations(values, 2)]
    return [(values[0], other) for other in values[1:]] if len(values) <= _MAX_VALUES_COMPARED else []


def _compared(found: comparison.Comparison, command: str) -> Compared:
    title = printable(f"{found.metric}: {found.before} to {found.after}")
    heads = [*map(printable, comparison.heads_of(found))]
    left_out = max(0, len(found.cells) - _MAX_CELLS)
    compared = Compared(title, printable(command), heads, rows={}, lines={}, left_out=left_out)
    for direction, own in (("lowest", found), ("highest", comparison.for_highest(found))):
        cells = itertools.chain(*comparison.cells_by_outcome(own).values())
        compared.rows[direction] = [
            (
                cell.outcome,
                [*map(printable, comparison.cell_texts(cell))],
                comparison.failures_text(cell),
                cell.ratio,
                cell.interval,
            )
            for cell in itertools.islice(cells, _MAX_CELLS)
        ]
        compared.lines[direction] = [*comparison.conclusion_lines(own, PLAIN)]
    return compared
