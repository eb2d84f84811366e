"""The values of one axis, for one value of each axis that it depends on."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from covey.model.ids import escape, is_integer, is_pattern, unescape, value_matcher
from covey.model.matrix import Column, Span
from covey.suite import scalars
from covey.suite.files import MOST_TASKS
from covey.suite.place import Place

Field = str | list[str] | dict[str, "Field"]


class Listing:
    """Values are held as they stand in ids. A range is never spelled out."""

    def __init__(self, values: list[str] | range, fields: dict[str, dict[str, Field]] | None = None) -> None:
        self.values = values
        self.fields = fields or {}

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

    def matching(self, patterns: Sequence[str]) -> list[str]:
        if any(map(is_pattern, patterns)):
            return list(filter(value_matcher(patterns), self))
        spellings = {spelling for pattern in patterns for spelling in (pattern, escape(pattern))}
        return sorted(filter(self.__contains__, spellings), key=self.index)

    def space(self, axis: str) -> Column | Span:
        if isinstance(self.values, range):
            return Span(axis, self.values.start, len(self.values))
        return Column(axis, self.values)


def listing_of(items: Iterable[object], place: Place) -> Listing:
    """From scalars, or tables with a name."""
    values, fields = [], {}
    for index, item in enumerate(items):
        if type(item) is str and item.isascii() and "\0" not in item:
            values.append(escape(item))
        elif isinstance(item, Mapping):
            if "name" not in item:
                raise (place / index).error('a value that is a table needs a name: add name = "..."')
            values.append(escape(scalars.text(item["name"], place / index / "name")))
            fields[values[-1]] = _table(item, place / index)
        elif isinstance(item, list | tuple):
            raise (place / index).error('a value cannot be a list; write { name = "...", words = [...] }')
        else:
            values.append(escape(scalars.text(item, place / index)))
        if index == MOST_TASKS:
            raise too_many(place)
    if len(set(values)) < len(values):
        seen: set[str] = set()
        for value in values:
            if value in seen:
                raise place.error(f"the value {unescape(value)!r} comes twice; remove one")
            seen.add(value)
    return Listing(values, fields)


def range_listing(first: int, last: int, place: Place) -> Listing:
    if last - first >= MOST_TASKS:
        raise too_many(place)
    if max(abs(first), abs(last)) >= 1 << 63:
        raise place.error("the ends of a range must fit in 64 bits")
    return Listing(range(first, last + 1))


def too_many(place: Place) -> Exception:
    return place.error(f"more than {MOST_TASKS:,} values, which is the limit of tasks in a run")


def _table(table: Mapping[str, Any], place: Place) -> dict[str, Field]:
    fields: dict[str, Field] = {}
    for key, value in table.items():
        if isinstance(value, Mapping):
            fields[key] = _table(value, place / key)
        elif isinstance(value, list | tuple):
            fields[key] = [scalars.text(*item) for item in (place / key).each(value)]
        elif value is not None:
            fields[key] = scalars.text(value, place / key)
    return fields
