"""Says where a run's unfinished tasks stand, and changes nothing."""

from collections.abc import Iterator

from covey.dispatch.board import Board
from covey.dispatch.pool import Pool


class View:
    def __init__(self, board: Board, pool: Pool) -> None:
        self._board, self._pool = board, pool
        self.paused, self.count = board.paused, board.unfinished

    def unfinished(self) -> Iterator[tuple[int, str]]:
        """The position and id of each task without a result, the running ones first."""
        board = self._board
        yield from ((position, job.task.id) for position, job in board.running.items())
        added = ((position, child.id) for position, child in board.added.items())
        for tasks in (added, zip(board.work.matrix.positions(), board.work.matrix.ids(), strict=True)):
            yield from (task for task in tasks if not board.verdict(task[0]) and task[0] not in board.running)

    def standing(self, position: int, has_started: bool) -> tuple[str, str]:
        """A task's state, and why it waits."""
        board = self._board
        job = board.jobs.get(position)
        if job and job.grant:
            if job.stop_reason or job.frozen:
                return "stopping" if job.stop_reason else "paused", ""
            return ("running", "") if has_started else ("waiting", f"is lined up in slot {job.grant.slot}")
        if job and job.open_children:
            return "waiting", f"waits for {job.open_children:,} of its children"
        if board.stop_reason:
            return "waiting", "the run is stopping"
        if board.paused or position in board.held:
            return "paused", ""
        if needs := [need for need in board.needs(position) if not board.verdict(need)]:
            return "waiting", f"needs {board.id(needs[0])}" + (f" and {len(needs) - 1:,} more" if needs[1:] else "")
        demand = (job.task if job else board.work.task(position)).demand
        return "waiting", self._pool.why_never(demand) or self._pool.why_not_now(demand)
