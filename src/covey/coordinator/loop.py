"""Carries the dispatcher's instructions out, and brings it the facts."""

from __future__ import annotations

import functools
import time
from collections import defaultdict, deque
from typing import TYPE_CHECKING

from covey.backends.backend import Arrived, Backend, Barred, ClusterLost, Departed, News
from covey.coordinator.audience import Audience
from covey.coordinator.control import Control, wishes_of
from covey.coordinator.resuming import is_final
from covey.coordinator.retrying import check_retry
from covey.coordinator.roster import Roster
from covey.coordinator.trees import Trees
from covey.dispatch import messages as m
from covey.dispatch.claims import Allotted
from covey.dispatch.dispatcher import Dispatcher
from covey.dispatch.starter import BATCH
from covey.model.attempt import Attempt, Contents
from covey.model.events import AttemptStarted, DeviceChanged, FilesMoved, TaskEnded, WorkerJoined, WorkerLeft
from covey.model.ids import to_text, unicode
from covey.model.result import Origin, Result
from covey.model.verdict import Verdict
from covey.model.worker import Worker
from covey.runner import messages as orders
from covey.store.mailbox import answer_requests
from covey.store.writer import RunWriter
from covey.suite.plan import Plan

if TYPE_CHECKING:
    from covey.coordinator.caching import Caching
    from covey.coordinator.gangs import Gangs
    from covey.coordinator.host import Host

_GLANCE = 0.05
_DEVICE_STATES = {"queued": "queued", "coming": "booting", "ready": "ready", "out": "set aside"}


