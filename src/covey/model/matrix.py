"""The tasks of a run and their needs, as sums, products and shared groups, so that no task exists until it is due."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Generic, TypeVar, overload

from msgspec import Struct

from covey.model.ids import is_integer, parse_task_id, task_id

Point = dict[str, str]
"""One escaped value for each axis of a task."""


class ListAxis(Struct, tag="column", dict=True):
    """An axis with listed values. Every kind of Space has these methods."""

    axis: str
    values: list[str]

    @property
    def size(self) -> int:
        return len(self.values)

    def fill(self, index: int, point: Point) -> None:
        """Puts the values of the combination at `index` into `point`."""
        point[self.axis] = self.values[index]

    def axes(self) -> list[str]:
        return [self.axis]

    def rows(self) -> Iterator[tuple[str, ...]]:
        """Yields each combination's values, in the order of `axes`."""
        return zip(self.values)

    @cached_property
    def _indexes(self) -> dict[str, int]:
        return {value: index for index, value in enumerate(self.values)}

    def find(self, fixed: Point) -> Sequence[int]:
        """Returns the indexes of the combinations that agree with `fixed` on the axes that it has."""
        if self.axis not in fixed:
            return range(self.size)
        index = self._indexes.get(fixed[self.axis])
        return [] if index is None else [index]


class RangeAxis(Struct, tag="span"):
    """An axis of consecutive integers."""

    axis: str
    first: int
    size: int

    def fill(self, index: int, point: Point) -> None:
        point[self.axis] = str(self.first + index)

    def axes(self) -> list[str]:
        return [self.axis]

    def rows(self) -> Iterator[tuple[str, ...]]:
        return zip(map(str, range(self.first, self.first + self.size)))

    def find(self, fixed: Point) -> Sequence[int]:
        if self.axis not in fixed:
            return range(self.size)
        value = fixed[self.axis]
        index = int(value) - self.first if is_integer(value) else -1
        return [index] if 0 <= index < self.size else []


class ProductSpace(Struct, tag="product", dict=True):
    """Every combination of several spaces. The last one changes fastest."""

    parts: list[Space]

    @cached_property
    def size(self) -> int:
        return math.prod(part.size for part in self.parts)

    def fill(self, index: int, point: Point) -> None:
        for part in reversed(self.parts):
            index, within = divmod(index, part.size)
            part.fill(within, point)

    def axes(self) -> list[str]:
        return [axis for part in self.parts for axis in part.axes()]

    def rows(self) -> Iterator[tuple[str, ...]]:
        # Not itertools.product, which would first copy every part into memory.
        def combine(parts: list[Space]) -> Iterator[tuple[str, ...]]:
            if len(parts) == 1:
                return parts[0].rows()
            return (head + tail for head in combine(parts[:-1]) for tail in parts[-1].rows())

        return combine(self.parts) if self.parts else iter([()])

    def find(self, fixed: Point) -> Sequence[int]:
        found = [0]
        for part in self.parts:
            size = part.size
            within = part.find(fixed)
            found = [outer * size + inner for outer in found for inner in within]
        return found


class SumSpace(Struct, tag="sum", dict=True):
    """Several spaces one after another, such as each interpreter with its own modules. No part is empty."""

    parts: list[Space]

    @cached_property
    def starts(self) -> list[int]:
        return list(itertools.accumulate((part.size for part in self.parts), initial=0))

    @property
    def size(self) -> int:
        return self.starts[-1]

    def fill(self, index: int, point: Point) -> None:
        which = bisect.bisect_right(self.starts, index) - 1
        self.parts[which].fill(index - self.starts[which], point)

    def axes(self) -> list[str]:
        return self.parts[0].axes() if self.parts else []

    def rows(self) -> Iterator[tuple[str, ...]]:
        return itertools.chain.from_iterable(part.rows() for part in self.parts)

    @cached_property
    def _by_first_value(self) -> ListAxis:
        """An axis with the value of the first axis in each part. No two parts have the same."""
        return ListAxis(self.axes()[0], [next(part.rows())[0] for part in self.parts])

    def find(self, fixed: Point) -> Sequence[int]:
        parts = self._by_first_value.find(fixed) if self.parts else []
        return [self.starts[which] + index for which in parts for index in self.parts[which].find(fixed)]


Space = ListAxis | RangeAxis | ProductSpace | SumSpace


def space_of(rows: Sequence[tuple[str, ...]], axes: list[str]) -> Space:
    """Returns a space with just these distinct combinations. Those with the same first values come together."""
    if len(axes) <= 1:
        return ListAxis(axes[0], [value for (value,) in rows]) if axes else ProductSpace([])
    by_first: dict[str, list[tuple[str, ...]]] = {}
    for row in rows:
        by_first.setdefault(row[0], []).append(row[1:])
    return SumSpace(
        [ProductSpace([ListAxis(axes[0], [first]), space_of(rest, axes[1:])]) for first, rest in by_first.items()]
    )


