"""All workers' pools, listed so that finding room does not mean asking each."""

from collections import OrderedDict
from collections.abc import Mapping

from covey.model.device import DeviceState
from covey.model.task import Labels
from covey.model.text import count, escape_surrogates, join_truncated, size, to_text
from covey.model.worker import Worker, labels_text
from covey.scheduler.gangs import seat, seating_at_best, why_no_seats
from covey.scheduler.resources import Allocation, DeviceEntry, Requirements, WorkerResources

_MAX_REMEMBERED = 10_000


class ClusterResources:
    def __init__(self) -> None:
        self.pools: dict[str, WorkerResources] = {}
        self.cpus = 0
        self.berths: list[tuple[WorkerResources, DeviceEntry]] = []
        self.lacked: set[bytes] = set()
        """The tools that some worker lacks."""
        self._absent: dict[str, str] = {}
        self._all_free = OrderedDict[WorkerResources, None]()
        self._free: dict[Labels, OrderedDict[WorkerResources, None]] = {(): self._all_free}
        self._reserving: list[WorkerResources] = []
        self._never: dict[Requirements, str] = {}

    def add(self, worker: Worker) -> None:
        pool = self.pools[worker.name] = WorkerResources(worker)
        pool.listed_in = {labels: free for labels, free in self._free.items() if worker.has(labels)}
        self.cpus += worker.capacity.cpus
        self.berths += [(pool, berth) for berth in pool.berths]
        self.lacked |= worker.lacks
        self._absent.pop(worker.name, None)
        self._never.clear()
        self.set_open(pool, True)

    def remove(self, name: str, reason: str) -> WorkerResources | None:
        """Its running tasks keep their grants."""
        if pool := self.pools.pop(name, None):
            self.berths = [pair for pair in self.berths if pair[0] is not pool]
            self.cpus -= pool.capacity.cpus
            self.set_open(pool, False)
        self._absent.setdefault(name, reason)
        self._never.clear()
        return pool

    def note_device(self, worker: str, name: str, state: DeviceState, note: str) -> None:
        for pool, berth in self.berths:
            # One that was let go may still be heard of.
            if (pool.worker.name, berth.name) == (worker, name) and not berth.state.is_released:
                berth.state = state
                berth.note = note
                self._never.clear()

    def set_open(self, pool: WorkerResources, is_open: bool) -> None:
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
        return any(map(WorkerResources.has_room, self._all_free)) if self._reserving else bool(self._all_free)

    def has_room_for(self, want: Requirements) -> bool:
        return any(pool.fits(want) for pool in self._free_with(want.demand.labels))

    def take(self, want: Requirements) -> Allocation | None:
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

    def seat(self, want: Requirements) -> list[Allocation]:
        """All of a gang's grants, or none and a reservation."""
        self._free_with(want.demand.labels)
        grants, reserved = seat(want, list(self.pools.values()))
        self._reserving += reserved
        for grant in grants:
            self.set_open(grant.pool, grant.pool.is_open)
        return grants

    def give_back(self, grant: Allocation) -> None:
        pool = grant.pool
        pool.give_back(grant)
        if pool.is_open and pool.cpus:
            for free in pool.listed_in.values():
                free[pool] = None

    def why_never(self, want: Requirements) -> str:
        """Empty if some worker could take it once all is free."""
        if (reason := self._never.get(want)) is None:
            if len(self._never) > _MAX_REMEMBERED:
                self._never.clear()
            self._free_with(want.demand.labels)
            pools = self.pools.values()
            is_possible = any(pool.suits(want) for pool in pools)
            reason = "" if is_possible else misfit(want, list(pools), self._absent)
            if want.shape and is_possible and not seating_at_best(want, list(pools)):
                reason = why_no_seats(want, list(pools))
            self._never[want] = reason
        return reason

    def why_not_now(self, want: Requirements) -> str:
        self._free_with(want.demand.labels)
        if want.shape:
            free = sum(pool.cpus for pool in self.pools.values() if pool.suits(want))
            return f"waits for room for all its members ({count(free, 'cpu')} free)"
        nearest = _nearest([pool for pool in self.pools.values() if pool.is_open and pool.suits(want)], want)
        return nearest.why_not_now(want) if nearest else "waits for a worker whose errors are being looked into"

    def _free_with(self, labels: Labels) -> OrderedDict[WorkerResources, None]:
        if (free := self._free.get(labels)) is None:
            free = self._free[labels] = OrderedDict()
            for pool in self.pools.values():
                if pool.worker.has(labels):
                    pool.listed_in[labels] = free
                    self.set_open(pool, pool.is_open)
        return free


