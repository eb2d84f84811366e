"""Follows each attempt from the scheduler's instruction to its end: in a slot, in the cache, in a gang, or lost."""

from __future__ import annotations

import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from covey.backends.backend import BackendEvent
from covey.coordinator.restarts import Restarts
from covey.coordinator.results import ResultRecorder
from covey.coordinator.workers import WorkerRegistry
from covey.model.attempt import Attempt, error_attempt
from covey.model.events import AttemptStarted, Event
from covey.model.gang import GANG_PREFIX
from covey.model.ids import root_id
from covey.model.task import BLANK_TASK, CHECKPOINT, WORK
from covey.model.verdict import Verdict
from covey.model.worker import Worker
from covey.protocol.slot import (
    AttemptFinished,
    CancelTask,
    CheckpointCopied,
    PauseTask,
    PreloadRunner,
    ReadsChecked,
    StartTask,
    TasksReturned,
)
from covey.protocol.worker import HostProbed, WorkerOrder
from covey.scheduler import messages as m
from covey.system.walk import StoppableWalks, WalkStopped

if TYPE_CHECKING:
    from covey.coordinator.checkpoints import CheckpointKeeper
    from covey.coordinator.lingering import AwayWorker, LingerTracker
    from covey.coordinator.look_ups import LookUps
    from covey.gang.attempt import GangFinished, GangTracker

    _LocalEvent = AttemptFinished | TasksReturned | m.MemberLost | m.AttemptEnded | GangFinished

_MIN_CLOCK_STEP = 1.0
_BLANK_ORDER = StartTask(BLANK_TASK, attempt=1)  # orders share its empty collections


