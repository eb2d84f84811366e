"""Lays out text in columns."""

import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence

from covey.model.verdict import Verdict
from covey.reports.text import BOLD, DIM, Palette, colour_of, printable


def width(text: str) -> int:
    """Returns how many cells of a terminal the text takes."""
    if text.isascii():
        return len(text)
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text if not unicodedata.combining(c))


def padded(text: str, cells: int) -> str:
    return text + " " * (cells - width(text))


def table(
    heads: Sequence[str],
    rows: Sequence[Sequence[str]],
    labels: int,
    paint: Palette,
    figure_colour: Callable[[str, str], str] | None = None,
) -> Iterator[str]:
    """Yields the line of heads, and a line for each row.

    The first `labels` columns are aligned to the left, and the figures after them to the right. `figure_colour` takes
    a figure's head and the figure.
    """
    lines = [[*map(printable, row)] for row in (heads, *rows)]
    widths = [max(map(width, column)) for column in zip(*lines, strict=True)]
    for number, line in enumerate(lines):
        cells = [padded(cell, widths[n]) if n < labels else cell.rjust(widths[n]) for n, cell in enumerate(line)]
        if number and figure_colour:
            cells[labels:] = (paint(cells[n], figure_colour(heads[n], line[n])) for n in range(labels, len(line)))
        text = "  ".join(cells).rstrip()
        yield text if number else paint(text, BOLD)


def verdict_table(head: str, rows: Sequence[tuple[str, Mapping[str, int]]], paint: Palette) -> Iterator[str]:
    """Yields a table of counts, with a line for each labelled row and a column for each verdict that occurs."""
    verdicts = [verdict for verdict in Verdict if any(counts.get(verdict) for _, counts in rows)]
    cells = [
        [label, *(f"{counts[each]:,}" if counts.get(each) else "." for each in verdicts)] for label, counts in rows
    ]

    def colour(verdict: str, cell: str) -> str:
        return DIM if cell == "." else colour_of(Verdict(verdict))

    return table([head, *verdicts], cells, 1, paint, colour)
