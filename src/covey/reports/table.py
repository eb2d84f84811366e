"""Lays out text in columns."""

import unicodedata
from collections.abc import Callable, Iterator, Sequence

from covey.reports.text import BOLD, Palette, printable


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
