"""The coordinator's loop, which brings the scheduler its events and carries out its instructions."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

from msgspec import Struct

from covey.backends.backend import Backend, BackendEvent, ClusterLost
from covey.backends.factory import BackendFactory
from covey.coordinator.attempts import AttemptTracker
from covey.coordinator.control import Control, is_stop_pending, pending_events, suspend_this_process
from covey.coordinator.events import DEVICE_FAILED, EventPublisher
from covey.coordinator.membership import WorkerMembership
from covey.coordinator.results import ResultRecorder
from covey.coordinator.resume import is_final
from covey.coordinator.scheduler_log import SchedulerLog
from covey.coordinator.workers import POLL_INTERVAL, WorkerRegistry
from covey.model.device import DeviceState
from covey.model.events import DeviceChanged, FilesMoved, Listener, TasksWaiting
from covey.model.request import RunOptions
from covey.protocol.fair_share import DemandUpdate, ResourcesGranted
from covey.protocol.slot import TaskPeeked
from covey.protocol.worker import DeviceUpdate, GpusAwaited, WorkerWarning
from covey.scheduler import messages as m
from covey.scheduler.placement import BATCH
from covey.scheduler.scheduler import Scheduler
from covey.store.mailbox import answer_requests, wait_until_answers_are_read
from covey.suite.plan import Plan

if TYPE_CHECKING:
    from covey.coordinator.lingering import LingerTracker
    from covey.coordinator.requests import ControlHandler

_LOOK_UP_INTERVAL = 0.005
_PACKET_SIZE = BATCH // 2  # so that the scheduler can fill all the freed slots at once
_PUBLIC_DEVICE_STATES = {
    DeviceState.QUEUED: "queued",
    DeviceState.BOOTING: "booting",
    DeviceState.READY: "ready",
    DeviceState.FAILED: DEVICE_FAILED,
}


class ServerHooks(Protocol):
    """What a run needs of the server through which it shares its workers."""

    def pending_requests(self) -> list[bytes]:
        """Returns the pauses and stops from before this process began. Later ones come through the mailbox."""

    def send_demand(self, update: DemandUpdate) -> None: ...

    def on_stored(self, results: int) -> None:
        """Is called by the store's thread once so many further results are on the disk."""


class CoordinatorConfig(Struct):
    """The backend, options and listener with which a run is executed."""

    backend: BackendFactory
    options: RunOptions
    control: Control
    listener: Listener | None = None
    server: ServerHooks | None = None
    edited: list[bytes] = []  # for a resume on a server: the files that differ from the run's earlier upload


