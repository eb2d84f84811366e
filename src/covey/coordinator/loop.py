"""Carries the dispatcher's instructions out, and brings it the facts."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from covey.backends.backend import Backend, ClusterLost, Departed, News
from covey.coordinator.control import Control, suspend_this_process, wishes_of
from covey.coordinator.recording import Recorder
from covey.coordinator.resuming import is_final
from covey.coordinator.roster import Roster
from covey.coordinator.underway import Underway
from covey.dispatch import messages as m
from covey.dispatch.claims import Allotted
from covey.dispatch.dispatcher import Dispatcher
from covey.dispatch.starter import BATCH
from covey.model.events import DeviceChanged, Event, FilesMoved, WorkerJoined, WorkerLeft
from covey.model.ids import to_text, unicode
from covey.model.worker import Worker
from covey.runner import messages as orders
from covey.store.mailbox import answer_requests, wait_until_answers_are_read
from covey.suite.plan import Plan

if TYPE_CHECKING:
    from covey.coordinator.host import Host

_GLANCE = 0.05
_DEVICE_STATES = {"queued": "queued", "coming": "booting", "ready": "ready", "out": "set aside"}


def is_asked_to_stop(control: Control) -> bool:
    """Says whether a wish to stop waits for the loop to grant it."""
    wishes = wishes_of(control)
    return bool(wishes) and any(isinstance(wish, m.StopAsked) for wish in wishes.copy())


class Coordinator:
    def __init__(
        self,
        assignment: m.Assignment,
        backend: Backend,
        roster: Roster,
        recorder: Recorder,
        control: Control,
        tell: Callable[[Event], None],
        interface: str,
        host: Host | None,
    ) -> None:
        self._backend, self._roster, self._recorder, self._tell, self._host = backend, roster, recorder, tell, host
        self._wishes = wishes_of(control)
        self._dispatcher = Dispatcher(assignment, bool(host), host.most_cpus if host else None)
        must_stop = functools.partial(is_asked_to_stop, control)
        self._underway = Underway(backend, roster, recorder, interface, self._handle, tell, must_stop)
        self._will_be_taken_up = False
        """A server goes on with a run that it abandons, so what that cuts short is no result, and no news."""
        self._closed: m.Close | None = None

    def muster(self, seconds: float) -> None:
        """Waits for the workers that are there, so that the first to answer does not get all the long tasks."""
        deadline = time.monotonic() + seconds
        while self._roster.is_busy() and time.monotonic() < deadline and not self._wishes:
            for news in self._backend.wait(_GLANCE):
                self._on_news(news)

    def run(self, number: int, plan: Plan, run_folder: str) -> str:
        """Returns why the run was stopped, if it was."""
        dispatcher, underway, wishes, glanced = self._dispatcher, self._underway, self._wishes, time.monotonic()
        own, takes = underway.own_news, underway.takes

        def answer(question: bytes) -> bytes:
            from covey.coordinator import steering

            if self._closed:
                return b""
            return steering.answer(question, number, plan, dispatcher.view(), underway.since, self._handle)

        for question in self._host.standing_questions() if self._host else ():
            answer(question)
        self._grant_wishes()
        self._handle(m.Opened())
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
                self._handle(m.Nudged())
            if (now := time.monotonic()) > glanced + _GLANCE:
                self._handle(m.Ticked(min(now - glanced, 1.0), self._roster.is_busy()))
                glanced = now
                answer_requests(run_folder, answer)
            if self._recorder.writer.failure:
                raise self._recorder.writer.failure
        wait_until_answers_are_read(run_folder)
        return self._closed.stop_reason

    def _grant_wishes(self) -> None:
        while self._wishes:
            self._handle(wish := self._wishes.popleft())
            if isinstance(wish, m.StopAsked) and wish.by_signal:
                self._recorder.on_stop_signal(wish.reason)
            elif isinstance(wish, m.Suspended):
                self._backend.rest(True)
                suspend_this_process()
                self._handle(m.Suspended(False))
                self._backend.rest(False)

    def _handle(self, fact: m.Fact) -> None:
        for step in self._dispatcher.handle(fact):
            if type(step) is m.Start:
                self._underway.start(step)
            elif type(step) is m.Finish:
                if not self._will_be_taken_up or is_final(step.record):
                    self._recorder.keep(step.record)
            elif isinstance(step, m.Recall):
                self._backend.send(step.slot, orders.Recall())
            elif isinstance(step, m.Reseat):
                self._underway.reseat(step)
            elif isinstance(step, m.Lend):
                self._backend.send(step.slot, orders.Lend(step.device, step.is_wanted))
            elif isinstance(step, m.Cancel):
                self._underway.steer(step.slot, orders.Cancel(step.id, step.reason, step.at_once))
            elif isinstance(step, m.Freeze):
                self._underway.steer(step.slot, orders.Pause(step.id, step.frozen))
            elif isinstance(step, m.Announce) and not self._will_be_taken_up:
                self._tell(step.event)
            elif isinstance(step, m.Close):
                self._closed = step

    def _on_news(self, news: News) -> None:
        """Of workers and their devices."""
        match news:
            case orders.DeviceNews():
                worker = self._roster.worker_of(news.slot).name
                if state := _DEVICE_STATES.get(news.standing):
                    self._tell(DeviceChanged(news.device, worker, state, news.note))
                self._handle(m.DeviceChanged(worker, news.device, news.standing, news.note))
            case Allotted():
                self._handle(news)
            case FilesMoved():
                self._tell(news)
            case _:
                self._roster.hear(news)
        while self._roster.ready:
            self._on_worker(self._roster.ready.pop(0))

    def _on_worker(self, change: Worker | Departed) -> None:
        if isinstance(change, Worker):
            if change.is_remote:
                lacks = sorted(unicode(to_text(tool)) for tool in change.lacks)
                self._tell(WorkerJoined(change.name, change.capacity.cpus, lacks))
            self._handle(m.Joined(change))
            return
        if not self._roster.is_passed_over(change.name):
            self._tell(WorkerLeft(change.name, change.reason))
        self._handle(m.Left(change.name, change.reason))
        if change.is_gone and (worker := self._roster.workers.pop(change.name, None)):
            self._underway.write_off(worker, change.reason)

    def _abandon(self) -> None:
        """So that the record has the attempts that were under way."""
        self._will_be_taken_up = bool(self._host)
        cause = "is lost with its " + ("server or scheduler" if self._host else "scheduler")
        for name in self._roster.workers:
            self._handle(m.Left(name, cause))
        for worker in self._roster.workers.values():
            self._underway.write_off(worker, cause)
        self._handle(m.StopAsked("the scheduler was lost"))
        while self._underway.own_news:
            self._underway.take_own_news()
