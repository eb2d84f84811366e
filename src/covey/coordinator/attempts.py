"""Keeps the times of a run's attempts in line with each other when the wall clock is set during it."""

from __future__ import annotations

import time
from collections import defaultdict, deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from covey.backends.backend import Backend, BackendEvent
from covey.coordinator.results import ResultRecorder
from covey.coordinator.workers import WorkerRegistry
from covey.model.attempt import Attempt
from covey.model.events import AttemptStarted, Event
from covey.model.verdict import Verdict
from covey.model.worker import Worker
from covey.protocol.slot import AttemptFinished, CancelTask, PauseTask, StartTask, TasksReturned
from covey.protocol.worker import HostProbed
from covey.scheduler import messages as m
from covey.system.walk import WalkStopped, stop_walks_when

if TYPE_CHECKING:
    from covey.gang.attempt import GangTracker


_LEAST_STEP = 1.0


class RunClock:
    """The wall clock as it would read if nobody had set it since the run began."""

    def __init__(self) -> None:
        self._offset = time.time() - time.monotonic()

    def correct(self, attempt: Attempt) -> None:
        """Takes a step of the wall clock out of the times of an attempt that has just ended."""
        now = time.monotonic() + self._offset
        step = time.time() - now
        if abs(step) < _LEAST_STEP or attempt.cached:
            return
        for each in (attempt, *(member.attempt for member in attempt.members)):
            # A time may have been read before the step or after it, and the likelier of the two counts.
            likely = now - each.seconds
            each.started = _nearest(likely, each.started, each.started - step)
            for phase in each.phases:
                phase.started = _nearest(each.started + each.seconds / 2, phase.started, phase.started - step)


def _nearest(target: float, *candidates: float) -> float:
    return min(candidates, key=lambda candidate: abs(candidate - target))


class AttemptTracker:
    def __init__(
        self,
        backend: Backend,
        roster: WorkerRegistry,
        recorder: ResultRecorder,
        interface: str,
        handle: Callable[[m.SchedulerEvent], None],
        tell: Callable[[Event], None],
        must_stop: Callable[[], bool],
    ) -> None:
        """`handle` gives a fact to the dispatcher, and `tell` an event to the listener."""
        self._backend = backend
        self._roster = roster
        self._recorder = recorder
        self._interface = interface
        self._handle = handle
        self._tell = tell
        self._must_stop = must_stop
        self._clock = RunClock()
        self.since: dict[int, float] = {}
        """When each running task started, by position."""
        self.own_news: deque[
            AttemptFinished | TasksReturned | m.MemberLost | tuple[m.StartAttempt, AttemptFinished]
        ] = deque()
        """What comes of gangs, and of orders that never reached a slot."""
        self._lines: dict[int, dict[str, m.StartAttempt]] = defaultdict(dict)
        """For each slot, the task that it runs and those lined up behind it."""
        self._probing: dict[int, m.StartAttempt] = {}
        self._gangs: GangTracker | None = None

    def start(self, step: m.StartAttempt) -> None:
        if step.seats or not (step.task.inputs or step.task.cache):  # half a gang could not be given back
            self._start(step)
            return
        try:
            with stop_walks_when(self._must_stop):
                self._start(step)
        except WalkStopped:  # amid its files, so it has not begun
            self.own_news.append(TasksReturned(step.slot, [step.task.id]))

    def _start(self, step: m.StartAttempt) -> None:
        task = step.task
        caching = self._recorder.caching
        order = StartTask(task, step.attempt, step.cpus, step.gpus, device=step.device)
        line = self._lines[step.slot]
        if not step.seats:
            line[task.id] = step
        if task.command.needs:
            order.needed = self._recorder.trees.needed_files(task)
        if task.cache and caching and step.attempt == 1:
            found = caching.look_up(step.position, order, self._roster.worker_of(step.slot), step.slot)
            if isinstance(found, Attempt):
                self.own_news.append(AttemptFinished(task.id, found))
                return
            if found:
                self._probing[step.slot] = step
                self._backend.send(step.slot, found)
                return
        if not task.rerun and not task.max_reruns:  # a gang's `restarts` outranks it
            self._recorder.before_only_try(step, self._roster.worker_of(step.slot).name)
        if step.seats:
            from covey.gang.attempt import GangTracker

            self._gangs = self._gangs or GangTracker(
                self._backend, self._roster.worker_of, self._interface, self.own_news.append
            )
            self._gangs.start(step, order)
        else:
            self._backend.send(step.slot, order)
        if len(line) <= 1:
            self._note_start(step)

    def steer(self, slot: int, order: CancelTask | PauseTask) -> None:
        if self._gangs and (gang := self._gangs.by_id.get(order.id)):
            gang.steer(order)
        elif self._probing.pop(slot, None):
            self.own_news.append(TasksReturned(slot, [order.id]))
        else:
            self._backend.send(slot, order)

    def reseat(self, step: m.MoveMember) -> None:
        if self._gangs and (gang := self._gangs.by_id.get(step.id)):
            gang.reseat(step.rank, step.seat)

    def takes(self, news: BackendEvent) -> bool:
        """Whether it is about one of these attempts, and so dealt with."""
        if self._gangs and self._gangs.takes(news):
            return True
        if type(news) is AttemptFinished and (start := self._lines[news.attempt.slot].pop(news.id, None)):
            self._on_ended(start, news)
        elif isinstance(news, TasksReturned):
            self._on_returned(news)
        elif isinstance(news, HostProbed) and (caching := self._recorder.caching):
            caching.learn(self._roster.worker_of(news.slot), news)
            if step := self._probing.pop(news.slot, None):
                self.start(step)
        else:
            return False
        return True

    def take_own_news(self) -> None:
        if isinstance(news := self.own_news.popleft(), tuple):
            self._on_ended(*news)
        elif isinstance(news, m.MemberLost):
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
                self._on_returned(TasksReturned(slot, [step.task.id]))
            for start in self._lines.pop(slot, {}).values():
                since = self.since.get(start.position)
                seconds = 0.0 if since is None else time.monotonic() - since
                reason = f"the worker {worker.name} {cause}" + (", and may have run it" if since is None else "")
                started = time.time() - seconds
                attempt = Attempt(start.attempt, Verdict.ERROR, reason, worker.name, slot, started, seconds, lost=True)
                self._on_ended(start, AttemptFinished(start.task.id, attempt))

    def _note_start(self, step: m.StartAttempt) -> None:
        if step.position not in self.since:
            self.since[step.position] = time.monotonic()
            self._tell(AttemptStarted(step.task.id, step.attempt, step.slot))

    def _on_ended(self, start: m.StartAttempt, ended: AttemptFinished) -> None:
        has_followers = bool(line := self._lines[start.slot])
        self.since.pop(start.position, None)
        self._clock.correct(ended.attempt)
        if start.task.cache:  # its files are read once more
            with stop_walks_when(self._must_stop):
                fact = self._recorder.fact_of(start, ended)
        else:
            fact = self._recorder.fact_of(start, ended)
        self._handle(fact)
        if has_followers and line:
            self._note_start(next(iter(line.values())))

    def _on_returned(self, returned: TasksReturned) -> None:
        line = self._lines[returned.slot]
        for start in [line.pop(id) for id in returned.ids if id in line]:
            self.since.pop(start.position, None)
            self._handle(m.TaskReturned(start.position))
