"""Reads the rows of a CSV file, as spreadsheets save it and people type it."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator

from msgspec import Struct

from covey.suite.files import ErrorFactory

_DELIMITERS = ("\t", ";", ",", "|")  # of two that fit equally, the first is the less likely within a cell
_ROWS_TO_JUDGE_BY = 200
_NUMBER = re.compile(r"[+-]?(?:[0-9]+[.,]?[0-9]*|[.,][0-9]+)(?:[eE][+-]?[0-9]+)?")
_DECIMAL_COMMA = re.compile(r"[+-]?[0-9]+,[0-9]+(?:[eE][+-]?[0-9]+)?")
_GROUPED = re.compile(
    r"[+-]?[0-9]{1,3}(?:(?:,[0-9]{3})+\.[0-9]+|(?:\.[0-9]{3})+,[0-9]+|(?:[\u00a0\u202f][0-9]{3})+[0-9.,]*)"
)
_GROUPED_BY_POINTS = re.compile(r"[+-]?[1-9][0-9]{0,2}(?:\.[0-9]{3})+")
_UNIT = re.compile(r"[-=:]*|\([^0-9]+\)|\[[^0-9]+\]")
_SPREADSHEET_ERROR = re.compile(r"#(?:N/A|(?:DIV/0|REF|VALUE|NUM|NULL|SPILL)!|NAME\?|#{2,})")


class _Row(Struct):
    """A row that is not empty, with the number of its first line."""

    line: int
    cells: list[str]
    follows_gap: bool

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def rows_of_sheet(lines: list[str], decimal: str, make_error: ErrorFactory) -> list[dict[str, str]]:
    """Returns each row's cells by their fields' names, with a `name`. `decimal` is the suite's word on commas."""
    for number, line in enumerate(lines, 1):
        if not line.isascii() and re.search("[\udc80-\udcff]", line):
            raise make_error(f"line {number} is not UTF-8; save the sheet as CSV UTF-8")
    if lines and (declared := re.fullmatch(r'"?sep=(.)"?', lines[0])):  # Excel's way to say it
        lines = ["", *lines[1:]]
        delimiter = declared[1]
    else:
        delimiter = max(_DELIMITERS, key=lambda each: _fit(lines, each))
    rows = list(_split(lines, delimiter, make_error))
    if not rows:
        return []
    header, *body = rows[_title_rows(rows) :]
    names = _field_names(header, body, make_error)
    tables: list[dict[str, str]] = []
    lines_by_name: dict[str, int] = {}
    for row in body:
        _check_shape(row, header, names, make_error)
        table = {name: _cell(row, column, name, decimal, make_error) for column, name in names.items()}
        if "name" not in table:
            table["name"] = "_".join(table.values())
        if not table["name"]:
            raise make_error(f"line {row.line} has no name; fill that cell, or remove the line")
        if (first := lines_by_name.setdefault(table["name"], row.line)) != row.line:
            cause = f"lines {first} and {row.line} would both be called {table['name'][:200]!r}"
            raise make_error(f"{cause}; remove one, or tell them apart in a column `name`")
        tables.append(table)
    return tables


