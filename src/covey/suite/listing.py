"""The values of one axis, for one value of each axis that it depends on."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from covey.model.ids import escape, is_integer, is_pattern, unescape, value_matcher
from covey.model.matrix import ListAxis, RangeAxis
from covey.suite import scalars
from covey.suite.files import MAX_TASKS
from covey.suite.place import Place
from covey.suite.value_index import ValueIndex

Field = str | list[str] | dict[str, "Field"]

LONGEST_VALUE = 1 << 17
"""Linux passes no longer word to a program."""
_DEEPEST_FIELD = 64
_FEW_PATTERNS = 4


class Listing:
    """Values are held as they stand in ids. A range is never spelled out."""

    def __init__(self, values: list[str] | range, fields: dict[str, dict[str, Field]] | None = None) -> None:
        self.values = values
        self.fields = fields or {}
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
        """`expected` has wildcards that will be asked about in turn, and one pass answers for all of them."""
        wildcards = [pattern for pattern in patterns if is_pattern(pattern)]
        if wildcards and (len(expected) <= _FEW_PATTERNS or not all(each in expected for each in wildcards)):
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


def listing_of(items: Iterable[object], place: Place) -> Listing:
    """From scalars, or tables with a name."""
    values = []
    fields = {}
    for index, item in enumerate(items):
        if isinstance(item, str) and len(item) > LONGEST_VALUE:
            check_length(item, place / index)
        if type(item) is str and item.isascii() and "\0" not in item:
            values.append(escape(item))
        elif isinstance(item, Mapping):
            if "name" not in item:
                raise (place / index).error('a value that is a table needs a name: add name = "..."')
            name = scalars.text(item["name"], place / index / "name")
            check_length(name, place / index / "name")
            values.append(escape(name))
            fields[values[-1]] = _table(item, place / index)
        elif isinstance(item, list | tuple):
            raise (place / index).error('a value cannot be a list; write { name = "...", words = [...] }')
        else:
            values.append(escape(scalars.text(item, place / index)))
        if index == MAX_TASKS:
            raise too_many(place)
    if len(set(values)) < len(values):
        seen: set[str] = set()
        for value in values:
            if value in seen:
                raise place.error(f"the value {unescape(value)[:200]!r} comes twice; remove one")
            seen.add(value)
    return Listing(values, fields)


def range_listing(first: int, last: int, place: Place) -> Listing:
    if last - first >= MAX_TASKS:
        raise too_many(place)
    if max(abs(first), abs(last)) >= 1 << 63:
        raise place.error("the ends of a range must fit in 64 bits")
    return Listing(range(first, last + 1))


def check_length(text: str, place: Place) -> None:
    """Refuses a value or a name that is too long for an id, which is printed and stored for each task."""
    if len(text) > LONGEST_VALUE:
        limit = f"has {len(text):,} characters, and {LONGEST_VALUE:,} is the limit"
        raise place.error(f"{text[:20]!r}... {limit}; put long data in a file, and give its name")


def too_many(place: Place) -> Exception:
    return place.error(f"more than {MAX_TASKS:,} values, which is the limit of tasks in a run")


def _table(table: Mapping[str, Any], place: Place) -> dict[str, Field]:
    if len(place.path) > _DEEPEST_FIELD:
        raise place.error(f"tables are nested more than {_DEEPEST_FIELD} deep, which is the limit")
    fields: dict[str, Field] = {}
    for key, value in table.items():
        if isinstance(value, Mapping):
            fields[key] = _table(value, place / key)
        elif isinstance(value, list | tuple):
            fields[key] = [scalars.text(*item) for item in (place / key).each(value)]
        elif value is not None:
            fields[key] = scalars.text(value, place / key)
    return fields
