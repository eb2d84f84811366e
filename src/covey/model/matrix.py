"""Which tasks a run has, held as sums and products so that no task exists before it is due."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cached_property

from msgspec import Struct

from covey.model.ids import is_integer, parse_task_id, task_id

Point = dict[str, str]
"""One escaped value for each axis of a task."""


class Column(Struct, tag="column", dict=True):
    """The values of one axis."""

    axis: str
    values: list[str]

    @property
    def size(self) -> int:
        return len(self.values)

    def fill(self, index: int, point: Point) -> None:
        point[self.axis] = self.values[index]

    def axes(self) -> list[str]:
        return [self.axis]

    def rows(self) -> Iterator[tuple[str, ...]]:
        return zip(self.values)

    @cached_property
    def _indexes(self) -> dict[str, int]:
        return {value: index for index, value in enumerate(self.values)}

    def find(self, fixed: Point) -> Sequence[int]:
        """The indexes that agree with `fixed` on the axes that it has."""
        if self.axis not in fixed:
            return range(self.size)
        return [] if (index := self._indexes.get(fixed[self.axis])) is None else [index]


class Span(Struct, tag="span"):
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
        index = int(value) - self.first if is_integer(value := fixed[self.axis]) else -1
        return [index] if 0 <= index < self.size else []


class Product(Struct, tag="product", dict=True):
    """Every combination of the parts; the last one changes fastest."""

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
            size, within = part.size, part.find(fixed)
            found = [outer * size + inner for outer in found for inner in within]
        return found


class Sum(Struct, tag="sum", dict=True):
    """The parts one after another, such as each interpreter with its own modules. None is empty."""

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
    def _by_first_value(self) -> Column:
        """Each part has one value of its own for its first axis."""
        return Column(self.axes()[0], [next(part.rows())[0] for part in self.parts])

    def find(self, fixed: Point) -> Sequence[int]:
        parts = self._by_first_value.find(fixed) if self.parts else []
        return [self.starts[which] + index for which in parts for index in self.parts[which].find(fixed)]


Space = Column | Span | Product | Sum


class Matrix(Struct, dict=True):
    """A selection of tasks. A task's position is its index in the spaces, taken in order."""

    spaces: dict[str, Space]
    picked: bytes | None = None
    """Ascending positions as native 32-bit integers, if not all are selected."""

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
        """None unless the id is that of a selected task."""
        name, point = parse_task_id(id)
        if name not in self.spaces or sorted(self.spaces[name].axes()) != list(point) or task_id(name, point) != id:
            return None
        for index in self.spaces[name].find(point):
            position, selected = self.ranges[name][index], self.positions()
            at = bisect.bisect_left(selected, position)
            return position if at < len(selected) and selected[at] == position else None
        return None

    def positions(self) -> Sequence[int]:
        return range(self._starts[-1]) if self.picked is None else memoryview(self.picked).cast("I")

    def at(self, position: int) -> tuple[str, Point]:
        which = bisect.bisect_right(self._starts, position) - 1
        name, space = self._named_spaces[which]
        point: Point = {}
        space.fill(position - self._starts[which], point)
        return name, point

    def ids(self) -> Iterator[str]:
        """The ids at `positions()`."""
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
    """The first values of each column in the space, with its axis."""
    if isinstance(space, Column | Span):
        yield space.axis, [value for (value,) in itertools.islice(space.rows(), most)]
    else:
        for part in space.parts:
            yield from samples(part, most)
