"""Gives each task its one result, also where a run or a task is stopped."""

from collections.abc import Sequence

from msgspec.structs import replace

from covey.dispatch import messages as m, outcome
from covey.dispatch.board import Board, Job
from covey.model.events import RunStopping, TasksAdded
from covey.model.result import Record
from covey.model.verdict import Verdict


class Ledger:
    def __init__(self, board: Board) -> None:
        self._board = board
        self.out: list[m.Instruction] = []

    def settle(self, job: Job, fact: m.AttemptEnded | None = None) -> None:
        """After a job's last attempt."""
        stop_reason = job.stop_reason or self._board.stop_reason
        verdict, reason = outcome.of_attempts(job, stop_reason)
        if not (fact and fact.children):
            self.finish(job, verdict, reason)
        else:
            self._board.add_children(job, fact.children)
            self.out.append(m.Announce(TasksAdded(job.task.id, len(fact.children))))
            for position, child in zip(job.children, fact.children, strict=True):
                if fact.reusable and (record := fact.reusable.get(child.task.id)):
                    self._keep(replace(record, position=position))
            if stop_reason:
                self.drop(job.children, stop_reason)
        if verdict is not Verdict.PASS and verdict.red and verdict is not Verdict.CANCELLED:
            self.count_failure()

    def finish(self, job: Job, verdict: Verdict, reason: str) -> None:
        self._keep(Record(job.position, job.task.id, verdict, reason, job.task, job.attempts))

    def count_failure(self) -> None:
        board = self._board
        board.failures += 1
        if board.max_failures and board.failures >= board.max_failures and not board.stop_reason:
            self.stop(m.StopAsked(f"--max-failures {board.max_failures} reached"))

    def stop(self, fact: m.StopAsked) -> None:
        board = self._board
        if fact.positions is not None:
            self.drop(fact.positions, fact.reason, fact.at_once)
            return
        if not board.stop_reason:
            board.stop_reason = fact.reason
            self.out.append(m.Announce(RunStopping(fact.reason)))
        # The rest need no result of their own to be reported as cancelled.
        begun = [position for position, job in board.jobs.items() if job.grant or job.attempts]
        self.drop(begun, board.stop_reason, fact.at_once)

    def drop(self, positions: Sequence[int], reason: str, at_once: bool = False) -> None:
        board = self._board
        board.reconsider()
        for position in list(board.subtree(positions)):
            job = board.jobs.get(position)
            if job and job.grant:
                if at_once or not job.stop_reason:
                    self.out.append(m.Cancel(job.grant.slot, job.task.id, job.stop_reason or reason, at_once))
                job.stop_reason, job.frozen = job.stop_reason or reason, False
            elif job and job.attempts:
                if not job.children:  # a parent ends with its last child
                    self.finish(job, *outcome.of_attempts(job, reason))
            elif not board.verdict(position):
                self._keep(Record(position, board.id(position), Verdict.CANCELLED, f"never started: {reason}"))

    def _keep(self, record: Record) -> None:
        board = self._board
        while True:
            board.record(record.position, record.verdict)
            self.out.append(m.Finish(record))
            if record.position not in board.added:
                return
            job = board.jobs[board.added[record.position].parent]
            job.open_children -= 1
            if job.open_children:
                return
            record = Record(job.position, job.task.id, *outcome.with_children(board, job), job.task, job.attempts)
