"""Divides a server's workers among its runs. The server has the FairShareScheduler, and each run a FairShareClient."""

import heapq
import itertools
from collections import Counter, deque

from msgspec import Struct
from msgspec.structs import replace

from covey.model.device import DeviceState
from covey.model.task import Resources
from covey.model.worker import Worker
from covey.protocol.fair_share import DemandUpdate, ResourceRequest, ResourcesGranted, ResourceShare
from covey.scheduler.cluster import ClusterResources
from covey.scheduler.messages import DeviceStateChanged
from covey.scheduler.resources import Allocation, Requirements, WorkerResources
from covey.scheduler.tasks import TaskTable

_QUANTUM = 0.3  # while others wait, a core serves short tasks for so many seconds before it is returned


class RunShare(Struct):
    """What one run holds and wants. Workers are named by their addresses."""

    user: int
    priority: int
    workers: set[str] = set()
    held: dict[str, ResourceShare] = {}
    requests: list[ResourceRequest] = []
    paused: bool = False  # its frozen tasks keep their memory and GPUs, but others may use their cores
    max_cpus: int | None = None
    contended: bool = False

    @property
    def cpus(self) -> int:
        return 0 if self.paused else sum(share.cpus for share in self.held.values())


class FairShareScheduler:
    """The server's side, which grants what is free to the user who holds least, for their most urgent run.

    `leave` and `on_demand` return the messages to send, by run.
    """

    def __init__(self) -> None:
        self.runs: dict[int, RunShare] = {}
        self._cluster = ClusterResources()
        self._last_served: dict[int, int] = {}  # by user
        self._turns = itertools.count(1)

    def enter(self, run: int, user: int, priority: int) -> None:
        self.runs[run] = RunShare(user, priority)

    def leave(self, run: int) -> dict[int, ResourcesGranted]:
        for address in self.runs.pop(run).workers:
            self._recount(address)
        return self._grant()

    def on_demand(self, run: int, update: DemandUpdate) -> dict[int, ResourcesGranted]:
        own = self.runs[run]
        changed = set(update.returned)
        if own.paused != update.paused:
            changed.update(own.held)
        own.requests = update.requests
        own.paused = update.paused
        own.max_cpus = update.max_cpus
        for worker in update.joined:
            self._add(worker)
            own.workers.add(worker.address)
            changed.add(worker.address)
        for address, share in update.returned.items():
            own.held[address].remove(share)
            if not own.held[address]:
                del own.held[address]
        for address in changed:
            self._recount(address)
        return self._grant()

    def _add(self, worker: Worker) -> None:
        known = self._cluster.workers.get(worker.address)
        if not known or known.capacity != worker.capacity:
            self._cluster.remove(worker.address, "")
            self._cluster.add(replace(worker, name=worker.address, devices=[], lacks=frozenset()))

    def _recount(self, address: str) -> None:
        """Sets what is free on a worker from what the runs hold, or forgets the worker if no run has it."""
        resources = self._cluster.workers[address]
        if not any(address in run.workers for run in self.runs.values()):
            self._cluster.remove(address, "")
            return
        capacity = resources.capacity
        free = ResourceShare(capacity.cpus, capacity.memory, list(range(capacity.gpus)))
        for run in self.runs.values():
            if share := run.held.get(address):
                free.remove(replace(share, cpus=0) if run.paused else share)
        resources.reset(max(0, free.cpus), max(0, free.memory), free.gpus)
        self._cluster.set_open(resources, True)

    def _grant(self) -> dict[int, ResourcesGranted]:
        self._cluster.clear_reservations()
        granted = self._serve_requests() if self._cluster.has_free_cpu() else {}
        waiting = {number for number, run in self.runs.items() if any(each.count for each in run.requests)}
        messages = {}
        for number, run in self.runs.items():
            contended = bool(waiting - {number})
            if number in granted or contended != run.contended:
                messages[number] = ResourcesGranted(granted.get(number, {}), contended)
                run.contended = contended
        return messages

    def _serve_requests(self) -> dict[int, dict[str, ResourceShare]]:
        """Returns the new shares by run. A request that does not fit reserves, so that others cannot starve it."""
        granted: dict[int, dict[str, ResourceShare]] = {}
        held_cpus = Counter[int]()
        queues: dict[int, deque[tuple[int, ResourceRequest, Requirements]]] = {}  # by user
        for number, run in sorted(self.runs.items(), key=lambda item: (-item[1].priority, item[0])):
            held_cpus[run.user] += run.cpus
            for request in [request for request in run.requests if request.count]:
                excluded = frozenset(self._cluster.workers.keys() - run.workers).union(request.excluded_workers)
                requirements = Requirements(request.demand, frozenset(), excluded, request.exclusive, request.shape)
                queues.setdefault(run.user, deque()).append((number, request, requirements))
        turns = sorted((held_cpus[user], self._last_served.get(user, 0), user) for user in queues)
        while turns and self._cluster.has_free_cpu():
            _, _, user = heapq.heappop(turns)
            number, request, requirements = queues[user][0]
            allocations = self._allocate(self.runs[number], requirements)
            for allocation in allocations:
                share = ResourceShare(allocation.cpus, allocation.memory, list(allocation.gpus))
                for shares in (granted.setdefault(number, {}), self.runs[number].held):
                    shares.setdefault(allocation.resources.worker.address, ResourceShare()).add(share)
                held_cpus[user] += allocation.cpus
            if allocations:
                self._last_served[user] = next(self._turns)
                request.count -= 1
            if not (allocations and request.count):
                queues[user].popleft()
            if queues[user]:
                heapq.heappush(turns, (held_cpus[user], self._last_served.get(user, 0), user))
        return granted

    def _allocate(self, run: RunShare, requirements: Requirements) -> list[Allocation]:
        if requirements.shape:
            return self._cluster.allocate_gang(requirements)
        if run.max_cpus:
            full = [address for address, share in run.held.items() if share.cpus >= run.max_cpus]
            requirements = replace(requirements, excluded_workers=requirements.excluded_workers.union(full))
        allocation = self._cluster.allocate(requirements)
        return [allocation] if allocation else []


