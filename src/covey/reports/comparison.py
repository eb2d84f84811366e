"""Compares a metric between two sets of results, cell by cell."""

import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from covey.model.errors import InputError, suggest
from covey.model.ids import parse_task_id, readable_id, root_id, task_id
from covey.model.statistics import ALPHA, holm, least_p_value, rank_test, ratio_interval, relative_change, turns_needed
from covey.model.text import count, join_truncated
from covey.model.verdict import Verdict
from covey.reports.diff_sides import DiffSide
from covey.reports.metrics import figure, has_failed
from covey.reports.table import table
from covey.reports.text import BOLD, DIM, GREEN, RED, YELLOW, Palette, printable

Outcome = Literal["better", "worse", "same", "too few samples", "failed"]
_COLOURS: dict[Outcome, str] = {"failed": RED, "worse": RED, "better": GREEN, "too few samples": YELLOW, "same": DIM}
_WIDEST_SAME = 0.1  # an interval that allows a larger change than this does not show that nothing has changed
_MAX_UNCHANGED_SHOWN = 40


class ComparedCell(Struct, frozen=True):
    """One task on both sides of a comparison. A figure that cannot be had is None."""

    id: str
    outcome: Outcome
    """`failed` if it has not always passed on the second side, unless it has failed on the first too."""
    before: float | None
    after: float | None
    """These two are medians."""
    samples: tuple[int, int]
    failures: tuple[int, int]
    ratio: float | None = None
    interval: tuple[float, float] | None = None
    """The ratio's 95% interval, for this cell alone."""
    p_value: float | None = None
    """That of the rank test, corrected for the number of cells."""


class Comparison(Struct, frozen=True):
    """The result of `covey compare`."""

    before: str
    after: str
    metric: str
    cells: list[ComparedCell]
    geometric_mean: float | None
    """That of the cells' ratios."""
    warnings: list[str]
    unfinished: bool = False

    @property
    def ok(self) -> bool:
        """Whether the second side is complete, and no cell is worse or has failed."""
        return not self.unfinished and all(cell.outcome not in ("worse", "failed") for cell in self.cells)


class Samples(Struct):
    """The measured values and the failures of one cell on one side."""

    values: list[float] = []
    failures: int = 0
    workers: set[str] = field(default_factory=set)
    retried: int = 0


class Rules(Struct, frozen=True):
    """What counts as a change, and as a change for the worse."""

    threshold: float
    maximize: bool = False
    is_exact: bool = False
    """Whether the metric has no noise, so that one sample is enough."""


def compare_sides(one: DiffSide, other: DiffSide, metric: str, over: Collection[str], rules: Rules) -> Comparison:
    """Compares two sides. The values of the axes `over` are samples of one cell, as the turns of --repeat are."""
    before = _samples_of(one, metric, over)
    after = _samples_of(other, metric, over)
    ids = [id for id in before if id in after and (before[id].values or after[id].values)]
    if not ids:
        raise InputError(f"{one.label} and {other.label} have no task in common that has passed with {metric}")
    sides = {id: (before[id], after[id]) for id in ids}
    failing = [id for id in after if after[id].failures and id not in sides]
    sides |= {id: (Samples(), after[id]) for id in failing if id not in before or not before[id].failures}
    cells = compared_cells(sides, rules)
    warnings = []
    if broken := [readable_id(id) for id in failing if id not in sides]:
        warnings.append(f"there is nothing to compare for {join_truncated(broken, 3)}, which failed on both sides")
    for side, own, rest in ((one, before, after), (other, after, before)):
        if alone := [readable_id(id) for id in own if id not in rest and own[id].values]:
            warnings.append(f"only {side.label} has {metric} for {join_truncated(alone, 3)}")
    measured_on_both = [id for id in ids if before[id].values and after[id].values]
    if apart := [readable_id(id) for id in measured_on_both if before[id].workers != after[id].workers]:
        warnings.append(f"the sides of {join_truncated(apart, 3)} ran on different workers, which may differ in speed")
    varying = (id for id in ids for side in (before[id], after[id]) if len(set(side.values)) > 1)
    if rules.is_exact and (id := next(varying, None)):
        warnings.append(
            f"{metric} differs between the samples of {readable_id(id)}, so --exact may take noise for a change"
        )
    if retried := sum(side[id].retried for id in ids for side in (before, after)):
        warnings.append(f"{count(retried, 'turn')} passed only on a retry, and the failed attempts are not counted")
    if other.unfinished:
        warnings.append(f"{other.label} {other.unfinished}")
    ratios = [cell.ratio for cell in cells if cell.ratio]
    mean = statistics.geometric_mean(ratios) if ratios else None
    return Comparison(one.label, other.label, metric, cells, mean, warnings, bool(other.unfinished))


