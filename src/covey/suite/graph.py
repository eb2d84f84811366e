"""Which task needs which. Edges are computed from the axes when they are asked for."""

import array
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from covey.model.matrix import LARGE_GROUP, Matrix, NeedGroup, NeedGroups, Point, groups_of
from covey.suite.definition import TaskDefinition
from covey.suite.place import Place

_MAX_RECENT = 1024


def in_order_of_needs(needs: Mapping[str, Sequence[str]], place: Place) -> list[str]:
    """Returns each name after those that it needs, and otherwise as given. Raises InputError for a circle."""
    done: dict[str, None] = {}
    for start in needs:
        trail = {start: iter(needs[start])}
        while trail:
            name = next(reversed(trail))
            need = next((need for need in trail[name] if need not in done), None)
            if need is None:
                del trail[name]
                done[name] = None
            elif need in trail:
                names = list(trail)
                cycle = [*names[names.index(need) :], need]
                raise (place / need).error(f"tasks need each other in a circle: {' -> '.join(cycle)}")
            else:
                trail[need] = iter(needs[need])
    return list(done)


class NeedsGraph:
    """The needs between the tasks of a matrix. A task's needs have lower positions than its own."""

    def __init__(self, matrix: Matrix, definitions: Mapping[str, TaskDefinition]) -> None:
        self._matrix = matrix
        self._definitions = definitions
        axes = {name: space.axes() for name, space in matrix.spaces.items()}
        self._shared_axes = {
            name: {need: [axis for axis in axes[need] if axis in axes[name]] for need in definitions[name].needs}
            for name in matrix.spaces
            if definitions[name].needs
        }
        self._large: dict[tuple[str, ...], NeedGroup] = {}
        """Large groups are kept for good: those of one task and set of axes hold each position once at most."""
        self._recent: dict[tuple[str, ...], NeedGroup] = {}

    def needs(self, position: int) -> Sequence[int]:
        """Returns the positions that a task needs, in one group for each task of the suite that they come from."""
        if not self._shared_axes:
            return ()
        name, point = self._matrix.at(position)
        if name not in self._shared_axes:
            return ()
        groups = [self._group(need, axes, point) for need, axes in self._shared_axes[name].items()]
        return groups[0] if len(groups) == 1 else NeedGroups([group for group in groups if group])

    def _group(self, need: str, axes: list[str], point: Point) -> NeedGroup:
        """Returns the positions of the tasks named `need` that agree with the point on these axes."""
        key = (need, *axes, *[point[axis] for axis in axes])
        if group := self._large.get(key) or self._recent.get(key):
            return group
        start = self._matrix.ranges[need].start
        group = [start + index for index in self._matrix.spaces[need].find({axis: point[axis] for axis in axes})]
        if len(group) >= LARGE_GROUP:
            group = self._large[key] = array.array("I", group)
        else:
            if len(self._recent) == _MAX_RECENT:
                self._recent.clear()
            self._recent[key] = group
        return group

    def _unseen_needs(self, position: int, seen: set[int]) -> Iterator[int]:
        """Yields a task's needs, but for the large groups whose ids are in `seen`. It adds the others to `seen`."""
        for group in groups_of(self.needs(position)):
            if id(group) not in seen:
                yield from group
                if len(group) >= LARGE_GROUP:
                    seen.add(id(group))

    def with_needs(self, positions: Iterable[int]) -> Iterable[int]:
        """Returns these positions and all that they need, ascending."""
        marks = bytearray(self._matrix.extent)
        for position in positions:
            marks[position] = 1
        position = len(marks)
        seen_groups: set[int] = set()
        while (position := marks.rfind(1, 0, position)) >= 0:
            for need in self._unseen_needs(position, seen_groups):
                marks[need] = 1
        return itertools.compress(range(len(marks)), marks)

    def is_group(self, position: int) -> bool:
        return position < self._matrix.extent and self._definitions[self._matrix.at(position)[0]].is_group

    def with_members(self, positions: Iterable[int]) -> list[int]:
        """Returns these positions and, for each task among them that is a group, what it groups."""
        found = list(positions)
        seen = set(found)
        seen_groups: set[int] = set()
        for position in found:
            if self.is_group(position):
                fresh = [need for need in self._unseen_needs(position, seen_groups) if need not in seen]
                seen.update(fresh)
                found += fresh
        return found
