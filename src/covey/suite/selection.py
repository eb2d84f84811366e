"""Narrows a suite to the tasks that are asked for."""

import array
import itertools
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec import Struct

from covey.model.errors import InputError, NoTasks, suggest
from covey.model.ids import id_matcher, is_pattern, root_id, split_id, task_id, task_name, without_repeat
from covey.model.matrix import Matrix, ProductSpace, RangeAxis, Space
from covey.model.request import Selection
from covey.model.text import join_truncated
from covey.suite.axes import Axes, Narrowing, too_many_tasks
from covey.suite.definition import TaskDefinition
from covey.suite.files import MAX_TASKS
from covey.suite.graph import NeedsGraph
from covey.suite.place import Place

if TYPE_CHECKING:
    from covey.suite.child_selection import ChildSelection


class Selected(Struct):
    """The tasks and children that a selection has chosen."""

    matrix: Matrix  # the selected tasks, with all that they need
    narrowing: Narrowing
    children: "ChildSelection | None"  # if some of the tasks add children
    shard_basis: str
    undrawn: int  # how many tasks --sample has left out


def select(
    selection: Selection, definitions: Mapping[str, TaskDefinition], axes: Axes, only: Iterable[str] | None
) -> Selected:
    """Applies a selection. `definitions` has each after those that it needs. `only` narrows it to these ids."""
    chosen = _task_names(selection.tasks, list(definitions))
    names = list(chosen)
    wanted = set(chosen)
    for name in names:
        names += [need for need in definitions[name].needs if need not in wanted]
        wanted.update(definitions[name].needs)
    narrowing = _narrowing(selection, axes)
    is_sampled = selection.sample is not None
    sort = selection.shard is not None or is_sampled
    spaces = {
        name: axes.space(definitions[name].axes, narrowing, sort, is_sampled) for name in definitions if name in wanted
    }
    whole = sum(space.size for space in spaces.values())
    if selection.sample:
        from covey.suite.sampling import sampled

        def joint_space(names: set[str]) -> Space:
            return axes.space(axes.with_ancestors(names), narrowing, sort, is_sampled)

        if selection.sample > MAX_TASKS < whole:
            raise too_many_tasks(f"--sample asks for {selection.sample:,}")
        needs = {name: definitions[name].needs for name in spaces}
        spaces = sampled(spaces, needs, joint_space, selection.sample, selection.seed)
    matrix = Matrix(spaces)
    undrawn = whole - matrix.extent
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
        raise NoTasks(f"no task is selected: {cause}")
    parents = [name for name in names if definitions[name].has_tests or definitions[name].adds_children]
    children = None
    if parents:
        from covey.suite.child_selection import ChildSelection

        children = ChildSelection(selection)
    if only is not None:
        only = set(map(without_repeat, only))
        if children:
            children.ids = {id for id in only if root_id(id) not in only}
            children.retried = set(map(root_id, children.ids))
        positions = {matrix.position_of(root_id(id)) for id in only}
        _pick(matrix, sorted(position for position in positions if position is not None))
        if not matrix.positions():
            raise InputError("no task is selected: none of those to run again is in the suite and the selection")
    if selection.ids:
        patterns = [*map(without_repeat, selection.ids)]
        searched = _search_children(matrix, patterns, parents, children) if children else {}
        at_default = narrowing.keys() - selection.values.keys()
        _pick_ids(
            matrix, [each for each in patterns if not children or each not in children.unmatched], at_default, searched
        )
    graph = NeedsGraph(matrix, definitions)
    basis = ""
    if selection.shard:
        from covey.suite.shards import shard_basis, shard_of

        basis = shard_basis(matrix, selection.timings)
        with_tests = _ids_of(matrix, [name for name in parents if definitions[name].has_tests])
        shard = shard_of(matrix, graph, selection, with_tests)
        _pick(matrix, shard.positions)
        if children:
            children.sharded = set(shard.shares)
            children.shares = shard.shares
    repeated = _repeated_names(matrix, graph, definitions) if selection.repeat else ()
    if any(definitions[name].needs for name in names):
        if matrix.picked is not None:
            _pick(matrix, graph.with_needs(matrix.positions()))
        if children:  # what a command needs must have passed as a whole
            needed = {need for name in names if not definitions[name].is_group for need in definitions[name].needs}
            needing = [name for name in names if needed.intersection(definitions[name].needs, parents)]
            all_needs = {need for position in _ids_of(matrix, needing) for need in graph.needs(position)}
            children.keep_whole({task_id(*matrix.at(need)) for need in all_needs})
    matrix = _with_turns(matrix, selection.repeat, repeated) if selection.repeat else matrix
    matrix.fields = axes.fields({axis for name in spaces for axis in definitions[name].axes})
    return Selected(matrix, narrowing, children, basis, undrawn)


