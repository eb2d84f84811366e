"""Draws the combinations of --sample from a matrix that may be too large to list."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence

from covey.model.errors import NoTasks
from covey.model.matrix import Point, Space, space_of


def sampled(
    spaces: Mapping[str, Space],
    needs: Mapping[str, Sequence[str]],
    joint_space: Callable[[set[str]], Space],
    size: int,
    seed: int,
) -> dict[str, Space]:
    """Returns each task's space with only the combinations that are drawn. `joint_space` combines some axes.

    Tasks that are linked by needs share their draws, so that each has what it needs and a summary has what has run.
    """
    drawn = dict(spaces)
    for linked in _linked_names(needs):
        names = [name for name in linked if spaces[name].size]
        joint = joint_space({axis for name in names for axis in spaces[name].axes()})
        if not joint.size:
            raise NoTasks(f"--sample finds no combination of all the axes of {', '.join(names)}; choose some with -t")
        if joint.size > size:
            points: list[Point] = [{} for _ in range(size)]
            for point, index in zip(points, draws(joint.size, seed), strict=False):
                joint.fill(index, point)
            drawn |= {name: _projected(spaces[name], points) for name in names}
    return drawn


def draws(population: int, seed: int) -> Iterator[int]:
    """Yields the numbers below `population` in a random order, which is the same in every version of Python.

    It is Fisher and Yates's shuffle, of a list of which only the changed items are kept.
    """
    moved: dict[int, int] = {}
    length = population.bit_length() // 8 + 9  # with so many spare bits, the remainder has no bias to speak of
    for step in range(population):
        random = int.from_bytes(hashlib.shake_128(b"%d %d" % (seed, step)).digest(length))
        index = step + random % (population - step)
        yield moved.get(index, index)
        moved[index] = moved.pop(step, step)


def _projected(space: Space, points: list[Point]) -> Space:
    axes = space.axes()
    rows = {tuple(point[axis] for axis in axes) for point in points}
    return space_of(sorted(rows, key=lambda row: space.find(dict(zip(axes, row, strict=True)))[0]), axes)


def _linked_names(needs: Mapping[str, Sequence[str]]) -> list[list[str]]:
    """Splits the tasks' names into groups between which there is no need."""
    groups: list[set[str]] = []
    for name, own in needs.items():
        group = {name, *own}
        joined = group.union(*(other for other in groups if other & group))
        groups = [*(other for other in groups if not other & group), joined]
    return [sorted(group) for group in groups]
