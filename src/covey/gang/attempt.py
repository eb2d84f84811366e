"""Runs one attempt of each gang. Its members start as plain tasks, so no backend knows of gangs."""

import enum
import time
from collections.abc import Callable

from msgspec import Struct

from covey.backends.backend import BackendEvent
from covey.gang.membership import GangMembership
from covey.gang.verdict import fatal_signal, has_crashed, has_ended_normally, merge_attempts, name_of, skips_by_status
from covey.model.attempt import Attempt, Contents, MemberAttempt, error_attempt
from covey.model.errors import RunError
from covey.model.verdict import Verdict
from covey.model.worker import Worker
from covey.protocol.slot import AttemptFinished, CancelTask, PauseTask, StartTask, TasksReturned
from covey.protocol.worker import PortsReserved, ReleasePorts, ReservePorts, WorkerOrder
from covey.scheduler import messages as m


class MemberState(enum.Enum):
    """Where one member of a gang is within an attempt."""

    WAITING_ON_PORTS = enum.auto()
    READY = enum.auto()  # it starts as soon as the gang is not paused
    RUNNING = enum.auto()
    WAITING_ON_SLOT = enum.auto()  # its worker was lost, and the scheduler looks for another
    ENDED = enum.auto()


class GangFinished(Struct):
    """The end of a gang's attempt, with its members' attempts merged into one."""

    start: m.StartAttempt
    finished: AttemptFinished


class GangTracker(Struct):
    """Tracks the running gangs. It gives each one's end and lost members to `post`, which must only queue them."""

    send: Callable[[int, WorkerOrder], None]
    worker_of: Callable[[int], Worker]  # by slot
    interface: str
    post: Callable[[m.MemberLost | GangFinished], object]
    by_id: dict[str, "GangAttempt"] = {}
    by_slot: dict[int, tuple["GangAttempt", int]] = {}  # with the member's rank
    crashed: set[str] = set()  # the gangs that were started again after a member's crash

    def start(self, start: m.StartAttempt, order: StartTask) -> None:
        """Starts a gang, whose members' orders are made from `order`."""
        workers = [self.worker_of(member.slot) for member in start.members]
        try:
            self.by_id[start.task.id] = GangAttempt(self, start, order, workers)
        except RunError as error:
            attempt = error_attempt(start.attempt, str(error), workers[0].name, start.slot)
            self.post(GangFinished(start, AttemptFinished(start.task.id, attempt)))

    def handle(self, event: BackendEvent) -> bool:
        """Handles an event if it is about a member, and says whether it was."""
        if not isinstance(event, AttemptFinished | TasksReturned | PortsReserved):
            return False
        slot = event.attempt.slot if isinstance(event, AttemptFinished) else event.slot
        if slot not in self.by_slot:
            return False
        gang, rank = self.by_slot[slot]
        if isinstance(event, AttemptFinished):
            gang.on_finished(rank, event)
        elif isinstance(event, PortsReserved):
            gang.on_ports_reserved(event)
        elif event.ids:
            gang.on_returned(rank)
        return True

    def on_worker_lost(self, worker: Worker, reason: str) -> None:
        for gang in list(self.by_id.values()):
            gang.on_worker_lost(worker, reason)


