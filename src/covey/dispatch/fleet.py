"""All workers' pools, listed so that finding room does not mean asking each."""

from collections import OrderedDict

from covey.dispatch.misfit import misfit
from covey.dispatch.pool import Berth, Grant, Pool, Want
from covey.dispatch.seating import seat, seating_at_best, why_no_seats
from covey.model.device import Standing
from covey.model.task import Labels
from covey.model.units import count
from covey.model.worker import Worker

_MOST_REMEMBERED = 10_000


class Fleet:
    def __init__(self) -> None:
        self.pools: dict[str, Pool] = {}
        self.cpus = 0
        self.berths: list[tuple[Pool, Berth]] = []
        self.lacked: set[bytes] = set()
        """The tools that some worker lacks."""
        self._absent: dict[str, str] = {}
        self._all_free = OrderedDict[Pool, None]()
        self._free: dict[Labels, OrderedDict[Pool, None]] = {(): self._all_free}
        self._reserving: list[Pool] = []
        self._never: dict[Want, str] = {}

    def add(self, worker: Worker) -> None:
        pool = self.pools[worker.name] = Pool(worker)
        pool.listed_in = {labels: free for labels, free in self._free.items() if worker.has(labels)}
        self.cpus += worker.capacity.cpus
        self.berths += [(pool, berth) for berth in pool.berths]
        self.lacked |= worker.lacks
        self._absent.pop(worker.name, None)
        self._never.clear()
        self.set_open(pool, True)

    def remove(self, name: str, reason: str) -> Pool | None:
        """Its running tasks keep their grants."""
        if pool := self.pools.pop(name, None):
            self.berths = [pair for pair in self.berths if pair[0] is not pool]
            self.cpus -= pool.capacity.cpus
            self.set_open(pool, False)
        self._absent.setdefault(name, reason)
        self._never.clear()
        return pool

    def note_device(self, worker: str, name: str, standing: Standing, note: str) -> None:
        for pool, berth in self.berths:
            # One that was let go may still be heard of.
            if (pool.worker.name, berth.name) == (worker, name) and berth.standing not in ("idle", "out"):
                berth.standing, berth.note = standing, note
                self._never.clear()

    def set_open(self, pool: Pool, is_open: bool) -> None:
        pool.is_open = is_open and self.pools.get(pool.worker.name) is pool
        for free in pool.listed_in.values():
            if pool.is_open and pool.cpus:
                free[pool] = None
            else:
                free.pop(pool, None)

    def forget_reservations(self) -> None:
        while self._reserving:
            self._reserving.pop().forget_reservations()

    def has_room(self) -> bool:
        return any(map(Pool.has_room, self._all_free)) if self._reserving else bool(self._all_free)

    def has_room_for(self, want: Want) -> bool:
        return any(pool.fits(want) for pool in self._free_with(want.demand.labels))

    def take(self, want: Want) -> Grant | None:
        """Grants it on the worker whose turn it is, or reserves on the one that is nearest to having room."""
        candidates = self._free_with(want.demand.labels)
        for pool in candidates:
            if pool.fits(want):
                grant = pool.take(want)
                for free in pool.listed_in.values():
                    if pool.cpus:
                        free.move_to_end(pool)
                    else:
                        del free[pool]
                return grant
        if nearest := _nearest([pool for pool in candidates if pool.suits(want)], want):
            nearest.reserve(want)
            self._reserving.append(nearest)
        return None

    def seat(self, want: Want) -> list[Grant]:
        """All of a gang's grants, or none and a reservation."""
        self._free_with(want.demand.labels)
        grants, reserved = seat(want, list(self.pools.values()))
        self._reserving += reserved
        for grant in grants:
            self.set_open(grant.pool, grant.pool.is_open)
        return grants

    def give_back(self, grant: Grant) -> None:
        pool = grant.pool
        pool.give_back(grant)
        if pool.is_open and pool.cpus:
            for free in pool.listed_in.values():
                free[pool] = None

    def why_never(self, want: Want) -> str:
        """Empty if some worker could take it once all is free."""
        if (reason := self._never.get(want)) is None:
            if len(self._never) > _MOST_REMEMBERED:
                self._never.clear()
            self._free_with(want.demand.labels)
            pools = self.pools.values()
            is_possible = any(pool.suits(want) for pool in pools)
            reason = "" if is_possible else misfit(want, list(pools), self._absent)
            if want.shape and is_possible and not seating_at_best(want, list(pools)):
                reason = why_no_seats(want, list(pools))
            self._never[want] = reason
        return reason

    def why_not_now(self, want: Want) -> str:
        self._free_with(want.demand.labels)
        if want.shape:
            free = sum(pool.cpus for pool in self.pools.values() if pool.suits(want))
            return f"waits for room for all its members ({count(free, 'cpu')} free)"
        nearest = _nearest([pool for pool in self.pools.values() if pool.is_open and pool.suits(want)], want)
        return nearest.why_not_now(want) if nearest else "waits for a worker whose errors are being looked into"

    def _free_with(self, labels: Labels) -> OrderedDict[Pool, None]:
        if (free := self._free.get(labels)) is None:
            free = self._free[labels] = OrderedDict()
            for pool in self.pools.values():
                if pool.worker.has(labels):
                    pool.listed_in[labels] = free
                    self.set_open(pool, pool.is_open)
        return free


def _nearest(pools: list[Pool], want: Want) -> Pool | None:
    """Ties go the same way each time, or a reservation would wander and never fill."""
    demand = want.demand

    def nearness(pool: Pool) -> tuple[int, ...]:
        cpus = pool.cpus if demand.cpus and not want.alone else pool.cpus - pool.capacity.cpus
        has_device = any(b.key == demand.device and b.standing == "ready" and not b.is_in_use for b in pool.berths)
        return (
            has_device,
            min(len(pool.gpus), demand.gpus),
            min(pool.memory, demand.memory),
            cpus,
            -pool.worker.first_slot,
        )

    return max(pools, key=nearness, default=None)
