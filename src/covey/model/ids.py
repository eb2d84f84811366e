"""Ids of tasks and cases, and the patterns that match them."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Mapping

_NEEDS_ESCAPE = re.compile("[%,\\]\x00-\x1f\x7f-\x9f\udc80-\udcff]")
_ESCAPED = re.compile(rb"%([0-9A-F]{2})")
SPELLED = re.compile("(?:%[0-9A-F]{2})+")
"""In a listed file, any character may be written so."""
_NOT_UTF8 = re.compile("[\udc80-\udcff]")
_REPEAT = re.compile(r"\[repeat=\d+\]|,repeat=\d+(?=[,\]])|(?<=\[)repeat=\d+,")

Matcher = Callable[[str], object]


def to_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def to_text(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")


def percent(match: re.Match[str]) -> str:
    return "".join(f"%{byte:02X}" for byte in to_bytes(match[0]))


def escape(value: str) -> str:
    """A value or a case name as it stands in an id."""
    return _NEEDS_ESCAPE.sub(percent, value)


def unescape(value: str) -> str:
    if "%" not in value:
        return value
    return to_text(_ESCAPED.sub(lambda match: bytes([int(match[1], 16)]), to_bytes(value)))


def unicode(text: str) -> str:
    """Text that JSON and SQLite can hold: bytes that are not UTF-8 are written %XX."""
    return text if text.isascii() else _NOT_UTF8.sub(percent, text)


def task_id(name: str, values: Mapping[str, str]) -> str:
    """The id for escaped values."""
    if not values:
        return name
    return f"{name}[{','.join(map('='.join, sorted(values.items())))}]"


def child_id(parent: str, name: str) -> str:
    return f"{parent}/{escape(name).replace('::', '%3A%3A').replace('[', '%5B')}"


def root_id(id: str) -> str:
    """The task of the suite that `id` is, or descends from."""
    slash = id.find("/", id.find("]") + 1)
    return id if slash < 0 else id[:slash]


def without_repeat(id: str) -> str:
    return _REPEAT.sub("", id, 1) if "repeat=" in id else id


def split_id(id: str) -> tuple[str, str | None]:
    """The task's id, and the case's name if `id` is that of a case."""
    bracket, colons = id.find("["), id.find("::")
    if 0 <= bracket < colons:
        colons = id.find("::", max(id.find("]"), 0))
    return (id, None) if colons < 0 else (id[:colons], id[colons + 2 :])


def parse_task_id(id: str) -> tuple[str, dict[str, str]]:
    """The task's name and its escaped values."""
    name, bracket, inside = id.partition("[")
    if not bracket:
        return name, {}
    values = {}
    for pair in inside.partition("]")[0].split(","):
        axis, _, values[axis] = pair.partition("=")
    return name, values


def task_name(id: str) -> str:
    return id.partition("[")[0].partition("/")[0]


def is_integer(value: str) -> bool:
    """Whether it is spelled as a range would spell it."""
    return bool(re.fullmatch("0|-?[1-9][0-9]{0,30}", value))


def is_pattern(text: str) -> bool:
    return "*" in text or "?" in text


def id_matcher(patterns: Iterable[str]) -> Matcher:
    """Matches a whole text against any of the patterns, in which only * and ? are special."""
    regexes = [fnmatch.translate(pattern.replace("[", "[[]")) for pattern in patterns]
    return re.compile("|".join(regexes) or "(?!)").match


def id_in(entry: str) -> str:
    """The id that a listed file's entry spells."""
    return SPELLED.sub(lambda match: escape(unescape(match[0])).replace(":", "%3A").replace("[", "%5B"), entry)


def entry_matcher(entry: str) -> Matcher:
    """For a listed file's pattern, in which %2A and %3F are a plain * and ?."""
    pattern = entry.replace("[", "[[]").replace("%2A", "[*]").replace("%3F", "[?]")
    return re.compile(fnmatch.translate(id_in(pattern))).match


def value_matcher(patterns: Iterable[str]) -> Matcher:
    """Matches an escaped value against patterns that spell it either way."""
    matches = id_matcher(patterns)
    return lambda value: matches(value) or ("%" in value and matches(unescape(value)))
