"""What a run tells its listeners. Later releases may add kinds and fields."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from covey.model.result import Result
from covey.model.verdict import Verdict


class RunStarted(Struct, frozen=True):
    run: int
    tasks: int
    slots: int
    earlier: Mapping[Verdict, int] = {}
    """In a resumed run, the tasks that have their result already."""
    expected_seconds: Mapping[str, float] = {}
    """How long the longer tasks took before, by id."""


class TasksAdded(Struct, frozen=True):
    """A task has added children."""

    parent: str
    count: int


class AttemptStarted(Struct, frozen=True):
    id: str
    attempt: int
    slot: int


class TaskEnded(Struct, frozen=True):
    """Comes once for each task that gets a result before the run is stopped, and each that the stop ends."""

    result: Result


class RunStopping(Struct, frozen=True):
    """No further task will start, and the running ones are being stopped."""

    reason: str


class RunPaused(Struct, frozen=True):
    """The tasks and their clocks stand still."""


class RunUnpaused(Struct, frozen=True):
    """The tasks go on."""


class WorkerJoined(Struct, frozen=True):
    """A worker of a cluster has passed its checks, and takes tasks."""

    name: str
    slots: int
    lacks: Sequence[str] = ()
    """Tools that it does not have; it gets no task that names one."""


class WorkerLeft(Struct, frozen=True):
    """A worker was lost, left out or set aside."""

    name: str
    reason: str
    """Goes on from its name, as in "is lost: ..."."""


class DeviceChanged(Struct, frozen=True):
    name: str
    worker: str
    state: str
    """queued, booting, ready or set aside."""
    note: str
    """Who holds it, or why it is set aside."""


class TasksWaiting(Struct, frozen=True):
    """No worker can take this task, nor others like it. They are errors unless one joins within `seconds`."""

    id: str
    reason: str
    seconds: float


class FilesMoved(Struct, frozen=True):
    """The bytes that have gone to and from workers in this run, and those that are known to be due."""

    done: int
    due: int


Event = (
    RunStarted
    | TasksAdded
    | AttemptStarted
    | TaskEnded
    | RunStopping
    | RunPaused
    | RunUnpaused
    | WorkerJoined
    | WorkerLeft
    | DeviceChanged
    | TasksWaiting
    | FilesMoved
)