class RunClock:
    """The wall clock as it would read if nobody had set it since the run began."""

    def __init__(self) -> None:
        self._offset = time.time() - time.monotonic()

    def correct(self, attempt: Attempt) -> None:
        """Takes a step of the wall clock out of the times of an attempt that has just ended."""
        now = time.monotonic() + self._offset
        step = time.time() - now
        if abs(step) < _MIN_CLOCK_STEP or attempt.cached:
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
    """A tracker of the running attempts. It passes their starts to `emit`, and their ends to `handle`."""

    def __init__(
        self,
        registry: WorkerRegistry,
        recorder: ResultRecorder,
        must_stop: Callable[[], object],
        interface: str,
        handle: Callable[[m.SchedulerEvent], None],
        emit: Callable[[Event], None],
        warn: Callable[[str], object],
        has_needs: Callable[[int], bool],
        is_cluster: bool,
        lingering: LingerTracker | None,
    ) -> None:
        self._lingering = lingering
        self._has_needs = has_needs
        self._is_cluster = is_cluster
        self._backend = registry.backend
        self._worker_of = registry.worker_of
        self._workers = registry.workers
        self._recorder = recorder
        self._must_stop = must_stop
        self._interface = interface
        self._handle = handle
        self._emit = emit
        self._warn = warn
        self._clock = RunClock()
        self.started_at: dict[int, float] = {}  # for each task that has started, by position
        self.local_events: deque[_LocalEvent] = deque()
        """What comes of gangs, of cache hits, and of other orders that never reached a slot."""
        self._queues: dict[int, dict[str, m.StartAttempt]] = defaultdict(dict)  # by slot and id, the running one first
        self._inputs_of_tests: dict[str, Sequence[bytes]] = {}  # by their parent's id
        self._listed_on: dict[str, str] = {}  # likewise
        self._restarts = Restarts(recorder.tracker.checkout)
        self.look_ups: LookUps | None = None
        if recorder.cache:
            from covey.coordinator import look_ups

            self.look_ups = look_ups.LookUps(recorder.cache, registry, start_again=self.start, end_listing=handle)
        self._gangs: GangTracker | None = None
        self.checkpoints: CheckpointKeeper | None = None

    def start(self, start: m.StartAttempt, waits: int = 0) -> None:
        # Neither half a gang nor a part of a batch could be returned.
        if start.members or start.joins_batch or not (start.task.inputs or start.task.cache):
            self._start(start, waits)
            return
        try:
            with StoppableWalks(self._must_stop):
                self._start(start, waits)
        except WalkStopped:  # amid its files, so it has not begun
            self.local_events.append(TasksReturned(start.slot, [start.task.id]))

    def preload(self, preload: m.Preload) -> None:
        task = preload.task
        work = self._recorder.outputs.work.paths(task, self._worker_of(preload.slot))
        setups = self._recorder.outputs.work.setups(self._worker_of(preload.slot))
        self._backend.send(preload.slot, PreloadRunner(StartTask(task, 1, task.demand.cpus, work=work, setups=setups)))

    def send(self, slot: int, order: WorkerOrder) -> None:
        """Sends an order on, unless it is for a gang, or for a task that has not been sent yet."""
        if not isinstance(order, CancelTask | PauseTask):
            self._backend.send(slot, order)
        elif self._gangs and (gang := self._gangs.by_id.get(order.id)):
            gang.on_order(order)
        elif self.look_ups and slot in self.look_ups.waiting:
            self.local_events.append(self.look_ups.give_up(slot))
        elif isinstance(order, CancelTask) and (away := self._away(slot)):
            attempt = error_attempt(self._queues[slot][order.id].attempt, order.reason, away.worker.name, slot)
            attempt.verdict = Verdict.CANCELLED
            self.local_events.append(AttemptFinished(order.id, attempt))
        else:
            self._backend.send(slot, order)

    def move_member(self, move: m.MoveMember) -> None:
        if self._gangs and (gang := self._gangs.by_id.get(move.id)):
            gang.move_member(move.rank, move.placement)

    def handle(self, event: BackendEvent) -> bool:
        """Handles an event if it is about one of these attempts, and says whether it was."""
        if self.checkpoints:
            if isinstance(event, CheckpointCopied):
                self.checkpoints.on_copied(event)
                return True
            if isinstance(event, AttemptFinished):
                self.checkpoints.on_packed(event.id, event.attempt.slot, event.checkpoint)
        if self._gangs and self._gangs.handle(event):
            return True
        if type(event) is AttemptFinished and (start := self._queues[event.attempt.slot].pop(event.id, None)):
            self._on_finished(start, event)
        elif isinstance(event, TasksReturned):
            self._on_returned(event)
        elif isinstance(event, HostProbed | ReadsChecked):
            if self.look_ups:
                self.look_ups.on_reply(event)
        else:
            return False
        return True

    def handle_local_event(self) -> None:
        event = self.local_events.popleft()
        if isinstance(event, AttemptFinished | TasksReturned):
            self.handle(event)
        elif isinstance(event, m.MemberLost | m.AttemptEnded):
            self._handle(event)
        else:
            self._on_finished(event.start, event.finished)

    def on_worker_lost(self, worker: Worker, cause: str, may_return: bool = False) -> list[float]:
        """Ends a worker's attempts as lost, unless they linger. Returns how long each of them has run.

        Even a prefetched one may have run, with its result still on the way.
        """
        reason = f"the worker {worker.name} {cause}"
        if self.look_ups:
            self.local_events += map(self.look_ups.give_up, self.look_ups.waiting.keys() & set(worker.slots))
        for _ in range(len(self.local_events)):
            self.handle_local_event()
        if self._gangs:
            self._gangs.on_worker_lost(worker, reason)
        starts = [start for slot in worker.slots for start in self._queues.get(slot, {}).values()]
        if self._lingering and may_return:
            self._lingering.on_lost(worker, cause, [*filter(self._lingering.may_linger, starts)])
            starts = [start for start in starts if not self._lingering.may_linger(start)]
        return self.end_as_lost(starts, reason)

    def end_as_lost(self, starts: list[m.StartAttempt], reason: str) -> list[float]:
        times = []
        for start in self.take(starts):
            name = self._worker_of(start.slot).name
            attempt = error_attempt(start.attempt, f"{reason}, and may have run it", name, start.slot, lost=True)
            if start.position in self.started_at:
                times.append(time.monotonic() - self.started_at[start.position])
                attempt = error_attempt(start.attempt, reason, name, start.slot, seconds=times[-1], lost=True)
            self._on_finished(start, AttemptFinished(start.task.id, attempt))
        return times

    def take(self, starts: list[m.StartAttempt]) -> list[m.StartAttempt]:
        """Takes those of a lost worker's attempts out of their slots that have not ended, and returns them."""
        return [start for start in starts if self._queues[start.slot].pop(start.task.id, None)]

    def _away(self, slot: int) -> AwayWorker | None:
        away = self._lingering and self._lingering.away.get(self._worker_of(slot).name)
        return away if away and slot in away.worker.slots and self._queues[slot] else None

    def _start(self, start: m.StartAttempt, waits: int) -> None:
        task = start.task
        recorder = self._recorder
        order = replace(_BLANK_ORDER, task=task, attempt=start.attempt, cpus=start.cpus, gpus=start.gpus)
        queue = self._queues[start.slot]
        if not start.members:
            queue[task.id] = start
        if start.device:
            order.device = start.device
        if start.batch:
            order.batch = start.batch
            order.joins_batch = start.joins_batch
        if task.command.work:
            order.work = recorder.outputs.work.paths(task, self._worker_of(start.slot))
            is_sole_owner = task.command.work.get(WORK) == task.id and not start.members
            order.empties_work = recorder.outputs.work.are_emptied and is_sole_owner
        if task.command.late or task.services:
            order.setups = recorder.outputs.work.setups(self._worker_of(start.slot))
        if (task.command.needs or task.command.gathers) and not start.joins_batch:
            order.needed = recorder.outputs.needed_by(task)
        if recorder.tracker.is_in_use and self._has_needs(start.position):
            recorder.tracker.files.before_task_with_needs()
        if task.cache and self.look_ups and self._is_left_to_cache(self.look_ups, start, order, waits):
            return
        if self._is_cluster and task.test and not start.joins_batch:  # it gets its parent's files
            order.task = replace(task, inputs=self._inputs_of_tests[root_id(task.id)])
        if order.observation or (self._is_cluster and self._worker_of(start.slot).gets_files):
            self._restarts.settle_observation(start, order, self._worker_of(start.slot))
        lingering = self._lingering
        is_returning = lingering and lingering.is_returning(start)  # its files count as they were when it began
        declared = {} if is_returning else recorder.tracker.before_attempt(start.position, task)
        if lingering:
            lingering.complete(start, order, declared)
        if task.command.late and CHECKPOINT in task.command.late:
            self.checkpoints = recorder.checkpoint_keeper(self._backend.send, self._warn)
            self.checkpoints.settle_place(task, lambda: (order.needed, recorder.tracker.state_of_inputs(task)))
        if not task.rerun and not task.max_reruns:  # a gang's `restarts` outranks `rerun`
            recorder.before_only_attempt(start, self._worker_of(start.slot).name)
        if start.members:
            self._gang_tracker().start(start, order)
        else:
            self._send_to_slot(start.slot, order)
        if len(queue) <= 1:
            self._on_started(start)

    def _send_to_slot(self, slot: int, order: WorkerOrder) -> None:
        """Sends an order for a plain task, or for a gang's member."""
        if self.checkpoints and type(order) is StartTask and CHECKPOINT in order.task.command.late:
            is_first_rank = order.gang_values.get(f"{GANG_PREFIX}rank", b"0") == b"0"
            gang = self._gangs and self._gangs.by_id.get(order.task.id)
            is_direct = all(worker.shares_store for worker in (gang.workers if gang else [self._worker_of(slot)]))
            order.checkpoint = self.checkpoints.for_attempt(order.task, slot, is_direct, is_first_rank)
        self._backend.send(slot, order)

    def _is_left_to_cache(self, look_ups: LookUps, start: m.StartAttempt, order: StartTask, waits: int) -> bool:
        """Looks a task up, and says whether it is a hit or that is yet to be seen."""
        if start.attempt > 1 or start.is_pinned or start.position in self._restarts.unobserved:
            return False
        if hit := look_ups.of_task(start, order, waits):
            self.local_events.append(AttemptFinished(start.task.id, hit))
        return bool(hit) or start.slot in look_ups.waiting

    def _gang_tracker(self) -> GangTracker:
        if not self._gangs:
            from covey.gang.attempt import GangTracker

            self._gangs = GangTracker(self._send_to_slot, self._worker_of, self._interface, self.local_events.append)
        return self._gangs

    def _on_started(self, start: m.StartAttempt) -> None:
        if start.position not in self.started_at:
            self.started_at[start.position] = time.monotonic()
            self._emit(AttemptStarted(start.task.id, start.attempt, start.slot))

    def _on_finished(self, start: m.StartAttempt, finished: AttemptFinished) -> None:
        queue = self._queues[start.slot]
        had_prefetched = bool(queue)
        self.started_at.pop(start.position, None)
        self._clock.correct(finished.attempt)
        if self.checkpoints:
            self.checkpoints.on_attempt_ended(start.task, finished.attempt)
        if finished.is_adopted:  # the read sets that it refers to may have gone to an earlier coordinator
            finished.attempt.reads = ""
            finished.host_parts = None
        if finished.observed:
            self._recorder.on_observed(start.task, finished.observed)
        returned = self._restarts.discard(start.position, finished) if finished.observed else None
        if not returned and start.task.runner and not start.task.test and start.task.rerun and len(self._workers) > 1:
            returned = self._restarts.relist(start.position, finished)
        if returned:
            self._handle(returned)
        else:
            self._end_attempt(start, finished)
        if had_prefetched and queue:
            self._on_started(next(iter(queue.values())))

    def _end_attempt(self, start: m.StartAttempt, finished: AttemptFinished) -> None:
        task = start.task
        if self._restarts.unobserved or self._restarts.missed or self._restarts.relisted:
            self._restarts.add_notes(start.position, finished.attempt)
        if task.test and task.test.outcome and not finished.attempt.lost:
            self._credit_listing(task.id, finished.attempt)
        if task.cache and not finished.attempt.cached:  # its files are read once more
            with StoppableWalks(self._must_stop):
                event = self._recorder.on_attempt(start, finished, self._worker_of)
        else:
            event = self._recorder.on_attempt(start, finished, self._worker_of)
        if task.runner and not task.test:
            self._inputs_of_tests[task.id] = task.inputs
            self._listed_on[task.id] = finished.attempt.worker
        if event.children and task.runner and self.look_ups:
            self.look_ups.of_tests(start, event)
        else:
            self._handle(event)

    def _credit_listing(self, id: str, attempt: Attempt) -> None:
        """Gives a result that a listing has decided to that listing's worker, on which it may depend."""
        attempt.worker = self._listed_on[root_id(id)]
        if attempt.verdict is Verdict.SKIP and len(self._workers) > 1 and "import" in attempt.reason:
            attempt.notes.append(
                f"it was skipped on {attempt.worker}, which listed the tests; no other worker tried it"
            )

    def _on_returned(self, returned: TasksReturned) -> None:
        queue = self._queues[returned.slot]
        for start in [queue.pop(id) for id in returned.ids if id in queue]:
            self.started_at.pop(start.position, None)
            self._handle(m.TaskReturned(start.position))