class FairShareClient:
    """A run's side, which keeps only those of the workers' resources free that the server has granted."""

    def __init__(self, table: TaskTable, cluster: ClusterResources) -> None:
        self._table = table
        self._cluster = cluster
        self._by_address: dict[str, WorkerResources] = {}
        self._held: dict[WorkerResources, ResourceShare] = {}
        self._credit: dict[WorkerResources, float] = {}  # the seconds that are left of the quantum
        self._joined: list[Worker] = []
        self._returned: dict[str, ResourceShare] = {}
        self._last_sent: tuple[list[ResourceRequest], bool] | None = None
        self._is_contended = False
        self._deferred: list[DeviceStateChanged] = []

    def add(self, worker: Worker) -> None:
        self._joined.append(worker)
        self._cluster.add(worker)
        resources = self._by_address[worker.address] = self._cluster.workers[worker.name]
        resources.reset(cpus=0, memory=0, gpus=[])
        resources.may_reserve = False
        self._cluster.set_open(resources, True)

    def on_granted(self, event: ResourcesGranted) -> None:
        self._is_contended = event.contended
        for address, share in event.shares.items():
            self._last_sent = None
            resources = self._by_address[address]
            self._held.setdefault(resources, ResourceShare()).add(share)
            resources.cpus += share.cpus
            resources.memory += share.memory
            resources.gpus = sorted(resources.gpus + share.gpus)
            self._credit[resources] = _QUANTUM * self._held[resources].cpus
            self._cluster.set_open(resources, resources.is_open)

    def may_keep(self, resources: WorkerResources, cpu_seconds: float) -> bool:
        """Charges an attempt, and says whether the run may use again what it has freed. If not, that is returned."""
        self._credit[resources] -= cpu_seconds
        max_cpus = self._table.config.max_cpus
        is_within_limit = not max_cpus or self._held[resources].cpus <= max_cpus
        others_wait = self._is_contended or len(self._table.queues) > 1
        if is_within_limit and (self._credit[resources] > 0 or not others_wait):
            return True
        self._return_free(resources)
        return False

    def defers(self, event: DeviceStateChanged) -> bool:
        """Holds back that a device is contended until it has served a task, or two runs could trade it for ever."""
        if event.state is DeviceState.CONTENDED and self._is_about_to_serve(event):
            self._deferred.append(event)
            return True
        self._deferred = [each for each in self._deferred if (each.worker, each.device) != (event.worker, event.device)]
        return False

    def apply_deferred(self) -> None:
        for event in [event for event in self._deferred if not self._is_about_to_serve(event)]:
            self._deferred.remove(event)
            self._cluster.update_device(event)

    def demand_update(self) -> DemandUpdate | None:
        """Gives up all that is free, and returns the message that tells the server so and asks for what tasks need.

        It returns None if the server knows all that.
        """
        table = self._table
        for resources in list(self._held):
            self._return_free(resources)
        requests = []
        if not (table.is_paused or table.stop_reason):
            queues = sorted(table.queues.items(), key=lambda item: item[1][0])
            requests = [
                self._request(requirements, len(queue))
                for requirements, queue in queues
                if not table.lacks_lock(requirements)
            ]
            requests = [request for request in requests if request.count]
        if (requests, table.is_paused) == self._last_sent and not (self._joined or self._returned):
            return None
        update = DemandUpdate(self._joined, self._returned, requests, table.is_paused, table.config.max_cpus)
        self._last_sent = requests, table.is_paused
        self._joined = []
        self._returned = {}
        return update

    def _return_free(self, resources: WorkerResources) -> None:
        if free := ResourceShare(resources.cpus, resources.memory, resources.gpus):
            resources.cpus = resources.memory = 0
            resources.gpus = []
            self._returned.setdefault(resources.worker.address, ResourceShare()).add(free)
            self._held[resources].remove(free)
            self._cluster.set_open(resources, resources.is_open)
        if not self._held[resources]:
            del self._held[resources]

    def _request(self, requirements: Requirements, tasks: int) -> ResourceRequest:
        """Asks only for what the run can use now, since a surplus would be granted and returned in a loop."""
        demand = requirements.demand
        excluded = []
        usable = 0
        for address, resources in self._by_address.items():
            is_suitable = resources.is_open and resources.suits(requirements)
            fitting = resources.capacity.cpus // resources.cpus_for(requirements) if is_suitable else 0
            if demand.device:
                fitting = min(fitting, len(resources.free_devices(demand.device)))
            usable += fitting
            if not fitting:
                excluded.append(address)
        amounts = Resources(demand.cpus, demand.memory, demand.gpus)
        return ResourceRequest(min(tasks, usable), amounts, excluded, requirements.exclusive, requirements.shape)

    def _is_about_to_serve(self, event: DeviceStateChanged) -> bool:
        table = self._table
        resources = self._cluster.workers.get(event.worker)
        if table.is_paused or table.stop_reason or not resources:
            return False
        keys = [requirements.demand.device for requirements in table.queues if resources.suits(requirements)]
        return any(device.name == event.device for key in keys for device in resources.free_devices(key))
