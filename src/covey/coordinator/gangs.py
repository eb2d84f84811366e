"""Sees each gang through one attempt: its port, its members, their recovery, and their end."""

import time
from collections.abc import Callable

from covey.backends.backend import Backend, News
from covey.coordinator import gang_verdict
from covey.coordinator.membership import HELPER_SECONDS, Membership
from covey.coordinator.roster import Roster
from covey.dispatch import messages as m
from covey.model.attempt import Attempt, Contents, Member
from covey.model.errors import RunError
from covey.model.verdict import Verdict
from covey.model.worker import Worker
from covey.runner import messages as orders

_MEETING, _DUE, _RUNNING, _UNSEATED, _OVER = range(5)
_OTHERS_ENDED = "stopped, since the others have ended"


class Gangs:
    def __init__(
        self,
        backend: Backend,
        roster: Roster,
        interface: str,
        tell: Callable[[m.SeatLost | tuple[m.Start, orders.Ended]], object],
    ) -> None:
        """`tell` gets facts for the dispatcher, and each attempt's end. It must not call back at once."""
        self.backend, self.roster, self.interface, self.tell = backend, roster, interface, tell
        self.by_id: dict[str, _Attempt] = {}
        self.by_slot: dict[int, tuple[_Attempt, int]] = {}
        self.crashed: set[str] = set()

    def start(self, step: m.Start, base: orders.Start) -> None:
        workers = [self.roster.worker_of(seat.slot) for seat in step.seats]
        try:
            self.by_id[step.task.id] = _Attempt(self, step, base, workers)
        except RunError as error:
            attempt = Attempt(step.attempt, Verdict.ERROR, str(error), workers[0].name, step.slot, time.time())
            self.tell((step, orders.Ended(step.task.id, attempt)))

    def takes(self, news: News) -> bool:
        """Whether it is about a member, and so dealt with."""
        if isinstance(news, orders.Ended) and (found := self.by_slot.get(news.attempt.slot)):
            found[0].on_ended(found[1], news)
        elif isinstance(news, orders.Returned) and (found := self.by_slot.get(news.slot)):
            if news.ids:
                found[0].on_returned(found[1])
        elif isinstance(news, orders.Met) and (found := self.by_slot.get(news.slot)):
            found[0].on_met(news)
        else:
            return False
        return True

    def on_lost(self, worker: Worker, reason: str) -> None:
        for gang in list(self.by_id.values()):
            gang.on_lost(worker, reason)


