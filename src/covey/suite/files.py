"""Reads the files that people write for covey: the suite and its lists."""

import codecs
import re
import tomllib
from collections.abc import Callable
from typing import IO, Any

from covey.model.errors import InputError
from covey.model.text import size
from covey.suite.toml_text import MAX_KEY_PARTS, line_of_long_key

MAX_TASKS = 10_000_000
LARGEST_LIST = 512 << 20
LARGEST_SUITE = 32 << 20

_ODD_INTEGER = r"0[xob][0-9A-Fa-f_]+|[+-]?[0-9]+(?:_[0-9]+)+|\+[0-9]+|-0"
_STRING_OR_COMMENT = r""""{3}(?:\\.|[^\\])*?"{3,5}|'{3}.*?'{3,5}|"(?:\\.|[^\\"\n])*"|'[^'\n]*'|#[^\n]*"""

ErrorFactory = Callable[[str], InputError]


class Number(str):
    """A number as it was spelled, so that 3.10 does not become 3.1."""

    def __repr__(self) -> str:
        return str(self)


def read_toml(path: str, what: str = "the suite") -> tuple[dict[str, Any], str]:
    """The document and its text."""

    def complain(message: str) -> InputError:
        return InputError(f"{path}: {message}")

    try:
        with open(path, "rb") as file:
            data = file.read(LARGEST_SUITE + 1)
    except OSError as error:
        raise complain(f"cannot read {what}: {error.strerror}") from None
    if len(data) > LARGEST_SUITE:
        raise complain(f"a suite file may have {size(LARGEST_SUITE)} at most; move long lists to `lines` files")
    _refuse_wide_text(data, complain)
    try:
        text = data.decode("utf-8-sig")
        if number := line_of_long_key(text):
            raise complain(f"the key on line {number} has more than {MAX_KEY_PARTS} parts, which is the limit")
        return _with_spelled_numbers(text), text
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise complain(f"line {line} is not UTF-8; save the file as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise complain(f"not valid TOML: {error}{_toml_hint(str(error), data)}") from None


def _toml_hint(message: str, data: bytes) -> str:
    if "Unescaped" in message or "hex value" in message:
        return "; write a string with backslashes in single quotes"
    if re.search(rb"\r[^\n]", data):
        return "; its lines end in CR alone, so save it with LF or CRLF"
    if re.search("[\u2018\u2019\u201c\u201d\u00a0]", data.decode()):
        return "; it has curly quotes or no-break spaces, where TOML needs plain ones"
    return ""


def _with_spelled_numbers(text: str) -> dict[str, Any]:
    """tomllib has a hook for floats alone, so integers such as 0x10 and 1_000 pass through it as floats."""
    document = tomllib.loads(text, parse_float=Number)
    if not re.search(rf"(?<![\w.])(?:{_ODD_INTEGER})\b", text):
        return document
    spellings: dict[str, str] = {}

    def disguise(match: re.Match[str]) -> str:
        if match[1]:
            spellings[f"{len(spellings)}e-99999"] = match[1]
        return f"{len(spellings) - 1}e-99999" if match[1] else match[0]

    tokens = rf"{_STRING_OR_COMMENT}|(?<=[\s=,\[])({_ODD_INTEGER})(?=[ \t]*(?:[,\]}}#\r\n]|\Z))"
    disguised = re.sub(tokens, disguise, text, flags=re.DOTALL)
    return tomllib.loads(disguised, parse_float=lambda token: Number(spellings.get(token, token)))


def read_list(path: str, label: str, complain: ErrorFactory) -> list[str] | None:
    """The file's lines without the space around them; None if there is no such file."""
    try:
        with open(path, "rb") as file:
            return read_lines(file, lambda message: complain(f"{label}: {message}"))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise complain(f"cannot read {label}: {error.strerror}") from None


def read_lines(stream: IO[bytes], complain: ErrorFactory) -> list[str]:
    buffer = ListBuffer(complain)
    while chunk := stream.read(1 << 20):
        buffer.add(chunk)
    return [line.strip() for line in buffer.lines()]


class ListBuffer:
    """Collects a list, and refuses it as soon as it is too long."""

    def __init__(self, complain: ErrorFactory) -> None:
        self._complain = complain
        self._data = bytearray()
        self._lines = 0

    def add(self, chunk: bytes) -> None:
        self._data += chunk
        self._lines += chunk.count(b"\n")
        if self._lines > MAX_TASKS or len(self._data) > LARGEST_LIST:
            raise self._complain(f"more than {MAX_TASKS:,} lines or {size(LARGEST_LIST)}, which is the limit")

    def lines(self) -> list[str]:
        _refuse_wide_text(self._data, self._complain)
        text = self._data.decode("utf-8-sig", "surrogateescape")
        return text.replace("\r\n", "\n").replace("\r", "\n").split("\n")


def _refuse_wide_text(data: bytes | bytearray, complain: ErrorFactory) -> None:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in data:
        raise complain("it is UTF-16 or holds NUL bytes; save it as UTF-8 text")