def _nearest(pools: list[WorkerResources], want: Requirements) -> WorkerResources | None:
    """Ties go the same way each time, or a reservation would wander and never fill."""
    demand = want.demand

    def nearness(pool: WorkerResources) -> tuple[int, ...]:
        cpus = pool.cpus if demand.cpus and not want.alone else pool.cpus - pool.capacity.cpus
        has_device = any(
            b.key == demand.device and b.state == DeviceState.READY and not b.is_in_use for b in pool.berths
        )
        return (
            has_device,
            min(len(pool.gpus), demand.gpus),
            min(pool.memory, demand.memory),
            cpus,
            -pool.worker.first_slot,
        )

    return max(pools, key=nearness, default=None)


def misfit(want: Requirements, pools: list[WorkerResources], absent: Mapping[str, str]) -> str:
    """`absent` has what became of the workers that are out of the run."""
    others = "".join(f"; {name} {reason}" for name, reason in list(absent.items())[:2])
    if not pools:
        return ("no worker is left" if absent else "no worker has joined") + others
    return _of_those_present(want, pools) + others


def _of_those_present(want: Requirements, pools: list[WorkerResources]) -> str:
    demand = want.demand
    workers = [pool.worker for pool in pools]
    if not (labelled := [worker for worker in workers if worker.has(demand.labels)]):
        found = {name: sorted({v for w in workers for v in w.labels.get(name, ())}) for name, _ in demand.labels}
        known = "; ".join(f"{name} is {join_truncated(values, 10) or 'not set'}" for name, values in found.items())
        return f"needs a worker with {labels_text(demand.labels)}, but there is none ({known})"
    if not (able := [worker for worker in labelled if want.tools.isdisjoint(worker.lacks)]):
        tools = sorted({escape_surrogates(to_text(tool)) for worker in labelled for tool in want.tools & worker.lacks})
        names = [worker.name for worker in labelled]
        return f"needs {join_truncated(tools)}, which is missing on {join_truncated(names, 3)}"
    berths = [berth for pool in pools if pool.worker.has(demand.labels) for berth in pool.berths]
    if demand.device and all(berth.state == DeviceState.FAILED for berth in berths if berth.key == demand.device):
        causes = [*dict.fromkeys(f"{b.name}: {b.note}" for b in berths if b.key == demand.device)]
        cause = f"none works ({join_truncated(causes, 3)})" if causes else "none is declared; add it under [devices]"
        return f"needs a device with the key {demand.device}, but {cause}"
    is_local = not workers[0].is_remote
    has = "but the run has" if is_local else "but no worker that could take it has more than"
    if demand.cpus > (most := max(worker.capacity.cpus for worker in able)):
        return f"needs {demand.cpus} cpus, {has} {most}; raise -j"
    if demand.memory > (most := max(worker.capacity.memory for worker in able)):
        return f"needs {size(demand.memory)} of memory, {has} {size(most)}; see --memory"
    if demand.gpus > (most := max(worker.capacity.gpus for worker in able)):
        return f"needs {count(demand.gpus, 'GPU')}, {has} {most}; --gpus declares them"
    return f"needs {count(demand.cpus, 'cpu')}, {size(demand.memory)} and {count(demand.gpus, 'GPU')} on one worker"