class FieldTables(Struct):
    """The fields of those values of an axis that are tables, for reports."""

    parents: list[str]
    tables: dict[str, dict[str, str]]
    """By the values of the axis's parents and its own, joined by commas."""


class Matrix(Struct, dict=True, omit_defaults=True):
    """A selection of tasks. A task's position is its index in the spaces, taken in order."""

    spaces: dict[str, Space]
    picked: bytes | None = None
    """Ascending positions as native 32-bit integers, if not all are selected."""
    fields: dict[str, FieldTables] = {}

    def fields_at(self, point: Point) -> dict[str, str]:
        """Returns the fields of a task's values, by names such as `cfg.kernel`."""
        found: dict[str, str] = {}
        for axis, own in self.fields.items():
            if axis in point:
                table = own.tables.get(",".join(point.get(each, "") for each in (*own.parents, axis)), {})
                found |= {f"{axis}.{name}": text for name, text in table.items()}
        return found

    @cached_property
    def _starts(self) -> list[int]:
        return list(itertools.accumulate((space.size for space in self.spaces.values()), initial=0))

    @cached_property
    def _named_spaces(self) -> list[tuple[str, Space]]:
        return list(self.spaces.items())

    @cached_property
    def ranges(self) -> dict[str, range]:
        """The positions of each space, selected or not."""
        return dict(zip(self.spaces, itertools.starmap(range, itertools.pairwise(self._starts)), strict=True))

    @property
    def extent(self) -> int:
        """The first position that is left for children."""
        return self._starts[-1]

    def position_of(self, id: str) -> int | None:
        """Returns the position of the task with this id, or None if no such task is selected."""
        name, point = parse_task_id(id)
        if name not in self.spaces or sorted(self.spaces[name].axes()) != list(point) or task_id(name, point) != id:
            return None
        for index in self.spaces[name].find(point):
            position = self.ranges[name][index]
            selected = self.positions()
            at = bisect.bisect_left(selected, position)
            return position if at < len(selected) and selected[at] == position else None
        return None

    def positions(self) -> Sequence[int]:
        """Returns the selected positions, in ascending order."""
        return range(self._starts[-1]) if self.picked is None else memoryview(self.picked).cast("I")

    def at(self, position: int) -> tuple[str, Point]:
        """Returns the name and the values of the task at a position."""
        which = bisect.bisect_right(self._starts, position) - 1
        name, space = self._named_spaces[which]
        point: Point = {}
        space.fill(position - self._starts[which], point)
        return name, point

    def ids(self) -> Iterator[str]:
        """Returns the ids of the tasks at `positions()`."""
        if self.picked is not None:
            return (task_id(*self.at(position)) for position in self.positions())
        return itertools.chain.from_iterable(itertools.starmap(_ids, self.spaces.items()))


def _ids(name: str, space: Space) -> Iterator[str]:
    form = task_id(name, {axis: f"{{{column}}}" for column, axis in enumerate(space.axes())})
    return itertools.starmap(form.format, space.rows())


def points(space: Space) -> Iterator[Point]:
    axes = space.axes()
    return (dict(zip(axes, row, strict=True)) for row in space.rows())


def samples(space: Space, most: int) -> Iterator[tuple[str, list[str]]]:
    """Yields each axis in the space with its first values."""
    if isinstance(space, ListAxis | RangeAxis):
        yield space.axis, [value for (value,) in itertools.islice(space.rows(), most)]
    else:
        for part in space.parts:
            yield from samples(part, most)


LARGE_GROUP = 16
"""A group of this many positions or more is one object for all the tasks that need it."""

NeedGroup = Sequence[int]
"""The positions of tasks that are needed together. Sharing these keeps N tasks that need the same N cheap."""
T = TypeVar("T")


class NeedGroups(Sequence[int]):
    """The needs of one task, as one group after another."""

    def __init__(self, groups: list[NeedGroup]) -> None:
        self.groups = groups

    def __len__(self) -> int:
        return sum(map(len, self.groups))

    def __iter__(self) -> Iterator[int]:
        return itertools.chain.from_iterable(self.groups)

    @overload
    def __getitem__(self, index: int) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[int]: ...
    def __getitem__(self, index: int | slice) -> int | Sequence[int]:
        return list(iter(self))[index]


def groups_of(needs: Sequence[int]) -> Sequence[NeedGroup]:
    if type(needs) is NeedGroups:
        return needs.groups
    return (needs,) if needs else ()


class GroupMemo(Generic[T]):
    """A function of a group of needs, which is computed only once for each large group."""

    def __init__(self, compute: Callable[[NeedGroup], T]) -> None:
        self._compute = compute
        self._known: dict[int, tuple[NeedGroup, T]] = {}
        """Results by the group's `id`. Each group is held, so that no other object gets its id."""

    def __call__(self, group: NeedGroup) -> T:
        if len(group) < LARGE_GROUP:
            return self._compute(group)
        if id(group) not in self._known:
            self._known[id(group)] = group, self._compute(group)
        return self._known[id(group)][1]
