"""Verdicts by axis value, so that "only tcc fails" is seen at a glance."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from covey.model.ids import task_name
from covey.model.matrix import samples
from covey.model.text import count
from covey.model.verdict import GREEN, Verdict
from covey.reports.table import padded, width
from covey.reports.text import BOLD, DIM, Palette, colour_of, printable, shortened
from covey.store.run import Run, matrix_of, recorded_verdicts

ROWS_OF_A_SMALL_AXIS = 12
ROWS_OF_A_LARGE_AXIS = 5
_MAX_RED_VALUES = 20_000
_WIDEST_LABEL = 60

_Row = tuple[str, Counter[str]]


def axis_table(run: Run, paint: Palette) -> Iterator[str]:
    """A small axis shows each value. A large one shows those with the most red."""
    rows = list(_rows(run))
    columns = [verdict for verdict in Verdict if any(counts[verdict] for _, counts in rows)]
    if not columns:
        return
    first = max(width(label) for label, counts in rows if counts)
    widths = [max(len(verdict), *(len(f"{counts[verdict]:,}") for _, counts in rows)) + 2 for verdict in columns]
    yield paint(" " * first + "".join(map(str.rjust, columns, widths)), BOLD)
    for label, counts in rows:
        cells = (
            paint(f"{counts[verdict]:>{size},}", colour_of(verdict))
            if counts[verdict]
            else paint(f"{'.':>{size}}", DIM)
            for verdict, size in zip(columns, widths, strict=True)
        )
        yield padded(label, first) + "".join(cells) if counts else paint(label, DIM)


def _rows(run: Run) -> Iterator[_Row]:
    small, large = _axes(run)
    if not small and not any(verdict.red and verdict is not Verdict.CANCELLED for verdict in run.counts):
        return
    tallies: dict[str, Counter[str]] = defaultdict(Counter)
    red_values = 0
    for pairs, verdict in _verdicts(run):
        for pair in pairs:
            if pair.partition("=")[0] in small:
                tallies[pair][verdict] += 1
            elif verdict not in GREEN and (pair in tallies or red_values < _MAX_RED_VALUES):
                red_values += pair not in tallies
                tallies[pair][verdict] += 1
    by_axis: dict[str, list[str]] = defaultdict(list)
    for pair in tallies:
        by_axis[pair.partition("=")[0]].append(pair)
    for axis in small:
        yield from ((_label(pair), tallies[pair]) for pair in by_axis[axis])

    worst = {a: sorted(by_axis[a], key=lambda pair: -tallies[pair].total())[:ROWS_OF_A_LARGE_AXIS] for a in large}
    if shown := {pair for pairs in worst.values() for pair in pairs}:
        for pairs, verdict in _verdicts(run):
            for pair in shown.intersection(pairs) if verdict in GREEN else ():
                tallies[pair][verdict] += 1
    for axis, pairs in worst.items():
        yield from ((_label(pair), tallies[pair]) for pair in pairs)
        if (more := len(by_axis[axis]) - len(pairs)) > 0:
            about = "at least " if red_values == _MAX_RED_VALUES else ""
            yield f"[{axis} has {about}{count(more, 'more value')} with red]", Counter()


def _axes(run: Run) -> tuple[list[str], list[str]]:
    """Those with several values in this run, by their size. The tasks' names count as the axis ''."""
    spaces = matrix_of(run).spaces
    values: dict[str, set[str]] = {"": set(spaces)}
    for space in spaces.values():
        for axis, some in samples(space, ROWS_OF_A_SMALL_AXIS + 1):
            if len(known := values.setdefault(axis, set())) <= ROWS_OF_A_SMALL_AXIS:
                known.update(some)
    several = {axis: len(known) for axis, known in values.items() if len(known) > 1 and run.tasks > 1}
    small = [axis for axis, number in several.items() if number <= ROWS_OF_A_SMALL_AXIS]
    return small, [axis for axis in several if axis not in small]


def _verdicts(run: Run) -> Iterator[tuple[list[str], str]]:
    for _, id, verdict in recorded_verdicts(run):
        if verdict != Verdict.CANCELLED:
            name = task_name(id)
            inside = id.partition("[")[2]
            yield [f"={name}", *inside.partition("]")[0].split(",")] if inside else [f"={name}"], verdict


def _label(pair: str) -> str:
    return shortened(printable(f"task {pair[1:]}" if pair.startswith("=") else pair), _WIDEST_LABEL)
