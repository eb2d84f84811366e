"""Narrows a suite to the tasks that are asked for."""

import array
import itertools
from collections.abc import Mapping, Sequence

from msgspec import Struct, msgpack

from covey.model.errors import InputError, listing, suggest
from covey.model.ids import id_matcher, is_pattern, unicode
from covey.model.matrix import Matrix
from covey.suite.axes import Axes, Narrowing, too_many_tasks
from covey.suite.definition import Definition
from covey.suite.files import MOST_TASKS
from covey.suite.place import Place


class Selection(Struct, omit_defaults=True):
    values: dict[str, list[str]] = {}
    tasks: list[str] = []
    ids: list[str] = []
    shard: tuple[int, int] | None = None

    def packed(self) -> bytes:
        values = {axis: [*map(unicode, patterns)] for axis, patterns in self.values.items()}
        return msgpack.encode(Selection(values, self.tasks, [*map(unicode, self.ids)], self.shard))


def select(selection: Selection, definitions: Mapping[str, Definition], axes: Axes) -> tuple[Matrix, Narrowing]:
    names = _task_names(selection.tasks, list(definitions))
    narrowing = _narrowing(selection, axes)
    sort = selection.shard is not None
    matrix = Matrix({name: axes.space(definitions[name].axes, narrowing, sort) for name in names})
    for axis, patterns in narrowing.items():
        place = Place(f"-s {axis}") if axis in selection.values else axes.sources[axis].default_place
        _check_values(axis, patterns, place, axes)

    total = sum(space.size for space in matrix.spaces.values())
    if total > MOST_TASKS:
        raise too_many_tasks(f"this one has {total:,}")
    if not total:
        cause = "the chosen values never occur together" if narrowing else "an optional axis is empty"
        raise InputError(f"no task is selected: {cause}")
    positions: Sequence[int] = matrix.positions()
    if selection.ids:
        positions = array.array("I", itertools.compress(positions, map(id_matcher(selection.ids), matrix.ids())))
        _check_ids(selection.ids, Matrix(matrix.spaces, positions.tobytes()), matrix)
    if selection.shard:
        number, shards = selection.shard
        if not 1 <= number <= shards:
            raise InputError(f"--shard {number}/{shards}: write I/N with I from 1 to N")
        if number > len(positions):
            raise InputError(f"--shard {number}/{shards} is empty: only {len(positions)} selected; use fewer shards")
        positions = positions[number - 1 :: shards]
    if len(positions) < total:
        matrix.picked = array.array("I", positions).tobytes()
    return matrix, narrowing


def _task_names(patterns: list[str], names: list[str]) -> list[str]:
    for pattern in patterns:
        if not any(map(id_matcher([pattern]), names)):
            raise InputError(f"-t {pattern}: there is no such task; {suggest(pattern, names)}")
    return list(filter(id_matcher(patterns), names)) if patterns else names


def _narrowing(selection: Selection, axes: Axes) -> Narrowing:
    narrowing = {name: source.default for name, source in axes.sources.items() if source.default is not None}
    for axis, patterns in selection.values.items():
        narrowing[axes.check_name(axis, Place(f"-s {axis}"))] = patterns
        has_parents = axes.sources[axis].parents
        if "all" in patterns and (has_parents or "all" not in axes.listing(axis, {})):
            del narrowing[axis]
    return narrowing


def _check_values(axis: str, patterns: Sequence[str], place: Place, axes: Axes) -> None:
    if not axes.read[axis] and not axes.sources[axis].parents and not place.path:
        axes.listing(axis, {})  # no selected task has this axis, but a misspelled value is still a mistake
    if not (listings := list(axes.read[axis].values())):
        return
    for pattern in patterns:
        if not any(each.matching([pattern]) for each in listings):
            if place.path and axes.sources[axis].parents:
                continue  # the default may be meant for values of the other axes that are not selected
            valid = list(dict.fromkeys(itertools.islice(itertools.chain(*listings), 20_000)))
            nearest = suggest(pattern, valid)
            hint = f"{nearest} " if nearest.endswith("?") else ""
            raise place.error(f"{axis} has no value {pattern!r}; {hint}valid: {listing(valid)}")


def _check_ids(patterns: list[str], picked: Matrix, whole: Matrix) -> None:
    for pattern in patterns:
        if not any(map(id_matcher([pattern]), picked.ids())):
            wider = f"*{pattern.strip('*')}*"
            if any(map(id_matcher([wider]), whole.ids())):
                hint = f"a pattern must match the whole id, so try -k '{wider}'"
            else:
                kind = "a pattern for ids" if is_pattern(pattern) else "an id"
                hint = f"it needs {kind} such as {next(whole.ids())}, and `covey list` shows them all"
            raise InputError(f"-k {pattern} matches no task; {hint}")
