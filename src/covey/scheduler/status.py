"""Describes a run's unfinished tasks for `covey status`. It changes nothing."""

import itertools
from collections.abc import Iterator

from covey.model.control import TaskStatus
from covey.model.matrix import GroupMemo, groups_of
from covey.scheduler.scheduler import Scheduler
from covey.scheduler.tasks import TaskEntry, TaskState


class StatusView:
    """A view of a scheduler that holds until its next event."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._table = table = scheduler.table
        self._unfinished_in = GroupMemo(lambda group: [need for need in group if not table.verdict(need)])

    def unfinished(self) -> Iterator[tuple[int, str]]:
        """Yields the position and id of each task without a result, the running ones first."""
        table = self._table
        matrix = table.config.source.matrix
        yield from ((position, entry.task.id) for position, entry in table.running.items())
        children = ((position, child.id) for position, child in table.children.items())
        for position, id in itertools.chain(children, zip(matrix.positions(), matrix.ids(), strict=True)):
            if not table.verdict(position) and position not in table.running:
                yield position, id

    def status(self, position: int, id: str, seconds: float | None) -> TaskStatus:
        """Returns the status of a task that has run for so many seconds, or has not started."""
        entry = self._table.running.get(position)
        if not (entry and entry.allocation):
            return TaskStatus(id, *self._why_not_running(position))
        why = ""
        if entry.stop_reason:
            state = "stopping"
        elif entry.frozen:
            state = "paused"
        elif seconds is None:
            state, why = "waiting", f"is queued in slot {entry.allocation.slot}"
        else:
            state = "running"
        return TaskStatus(id, state, why, seconds, entry.allocation.resources.worker.name)

    def _why_not_running(self, position: int) -> tuple[str, str]:
        table = self._table
        if table.state(position) is TaskState.WAITING_ON_CHILDREN:
            return "waiting", f"waits for {table.entries[position].open_children:,} of its children"
        if table.stop_reason:
            return "waiting", "the run is stopping"
        if table.is_paused or position in table.paused_positions:
            return "paused", ""
        if awaited := list(filter(None, map(self._unfinished_in, groups_of(table.needs(position))))):
            more = sum(map(len, awaited)) - 1
            return "waiting", f"needs {table.id(awaited[0][0])}" + (f" and {more:,} more" if more else "")
        entry = table.entries.get(position) or TaskEntry(position, position, table.config.source.task(position))
        requirements = self._scheduler.placer.requirements_of(entry)
        cluster = self._scheduler.cluster
        if lock := table.lacks_lock(requirements):
            return "waiting", f"waits for the lock {lock}"
        return "waiting", cluster.why_never(requirements) or cluster.why_not_now(requirements)
