"""Ids of tasks and cases, and the patterns that match them."""

import fnmatch
import functools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from covey.model.errors import InputError
from covey.model.text import join_truncated, percent_encode, to_bytes, to_text

_NEEDS_ESCAPE = re.compile("[%,\\]\x00-\x1f\x7f-\x9f\udc80-\udcff]")
_ESCAPED = re.compile(rb"%([0-9A-F]{2})")
PERCENT_SEQUENCE = re.compile("(?:%[0-9A-F]{2})+")
"""Percent-encoded bytes. In a listed file, any character may be written so."""
_REPEAT = re.compile(r"\[repeat=\d+\]|,repeat=\d+(?=[,\]])|(?<=\[)repeat=\d+,")

Matcher = Callable[[str], object]


def escape(value: str) -> str:
    """Returns a value or a case name as it is written in an id."""
    return _NEEDS_ESCAPE.sub(percent_encode, value)


def unescape(value: str) -> str:
    if "%" not in value:
        return value
    return to_text(_ESCAPED.sub(lambda match: bytes([int(match[1], 16)]), to_bytes(value)))


def task_id(name: str, values: Mapping[str, str]) -> str:
    """Returns the id of a task from its name and its escaped values."""
    if not values:
        return name
    return f"{name}[{','.join(map('='.join, sorted(values.items())))}]"


def child_id(parent: str, name: str) -> str:
    """Returns the id of the child that a task has added under this name."""
    return f"{parent}/{escape(name).replace('::', '%3A%3A').replace('[', '%5B')}"


def readable_id(id: str) -> str:
    """Returns an id as people see it, in which a child's name is verbatim."""
    if "%" not in id:
        return id
    root = root_id(id)
    return root + unescape(id[len(root) :]) if split_id(id)[1] is None else id


def spellings(id: str) -> list[str]:
    """Returns the ways to type an id: as it is, as people see it, and for a child without its task."""
    root = root_id(id)
    if root == id:
        return [id]
    readable = readable_id(id)
    return [id, readable, readable[len(root) + 1 :]]


def root_id(id: str) -> str:
    """Returns the id of the suite's task that `id` is, or descends from."""
    slash = id.find("/", id.find("]") + 1)
    return id if slash < 0 else id[:slash]


def without_repeat(id: str) -> str:
    """Returns the id without the axis that --repeat adds."""
    return _REPEAT.sub("", id, 1) if "repeat=" in id else id


def with_turn(id: str, turn: int) -> str:
    """Returns the id that a task or a child has in one turn of --repeat."""
    root = root_id(id)
    name, values = parse_task_id(root)
    return task_id(name, values | {"repeat": str(turn)}) + id[len(root) :]


def split_id(id: str) -> tuple[str, str | None]:
    """Returns the task's id, and the case's name if `id` is that of a case."""
    bracket = id.find("[")
    colons = id.find("::")
    if 0 <= bracket < colons:
        colons = id.find("::", max(id.find("]"), 0))
    return (id, None) if colons < 0 else (id[:colons], id[colons + 2 :])


def parse_task_id(id: str) -> tuple[str, dict[str, str]]:
    """Returns the task's name and its escaped values."""
    name, bracket, inside = id.partition("[")
    if not bracket:
        return name, {}
    values = {}
    for pair in inside.partition("]")[0].split(","):
        axis, _, values[axis] = pair.partition("=")
    return name, values


def with_sorted_axes(text: str) -> str:
    """Returns the id that a text spells whose axes may be in any order."""
    return task_id(*parse_task_id(text)) + text.partition("]")[2] if "]" in text else text


def turns_meant(text: str, ids: Collection[str]) -> list[str]:
    """Returns the turns of the one task that a user means, if any. Raises InputError if the text could mean several."""
    meant = ids_meant(text, ids) or [id for id in ids if without_repeat(id) == with_sorted_axes(text)]
    if len({*map(without_repeat, meant)}) > 1:
        raise InputError(f"{text} is not one task's id; it could mean {join_truncated([*map(readable_id, meant)], 5)}")
    return meant


