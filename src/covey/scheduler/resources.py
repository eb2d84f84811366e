"""One worker's slots, cores, memory and GPUs, and who waits for them."""

from __future__ import annotations

import heapq
from collections import OrderedDict
from collections.abc import Sequence

from msgspec import Struct

from covey.model.device import DeviceState
from covey.model.gang import GangShape
from covey.model.task import ONE_CPU, Labels, Resources
from covey.model.text import count, join_truncated, size
from covey.model.worker import CLUSTER_PREFETCH, LOCAL_PREFETCH, Worker


class Requirements(Struct, frozen=True, cache_hash=True):
    """All that decides where a task may run."""

    demand: Resources
    tools: frozenset[bytes] = frozenset()
    """Those of its tools that some worker lacks."""
    not_on: frozenset[str] = frozenset()
    alone: bool = False
    shape: GangShape | None = None


ANYWHERE = Requirements(ONE_CPU)

_WORDS = {
    DeviceState.IDLE: "free",
    DeviceState.QUEUED: "held by {}",
    DeviceState.BOOTING: "booting",
    DeviceState.CONTENDED: "passed on",
    DeviceState.FAILED: "set aside",
}


class DeviceEntry(Struct):
    """One of a worker's devices."""

    name: str
    key: str
    identity: str
    state: DeviceState = DeviceState.IDLE
    note: str = ""
    is_in_use: bool = False


class Allocation(Struct, gc=False):
    pool: WorkerResources
    slot: int
    cpus: int
    memory: int
    gpus: Sequence[int]
    users: int = 1
    """The task that runs, and those lined up behind it."""
    load: float = 0.0
    """The seconds that the lined-up ones are expected to take."""
    berth: DeviceEntry | None = None