def _ids_of(matrix: Matrix, names: Collection[str]) -> dict[int, str]:
    """Returns the ids of the selected tasks with these names, by position."""
    ranges = [matrix.ranges[name] for name in names]
    positions = (each for each in matrix.positions() if any(each in own for own in ranges)) if ranges else ()
    return {position: task_id(*matrix.at(position)) for position in positions}


def _search_children(
    matrix: Matrix, patterns: list[str], parents: list[str], children: "ChildSelection"
) -> Collection[int]:
    """Takes each pattern that matches no task to be for children, and returns the tasks that may add those."""
    own = [pattern for pattern in patterns if any(map(id_matcher([pattern]), matrix.ids()))]
    others = [pattern for pattern in patterns if pattern not in own]
    candidates = _ids_of(matrix, parents)
    searched: dict[int, str] = {}
    for pattern in others if candidates else ():
        matches = id_matcher([root_id(pattern)])
        is_id = root_id(pattern) != pattern and not is_pattern(task_name(pattern))
        searched |= {position: id for position, id in candidates.items() if is_id and matches(id)} or candidates
    if searched:
        children.search(others, searched.values())
        children.searched -= {id for id in searched.values() if id_matcher(own)(id)}
    return searched


def _pick(matrix: Matrix, positions: Iterable[int]) -> None:
    """Narrows the matrix to these positions."""
    picked = array.array("I", positions)
    matrix.picked = picked.tobytes() if len(picked) < matrix.extent else None


def _repeated_names(matrix: Matrix, graph: NeedsGraph, definitions: Mapping[str, TaskDefinition]) -> set[str]:
    """Returns the names of the tasks that --repeat is for: the selected ones, and those that need one of them."""
    if matrix.picked is None:
        return set(matrix.spaces)
    names = {matrix.at(position)[0] for position in graph.with_members(matrix.positions())}
    for name in matrix.spaces:
        if names.intersection(definitions[name].needs):
            names.add(name)
    return names


def _with_turns(matrix: Matrix, times: int, names: Collection[str]) -> Matrix:
    turns = RangeAxis("repeat", 1, times)
    spaces = {name: ProductSpace([space, turns]) if name in names else space for name, space in matrix.spaces.items()}
    repeated = Matrix(spaces)

    def new_positions(name: str) -> Iterator[int]:
        old = matrix.ranges[name]
        each = times if name in names else 1
        for position in selected[bisect_left(selected, old.start) : bisect_left(selected, old.stop)]:
            first = (position - old.start) * each
            yield from repeated.ranges[name][first : first + each]

    if matrix.picked is not None:
        selected = matrix.positions()
        _pick(repeated, itertools.chain.from_iterable(map(new_positions, spaces)))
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


def _pick_ids(matrix: Matrix, patterns: list[str], at_default: Collection[str], further: Collection[int]) -> None:
    """Narrows the matrix to the ids that -k matches, and `further`. `at_default` has the axes with a `default`."""
    whole = Matrix(matrix.spaces, matrix.picked)
    matched = itertools.compress(whole.positions(), map(id_matcher(patterns), whole.ids()))
    _pick(matrix, sorted({*matched, *further}) if further else matched)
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
