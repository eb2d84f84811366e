"""Says where a run's unfinished tasks stand, and changes nothing."""

from collections.abc import Callable, Iterator

from covey.model.matrix import GroupMemo, groups_of
from covey.scheduler.cluster import ClusterResources
from covey.scheduler.resources import Requirements
from covey.scheduler.tasks import TaskEntry, TaskTable


class StatusView:
    def __init__(self, board: TaskTable, fleet: ClusterResources, want_of: Callable[[TaskEntry], Requirements]) -> None:
        self._board = board
        self._fleet = fleet
        self._want_of = want_of
        self.paused = board.paused
        self.count = board.unfinished
        self._unfinished_of = GroupMemo(lambda group: [need for need in group if not board.verdict(need)])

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
        if awaited := [*filter(None, map(self._unfinished_of, groups_of(board.needs(position))))]:
            more = sum(map(len, awaited)) - 1
            return "waiting", f"needs {board.id(awaited[0][0])}" + (f" and {more:,} more" if more else "")
        want = self._want_of(job or TaskEntry(position, 0, board.work.task(position)))
        return "waiting", self._fleet.why_never(want) or self._fleet.why_not_now(want)

    def worker(self, position: int) -> str | None:
        job = self._board.running.get(position)
        return job.grant.pool.worker.name if job and job.grant else None
