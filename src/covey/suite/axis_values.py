"""The values of an axis, and how patterns are matched against them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from covey.model.ids import escape, is_integer, is_pattern, unescape, value_matcher
from covey.model.matrix import ListAxis, RangeAxis
from covey.model.text import escape_surrogates
from covey.suite import scalars
from covey.suite.files import MAX_TASKS
from covey.suite.place import Place

ValueField = str | list[str] | dict[str, "ValueField"]

MAX_VALUE_LENGTH = 1 << 17  # Linux passes no longer word to a program
_MAX_FIELD_DEPTH = 64
_MAX_UNINDEXED_PATTERNS = 4
_EDGE = "\0"  # stands before and after a value, which never has it, to tell `ab*` from `*ab*`


class AxisValues:
    """The values of one axis for one value of each parent, escaped as in ids. A range is never spelled out."""

    def __init__(self, values: list[str] | range, fields: dict[str, dict[str, ValueField]] | None = None) -> None:
        self.values = values
        self.fields = fields or {}  # of the values that are tables
        self._matches: dict[str, list[str]] = {}

    def __iter__(self) -> Iterator[str]:
        return map(str, self.values)

    def __contains__(self, value: str) -> bool:
        if isinstance(self.values, range):
            return is_integer(value) and int(value) in self.values
        return value in self._indexes

    @cached_property
    def _indexes(self) -> dict[str, int]:
        return {value: index for index, value in enumerate(self)}

    def index(self, value: str) -> int:
        return self.values.index(int(value)) if isinstance(self.values, range) else self._indexes[value]

    def matching(self, patterns: Sequence[str], expected: Collection[str] = ()) -> list[str]:
        """Returns the values that match. `expected` has wildcards that will be asked for later; one pass serves all."""
        wildcards = [pattern for pattern in patterns if is_pattern(pattern)]
        if wildcards and (len(expected) <= _MAX_UNINDEXED_PATTERNS or not all(each in expected for each in wildcards)):
            return list(filter(value_matcher(patterns), self))
        if wildcards and len(self._matches) != len(expected):
            self._match_all(expected)
        plain = [pattern for pattern in patterns if not is_pattern(pattern)]
        found = {spelling for pattern in plain for spelling in (pattern, escape(pattern)) if spelling in self}
        found.update(value for pattern in wildcards for value in self._matches[pattern])
        return sorted(found, key=self.index)

    def _match_all(self, patterns: Collection[str]) -> None:
        index = ValueIndex(patterns)
        self._matches = {pattern: [] for pattern in patterns}
        for value in self:
            for pattern in index.matching(value):
                self._matches[pattern].append(value)

    def space(self, axis: str) -> ListAxis | RangeAxis:
        if isinstance(self.values, range):
            return RangeAxis(axis, self.values.start, len(self.values))
        return ListAxis(axis, self.values)


def values_of(items: Iterable[object], place: Place) -> AxisValues:
    """Returns the values for scalars, or for tables with a name."""
    values = []
    fields = {}
    for index, item in enumerate(items):
        if isinstance(item, str) and len(item) > MAX_VALUE_LENGTH:
            check_length(item, place / index)
        if type(item) is str and item.isascii() and "\0" not in item:
            values.append(escape(item))
        elif isinstance(item, Mapping):
            if "name" not in item:
                raise (place / index).error('a value that is a table needs a name: add name = "..."')
            name = scalars.text(item["name"], place / index / "name")
            check_length(name, place / index / "name")
            values.append(escape(name))
            fields[values[-1]] = _fields_of(item, place / index)
        elif isinstance(item, list | tuple):
            raise (place / index).error('a value cannot be a list; write { name = "...", words = [...] }')
        else:
            values.append(escape(scalars.text(item, place / index)))
        if index == MAX_TASKS:
            raise too_many_values(place)
    if len(set(values)) < len(values):
        seen: set[str] = set()
        for value in values:
            if value in seen:
                raise place.error(f"the value {unescape(value)[:200]!r} comes twice; remove one")
            seen.add(value)
    return AxisValues(values, fields)


def range_values(first: int, last: int, place: Place) -> AxisValues:
    if last - first >= MAX_TASKS:
        raise too_many_values(place)
    if max(abs(first), abs(last)) >= 1 << 63:
        raise place.error("the ends of a range must fit in 64 bits")
    return AxisValues(range(first, last + 1))


def check_length(text: str, place: Place) -> None:
    """Refuses a value or a name that is too long for an id, which is printed and stored for each task."""
    if len(text) > MAX_VALUE_LENGTH:
        limit = f"has {len(text):,} characters, and {MAX_VALUE_LENGTH:,} is the limit"
        raise place.error(f"{text[:20]!r}... {limit}; put long data in a file, and give its name")


def too_many_values(place: Place) -> Exception:
    return place.error(f"more than {MAX_TASKS:,} values, which is the limit of tasks in a run")


def _fields_of(table: Mapping[str, Any], place: Place) -> dict[str, ValueField]:
    if len(place.path) > _MAX_FIELD_DEPTH:
        raise place.error(f"tables are nested more than {_MAX_FIELD_DEPTH} deep, which is the limit")
    fields: dict[str, ValueField] = {}
    for key, value in table.items():
        if isinstance(value, Mapping):
            fields[key] = _fields_of(value, place / key)
        elif isinstance(value, list | tuple):
            fields[key] = [scalars.text(*item) for item in (place / key).each(value)]
        elif value is not None:
            fields[key] = scalars.text(value, place / key)
    return fields


def flattened(table: Mapping[str, ValueField], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yields each field's dotted name, and its words as one text."""
    for key, field in table.items():
        if isinstance(field, dict):
            yield from flattened(field, f"{prefix}{key}.")
        else:
            yield (
                escape_surrogates(prefix + key),
                escape_surrogates(field if isinstance(field, str) else " ".join(field)),
            )


class ValueIndex:
    """An index that finds which of many patterns match a value, without trying each.

    Each pattern is filed under its rarest run of plain text, which any value that it matches must contain.
    """

    def __init__(self, patterns: Iterable[str]) -> None:
        distinct = set(patterns)
        self._plain = {pattern for pattern in distinct if not is_pattern(pattern)}
        self._matchers = {pattern: value_matcher([pattern]) for pattern in distinct - self._plain}
        literals = {pattern: _literals(pattern) for pattern in self._matchers}
        uses = Counter(literal for own in literals.values() for literal in own)
        self._by_literal: dict[str, list[str]] = {}
        for pattern, own in literals.items():
            rarest = min(own, key=lambda literal: (uses[literal], -len(literal)), default="")
            self._by_literal.setdefault(rarest, []).append(pattern)
        self._lengths = {len(literal) for literal in self._by_literal}

    def matching(self, value: str) -> set[str]:
        """Returns the patterns that match an escaped value, in either of its spellings."""
        spellings = {value, unescape(value)}
        found = spellings & self._plain
        if not self._by_literal:
            return found
        for spelling in spellings:
            text = _EDGE + spelling + _EDGE
            literals = {text[at : at + length] for length in self._lengths for at in range(len(text) - length + 1)}
            for literal in self._by_literal.keys() & literals:
                found.update(pattern for pattern in self._by_literal[literal] if self._matchers[pattern](value))
        return found


def _literals(pattern: str) -> set[str]:
    return set(re.split("[*?]", _EDGE + pattern + _EDGE)) - {"", _EDGE}
