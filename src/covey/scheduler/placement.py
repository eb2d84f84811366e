"""Starts each task once its needs are met and a worker has the resources, and leases the devices that tasks need."""

import heapq
import posixpath
from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from covey.model.command import late_mark
from covey.model.device import DeviceState
from covey.model.events import TasksWaiting
from covey.model.ids import task_name, without_repeat
from covey.model.task import ALL_CPUS, ONE_CPU, WORK, Task
from covey.model.verdict import Verdict
from covey.model.worker import SHARED_DISK, place_of_work
from covey.protocol.slot import ReturnPrefetched
from covey.protocol.worker import AcquireDevice, ReleaseDevice
from covey.scheduler import gangs, messages as m
from covey.scheduler.cluster import ClusterResources
from covey.scheduler.resources import (
    ANYWHERE,
    Allocation,
    DeviceEntry,
    Requirements,
    WorkerResources,
    rounded_down,
)
from covey.scheduler.results import TaskFinalizer
from covey.scheduler.tasks import TaskEntry, TaskState, TaskTable, position_of

if TYPE_CHECKING:
    from covey.scheduler.affinity import WorkerAffinity
    from covey.scheduler.batches import BatchFeeder

BATCH = 256  # how many tasks one event looks at, so that a stop is heard amid a million that are skipped
START_SECONDS = 0.001  # what starting a task is taken to cost
_MAX_QUEUED = 20_000  # how many tasks may wait for resources before no further one is looked at
_SPARE_QUEUES = 64  # likewise for queues, beyond one for each worker and device; each is tried after every result
_EXCLUSIVE_AFTER_LOSSES = 2  # so that a task that kills its workers takes no other with it
_MAX_PREFETCHED = 100_000
_ACQUIRED = (DeviceState.BOOTING, DeviceState.READY)


