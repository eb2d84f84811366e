"""What tomllib does not tell of a suite's text: the line of a key, and whether a key is too long to parse."""

import contextlib
import functools
import re
import tomllib
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

MAX_KEY_PARTS = 64
KeyPath = tuple[str | int, ...]

# A string that never ends takes the rest, or each quote in it would start another search.
_STRING = (
    r'''"""(?:\\.|[^\\"]++|"(?!""))*+"{0,5}|\'\'\'(?:[^']++|'(?!''))*+'{0,5}|"(?:\\.|[^\\"\n]++)*+"?|'[^'\n]*+'?'''
)
_COMMENT = r"#[^\n]*+"


def line_of_long_key(text: str) -> int | None:
    """Finds a dotted key with too many parts. tomllib's time and memory grow with the square of their number."""
    if all(line.count(".") < MAX_KEY_PARTS for line in text.split("\n")):
        return None
    bare = re.sub(f"{_STRING}|{_COMMENT}", lambda found: "s" + "\n" * found[0].count("\n"), text, flags=re.DOTALL)
    key = re.search(rf"(?:\.[ \t]*+[\w-]++[ \t]*+){{{MAX_KEY_PARTS}}}", bare)
    return bare.count("\n", 0, key.start()) + 1 if key else None


def line_of(text: str, path: KeyPath) -> int | None:
    """Returns the first line that names the path's last key, in the statement that defines the path."""
    keys = [key for key in path if isinstance(key, str)]
    if not keys or not text:
        return None
    statements = _statements_by_path(text)
    statement = statements.get(path)
    if not statement and isinstance(path[-1], int):  # a list's plain items are not indexed
        statement = statements.get(path[:-1])
    if not statement:
        return None
    at = statement.text.find(keys[-1])
    while at >= 0 and statement.text[statement.text.rfind("\n", 0, at) + 1 : at].lstrip().startswith("#"):
        at = statement.text.find(keys[-1], at + 1)
    return statement.line + statement.text.count("\n", 0, max(at, 0))


class _Statement(Struct):
    """A table's header, or a key with its value."""

    line: int
    text: str


@functools.lru_cache(maxsize=2)
def _statements_by_path(text: str) -> dict[KeyPath, _Statement]:
    """It reads the text once, however many messages ask for a line."""
    found: dict[KeyPath, _Statement] = {}
    last_indexes: dict[KeyPath, int] = {}
    table: KeyPath = ()
    for statement in _statements(text):
        with contextlib.suppress(ValueError, RecursionError):
            parsed = tomllib.loads(statement.text)
            if statement.text.lstrip().startswith("["):
                table = _path_of_header(parsed, last_indexes)
                paths = [table[:length] for length in range(1, len(table) + 1)]
            else:
                paths = list(_paths_within(parsed, table))
            for path in paths:
                found.setdefault(path, statement)
    return found


def _statements(text: str) -> Iterator[_Statement]:
    start = 0
    line = 1
    depth = 0
    for token in re.finditer(rf"{_STRING}|{_COMMENT}|[][{{}}\n]|\Z", text, flags=re.DOTALL):
        if token[0] in ("[", "{"):
            depth += 1
        elif token[0] in ("]", "}"):
            depth -= 1
        elif token[0] in ("\n", "") and not depth:
            statement = text[start : token.end()]
            yield _Statement(line, statement)
            line += statement.count("\n")
            start = token.end()


def _path_of_header(parsed: Any, last_indexes: dict[KeyPath, int]) -> KeyPath:
    """`last_indexes` has the latest table of each array of tables, and [[...]] adds one."""
    path: KeyPath = ()
    while parsed and isinstance(parsed, dict):
        ((key, parsed),) = parsed.items()
        path = (*path, key)
        if isinstance(parsed, list):
            last_indexes[path] = last_indexes.get(path, -1) + 1
        if path in last_indexes:
            path = (*path, last_indexes[path])
    return path


def _paths_within(value: Any, path: KeyPath) -> Iterator[KeyPath]:
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        is_nested = isinstance(item, dict | list)
        if is_nested or isinstance(key, str):
            yield (*path, key)
        if is_nested:
            yield from _paths_within(item, (*path, key))
