"""Takes one fact at a time, and answers with what is to be done about it."""

import heapq

from covey.dispatch import messages as m
from covey.dispatch.board import Board, Job
from covey.dispatch.claims import Allotted, Claim
from covey.dispatch.fleet import Fleet
from covey.dispatch.ledger import Ledger
from covey.dispatch.lending import lend
from covey.dispatch.pool import Grant
from covey.dispatch.probation import Probation
from covey.dispatch.starter import START_COST, Starter
from covey.dispatch.view import View
from covey.model.events import RunPaused, RunUnpaused, WorkerLeft
from covey.model.verdict import Verdict


class Dispatcher:
    def __init__(self, assignment: m.Assignment, shares_workers: bool = False, most_cpus: int | None = None) -> None:
        """One that shares its workers gets no more of one that it has `most_cpus` of."""
        self.has_more = False
        """Whether it wants to be nudged."""
        self._is_open = self._is_closed = False
        board, fleet = self._board, self._fleet = Board(assignment), Fleet()
        self._ledger = Ledger(board)
        self._starter = Starter(board, fleet, self._ledger)
        self._probation = Probation(board, fleet, self._ledger.settle, self._set_aside)
        self._tenancy = None
        if shares_workers:
            from covey.dispatch.tenancy import Tenancy

            self._tenancy = Tenancy(board, fleet, most_cpus)

    def handle(self, fact: m.Fact) -> list[m.Instruction]:
        out: list[m.Instruction] = []
        if self._is_closed:
            return out
        self._ledger.out, board, fleet, starter, tenancy = out, self._board, self._fleet, self._starter, self._tenancy
        brisk, pace = None, 0.0
        if type(fact) is m.AttemptEnded:
            brisk, pace = self._on_attempt(fact), fact.attempt.seconds
        else:
            self._on_other(fact)
            if not self._is_open:
                return out
        self.has_more = False
        fleet.forget_reservations()
        if board.unseated:
            starter.reseat()
        if not (board.paused or board.suspended):
            self.has_more = starter.fill()
            if brisk is not None and not board.max_failures:  # a line would run on past the limit
                starter.line_up(brisk, pace)
            if tenancy:
                self.has_more |= starter.look_ahead()
        if not board.running and (board.stop_reason or not board.unfinished):
            self._is_closed, self.has_more = True, False
            return [*out, m.Close(board.stop_reason)]
        if fleet.berths:
            if tenancy:
                tenancy.pass_devices_on()
            out += lend(fleet, board)
        if starter.lines and not self.has_more and fleet.has_room():
            starter.recall_for_idle_slots()
        return out

    def claim(self) -> Claim | None:
        """What to tell the arbiter, once the facts at hand are dealt with."""
        return self._tenancy.claim() if self._tenancy and self._is_open and not self._is_closed else None

    def view(self) -> View:
        return View(self._board, self._fleet, self._starter.want_of)

    def _on_other(self, fact: m.Fact) -> None:
        board = self._board
        match fact:
            case m.Returned():
                self._on_returned(fact.position)
            case m.Ticked():
                self._probation.tick(fact.seconds)
                if not fact.awaits_workers:
                    board.wait_for_workers(fact.seconds)
            case m.Opened():
                self._is_open = True
            case m.Joined():
                self._on_joined(fact)
            case m.Left():
                self._on_left(fact)
            case m.DeviceChanged():
                if not (self._tenancy and self._tenancy.defers(fact)):
                    self._fleet.note_device(fact.worker, fact.device, fact.standing, fact.note)
                self._reconsider_the_hopeless()
            case Allotted() if self._tenancy:
                self._tenancy.on_allotted(fact)
            case m.SeatLost() if fact.position in board.running:
                board.unseated.append((fact.position, fact.rank))
            case m.StopAsked():
                self._ledger.stop(fact)
            case m.PauseAsked() | m.Suspended():
                self._on_pause(fact)

    def _on_attempt(self, fact: m.AttemptEnded) -> int | None:
        """Returns the slot, if tasks may be lined up in it."""
        board, attempt = self._board, fact.attempt
        job = board.running.get(fact.position)
        if not (job and (grant := job.grant)) or attempt.number != len(job.attempts) + 1:
            return None  # late or repeated
        self._release(job, grant)
        job.attempts.append(attempt)
        pool, probation, may_go_on = grant.pool, self._probation, True
        if self._tenancy:
            used = START_COST + (0 if attempt.cached else attempt.seconds) * grant.cpus
            may_go_on = self._tenancy.may_go_on(pool, used)
        if attempt.lost:
            if job.losses < job.task.most_reruns and not (job.stop_reason or board.stop_reason):
                board.run_again(job)
            else:
                self._ledger.settle(job)
            return None
        if job.losses:
            attempt.notes += [f"attempt {a.number} does not count: {a.reason}" for a in job.attempts if a.lost]
        is_error, is_watched = attempt.verdict is Verdict.ERROR, pool.worker.is_remote and not job.task.gang
        if is_error and is_watched and probation.holds(job, pool):
            return None
        if job.task.is_retried_after(attempt) and not (job.stop_reason or board.stop_reason):
            heapq.heappush(board.woken, job.ticket)
        elif not board.verdict(job.position):  # errors that probation let go may have stopped the run
            self._ledger.settle(job, fact)
        if probation.doubts and is_watched and not is_error:  # only now, or a stop would end it without its children
            probation.on_other_verdict(job, pool)
        is_brisk = attempt.seconds < pool.packing.short and not (attempt.cached or is_error)
        return grant.slot if is_brisk and may_go_on else None

    def _on_returned(self, position: int) -> None:
        if not ((job := self._board.running.get(position)) and job.grant):
            return
        self._release(job, job.grant)
        if stop_reason := job.stop_reason:
            self._ledger.drop([position], stop_reason)
        else:
            heapq.heappush(self._board.woken, job.ticket)

    def _release(self, job: Job, grant: Grant) -> None:
        board = self._board
        del board.running[job.position]
        grant.users -= 1
        grant.load -= job.load
        job.grant, job.frozen, job.load = None, False, 0.0
        if not grant.users:
            self._starter.leaders.pop(grant.slot, None)
            self._fleet.give_back(grant)
        if job.seats:
            for seat in job.seats[1:]:
                self._fleet.give_back(seat)
            job.seats, board.unseated = None, [each for each in board.unseated if each[0] != job.position]

    def _on_joined(self, fact: m.Joined) -> None:
        lacks_another_tool = not fact.worker.lacks <= self._fleet.lacked
        (self._tenancy or self._fleet).add(fact.worker)
        self._board.unstrand(lambda want: lacks_another_tool or not self._fleet.why_never(want))
        if lacks_another_tool:
            self._board.reconsider()

    def _on_left(self, fact: m.Left) -> None:
        if pool := self._fleet.remove(fact.name, fact.reason):
            self._starter.recall_from(pool)
        self._reconsider_the_hopeless()

    def _reconsider_the_hopeless(self) -> None:
        if any(map(self._fleet.why_never, self._board.queues)):
            self._board.reconsider()

    def _set_aside(self, name: str, reason: str) -> None:
        self._on_left(m.Left(name, reason))
        self._ledger.out.append(m.Announce(WorkerLeft(name, reason)))

    def _on_pause(self, fact: m.PauseAsked | m.Suspended) -> None:
        board = self._board
        was_paused, out = board.paused or board.suspended, self._ledger.out
        if isinstance(fact, m.Suspended):
            board.suspended = fact.suspended
        elif fact.positions is None:
            board.paused, board.held = fact.paused, board.held if fact.paused else set()
        elif fact.paused:
            board.held.update(board.subtree(fact.positions))
        else:
            board.held.difference_update(board.subtree(fact.positions))
        board.reconsider()
        is_paused = board.paused or board.suspended
        for job in board.running.values():
            frozen = board.suspended or (not job.stop_reason and (board.paused or job.position in board.held))
            if job.grant and frozen != job.frozen:
                job.frozen = frozen
                out.append(m.Freeze(job.grant.slot, job.task.id, frozen))
        if is_paused != was_paused:
            out.append(m.Announce(RunPaused() if is_paused else RunUnpaused()))
