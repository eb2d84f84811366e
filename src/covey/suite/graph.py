"""Which task needs which. Edges are computed from the axes when they are asked for."""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence

from covey.model.matrix import Matrix
from covey.suite.definition import Definition
from covey.suite.place import Place


def in_order_of_needs(needs: Mapping[str, Sequence[str]], place: Place) -> list[str]:
    """Each name after those that it needs, and otherwise as given."""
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
                cycle = [*itertools.dropwhile(need.__ne__, trail), need]
                raise (place / need).error(f"tasks need each other in a circle: {' -> '.join(cycle)}")
            else:
                trail[need] = iter(needs[need])
    return list(done)


class Graph:
    """A task's needs have lower positions than its own."""

    def __init__(self, matrix: Matrix, definitions: Mapping[str, Definition]) -> None:
        self._matrix, self._definitions = matrix, definitions
        self._needs = {name: definitions[name].needs for name in matrix.spaces if definitions[name].needs}
        axes = {name: space.axes() for name, space in matrix.spaces.items()}
        self._shared = {
            name: [axis for axis in axes[name] if any(axis in axes[need] for need in needs)]
            for name, needs in self._needs.items()
        }
        self._find = functools.lru_cache(maxsize=256)(self._search)

    def needs(self, position: int) -> Sequence[int]:
        if not self._needs:
            return ()
        name, point = self._matrix.at(position)
        return self._find(name, tuple([point[axis] for axis in self._shared[name]])) if name in self._needs else ()

    def _search(self, name: str, values: tuple[str, ...]) -> Sequence[int]:
        matrix, fixed = self._matrix, dict(zip(self._shared[name], values, strict=True))
        return [matrix.ranges[need][index] for need in self._needs[name] for index in matrix.spaces[need].find(fixed)]

    def with_needs(self, positions: Iterable[int]) -> Iterable[int]:
        """These and all that they need, ascending."""
        marks = bytearray(self._matrix.extent)
        for position in positions:
            marks[position] = 1
        position, last_needs = len(marks), None
        while (position := marks.rfind(1, 0, position)) >= 0:
            if (needs := self.needs(position)) is not last_needs:
                last_needs = needs
                for need in needs:
                    marks[need] = 1
        return itertools.compress(range(len(marks)), marks)

    def with_members(self, positions: Iterable[int]) -> list[int]:
        """These and, for each group among them, what it groups."""
        found = list(positions)
        seen = set(found)
        for position in found:
            if position < self._matrix.extent and self._definitions[self._matrix.at(position)[0]].is_group:
                fresh = [need for need in self.needs(position) if need not in seen]
                seen.update(fresh)
                found += fresh
        return found