def ids_meant(text: str, ids: Iterable[str]) -> list[str]:
    """Returns the ids that a user may mean: as people see them, by a runner's name for a test, or by a pattern."""
    matches = id_matcher([text])
    exact = []
    by_name = []
    matched = []
    for id in ids:
        own = spellings(id)
        if text in own:
            exact.append(id)
        elif len(own) > 1 and own[1].endswith(f"/{text}"):
            by_name.append(id)
        elif is_pattern(text) and any(map(matches, own)):
            matched.append(id)
    tasks = [id for id in matched if split_id(id)[1] is None]
    return exact or by_name or tasks or matched


def task_name(id: str) -> str:
    return id.partition("[")[0].partition("/")[0]


def is_integer(value: str) -> bool:
    """Says whether the value is spelled as a range would spell it."""
    return bool(re.fullmatch("0|-?[1-9][0-9]{0,30}", value))


def is_pattern(text: str) -> bool:
    return "*" in text or "?" in text


def id_matcher(patterns: Iterable[str]) -> Matcher:
    """Returns a function that matches a whole text against the patterns, in which only * and ? are special."""
    return _compile(tuple(patterns))


@functools.lru_cache(256)
def _compile(patterns: tuple[str, ...]) -> Matcher:
    regexes = [fnmatch.translate(pattern.replace("[", "[[]")) for pattern in patterns]
    return re.compile("|".join(regexes) or "(?!)").match


def id_of_entry(entry: str) -> str:
    """Returns the id that an entry of a listed file spells."""
    return PERCENT_SEQUENCE.sub(lambda match: escape(unescape(match[0])).replace(":", "%3A").replace("[", "%5B"), entry)


def entry_matcher(entry: str) -> Matcher:
    """Returns a matcher for a pattern of a listed file, in which %2A and %3F are a plain * and ?."""
    pattern = entry.replace("[", "[[]").replace("%2A", "[*]").replace("%3F", "[?]")
    return re.compile(fnmatch.translate(id_of_entry(pattern))).match


def value_matcher(patterns: Iterable[str]) -> Matcher:
    """Returns a function that matches an escaped value against patterns, which may be escaped or not."""
    matches = id_matcher(patterns)
    return lambda value: matches(value) or ("%" in value and matches(unescape(value)))


_SUBSTRING_LENGTH = 5
_FEW_PATTERNS = 16
_NOT_PLAIN = re.compile(f"[*?]|{PERCENT_SEQUENCE.pattern}")


def _substrings(text: str) -> set[str]:
    return {text[at : at + _SUBSTRING_LENGTH] for at in range(len(text) - _SUBSTRING_LENGTH + 1)}


class PatternIndex:
    """An index that finds which of a listed file's patterns match an id, without trying each.

    A pattern is indexed under the rarest substring of its plain text, which any id that it matches must contain.
    """

    def __init__(self, patterns: Sequence[str]) -> None:
        self._matcher = functools.cache(lambda number: entry_matcher(patterns[number]))
        self._unindexed: list[int] = []
        self._by_substring: dict[str, list[int]] = {}
        if len(patterns) <= _FEW_PATTERNS:
            self._unindexed += range(len(patterns))
            return
        substrings = [
            {substring for text in _NOT_PLAIN.split(pattern) for substring in _substrings(text)} for pattern in patterns
        ]
        uses = Counter(substring for own in substrings for substring in own)
        for number, own in enumerate(substrings):
            if own:
                self._by_substring.setdefault(min(own, key=uses.__getitem__), []).append(number)
            else:
                self._unindexed.append(number)

    def matching(self, id: str) -> list[int]:
        """Returns the indexes of the patterns that match, in no order."""
        likely = self._unindexed
        if by_substring := self._by_substring:
            likely = likely + [
                number
                for substring in _substrings(id)
                if substring in by_substring
                for number in by_substring[substring]
            ]
        return [number for number in likely if self._matcher(number)(id)]
