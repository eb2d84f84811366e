"""Finds room for all members of a gang, or for none."""

from collections.abc import Callable, Iterable, Sequence

from covey.model.gang import EVERY_WORKER
from covey.model.text import count, size
from covey.scheduler.resources import Allocation, Requirements, WorkerResources

_MemberCount = Callable[[WorkerResources], int]
"""How many members a pool takes."""


def seating(want: Requirements, pools: Iterable[WorkerResources], room: _MemberCount) -> list[WorkerResources] | None:
    """A pool for each member, on as few as will do. Those that are nearest to having room come first."""
    assert want.shape
    shape = want.shape
    suitable = [pool for pool in pools if pool.suits(want)]
    if shape.size == EVERY_WORKER and not shape.spread:
        return suitable if suitable and all(map(room, suitable)) else None
    seats = list[WorkerResources]()
    hosts = set[str]()
    for pool in sorted(suitable, key=lambda pool: (-pool.room_now(want), -pool.cpus, pool.worker.first_slot)):
        if not shape.spread:
            seats += [pool] * min(room(pool), shape.size - len(seats))
        elif room(pool) and pool.worker.host not in hosts:
            hosts.add(pool.worker.host)
            seats.append(pool)
    wanted = shape.size or len({pool.worker.host for pool in suitable})
    return seats[:wanted] if 0 < wanted <= len(seats) else None


def seating_at_best(want: Requirements, pools: Sequence[WorkerResources]) -> list[WorkerResources] | None:
    """With all free, and if that is not enough and it may, crowded onto one worker."""
    return seating(want, pools, lambda pool: pool.room_at_best(want)) or _crowded(want, pools)


def _crowded(want: Requirements, pools: Sequence[WorkerResources]) -> list[WorkerResources] | None:
    assert want.shape
    members = want.shape.size
    if not (want.shape.oversubscribe and members) or want.shape.spread:
        return None
    able = [pool for pool in pools if pool.suits(want) and pool.room_at_best(want, crowded=True) >= members]
    return [max(able, key=lambda pool: (pool.capacity.cpus, -pool.worker.first_slot))] * members if able else None


def seat(want: Requirements, pools: Sequence[WorkerResources]) -> tuple[list[Allocation], list[WorkerResources]]:
    """The grants; or without any, the pools on which it has reserved."""
    if seats := seating(want, pools, lambda pool: pool.room_now(want) * pool.is_open):
        return [pool.take(want) for pool in seats], []
    if not (seats := seating_at_best(want, pools) or []):
        return [], []
    if seats.count(first := seats[0]) > first.room_at_best(want) and first.room_now(want, crowded=True) >= len(seats):
        return [first.take(want, cpus=0 if rank else first.cpus) for rank in range(len(seats))], []
    for pool in seats:
        pool.reserve(want)
    return [], [*dict.fromkeys(seats)]


def shunned(want: Requirements, others: Sequence[WorkerResources], pools: Iterable[WorkerResources]) -> frozenset[str]:
    """The workers that one member may not move to, given where the `others` are."""
    assert want.shape
    if want.shape.spread:
        hosts = {pool.worker.host for pool in others}
        return frozenset(pool.worker.name for pool in pools if pool.worker.host in hosts)
    return frozenset(pool.worker.name for pool in others if want.shape.size == EVERY_WORKER)


def why_no_seats(want: Requirements, pools: Sequence[WorkerResources]) -> str:
    assert want.shape
    demand = want.demand
    members = want.shape.size
    suitable = [pool for pool in pools if pool.suits(want)]
    if want.shape.spread:
        hosts = len({pool.worker.host for pool in suitable})
        return f"needs {count(members, 'host')} to spread over, but the run has {hosts}"
    each = [count(demand.cpus, "cpu") if demand.cpus else "all cpus"]
    each += [size(demand.memory)] * bool(demand.memory) + [count(demand.gpus, "GPU")] * bool(demand.gpus)
    room = sum(pool.room_at_best(want) for pool in suitable)
    is_of_cpus = not (demand.memory or demand.gpus or want.shape.oversubscribe)
    advice = "; raise -j, or add oversubscribe = true to `gang`" if is_of_cpus else ""
    return f"needs room for {members} members with {', '.join(each)} each, but the run has room for {room}{advice}"