class _Attempt:
    def __init__(self, gangs: Gangs, step: m.Start, base: orders.Start, workers: list[Worker]) -> None:
        assert step.task.gang
        self._gangs, self._step, self._base, self._task, self._gang = gangs, step, base, step.task, step.task.gang
        self._who, self._send = Membership(step, self._gang, workers, gangs.interface), gangs.backend.send
        self._states, self._restarts = [_MEETING] * len(workers), [step.losses] * len(workers)
        self._recoveries, self._ports = step.losses, list[int]()
        self._members: list[Member] = []
        self._contents: Contents = {}
        self._is_frozen = self._is_ending = False
        self._is_complete = False
        """Whether it is ending because all but its helpers have."""
        self._tried_helpers: set[int] = set()
        self._stop_reason = ""
        self._since = [time.time()] * len(workers)
        gangs.by_slot |= {seat.slot: (self, rank) for rank, seat in enumerate(step.seats)}
        self._send(step.slot, orders.Meet(step.slot, self._who.id, self._who.host, self._gang.port))

    def on_met(self, met: orders.Met) -> None:
        if self._states[0] != _MEETING or met.gang != self._who.id:
            return
        if met.problem:
            self._end(0, self._stand_in(0, Verdict.ERROR, met.problem))
        else:
            self._ports, self._states = met.ports, [_DUE] * len(self._states)
        self._advance()

    def steer(self, order: orders.Cancel | orders.Pause) -> None:
        if isinstance(order, orders.Cancel):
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

    def on_ended(self, rank: int, ended: orders.Ended) -> None:
        self._contents |= ended.contents
        self._end(rank, ended.attempt)
        self._advance()

    def on_lost(self, worker: Worker, reason: str) -> None:
        ranks = [rank for rank, own in enumerate(self._who.workers) if own is worker]
        for rank in ranks:
            if self._states[rank] not in (_OVER, _UNSEATED):
                self._end(rank, self._stand_in(rank, Verdict.ERROR, reason, lost=True))
        self._advance()

    def reseat(self, rank: int, seat: m.Seat | None) -> None:
        if self._states[rank] != _UNSEATED:
            return
        try:
            if not seat:
                raise RunError("no worker has room for it")
            del self._gangs.by_slot[self._who.seats[rank].slot]
            self._gangs.by_slot[seat.slot], self._states[rank] = (self, rank), _DUE
            self._who.reseat(rank, seat, self._gangs.roster.worker_of(seat.slot))
        except RunError:  # so the whole gang starts again
            self._states[rank], self._last_of(rank).is_last = _OVER, True
            self._stop_all(f"rank {rank} was lost")
        self._advance()

    def _end(self, rank: int, attempt: Attempt) -> None:
        was_running, self._states[rank] = self._states[rank] != _MEETING, _OVER
        if rank in self._tried_helpers and attempt.verdict is Verdict.TIMEOUT:
            attempt.verdict = Verdict.CANCELLED
            attempt.reason = _OTHERS_ENDED
        was_stopped = self._is_ending and attempt.verdict is Verdict.CANCELLED
        self._members.append(member := Member(rank, self._who.ranks[rank][0], attempt, was_stopped))
        if self._is_ending or not attempt.verdict.red or gang_verdict.has_done_its_part(attempt):
            return
        is_dead = attempt.lost or gang_verdict.fatal_signal(self._task, attempt)
        # Rank 0's address is what the others know, so it cannot move alone.
        can_return = was_running and self._gang.recovers_members and not (attempt.lost and rank == 0)
        if not (is_dead and can_return and self._recoveries < (self._gang.restarts or 0)):
            self._stop_all(f"stopped after {gang_verdict.name_of(member)}")
            return
        self._recoveries += 1
        self._restarts[rank] += 1
        self._states[rank] = _UNSEATED if attempt.lost else _DUE
        if attempt.lost:
            self._gangs.tell(m.SeatLost(self._step.position, rank))
        self._note_crash(attempt)
        attempt.lost, member.is_last = True, False
        attempt.notes.append(f"started again after: {attempt.reason}")

    def _advance(self) -> None:
        """Starts those that are due, and ends the gang once it is over."""
        states, helpers = self._states, self._gang.helpers
        if self._task.id not in self._gangs.by_id:
            return
        if not self._is_ending and all(
            s == _OVER or role in helpers for s, (role, _) in zip(states, self._who.ranks, strict=True)
        ):
            self._stop_all(_OTHERS_ENDED)
            self._is_complete = True
        for rank, state in enumerate(states):
            if self._is_ending and state == _UNSEATED:
                states[rank], self._last_of(rank).is_last = _OVER, self._last_of(rank).role not in helpers
            elif self._is_complete and state == _DUE and not (self._stop_reason or self._restarts[rank]):
                if not self._is_frozen:
                    self._try_helper(rank)
            elif self._is_ending and state in (_MEETING, _DUE):
                self._end(rank, self._stand_in(rank, Verdict.CANCELLED, "never started"))
            elif state == _DUE and not self._is_frozen:
                states[rank], self._since[rank] = _RUNNING, time.time()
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
            self._to_those_running(orders.Cancel(self._task.id, reason, at_once))
        self._is_ending = True

    def _to_those_running(self, order: orders.Cancel | orders.Pause) -> None:
        for seat, state in zip(self._who.seats, self._states, strict=True):
            if state == _RUNNING:
                self._send(seat.slot, order)

    def _conclude(self) -> None:
        gangs, task, members = self._gangs, self._task, self._members
        del gangs.by_id[task.id]
        for seat in self._who.seats:
            gangs.by_slot.pop(seat.slot, None)
        self._send(self._step.slot, orders.Meet(self._step.slot))
        if len({worker.host for worker in self._who.workers}) == 1:  # then their clocks agree
            members.sort(key=lambda member: member.attempt.started + member.attempt.seconds)
        whole = gang_verdict.merged(task, members, self._who.lead, self._contents, self._stop_reason)
        first, restarts = whole.members[0].attempt, self._gang.restarts or 0
        if gang_verdict.fatal_signal(task, first) and not self._gang.recovers_members and self._step.losses < restarts:
            self._note_crash(first)
            whole.verdict, whole.lost = first.verdict, True
        if whole.verdict is Verdict.PASS and task.id in gangs.crashed:
            whole.verdict, whole.reason = Verdict.FLAKY, "passed after a member had crashed and was started again"
        gangs.tell((self._step, orders.Ended(task.id, whole, self._contents)))

    def _note_crash(self, attempt: Attempt) -> None:
        if gang_verdict.has_crashed(self._task, attempt):
            self._gangs.crashed.add(self._task.id)

    def _last_of(self, rank: int) -> Member:
        return next(member for member in reversed(self._members) if member.rank == rank)

    def _stand_in(self, rank: int, verdict: Verdict, reason: str, lost: bool = False) -> Attempt:
        worker, slot, since = self._who.workers[rank].name, self._who.seats[rank].slot, self._since[rank]
        return Attempt(
            self._step.attempt, verdict, reason, worker, slot, since, max(0.0, time.time() - since), lost=lost
        )
