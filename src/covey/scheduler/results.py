"""Gives each task its one result: from its attempts, its needs, its children or a stop."""

from collections.abc import Sequence

from msgspec.structs import replace

from covey.model.events import RunStopping, TasksAdded
from covey.model.failure import SHARED_FAILURE
from covey.model.ids import readable_id
from covey.model.matrix import GroupMemo, NeedGroup, groups_of
from covey.model.result import TaskRecord
from covey.model.text import count
from covey.model.verdict import Verdict, quarantined_reason
from covey.protocol.slot import CancelTask
from covey.scheduler import messages as m
from covey.scheduler.tasks import TaskEntry, TaskTable

Outcome = tuple[Verdict, str]  # with its reason


class TaskFinalizer:
    """The part of the scheduler that ends tasks, and stops the run. It appends its instructions to `instructions`."""

    def __init__(self, table: TaskTable, instructions: list[m.Instruction]) -> None:
        self._table = table
        self._instructions = instructions
        self._failures = table.config.failures
        self._unmet_in = GroupMemo(self._unmet_needs)

    def finish_attempts(self, entry: TaskEntry, event: m.AttemptEnded | None = None) -> None:
        """Ends a task after its last attempt, or has it wait for the children that this added."""
        stop_reason = entry.stop_reason or self._table.stop_reason
        verdict, reason = _outcome_of_attempts(entry, stop_reason)
        if not (event and event.children):
            self.finish(entry, verdict, reason)
        else:
            self._table.add_children(entry, event.children)
            self._instructions.append(m.EmitEvent(TasksAdded(entry.task.id, len(event.children))))
            for position, child in zip(entry.children, event.children, strict=True):
                if event.reusable and (record := event.reusable.get(child.task.id)):
                    self._record(replace(record, position=position))
            if stop_reason:
                self.cancel(entry.children, stop_reason)
        if verdict is not Verdict.PASS and verdict.red and verdict is not Verdict.CANCELLED:
            self.count_failure()

    def finish(self, entry: TaskEntry, verdict: Verdict, reason: str) -> None:
        self._record(TaskRecord(entry.position, entry.task.id, verdict, reason, entry.task, attempts=entry.attempts))

    def outcome_of_needs(self, needs: Sequence[int]) -> Outcome | None:
        """Returns the outcome that a task's ended needs force on it, or None if they all passed."""
        groups = [self._unmet_in(group) for group in groups_of(needs)]
        red = [red for red, _ in groups if red]
        unmet = red or [excused for _, excused in groups if excused]
        if not unmet:
            return None
        first = unmet[0][0]
        reason = f"needs {readable_id(self._table.id(first))} ({self._table.verdict(first)})"
        if more := sum(map(len, unmet)) - 1:
            reason += f" and {more:,} more"
        return Verdict.BLOCKED if red else Verdict.SKIP, reason

    def count_failure(self) -> None:
        limit = self._table.config.max_failures
        self._failures += 1
        if limit and self._failures >= limit and not self._table.stop_reason:
            self.stop_run(f"--max-failures {limit} reached")

    def stop_run(self, reason: str, at_once: bool = False) -> None:
        table = self._table
        if not table.stop_reason:
            table.stop_reason = reason
            self._instructions.append(m.EmitEvent(RunStopping(reason)))
        # The rest need no result of their own to be reported as cancelled.
        begun = [position for position, entry in table.entries.items() if entry.allocation or entry.attempts]
        begun = [position for position in begun if position not in table.due_cleanups]
        self.cancel(begun, table.stop_reason, at_once)

    def cancel(self, positions: Sequence[int], reason: str, at_once: bool = False) -> None:
        """Cancels these tasks and their descendants. A running one gets its result when its attempt has ended.

        A descendant that is a due clean-up is spared, unless `at_once`.
        """
        table = self._table
        table.reconsider()  # a queue cannot give up a task in its middle
        spared = set() if at_once else table.due_cleanups.difference(positions)
        for position in [each for each in table.unfinished_subtrees(positions) if each not in spared]:
            entry = table.entries.get(position)
            if entry and entry.allocation:
                if at_once or not entry.stop_reason:
                    order = CancelTask(entry.task.id, entry.stop_reason or reason, at_once)
                    self._instructions.append(m.SendOrder(entry.allocation.slot, order))
                entry.stop_reason = entry.stop_reason or reason
                entry.frozen = False
            elif entry and entry.attempts:
                if not entry.children:  # a parent ends with its last child
                    self.finish(entry, *_outcome_of_attempts(entry, reason))
            elif not table.verdict(position):
                record = TaskRecord(position, table.id(position), Verdict.CANCELLED, f"never started: {reason}")
                record.task = entry.task if entry and entry.task.test else None  # for the runner's name for it
                self._record(record)

    def _record(self, record: TaskRecord) -> None:
        """Records a result, and that of each ancestor whose last child has thereby ended."""
        table = self._table
        while True:
            table.finish(record.position, record.verdict)
            self._instructions.append(m.RecordResult(record))
            if record.position not in table.children:
                return
            parent = table.entries[table.children[record.position].parent]
            parent.open_children -= 1
            if parent.open_children:
                return
            verdict, reason = self._outcome_with_children(parent)
            record = TaskRecord(parent.position, parent.task.id, verdict, reason, parent.task, attempts=parent.attempts)

    def _unmet_needs(self, group: NeedGroup) -> tuple[list[int], list[int]]:
        """Returns the red tasks of a group that has ended, and the others that have not passed."""
        red = []
        excused = []
        for need in group:
            verdict = self._table.verdict(need)
            if verdict in (Verdict.SKIP, Verdict.XFAIL, Verdict.QUARANTINED):
                excused.append(need)
            elif verdict and verdict.red:
                red.append(need)
        return red, excused

    def _outcome_with_children(self, parent: TaskEntry) -> Outcome:
        own, reason = _outcome_of_attempts(parent)
        red, _ = self._unmet_needs(parent.children)
        if not red:
            return own, reason
        first = readable_id(self._table.id(red[0]))
        share = f"{len(red):,} of {count(len(parent.children), 'child', 'children')} red: {first}"
        verdict, reason = (own, f"{reason}; {share}") if own.red else (Verdict.FAIL, share)
        is_unfinished = any(self._table.verdict(child) is Verdict.CANCELLED for child in red)
        return Verdict.CANCELLED if is_unfinished else verdict, reason


