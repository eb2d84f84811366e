"""The resources of all of a run's workers, indexed so that finding a free one does not mean asking each."""

import math
from collections import OrderedDict

from covey.model.task import Labels
from covey.model.text import count, duration, escape_surrogates, join_truncated, size, to_text
from covey.model.worker import Worker, labels_text, places_in_words
from covey.scheduler import gangs
from covey.scheduler.messages import DeviceStateChanged
from covey.scheduler.resources import Allocation, DeviceEntry, Requirements, WorkerResources

_MAX_REMEMBERED = 10_000


class ClusterResources:
    """The resources of every worker that takes tasks, by the worker's name."""

    def __init__(self) -> None:
        self.workers: dict[str, WorkerResources] = {}
        self.cpus = 0
        self.devices: list[tuple[WorkerResources, DeviceEntry]] = []
        self.lacked_tools: set[bytes] = set()  # those that some worker lacks
        self.has_time_limits = False
        self._removed: dict[str, str] = {}  # why each worker left
        self._all_free = OrderedDict[WorkerResources, None]()  # the workers with a free core, in turn
        self._free_lists: dict[Labels, OrderedDict[WorkerResources, None]] = {(): self._all_free}
        self._reserving: list[WorkerResources] = []
        self._why_never: dict[Requirements, str] = {}

    def add(self, worker: Worker) -> None:
        resources = self.workers[worker.name] = WorkerResources(worker)
        resources.free_lists = {labels: free for labels, free in self._free_lists.items() if worker.has(labels)}
        self.cpus += worker.capacity.cpus
        self.devices += [(resources, device) for device in resources.devices]
        self.lacked_tools |= worker.lacks
        self.has_time_limits |= worker.seconds_left is not None
        self._removed.pop(worker.name, None)
        self._why_never.clear()
        self.set_open(resources, True)

    def remove(self, name: str, reason: str) -> WorkerResources | None:
        """Takes a worker out, if it is there. Its running tasks keep their allocations."""
        if resources := self.workers.pop(name, None):
            self.devices = [(owner, device) for owner, device in self.devices if owner is not resources]
            self.cpus -= resources.capacity.cpus
            self.set_open(resources, False)
        self._removed.setdefault(name, reason)
        self._why_never.clear()
        return resources

    def update_device(self, event: DeviceStateChanged) -> None:
        for resources, device in self.devices:
            is_meant = resources.worker.name == event.worker and device.name == event.device
            if is_meant and not device.state.is_released:  # updates may still come for one that was released
                device.state = event.state
                device.note = event.note
                self._why_never.clear()

    def set_open(self, resources: WorkerResources, is_open: bool) -> None:
        """Sets whether a worker takes new tasks, and brings the free lists up to date with its cores."""
        resources.is_open = is_open and self.workers.get(resources.worker.name) is resources
        for free in resources.free_lists.values():
            if resources.is_open and resources.cpus:
                free[resources] = None
            else:
                free.pop(resources, None)

    def clear_reservations(self) -> None:
        while self._reserving:
            self._reserving.pop().clear_reservations()

    def has_free_cpu(self) -> bool:
        return any(map(WorkerResources.has_free_cpu, self._all_free)) if self._reserving else bool(self._all_free)

    def fits(self, requirements: Requirements) -> bool:
        return any(resources.fits(requirements) for resources in self._free_list(requirements.demand.labels))

    def allocate(self, requirements: Requirements) -> Allocation | None:
        """Allocates on the worker whose turn it is, or else reserves on the one that is nearest to fitting."""
        candidates = self._free_list(requirements.demand.labels)
        for resources in candidates:
            if resources.fits(requirements):
                allocation = resources.allocate(requirements)
                for free in resources.free_lists.values():
                    if resources.cpus:
                        free.move_to_end(resources)
                    else:
                        del free[resources]
                return allocation
        if nearest := _nearest([each for each in candidates if each.suits(requirements)], requirements):
            nearest.reserve(requirements)
            self._reserving.append(nearest)
        return None

    def allocate_gang(self, requirements: Requirements) -> list[Allocation]:
        """Returns an allocation for each member, or else none, and then reserves for them."""
        self._free_list(requirements.demand.labels)
        allocations, reserving = gangs.allocate(requirements, list(self.workers.values()))
        self._reserving += reserving
        for allocation in allocations:
            self.set_open(allocation.resources, allocation.resources.is_open)
        return allocations

    def release(self, allocation: Allocation) -> None:
        resources = allocation.resources
        resources.release(allocation)
        if resources.is_open and resources.cpus:
            for free in resources.free_lists.values():
                free[resources] = None

    def why_never(self, requirements: Requirements) -> str:
        """Says why no worker could take a task even with all free. It is empty if one could."""
        reason = self._why_never.get(requirements)
        if reason is None:
            if len(self._why_never) > _MAX_REMEMBERED:
                self._why_never.clear()
            reason = self._why_never[requirements] = self._explain(requirements)
        return reason

    def why_not_now(self, requirements: Requirements) -> str:
        """Says what a task waits for that some worker could take."""
        self._free_list(requirements.demand.labels)
        suitable = [resources for resources in self.workers.values() if resources.suits(requirements)]
        if requirements.shape:
            return f"waits for room for all its members ({count(sum(each.cpus for each in suitable), 'cpu')} free)"
        nearest = _nearest([resources for resources in suitable if resources.is_open], requirements)
        return nearest.why_not_now(requirements) if nearest else "waits for a worker whose errors are being looked into"

    def _explain(self, requirements: Requirements) -> str:
        self._free_list(requirements.demand.labels)
        workers = list(self.workers.values())
        if any(resources.suits(requirements) for resources in workers):
            return gangs.why_never(requirements, workers) if requirements.shape else ""
        if workers:
            reason = _unmet_requirement(requirements, workers)
        else:
            reason = "no worker is left" if self._removed else "no worker has joined"
        return reason + "".join(f"; {name} {why}" for name, why in list(self._removed.items())[:2])

    def _free_list(self, labels: Labels) -> OrderedDict[WorkerResources, None]:
        """Returns the workers with these labels and a free core. The list is kept up to date from now on."""
        free = self._free_lists.get(labels)
        if free is None:
            free = self._free_lists[labels] = OrderedDict()
            for resources in self.workers.values():
                if resources.worker.has(labels):
                    resources.free_lists[labels] = free
                    self.set_open(resources, resources.is_open)
        return free


