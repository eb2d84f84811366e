"""Keeps the turns of tasks that may be compared on one worker, so that a difference between them is their own."""

from collections import Counter
from collections.abc import Callable, Hashable

from msgspec.structs import replace

from covey.model.ids import task_name
from covey.scheduler.cluster import ClusterResources
from covey.scheduler.tasks import TaskEntry, TaskTable


class WorkerAffinity:
    """The worker of each group. `group_of` gives the group of the task at a position, or None if it has none."""

    def __init__(self, group_of: Callable[[int], Hashable], table: TaskTable, cluster: ClusterResources) -> None:
        self._group_of = group_of
        self._table = table
        self._cluster = cluster
        self._workers: dict[Hashable, str] = {}
        self._groups = Counter[str]()  # by worker

    def narrow(self, entry: TaskEntry) -> None:
        """Binds a task to its group's worker. A group whose worker is lost or set aside gets another."""
        own = entry.requirements
        if entry.attempts or entry.position in self._table.children or own.shape or entry.task.runner:
            return
        if (group := self._group_of(entry.position)) is None:
            return
        key = group, own.demand.labels, own.demand.device, own.places  # tasks that differ in these may share no worker
        workers = self._cluster.workers
        set_aside = self._table.set_aside.get(task_name(entry.task.id), ())

        def can_take(name: str) -> bool:
            is_there = name in workers and name not in set_aside and workers[name].has_time_for(own)
            return is_there and not self._cluster.why_never(replace(own, places=own.places | {name}))

        if not can_take(self._workers.get(key, "")):
            by_load = sorted(workers, key=lambda name: (self._groups[name] + 1) / workers[name].capacity.cpus)
            if not (chosen := next(filter(can_take, by_load), None)):
                return
            self._workers[key] = chosen
            self._groups[chosen] += 1
        entry.requirements = replace(own, places=own.places | {self._workers[key]})