class WorkerResources:
    """A task that does not fit reserves what it wants, so that later, smaller ones cannot starve it."""

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.capacity = worker.capacity
        self.packing = CLUSTER_PREFETCH if worker.is_remote else LOCAL_PREFETCH
        self.berths = [
            DeviceEntry(
                status.name,
                status.key,
                each.identity,
                DeviceState.FAILED if status.state == "missing" else DeviceState.IDLE,
                status.note,
            )
            for each in worker.devices
            if (status := each.status)
        ]
        self.is_open = True
        """Whether it takes new tasks."""
        self.listed_in: dict[Labels, OrderedDict[WorkerResources, None]] = {}
        """The fleet's lists of pools with a free core, for each set of labels that this one has."""
        self.may_reserve = True
        """Not where an arbiter does it for all runs."""
        self.reset(self.capacity.cpus, self.capacity.memory, list(range(self.capacity.gpus)))
        self.forget_reservations()

    def reset(self, cpus: int, memory: int, gpus: list[int]) -> None:
        """This is free, and no grant will be given back."""
        self.cpus = cpus
        self.memory = memory
        self.gpus = gpus
        self._free_slots: list[int] = []
        self._next_slot = self.worker.first_slot

    def forget_reservations(self) -> None:
        self._reserved_cpus = self._reserved_memory = self._reserved_gpus = 0

    def has_room(self) -> bool:
        return self.cpus > self._reserved_cpus

    def suits(self, want: Requirements) -> bool:
        """Whether it could take the task once all is free. The fleet must have seen the labels."""
        if want is ANYWHERE:
            return True
        demand = want.demand
        most = self.capacity
        return (
            demand.labels in self.listed_in
            and demand.cpus <= most.cpus
            and demand.memory <= most.memory
            and demand.gpus <= most.gpus
            and self.worker.name not in want.not_on
            and want.tools.isdisjoint(self.worker.lacks)
            and (
                not demand.device or any(b.key == demand.device and b.state != DeviceState.FAILED for b in self.berths)
            )
        )

    def fits(self, want: Requirements) -> bool:
        if want is ANYWHERE:
            return self.cpus > self._reserved_cpus
        has_cpus = self.cpus_for(want) <= self.cpus - self._reserved_cpus
        return has_cpus and not self._lacks_more_than_cpus(want.demand) and self.suits(want)

    def reserve(self, want: Requirements) -> None:
        if not self.may_reserve or (want.demand.device and not self.free_berths(want.demand.device)):
            return
        # While it waits for a GPU, others may as well use the cores.
        self._reserved_cpus += 0 if self._lacks_more_than_cpus(want.demand) else self.cpus_for(want)
        self._reserved_memory += want.demand.memory
        self._reserved_gpus += want.demand.gpus

    def room_now(self, want: Requirements, crowded: bool = False) -> int:
        """For how many members of a gang. A crowd takes all cores, however many it is."""
        free = (
            self.cpus - self._reserved_cpus,
            self.memory - self._reserved_memory,
            len(self.gpus) - self._reserved_gpus,
        )
        return self._room(want, Resources(*free), crowded)

    def room_at_best(self, want: Requirements, crowded: bool = False) -> int:
        return self._room(want, self.capacity, crowded)

    def _room(self, want: Requirements, free: Resources, crowded: bool) -> int:
        demand = want.demand
        slots = len(self.worker.slots) * (free.cpus == self.capacity.cpus)
        counts = [has // needs for has, needs in ((free.memory, demand.memory), (free.gpus, demand.gpus)) if needs]
        return max(0, min([slots if crowded else free.cpus // self.cpus_for(want), *counts]))

    def take(self, want: Requirements, cpus: int | None = None) -> Allocation:
        demand = want.demand
        cpus = self.cpus_for(want) if cpus is None else cpus
        self.cpus -= cpus
        self.memory -= demand.memory
        gpus = [heapq.heappop(self.gpus) for _ in range(demand.gpus)] if demand.gpus else ()
        if self._free_slots:
            slot = heapq.heappop(self._free_slots)
        else:
            slot = self._next_slot
            self._next_slot = self._next_slot + 1
        grant = Allocation(self, slot, cpus, demand.memory, gpus)
        if demand.device and (berths := self.free_berths(demand.device)):
            grant.berth = berths[0]
            berths[0].is_in_use = True
        return grant

    def give_back(self, grant: Allocation) -> None:
        heapq.heappush(self._free_slots, grant.slot)
        if grant.berth:
            grant.berth.is_in_use = False
        self.cpus += grant.cpus
        self.memory += grant.memory
        for gpu in grant.gpus:
            heapq.heappush(self.gpus, gpu)

    def why_not_now(self, want: Requirements) -> str:
        demand = want.demand
        if demand.device and not self.free_berths(demand.device):
            states = [
                f"{berth.name} is {'in use' if berth.is_in_use else _WORDS[berth.state].format(berth.note)}"
                for berth in self.berths
                if berth.key == demand.device
            ]
            return f"waits for a device with the key {demand.device} ({join_truncated(states, 3)})"
        if demand.gpus > len(self.gpus):
            return f"waits for {count(demand.gpus, 'GPU')} ({len(self.gpus)} free)"
        if demand.memory > self.memory:
            return f"waits for {size(demand.memory)} of memory ({size(self.memory)} free)"
        if (cpus := self.cpus_for(want)) > self.cpus:
            return f"waits for {count(cpus, 'cpu')} ({self.cpus} free)"
        return "waits behind an earlier task, for which room is being kept"

    def free_berths(self, key: str) -> list[DeviceEntry]:
        return [b for b in self.berths if b.key == key and b.state == DeviceState.READY and not b.is_in_use]

    def cpus_for(self, want: Requirements) -> int:
        return self.capacity.cpus if want.alone else want.demand.cpus or self.capacity.cpus

    def _lacks_more_than_cpus(self, demand: Resources) -> bool:
        return bool(
            (demand.memory and demand.memory > self.memory - self._reserved_memory)
            or (demand.gpus and demand.gpus > len(self.gpus) - self._reserved_gpus)
            or (demand.device and not self.free_berths(demand.device))
        )
