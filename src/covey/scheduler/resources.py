"""The free slots, cores, memory, GPUs and devices of one worker."""

from __future__ import annotations

import heapq
import math
from collections import OrderedDict
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from covey.model.device import DeviceState
from covey.model.gang import GangShape
from covey.model.task import ONE_CPU, Labels, Resources
from covey.model.text import count, duration, join_truncated, size
from covey.model.worker import CLUSTER_PREFETCH, LOCAL_PREFETCH, SHARED_DISK, Worker


class Requirements(Struct, frozen=True, cache_hash=True):
    """All that decides where a task may run. Tasks with equal requirements share a queue."""

    demand: Resources
    tools: frozenset[bytes] = frozenset()  # those of its tools that some worker lacks
    excluded_workers: frozenset[str] = frozenset()
    exclusive: bool = False  # whether it takes all of a worker's cores
    shape: GangShape | None = None
    places: frozenset[str] = frozenset()  # the workers that have what it needs; see TaskTable.places
    locks: tuple[tuple[str, int], ...] = ()  # each with the number of allocations that may hold it
    uses_work: bool = False
    batch: tuple[int, str] | None = None  # for tests that may share a process: their parent's position, and their kind
    seconds: float = 0.0  # about how long it took before, if workers have time limits


ANYWHERE = Requirements(ONE_CPU)

_TIME_MARGIN = 1.25  # which is also how far apart the values of Requirements.seconds are
_NEW_SHARE = 0.9  # of its time, which a new worker has left


def rounded_down(seconds: float) -> float:
    """Returns one of a few values, so that tasks of about the same length share a queue."""
    return float(_TIME_MARGIN ** math.floor(math.log(seconds, _TIME_MARGIN))) if seconds >= 1 else 0.0


_DEVICE_STATE_WORDS = {
    DeviceState.IDLE: "free",
    DeviceState.QUEUED: "held by {}",
    DeviceState.BOOTING: "booting",
    DeviceState.CONTENDED: "passed on",
    DeviceState.FAILED: "set aside",
}


class DeviceEntry(Struct):
    """One of a worker's devices, as the scheduler knows it."""

    name: str
    key: str
    identity: str
    state: DeviceState
    note: str
    is_in_use: bool = False


class Allocation(Struct, gc=False):
    """A slot with the resources that go with it. Prefetched tasks share that of the task before them."""

    resources: WorkerResources
    slot: int
    cpus: int
    memory: int
    gpus: Sequence[int]
    tasks: int = 1  # the one that runs, and those that are queued behind it
    load: float = 0.0  # the seconds that the prefetched ones are expected to take
    device: DeviceEntry | None = None
    locks: tuple[tuple[str, int], ...] = ()
    is_batch: bool = False


