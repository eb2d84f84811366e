"""The scheduler of one run, which takes one event at a time and answers with instructions."""

from collections import Counter

from covey.model.events import RunPaused, RunUnpaused, TasksWaiting, WorkerLeft
from covey.model.verdict import PASS, Verdict
from covey.model.worker import Worker
from covey.protocol.fair_share import DemandUpdate, ResourcesGranted
from covey.protocol.slot import PauseTask
from covey.scheduler import messages as m
from covey.scheduler.bad_workers import FAILURES, BadWorkerDetector
from covey.scheduler.cluster import ClusterResources
from covey.scheduler.placement import START_SECONDS, TaskPlacer
from covey.scheduler.resources import Allocation, WorkerResources
from covey.scheduler.results import TaskFinalizer
from covey.scheduler.tasks import TaskEntry, TaskTable, position_of


class Scheduler:
    """A state machine that decides what runs where and when. The coordinator carries its instructions out."""

    def __init__(self, config: m.SchedulerConfig) -> None:
        self.has_more = False  # whether it wants a WorkContinued event
        self._is_open = False
        self._has_ended = False
        self._is_in_packet = False
        self._short_slots: dict[int, float] = {}  # those in which a short task has just ended, with its seconds
        self._instructions: list[m.Instruction] = []  # for the current event; all parts append to it
        self.table = TaskTable(config)
        self.cluster = ClusterResources()
        self._finalizer = TaskFinalizer(self.table, self._instructions)
        self.placer = TaskPlacer(self.table, self.cluster, self._finalizer, self._instructions)
        self._bad_workers = BadWorkerDetector(
            self.table, self.cluster, self._finalizer, self._instructions, self._remove_bad_worker
        )
        self._fair_share = None
        if config.shares_workers:
            from covey.scheduler.fair_share import FairShareClient

            self._fair_share = FairShareClient(self.table, self.cluster)

    def handle(self, event: m.SchedulerEvent) -> list[m.Instruction]:
        if self._has_ended:
            return []
        if type(event) is m.AttemptEnded:
            self._on_attempt_ended(event)
        else:
            self._on_other_event(event)
        if self._is_in_packet:
            self.has_more = True
        elif self._is_open:
            self._schedule()
        instructions = self._instructions.copy()
        self._instructions.clear()
        return instructions

    def demand_update(self) -> DemandUpdate | None:
        """Returns what to tell the server's fair-share scheduler, once the events at hand have been handled."""
        return self._fair_share.demand_update() if self._fair_share and self._is_open and not self._has_ended else None

    def unschedulable_tasks(self) -> list[TasksWaiting]:
        """Returns an event for each kind of task that waits for a worker to join."""
        table = self.table
        return [
            TasksWaiting(
                table.id(position_of(tasks.keys[0])), self.cluster.why_never(each), table.config.worker_timeout
            )
            for each, tasks in table.unschedulable.items()
        ]

    def validate(self) -> None:
        """Raises AssertionError if the tasks' states, their containers and the workers' resources disagree."""
        self.table.validate(entry.position for record in self._bad_workers.records.values() for entry in record.held)
        allocations: dict[int, Allocation] = {}
        tasks_by_slot = Counter[int]()
        for entry in self.table.running.values():
            assert entry.allocation
            for allocation in entry.members or [entry.allocation]:
                assert allocations.setdefault(allocation.slot, allocation) is allocation, "a slot is allocated twice"
                tasks_by_slot[allocation.slot] += 1
        assert all(allocations[slot].tasks == tasks for slot, tasks in tasks_by_slot.items())
        for resources in self.cluster.workers.values():
            own = [allocation for allocation in allocations.values() if allocation.resources is resources]
            cpus = resources.cpus + sum(allocation.cpus for allocation in own)
            memory = resources.memory + sum(allocation.memory for allocation in own)
            gpus = [*resources.gpus, *(gpu for allocation in own for gpu in allocation.gpus)]
            assert min(resources.cpus, resources.memory) >= 0, f"{resources.worker.name} is overcommitted"
            assert len(set(gpus)) == len(gpus), f"a GPU of {resources.worker.name} is allocated twice"
            if not self._fair_share:
                capacity = resources.capacity
                assert (cpus, memory, len(gpus)) == (capacity.cpus, capacity.memory, capacity.gpus), "resources leak"

    def _schedule(self) -> None:
        """Starts what can start after an event, and ends the run if nothing is left."""
        table = self.table
        self.has_more = False
        self.cluster.clear_reservations()
        if table.lost_members:
            self.placer.move_lost_members()
        if not (table.is_paused or table.is_suspended):
            self.placer.feed_batches()
            self.has_more = self.placer.start_tasks()
            self.placer.feed_batches()
            if not table.config.max_failures:  # queued tasks would run on past the limit
                for slot, seconds in self._short_slots.items():
                    self.placer.prefetch(slot, seconds)
            if self._fair_share:
                self.has_more |= self.placer.queue_ahead()
        self._short_slots.clear()
        if table.stop_reason and table.due_cleanups:
            self.placer.start_cleanups()
        if not table.running and (table.stop_reason or not table.unfinished):
            self._has_ended = True
            self.has_more = False
            self._instructions.append(m.EndRun(table.stop_reason))
            return
        if self.cluster.devices:
            if self._fair_share:
                self._fair_share.apply_deferred()
            self.placer.lease_devices()
        if not self.has_more:
            self.placer.recall_for_idle_slots()
            if table.config.preloads:
                self.placer.preload()

    def _on_other_event(self, event: m.SchedulerEvent) -> None:
        table = self.table
        if type(event) is not m.TaskReturned:
            self._is_in_packet = type(event) is m.PacketBegan
        match event:
            case m.TaskReturned():
                if event.avoids_worker and (entry := table.running.get(event.position)) and entry.allocation:
                    entry.avoided |= {entry.allocation.resources.worker.name}
                self._on_task_returned(event.position, event.restart)
            case m.WorkLocked():
                table.is_work_locked = event.is_locked
            case m.TimePassed():
                if self.placer.feeder:
                    self.placer.feeder.on_time_passed(event.seconds)
                self._bad_workers.on_time_passed(event.seconds, event.awaits_workers)
                for resources in self.cluster.workers.values() if self.cluster.has_time_limits else ():
                    resources.seconds_left -= event.seconds
                if not (event.awaits_workers or table.is_paused or table.is_suspended):
                    table.age_unschedulable(event.seconds)
            case m.RunOpened():
                self._is_open = True
            case m.WorkerAdded():
                self._add_worker(event.worker)
                if event.pinned:
                    table.pins |= dict.fromkeys(event.pinned, event.worker.name)
                    table.reconsider()
                for position in event.returned:
                    self._on_task_returned(position, restart="")
            case m.WorkerRemoved():
                self._remove_worker(event.name, event.reason)
            case m.DeviceStateChanged():
                if not (self._fair_share and self._fair_share.defers(event)):
                    self.cluster.update_device(event)
                self._reconsider_if_unschedulable()
            case ResourcesGranted() if self._fair_share:
                self._fair_share.on_granted(event)
            case m.MemberLost() if event.position in table.running:
                table.lost_members.append((event.position, event.rank))
            case m.StopRequested() if event.positions is not None:
                self._finalizer.cancel(event.positions, event.reason, event.at_once)
            case m.StopRequested():
                self._finalizer.stop_run(event.reason, event.at_once)
            case m.PauseRequested() | m.ProcessSuspended():
                self._on_pause(event)

    def _on_attempt_ended(self, event: m.AttemptEnded) -> None:
        """Frees the attempt's slot, and gives its task its next state."""
        attempt = event.attempt
        entry = self.table.running.get(event.position)
        if not (entry and entry.allocation) or attempt.number != len(entry.attempts) + 1:
            return  # late or repeated
        task = entry.task
        allocation = entry.allocation
        resources = allocation.resources
        if task.command.work:
            self.placer.note_place(entry, entry.members or [allocation])
        self.placer.release(entry, allocation)
        entry.attempts.append(attempt)
        may_keep_slot = True
        if self._fair_share:
            cpu_seconds = START_SECONDS + (0 if attempt.cached else attempt.seconds) * allocation.cpus
            may_keep_slot = self._fair_share.may_keep(resources, cpu_seconds)
        if allocation.is_batch and self.placer.feeder:
            self.placer.feeder.on_attempt(entry, allocation.slot, attempt.seconds, may_keep_slot)
        is_watched = resources.worker.is_remote and not (
            task.gang or entry.requirements.places or (task.test and (task.test.is_group_whole or task.test.outcome))
        )
        verdict = attempt.verdict
        if verdict is PASS and attempt.number == 1 and not (attempt.lost or event.children):
            self._finalizer.finish(entry, verdict, attempt.reason)
        elif not self._settle(entry, event, resources if is_watched else None):
            return
        if attempt.cached:
            return
        # This comes after the task's new state, or a stop would lose its children.
        if is_watched and verdict not in FAILURES:
            self._bad_workers.on_success(entry, resources, verdict)
        if attempt.seconds < resources.prefetch.short and may_keep_slot and verdict is not Verdict.ERROR:
            self._short_slots[allocation.slot] = attempt.seconds

    def _settle(self, entry: TaskEntry, event: m.AttemptEnded, watched: WorkerResources | None) -> bool:
        """Retries or ends a task that has not simply passed. Returns False if its last attempt does not count."""
        table = self.table
        attempt = event.attempt
        if attempt.lost:
            if entry.losses < entry.task.max_reruns and not (entry.stop_reason or table.stop_reason):
                table.run_again(entry)
            else:
                self._finalizer.finish_attempts(entry)
            return False
        if entry.losses:
            lost = [each for each in entry.attempts if each.lost]
            attempt.notes += [f"attempt {each.number} does not count: {each.reason}" for each in lost]
        if watched and self._bad_workers.takes(entry, watched, event):
            return False
        if table.verdict(entry.position):  # failures that the detector has released have stopped the run
            return False
        if entry.task.is_retried_after(attempt) and not (entry.stop_reason or table.stop_reason):
            table.make_ready(entry.key)
        else:
            self._finalizer.finish_attempts(entry, event)
        return True

    def _on_task_returned(self, position: int, restart: str) -> None:
        entry = self.table.running.get(position)
        if not (entry and entry.allocation):
            return
        self.placer.release(entry, entry.allocation)
        entry.restarts += restart
        if entry.stop_reason:
            self._finalizer.cancel([position], entry.stop_reason)
        else:
            self.table.make_ready(entry.key)

    def _add_worker(self, worker: Worker) -> None:
        lacks_another_tool = not worker.lacks <= self.cluster.lacked_tools  # which changes tasks' requirements
        (self._fair_share or self.cluster).add(worker)
        self.table.retry_unschedulable(lambda each: lacks_another_tool or not self.cluster.why_never(each))
        if lacks_another_tool:
            self.table.reconsider()

    def _remove_worker(self, name: str, reason: str) -> None:
        if resources := self.cluster.remove(name, reason):
            self.placer.recall_from(resources)
        self.table.pins = {id: worker for id, worker in self.table.pins.items() if worker != name}
        self._reconsider_if_unschedulable()

    def _remove_bad_worker(self, name: str, reason: str) -> None:
        self._remove_worker(name, reason)
        self._instructions.append(m.EmitEvent(WorkerLeft(name, reason)))

    def _reconsider_if_unschedulable(self) -> None:
        if any(map(self.cluster.why_never, self.table.queues)):
            self.table.reconsider()

    def _on_pause(self, event: m.PauseRequested | m.ProcessSuspended) -> None:
        table = self.table
        was_paused = table.is_paused or table.is_suspended
        if isinstance(event, m.ProcessSuspended):
            table.is_suspended = event.suspended
        elif event.positions is None:
            table.is_paused = event.paused
            if not event.paused:
                table.paused_positions.clear()
        elif event.paused:
            table.paused_positions.update(table.unfinished_subtrees(event.positions))
        else:
            table.paused_positions.difference_update(table.unfinished_subtrees(event.positions))
        table.reconsider()
        for entry in table.running.values():
            is_meant = table.is_paused or entry.position in table.paused_positions
            frozen = table.is_suspended or (is_meant and not entry.stop_reason)
            if entry.allocation and frozen != entry.frozen:
                entry.frozen = frozen
                self._instructions.append(m.SendOrder(entry.allocation.slot, PauseTask(entry.task.id, frozen)))
        if (table.is_paused or table.is_suspended) != was_paused:
            self._instructions.append(m.EmitEvent(RunUnpaused() if was_paused else RunPaused()))
