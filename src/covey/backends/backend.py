"""The interface between a coordinator and its backend."""

from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct

from covey.model.errors import RunError
from covey.model.events import FilesMoved
from covey.model.worker import HostInfo, Worker
from covey.protocol.fair_share import ReservedGroups, ResourcesGranted
from covey.protocol.worker import WorkerOrder, WorkerReply


class ClusterLost(RunError):
    """Raised when the workers can no longer be reached, as after the death of Dask's scheduler."""


class WorkerConnected(Struct):
    """A worker has described itself, and takes orders."""

    worker: Worker
    info: HostInfo


class WorkerLost(Struct):
    """A worker takes no further task. It may never have connected."""

    name: str
    reason: str
    is_gone: bool = True  # whether its tasks have stopped, and nothing more will come of its slots


BackendEvent = WorkerReply | WorkerConnected | WorkerLost | FilesMoved | ResourcesGranted | ReservedGroups


class Backend(Protocol):
    """A coordinator's connection to all of its workers."""

    def pending_workers(self) -> int:
        """Returns how many workers are known to be there, and have yet to connect."""

    def send(self, slot: int, order: WorkerOrder) -> None:
        """Sends an order to a slot or its worker, at the latest in the next `wait`."""

    def wait(self, seconds: float) -> Sequence[BackendEvent]:
        """Returns the events that have come, after waiting at most so long for the first."""

    def set_suspended(self, suspended: bool) -> None:
        """Is called before this process is suspended, and after."""

    def close(self) -> None:
        """Returns once no process of the run is left on any worker that still answers."""