class WorkerResources:
    """What is free on one worker. A task that does not fit reserves its part, so that smaller ones cannot starve it."""

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.capacity = worker.capacity
        self.places = {worker.name} if worker.gets_files else {worker.name, SHARED_DISK}
        self.prefetch = CLUSTER_PREFETCH if worker.is_remote else LOCAL_PREFETCH
        if worker.lingering is not None:  # it must be certain which task each slot has
            self.prefetch = replace(self.prefetch, short=0.0)
        self.seconds_left = math.inf if worker.seconds_left is None else worker.seconds_left
        self._lifetime = self.seconds_left
        self.devices = []
        for offered in worker.devices:
            status = offered.status
            state = DeviceState.FAILED if status.state == "missing" else DeviceState.IDLE
            self.devices.append(DeviceEntry(status.name, status.key, offered.identity, state, status.note))
        self.is_open = True  # whether it takes new tasks
        self.free_lists: dict[Labels, OrderedDict[WorkerResources, None]] = {}
        """The cluster's lists of workers with a free core, for each set of labels that this one has."""
        self.may_reserve = True  # not where the fair-share scheduler does that for all runs
        self.reset(self.capacity.cpus, self.capacity.memory, list(range(self.capacity.gpus)))
        self.clear_reservations()

    def reset(self, cpus: int, memory: int, gpus: list[int]) -> None:
        """Sets what is free. No allocation from before may be released afterwards."""
        self.cpus = cpus
        self.memory = memory
        self.gpus = gpus
        self._free_slots: list[int] = []
        self._next_slot = self.worker.first_slot

    def clear_reservations(self) -> None:
        self._reserved_cpus = self._reserved_memory = self._reserved_gpus = 0

    def has_free_cpu(self) -> bool:
        return self.cpus > self._reserved_cpus

    def suits(self, requirements: Requirements) -> bool:
        """Says whether it could take the task once all is free. The cluster must have a free list for the labels."""
        if requirements is ANYWHERE:
            return True
        demand = requirements.demand
        return (
            demand.labels in self.free_lists
            and demand.cpus <= self.capacity.cpus
            and demand.memory <= self.capacity.memory
            and demand.gpus <= self.capacity.gpus
            and self.worker.name not in requirements.excluded_workers
            and requirements.tools.isdisjoint(self.worker.lacks)
            and requirements.places <= self.places
            and requirements.seconds <= self._lifetime
            and (not demand.device or self.has_working_device(demand.device))
        )

    def fits(self, requirements: Requirements) -> bool:
        """Says whether it can take the task now."""
        if requirements is ANYWHERE:
            return self.cpus > self._reserved_cpus
        has_cpus = self.cpus_for(requirements) <= self.cpus - self._reserved_cpus
        has_cpus &= self.has_time_for(requirements)
        return has_cpus and not self._lacks_more_than_cpus(requirements.demand) and self.suits(requirements)

    def has_time_for(self, requirements: Requirements) -> bool:
        """Says whether a task would end before its time limit. A new worker has time for all that suits it."""
        return min(requirements.seconds * _TIME_MARGIN, self._lifetime * _NEW_SHARE) <= self.seconds_left

    def reserve(self, requirements: Requirements) -> None:
        """Keeps what the task needs from later tasks, until the next event."""
        demand = requirements.demand
        if not (self.may_reserve and self.has_time_for(requirements)):
            return
        if demand.device and not self.free_devices(demand.device):
            return
        if not self._lacks_more_than_cpus(demand):  # while it waits for a GPU, others may as well use the cores
            self._reserved_cpus += self.cpus_for(requirements)
        self._reserved_memory += demand.memory
        self._reserved_gpus += demand.gpus

    def members_now(self, requirements: Requirements, oversubscribed: bool = False) -> int:
        """Returns how many members of a gang it can take now. An oversubscribed gang takes all of its cores."""
        cpus = self.cpus - self._reserved_cpus
        free = Resources(cpus, self.memory - self._reserved_memory, len(self.gpus) - self._reserved_gpus)
        return self._members(requirements, free, oversubscribed)

    def members_at_best(self, requirements: Requirements, oversubscribed: bool = False) -> int:
        """Returns how many members of a gang it could take once all is free."""
        return self._members(requirements, self.capacity, oversubscribed)

    def allocate(self, requirements: Requirements, cpus: int | None = None) -> Allocation:
        demand = requirements.demand
        if cpus is None:
            cpus = self.cpus_for(requirements)
        self.cpus -= cpus
        self.memory -= demand.memory
        gpus = [heapq.heappop(self.gpus) for _ in range(demand.gpus)] if demand.gpus else ()
        if self._free_slots:
            slot = heapq.heappop(self._free_slots)
        else:
            slot = self._next_slot
            self._next_slot += 1
        allocation = Allocation(self, slot, cpus, demand.memory, gpus)
        if demand.device and (devices := self.free_devices(demand.device)):
            allocation.device = devices[0]
            allocation.device.is_in_use = True
        return allocation

    def release(self, allocation: Allocation) -> None:
        heapq.heappush(self._free_slots, allocation.slot)
        if allocation.device:
            allocation.device.is_in_use = False
        self.cpus += allocation.cpus
        self.memory += allocation.memory
        for gpu in allocation.gpus:
            heapq.heappush(self.gpus, gpu)

    def why_not_now(self, requirements: Requirements) -> str:
        """Says what a task that suits this worker waits for."""
        demand = requirements.demand
        if demand.device and not self.free_devices(demand.device):
            states = [
                f"{each.name} is {'in use' if each.is_in_use else _DEVICE_STATE_WORDS[each.state].format(each.note)}"
                for each in self.devices_with(demand.device)
            ]
            return f"waits for a device with the key {demand.device} ({join_truncated(states, 3)})"
        if not self.has_time_for(requirements):
            return f"waits for a worker that has {duration(requirements.seconds)} left"
        if demand.gpus > len(self.gpus):
            return f"waits for {count(demand.gpus, 'GPU')} ({len(self.gpus)} free)"
        if demand.memory > self.memory:
            return f"waits for {size(demand.memory)} of memory ({size(self.memory)} free)"
        if self.cpus_for(requirements) > self.cpus:
            return f"waits for {count(self.cpus_for(requirements), 'cpu')} ({self.cpus} free)"
        return "waits behind an earlier task, for which room is being kept"

    def devices_with(self, key: str) -> list[DeviceEntry]:
        return [device for device in self.devices if device.key == key]

    def has_working_device(self, key: str) -> bool:
        return any(device.state is not DeviceState.FAILED for device in self.devices_with(key))

    def free_devices(self, key: str) -> list[DeviceEntry]:
        return [each for each in self.devices_with(key) if each.state is DeviceState.READY and not each.is_in_use]

    def cpus_for(self, requirements: Requirements) -> int:
        return self.capacity.cpus if requirements.exclusive else requirements.demand.cpus or self.capacity.cpus

    def _members(self, requirements: Requirements, free: Resources, oversubscribed: bool) -> int:
        demand = requirements.demand
        limits = [has // needs for has, needs in ((free.memory, demand.memory), (free.gpus, demand.gpus)) if needs]
        if oversubscribed:
            limits.append(len(self.worker.slots) if free.cpus == self.capacity.cpus else 0)
        else:
            limits.append(free.cpus // self.cpus_for(requirements))
        return max(0, min(limits))

    def _lacks_more_than_cpus(self, demand: Resources) -> bool:
        return bool(
            (demand.memory and demand.memory > self.memory - self._reserved_memory)
            or (demand.gpus and demand.gpus > len(self.gpus) - self._reserved_gpus)
            or (demand.device and not self.free_devices(demand.device))
        )
