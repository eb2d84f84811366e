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
    def __init__(self, shares_workers: bool = False, most_cpus: int | None = None) -> None:
        """One that shares its workers has one run, and gets no more of one that it has `most_cpus` of."""
        self.has_more = False
        """Whether it wants to be nudged."""
        self._boards: dict[int, Board] = {}
        self._fleet, self._ledger = Fleet(), Ledger()
        self._starter = Starter(self._fleet, self._ledger)
        self._probation = Probation(self._fleet, self._ledger.settle, self._set_aside)
        self._tenancy = None
        if shares_workers:
            from covey.dispatch.tenancy import Tenancy

            self._tenancy = Tenancy(self._fleet, most_cpus)

    def handle(self, fact: m.Fact) -> list[m.Instruction]:
        out: list[m.Instruction] = []
        self._ledger.out, fleet, starter = out, self._fleet, self._starter
        brisk, pace = None, 0.0
        if type(fact) is m.AttemptEnded:
            if board := self._boards.get(fact.run):
                brisk, pace = self._on_attempt(board, fact), fact.attempt.seconds
        else:
            self._on_other(fact)
        self.has_more = False
        fleet.forget_reservations()
        for board in list(self._boards.values()):
            if board.unseated:
                running = (job for each in self._boards.values() for job in each.running.values())
                starter.reseat(board, may_wait=not all(job.seats for job in running))
            if not (board.paused or board.suspended):
                self.has_more |= starter.fill(board)
                # Not where the moment at which a task starts matters: for another run, or for a limit.
                if brisk is not None and len(self._boards) == 1 and not board.max_failures:
                    starter.line_up(board, brisk, pace)
                if self._tenancy:
                    self.has_more |= starter.look_ahead(board)
            if self._tenancy and fleet.berths:
                self._tenancy.pass_devices_on(board)
            if not board.running and (board.stop_reason or not board.unfinished):
                del self._boards[board.number]
                out.append(m.Close(board.number, board.stop_reason))
        if fleet.berths:
            out += lend(fleet, list(self._boards.values()))
        if starter.lines and not self.has_more and fleet.has_room():
            starter.recall_for_idle_slots()
        return out

    def claim(self, run: int) -> Claim | None:
        """What to tell the arbiter, once the facts at hand are dealt with."""
        return self._tenancy.claim(self._boards[run]) if self._tenancy and run in self._boards else None

    def view(self, run: int) -> View:
        return View(self._boards[run], self._fleet, self._starter.want_of)

    def _on_other(self, fact: m.Fact) -> None:
        if isinstance(fact, m.Submitted):
            self._boards[fact.run] = Board(fact)
        elif isinstance(fact, m.Joined):
            self._on_joined(fact)
        elif isinstance(fact, m.Left):
            self._on_left(fact)
        elif isinstance(fact, m.DeviceChanged):
            if not (self._tenancy and any(self._tenancy.defers(fact, each) for each in self._boards.values())):
                self._fleet.note_device(fact.worker, fact.device, fact.standing, fact.note)
            self._reconsider_the_hopeless()
        elif isinstance(fact, Allotted):
            assert self._tenancy
            self._tenancy.on_allotted(fact)
        elif isinstance(fact, m.Ticked):
            self._probation.tick(fact.seconds)
            for each in self._boards.values() if not fact.awaits_workers else ():
                each.wait_for_workers(fact.seconds)
        elif not isinstance(fact, m.Nudged | m.AttemptEnded) and (board := self._boards.get(fact.run)):
            if isinstance(fact, m.Returned):
                self._on_returned(board, fact.position)
            elif isinstance(fact, m.SeatLost):
                board.unseated += [(fact.position, fact.rank)] if fact.position in board.running else []
            elif isinstance(fact, m.StopAsked):
                self._ledger.stop(board, fact)
            else:
                self._on_pause(board, fact)

    def _on_attempt(self, board: Board, fact: m.AttemptEnded) -> int | None:
        """Returns the slot, if tasks may be lined up in it."""
        job, attempt = board.running.get(fact.position), fact.attempt
        if not (job and (grant := job.grant)) or attempt.number != len(job.attempts) + 1:
            return None  # late or repeated
        self._release(board, job, grant)
        job.attempts.append(attempt)
        used = START_COST + (0 if attempt.cached else attempt.seconds) * grant.cpus
        may_go_on = not self._tenancy or self._tenancy.may_go_on(board, grant.pool, used)
        is_stopping, pool, probation = job.stop_reason or board.stop_reason, grant.pool, self._probation
        if attempt.lost:
            if job.losses < job.task.most_reruns and not is_stopping:
                board.run_again(job)
            else:
                self._ledger.settle(board, job)
            return None
        if job.losses:
            attempt.notes += [f"attempt {a.number} does not count: {a.reason}" for a in job.attempts if a.lost]
        is_doubtful = pool.worker.is_remote and (probation.doubts or attempt.verdict is Verdict.ERROR)
        if is_doubtful and not job.task.gang and probation.holds(board, job, pool):
            return None
        if job.task.is_retried_after(attempt) and not (job.stop_reason or board.stop_reason):
            heapq.heappush(board.woken, job.ticket)
        elif not board.verdict(job.position):  # errors that probation let go may have stopped the run
            self._ledger.settle(board, job, fact)
        is_brisk = attempt.seconds < pool.packing.short and not attempt.cached and attempt.verdict is not Verdict.ERROR
        return grant.slot if is_brisk and may_go_on else None

    def _on_returned(self, board: Board, position: int) -> None:
        if not ((job := board.running.get(position)) and job.grant):
            return
        self._release(board, job, job.grant)
        if stop_reason := job.stop_reason:
            self._ledger.drop(board, [position], stop_reason)
        else:
            heapq.heappush(board.woken, job.ticket)

    def _release(self, board: Board, job: Job, grant: Grant) -> None:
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
        for board in self._boards.values():
            board.unstrand(lambda want: lacks_another_tool or not self._fleet.why_never(want))
            if lacks_another_tool:
                board.reconsider()

    def _on_left(self, fact: m.Left) -> None:
        if pool := self._fleet.remove(fact.name, fact.reason):
            self._starter.recall_from(pool)
        self._reconsider_the_hopeless()

    def _reconsider_the_hopeless(self) -> None:
        for board in self._boards.values():
            if any(map(self._fleet.why_never, board.queues)):
                board.reconsider()

    def _set_aside(self, name: str, reason: str) -> None:
        self._on_left(m.Left(name, reason))
        self._ledger.out += [m.Announce(run, WorkerLeft(name, reason)) for run in self._boards]

    def _on_pause(self, board: Board, fact: m.PauseAsked | m.Suspended) -> None:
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
            out.append(m.Announce(board.number, RunPaused() if is_paused else RunUnpaused()))
