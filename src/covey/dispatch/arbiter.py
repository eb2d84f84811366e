"""Divides workers among runs: free room goes to the user who holds least, and to their most urgent run."""

import heapq
import itertools
from collections import Counter, deque

from msgspec import Struct
from msgspec.structs import replace

from covey.dispatch.claims import Allotted, Claim, Room, Wish
from covey.dispatch.fleet import Fleet
from covey.dispatch.pool import Want
from covey.model.worker import Worker


class Tenant(Struct):
    user: int
    priority: int
    seen: set[str] = set()
    held: dict[str, Room] = {}
    wishes: list[Wish] = []
    paused: bool = False
    """Its frozen tasks keep their memory and GPUs, but others may use their cores."""
    most_cpus: int | None = None
    contended: bool = False

    @property
    def cpus(self) -> int:
        return 0 if self.paused else sum(room.cpus for room in self.held.values())


class Arbiter:
    def __init__(self) -> None:
        self.tenants: dict[int, Tenant] = {}
        """By run."""
        self._fleet = Fleet()
        self._served: dict[int, int] = {}
        self._turns = itertools.count(1)

    def enter(self, run: int, user: int, priority: int) -> None:
        self.tenants[run] = Tenant(user, priority)

    def leave(self, run: int) -> dict[int, Allotted]:
        for address in self.tenants.pop(run).seen:
            self._recount(address)
        return self._allot()

    def on_claim(self, run: int, claim: Claim) -> dict[int, Allotted]:
        tenant = self.tenants[run]
        touched = {*claim.returned, *(tenant.held if tenant.paused != claim.paused else ())}
        tenant.wishes, tenant.paused, tenant.most_cpus = claim.wishes, claim.paused, claim.most_cpus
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
        pool, tenants = self._fleet.pools[address], self.tenants.values()
        if not any(address in tenant.seen for tenant in tenants):
            self._fleet.remove(address, "")
            return
        free = Room(pool.capacity.cpus, pool.capacity.memory, list(range(pool.capacity.gpus)))
        for tenant in tenants:
            if room := tenant.held.get(address):
                free.remove(replace(room, cpus=0) if tenant.paused else room)
        pool.reset(max(0, free.cpus), max(0, free.memory), free.gpus)
        self._fleet.set_open(pool, True)

    def _allot(self) -> dict[int, Allotted]:
        self._fleet.forget_reservations()
        rooms = self._serve() if self._fleet.has_room() else {}
        waiting = {run for run, tenant in self.tenants.items() if any(wish.count for wish in tenant.wishes)}
        news = {}
        for run, tenant in self.tenants.items():
            contended = len(waiting) > (run in waiting)
            if run in rooms or contended != tenant.contended:
                news[run], tenant.contended = Allotted(rooms.get(run, {}), contended), contended
        return news

    def _serve(self) -> dict[int, dict[str, Room]]:
        """A wish that does not fit reserves its room, so that those of users who hold more cannot starve it."""
        fleet, rooms, holds = self._fleet, dict[int, dict[str, Room]](), Counter[int]()
        lines: dict[int, deque[tuple[int, Wish, Want]]] = {}
        for run, tenant in sorted(self.tenants.items(), key=lambda item: (-item[1].priority, item[0])):
            holds[tenant.user] += tenant.cpus
            for wish in [wish for wish in tenant.wishes if wish.count]:
                not_on = frozenset(fleet.pools.keys() - tenant.seen).union(wish.not_on)
                want = Want(wish.demand, not_on=not_on, alone=wish.alone, shape=wish.shape)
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
                    room = ledger.setdefault(grant.pool.worker.address, Room())
                    room.add(Room(grant.cpus, grant.memory, list(grant.gpus)))
                holds[user] += grant.cpus
                self._served[user] = next(self._turns)
            wish.count -= bool(grants)
            if not (grants and wish.count):
                lines[user].popleft()
            if lines[user]:
                heapq.heappush(turns, (holds[user], self._served.get(user, 0), user))
        return rooms
