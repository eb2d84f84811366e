"""The order in which tasks are offered: last time's red ones, then the longest chains, then the rest."""

import heapq
import itertools
from collections.abc import Iterator

from covey.model.ids import parse_task_id, root_id, task_id
from covey.store.history import History
from covey.suite.plan import Plan

_MOST_RANKED = 50_000
_MOST_EDGES = 2_000_000


def urgent_first(plan: Plan, history: History) -> tuple[Iterator[int], dict[str, float]]:
    """Every selected position, and the seconds that the tasks in the history are expected to take."""
    own: dict[int, tuple[bool, float]] = {}
    expected = {}
    for id, (red, seconds) in history.items():
        for position, root in _positions(plan, root_id(id)) if len(own) < _MOST_RANKED else ():
            was_red, so_far = own.get(position, (False, 0.0))
            own[position] = was_red or red, so_far + seconds  # a parent is as urgent as its whole tree
            expected[root + id.removeprefix(root_id(id))] = seconds

    # Needs have lower positions, so going down finds each chain's length before its first task is ranked.
    urgency, pending, edges = dict(own), [-position for position in own], 0
    heapq.heapify(pending)
    while pending and edges < _MOST_EDGES:
        red, chain = urgency[position := -heapq.heappop(pending)]
        edges += len(needs := plan.needs(position))
        for need in needs[:_MOST_RANKED]:
            if need not in urgency:
                heapq.heappush(pending, -need)
            was_red, longest = urgency.get(need, (False, 0.0))
            urgency[need] = was_red or red, max(longest, own.get(need, (False, 0.0))[1] + chain)
    ranked = sorted(urgency, key=lambda position: (not urgency[position][0], -urgency[position][1], position))
    return itertools.chain(ranked, itertools.filterfalse(urgency.__contains__, plan.matrix.positions())), expected


def _positions(plan: Plan, id: str) -> Iterator[tuple[int, str]]:
    name, values = parse_task_id(id)
    turns = range(1, (plan.selection.repeat or 0) + 1)
    for each in (task_id(name, {**values, "repeat": str(turn)}) for turn in turns) if turns else [id]:
        if (position := plan.matrix.position_of(each)) is None:
            return
        yield position, each
