"""Gives each task its one result, also where a run or a task is stopped."""

from collections.abc import Sequence

from msgspec.structs import replace

from covey.model.events import RunStopping, TasksAdded
from covey.model.matrix import groups_of
from covey.model.result import TaskRecord
from covey.model.text import count
from covey.model.verdict import Verdict
from covey.scheduler import messages as m
from covey.scheduler.tasks import TaskEntry, TaskTable


class Finalizer:
    def __init__(self, board: TaskTable) -> None:
        self._board = board
        self.out: list[m.Instruction] = []

    def settle(self, job: TaskEntry, fact: m.AttemptEnded | None = None) -> None:
        """After a job's last attempt."""
        stop_reason = job.stop_reason or self._board.stop_reason
        verdict, reason = of_attempts(job, stop_reason)
        if not (fact and fact.children):
            self.finish(job, verdict, reason)
        else:
            self._board.add_children(job, fact.children)
            self.out.append(m.EmitEvent(TasksAdded(job.task.id, len(fact.children))))
            for position, child in zip(job.children, fact.children, strict=True):
                if fact.reusable and (record := fact.reusable.get(child.task.id)):
                    self._keep(replace(record, position=position))
            if stop_reason:
                self.drop(job.children, stop_reason)
        if verdict is not Verdict.PASS and verdict.red and verdict is not Verdict.CANCELLED:
            self.count_failure()

    def finish(self, job: TaskEntry, verdict: Verdict, reason: str) -> None:
        self._keep(TaskRecord(job.position, job.task.id, verdict, reason, job.task, job.attempts))

    def count_failure(self) -> None:
        board = self._board
        board.failures += 1
        if board.max_failures and board.failures >= board.max_failures and not board.stop_reason:
            self.stop(m.StopRequested(f"--max-failures {board.max_failures} reached"))

    def stop(self, fact: m.StopRequested) -> None:
        board = self._board
        if fact.positions is not None:
            self.drop(fact.positions, fact.reason, fact.at_once)
            return
        if not board.stop_reason:
            board.stop_reason = fact.reason
            self.out.append(m.EmitEvent(RunStopping(fact.reason)))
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
                job.stop_reason = job.stop_reason or reason
                job.frozen = False
            elif job and job.attempts:
                if not job.children:  # a parent ends with its last child
                    self.finish(job, *of_attempts(job, reason))
            elif not board.verdict(position):
                self._keep(TaskRecord(position, board.id(position), Verdict.CANCELLED, f"never started: {reason}"))

    def _keep(self, record: TaskRecord) -> None:
        board = self._board
        while True:
            board.record(record.position, record.verdict)
            self.out.append(m.RecordResult(record))
            if record.position not in board.added:
                return
            job = board.jobs[board.added[record.position].parent]
            job.open_children -= 1
            if job.open_children:
                return
            record = TaskRecord(job.position, job.task.id, *with_children(board, job), job.task, job.attempts)


Outcome = tuple[Verdict, str]


def of_attempts(job: TaskEntry, stop_reason: str = "") -> Outcome:
    last = job.attempts[-1]
    if last.lost:
        if stop_reason:
            return Verdict.CANCELLED, stop_reason
        cause = f"it has now been lost {job.losses + 1} times" if job.task.rerun else "it has rerun = false"
        if (gang := job.task.gang) and gang.restarts is not None:
            cause = f"it has restarts = {gang.restarts}"
        return Verdict.ERROR, f"{last.reason}; {cause}"
    if len(job.attempts) > job.losses + 1:
        before = next(attempt for attempt in job.attempts[-2::-1] if not attempt.lost)
        if last.verdict is Verdict.PASS:
            return Verdict.FLAKY, f"passed on attempt {last.number}, after: {before.reason}"
        if last.verdict is Verdict.SKIP:  # a retry that declines to run clears nothing
            return before.verdict, f"{before.reason}; attempt {last.number} skipped itself"
    return last.verdict, last.reason


def of_needs(board: TaskTable, needs: Sequence[int]) -> Outcome | None:
    """None if they all passed."""
    groups = [board.not_passed(group) for group in groups_of(needs)]
    red = [red for red, _ in groups if red]
    if not (culprits := red or [excused for _, excused in groups if excused]):
        return None
    first = culprits[0][0]
    more = sum(map(len, culprits)) - 1
    others = f" and {more:,} more" if more else ""
    return Verdict.BLOCKED if red else Verdict.SKIP, f"needs {board.id(first)} ({board.verdict(first)}){others}"


def with_children(board: TaskTable, job: TaskEntry) -> Outcome:
    own, reason = of_attempts(job)
    red = [(child, verdict) for child in job.children if (verdict := board.verdict(child)) and verdict.red]
    if not red:
        return own, reason
    share = f"{len(red):,} of {count(len(job.children), 'child', 'children')} red: {board.id(red[0][0])}"
    is_unfinished = any(verdict is Verdict.CANCELLED for _, verdict in red)
    verdict = Verdict.CANCELLED if is_unfinished else own if own.red else Verdict.FAIL
    return verdict, f"{reason}; {share}" if own.red else share