def _outcome_of_attempts(entry: TaskEntry, stop_reason: str = "") -> Outcome:
    verdict, reason = _outcome_without_quarantine(entry, stop_reason)
    if entry.task.quarantine and verdict.red and verdict is not Verdict.CANCELLED:
        last = entry.attempts[-1]
        if not (last.lost or last.failure == SHARED_FAILURE):  # which are not, or not only, this task's failures
            return Verdict.QUARANTINED, quarantined_reason(verdict, reason, entry.task.quarantine)
    return verdict, reason


def _outcome_without_quarantine(entry: TaskEntry, stop_reason: str) -> Outcome:
    last = entry.attempts[-1]
    if last.lost:
        if stop_reason:
            return Verdict.CANCELLED, stop_reason
        return Verdict.ERROR, f"{last.reason}; {entry.task.why_not_rerun}"
    if len(entry.attempts) > entry.losses + 1:
        before = next(attempt for attempt in entry.attempts[-2::-1] if not attempt.lost)
        if last.verdict is Verdict.PASS:
            cause = f" ({before.interference})" if before.interference else ""
            cause += f" (on {before.worker})" if before.is_remote else ""
            return Verdict.FLAKY, f"passed on attempt {last.number}, after: {before.reason}{cause}"
        if last.verdict is Verdict.SKIP:  # a retry that declines to run clears nothing
            return before.verdict, f"{before.reason}; attempt {last.number} skipped itself"
    return last.verdict, last.reason
