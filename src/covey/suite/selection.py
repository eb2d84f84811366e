"""Narrows a suite to the tasks that are asked for."""

import array
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence

from covey.model.errors import InputError, suggest
from covey.model.ids import id_matcher, is_pattern, split_id, without_repeat
from covey.model.matrix import Matrix, ProductSpace, RangeAxis
from covey.model.request import Selection
from covey.model.text import join_truncated
from covey.suite.axes import Axes, Narrowing, too_many_tasks
from covey.suite.definition import TaskDefinition
from covey.suite.files import MAX_TASKS
from covey.suite.graph import NeedsGraph
from covey.suite.place import Place


def select(
    selection: Selection, definitions: Mapping[str, TaskDefinition], axes: Axes, only: Iterable[str] | None
) -> tuple[Matrix, Narrowing]:
    """Returns the selected tasks with all that they need, and the patterns that the axes are narrowed to.

    `definitions` has each after those that it needs. `only` narrows the selection to these ids.
    """
    chosen = _task_names(selection.tasks, list(definitions))
    names = list(chosen)
    wanted = set(chosen)
    for name in names:
        names += [need for need in definitions[name].needs if need not in wanted]
        wanted.update(definitions[name].needs)
    narrowing = _narrowing(selection, axes)
    sort = selection.shard is not None
    spaces = {name: axes.space(definitions[name].axes, narrowing, sort) for name in definitions if name in wanted}
    matrix = Matrix(spaces)
    for axis, patterns in narrowing.items():
        place = Place(f"-s {axis}") if axis in selection.values else axes.sources[axis].default_place
        _check_values(axis, patterns, place, axes)

    total = matrix.extent * (selection.repeat or 1)
    if total > MAX_TASKS:
        raise too_many_tasks(f"this one has {total:,}")
    if len(names) > len(chosen):
        _pick(matrix, itertools.chain.from_iterable(matrix.ranges[name] for name in chosen))
    if not matrix.positions():
        cause = "the chosen values never occur together" if narrowing else "an optional axis is empty"
        raise InputError(f"no task is selected: {cause}")
    if only is not None:
        positions = {matrix.position_of(without_repeat(id)) for id in only}
        _pick(matrix, sorted(position for position in positions if position is not None))
        if not matrix.positions():
            raise InputError("no task is selected: none of those to run again is in the suite and the selection")
    if selection.ids:
        _pick_ids(matrix, [*map(without_repeat, selection.ids)], narrowing.keys() - selection.values.keys())
    if selection.shard:
        _pick_shard(matrix, *selection.shard)
    if matrix.picked is not None and any(definitions[name].needs for name in names):
        _pick(matrix, NeedsGraph(matrix, definitions).with_needs(matrix.positions()))
    return _repeated(matrix, selection.repeat) if selection.repeat else matrix, narrowing


def _pick_shard(matrix: Matrix, number: int, shards: int) -> None:
    if not 1 <= number <= shards:
        raise InputError(f"--shard {number}/{shards}: write I/N with I from 1 to N")
    selected = matrix.positions()
    if number > len(selected):
        raise InputError(f"--shard {number}/{shards} is empty: only {len(selected)} selected; use fewer shards")
    _pick(matrix, selected[number - 1 :: shards])


def _pick(matrix: Matrix, positions: Iterable[int]) -> None:
    """Narrows the matrix to these positions."""
    picked = array.array("I", positions)
    matrix.picked = picked.tobytes() if len(picked) < matrix.extent else None


def _repeated(matrix: Matrix, times: int) -> Matrix:
    turns = RangeAxis("repeat", 1, times)
    repeated = Matrix({name: ProductSpace([space, turns]) for name, space in matrix.spaces.items()})
    if matrix.picked is not None:
        _pick(repeated, (position * times + turn for position in matrix.positions() for turn in range(times)))
    return repeated


def _task_names(patterns: list[str], names: list[str]) -> list[str]:
    for pattern in patterns:
        if not any(map(id_matcher([pattern]), names)):
            raise InputError(f"-t {pattern}: there is no such task; {suggest(pattern, names)}")
    return list(filter(id_matcher(patterns), names)) if patterns else names


def _narrowing(selection: Selection, axes: Axes) -> Narrowing:
    """Returns the patterns of -s, and the `default` of each other axis that has one."""
    narrowing = {name: source.default for name, source in axes.sources.items() if source.default}
    for axis, patterns in selection.values.items():
        narrowing[axes.check_name(axis, Place(f"-s {axis}"))] = patterns
        has_parents = axes.sources[axis].parents
        if "all" in patterns and (has_parents or "all" not in axes.listing(axis, {})):
            del narrowing[axis]
    return narrowing


def _check_values(axis: str, patterns: Sequence[str], place: Place, axes: Axes) -> None:
    """Raises InputError for a pattern that matches none of the axis's values."""
    if not axes.values_read[axis] and not axes.sources[axis].parents and not place.path:
        axes.listing(axis, {})  # no selected task has this axis, but a misspelled value is still a mistake
    listings = axes.values_read[axis].values()
    for pattern in patterns:
        if listings and not any(each.matching([pattern]) for each in listings):
            if place.path and axes.sources[axis].parents:
                continue  # the default may be meant for values of the other axes that are not selected
            valid = list(dict.fromkeys(itertools.islice(itertools.chain(*listings), 20_000)))
            nearest = suggest(pattern, valid)
            hint = f"{nearest} " if nearest.endswith("?") else ""
            parents = ", ".join(sorted(axes.sources[axis].parents))
            scope = parents and f" for the selected {parents}"
            raise place.error(f"{axis} has no value {pattern!r}{scope}; {hint}valid: {join_truncated(valid)}")


def _pick_ids(matrix: Matrix, patterns: list[str], at_default: Collection[str]) -> None:
    """Narrows the matrix to the ids that -k matches. `at_default` has the axes that their `default` narrows."""
    whole = Matrix(matrix.spaces, matrix.picked)
    _pick(matrix, itertools.compress(whole.positions(), map(id_matcher(patterns), whole.ids())))
    for pattern in patterns:
        if not any(map(id_matcher([pattern]), matrix.ids())):
            wider = f"*{pattern.strip('*')}*"
            task, case = split_id(pattern)
            if case is not None:
                hint = f"a case runs only with its task, so try -k '{task}'"
            elif any(map(id_matcher([wider]), whole.ids())):
                hint = f"a pattern must match the whole id, so try -k '{wider}'"
            else:
                kind = "a pattern for ids" if is_pattern(pattern) else "an id"
                hint = f"it needs {kind} such as {next(whole.ids())}, and `covey list` shows them all"
            if at_default:
                hint += f"; values beyond an axis's default need -s {min(at_default)}=all"
            raise InputError(f"-k {pattern} matches no task; {hint}")
