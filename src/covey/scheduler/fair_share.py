"""Divides workers among runs: free room goes to the user who holds least, and to their most urgent run."""

import heapq
import itertools
from collections import Counter, deque

from msgspec import Struct
from msgspec.structs import replace

from covey.model.device import DeviceState
from covey.model.task import Resources
from covey.model.worker import Worker
from covey.protocol.fair_share import DemandUpdate, ResourceRequest, ResourcesGranted, ResourceShare
from covey.scheduler import messages as m
from covey.scheduler.cluster import ClusterResources
from covey.scheduler.resources import Requirements, WorkerResources
from covey.scheduler.tasks import TaskTable


class RunShare(Struct):
    user: int
    priority: int
    seen: set[str] = set()
    held: dict[str, ResourceShare] = {}
    wishes: list[ResourceRequest] = []
    paused: bool = False
    """Its frozen tasks keep their memory and GPUs, but others may use their cores."""
    most_cpus: int | None = None
    contended: bool = False

    @property
    def cpus(self) -> int:
        return 0 if self.paused else sum(room.cpus for room in self.held.values())


class FairShareScheduler:
    def __init__(self) -> None:
        self.tenants: dict[int, RunShare] = {}
        """By run."""
        self._fleet = ClusterResources()
        self._served: dict[int, int] = {}
        self._turns = itertools.count(1)

    def enter(self, run: int, user: int, priority: int) -> None:
        self.tenants[run] = RunShare(user, priority)

    def leave(self, run: int) -> dict[int, ResourcesGranted]:
        for address in self.tenants.pop(run).seen:
            self._recount(address)
        return self._allot()

    def on_claim(self, run: int, claim: DemandUpdate) -> dict[int, ResourcesGranted]:
        tenant = self.tenants[run]
        touched = {*claim.returned, *(tenant.held if tenant.paused != claim.paused else ())}
        tenant.wishes = claim.wishes
        tenant.paused = claim.paused
        tenant.most_cpus = claim.most_cpus
        for worker in claim.joined:
            self._add(worker)
            tenant.seen.add(worker.address)
            touched.add(worker.address)
        for address, room in claim.returned.items():
            tenant.held[address].remove(room)
            if not tenant.held[address]:
                del tenant.held[address]
        for address in touched:
            self._recount(address)
        return self._allot()

    def _add(self, worker: Worker) -> None:
        if not (known := self._fleet.pools.get(worker.address)) or known.capacity != worker.capacity:
            self._fleet.remove(worker.address, "")
            self._fleet.add(replace(worker, name=worker.address, devices=[], lacks=frozenset()))

    def _recount(self, address: str) -> None:
        pool = self._fleet.pools[address]
        tenants = self.tenants.values()
        if not any(address in tenant.seen for tenant in tenants):
            self._fleet.remove(address, "")
            return
        free = ResourceShare(pool.capacity.cpus, pool.capacity.memory, list(range(pool.capacity.gpus)))
        for tenant in tenants:
            if room := tenant.held.get(address):
                free.remove(replace(room, cpus=0) if tenant.paused else room)
        pool.reset(max(0, free.cpus), max(0, free.memory), free.gpus)
        self._fleet.set_open(pool, True)

    def _allot(self) -> dict[int, ResourcesGranted]:
        self._fleet.forget_reservations()
        rooms = self._serve() if self._fleet.has_room() else {}
        waiting = {run for run, tenant in self.tenants.items() if any(wish.count for wish in tenant.wishes)}
        news = {}
        for run, tenant in self.tenants.items():
            contended = len(waiting) > (run in waiting)
            if run in rooms or contended != tenant.contended:
                news[run] = ResourcesGranted(rooms.get(run, {}), contended)
                tenant.contended = contended
        return news

    def _serve(self) -> dict[int, dict[str, ResourceShare]]:
        """A wish that does not fit reserves its room, so that those of users who hold more cannot starve it."""
        fleet = self._fleet
        rooms = dict[int, dict[str, ResourceShare]]()
        holds = Counter[int]()
        lines: dict[int, deque[tuple[int, ResourceRequest, Requirements]]] = {}
        for run, tenant in sorted(self.tenants.items(), key=lambda item: (-item[1].priority, item[0])):
            holds[tenant.user] += tenant.cpus
            for wish in [wish for wish in tenant.wishes if wish.count]:
                not_on = frozenset(fleet.pools.keys() - tenant.seen).union(wish.not_on)
                want = Requirements(wish.demand, not_on=not_on, alone=wish.alone, shape=wish.shape)
                lines.setdefault(tenant.user, deque()).append((run, wish, want))
        turns = sorted((holds[user], self._served.get(user, 0), user) for user in lines)
        while turns and fleet.has_room():
            run, wish, want = lines[user := heapq.heappop(turns)[2]][0]
            if (most := self.tenants[run].most_cpus) and not want.shape:
                full = [address for address, room in self.tenants[run].held.items() if room.cpus >= most]
                want = replace(want, not_on=want.not_on.union(full))
            grants = fleet.seat(want) if want.shape else [*filter(None, [fleet.take(want)])]
            for grant in grants:
                for ledger in (rooms.setdefault(run, {}), self.tenants[run].held):
                    room = ledger.setdefault(grant.pool.worker.address, ResourceShare())
                    room.add(ResourceShare(grant.cpus, grant.memory, list(grant.gpus)))
                holds[user] += grant.cpus
                self._served[user] = next(self._turns)
            wish.count -= bool(grants)
            if not (grants and wish.count):
                lines[user].popleft()
            if lines[user]:
                heapq.heappush(turns, (holds[user], self._served.get(user, 0), user))
        return rooms


