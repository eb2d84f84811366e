"""Starts each task when its needs are met and there is room, and sees that it gets one result."""

import heapq
from collections.abc import Sequence

from msgspec.structs import replace

from covey.dispatch import messages as m, outcome
from covey.dispatch.board import Board, Job, position_of
from covey.dispatch.pool import Grant, Pool
from covey.dispatch.view import View
from covey.model.events import RunPaused, RunStopping, RunUnpaused, TasksAdded
from covey.model.result import Record
from covey.model.task import ONE_CPU, Demand, Task
from covey.model.verdict import Verdict

BATCH = 256
"""How many tasks one answer looks at, so that a stop is heard amid a million that are skipped."""
LOOKAHEAD = 20_000
"""How many tasks may wait for room before it stops looking for one that fits."""
SHORT, LINE = 0.01, 32
"""After a task of fewer seconds than this, a slot gets so many lined up, and need not wait for each."""


class Dispatcher:
    def __init__(self, capacity: Demand) -> None:
        self.has_more = False
        """Whether it wants to be nudged."""
        self._pool = Pool(capacity)
        self._boards: dict[int, Board] = {}
        self._out: list[m.Instruction] = []
        self._lines: dict[int, Grant] = {}
        """The slots whose tasks others may be lined up behind."""

    def handle(self, fact: m.Fact) -> list[m.Instruction]:
        self._out, brisk_slot = [], None
        if isinstance(fact, m.Submitted):
            self._boards[fact.run] = Board(fact)
        elif not isinstance(fact, m.Nudged) and (board := self._boards.get(fact.run)):
            if isinstance(fact, m.AttemptEnded):
                brisk_slot = fact.attempt.slot if fact.attempt.seconds < SHORT and not fact.attempt.cached else None
                self._on_attempt(board, fact)
            elif isinstance(fact, m.Returned):
                self._on_returned(board, fact.position)
            elif isinstance(fact, m.StopAsked):
                self._on_stop(board, fact)
            else:
                self._on_pause(board, fact)
        self.has_more = False
        self._pool.forget_reservations()
        for board in list(self._boards.values()):
            if not (board.paused or board.suspended):
                self._fill(board)
                if brisk_slot is not None and (grant := self._lines.get(brisk_slot)) and grant.users < LINE:
                    self._line_up(board, grant)
            if not board.running and (board.stop_reason or not board.unfinished):
                del self._boards[board.number]
                self._out.append(m.Close(board.number, board.stop_reason))
        return self._out

    def view(self, run: int) -> View:
        return View(self._boards[run], self._pool)

    # Starting

    def _fill(self, board: Board) -> None:
        no_room_for: set[Demand] = set()
        for _ in range(BATCH):
            if board.stop_reason or not self._pool.has_room():
                return
            queued = board.first_queued(no_room_for) if board.queues else None
            if queued and not (board.woken and board.woken[0] < queued.ticket):
                if self._try_to_start(board, queued):
                    board.dequeue(queued)
                else:
                    no_room_for.add(queued.task.demand)
                continue
            if (board.queued >= LOOKAHEAD and not queued) or (due := board.next_ticket()) is None:
                return
            if not (job := self._admit(board, due)):
                continue
            if board.queues:
                board.enqueue(job)
            elif not self._try_to_start(board, job):
                board.enqueue(job)
                no_room_for.add(job.task.demand)
        self.has_more = True

    def _admit(self, board: Board, ticket: int) -> Job | None:
        """The job, if all that it lacks is room."""
        position = position_of(ticket)
        if board.verdict(position):
            return None
        needs = board.needs(position)
        for need in reversed(needs):  # the last is likely to end last, which saves looking again
            if not board.verdict(need):
                board.parked.setdefault(need, []).append(ticket)
                return None
        if position in board.held:
            board.set_aside.append(ticket)
            return None
        job = board.job(ticket)
        task = job.task
        if task.skip:
            self._finish(board, job, Verdict.SKIP, task.skip)
        elif needs and (unmet := outcome.of_needs(board, needs)):
            self._finish(board, job, *unmet)
        elif task.is_group:
            self._finish(board, job, *((Verdict.PASS, "") if needs else (Verdict.SKIP, "the group is empty")))
        elif task.demand is not ONE_CPU and (never := self._pool.why_never(task.demand)):
            self._finish(board, job, Verdict.ERROR, never)
            self._count_failure(board)
        else:
            return job
        return None

    def _try_to_start(self, board: Board, job: Job) -> bool:
        if grant := self._pool.take(job.task.demand):
            self._start(board, job, grant)
            if _is_plain(job.task):
                self._lines[grant.slot] = grant
        return grant is not None

    def _line_up(self, board: Board, grant: Grant) -> None:
        """Not where the moment at which a task starts matters: for another run, a large task or a limit."""
        if len(self._boards) > 1 or board.queues or board.max_failures or self._pool.has_room():
            return
        for _ in range(LINE - grant.users):
            # A task that waits for its needs may soon be ready, and is more urgent than any that come after it.
            if board.stop_reason or board.parked or (due := board.next_ticket()) is None:
                return
            if job := self._admit(board, due):
                if not _is_plain(job.task):
                    heapq.heappush(board.woken, due)
                    return
                grant.users += 1
                self._start(board, job, grant)

    def _start(self, board: Board, job: Job, grant: Grant) -> None:
        job.grant, board.running[job.position] = grant, job
        number = len(job.attempts) + 1
        self._out.append(m.Start(grant.slot, board.number, job.position, job.task, number, grant.cpus, grant.gpus))

    # Ending

    def _on_attempt(self, board: Board, fact: m.AttemptEnded) -> None:
        job, attempt = board.running.get(fact.position), fact.attempt
        if not (job and job.grant) or attempt.number != len(job.attempts) + 1:
            return  # late or repeated
        self._release(board, job, job.grant)
        job.attempts.append(attempt)
        stop_reason = job.stop_reason or board.stop_reason
        if job.task.is_retried_after(attempt) and not stop_reason:
            heapq.heappush(board.woken, job.ticket)
            return
        verdict, reason = outcome.of_attempts(job)
        if not fact.children:
            self._finish(board, job, verdict, reason)
        else:
            board.add_children(job, fact.children)
            self._out.append(m.Announce(board.number, TasksAdded(job.task.id, len(fact.children))))
            for position, child in zip(job.children, fact.children, strict=True):
                if fact.reusable and (record := fact.reusable.get(child.task.id)):
                    self._keep(board, replace(record, position=position))
            if stop_reason:
                self._drop(board, job.children, stop_reason)
        if verdict.red and verdict is not Verdict.CANCELLED:
            self._count_failure(board)

    def _on_returned(self, board: Board, position: int) -> None:
        if not ((job := board.running.get(position)) and job.grant):
            return
        self._release(board, job, job.grant)
        if job.stop_reason:
            self._drop(board, [position], job.stop_reason)
        else:
            heapq.heappush(board.woken, job.ticket)

    def _release(self, board: Board, job: Job, grant: Grant) -> None:
        del board.running[job.position]
        job.grant, job.frozen = None, False
        grant.users -= 1
        if not grant.users:
            self._lines.pop(grant.slot, None)
            self._pool.give_back(grant)

    def _finish(self, board: Board, job: Job, verdict: Verdict, reason: str) -> None:
        self._keep(board, Record(job.position, job.task.id, verdict, reason, job.task, job.attempts))

    def _keep(self, board: Board, record: Record) -> None:
        while True:
            board.record(record.position, record.verdict)
            self._out.append(m.Finish(board.number, record))
            if record.position not in board.added:
                return
            job = board.jobs[board.added[record.position].parent]
            job.open_children -= 1
            if job.open_children:
                return
            record = Record(job.position, job.task.id, *outcome.with_children(board, job), job.task, job.attempts)

    def _count_failure(self, board: Board) -> None:
        board.failures += 1
        if board.failures == board.max_failures:
            self._on_stop(board, m.StopAsked(board.number, f"--max-failures {board.failures} reached"))

    # Steering

    def _on_stop(self, board: Board, fact: m.StopAsked) -> None:
        if fact.positions is not None:
            self._drop(board, fact.positions, fact.reason, fact.at_once)
            return
        if not board.stop_reason:
            board.stop_reason = fact.reason
            self._out.append(m.Announce(board.number, RunStopping(fact.reason)))
        # The rest need no result of their own to be reported as cancelled.
        begun = [position for position, job in board.jobs.items() if job.grant or job.attempts]
        self._drop(board, begun, board.stop_reason, fact.at_once)

    def _drop(self, board: Board, positions: Sequence[int], reason: str, at_once: bool = False) -> None:
        board.reconsider()
        for position in list(board.subtree(positions)):
            job = board.jobs.get(position)
            if job and job.grant:
                if at_once or not job.stop_reason:
                    self._out.append(m.Cancel(job.grant.slot, job.task.id, job.stop_reason or reason, at_once))
                job.stop_reason, job.frozen = job.stop_reason or reason, False
            elif job and job.attempts:
                if not job.children:  # a parent ends with its last child
                    self._finish(board, job, *outcome.of_attempts(job))
            elif not board.verdict(position):
                self._keep(board, Record(position, board.id(position), Verdict.CANCELLED, f"never started: {reason}"))

    def _on_pause(self, board: Board, fact: m.PauseAsked | m.Suspended) -> None:
        was_paused = board.paused or board.suspended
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
                self._out.append(m.Freeze(job.grant.slot, job.task.id, frozen))
        if is_paused != was_paused:
            self._out.append(m.Announce(board.number, RunPaused() if is_paused else RunUnpaused()))


def _is_plain(task: Task) -> bool:
    """The cache reads a task's files just before it starts, so such a task cannot wait in a line."""
    return task.demand is ONE_CPU and not task.cache