class TaskPlacer:
    """The part of the scheduler that gives tasks to slots. It appends its instructions to `instructions`."""

    def __init__(
        self, table: TaskTable, cluster: ClusterResources, finalizer: TaskFinalizer, instructions: list[m.Instruction]
    ) -> None:
        self._table = table
        self._cluster = cluster
        self._finalizer = finalizer
        self._instructions = instructions
        self._prefetchable: dict[int, Allocation] = {}  # by slot, those whose task others may be queued behind
        self._prefetching: dict[Requirements, dict[int, Allocation]] = {}  # by what the queued tasks require
        self._last_turns: dict[str, dict[bytes, int]] = {}  # the latest task that came up, by `_build_tree_of`
        self._turns_before: dict[int, list[int]] = {}  # by a task's position
        self._listing: TaskEntry | None = None  # a suite's that has just started, and for which preloading pays
        self.feeder: BatchFeeder | None = None
        self._affinity: WorkerAffinity | None = None
        if table.config.compared_group:
            from covey.scheduler import affinity

            self._affinity = affinity.WorkerAffinity(table.config.compared_group, table, cluster)

    def start_tasks(self) -> bool:
        """Starts the most urgent tasks that fit, and says whether there is more to do."""
        table = self._table
        cluster = self._cluster
        blocked: set[Requirements] = set()
        heads = sorted(queue[0] for queue in table.queues.values()) if table.queues and cluster.has_free_cpu() else []
        for _ in range(BATCH + len(heads)):
            # With no worker at all, one task is looked at, so that the run says what it waits for.
            if table.stop_reason or (not cluster.has_free_cpu() and (cluster.workers or table.unschedulable)):
                return False
            if heads and not (table.ready and table.ready[0] < heads[0]):
                head = table.entry(heapq.heappop(heads))
                if head.requirements in blocked or not self._try_to_start(head):
                    blocked.add(head.requirements)
                    continue
                queue = table.dequeue(head)
                if head.requirements.batch:
                    return True  # once the batch has been filled
                if queue:
                    heapq.heappush(heads, queue[0])
                continue
            if table.queues and not heads and self._has_queued_enough():
                return False
            key = table.next_key()
            if key is None:
                return False
            entry = self._admit(key)
            if entry and (entry.requirements in blocked or not self._try_to_start(entry)):
                table.enqueue(entry)
                blocked.add(entry.requirements)
            elif entry and entry.requirements.batch:
                return True
        return True

    def feed_batches(self) -> None:
        """Gives the slots that run batches their further tests."""
        table = self._table
        if self.feeder and self.feeder.is_hungry:
            while table.ready and not table.stop_reason:
                if entry := self._admit(heapq.heappop(table.ready)):
                    table.enqueue(entry)
            self.feeder.feed()

    def start_cleanups(self) -> None:
        """Starts the clean-ups that are due after a stop. If none can start or is running, it cancels them."""
        table = self._table
        for position in sorted(table.due_cleanups):
            if table.state(position) is TaskState.READY:
                key = table.entries[position].key
                table.ready.remove(key)
                heapq.heapify(table.ready)
                entry = self._admit(key)
                if entry and not self._try_to_start(entry):
                    table.enqueue(entry)
                    table.reconsider()
        if not table.running:
            self._finalizer.cancel(sorted(table.due_cleanups), table.stop_reason, at_once=True)

    def note_place(self, entry: TaskEntry, allocations: Sequence[Allocation]) -> None:
        """Notes where a task has left what later ones need."""
        if WORK in entry.task.command.work and not entry.task.test:
            workers = [allocation.resources.worker for allocation in allocations]
            is_shared = self._table.config.is_work_shared
            places = [worker.name if worker.has_own_work(is_shared) else SHARED_DISK for worker in workers]
            self._table.places[entry.task.id] = place_of_work(places)

    def queue_ahead(self) -> bool:
        """Queues tasks although nothing is free, to learn what to ask a server for. Says whether there are more."""
        table = self._table
        for _ in range(BATCH):
            could_use_all = len(table.queues.get(ANYWHERE, ())) >= self._cluster.cpus
            if table.stop_reason or could_use_all or self._has_queued_enough():
                return False
            key = table.next_key()
            if key is None:
                return False
            if entry := self._admit(key):
                table.enqueue(entry)
        return True

    def prefetch(self, slot: int, last_seconds: float) -> None:
        """Queues short tasks in a slot whose last task was short. Queues shrink near the end, so slots end together."""
        table = self._table
        allocation = self._prefetchable.get(slot)
        if not (allocation and allocation.resources.is_open):
            return
        limits = allocation.resources.prefetch
        max_tasks = min(limits.tasks, 1 + min(table.unfinished // 2, _MAX_PREFETCHED) // self._cluster.cpus)
        for _ in range(BATCH):
            if allocation.tasks >= max_tasks or allocation.load >= limits.seconds or table.stop_reason:
                return
            entry = self._next_to_prefetch(allocation.resources)
            if not entry:
                return
            seconds = table.config.expected.get(entry.task.id, last_seconds)
            if (
                seconds >= limits.short
                or not _may_be_prefetched(entry)
                or (table.is_work_locked and entry.task.command.work)
            ):
                table.enqueue(entry)
                return
            entry.load = seconds + START_SECONDS
            allocation.tasks += 1
            allocation.load += entry.load
            self._prefetching.setdefault(entry.requirements, {})[slot] = allocation
            self._start(entry, allocation)

    def recall_for_idle_slots(self) -> None:
        """Has busy slots return prefetched tasks that an idle slot could run."""
        if self.feeder and self._cluster.has_free_cpu() and not (self._table.is_paused or self._table.stop_reason):
            self.feeder.recall_for_idle_slots(
                lambda each: self._cluster.fits(each) and not self._table.lacks_lock(each)
            )
        if not (self._prefetching and self._cluster.has_free_cpu()):
            return
        for requirements, slots in list(self._prefetching.items()):
            while slots and self._cluster.fits(requirements):
                allocation = slots.pop(next(iter(slots)))
                if allocation.tasks > 1:
                    self._instructions.append(m.SendOrder(allocation.slot, ReturnPrefetched()))
                    break
            if not slots:
                del self._prefetching[requirements]

    def preload(self) -> None:
        """Has idle slots load a suite while it is being listed. They are not allocated, and take any task instead."""
        entry, self._listing = self._listing, None
        if not entry or len(self._table.running) > 1:  # else its slots may well go to another suite
            return
        wanted = self._table.config.preloads[entry.task.id]
        idle: list[Allocation] = []
        while len(idle) < wanted and self._cluster.fits(entry.requirements):
            allocation = self._cluster.allocate(entry.requirements)
            assert allocation
            idle.append(allocation)
        for allocation in idle:
            self._cluster.release(allocation)
            if not allocation.resources.worker.gets_files:
                self._instructions.append(m.Preload(allocation.slot, entry.task))

    def recall_from(self, resources: WorkerResources) -> None:
        """Has all of a worker's slots return their prefetched tasks."""
        for slots in self._prefetching.values():
            for slot in resources.worker.slots:
                allocation = slots.pop(slot, None)
                if allocation and allocation.tasks > 1:
                    self._instructions.append(m.SendOrder(slot, ReturnPrefetched()))

    def release(self, entry: TaskEntry, allocation: Allocation) -> None:
        """Takes a task out of its slot. The caller gives it its next state."""
        table = self._table
        del table.running[entry.position]
        allocation.tasks -= 1
        allocation.load -= entry.load
        entry.allocation = None
        entry.frozen = False
        entry.load = 0.0
        if allocation.is_batch and self.feeder:
            self.feeder.on_released(entry, allocation)
        if not allocation.tasks:
            for name, _ in allocation.locks:
                table.lock_holders[name] -= 1
            self._prefetchable.pop(allocation.slot, None)
            self._cluster.release(allocation)
        if entry.members:
            for member in entry.members[1:]:
                self._cluster.release(member)
            entry.members = None
            table.lost_members = [lost for lost in table.lost_members if lost[0] != entry.position]

    def move_lost_members(self) -> None:
        """Finds slots for the members whose workers are lost."""
        table = self._table
        cluster = self._cluster
        lost_members, table.lost_members = table.lost_members, []
        may_wait = not all(entry.members for entry in table.running.values())  # two gangs could wait for each other
        for position, rank in lost_members:
            entry = table.running[position]
            assert entry.members
            others = [member.resources for index, member in enumerate(entry.members) if index != rank]
            excluded = gangs.excluded_workers(entry.requirements, others, cluster.workers.values())
            requirements = Requirements(entry.requirements.demand, entry.requirements.tools, excluded)
            if allocation := cluster.allocate(requirements):
                cluster.release(entry.members[rank])
                entry.members[rank] = allocation
                self._instructions.append(m.MoveMember(entry.task.id, rank, _placement(entry, allocation)))
            elif may_wait and not cluster.why_never(requirements):
                table.lost_members.append((position, rank))
            else:
                self._instructions.append(m.MoveMember(entry.task.id, rank, None))

    def lease_devices(self) -> None:
        """Releases the devices that another process waits for, and asks for those that queued tasks need."""
        table = self._table
        for resources, device in self._cluster.devices:
            if device.state is DeviceState.CONTENDED and not device.is_in_use:
                device.state = DeviceState.IDLE
                self._instructions.append(m.SendOrder(resources.worker.first_slot, ReleaseDevice(device.name)))
        if table.is_paused or table.is_suspended or table.stop_reason:
            return
        for requirements, queue in table.queues.items():
            if requirements.demand.device:
                self._acquire_devices(requirements, len(queue))

    def requirements_of(self, entry: TaskEntry) -> Requirements:
        task = entry.task
        table = self._table
        cluster = self._cluster
        if task.test or task.command.work:
            own = self._requirements_with_state(entry)
        elif task.demand is ONE_CPU and not (cluster.lacked_tools or entry.losses or task.gang):
            own = ANYWHERE
        else:
            own = self._plain_requirements(entry)
        if table.pins and task.id in table.pins:
            return replace(own, places=frozenset([table.pins[task.id]]))
        if cluster.has_time_limits and (seconds := rounded_down(table.expected_seconds(entry))) and not own.batch:
            own = replace(own, seconds=seconds)
        return self._avoiding_workers(entry, own) if entry.avoided or table.set_aside else own

    def _avoiding_workers(self, entry: TaskEntry, own: Requirements) -> Requirements:
        """Excludes the workers on which a task or its kind has failed, as far as that leaves one to take it."""
        set_aside = frozenset(self._table.set_aside.get(task_name(entry.task.id), ()))
        for avoided in (set_aside | entry.avoided, set_aside):
            narrowed = replace(own, excluded_workers=avoided)
            if avoided and not own.shape and not self._cluster.why_never(narrowed):
                return narrowed
        return own

    def _requirements_with_state(self, entry: TaskEntry) -> Requirements:
        """Returns the requirements of a test, or of a task with {work}, which earlier tasks bear on."""
        table = self._table
        task = entry.task
        places = {table.places.get(id) for id in task.command.work.values() if id != task.id}
        own = replace(self._plain_requirements(entry), uses_work=bool(task.command.work))
        if test := task.test:
            parent = table.entries[table.children[entry.position].parent]
            if test.is_stateful:
                places.add(parent.attempts[-1].worker)
            if test.cpus and all(test.cpus > each.capacity.cpus for each in self._cluster.workers.values()):
                own = replace(own, demand=replace(task.demand, cpus=ALL_CPUS))
            # A retry gets a new process, which no earlier failure can have spoiled.
            is_batched = (
                test.batch is not None and len(entry.attempts) == entry.losses and task.rerun and not own.exclusive
            )
            # A process that runs tests ahead of its slot would go on without a service that has died.
            is_batched &= task.is_resident or not task.services
            setting = task.runner, task.command.cwd, task.command.env, task.services, task.cache, entry.restarts
            batch = (parent.position, repr((test.batch, setting))) if is_batched else None
            own = replace(own, locks=tuple(sorted(test.locks.items())), batch=batch)
        elif WORK in task.command.work and not places - {None}:
            name = table.config.work_name(task.id)
            holders = (each.worker for each in self._cluster.workers.values() if name in each.worker.work_folders)
            own_places = (replace(own, places=frozenset([worker.name])) for worker in holders)
            # Where it has built before, the build is incremental.
            if found := next((each for each in own_places if not self._cluster.why_never(each)), None):
                return found
        own = replace(own, places=frozenset(place for place in places if place is not None))
        return ANYWHERE if own == ANYWHERE else own

    def _plain_requirements(self, entry: TaskEntry) -> Requirements:
        task = entry.task
        lacked = self._cluster.lacked_tools
        tools = frozenset(() if b"PATH" in task.command.env else task.tools) & lacked
        if task.gang:
            return Requirements(task.demand, tools, shape=task.gang.shape)
        exclusive = entry.losses - entry.excused >= _EXCLUSIVE_AFTER_LOSSES
        return Requirements(task.demand, tools, exclusive=exclusive)

    def _acquire_devices(self, requirements: Requirements, tasks: int) -> None:
        key = requirements.demand.device
        devices = [pair for pair in self._cluster.devices if pair[1].key == key and pair[0].suits(requirements)]
        tasks -= sum(device.state in _ACQUIRED and not device.is_in_use for _, device in devices)
        for resources, device in devices:
            if tasks > 0 and device.state is DeviceState.IDLE and self._may_acquire(resources, device):
                device.state = DeviceState.BOOTING
                tasks -= 1
                self._instructions.append(m.SendOrder(resources.worker.first_slot, AcquireDevice(device.name)))

    def _may_acquire(self, resources: WorkerResources, device: DeviceEntry) -> bool:
        acquired = sum(each.state in _ACQUIRED for each in resources.devices_with(device.key))
        if device.is_in_use or not resources.is_open or acquired >= resources.capacity.cpus:
            return False
        # Several workers may reach one device, and no lock spans hosts.
        elsewhere = (other for owner, other in self._cluster.devices if owner is not resources)
        same = (other for other in elsewhere if other.identity == device.identity)
        return all(other.state.is_released and not other.is_in_use for other in same)

    def _has_queued_enough(self) -> bool:
        max_queues = _SPARE_QUEUES + len(self._cluster.workers) + len(self._cluster.devices)
        return self._table.queued_count >= _MAX_QUEUED or len(self._table.queues) >= max_queues

    def _next_to_prefetch(self, resources: WorkerResources) -> TaskEntry | None:
        """Returns the most urgent task that this worker could take, and for which no slot is free anywhere."""
        table = self._table
        for _ in range(BATCH):
            queued = table.first_queued(resources.suits) if table.queues else None
            if queued and not (table.ready and table.ready[0] < queued.key):
                table.dequeue(queued)
                return queued
            # A task that waits for its needs may soon be ready, and is more urgent than any that come after it.
            if table.waiting_on_needs or table.stop_reason or self._has_queued_enough() or self._cluster.has_free_cpu():
                return None
            key = table.next_key()
            if key is None:
                return None
            if entry := self._admit(key):
                if resources.suits(entry.requirements):
                    return entry
                table.enqueue(entry)
        return None

    def _admit(self, key: int) -> TaskEntry | None:
        """Looks at a task whose turn has come. Returns it if it lacks only resources, and else gives it its state."""
        table = self._table
        position = position_of(key)
        if table.verdict(position):
            return None
        needs = table.needs(position)
        if needs and table.wait_on_needs(key, needs):
            return None
        if position in table.paused_positions:
            table.pause(key)
            return None
        entry = table.entry(key)
        is_serial = (entry.task.runner or table.config.has_serial_turns) and position not in table.children
        if is_serial and table.wait_on_needs(key, self._turn_before(entry)):
            return None
        if needs and entry.task.test:  # to a runner, a fixture that skips itself has not failed
            needs = [need for need in table.children[position].required if table.verdict(need) is not Verdict.SKIP]
        elif needs and entry.task.command.gathers:
            needs = self._required_by_gathering(entry, needs)
        if entry.task.skip:
            self._finalizer.finish(entry, Verdict.SKIP, entry.task.skip)
        elif needs and (outcome := self._finalizer.outcome_of_needs(needs)):
            self._finalizer.finish(entry, *outcome)
        elif entry.task.is_group:
            verdict, reason = (Verdict.PASS, "") if needs else (Verdict.SKIP, "the group is empty")
            self._finalizer.finish(entry, verdict, reason)
        else:
            entry.requirements = self.requirements_of(entry)
            if self._affinity:
                self._affinity.narrow(entry)
            why_never = self._cluster.why_never(entry.requirements)
            if not why_never:
                return entry
            self._on_unschedulable(entry, why_never)
        return None

    def _required_by_gathering(self, entry: TaskEntry, needs: Sequence[int]) -> list[int]:
        """Returns the needs whose verdicts matter. Of the tasks of a name that is only gathered, one pass is enough."""
        table = self._table
        required = list(needs)
        for name, must_pass in entry.task.command.gathers.items():
            own = table.config.source.matrix.ranges[name]
            if not must_pass and any(
                table.verdict(need) in (Verdict.PASS, Verdict.FLAKY) for need in required if need in own
            ):
                required = [need for need in required if need not in own]
        return required

    def _turn_before(self, entry: TaskEntry) -> list[int]:
        """Returns the tasks that this one takes turns with, and waits for. No runner lets a test run beside itself."""
        if entry.position not in self._turns_before:
            owner, paths = _build_tree_of(entry.task) or (without_repeat(entry.task.id), [b""])
            last_turns = self._last_turns.setdefault(owner, {})
            earlier = {
                position
                for other, position in last_turns.items()
                if any(path.startswith(other) or other.startswith(path) for path in paths)
            }
            self._turns_before[entry.position] = sorted(earlier)
            last_turns |= dict.fromkeys(paths, entry.position)
        return self._turns_before[entry.position]

    def _on_unschedulable(self, entry: TaskEntry, reason: str) -> None:
        table = self._table
        timeout = table.config.worker_timeout
        if not timeout or entry.requirements in table.timed_out:
            self._finalizer.finish(entry, Verdict.ERROR, reason)
            self._finalizer.count_failure()
        else:
            if entry.requirements not in table.unschedulable:
                self._instructions.append(m.EmitEvent(TasksWaiting(entry.task.id, reason, timeout)))
            table.mark_unschedulable(entry)

    def _try_to_start(self, entry: TaskEntry) -> bool:
        requirements = entry.requirements
        if requirements is not ANYWHERE and self._table.lacks_lock(requirements):
            return False
        if entry.requirements.shape:
            if members := self._cluster.allocate_gang(entry.requirements):
                entry.members = members
                self._start(entry, members[0])
            return bool(members)
        if allocation := self._cluster.allocate(entry.requirements):
            if _may_be_prefetched(entry):
                self._prefetchable[allocation.slot] = allocation
            allocation.locks = requirements.locks
            for name, _ in requirements.locks:
                self._table.lock_holders[name] += 1
            if requirements.batch:
                self._begin_batch(entry, allocation)
            else:
                self._start(entry, allocation)
            if entry.task.is_resident and entry.task.id in self._table.config.preloads and _may_be_preloaded(entry):
                self._listing = entry
        return allocation is not None

    def _begin_batch(self, entry: TaskEntry, allocation: Allocation) -> None:
        if not self.feeder:
            from covey.scheduler.batches import BatchFeeder

            self.feeder = BatchFeeder(self._table, self._cluster, self._instructions, self._start)
        allocation.is_batch = True
        self.feeder.begin(entry, allocation)

    def _start(self, entry: TaskEntry, allocation: Allocation, batch: int = 0) -> None:
        self._table.start(entry, allocation)
        start = m.StartAttempt(
            slot=allocation.slot,
            position=entry.position,
            task=entry.task,
            attempt=len(entry.attempts) + 1,
            cpus=entry.task.demand.cpus or allocation.cpus,
            gpus=allocation.gpus,
            losses=entry.losses,
        )
        if self._table.pins:
            start.is_pinned = self._table.pins.pop(entry.task.id, None) == allocation.resources.worker.name
        if batch:
            start.batch = batch
            start.joins_batch = allocation.tasks > 1
        if allocation.device:
            start.device = allocation.device.name
        if entry.members:
            start.members = [_placement(entry, member) for member in entry.members]
        self._instructions.append(start)


def _placement(entry: TaskEntry, allocation: Allocation) -> m.MemberPlacement:
    cpus = entry.task.demand.cpus or allocation.resources.capacity.cpus
    return m.MemberPlacement(allocation.slot, cpus, allocation.gpus)


def _build_tree_of(task: Task) -> tuple[str, list[bytes]] | None:
    """Returns whose build tree a suite's tests keep their files in, as lit's %t, and their folders in that."""
    if not task.runner:
        return None
    paths = [posixpath.normpath(posixpath.join(task.command.cwd, path)) + b"/" for path in task.runner.paths]
    builds = [without_repeat(id) for name, id in task.command.work.items() if late_mark(name) in b"".join(paths)]
    return (repr((builds, task.demand.labels)), paths) if task.runner.has_build_tree or builds else None


def _may_be_preloaded(entry: TaskEntry) -> bool:
    """Says whether a suite's runner needs nothing that only an allocation or an attempt would get it."""
    task = entry.task
    is_batched = bool(task.runner and task.runner.batch)
    return is_batched and not (
        task.demand.memory or task.demand.gpus or task.services or task.command.needs or task.cache
    )


def _may_be_prefetched(entry: TaskEntry) -> bool:
    """Says whether a task may wait in a slot's queue.

    The cache reads a task's files just before it starts. And when a worker is lost, all that it had may have run.
    """
    task = entry.task
    demand = task.demand
    is_small = demand is ONE_CPU or (demand.cpus == 1 and not (demand.memory or demand.gpus or demand.device))
    requirements = entry.requirements
    if requirements is not ANYWHERE and (requirements.batch or requirements.locks or WORK in task.command.work):
        return False
    return is_small and task.rerun and not (task.cache or task.services or task.gang or entry.losses)
