"""Takes one fact at a time, and answers with what is to be done about it."""

import heapq

from covey.model.events import RunPaused, RunUnpaused, WorkerLeft
from covey.model.verdict import Verdict
from covey.protocol.fair_share import DemandUpdate, ResourcesGranted
from covey.scheduler import messages as m
from covey.scheduler.bad_workers import BadWorkerDetector
from covey.scheduler.cluster import ClusterResources
from covey.scheduler.placement import START_COST, Placer, lend
from covey.scheduler.resources import Allocation
from covey.scheduler.results import Finalizer
from covey.scheduler.status import StatusView
from covey.scheduler.tasks import TaskEntry, TaskTable


class Scheduler:
    def __init__(
        self, assignment: m.SchedulerConfig, shares_workers: bool = False, most_cpus: int | None = None
    ) -> None:
        """One that shares its workers gets no more of one that it has `most_cpus` of."""
        self.has_more = False
        """Whether it wants to be nudged."""
        self._is_open = self._is_closed = False
        board, fleet = self._board, self._fleet = TaskTable(assignment), ClusterResources()
        self._ledger = Finalizer(board)
        self._starter = Placer(board, fleet, self._ledger)
        self._probation = BadWorkerDetector(board, fleet, self._ledger.settle, self._set_aside)
        self._tenancy = None
        if shares_workers:
            from covey.scheduler.fair_share import FairShareClient

            self._tenancy = FairShareClient(board, fleet, most_cpus)

    def handle(self, fact: m.SchedulerEvent) -> list[m.Instruction]:
        out: list[m.Instruction] = []
        if self._is_closed:
            return out
        self._ledger.out = out
        board = self._board
        fleet = self._fleet
        starter = self._starter
        tenancy = self._tenancy
        brisk = None
        pace = 0.0
        if type(fact) is m.AttemptEnded:
            brisk = self._on_attempt(fact)
            pace = fact.attempt.seconds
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
            self._is_closed = True
            self.has_more = False
            return [*out, m.EndRun(board.stop_reason)]
        if fleet.berths:
            if tenancy:
                tenancy.pass_devices_on()
            out += lend(fleet, board)
        if starter.lines and not self.has_more and fleet.has_room():
            starter.recall_for_idle_slots()
        return out

    def claim(self) -> DemandUpdate | None:
        """What to tell the arbiter, once the facts at hand are dealt with."""
        return self._tenancy.claim() if self._tenancy and self._is_open and not self._is_closed else None

    def view(self) -> StatusView:
        return StatusView(self._board, self._fleet, self._starter.want_of)

    def _on_other(self, fact: m.SchedulerEvent) -> None:
        board = self._board
        match fact:
            case m.TaskReturned():
                self._on_returned(fact.position)
            case m.TimePassed():
                self._probation.tick(fact.seconds)
                if not fact.awaits_workers:
                    board.wait_for_workers(fact.seconds)
            case m.RunOpened():
                self._is_open = True
            case m.WorkerAdded():
                self._on_joined(fact)
            case m.WorkerRemoved():
                self._on_left(fact)
            case m.DeviceStateChanged():
                if not (self._tenancy and self._tenancy.defers(fact)):
                    self._fleet.note_device(fact.worker, fact.device, fact.state, fact.note)
                self._reconsider_the_hopeless()
            case ResourcesGranted() if self._tenancy:
                self._tenancy.on_allotted(fact)
            case m.MemberLost() if fact.position in board.running:
                board.unseated.append((fact.position, fact.rank))
            case m.StopRequested():
                self._ledger.stop(fact)
            case m.PauseRequested() | m.ProcessSuspended():
                self._on_pause(fact)

    def _on_attempt(self, fact: m.AttemptEnded) -> int | None:
        """Returns the slot, if tasks may be lined up in it."""
        board = self._board
        attempt = fact.attempt
        job = board.running.get(fact.position)
        if not (job and (grant := job.grant)) or attempt.number != len(job.attempts) + 1:
            return None  # late or repeated
        self._release(job, grant)
        job.attempts.append(attempt)
        pool = grant.pool
        probation = self._probation
        may_go_on = True
        if self._tenancy:
            used = START_COST + (0 if attempt.cached else attempt.seconds) * grant.cpus
            may_go_on = self._tenancy.may_go_on(pool, used)
        if attempt.lost:
            if job.losses < job.task.max_reruns and not (job.stop_reason or board.stop_reason):
                board.run_again(job)
            else:
                self._ledger.settle(job)
            return None
        if job.losses:
            attempt.notes += [f"attempt {a.number} does not count: {a.reason}" for a in job.attempts if a.lost]
        is_error = attempt.verdict is Verdict.ERROR
        is_watched = pool.worker.is_remote and not job.task.gang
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

    def _release(self, job: TaskEntry, grant: Allocation) -> None:
        board = self._board
        del board.running[job.position]
        grant.users -= 1
        grant.load -= job.load
        job.grant = None
        job.frozen = False
        job.load = 0.0
        if not grant.users:
            self._starter.leaders.pop(grant.slot, None)
            self._fleet.give_back(grant)
        if job.seats:
            for seat in job.seats[1:]:
                self._fleet.give_back(seat)
            job.seats = None
            board.unseated = [each for each in board.unseated if each[0] != job.position]

    def _on_joined(self, fact: m.WorkerAdded) -> None:
        lacks_another_tool = not fact.worker.lacks <= self._fleet.lacked
        (self._tenancy or self._fleet).add(fact.worker)
        self._board.unstrand(lambda want: lacks_another_tool or not self._fleet.why_never(want))
        if lacks_another_tool:
            self._board.reconsider()

    def _on_left(self, fact: m.WorkerRemoved) -> None:
        if pool := self._fleet.remove(fact.name, fact.reason):
            self._starter.recall_from(pool)
        self._reconsider_the_hopeless()

    def _reconsider_the_hopeless(self) -> None:
        if any(map(self._fleet.why_never, self._board.queues)):
            self._board.reconsider()

    def _set_aside(self, name: str, reason: str) -> None:
        self._on_left(m.WorkerRemoved(name, reason))
        self._ledger.out.append(m.EmitEvent(WorkerLeft(name, reason)))

    def _on_pause(self, fact: m.PauseRequested | m.ProcessSuspended) -> None:
        board = self._board
        was_paused = board.paused or board.suspended
        out = self._ledger.out
        if isinstance(fact, m.ProcessSuspended):
            board.suspended = fact.suspended
        elif fact.positions is None:
            board.paused = fact.paused
            board.held = board.held if fact.paused else set()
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
            out.append(m.EmitEvent(RunPaused() if is_paused else RunUnpaused()))
