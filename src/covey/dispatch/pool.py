"""Slots, cores, memory and GPUs, and who waits for them."""

import heapq
from collections.abc import Sequence

from msgspec import Struct

from covey.model.task import Demand
from covey.model.units import count, size


class Grant(Struct, gc=False):
    slot: int
    cpus: int
    memory: int
    gpus: Sequence[int]
    users: int = 1
    """The task that runs, and those lined up behind it."""


class Pool:
    """A task that does not fit reserves what it wants, so that later, smaller ones cannot starve it."""

    def __init__(self, capacity: Demand) -> None:
        self.capacity = capacity
        self.cpus, self.memory, self.gpus = capacity.cpus, capacity.memory, list(range(capacity.gpus))
        self._free_slots: list[int] = []
        self._slots = 0
        self.forget_reservations()

    def forget_reservations(self) -> None:
        self._reserved_cpus = self._reserved_memory = self._reserved_gpus = 0

    def has_room(self) -> bool:
        return self.cpus > self._reserved_cpus

    def cpus_for(self, demand: Demand) -> int:
        return demand.cpus or self.capacity.cpus

    def take(self, demand: Demand) -> Grant | None:
        """Grants the demand, or reserves for it."""
        cpus = self.cpus_for(demand)
        lacks_more_than_cpus = (demand.memory and demand.memory > self.memory - self._reserved_memory) or (
            demand.gpus and demand.gpus > len(self.gpus) - self._reserved_gpus
        )
        if lacks_more_than_cpus or cpus > self.cpus - self._reserved_cpus:
            self._reserved_memory += demand.memory
            self._reserved_gpus += demand.gpus
            # While it waits for a GPU, others may as well use the cores.
            self._reserved_cpus += 0 if lacks_more_than_cpus else cpus
            return None
        self.cpus -= cpus
        self.memory -= demand.memory
        gpus = [heapq.heappop(self.gpus) for _ in range(demand.gpus)] if demand.gpus else ()
        if self._free_slots:
            return Grant(heapq.heappop(self._free_slots), cpus, demand.memory, gpus)
        self._slots += 1
        return Grant(self._slots - 1, cpus, demand.memory, gpus)

    def give_back(self, grant: Grant) -> None:
        heapq.heappush(self._free_slots, grant.slot)
        self.cpus += grant.cpus
        self.memory += grant.memory
        for gpu in grant.gpus:
            heapq.heappush(self.gpus, gpu)

    def why_never(self, demand: Demand) -> str:
        """Empty if the demand fits once all is free."""
        most = self.capacity
        if demand.cpus > most.cpus:
            return f"needs {demand.cpus} cpus, but the run has {most.cpus}; raise -j"
        if demand.memory > most.memory:
            return f"needs {size(demand.memory)} of memory, but the run has {size(most.memory)}; see --memory"
        if demand.gpus > most.gpus:
            return f"needs {count(demand.gpus, 'GPU')}, but the run has {most.gpus}; --gpus declares them"
        return ""

    def why_not_now(self, demand: Demand) -> str:
        if demand.gpus > len(self.gpus):
            return f"waits for {count(demand.gpus, 'GPU')} ({len(self.gpus)} free)"
        if demand.memory > self.memory:
            return f"waits for {size(demand.memory)} of memory ({size(self.memory)} free)"
        if (cpus := self.cpus_for(demand)) > self.cpus:
            return f"waits for {count(cpus, 'cpu')} ({self.cpus} free)"
        return "waits behind an earlier task, for which room is being kept"