def _nearest(workers: list[WorkerResources], requirements: Requirements) -> WorkerResources | None:
    """Returns the worker that is nearest to fitting. Ties go one way, or a reservation would wander and never fill."""
    demand = requirements.demand
    takes_all_cpus = requirements.exclusive or not demand.cpus

    def nearness(resources: WorkerResources) -> tuple[int, ...]:
        return (
            bool(resources.free_devices(demand.device)),
            min(len(resources.gpus), demand.gpus),
            min(resources.memory, demand.memory),
            resources.cpus - resources.capacity.cpus if takes_all_cpus else resources.cpus,
            -resources.worker.first_slot,
        )

    return max(workers, key=nearness, default=None)


def _unmet_requirement(requirements: Requirements, cluster: list[WorkerResources]) -> str:
    """Names the first of a task's requirements that none of the workers meets."""
    demand = requirements.demand
    if requirements.places:
        cluster = [each for each in cluster if requirements.places <= each.places]
        if not cluster:
            places = places_in_words(requirements.places)
            return f"needs the files that an earlier task left on {places}, and no worker has them"
    if requirements.seconds > (most := max(each.worker.seconds_left or math.inf for each in cluster)):
        took = f"took {duration(requirements.seconds)} or more before"
        return f"{took}, but a job has only {duration(most)}; raise that, as with --batch-option=--time=HH:MM:SS"
    labelled = [each for each in cluster if each.worker.has(demand.labels)]
    if not labelled:
        known = []
        for name, _ in demand.labels:
            values = sorted({value for each in cluster for value in each.worker.labels.get(name, ())})
            known.append(f"{name} is {join_truncated(values, 10) or 'not set'}")
        return f"needs a worker with {labels_text(demand.labels)}, but there is none ({'; '.join(known)})"
    capacities = [each.capacity for each in labelled if requirements.tools.isdisjoint(each.worker.lacks)]
    if not capacities:
        lacked = {tool for each in labelled for tool in requirements.tools & each.worker.lacks}
        tools = join_truncated(sorted(escape_surrogates(to_text(tool)) for tool in lacked))
        return f"needs {tools}, which is missing on {join_truncated([each.worker.name for each in labelled], 3)}"
    if demand.device and not any(each.has_working_device(demand.device) for each in labelled):
        devices = [device for each in labelled for device in each.devices_with(demand.device)]
        causes = list(dict.fromkeys(f"{device.name}: {device.note}" for device in devices))
        cause = f"none works ({join_truncated(causes, 3)})" if causes else "none is declared; add it under [devices]"
        return f"needs a device with the key {demand.device}, but {cause}"
    has = "but no worker that could take it has more than" if cluster[0].worker.is_remote else "but the run has"
    if demand.cpus > (most := max(each.cpus for each in capacities)):
        return f"needs {demand.cpus} cpus, {has} {most}; raise -j"
    if demand.memory > (most := max(each.memory for each in capacities)):
        return f"needs {size(demand.memory)} of memory, {has} {size(most)}; see --memory"
    if demand.gpus > (most := max(each.gpus for each in capacities)):
        return f"needs {count(demand.gpus, 'GPU')}, {has} {most}; --gpus declares them"
    return f"needs {count(demand.cpus, 'cpu')}, {size(demand.memory)} and {count(demand.gpus, 'GPU')} on one worker"
