"""Brings workers into a run and takes them out, and says whether tasks have reason to wait for one."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from covey.backends.backend import WorkerLost
from covey.backends.factory import BackendFactory
from covey.coordinator.attempts import AttemptTracker
from covey.coordinator.events import EventPublisher
from covey.coordinator.workers import WorkerRegistry
from covey.model.events import TasksWaiting, WorkerJoined, WorkerLeft
from covey.model.text import count, duration, escape_surrogates, to_text
from covey.model.worker import Worker
from covey.protocol.worker import DropLingering
from covey.scheduler import messages as m
from covey.scheduler.scheduler import Scheduler

if TYPE_CHECKING:
    from covey.coordinator.lingering import LingerTracker
    from covey.coordinator.scaling import JobScaler


class WorkerMembership:
    """A translator of a WorkerRegistry's joins and losses into the scheduler's events, which it passes to `handle`."""

    def __init__(
        self,
        factory: BackendFactory,
        registry: WorkerRegistry,
        scheduler: Scheduler,
        attempts: AttemptTracker,
        publisher: EventPublisher,
        *,
        handle: Callable[[m.SchedulerEvent], None],
        lingering: LingerTracker | None,
    ) -> None:
        self._factory = factory
        self._registry = registry
        self._scheduler = scheduler
        self._attempts = attempts
        self._publisher = publisher
        self._handle = handle
        self._lingering = lingering
        self._scaler: JobScaler | None = None
        if factory.job_queue:
            from covey.coordinator import scaling

            self._scaler = scaling.JobScaler(factory, scheduler, handle, publisher.emit)
        self._returning: dict[str, float] = {}  # until when each lost worker is expected back
        self._has_untold_waits = False

    def apply_changes(self) -> None:
        while self._registry.changes:
            change = self._registry.changes.pop(0)
            if isinstance(change, Worker):
                self._add(change)
            else:
                self._remove(change)

    def on_tasks_waiting(self, event: TasksWaiting) -> None:
        """Tells of tasks that no worker can take, but not yet while one is about to join."""
        if self._registry.is_busy() or self._scaler or self._returning:
            self._has_untold_waits = True
        else:
            self._publisher.emit(event)

    def on_time_passed(self, seconds: float) -> bool:
        """Does what is due, and says whether a worker is expected."""
        awaits_workers = self._registry.is_busy()
        for event in self._registry.slow_setups() if awaits_workers else ():
            self._publisher.emit(event)
        if self._returning:
            self._returning = {name: until for name, until in self._returning.items() if until > time.monotonic()}
            awaits_workers |= bool(self._returning)
        if self._lingering:
            for away in self._lingering.expired():
                self._attempts.end_as_lost(away.starts, f"the worker {away.worker.name} {away.cause}")
            awaits_workers |= bool(self._lingering.away)
        if self._scaler:
            awaits_workers |= self._scaler.on_time_passed(seconds)
        if self._has_untold_waits and not awaits_workers:
            self._has_untold_waits = False
            for event in self._scheduler.unschedulable_tasks():
                self._publisher.emit(event)
        return awaits_workers

    def _add(self, worker: Worker) -> None:
        self._returning.pop(worker.name, None)
        if worker.is_remote:
            lacks = sorted(escape_surrogates(to_text(tool)) for tool in worker.lacks)
            self._publisher.emit(WorkerJoined(worker.name, worker.capacity.cpus, lacks))
        self._handle(self._with_lingering(worker, self._lingering) if self._lingering else m.WorkerAdded(worker))

    def _with_lingering(self, worker: Worker, lingering: LingerTracker) -> m.WorkerAdded:
        """Settles what becomes of the tasks that a worker has found on its host, and of those that it has not."""
        away = lingering.away.pop(worker.name, None)
        starts = [start for start in away.starts if start.position in self._scheduler.table.running] if away else []
        adopted, dropped = lingering.on_joined(worker, starts)
        self._registry.backend.send(worker.first_slot, DropLingering(dropped))
        returned = self._attempts.take([start for start in starts if start.task.id in adopted])
        self._attempts.end_as_lost(starts, f"the worker {worker.name} was lost, and came back without it")
        return m.WorkerAdded(worker, adopted, [start.position for start in returned])

    def _remove(self, lost: WorkerLost) -> None:
        is_released = self._scaler and self._scaler.on_worker_lost(lost)
        is_told = lost.is_gone and self._registry.was_left_out(lost)
        if lost.name not in self._registry.excluded and not (is_released or is_told):
            self._publisher.emit(WorkerLeft(lost.name, lost.reason))
        self._handle(m.WorkerRemoved(lost.name, lost.reason))
        if lost.is_gone and (worker := self._registry.workers.pop(lost.name, None)):
            if lost.may_return:
                self._returning[lost.name] = time.monotonic() + self._factory.return_timeout
            self._tell_of_tasks(lost.name, self._attempts.on_worker_lost(worker, lost.reason, lost.may_return))

    def _tell_of_tasks(self, name: str, lost_seconds: list[float]) -> None:
        """Says that a lost worker's tasks linger, or that long ones could have."""
        long = [seconds for seconds in lost_seconds if seconds > self._factory.silence]
        if long and self._factory.linger == 0:
            work = f"{count(len(long), 'task')} that had run for up to {duration(max(long))}"
            self._publisher.warn(f"{name} took {work} with it; with --linger, tasks outlast a connection")
        if self._lingering and (away := self._lingering.away.get(name)) and away.starts:
            reason = f"it may be going on there, for up to {duration(self._factory.linger or 0)} (--linger)"
            self._publisher.emit(TasksWaiting(f"each task of {name}", reason, 0))