class Coordinator:
    def __init__(
        self,
        plan: Plan,
        backend: Backend,
        roster: Roster,
        writer: RunWriter,
        origin: Origin,
        trees: Trees,
        caching: Caching | None,
        control: Control,
        audience: Audience,
        interface: str,
        host: Host | None,
    ) -> None:
        self._plan, self._backend, self._roster, self._writer = plan, backend, roster, writer
        self._origin, self._trees, self._caching, self._control = origin, trees, caching, control
        self._dispatcher, self._tell = Dispatcher(bool(host), host.most_cpus if host else None), audience.tell
        self._host, self._is_abandoning = host, False
        self._lines: dict[int, dict[str, m.Start]] = defaultdict(dict)
        """For each slot, the task that it runs and those lined up behind it."""
        self._since: dict[int, float] = {}
        self._contents: dict[int, Contents] = {}
        self._failed: dict[int, list[Attempt]] = {}
        self._own_news: deque[orders.Ended | orders.Returned | m.SeatLost | tuple[m.Start, orders.Ended]] = deque()
        """What comes of gangs, and of orders that never reached a slot."""
        self._gangs: Gangs | None = None
        self._interface = interface
        self._probing: dict[int, m.Start] = {}
        self._closed: m.Close | None = None

    def muster(self, seconds: float) -> None:
        """Waits for the workers that are there, so that the first to answer does not get all the long tasks."""
        deadline = time.monotonic() + seconds
        while self._roster.is_busy() and time.monotonic() < deadline and not wishes_of(self._control):
            for news in self._backend.wait(_GLANCE):
                self._on_news(news)

    def run(self, submitted: m.Submitted, run_folder: str) -> str:
        """Returns why the run was stopped, if it was."""
        run, wishes, own, glanced = submitted.run, wishes_of(self._control), self._own_news, time.monotonic()
        self._handle(submitted)
        for question in self._host.standing_questions() if self._host else ():
            self._answer(question)
        while not self._closed:
            if self._host and (claim := self._dispatcher.claim(run)):
                self._host.claim(claim)
            try:
                answers = self._backend.wait(0 if self._dispatcher.has_more or wishes or own else _GLANCE)
            except ClusterLost:
                self._abandon(run)
                raise
            # Wishes first, so that no retry or further task starts after Ctrl-C.
            while wishes:
                if fact := wishes.popleft()(run):
                    self._handle(fact)
                    if isinstance(fact, m.Suspended):
                        self._backend.rest(fact.suspended)
            for news in answers:
                self._on_news(news)
            for _ in range(BATCH if own else 0):
                if own and not wishes:
                    self._take_own_news()
            if self._dispatcher.has_more:
                self._handle(m.Nudged())
            if (now := time.monotonic()) > glanced + _GLANCE:
                self._handle(m.Ticked(min(now - glanced, 1.0), self._roster.is_busy()))
                glanced = now
                answer_requests(run_folder, self._answer)
            if self._writer.failure:
                raise self._writer.failure
        return self._closed.stop_reason

    # Instructions

    def _handle(self, fact: m.Fact) -> None:
        for step in self._dispatcher.handle(fact):
            if type(step) is m.Start:
                if not step.seats:
                    self._lines[step.slot][step.task.id] = step
                self._start(step)
            elif type(step) is m.Finish:
                self._finish(step)
            elif isinstance(step, m.Recall):
                self._backend.send(step.slot, orders.Recall())
            elif isinstance(step, m.Reseat):
                if self._gangs and (gang := self._gangs.by_id.get(step.id)):
                    gang.reseat(step.rank, step.seat)
            elif isinstance(step, m.Lend):
                self._backend.send(step.slot, orders.Lend(step.device, step.is_wanted))
            elif isinstance(step, m.Cancel):
                self._steer(step.slot, orders.Cancel(step.id, step.reason, step.at_once))
            elif isinstance(step, m.Freeze):
                self._steer(step.slot, orders.Pause(step.id, step.frozen))
            elif isinstance(step, m.Announce):
                self._tell(step.event)
            elif isinstance(step, m.Close):
                self._closed = step

    def _steer(self, slot: int, order: orders.Cancel | orders.Pause) -> None:
        if self._gangs and (gang := self._gangs.by_id.get(order.id)):
            gang.steer(order)
        elif self._probing.pop(slot, None):
            self._own_news.append(orders.Returned(slot, [order.id]))
        else:
            self._backend.send(slot, order)

    def _start(self, step: m.Start) -> None:
        task, order = step.task, orders.Start(step.task, step.attempt, step.cpus, step.gpus, device=step.device)
        if task.command.needs:
            order.needed = self._trees.needed_files(task)
        if task.cache and self._caching and step.attempt == 1:
            found = self._caching.look_up(step.position, order, self._roster.worker_of(step.slot), step.slot)
            if isinstance(found, Attempt):
                self._own_news.append(orders.Ended(task.id, found))
                return
            if found:
                self._probing[step.slot] = step
                self._backend.send(step.slot, found)
                return
        if step.seats:
            self._start_gang(step, order)
            return
        self._backend.send(step.slot, order)
        if len(self._lines[step.slot]) == 1:
            self._note_start(step)

    def _start_gang(self, step: m.Start, order: orders.Start) -> None:
        from covey.coordinator.gangs import Gangs

        self._gangs = self._gangs or Gangs(self._backend, self._roster, self._interface, self._own_news.append)
        self._gangs.start(step, order)
        self._note_start(step)

    def _note_start(self, step: m.Start) -> None:
        if step.position not in self._since:
            self._since[step.position] = time.monotonic()
            self._tell(AttemptStarted(step.task.id, step.attempt, step.slot))

    def _finish(self, step: m.Finish) -> None:
        record, origin = step.record, self._origin
        if self._is_abandoning and self._host and not is_final(record):
            return  # the server goes on with the run, so this is no result
        if contents := self._contents.pop(record.position, None):  # the store may not have them yet
            origin = Origin(origin.folder, origin.run, functools.partial(self._read, contents))
        self._failed.pop(record.position, None)
        self._writer.add(record, contents, self._caching.change_for(record) if self._caching else None)
        self._plan.note(record)
        self._tell(TaskEnded(Result(record, origin)))

    # News

    def _take_own_news(self) -> None:
        if isinstance(news := self._own_news.popleft(), tuple):
            self._on_ended(*news)
        elif isinstance(news, m.SeatLost):
            self._handle(news)
        else:
            self._on_news(news)

    def _on_news(self, news: News) -> None:
        if self._gangs and self._gangs.takes(news):
            return
        if type(news) is orders.Ended:
            if start := self._lines[news.attempt.slot].pop(news.id, None):
                self._on_ended(start, news)
                return
            self._roster.on_ended(news)
        elif isinstance(news, orders.Returned):
            self._on_returned(news)
        elif isinstance(news, orders.Probed) and self._caching:
            self._caching.learn(self._roster.worker_of(news.slot), news)
            if step := self._probing.pop(news.slot, None):
                self._start(step)
        elif isinstance(news, orders.DeviceNews):
            worker = self._roster.worker_of(news.slot).name
            if state := _DEVICE_STATES.get(news.standing):
                self._tell(DeviceChanged(news.device, worker, state, news.note))
            self._handle(m.DeviceChanged(worker, news.device, news.standing, news.note))
        elif isinstance(news, Arrived):
            self._roster.on_arrived(news)
        elif isinstance(news, Departed):
            self._roster.on_departed(news)
        elif isinstance(news, Allotted):
            self._handle(news)
        elif isinstance(news, Barred):
            self._roster.on_barred(news)
        elif isinstance(news, FilesMoved):
            self._tell(news)
        while self._roster.ready:
            self._on_worker(self._roster.ready.pop(0))

    def _on_ended(self, start: m.Start, answer: orders.Ended) -> None:
        attempt, position, line = answer.attempt, start.position, self._lines[start.slot]
        fact, has_followers = m.AttemptEnded(start.run, position, attempt), bool(line)
        attempt.losses = start.losses
        self._since.pop(position, None)
        if answer.contents:
            self._contents.setdefault(position, {}).update(answer.contents)
        if start.task.retries:
            for earlier in self._failed.get(position, ()):
                check_retry(attempt, earlier, self._contents.get(position, {}))
            if start.task.is_retried_after(attempt):
                self._failed.setdefault(position, []).append(attempt)
        if attempt.children or attempt.files:
            self._trees.after_attempt(start.task, fact, functools.partial(self._read, answer.contents))
        if start.task.cache and self._caching:
            self._caching.after_attempt(position, attempt, answer.host_parts)
        self._handle(fact)
        if has_followers and line:
            self._note_start(next(iter(line.values())))

    def _on_returned(self, returned: orders.Returned) -> None:
        line = self._lines[returned.slot]
        for start in [line.pop(id) for id in returned.ids if id in line]:
            self._since.pop(start.position, None)
            self._handle(m.Returned(start.run, start.position))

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
            self._write_off(worker, change.reason)

    def _abandon(self, run: int) -> None:
        """So that the record has the attempts that were under way."""
        self._is_abandoning = True
        cause = "is lost with its " + ("server or scheduler" if self._host else "scheduler")
        for name in self._roster.workers:
            self._handle(m.Left(name, cause))
        for worker in self._roster.workers.values():
            self._write_off(worker, cause)
        self._handle(m.StopAsked(run, "the scheduler was lost"))
        while self._own_news:
            self._take_own_news()

    def _write_off(self, worker: Worker, cause: str) -> None:
        """Any task of a line may have run, with its result still on the way."""
        for _ in range(len(self._own_news)):
            self._take_own_news()
        if self._gangs:
            self._gangs.on_lost(worker, f"the worker {worker.name} {cause}")
        for slot in worker.slots:
            if step := self._probing.pop(slot, None):
                self._on_returned(orders.Returned(slot, [step.task.id]))
            for start in self._lines.pop(slot, {}).values():
                since = self._since.get(start.position)
                seconds = 0.0 if since is None else time.monotonic() - since
                reason = f"the worker {worker.name} {cause}" + (", and may have run it" if since is None else "")
                started = time.time() - seconds
                attempt = Attempt(start.attempt, Verdict.ERROR, reason, worker.name, slot, started, seconds, lost=True)
                self._on_ended(start, orders.Ended(start.task.id, attempt))

    def _read(self, contents: Contents, digest: str) -> bytes:
        return contents.get(digest) or self._origin.read(digest)

    def _answer(self, question: bytes) -> bytes:
        from covey.coordinator.steering import answer

        if self._closed:
            return b""
        run = self._origin.run
        return answer(question, run, self._plan, self._dispatcher.view(run), self._since, self._handle)
