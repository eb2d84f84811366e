"""Follows each attempt from the dispatcher's order to its end: in a slot, in the cache, in a gang, or lost."""

from __future__ import annotations

import time
from collections import defaultdict, deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from covey.backends.backend import Backend, News
from covey.coordinator.clock import RunClock
from covey.coordinator.recording import Recorder
from covey.coordinator.roster import Roster
from covey.dispatch import messages as m
from covey.model.attempt import Attempt
from covey.model.events import AttemptStarted, Event
from covey.model.verdict import Verdict
from covey.model.worker import Worker
from covey.runner import messages as orders
from covey.runner.walking import WalkStopped, stopped_when

if TYPE_CHECKING:
    from covey.coordinator.gangs import Gangs


class Underway:
    def __init__(
        self,
        backend: Backend,
        roster: Roster,
        recorder: Recorder,
        interface: str,
        handle: Callable[[m.Fact], None],
        tell: Callable[[Event], None],
        must_stop: Callable[[], bool],
    ) -> None:
        """`handle` gives a fact to the dispatcher, and `tell` an event to the listener."""
        self._backend, self._roster, self._recorder, self._interface = backend, roster, recorder, interface
        self._handle, self._tell = handle, tell
        self._must_stop = must_stop
        self._clock = RunClock()
        self.since: dict[int, float] = {}
        """When each running task started, by position."""
        self.own_news: deque[orders.Ended | orders.Returned | m.SeatLost | tuple[m.Start, orders.Ended]] = deque()
        """What comes of gangs, and of orders that never reached a slot."""
        self._lines: dict[int, dict[str, m.Start]] = defaultdict(dict)
        """For each slot, the task that it runs and those lined up behind it."""
        self._probing: dict[int, m.Start] = {}
        self._gangs: Gangs | None = None

    def start(self, step: m.Start) -> None:
        if step.seats or not (step.task.inputs or step.task.cache):  # half a gang could not be given back
            self._start(step)
            return
        try:
            with stopped_when(self._must_stop):
                self._start(step)
        except WalkStopped:  # amid its files, so it has not begun
            self.own_news.append(orders.Returned(step.slot, [step.task.id]))

    def _start(self, step: m.Start) -> None:
        task, caching = step.task, self._recorder.caching
        order, line = orders.Start(task, step.attempt, step.cpus, step.gpus, device=step.device), self._lines[step.slot]
        if not step.seats:
            line[task.id] = step
        if task.command.needs:
            order.needed = self._recorder.trees.needed_files(task)
        if task.cache and caching and step.attempt == 1:
            found = caching.look_up(step.position, order, self._roster.worker_of(step.slot), step.slot)
            if isinstance(found, Attempt):
                self.own_news.append(orders.Ended(task.id, found))
                return
            if found:
                self._probing[step.slot] = step
                self._backend.send(step.slot, found)
                return
        if not task.rerun and not task.most_reruns:  # a gang's `restarts` outranks it
            self._recorder.before_only_try(step, self._roster.worker_of(step.slot).name)
        if step.seats:
            from covey.coordinator.gangs import Gangs

            self._gangs = self._gangs or Gangs(self._backend, self._roster, self._interface, self.own_news.append)
            self._gangs.start(step, order)
        else:
            self._backend.send(step.slot, order)
        if len(line) <= 1:
            self._note_start(step)

    def steer(self, slot: int, order: orders.Cancel | orders.Pause) -> None:
        if self._gangs and (gang := self._gangs.by_id.get(order.id)):
            gang.steer(order)
        elif self._probing.pop(slot, None):
            self.own_news.append(orders.Returned(slot, [order.id]))
        else:
            self._backend.send(slot, order)

    def reseat(self, step: m.Reseat) -> None:
        if self._gangs and (gang := self._gangs.by_id.get(step.id)):
            gang.reseat(step.rank, step.seat)

    def takes(self, news: News) -> bool:
        """Whether it is about one of these attempts, and so dealt with."""
        if self._gangs and self._gangs.takes(news):
            return True
        if type(news) is orders.Ended and (start := self._lines[news.attempt.slot].pop(news.id, None)):
            self._on_ended(start, news)
        elif isinstance(news, orders.Returned):
            self._on_returned(news)
        elif isinstance(news, orders.Probed) and (caching := self._recorder.caching):
            caching.learn(self._roster.worker_of(news.slot), news)
            if step := self._probing.pop(news.slot, None):
                self.start(step)
        else:
            return False
        return True

    def take_own_news(self) -> None:
        if isinstance(news := self.own_news.popleft(), tuple):
            self._on_ended(*news)
        elif isinstance(news, m.SeatLost):
            self._handle(news)
        else:
            self.takes(news)

    def write_off(self, worker: Worker, cause: str) -> None:
        """Any task of a line may have run, with its result still on the way."""
        for _ in range(len(self.own_news)):
            self.take_own_news()
        if self._gangs:
            self._gangs.on_lost(worker, f"the worker {worker.name} {cause}")
        for slot in worker.slots:
            if step := self._probing.pop(slot, None):
                self._on_returned(orders.Returned(slot, [step.task.id]))
            for start in self._lines.pop(slot, {}).values():
                since = self.since.get(start.position)
                seconds = 0.0 if since is None else time.monotonic() - since
                reason = f"the worker {worker.name} {cause}" + (", and may have run it" if since is None else "")
                started = time.time() - seconds
                attempt = Attempt(start.attempt, Verdict.ERROR, reason, worker.name, slot, started, seconds, lost=True)
                self._on_ended(start, orders.Ended(start.task.id, attempt))

    def _note_start(self, step: m.Start) -> None:
        if step.position not in self.since:
            self.since[step.position] = time.monotonic()
            self._tell(AttemptStarted(step.task.id, step.attempt, step.slot))

    def _on_ended(self, start: m.Start, ended: orders.Ended) -> None:
        has_followers = bool(line := self._lines[start.slot])
        self.since.pop(start.position, None)
        self._clock.correct(ended.attempt)
        if start.task.cache:  # its files are read once more
            with stopped_when(self._must_stop):
                fact = self._recorder.fact_of(start, ended)
        else:
            fact = self._recorder.fact_of(start, ended)
        self._handle(fact)
        if has_followers and line:
            self._note_start(next(iter(line.values())))

    def _on_returned(self, returned: orders.Returned) -> None:
        line = self._lines[returned.slot]
        for start in [line.pop(id) for id in returned.ids if id in line]:
            self.since.pop(start.position, None)
            self._handle(m.Returned(start.position))