def _samples_of(side: DiffSide, metric: str, over: Collection[str]) -> dict[str, Samples]:
    cells: dict[str, Samples] = defaultdict(Samples)
    metrics = dict.fromkeys(("seconds", "cpu_seconds"))
    axes: dict[str, None] = {}
    for row in side.turns():
        if not row.is_task or row.own_verdict or row.verdict is Verdict.SKIP:
            continue
        root = root_id(row.id)
        name, values = parse_task_id(root)
        axes |= dict.fromkeys(values)
        kept = {axis: value for axis, value in values.items() if axis not in (*over, "repeat", side.axis)}
        cell = cells[task_id(name, kept) + row.id[len(root) :]]
        measured = row.measurements()
        metrics |= dict.fromkeys(measured)
        cell.retried += row.verdict is Verdict.FLAKY
        if has_failed(row.verdict) or not math.isfinite(measured.get(metric, 0)):
            cell.failures += 1
        elif metric in measured:
            cell.values.append(measured[metric])
            cell.workers.add(row.worker or "")
    for axis in over:
        if axis not in axes:
            raise InputError(f"--over {axis}: {side.label} has no such axis; {suggest(axis, axes)}")
    if metric not in metrics and not any(cell.failures for cell in cells.values()):
        raise InputError(f"--metric {metric}: no task of {side.label} reported it; {suggest(metric, metrics)}")
    return dict(cells)


def compared_cells(sides: Mapping[str, tuple[Samples, Samples]], rules: Rules) -> list[ComparedCell]:
    tested = [id for id, (old, new) in sides.items() if old.values and new.values and not rules.is_exact]
    p_values = dict(zip(tested, holm([rank_test(*(side.values for side in sides[id])) for id in tested]), strict=True))
    return [_cell(id, old, new, p_values.get(id), len(tested), rules) for id, (old, new) in sides.items()]


def _cell(id: str, old: Samples, new: Samples, p_value: float | None, cells: int, rules: Rules) -> ComparedCell:
    """Judges one cell. `cells` is the number of tested cells, for which `p_value` has been corrected."""
    sizes = len(old.values), len(new.values)
    before, after = (statistics.median(side.values) if side.values else None for side in (old, new))
    ratio = interval = None
    outcome: Outcome = "too few samples"
    if before is not None and after is not None:
        if min(*old.values, *new.values) > 0:
            ratio = after / before
            if not rules.is_exact and (ends := ratio_interval(old.values, new.values)):
                interval = min(ends[0], ratio), max(ends[1], ratio)
        risen = relative_change(before, after)
        widest = max(_WIDEST_SAME, 2 * rules.threshold)
        is_unsure = interval and not 1 - widest <= interval[0] <= interval[1] <= 1 + widest
        if p_value is None or p_value <= ALPHA:
            is_same = abs(risen) <= rules.threshold * (1 + 1e-9)
            outcome = "same" if is_same else "better" if (risen > 0) == rules.maximize else "worse"
        elif least_p_value(*sizes) * cells <= ALPHA and not is_unsure:
            # A change that would be significant but for the correction is no sign that nothing has changed.
            is_suspect = abs(risen) > rules.threshold and interval and not interval[0] <= 1 <= interval[1]
            outcome = "too few samples" if is_suspect else "same"
    if new.failures and not (old.failures and new.values):
        outcome = "failed"
    return ComparedCell(
        id=id,
        outcome=outcome,
        before=before,
        after=after,
        samples=sizes,
        failures=(old.failures, new.failures),
        ratio=ratio,
        interval=interval,
        p_value=p_value,
    )


