"""Columns of text."""

import unicodedata
from collections.abc import Iterator, Sequence

from covey.reports.text import BOLD, Palette, printable


def width(text: str) -> int:
    """In a terminal's cells."""
    if text.isascii():
        return len(text)
    return sum(0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)


def padded(text: str, cells: int) -> str:
    return text + " " * (cells - width(text))


def table(heads: Sequence[str], rows: Sequence[Sequence[str]], labels: int, paint: Palette) -> Iterator[str]:
    """The first `labels` columns stand to the left, and the figures to the right."""
    lines = [[*map(printable, row)] for row in (heads, *rows)]
    widths = [max(map(width, column)) for column in zip(*lines, strict=True)]
    for number, line in enumerate(lines):
        cells = (padded(cell, widths[n]) if n < labels else cell.rjust(widths[n]) for n, cell in enumerate(line))
        text = "  ".join(cells).rstrip()
        yield text if number else paint(text, BOLD)
