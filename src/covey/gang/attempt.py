"""Sees each gang through one attempt: its port, its members, their recovery, and their end."""

import time
from collections.abc import Callable

from covey.backends.backend import Backend, BackendEvent
from covey.gang import verdict
from covey.gang.membership import HELPER_SECONDS, Membership
from covey.model.attempt import Attempt, Contents, MemberAttempt
from covey.model.errors import RunError
from covey.model.verdict import Verdict
from covey.model.worker import Worker
from covey.protocol.slot import AttemptFinished, CancelTask, PauseTask, StartTask, TasksReturned
from covey.protocol.worker import PortsReserved, ReservePorts
from covey.scheduler import messages as m

_MEETING, _DUE, _RUNNING, _UNSEATED, _OVER = range(5)
_OTHERS_ENDED = "stopped, since the others have ended"


class GangTracker:
    def __init__(
        self,
        backend: Backend,
        worker_of: Callable[[int], Worker],
        interface: str,
        tell: Callable[[m.MemberLost | tuple[m.StartAttempt, AttemptFinished]], object],
    ) -> None:
        """`tell` gets facts for the dispatcher, and each attempt's end. It must not call back at once."""
        self.backend = backend
        self.worker_of = worker_of
        self.interface = interface
        self.tell = tell
        self.by_id: dict[str, GangAttempt] = {}
        self.by_slot: dict[int, tuple[GangAttempt, int]] = {}
        self.crashed: set[str] = set()

    def start(self, step: m.StartAttempt, base: StartTask) -> None:
        workers = [self.worker_of(seat.slot) for seat in step.seats]
        try:
            self.by_id[step.task.id] = GangAttempt(self, step, base, workers)
        except RunError as error:
            attempt = Attempt(step.attempt, Verdict.ERROR, str(error), workers[0].name, step.slot, time.time())
            self.tell((step, AttemptFinished(step.task.id, attempt)))

    def takes(self, news: BackendEvent) -> bool:
        """Whether it is about a member, and so dealt with."""
        if isinstance(news, AttemptFinished) and (found := self.by_slot.get(news.attempt.slot)):
            found[0].on_ended(found[1], news)
        elif isinstance(news, TasksReturned) and (found := self.by_slot.get(news.slot)):
            if news.ids:
                found[0].on_returned(found[1])
        elif isinstance(news, PortsReserved) and (found := self.by_slot.get(news.slot)):
            found[0].on_met(news)
        else:
            return False
        return True

    def on_lost(self, worker: Worker, reason: str) -> None:
        for gang in list(self.by_id.values()):
            gang.on_lost(worker, reason)


