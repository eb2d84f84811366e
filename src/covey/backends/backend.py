"""What the coordinator needs of a backend."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

from msgspec import Struct

from covey.model.errors import RunError
from covey.model.events import FilesMoved
from covey.model.task import Labels
from covey.model.worker import HostInfo, Worker
from covey.protocol.fair_share import ReservedGroups, ResourcesGranted
from covey.protocol.slot import AttemptFinished, SlotOrder, TasksReturned
from covey.protocol.worker import HostProbed, ProbeHost, WorkerOrder, WorkerUpdate

if TYPE_CHECKING:
    from covey.files.inputs import InputFileSystem


class ClusterLost(RunError):
    pass


class WorkerConnected(Struct):
    worker: Worker
    facts: HostInfo


class WorkerLost(Struct):
    """It takes no further task. It may never have arrived."""

    name: str
    reason: str
    is_gone: bool = True
    """Nothing more will come of its slots, and their tasks have stopped."""


BackendEvent = (
    AttemptFinished
    | TasksReturned
    | HostProbed
    | WorkerUpdate
    | WorkerConnected
    | WorkerLost
    | FilesMoved
    | ResourcesGranted
    | ReservedGroups
)


class Backend(Protocol):
    def awaited(self) -> int:
        """How many workers are known to be there, and have yet to arrive."""

    def send(self, slot: int, order: SlotOrder | ProbeHost | WorkerOrder) -> None: ...

    def wait(self, seconds: float) -> Sequence[BackendEvent]: ...

    def rest(self, resting: bool) -> None:
        """Before this process is suspended, and after."""

    def close(self) -> None:
        """Returns once no process of the run is left on any worker that still answers."""


class BackendConfig(Struct):
    """Where a run's tasks go."""

    backend: Callable[[str, str, bytes], Backend]
    """Takes the store's folder, the run's own, and the prefix of its scratch folders."""
    slots: int
    """0 until the workers tell."""
    scratch_root: str
    is_cluster: bool
    only: Labels
    patience: float
    muster: float
    """How long the start waits for workers that are there, but not ready."""
    disk: InputFileSystem | None = None
    """Where the tasks' files are, if not on this host."""
