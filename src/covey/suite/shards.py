"""Divides a run's tasks, and its runners' tests, among shards: in turn, or by the times of an earlier run.

Each machine computes all shards by itself, so nothing here may depend on the order of a set, or on rounding.
"""

import hashlib
import statistics
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from covey.model.errors import InputError
from covey.model.ids import root_id, task_id, task_name, without_repeat
from covey.model.matrix import LARGE_GROUP, Matrix, groups_of
from covey.model.request import Selection
from covey.model.task import ChildTask
from covey.suite.graph import NeedsGraph

_PIECES_PER_SHARD = 8
_START_COST = 1000  # of any task; all costs are in microseconds
_PRECISION = 200  # the shards are balanced to within this part of one's time
_SLACK = 20  # and may take this part longer, if they then repeat fewer needs


class Shard(Struct):
    """One shard's tasks, without what they need."""

    positions: list[int]
    shares: dict[str, list[int]]
    """For each task whose tests are divided, by id, each shard's part of their cost. Without timings, that is empty."""


def shard_basis(matrix: Matrix, timings: Mapping[str, float]) -> str:
    """Returns a digest of the selected tasks and the timings, on which the shards must agree to leave out no task."""
    digest = hashlib.sha256(repr(sorted(timings.items())).encode())
    for id in matrix.ids():
        digest.update(id.encode(errors="surrogateescape") + b"\n")
    return digest.hexdigest()[:16]


def shard_of(matrix: Matrix, graph: NeedsGraph, selection: Selection, with_tests: Mapping[int, str]) -> Shard:
    """Returns the shard that the selection names. `with_tests` has the ids of the tasks that list a runner's tests."""
    assert selection.shard
    number, shards = selection.shard
    if not 1 <= number <= shards:
        raise InputError(f"--shard {number}/{shards}: write I/N with I from 1 to N")
    if selection.timings:
        return _TimedShards(matrix, graph, selection.timings, with_tests, shards).shard(number - 1)
    selected = matrix.positions()
    others = [position for position in selected if position not in with_tests] if with_tests else selected
    return Shard(sorted([*with_tests, *others[number - 1 :: shards]]), {id: [] for id in with_tests.values()})