class Coordinator:
    """The loop of one run, between its scheduler and its backend."""

    def __init__(
        self,
        setup: CoordinatorConfig,
        scheduler: Scheduler,
        log: SchedulerLog,
        registry: WorkerRegistry,
        recorder: ResultRecorder,
        publisher: EventPublisher,
        lingering: "LingerTracker | None",
    ) -> None:
        self._server = setup.server
        self._control_events = pending_events(setup.control)
        self._scheduler = scheduler
        self._log = log
        self._backend: Backend = registry.backend
        self._registry = registry
        self._recorder = recorder
        self._publisher = publisher
        self._attempts = AttemptTracker(
            registry,
            recorder,
            functools.partial(is_stop_pending, setup.control),
            setup.options.interface,
            handle=self._handle,
            emit=publisher.deliver,
            warn=publisher.warn,
            has_needs=lambda position: position in scheduler.table.children or bool(scheduler.table.needs(position)),
            is_cluster=setup.backend.is_cluster,
            lingering=lingering,
        )
        self._membership = WorkerMembership(
            setup.backend, registry, scheduler, self._attempts, publisher, handle=self._handle, lingering=lingering
        )
        self._will_be_resumed = False  # by the server, so that attempts cut short now are neither stored nor reported
        self._end: m.EndRun | None = None
        self._requests: ControlHandler | None = None

    def wait_for_workers(self, seconds: float) -> None:
        """Waits for the workers that are there, so that the first to answer does not get all the long tasks."""
        deadline = time.monotonic() + seconds
        while self._registry.is_busy() and time.monotonic() < deadline and not self._control_events:
            for event in self._backend.wait(POLL_INTERVAL):
                self._on_worker_event(event)

    def run(self, number: int, plan: Plan, run_folder: str) -> str:
        """Runs the tasks, and returns why the run was stopped, if it was."""
        scheduler = self._scheduler
        attempts = self._attempts
        look_ups = attempts.look_ups

        def answer(request: bytes, send: Callable[[bytes], object]) -> None:
            from covey.coordinator.requests import ControlHandler

            self._requests = self._requests or ControlHandler(number, plan, scheduler, attempts, self._handle)
            if self._end:
                send(b"")
            else:
                self._requests.answer(request, send)

        if self._server:
            for request in self._server.pending_requests():
                answer(request, lambda _: None)
        self._apply_control_events()
        work = self._recorder.outputs.work
        if plan.uses_work and not work.try_lock():
            self._handle(m.WorkLocked(True))
            self._publisher.emit(
                TasksWaiting("each task with {work}", "another run of this suite has those folders", 0)
            )
        self._handle(m.RunOpened())
        last_tick = time.monotonic()
        while not self._end:
            if self._server and (update := scheduler.demand_update()):
                self._server.send_demand(update)
            try:
                is_busy = scheduler.has_more or self._control_events or attempts.local_events
                interval = _LOOK_UP_INTERVAL if look_ups and look_ups.waiting else POLL_INTERVAL
                events = self._backend.wait(0 if is_busy else interval)
            except ClusterLost as error:
                self._on_cluster_lost(error.stop_reason or "the scheduler was lost")
                raise
            self._apply_control_events()  # first, so that no retry or further task starts after Ctrl-C
            for first in range(0, len(events), _PACKET_SIZE):
                self._on_packet(events[first : first + _PACKET_SIZE])
            if look_ups and look_ups.waiting:
                look_ups.continue_ready()
            for _ in range(BATCH):
                if self._control_events or not attempts.local_events:
                    break
                attempts.handle_local_event()
            if scheduler.has_more:
                self._handle(m.WorkContinued())
            now = time.monotonic()
            if now > last_tick + POLL_INTERVAL:
                seconds = min(now - last_tick, 1.0)
                self._handle(m.TimePassed(seconds, self._membership.on_time_passed(seconds)))
                last_tick = now
                if scheduler.table.is_work_locked and work.try_lock():
                    self._handle(m.WorkLocked(False))
                answer_requests(run_folder, answer)
                if self._requests:
                    self._requests.send_replies()
                if attempts.checkpoints:
                    attempts.checkpoints.ask_for_copies()
            if self._recorder.writer.failure:
                raise self._recorder.writer.failure
        if self._requests:
            self._requests.send_replies(is_over=True)
        wait_until_answers_are_read(run_folder)
        return self._end.stop_reason

    def _on_packet(self, events: Sequence[BackendEvent]) -> None:
        """Handles events that have come together, and then fills the slots that they have freed."""
        if len(events) > 1:
            self._handle(m.PacketBegan())
        for event in events:
            if not self._attempts.handle(event):
                self._on_worker_event(event)
        if len(events) > 1:
            self._handle(m.WorkContinued())

    def _apply_control_events(self) -> None:
        while self._control_events:
            event = self._control_events.popleft()
            self._handle(event)
            if isinstance(event, m.StopRequested) and event.by_signal:
                self._recorder.on_stop_signal(event.reason)
            elif isinstance(event, m.ProcessSuspended):
                self._backend.set_suspended(True)
                suspend_this_process()
                self._handle(m.ProcessSuspended(suspended=False))
                self._backend.set_suspended(False)

    def _handle(self, event: m.SchedulerEvent) -> None:
        """Gives the scheduler an event, and carries out its instructions."""
        for instruction in self._log.handle(self._scheduler, event):
            if type(instruction) is m.StartAttempt:
                self._attempts.start(instruction)
            elif type(instruction) is m.RecordResult:
                if not self._will_be_resumed or is_final(instruction.record):
                    self._recorder.record(instruction.record)
            elif isinstance(instruction, m.SendOrder):
                self._attempts.send(instruction.slot, instruction.order)
            elif isinstance(instruction, m.Preload):
                self._attempts.preload(instruction)
            elif isinstance(instruction, m.MoveMember):
                self._attempts.move_member(instruction)
            elif isinstance(instruction, m.EmitEvent) and not self._will_be_resumed:
                if type(instruction.event) is TasksWaiting:
                    self._membership.on_tasks_waiting(instruction.event)
                else:
                    self._publisher.emit(instruction.event)
            elif isinstance(instruction, m.Warn):
                self._publisher.warn(instruction.text)
            elif isinstance(instruction, m.EndRun):
                self._end = instruction

    def _on_worker_event(self, event: BackendEvent) -> None:
        """Handles an event that is about no task of the run."""
        match event:
            case DeviceUpdate():
                worker = self._registry.worker_of(event.slot).name
                if state := _PUBLIC_DEVICE_STATES.get(event.state):
                    self._publisher.emit(DeviceChanged(event.device, worker, state, event.note))
                self._handle(m.DeviceStateChanged(worker, event.device, event.state, event.note))
            case ResourcesGranted():
                self._handle(event)
            case FilesMoved():
                self._publisher.emit(event)
            case GpusAwaited():
                self._publisher.emit(TasksWaiting("a task with `gpus`", f"another run has those of {event.worker}", 0))
            case TaskPeeked():
                if self._requests:
                    self._requests.on_peeked(event)
            case WorkerWarning():
                self._publisher.warn(event.text)
            case _:
                self._registry.handle(event)
        self._membership.apply_changes()

    def _on_cluster_lost(self, stop_reason: str) -> None:
        """Ends every attempt as lost, so that the record has those that were under way."""
        self._will_be_resumed = bool(self._server)
        cause = "is lost with its " + ("server or scheduler" if self._server else "scheduler")
        for name in self._registry.workers:
            self._handle(m.WorkerRemoved(name, cause))
        for worker in self._registry.workers.values():
            self._attempts.on_worker_lost(worker, cause)
        self._handle(m.StopRequested(stop_reason))
        while self._attempts.local_events:
            self._attempts.handle_local_event()