class GangAttempt:
    def __init__(self, gangs: GangTracker, step: m.StartAttempt, base: StartTask, workers: list[Worker]) -> None:
        assert step.task.gang
        self._gangs = gangs
        self._step = step
        self._base = base
        self._task = step.task
        self._gang = step.task.gang
        self._who = Membership(step, self._gang, workers, gangs.interface)
        self._send = gangs.backend.send
        self._states = [_MEETING] * len(workers)
        self._restarts = [step.losses] * len(workers)
        self._recoveries = step.losses
        self._ports = list[int]()
        self._members: list[MemberAttempt] = []
        self._contents: Contents = {}
        self._is_frozen = self._is_ending = False
        self._is_complete = False
        """Whether it is ending because all but its helpers have."""
        self._tried_helpers: set[int] = set()
        self._stop_reason = ""
        self._since = [time.time()] * len(workers)
        gangs.by_slot |= {seat.slot: (self, rank) for rank, seat in enumerate(step.seats)}
        self._send(step.slot, ReservePorts(step.slot, self._who.id, self._who.host, self._gang.port))

    def on_met(self, met: PortsReserved) -> None:
        if self._states[0] != _MEETING or met.gang != self._who.id:
            return
        if met.problem:
            self._end(0, self._stand_in(0, Verdict.ERROR, met.problem))
        else:
            self._ports = met.ports
            self._states = [_DUE] * len(self._states)
        self._advance()

    def steer(self, order: CancelTask | PauseTask) -> None:
        if isinstance(order, CancelTask):
            self._stop_reason = self._stop_reason or order.reason
            self._stop_all(order.reason, order.at_once)
        else:
            self._is_frozen = order.paused
            self._to_those_running(order)
        self._advance()

    def on_returned(self, rank: int) -> None:
        """Its files had not come yet."""
        self._states[rank] = _DUE
        self._advance()

    def on_ended(self, rank: int, ended: AttemptFinished) -> None:
        self._contents |= ended.contents
        self._end(rank, ended.attempt)
        self._advance()

    def on_lost(self, worker: Worker, reason: str) -> None:
        ranks = [rank for rank, own in enumerate(self._who.workers) if own is worker]
        for rank in ranks:
            if self._states[rank] not in (_OVER, _UNSEATED):
                self._end(rank, self._stand_in(rank, Verdict.ERROR, reason, lost=True))
        self._advance()

    def reseat(self, rank: int, seat: m.MemberPlacement | None) -> None:
        if self._states[rank] != _UNSEATED:
            return
        try:
            if not seat:
                raise RunError("no worker has room for it")
            del self._gangs.by_slot[self._who.seats[rank].slot]
            self._gangs.by_slot[seat.slot] = (self, rank)
            self._states[rank] = _DUE
            self._who.reseat(rank, seat, self._gangs.worker_of(seat.slot))
        except RunError:  # so the whole gang starts again
            self._states[rank] = _OVER
            self._last_of(rank).is_last = True
            self._stop_all(f"rank {rank} was lost")
        self._advance()

    def _end(self, rank: int, attempt: Attempt) -> None:
        was_running = self._states[rank] != _MEETING
        self._states[rank] = _OVER
        if rank in self._tried_helpers and attempt.verdict is Verdict.TIMEOUT:
            attempt.verdict = Verdict.CANCELLED
            attempt.reason = _OTHERS_ENDED
        was_stopped = self._is_ending and attempt.verdict is Verdict.CANCELLED
        self._members.append(member := MemberAttempt(rank, self._who.ranks[rank][0], attempt, was_stopped))
        if self._is_ending or not attempt.verdict.red or verdict.has_done_its_part(attempt):
            return
        is_dead = attempt.lost or verdict.fatal_signal(self._task, attempt)
        # Rank 0's address is what the others know, so it cannot move alone.
        can_return = was_running and self._gang.recovers_members and not (attempt.lost and rank == 0)
        if not (is_dead and can_return and self._recoveries < (self._gang.restarts or 0)):
            self._stop_all(f"stopped after {verdict.name_of(member)}")
            return
        self._recoveries += 1
        self._restarts[rank] += 1
        self._states[rank] = _UNSEATED if attempt.lost else _DUE
        if attempt.lost:
            self._gangs.tell(m.MemberLost(self._step.position, rank))
        self._note_crash(attempt)
        attempt.lost = True
        member.is_last = False
        attempt.notes.append(f"started again after: {attempt.reason}")

    def _advance(self) -> None:
        """Starts those that are due, and ends the gang once it is over."""
        states = self._states
        helpers = self._gang.helpers
        if self._task.id not in self._gangs.by_id:
            return
        if not self._is_ending and all(
            s == _OVER or role in helpers for s, (role, _) in zip(states, self._who.ranks, strict=True)
        ):
            self._stop_all(_OTHERS_ENDED)
            self._is_complete = True
        for rank, state in enumerate(states):
            if self._is_ending and state == _UNSEATED:
                states[rank] = _OVER
                self._last_of(rank).is_last = self._last_of(rank).role not in helpers
            elif self._is_complete and state == _DUE and not (self._stop_reason or self._restarts[rank]):
                if not self._is_frozen:
                    self._try_helper(rank)
            elif self._is_ending and state in (_MEETING, _DUE):
                self._end(rank, self._stand_in(rank, Verdict.CANCELLED, "never started"))
            elif state == _DUE and not self._is_frozen:
                states[rank] = _RUNNING
                self._since[rank] = time.time()
                self._send(
                    self._who.seats[rank].slot, self._who.order(rank, self._ports, self._restarts[rank], self._base)
                )
        if all(state == _OVER for state in states):
            self._conclude()

    def _try_helper(self, rank: int) -> None:
        """Runs for a moment a helper whose files came only after the others had ended, to see that it can start."""
        order = self._who.order(rank, self._ports, 0, self._base)
        order.task.timeout = HELPER_SECONDS
        self._states[rank] = _RUNNING
        self._tried_helpers.add(rank)
        self._send(self._who.seats[rank].slot, order)

    def _stop_all(self, reason: str, at_once: bool = False) -> None:
        if at_once or not self._is_ending:
            self._to_those_running(CancelTask(self._task.id, reason, at_once))
        self._is_ending = True

    def _to_those_running(self, order: CancelTask | PauseTask) -> None:
        for seat, state in zip(self._who.seats, self._states, strict=True):
            if state == _RUNNING:
                self._send(seat.slot, order)

    def _conclude(self) -> None:
        gangs = self._gangs
        task = self._task
        members = self._members
        del gangs.by_id[task.id]
        for seat in self._who.seats:
            gangs.by_slot.pop(seat.slot, None)
        self._send(self._step.slot, ReservePorts(self._step.slot))
        if len({worker.host for worker in self._who.workers}) == 1:  # then their clocks agree
            members.sort(key=lambda member: member.attempt.started + member.attempt.seconds)
        whole = verdict.merged(task, members, self._who.lead, self._contents, self._stop_reason)
        first = whole.members[0].attempt
        restarts = self._gang.restarts or 0
        if verdict.fatal_signal(task, first) and not self._gang.recovers_members and self._step.losses < restarts:
            self._note_crash(first)
            whole.verdict = first.verdict
            whole.lost = True
        if whole.verdict is Verdict.PASS and task.id in gangs.crashed:
            whole.verdict = Verdict.FLAKY
            whole.reason = "passed after a member had crashed and was started again"
        gangs.tell((self._step, AttemptFinished(task.id, whole, self._contents)))

    def _note_crash(self, attempt: Attempt) -> None:
        if verdict.has_crashed(self._task, attempt):
            self._gangs.crashed.add(self._task.id)

    def _last_of(self, rank: int) -> MemberAttempt:
        return next(member for member in reversed(self._members) if member.rank == rank)

    def _stand_in(self, rank: int, verdict: Verdict, reason: str, lost: bool = False) -> Attempt:
        worker = self._who.workers[rank].name
        slot = self._who.seats[rank].slot
        since = self._since[rank]
        return Attempt(
            self._step.attempt, verdict, reason, worker, slot, since, max(0.0, time.time() - since), lost=lost
        )
