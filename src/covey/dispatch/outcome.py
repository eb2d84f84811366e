"""A task's verdict from its attempts, its needs and its children."""

from collections.abc import Sequence

from covey.dispatch.board import Board, Job
from covey.model.needs import groups_of
from covey.model.units import count
from covey.model.verdict import Verdict

Outcome = tuple[Verdict, str]


def of_attempts(job: Job, stop_reason: str = "") -> Outcome:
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


def of_needs(board: Board, needs: Sequence[int]) -> Outcome | None:
    """None if they all passed."""
    groups = [board.not_passed(group) for group in groups_of(needs)]
    red = [red for red, _ in groups if red]
    if not (culprits := red or [excused for _, excused in groups if excused]):
        return None
    first = culprits[0][0]
    more = sum(map(len, culprits)) - 1
    others = f" and {more:,} more" if more else ""
    return Verdict.BLOCKED if red else Verdict.SKIP, f"needs {board.id(first)} ({board.verdict(first)}){others}"


def with_children(board: Board, job: Job) -> Outcome:
    own, reason = of_attempts(job)
    red = [(child, verdict) for child in job.children if (verdict := board.verdict(child)) and verdict.red]
    if not red:
        return own, reason
    share = f"{len(red):,} of {count(len(job.children), 'child', 'children')} red: {board.id(red[0][0])}"
    is_unfinished = any(verdict is Verdict.CANCELLED for _, verdict in red)
    verdict = Verdict.CANCELLED if is_unfinished else own if own.red else Verdict.FAIL
    return verdict, f"{reason}; {share}" if own.red else share