def tests_in_shard(
    parent: str, children: list[ChildTask], indexes: Iterable[int], selection: Selection, shares: Sequence[int]
) -> list[int]:
    """Deals a task's tests out in pieces of their groups, in an order that does not depend on the listing's."""
    assert selection.shard
    number, shards = selection.shard
    ordered = sorted((test.group, children[i].task.id, i) for i in indexes if (test := children[i].task.test))
    if not shares:
        pieces = _pieces(children, ordered, [1] * len(ordered), shards)
        first = (number - 1 + zlib.crc32(parent.encode())) % shards
        return [index for _, piece in pieces[first::shards] for index in piece]
    times = [selection.timings.get(without_repeat(id)) for _, id, _ in ordered]
    usual = statistics.median_low([each for each in times if each is not None] or [0.0])
    costs = [_cost(usual if each is None else each) for each in times]
    room = {shard: share * sum(costs) // sum(shares) for shard, share in enumerate(shares) if share}
    own = []
    for cost, piece in sorted(_pieces(children, ordered, costs, len(room)), key=lambda each: -each[0]):
        shard = max(room, key=room.__getitem__)
        room[shard] -= cost
        if shard == number - 1:
            own += piece
    return own


def _pieces(
    children: list[ChildTask], ordered: list[tuple[str, str, int]], costs: list[int], shards: int
) -> list[tuple[int, list[int]]]:
    """Returns the cost and the indexes of each piece: tests of one group, which cost little beside a shard."""
    most = max(1, sum(costs) // (shards * _PIECES_PER_SHARD))
    pieces: list[list[int]] = []
    totals: list[int] = []
    previous = ""
    for (group, _, index), cost in zip(ordered, costs, strict=True):
        test = children[index].task.test
        if not (test and group and group == previous and (test.is_group_whole or totals[-1] + cost <= most)):
            pieces.append([])
            totals.append(0)
        pieces[-1].append(index)
        totals[-1] += cost
        previous = group
    return list(zip(totals, pieces, strict=True))


def _cost(seconds: float) -> int:
    return _START_COST + int(seconds * 1e6)


class _Job(Struct, gc=False):
    """What goes to one shard as a whole: a task, or one of the tests that a task had in the timings."""

    cost: int
    position: int


class _JobGroup(Struct):
    """Jobs with the same needs, the longest first. A shard that takes any of them must run all those needs."""

    needs: frozenset[int]
    jobs: list[_Job]
    cost: int = 0  # of the jobs alone


class _Packing(Struct):
    """The jobs of each shard, and what each costs with their needs."""

    jobs: list[list[_Job]]
    loads: list[int]


class _TimedShards:
    """The shards with the shortest longest one that a first-fit packing finds."""

    def __init__(
        self,
        matrix: Matrix,
        graph: NeedsGraph,
        timings: Mapping[str, float],
        with_tests: Mapping[int, str],
        shards: int,
    ) -> None:
        self._graph = graph
        self._shards = shards
        self._closures: dict[object, frozenset[int]] = {}
        selected = [position for position in graph.with_members(matrix.positions()) if not graph.is_group(position)]
        needed = set[int]().union(*{*map(self._needs_of, selected)})
        leaves = sorted({*selected} - needed)  # the others come with what needs them
        self._divided = {position: with_tests[position] for position in leaves if position in with_tests}
        ids = {position: task_id(*matrix.at(position)) for position in sorted({*leaves, *needed})}
        tests = self._set_costs(ids, timings)
        self._everywhere = [position for position, id in self._divided.items() if id not in tests]
        self._common = frozenset(self._everywhere).union(*map(self._needs_of, self._everywhere))
        by_needs: dict[frozenset[int], list[_Job]] = defaultdict(list)
        for position in leaves:
            if position not in self._divided:
                by_needs[self._needs_of(position)].append(_Job(self._costs[position], position))
            elif costs := tests.get(ids[position]):
                by_needs[self._needs_of(position) | {position}] += [_Job(cost, position) for cost in costs]
        self._groups = self._sorted_groups(by_needs)

    def shard(self, index: int) -> Shard:
        packing = self._best_packing()
        shares = {id: [0] * self._shards for id in self._divided.values()}
        for shard, jobs in enumerate(packing.jobs):
            for job in jobs:
                if job.position in self._divided:
                    shares[self._divided[job.position]][shard] += job.cost
        shares |= {self._divided[position]: [1] * self._shards for position in self._everywhere}
        return Shard(sorted({*self._everywhere, *(job.position for job in packing.jobs[index])}), shares)

    def _needs_of(self, position: int) -> frozenset[int]:
        """Returns all that a task needs, also through others."""
        direct = self._graph.needs(position)
        key = tuple(id(group) if len(group) >= LARGE_GROUP else tuple(group) for group in groups_of(direct))
        if key not in self._closures:
            found = list(direct)
            seen = set(found)
            for need in found:
                fresh = [each for each in self._graph.needs(need) if each not in seen]
                seen.update(fresh)
                found += fresh
            self._closures[key] = frozenset(seen)
        return self._closures[key]

    def _set_costs(self, ids: Mapping[int, str], timings: Mapping[str, float]) -> dict[str, list[int]]:
        """Gives each task its cost, or the usual one of its name. Returns the costs of the tests to be divided."""
        divided = set(self._divided.values())
        tests: dict[str, list[int]] = defaultdict(list)
        known: dict[str, int] = defaultdict(int)
        for id, seconds in sorted(timings.items()):
            root = root_id(id)
            if root in divided and root != id:
                tests[root].append(_cost(seconds))
            else:
                known[root] += _cost(seconds)
        by_name: dict[str, list[int]] = defaultdict(list)
        for id, cost in known.items():
            by_name[task_name(id)].append(cost)
        usual = {name: statistics.median_low(costs) for name, costs in by_name.items()}
        otherwise = statistics.median_low(known.values() or [_START_COST])
        self._costs = {position: known.get(id) or usual.get(task_name(id), otherwise) for position, id in ids.items()}
        return tests

    def _sorted_groups(self, by_needs: Mapping[frozenset[int], list[_Job]]) -> list[_JobGroup]:
        """Returns the groups, the most costly first. A long job without needs is one of its own, to get its turn."""
        groups = [_JobGroup(needs, sorted(jobs, key=lambda job: -job.cost)) for needs, jobs in by_needs.items()]
        long = sum(job.cost for group in groups for job in group.jobs) // (self._shards * _SLACK)
        for group in [group for group in groups if not group.needs]:
            groups += [_JobGroup(group.needs, [job]) for job in group.jobs if job.cost > long]
            group.jobs = [job for job in group.jobs if job.cost <= long]
        for group in groups:
            group.cost = sum(job.cost for job in group.jobs)

        def order(group: _JobGroup) -> tuple[bool, int]:
            is_filler = not group.needs and len(group.jobs) > 1
            return is_filler, -group.cost - self._cost_of(group.needs)

        return sorted(groups, key=order)

    def _cost_of(self, positions: Iterable[int]) -> int:
        return sum(map(self._costs.__getitem__, positions))

    def _best_packing(self) -> _Packing:
        enough = sum(self._costs.values()) + sum(group.cost for group in self._groups)
        too_little = sum(group.cost for group in self._groups) // self._shards - 1
        best = self._pack(enough)
        assert best
        while enough - too_little > max(1, enough // _PRECISION):
            middle = (enough + too_little) // 2
            if packing := self._pack(middle):
                best = packing
                enough = middle
            else:
                too_little = middle
        looser = self._pack(enough + enough // _SLACK)
        return looser if looser and sum(looser.loads) < sum(best.loads) - enough // _SLACK else best

    def _pack(self, capacity: int) -> _Packing | None:
        """Puts each group into as few shards as it can, or returns None if they do not all fit."""
        packing = _Packing([[] for _ in range(self._shards)], [self._cost_of(self._common)] * self._shards)
        has = [set(self._common) for _ in range(self._shards)]
        for group in self._groups:
            left = group.jobs
            extras = [self._cost_of(group.needs - own) for own in has]
            choices = [
                (load + extra + group.cost > capacity, extra, load, shard)
                for shard, (load, extra) in enumerate(zip(packing.loads, extras, strict=True))
            ]
            for _, extra, load, shard in sorted(choices):
                load += extra
                rest = []
                for job in left:
                    if load + job.cost <= capacity:
                        load += job.cost
                        packing.jobs[shard].append(job)
                    else:
                        rest.append(job)
                if len(rest) < len(left):
                    packing.loads[shard] = load
                    has[shard] |= group.needs
                left = rest
            if left:
                return None
        return packing
