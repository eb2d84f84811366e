"""Carries the dispatcher's instructions out, and brings it the facts."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Protocol

from covey.backends.backend import Backend, BackendEvent, ClusterLost, WorkerLost
from covey.coordinator.attempts import AttemptTracker
from covey.coordinator.control import Control, pending_events, suspend_this_process
from covey.coordinator.results import ResultRecorder
from covey.coordinator.resume import is_final
from covey.coordinator.workers import WorkerRegistry
from covey.model.device import DeviceState
from covey.model.events import DeviceChanged, Event, FilesMoved, WorkerJoined, WorkerLeft
from covey.model.text import escape_surrogates, to_text
from covey.model.worker import Worker
from covey.protocol.fair_share import DemandUpdate, ResourcesGranted
from covey.protocol.slot import CancelTask, PauseTask, ReturnPrefetched
from covey.protocol.worker import DeviceUpdate, Lend
from covey.scheduler import messages as m
from covey.scheduler.placement import BATCH
from covey.scheduler.scheduler import Scheduler
from covey.store.mailbox import answer_requests, wait_until_answers_are_read
from covey.suite.plan import Plan

_GLANCE = 0.05
_DEVICE_STATES = {
    DeviceState.QUEUED: "queued",
    DeviceState.BOOTING: "booting",
    DeviceState.READY: "ready",
    DeviceState.FAILED: "set aside",
}


def is_asked_to_stop(control: Control) -> bool:
    """Says whether a wish to stop waits for the loop to grant it."""
    wishes = pending_events(control)
    return bool(wishes) and any(isinstance(wish, m.StopRequested) for wish in wishes.copy())


class Coordinator:
    def __init__(
        self,
        assignment: m.SchedulerConfig,
        backend: Backend,
        roster: WorkerRegistry,
        recorder: ResultRecorder,
        control: Control,
        tell: Callable[[Event], None],
        interface: str,
        host: ServerHooks | None,
    ) -> None:
        self._backend = backend
        self._roster = roster
        self._recorder = recorder
        self._tell = tell
        self._host = host
        self._wishes = pending_events(control)
        self._dispatcher = Scheduler(assignment, bool(host), host.most_cpus if host else None)
        must_stop = functools.partial(is_asked_to_stop, control)
        self._underway = AttemptTracker(backend, roster, recorder, interface, self._handle, tell, must_stop)
        self._will_be_taken_up = False
        """A server goes on with a run that it abandons, so what that cuts short is no result, and no news."""
        self._closed: m.EndRun | None = None

    def muster(self, seconds: float) -> None:
        """Waits for the workers that are there, so that the first to answer does not get all the long tasks."""
        deadline = time.monotonic() + seconds
        while self._roster.is_busy() and time.monotonic() < deadline and not self._wishes:
            for news in self._backend.wait(_GLANCE):
                self._on_news(news)

    def run(self, number: int, plan: Plan, run_folder: str) -> str:
        """Returns why the run was stopped, if it was."""
        dispatcher = self._dispatcher
        underway = self._underway
        wishes = self._wishes
        glanced = time.monotonic()
        own = underway.own_news
        takes = underway.takes

        def answer(question: bytes) -> bytes:
            from covey.coordinator import control

            if self._closed:
                return b""
            return control.answer(question, number, plan, dispatcher.view(), underway.since, self._handle)

        for question in self._host.standing_questions() if self._host else ():
            answer(question)
        self._grant_wishes()
        self._handle(m.RunOpened())
        while not self._closed:
            if self._host and (claim := dispatcher.claim()):
                self._host.claim(claim)
            try:
                answers = self._backend.wait(0 if dispatcher.has_more or wishes or own else _GLANCE)
            except ClusterLost:
                self._abandon()
                raise
            self._grant_wishes()  # first, so that no retry or further task starts after Ctrl-C
            for news in answers:
                if not takes(news):
                    self._on_news(news)
            for _ in range(BATCH):
                if wishes or not own:
                    break
                underway.take_own_news()
            if dispatcher.has_more:
                self._handle(m.Continued())
            if (now := time.monotonic()) > glanced + _GLANCE:
                self._handle(m.TimePassed(min(now - glanced, 1.0), self._roster.is_busy()))
                glanced = now
                answer_requests(run_folder, answer)
            if self._recorder.writer.failure:
                raise self._recorder.writer.failure
        wait_until_answers_are_read(run_folder)
        return self._closed.stop_reason

    def _grant_wishes(self) -> None:
        while self._wishes:
            self._handle(wish := self._wishes.popleft())
            if isinstance(wish, m.StopRequested) and wish.by_signal:
                self._recorder.on_stop_signal(wish.reason)
            elif isinstance(wish, m.ProcessSuspended):
                self._backend.rest(True)
                suspend_this_process()
                self._handle(m.ProcessSuspended(False))
                self._backend.rest(False)

    def _handle(self, fact: m.SchedulerEvent) -> None:
        for step in self._dispatcher.handle(fact):
            if type(step) is m.StartAttempt:
                self._underway.start(step)
            elif type(step) is m.RecordResult:
                if not self._will_be_taken_up or is_final(step.record):
                    self._recorder.keep(step.record)
            elif isinstance(step, m.Recall):
                self._backend.send(step.slot, ReturnPrefetched())
            elif isinstance(step, m.MoveMember):
                self._underway.reseat(step)
            elif isinstance(step, m.Lend):
                self._backend.send(step.slot, Lend(step.device, step.is_wanted))
            elif isinstance(step, m.Cancel):
                self._underway.steer(step.slot, CancelTask(step.id, step.reason, step.at_once))
            elif isinstance(step, m.Freeze):
                self._underway.steer(step.slot, PauseTask(step.id, step.frozen))
            elif isinstance(step, m.EmitEvent) and not self._will_be_taken_up:
                self._tell(step.event)
            elif isinstance(step, m.EndRun):
                self._closed = step

    def _on_news(self, news: BackendEvent) -> None:
        """Of workers and their devices."""
        match news:
            case DeviceUpdate():
                worker = self._roster.worker_of(news.slot).name
                if state := _DEVICE_STATES.get(news.state):
                    self._tell(DeviceChanged(news.device, worker, state, news.note))
                self._handle(m.DeviceStateChanged(worker, news.device, news.state, news.note))
            case ResourcesGranted():
                self._handle(news)
            case FilesMoved():
                self._tell(news)
            case _:
                self._roster.hear(news)
        while self._roster.ready:
            self._on_worker(self._roster.ready.pop(0))

    def _on_worker(self, change: Worker | WorkerLost) -> None:
        if isinstance(change, Worker):
            if change.is_remote:
                lacks = sorted(escape_surrogates(to_text(tool)) for tool in change.lacks)
                self._tell(WorkerJoined(change.name, change.capacity.cpus, lacks))
            self._handle(m.WorkerAdded(change))
            return
        if not self._roster.is_passed_over(change.name):
            self._tell(WorkerLeft(change.name, change.reason))
        self._handle(m.WorkerRemoved(change.name, change.reason))
        if change.is_gone and (worker := self._roster.workers.pop(change.name, None)):
            self._underway.write_off(worker, change.reason)

    def _abandon(self) -> None:
        """So that the record has the attempts that were under way."""
        self._will_be_taken_up = bool(self._host)
        cause = "is lost with its " + ("server or scheduler" if self._host else "scheduler")
        for name in self._roster.workers:
            self._handle(m.WorkerRemoved(name, cause))
        for worker in self._roster.workers.values():
            self._underway.write_off(worker, cause)
        self._handle(m.StopRequested("the scheduler was lost"))
        while self._underway.own_news:
            self._underway.take_own_news()


class ServerHooks(Protocol):
    most_cpus: int | None
    """On each worker."""

    def standing_questions(self) -> list[bytes]:
        """The pauses and stops that were asked for before this stretch of the run. Later ones come by the mailbox."""

    def claim(self, claim: DemandUpdate) -> None: ...

    def on_stored(self, results: int) -> None:
        """So many further results are on the disk. The store's thread calls it."""