class GangAttempt:
    """The state machine of one gang's attempt: its ports, its members, their recovery, and their end."""

    def __init__(self, tracker: GangTracker, start: m.StartAttempt, order: StartTask, workers: list[Worker]) -> None:
        assert start.task.gang
        self._tracker = tracker
        self._start = start
        self._task = start.task
        self._gang = start.task.gang
        self._members = GangMembership(start, order, workers, tracker.interface)
        self._states = [MemberState.WAITING_ON_PORTS] * len(workers)
        self._started = [time.time()] * len(workers)
        self._restarts = [start.losses] * len(workers)
        self._recoveries = start.losses
        self._ended: list[MemberAttempt] = []
        self._contents: Contents = {}
        self._is_paused = False
        self._is_stopping = False
        self._helpers_cancel: CancelTask | None = None  # set once it is stopping because all but its helpers have ended
        self._stop_reason = ""
        tracker.by_slot |= {member.slot: (self, rank) for rank, member in enumerate(start.members)}
        tracker.send(start.slot, ReservePorts(self._members.id, self._members.host, self._gang.port))

    @property
    def workers(self) -> list[Worker]:
        return self._members.workers

    def on_ports_reserved(self, reply: PortsReserved) -> None:
        if self._states[0] is not MemberState.WAITING_ON_PORTS or reply.gang != self._members.id:
            return
        if reply.problem:
            self._end_member(0, self._error_attempt(0, reply.problem))
        else:
            self._members.ports = reply.ports
            self._states = [MemberState.READY] * len(self._states)
        self._advance()

    def on_order(self, order: CancelTask | PauseTask) -> None:
        if isinstance(order, CancelTask):
            self._stop_reason = self._stop_reason or order.reason
            self._stop_all(order.reason, order.at_once)
        else:
            self._is_paused = order.paused
            self._send_to_running(order)
        self._advance()

    def on_returned(self, rank: int) -> None:
        """Takes back a member that has not started, since its files had not come yet."""
        self._states[rank] = MemberState.READY
        self._advance()

    def on_finished(self, rank: int, finished: AttemptFinished) -> None:
        self._contents |= finished.contents
        self._end_member(rank, finished.attempt)
        self._advance()

    def on_worker_lost(self, worker: Worker, reason: str) -> None:
        for rank, own in enumerate(self._members.workers):
            if own is worker and self._states[rank] not in (MemberState.ENDED, MemberState.WAITING_ON_SLOT):
                self._end_member(rank, self._error_attempt(rank, reason, lost=True))
        self._advance()

    def move_member(self, rank: int, placement: m.MemberPlacement | None) -> None:
        if self._states[rank] is not MemberState.WAITING_ON_SLOT:
            return
        try:
            if not placement:
                raise RunError("no worker has room for it")
            del self._tracker.by_slot[self._members.placements[rank].slot]
            self._tracker.by_slot[placement.slot] = self, rank
            self._states[rank] = MemberState.READY
            self._members.move(rank, placement, self._tracker.worker_of(placement.slot))
        except RunError:  # so the whole gang starts again
            self._states[rank] = MemberState.ENDED
            self._latest(rank).is_last = True
            self._stop_all(f"rank {rank} was lost")
        self._advance()

    def _end_member(self, rank: int, attempt: Attempt) -> None:
        """Records a member's end. If it has failed, the member starts again or the gang stops."""
        had_ports = self._states[rank] is not MemberState.WAITING_ON_PORTS
        self._states[rank] = MemberState.ENDED
        was_stopped = self._is_stopping and attempt.verdict is Verdict.CANCELLED
        member = MemberAttempt(rank, self._members.role_of(rank), attempt, was_stopped)
        self._ended.append(member)
        if self._is_stopping or not attempt.verdict.red or has_ended_normally(attempt):
            return
        is_dead = attempt.lost or fatal_signal(self._task, attempt)
        # Rank 0's address is what the others know, so it cannot move alone.
        can_restart = had_ports and self._gang.recovers_members and not (attempt.lost and rank == 0)
        if not (is_dead and can_restart and self._recoveries < (self._gang.restarts or 0)):
            self._stop_all(f"stopped after {name_of(member)}")
            return
        self._recoveries += 1
        self._restarts[rank] += 1
        self._states[rank] = MemberState.WAITING_ON_SLOT if attempt.lost else MemberState.READY
        if attempt.lost:
            self._tracker.post(m.MemberLost(self._start.position, rank))
        self._note_crash(attempt)
        attempt.lost = True
        attempt.notes.append(f"started again after: {attempt.reason}")
        member.is_last = False

    def _advance(self) -> None:
        """Starts the members that are ready, and finishes the gang once all have ended."""
        if self._task.id not in self._tracker.by_id:
            return
        living = [rank for rank, state in enumerate(self._states) if state is not MemberState.ENDED]
        if not self._is_stopping and all(map(self._members.is_helper, living)):
            self._stop_helpers()
        for rank in living:
            state = self._states[rank]
            is_late_helper = self._helpers_cancel and not (self._stop_reason or self._restarts[rank])
            if state is MemberState.READY and (is_late_helper or not self._is_stopping):
                if not self._is_paused:
                    self._start_member(rank)
            elif self._is_stopping and state is MemberState.WAITING_ON_SLOT:
                self._states[rank] = MemberState.ENDED
                self._latest(rank).is_last = not self._members.is_helper(rank)
            elif self._is_stopping and state is not MemberState.RUNNING:
                attempt = self._error_attempt(rank, "never started")
                attempt.verdict = Verdict.CANCELLED
                self._end_member(rank, attempt)
        if all(state is MemberState.ENDED for state in self._states):
            self._finish()

    def _start_member(self, rank: int) -> None:
        order = self._members.order(rank, self._restarts[rank])
        # A helper whose files came late still runs for a moment, to show that it can start.
        order.cancel = self._helpers_cancel
        self._states[rank] = MemberState.RUNNING
        self._started[rank] = time.time()
        self._tracker.send(self._members.placements[rank].slot, order)

    def _stop_helpers(self) -> None:
        has_skipped = any(skips_by_status(member.attempt) for member in self._ended)  # then they may have had no work
        reason = "stopped, since the others have ended"
        self._helpers_cancel = CancelTask(self._task.id, reason, is_normal_end=not has_skipped)
        self._send_to_running(self._helpers_cancel)
        self._is_stopping = True

    def _stop_all(self, reason: str, at_once: bool = False) -> None:
        if at_once or not self._is_stopping:
            self._send_to_running(CancelTask(self._task.id, reason, at_once))
        self._is_stopping = True

    def _send_to_running(self, order: CancelTask | PauseTask) -> None:
        for placement, state in zip(self._members.placements, self._states, strict=True):
            if state is MemberState.RUNNING:
                self._tracker.send(placement.slot, order)

    def _finish(self) -> None:
        tracker = self._tracker
        task = self._task
        del tracker.by_id[task.id]
        for placement in self._members.placements:
            tracker.by_slot.pop(placement.slot, None)
        tracker.send(self._start.slot, ReleasePorts())
        if len({worker.host for worker in self._members.workers}) == 1:  # then their clocks agree
            self._ended.sort(key=lambda member: member.attempt.started + member.attempt.seconds)
        whole = merge_attempts(task, self._ended, self._members.lead, self._contents, self._stop_reason)
        deciding = whole.members[0].attempt
        may_restart = not self._gang.recovers_members and self._start.losses < (self._gang.restarts or 0)
        if may_restart and fatal_signal(task, deciding):
            self._note_crash(deciding)
            whole.verdict = deciding.verdict
            whole.lost = True
        if whole.verdict is Verdict.PASS and task.id in tracker.crashed:
            whole.verdict = Verdict.FLAKY
            whole.reason = "passed after a member had crashed and was started again"
        tracker.post(GangFinished(self._start, AttemptFinished(task.id, whole, self._contents)))

    def _note_crash(self, attempt: Attempt) -> None:
        if has_crashed(self._task, attempt):
            self._tracker.crashed.add(self._task.id)

    def _latest(self, rank: int) -> MemberAttempt:
        return next(member for member in reversed(self._ended) if member.rank == rank)

    def _error_attempt(self, rank: int, reason: str, lost: bool = False) -> Attempt:
        worker = self._members.workers[rank].name
        slot = self._members.placements[rank].slot
        seconds = max(0.0, time.time() - self._started[rank])
        return error_attempt(self._start.attempt, reason, worker, slot, seconds=seconds, lost=lost)
