"""Reads the files that people write for covey, which are suites and lists, and finds the line of a key in a suite."""

import codecs
import contextlib
import functools
import re
import tomllib
from collections.abc import Callable, Iterator
from typing import IO, Any

from msgspec import Struct

from covey.model.errors import InputError
from covey.model.text import size

MAX_TASKS = 10_000_000
_MAX_LIST_BYTES = 512 << 20
_MAX_SUITE_BYTES = 32 << 20
_MAX_KEY_PARTS = 64

_ODD_INTEGER = r"0[xob][0-9A-Fa-f_]+|[+-]?[0-9]+(?:_[0-9]+)+|\+[0-9]+|-0"
# A string that never ends takes the rest, or each quote in it would start another search.
_STRING = (
    r'''"""(?:\\.|[^\\"]++|"(?!""))*+"{0,5}|\'\'\'(?:[^']++|'(?!''))*+'{0,5}|"(?:\\.|[^\\"\n]++)*+"?|'[^'\n]*+'?'''
)
_COMMENT = r"#[^\n]*+"

KeyPath = tuple[str | int, ...]
ErrorFactory = Callable[[str], InputError]  # makes an error from a message, and adds the place


class SpelledNumber(str):
    """A number as it was spelled, so that 3.10 does not become 3.1."""

    def __repr__(self) -> str:
        return str(self)


def read_toml(path: str, what: str = "the suite") -> tuple[dict[str, Any], str]:
    """Returns the document and its text."""

    def make_error(message: str) -> InputError:
        return InputError(f"{path}: {message}")

    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_SUITE_BYTES + 1)
    except OSError as error:
        raise make_error(f"cannot read {what}: {error.strerror}") from None
    if len(data) > _MAX_SUITE_BYTES:
        raise make_error(f"a suite file may have {size(_MAX_SUITE_BYTES)} at most; move long lists to `lines` files")
    _refuse_wide_text(data, make_error)
    try:
        text = data.decode("utf-8-sig")
        if number := _line_of_long_key(text):
            raise make_error(f"the key on line {number} has more than {_MAX_KEY_PARTS} parts, which is the limit")
        return _with_spelled_numbers(text), text
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise make_error(f"line {line} is not UTF-8; save the file as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise make_error(f"not valid TOML: {error}{_toml_hint(str(error), data)}") from None


def _toml_hint(message: str, data: bytes) -> str:
    if "Unescaped" in message or "hex value" in message:
        return "; write a string with backslashes in single quotes"
    if re.search(rb"\r[^\n]", data):
        return "; its lines end in CR alone, so save it with LF or CRLF"
    if re.search("[\u2018\u2019\u201c\u201d\u00a0]", data.decode()):
        return "; it has curly quotes or no-break spaces, where TOML needs plain ones"
    return ""


def _with_spelled_numbers(text: str) -> dict[str, Any]:
    """Parses TOML. tomllib has a hook for floats alone, so integers such as 0x10 are disguised as floats for it."""
    document = tomllib.loads(text, parse_float=SpelledNumber)
    if not re.search(rf"(?<![\w.])(?:{_ODD_INTEGER})\b", text):
        return document
    spellings: dict[str, str] = {}

    def disguise(match: re.Match[str]) -> str:
        if not match[1]:
            return match[0]
        token = f"{len(spellings)}e-99999"
        spellings[token] = match[1]
        return token

    tokens = rf"{_STRING}|{_COMMENT}|(?<=[\s=,\[])({_ODD_INTEGER})(?=[ \t]*(?:[,\]}}#\r\n]|\Z))"
    disguised = re.sub(tokens, disguise, text, flags=re.DOTALL)
    return tomllib.loads(disguised, parse_float=lambda token: SpelledNumber(spellings.get(token, token)))


@functools.cache
def read_presets() -> dict[str, Any]:
    """Returns the presets for gangs, by name."""
    from importlib import resources

    return tomllib.loads(resources.files("covey.suite").joinpath("presets.toml").read_text("utf-8"))


def read_list(path: str, label: str, make_error: ErrorFactory, strips: bool = True) -> list[str] | None:
    """Returns the file's lines, by default without the space around them, or None if there is no such file."""
    try:
        with open(path, "rb") as file:
            return read_lines(file, lambda message: make_error(f"{label}: {message}"), strips)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise make_error(f"cannot read {label}: {error.strerror}") from None


def read_lines(stream: IO[bytes], make_error: ErrorFactory, strips: bool = True) -> list[str]:
    buffer = ListBuffer(make_error)
    while chunk := stream.read(1 << 20):
        buffer.add(chunk)
    return [line.strip() for line in buffer.lines()] if strips else buffer.lines()


class ListBuffer(Struct):
    """A buffer for the bytes of a list, which refuses the list as soon as it is too long."""

    make_error: ErrorFactory
    _data: bytearray = bytearray()
    _lines: int = 0

    def add(self, chunk: bytes) -> None:
        self._data += chunk
        self._lines += chunk.count(b"\n")
        if self._lines > MAX_TASKS or len(self._data) > _MAX_LIST_BYTES:
            raise self.make_error(f"more than {MAX_TASKS:,} lines or {size(_MAX_LIST_BYTES)}, which is the limit")

    def lines(self) -> list[str]:
        _refuse_wide_text(self._data, self.make_error)
        text = self._data.decode("utf-8-sig", "surrogateescape")
        return text.replace("\r\n", "\n").replace("\r", "\n").split("\n")


def _refuse_wide_text(data: bytes | bytearray, make_error: ErrorFactory) -> None:
    if data.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        raise make_error("it is a workbook or an archive, and no text; save it as UTF-8 text, or a sheet as CSV UTF-8")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in data:
        raise make_error("it is UTF-16 or holds NUL bytes; save it as UTF-8 text")


def _line_of_long_key(text: str) -> int | None:
    """Finds a dotted key with too many parts. tomllib's time and memory grow with the square of their number."""
    if all(line.count(".") < _MAX_KEY_PARTS for line in text.split("\n")):
        return None
    bare = re.sub(f"{_STRING}|{_COMMENT}", lambda found: "s" + "\n" * found[0].count("\n"), text, flags=re.DOTALL)
    key = re.search(rf"(?:\.[ \t]*+[\w-]++[ \t]*+){{{_MAX_KEY_PARTS}}}", bare)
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


class _TomlStatement(Struct):
    """A table's header, or a key with its value."""

    line: int
    text: str


@functools.lru_cache(maxsize=2)
def _statements_by_path(text: str) -> dict[KeyPath, _TomlStatement]:
    """Returns the statement that defines each path. It reads the text once, however many messages ask for a line."""
    found: dict[KeyPath, _TomlStatement] = {}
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


def _statements(text: str) -> Iterator[_TomlStatement]:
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
            yield _TomlStatement(line, statement)
            line += statement.count("\n")
            start = token.end()


def _path_of_header(parsed: Any, last_indexes: dict[KeyPath, int]) -> KeyPath:
    """Returns the path of a table's header. `last_indexes` has the latest index of each array, and [[...]] adds one."""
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
    items = value.items() if isinstance(value, dict) else enumerate(value)
    for key, item in items:
        is_nested = isinstance(item, dict | list)
        if is_nested or isinstance(key, str):
            yield (*path, key)
        if is_nested:
            yield from _paths_within(item, (*path, key))