def _split(lines: list[str], delimiter: str, make_error: ErrorFactory) -> Iterator[_Row]:
    reader = csv.reader((f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    follows_gap = False
    try:
        for cells in reader:
            row = _Row(line, [cell.strip() for cell in cells], follows_gap)
            follows_gap = not row.filled
            line = reader.line_num + 1
            if row.filled:
                yield row
    except csv.Error as error:
        raise make_error(f"line {line} is no CSV ({error}); close each quote, and double one within a cell") from None


def _fit(lines: list[str], delimiter: str) -> tuple[bool, int]:
    """Says how well a delimiter fits: whether it splits most rows, and how many of them into equally many cells."""
    try:
        rows = list(itertools.islice(csv.reader(lines, delimiter=delimiter, skipinitialspace=True), _ROWS_TO_JUDGE_BY))
    except csv.Error:
        return False, -1
    widths = Counter(len(cells) for cells in rows if any(cells))
    agreeing = max((number for width, number in widths.items() if width > 1), default=0)
    splits_most = widths[1] <= widths.total() - widths[1] or agreeing > 1
    is_header_split = any(len(cells) > 1 and any(map(str.isalpha, "".join(cells))) for cells in rows)
    return (True, agreeing) if splits_most and is_header_split else (False, delimiter == ";")


def _title_rows(rows: list[_Row]) -> int:
    """Returns how many rows stand above the header. Those are narrower than the table, or set apart from it."""
    width = Counter(row.filled for row in rows[-_ROWS_TO_JUDGE_BY:] if row.filled > 1).most_common(1)
    for index, row in enumerate(rows[:-2]):
        is_apart = any(below.follows_gap for below in rows[index + 1 : index + 3])
        is_narrow = width and row.filled < width[0][0] - (not row.cells[0]) and (row.filled == 1 or is_apart)
        is_above_column = not width and rows[index + 1].follows_gap and not _NUMBER.fullmatch(rows[index + 1].cells[0])
        is_comment = row.cells[0].startswith("# ")
        if not (is_narrow or is_comment or (is_above_column and not rows[index + 2].follows_gap)):
            return index
    return max(0, len(rows) - 2)


def _field_names(header: _Row, body: list[_Row], make_error: ErrorFactory) -> dict[int, str]:
    """Returns a name that a placeholder can have for each column that has a header."""
    names: dict[int, str] = {}
    for column, text in enumerate(header.cells):
        name = "name" if text.lower() == "name" else re.sub(r"[^A-Za-z0-9_-]+", "_", text).strip("_")
        if all(map(_NUMBER.fullmatch, text.split(","))):
            raise make_error(f"line {header.line} has the number {text} where a column's name should be; add a header")
        if name in names.values():
            raise make_error(f"line {header.line} has two columns called {name!r}; rename one")
        if name:
            names[column] = name
        elif text not in ("", "#"):
            raise make_error(f"the column {text!r} needs a name with ASCII letters or digits, for its placeholder")
    if 0 not in names and not all(re.fullmatch("[0-9]*", row.cells[0]) for row in body):  # or else it numbers the rows
        raise make_error(f"the first column has no name on line {header.line}; add one, such as `name`")
    return names


def _check_shape(row: _Row, header: _Row, names: dict[int, str], make_error: ErrorFactory) -> None:
    if row.cells == header.cells:
        raise make_error(f"line {row.line} repeats the header; remove it")
    if extra := [cell for column, cell in enumerate(row.cells) if cell and column and column not in names]:
        advice = "name the column, quote a cell that has the delimiter, or remove what stands above the header"
        raise make_error(
            f"line {row.line} has {extra[0][:50]!r} in a column without a name on line {header.line}; {advice}"
        )
    if len(row.cells) <= max(names):
        advice = "end it with delimiters for its empty cells, or remove it if it is a note"
        raise make_error(f"line {row.line} has fewer cells than the header on line {header.line}; {advice}")
    if all(_UNIT.fullmatch(cell) for cell in row.cells):
        raise make_error(f"line {row.line} looks like units or a rule below the header, not like a row; remove it")
    is_note = row.filled == 1 and len(names) > 1 and (row.follows_gap or len(names) > 2)
    if is_note or re.fullmatch("(?i)(grand )?total:?", next(filter(None, row.cells))):
        raise make_error(
            f"line {row.line} looks like a note or a total, not like a row; remove it, or fill and rename it"
        )


def _cell(row: _Row, column: int, name: str, decimal: str, make_error: ErrorFactory) -> str:
    text = row.cells[column]
    if _SPREADSHEET_ERROR.fullmatch(text):
        raise make_error(f"line {row.line} has {text} for {name}, where a formula has failed; correct that cell")
    if (_GROUPED.fullmatch(text) and decimal != ".") or (decimal == "," and _GROUPED_BY_POINTS.fullmatch(text)):
        raise make_error(f"line {row.line} has {text} for {name}; save numbers without a thousands separator")
    if not _DECIMAL_COMMA.fullmatch(text) or decimal == ".":
        return text
    if not decimal:
        advice = f'give the axis decimal = "," to read it as {text.replace(",", ".")}, or decimal = "." to keep it'
        advice += "; if that is a thousands separator, save the sheet without" if text[-4:-3] == "," else ""
        raise make_error(f"line {row.line} has {text} for {name}, which may have a decimal comma; {advice}")
    return text.replace(",", ".")