def for_highest(found: Comparison) -> Comparison:
    """Returns a comparison as it is with --maximize."""
    opposites: dict[Outcome, Outcome] = {"better": "worse", "worse": "better"}
    cells = [replace(cell, outcome=opposites.get(cell.outcome, cell.outcome)) for cell in found.cells]
    return replace(found, cells=cells)


def cells_by_outcome(found: Comparison) -> dict[Outcome, list[ComparedCell]]:
    """Returns the cells of each outcome, the most pressing first."""
    return {outcome: [cell for cell in found.cells if cell.outcome == outcome] for outcome in _COLOURS}


def comparison_lines(found: Comparison, paint: Palette, everything: bool) -> Iterator[str]:
    """Yields a row for each cell, and the totals. Of many cells, it yields by default those that have changed."""
    by_outcome = cells_by_outcome(found)
    shown = found.cells
    if not everything and len(shown) > _MAX_UNCHANGED_SHOWN:
        changed = [*by_outcome["failed"], *by_outcome["worse"], *by_outcome["better"]]
        unchanged = [*by_outcome["too few samples"], *by_outcome["same"]]
        shown = changed + unchanged[: max(0, _MAX_UNCHANGED_SHOWN - len(changed))]
    lines = table(heads_of(found), [*map(cell_texts, shown)], 1, paint)
    yield next(lines)
    for line, cell in zip(lines, shown, strict=True):
        yield f"{line}  {paint(cell.outcome, _COLOURS[cell.outcome])}{failures_text(cell)}"
    if len(shown) < len(found.cells):
        yield paint(f"and {len(found.cells) - len(shown):,} more without a change; -v lists all", DIM)
    yield from conclusion_lines(found, paint)


def conclusion_lines(found: Comparison, paint: Palette) -> Iterator[str]:
    by_outcome = cells_by_outcome(found)
    yield from (f"{paint('warning:', YELLOW)} {printable(text)}" for text in found.warnings)
    if unsure := by_outcome["too few samples"]:
        needed = turns_needed(len(found.cells))
        advice = "run more turns, or on a quieter machine"
        if all(min(cell.samples) < needed for cell in unsure):
            advice = f"it takes --repeat {needed} at least, or --exact if {found.metric} has no noise"
        yield paint(printable(f"Nothing is known of {count(len(unsure), 'cell')}; {advice}"), YELLOW)
    counts = ", ".join(f"{len(cells):,} {outcome}" for outcome, cells in by_outcome.items() if cells)
    mean = f"; geometric mean of the ratios {found.geometric_mean:.3f}" if found.geometric_mean else ""
    colour = RED if not found.ok else YELLOW if unsure else GREEN
    title = paint(printable(f"From {found.before} to {found.after}"), f"{BOLD};{colour}")
    yield f"{title}: {counts}{mean}"


def heads_of(found: Comparison) -> list[str]:
    return [found.metric, found.before, found.after, "ratio", "95% interval", "samples"]


def failures_text(cell: ComparedCell) -> str:
    return f" ({cell.failures[0]} and {cell.failures[1]} did not pass)" if any(cell.failures) else ""


def cell_texts(cell: ComparedCell) -> list[str]:
    medians = ["-" if median is None else figure(median, 4) for median in (cell.before, cell.after)]
    interval = "{:.3f} to {:.3f}".format(*cell.interval) if cell.interval else "-"
    return [
        readable_id(cell.id),
        *medians,
        f"{cell.ratio:.3f}" if cell.ratio else "-",
        interval,
        "{}+{}".format(*cell.samples),
    ]