QUANTUM = 0.3
"""While others wait, a core serves short tasks for so many seconds before it goes back."""


class FairShareClient:
    def __init__(self, board: TaskTable, fleet: ClusterResources, most_cpus: int | None) -> None:
        """`most_cpus` is for each worker."""
        self._board = board
        self._fleet = fleet
        self._most_cpus = most_cpus
        self._pools: dict[str, WorkerResources] = {}
        self._held: dict[WorkerResources, ResourceShare] = {}
        self._credit: dict[WorkerResources, float] = {}
        self._joined: list[Worker] = []
        self._returned: dict[str, ResourceShare] = {}
        self._last: tuple[list[ResourceRequest], bool] | None = None
        self._is_contended = False
        self._awaited: list[m.DeviceStateChanged] = []

    def add(self, worker: Worker) -> None:
        self._joined.append(worker)
        self._fleet.add(worker)
        pool = self._pools[worker.address] = self._fleet.pools[worker.name]
        pool.reset(0, 0, [])
        pool.may_reserve = False
        self._fleet.set_open(pool, True)

    def on_allotted(self, fact: ResourcesGranted) -> None:
        self._is_contended = fact.contended
        for address, room in fact.rooms.items():
            pool = self._pools[address]
            self._last = None
            (held := self._held.setdefault(pool, ResourceShare())).add(room)
            pool.cpus = pool.cpus + room.cpus
            pool.memory = pool.memory + room.memory
            pool.gpus = sorted(pool.gpus + room.gpus)
            self._credit[pool] = QUANTUM * held.cpus
            self._fleet.set_open(pool, pool.is_open)

    def may_go_on(self, pool: WorkerResources, seconds: float) -> bool:
        """After an attempt. If not, what it has freed goes back, so that the arbiter decides who is next."""
        self._credit[pool] -= seconds
        is_within_limit = not self._most_cpus or self._held[pool].cpus <= self._most_cpus
        if is_within_limit and (self._credit[pool] > 0 or not (self._is_contended or len(self._board.queues) > 1)):
            return True
        self._hand_back(pool)
        return False

    def defers(self, fact: m.DeviceStateChanged) -> bool:
        """A device that others await serves one task first, or two runs could pass it to and fro for ever."""
        if fact.state != DeviceState.CONTENDED or not self._is_about_to_serve(fact):
            self._awaited = [each for each in self._awaited if (each.worker, each.device) != (fact.worker, fact.device)]
            return False
        self._awaited.append(fact)
        return True

    def pass_devices_on(self) -> None:
        for fact in [fact for fact in self._awaited if not self._is_about_to_serve(fact)]:
            self._awaited.remove(fact)
            self._fleet.note_device(fact.worker, fact.device, fact.state, fact.note)

    def claim(self) -> DemandUpdate | None:
        """Hands back all that is free. None if the arbiter knows everything."""
        board = self._board
        for pool in list(self._held):
            self._hand_back(pool)
        wishes = []
        if not (board.paused or board.stop_reason):
            queues = sorted(board.queues.items(), key=lambda item: item[1][0])
            wishes = [wish for want, queue in queues if (wish := self._wish(want, len(queue))).count]
        if (wishes, board.paused) == self._last and not (self._joined or self._returned):
            return None
        claim = DemandUpdate(self._joined, self._returned, wishes, board.paused, self._most_cpus)
        self._last = (wishes, board.paused)
        self._joined = []
        self._returned = {}
        return claim

    def _hand_back(self, pool: WorkerResources) -> None:
        if pool.cpus or pool.memory or pool.gpus:
            free = ResourceShare(pool.cpus, pool.memory, pool.gpus)
            pool.cpus = 0
            pool.memory = 0
            pool.gpus = []
            self._returned.setdefault(pool.worker.address, ResourceShare()).add(free)
            self._held[pool].remove(free)
            self._fleet.set_open(pool, pool.is_open)
        if not self._held[pool]:
            del self._held[pool]

    def _wish(self, want: Requirements, tasks: int) -> ResourceRequest:
        """Only for room that it can use at once, or that would go to and fro."""
        demand = want.demand
        not_on = []
        most = 0
        for address, pool in self._pools.items():
            fitting = pool.capacity.cpus // pool.cpus_for(want) if pool.is_open and pool.suits(want) else 0
            if demand.device:
                fitting = min(fitting, len(pool.free_berths(demand.device)))
            most += fitting
            not_on += [] if fitting else [address]
        return ResourceRequest(
            min(tasks, most), Resources(demand.cpus, demand.memory, demand.gpus), not_on, want.alone, want.shape
        )

    def _is_about_to_serve(self, fact: m.DeviceStateChanged) -> bool:
        board = self._board
        if board.paused or board.stop_reason or not (pool := self._fleet.pools.get(fact.worker)):
            return False
        keys = [want.demand.device for want in board.queues if pool.suits(want)]
        return any(berth.name == fact.device for key in keys for berth in pool.free_berths(key))
