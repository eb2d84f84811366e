"""Tells a batch system's queue how much work there is, and lets idle workers go."""

import math
from collections.abc import Callable

from covey.backends.backend import WorkerLost
from covey.backends.factory import BackendFactory
from covey.model.events import Event, TasksWaiting
from covey.model.task import Resources
from covey.scheduler import messages as m
from covey.scheduler.scheduler import Scheduler
from covey.scheduler.tasks import TaskState

_INTERVAL = 0.5
_LOOKED_AT = [state for state in TaskState if state not in (TaskState.NEW, TaskState.DONE)]


class JobScaler:
    """A scaler that asks for batch jobs, and releases a worker once it has been idle for the backend's `silence`."""

    def __init__(
        self,
        factory: BackendFactory,
        scheduler: Scheduler,
        handle: Callable[[m.SchedulerEvent], None],
        emit: Callable[[Event], None],
    ) -> None:
        assert factory.job_queue
        self._queue = factory.job_queue
        self._idle_limit = factory.silence
        self._scheduler = scheduler
        self._handle = handle
        self._emit = emit
        self._seconds = _INTERVAL
        self._idle: dict[str, float] = {}  # by a worker's name
        self._used: set[str] = set()
        self._ended: set[str] = set()  # those whose jobs have been cancelled
        self._released: set[str] = set()  # those of them that were not lost
        self._told = ""

    def on_time_passed(self, seconds: float) -> bool:
        """Says whether tasks that no worker can take are to wait, since there is no worker at all."""
        table = self._scheduler.table
        workers = self._scheduler.cluster.workers
        self._seconds += seconds
        self._used.update(workers)
        for name, resources in workers.items():
            is_idle = resources.is_open and resources.cpus == resources.capacity.cpus
            self._idle[name] = self._idle.get(name, 0.0) + seconds if is_idle else 0.0
        if self._seconds >= _INTERVAL:
            self._seconds = 0.0
            self._queue.set_backlog(0 if table.is_paused or table.stop_reason else self._backlog())
            self._release_idle()
            for name in self._used - workers.keys() - self._ended:  # it has been set aside
                self._ended.add(name)
                self._released.add(name)
                self._queue.release(name, has_failed=True)
            if not workers and (jobs := self._queue.waiting_jobs()) and jobs != self._told:
                self._told = jobs
                self._emit(TasksWaiting("the run", jobs, 0))
        return not workers

    def on_worker_lost(self, lost: WorkerLost) -> bool:
        """Ends a worker's job, and says whether it has been let go before, which is worth no warning."""
        if lost.name in self._released:
            return True
        self._ended.add(lost.name)
        self._queue.release(lost.name, has_failed=lost.name not in self._used)
        return False

    def _backlog(self) -> int:
        """Returns the cores of the further workers that the waiting tasks could fill."""
        table = self._scheduler.table
        workers = self._scheduler.cluster.workers.values()
        capacity = next((each.capacity for each in workers), None)
        cores = float(table.count(TaskState.READY) + table.unfinished - table.count(*_LOOKED_AT))
        waiting = {each: keys for each, keys in table.queues.items() if not table.lacks_lock(each)}
        # What no worker like the present ones could take calls for no further one, unless that is too few for a gang.
        waiting |= {each: tasks.keys for each, tasks in table.unschedulable.items() if each.shape or not workers}
        for requirements, keys in waiting.items():
            members = max(1, requirements.shape.size) if requirements.shape else 1
            cores += len(keys) * members * (_cores_taken(requirements.demand, capacity) if capacity else 1)
        if any(each.shape for each in waiting):
            cores -= sum(each.cpus for each in workers)
        return max(0, math.ceil(cores))

    def _release_idle(self) -> None:
        table = self._scheduler.table
        gathers_gang = any(each.shape for each in (*table.queues, *table.unschedulable))
        has_hopeless = bool(table.unschedulable)  # which a worker that is there makes errors in time
        for name in list(self._scheduler.cluster.workers):
            is_needed = gathers_gang or name in table.places.values()
            is_last = len(self._scheduler.cluster.workers) == 1
            if self._idle[name] > self._idle_limit and not (is_needed or (has_hopeless and is_last)):
                self._ended.add(name)
                self._released.add(name)
                self._handle(m.WorkerRemoved(name, "was let go"))
                self._queue.release(name, has_failed=False)


def _cores_taken(demand: Resources, capacity: Resources) -> float:
    """Returns a worker's cores times the largest share of it that a task takes, such as of its GPUs."""
    pairs = [
        (demand.cpus or capacity.cpus, capacity.cpus),
        (demand.gpus, capacity.gpus),
        (demand.memory, capacity.memory),
    ]
    return capacity.cpus * max(needs / has for needs, has in pairs if has)
