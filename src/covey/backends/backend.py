"""The interface between a coordinator and its backend."""

from collections.abc import Collection, Sequence
from typing import Protocol, runtime_checkable

from msgspec import Struct

from covey.model.errors import RunError
from covey.model.events import FilesMoved
from covey.model.worker import HostInfo, Worker
from covey.protocol.fair_share import ReservedGroups, ResourcesGranted
from covey.protocol.worker import WorkerOrder, WorkerReply


class ClusterLost(RunError):
    """Raised when the workers can no longer be reached, as after the death of Dask's scheduler."""

    def __init__(self, message: str, stop_reason: str = "") -> None:
        """`stop_reason` is given if no worker could be used in the first place, and nothing was lost."""
        super().__init__(message)
        self.stop_reason = stop_reason


class WorkerConnected(Struct):
    """A worker has described itself, and takes orders."""

    worker: Worker
    info: HostInfo


class WorkerLost(Struct):
    """A worker takes no further task. It may never have connected."""

    name: str
    reason: str
    is_gone: bool = True  # whether its tasks have stopped, and nothing more will come of its slots
    may_return: bool = False


BackendEvent = WorkerReply | WorkerConnected | WorkerLost | FilesMoved | ResourcesGranted | ReservedGroups


class Backend(Protocol):
    """A coordinator's connection to all of its workers."""

    def pending_workers(self) -> Collection[str]:
        """Returns the addresses of the workers that have yet to connect. An empty one stands for unnamed ones."""

    def send(self, slot: int, order: WorkerOrder) -> None:
        """Sends an order to a slot or its worker, at the latest in the next `wait`."""

    def wait(self, seconds: float) -> Sequence[BackendEvent]:
        """Returns the events that have come, after waiting at most so long for the first."""

    def set_suspended(self, suspended: bool) -> None:
        """Is called before this process is suspended, and after."""

    def close(self) -> None:
        """Returns once no process of the run is left on any worker that still answers."""


@runtime_checkable
class JobQueue(Protocol):
    """The further methods of a transport that gets its workers by submitting jobs to a batch system."""

    def set_backlog(self, cpus: int) -> None:
        """Says for how many cores there is work that the present workers cannot start."""

    def release(self, worker: str, has_failed: bool) -> None:
        """Ends the job of a worker that is idle, or of no use."""

    def waiting_jobs(self) -> str:
        """Describes the jobs that have yet to start. It is empty if there are none."""
