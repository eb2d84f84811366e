"""One run's side of sharing workers: its pools have only the room that the arbiter has allotted."""

from covey.dispatch import messages as m
from covey.dispatch.board import Board
from covey.dispatch.claims import Allotted, Claim, Room, Wish
from covey.dispatch.fleet import Fleet
from covey.dispatch.pool import Pool, Want
from covey.model.task import Demand
from covey.model.worker import Worker

QUANTUM = 0.3
"""While others wait, a core serves short tasks for so many seconds before it goes back."""


class Tenancy:
    def __init__(self, board: Board, fleet: Fleet, most_cpus: int | None) -> None:
        """`most_cpus` is for each worker."""
        self._board, self._fleet, self._most_cpus = board, fleet, most_cpus
        self._pools: dict[str, Pool] = {}
        self._held: dict[Pool, Room] = {}
        self._credit: dict[Pool, float] = {}
        self._joined: list[Worker] = []
        self._returned: dict[str, Room] = {}
        self._last: tuple[list[Wish], bool] | None = None
        self._is_contended = False
        self._awaited: list[m.DeviceChanged] = []

    def add(self, worker: Worker) -> None:
        self._joined.append(worker)
        self._fleet.add(worker)
        pool = self._pools[worker.address] = self._fleet.pools[worker.name]
        pool.reset(0, 0, [])
        pool.may_reserve = False
        self._fleet.set_open(pool, True)

    def on_allotted(self, fact: Allotted) -> None:
        self._is_contended = fact.contended
        for address, room in fact.rooms.items():
            pool, self._last = self._pools[address], None
            (held := self._held.setdefault(pool, Room())).add(room)
            pool.cpus, pool.memory, pool.gpus = (
                pool.cpus + room.cpus,
                pool.memory + room.memory,
                sorted(pool.gpus + room.gpus),
            )
            self._credit[pool] = QUANTUM * held.cpus
            self._fleet.set_open(pool, pool.is_open)

    def may_go_on(self, pool: Pool, seconds: float) -> bool:
        """After an attempt. If not, what it has freed goes back, so that the arbiter decides who is next."""
        self._credit[pool] -= seconds
        is_within_limit = not self._most_cpus or self._held[pool].cpus <= self._most_cpus
        if is_within_limit and (self._credit[pool] > 0 or not (self._is_contended or len(self._board.queues) > 1)):
            return True
        self._hand_back(pool)
        return False

    def defers(self, fact: m.DeviceChanged) -> bool:
        """A device that others await serves one task first, or two runs could pass it to and fro for ever."""
        if fact.standing != "wanted" or not self._is_about_to_serve(fact):
            self._awaited = [each for each in self._awaited if (each.worker, each.device) != (fact.worker, fact.device)]
            return False
        self._awaited.append(fact)
        return True

    def pass_devices_on(self) -> None:
        for fact in [fact for fact in self._awaited if not self._is_about_to_serve(fact)]:
            self._awaited.remove(fact)
            self._fleet.note_device(fact.worker, fact.device, fact.standing, fact.note)

    def claim(self) -> Claim | None:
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
        claim, self._last = (
            Claim(self._joined, self._returned, wishes, board.paused, self._most_cpus),
            (wishes, board.paused),
        )
        self._joined, self._returned = [], {}
        return claim

    def _hand_back(self, pool: Pool) -> None:
        if pool.cpus or pool.memory or pool.gpus:
            free, pool.cpus, pool.memory, pool.gpus = Room(pool.cpus, pool.memory, pool.gpus), 0, 0, []
            self._returned.setdefault(pool.worker.address, Room()).add(free)
            self._held[pool].remove(free)
            self._fleet.set_open(pool, pool.is_open)
        if not self._held[pool]:
            del self._held[pool]

    def _wish(self, want: Want, tasks: int) -> Wish:
        """Only for room that it can use at once, or that would go to and fro."""
        demand, not_on, most = want.demand, [], 0
        for address, pool in self._pools.items():
            fitting = pool.capacity.cpus // pool.cpus_for(want) if pool.is_open and pool.suits(want) else 0
            if demand.device:
                fitting = min(fitting, len(pool.free_berths(demand.device)))
            most += fitting
            not_on += [] if fitting else [address]
        return Wish(min(tasks, most), Demand(demand.cpus, demand.memory, demand.gpus), not_on, want.alone, want.shape)

    def _is_about_to_serve(self, fact: m.DeviceChanged) -> bool:
        board = self._board
        if board.paused or board.stop_reason or not (pool := self._fleet.pools.get(fact.worker)):
            return False
        keys = [want.demand.device for want in board.queues if pool.suits(want)]
        return any(berth.name == fact.device for key in keys for berth in pool.free_berths(key))
