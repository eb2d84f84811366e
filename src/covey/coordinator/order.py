"""The order in which tasks are offered: last time's red ones, then the longest chains, then the rest."""

import array
import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping

from covey.model.ids import root_id, task_name, with_turn
from covey.model.matrix import LARGE_GROUP, NeedGroup, groups_of, samples
from covey.store.last_results import LastResults
from covey.suite.plan import Plan

_MAX_RANKED = 50_000
_MAX_SIDES = 8
_MAX_GROUP = 32
_TURNS_ON_ONE_WORKER = 30  # further ones may use another, so that a search for a rare failure has all workers
_MAX_EDGES = 2_000_000
_NO_GROUP = 0

Urgency = tuple[bool, float]
"""Whether the task or one that needs it was red, and the seconds of the longest chain that it begins."""
_NOT_URGENT = (False, 0.0)


def urgent_first(plan: Plan, last_results: LastResults) -> tuple[Iterator[int], dict[str, float]]:
    """Returns every selected position in order, and the seconds that the slower tasks are expected to take."""
    own: dict[int, Urgency] = {}
    expected = {}
    for id, (red, seconds) in last_results.items():
        if len(own) >= _MAX_RANKED:
            break
        for position, root in _positions(plan, root_id(id)):
            was_red, so_far = own.get(position, (False, 0.0))
            own[position] = was_red or red, so_far + seconds  # a parent is as urgent as its whole tree
            expected[root + id.removeprefix(root_id(id))] = seconds

    urgency = _with_chains(plan, own)
    ranked = sorted(urgency, key=lambda position: (not urgency[position][0], -urgency[position][1], position))
    order = itertools.chain(ranked, itertools.filterfalse(urgency.__contains__, plan.matrix.positions()))
    return _turn_by_turn(plan, order) if plan.repeated else order, expected


def _turn_by_turn(plan: Plan, order: Iterator[int]) -> Iterator[int]:
    """Yields the first turn of every task before any second one, so that what changes with time hits all alike."""
    turns = plan.selection.repeat or 1
    ranges = [plan.matrix.ranges[name] for name in plan.repeated]
    first_turns = array.array("I")
    for position in order:
        own = next((each for each in ranges if position in each), None)
        if own is None:
            yield position
        elif (position - own.start) % turns == 0:
            first_turns.append(position)
            yield position
    for turn in range(1, turns):
        yield from (position + turn for position in first_turns)


def compared_groups(plan: Plan) -> Callable[[int], Hashable]:
    """Returns a function that gives the same for the repeated tasks that `covey compare` may set side by side.

    Which axis will be compared is not known yet, but it is likely to be a short one.
    """
    short_axes: dict[str, set[str]] = {}
    for name in plan.repeated:
        values: dict[str, set[str]] = defaultdict(set)
        for axis, first in samples(plan.matrix.spaces[name], _MAX_SIDES + 1):
            values[axis].update(first)
        size = 1
        for axis in sorted(values.keys() - {"repeat"}, key=lambda each: (len(values[each]), each)):
            size *= len(values[axis])
            if 1 < len(values[axis]) <= _MAX_SIDES and size <= _MAX_GROUP:
                short_axes.setdefault(name, {"repeat"}).add(axis)

    def group_of(position: int) -> Hashable:
        name, point = plan.matrix.at(position)
        if name not in short_axes:
            return None
        others = (value for axis, value in point.items() if axis not in short_axes[name])
        return name, (int(point["repeat"]) - 1) // _TURNS_ON_ONE_WORKER, *others

    return group_of


def worthwhile_preloads(expected: Mapping[str, float]) -> dict[str, int]:
    """Returns for each parent how many further processes would each get as much work as its listing took."""
    seconds: dict[str, float] = defaultdict(float)
    for id, own in expected.items():
        if root_id(id) != id:
            seconds[root_id(id)] += own
    return {id: int(total / expected[id]) for id, total in seconds.items() if expected.get(id)}


def _with_chains(plan: Plan, own: dict[int, Urgency]) -> dict[int, Urgency]:
    """Passes each task's urgency on to its needs.

    Needs have lower positions, so going down finds each chain's length before its first task is ranked. A large group
    gathers the urgency of all that need it, and passes it on just before its last member's turn.
    """
    urgency = dict(own)
    gathered: dict[int, tuple[NeedGroup, Urgency]] = {}
    pending = [(-position, _NO_GROUP) for position in own]
    heapq.heapify(pending)
    edges = 0

    def pass_on(group: NeedGroup, red: bool, chain: float) -> int:
        for need in group[:_MAX_RANKED]:
            if need not in urgency:
                heapq.heappush(pending, (-need, _NO_GROUP))
            was_red, longest = urgency.get(need, _NOT_URGENT)
            urgency[need] = was_red or red, max(longest, own.get(need, _NOT_URGENT)[1] + chain)
        return len(group)

    while pending and edges < _MAX_EDGES:
        negated, key = heapq.heappop(pending)
        if key != _NO_GROUP:
            group, (red, chain) = gathered.pop(key)
            edges += pass_on(group, red, chain)
            continue
        red, chain = urgency[-negated]
        for group in groups_of(plan.needs(-negated)):
            if len(group) < LARGE_GROUP:
                edges += pass_on(group, red, chain)
                continue
            key = -id(group)  # below _NO_GROUP, so that it comes before the member
            if key not in gathered:
                heapq.heappush(pending, (-group[-1], key))
            was_red, longest = gathered.get(key, (group, _NOT_URGENT))[1]
            gathered[key] = group, (was_red or red, max(longest, chain))
    return urgency


def _positions(plan: Plan, id: str) -> Iterator[tuple[int, str]]:
    """Yields the position and id of each selected task that an id of the last results stands for."""
    name = task_name(id)
    turns = range(1, (plan.selection.repeat or 0) + 1) if name in plan.repeated else ()
    ids = (with_turn(id, turn) for turn in turns) if turns else [id]
    for each in ids:
        position = plan.matrix.position_of(each)
        if position is None:
            return
        yield position, each
