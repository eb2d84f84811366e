"""Gives each task its one result, also where a run or a task is stopped."""

from collections.abc import Sequence

from msgspec.structs import replace

from covey.dispatch import messages as m, outcome
from covey.dispatch.board import Board, Job
from covey.model.events import RunStopping, TasksAdded
from covey.model.result import Record
from covey.model.verdict import Verdict


class Ledger:
    def __init__(self) -> None:
        self.out: list[m.Instruction] = []

    def settle(self, board: Board, job: Job, fact: m.AttemptEnded | None = None) -> None:
        """After a job's last attempt."""
        stop_reason = job.stop_reason or board.stop_reason
        verdict, reason = outcome.of_attempts(job, stop_reason)
        if not (fact and fact.children):
            self.finish(board, job, verdict, reason)
        else:
            board.add_children(job, fact.children)
            self.out.append(m.Announce(board.number, TasksAdded(job.task.id, len(fact.children))))
            for position, child in zip(job.children, fact.children, strict=True):
                if fact.reusable and (record := fact.reusable.get(child.task.id)):
                    self._keep(board, replace(record, position=position))
            if stop_reason:
                self.drop(board, job.children, stop_reason)
        if verdict is not Verdict.PASS and verdict.red and verdict is not Verdict.CANCELLED:
            self.count_failure(board)

    def finish(self, board: Board, job: Job, verdict: Verdict, reason: str) -> None:
        self._keep(board, Record(job.position, job.task.id, verdict, reason, job.task, job.attempts))

    def count_failure(self, board: Board) -> None:
        board.failures += 1
        if board.failures == board.max_failures:
            self.stop(board, m.StopAsked(board.number, f"--max-failures {board.failures} reached"))

    def stop(self, board: Board, fact: m.StopAsked) -> None:
        if fact.positions is not None:
            self.drop(board, fact.positions, fact.reason, fact.at_once)
            return
        if not board.stop_reason:
            board.stop_reason = fact.reason
            self.out.append(m.Announce(board.number, RunStopping(fact.reason)))
        # The rest need no result of their own to be reported as cancelled.
        begun = [position for position, job in board.jobs.items() if job.grant or job.attempts]
        self.drop(board, begun, board.stop_reason, fact.at_once)

    def drop(self, board: Board, positions: Sequence[int], reason: str, at_once: bool = False) -> None:
        board.reconsider()
        for position in list(board.subtree(positions)):
            job = board.jobs.get(position)
            if job and job.grant:
                if at_once or not job.stop_reason:
                    self.out.append(m.Cancel(job.grant.slot, job.task.id, job.stop_reason or reason, at_once))
                job.stop_reason, job.frozen = job.stop_reason or reason, False
            elif job and job.attempts:
                if not job.children:  # a parent ends with its last child
                    self.finish(board, job, *outcome.of_attempts(job, reason))
            elif not board.verdict(position):
                self._keep(board, Record(position, board.id(position), Verdict.CANCELLED, f"never started: {reason}"))

    def _keep(self, board: Board, record: Record) -> None:
        while True:
            board.record(record.position, record.verdict)
            self.out.append(m.Finish(board.number, record))
            if record.position not in board.added:
                return
            job = board.jobs[board.added[record.position].parent]
            job.open_children -= 1
            if job.open_children:
                return
            record = Record(job.position, job.task.id, *outcome.with_children(board, job), job.task, job.attempts)
