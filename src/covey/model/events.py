"""The events that a run sends to its listener. Later releases may add kinds and fields."""

from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct

from covey.model.result import Result
from covey.model.verdict import Verdict


class RunStarted(Struct, frozen=True):
    """The run has begun. This is its first event, apart from those of an upload."""

    run: int
    tasks: int
    slots: int
    earlier: Mapping[Verdict, int] = {}
    """In a resumed run, the tasks that have their result already."""
    expected_seconds: Mapping[str, float] = {}
    """How long the longer tasks took before, by id."""
    again: Mapping[str, int] = {}
    """In a resumed run, how many results are dropped for each reason, so that their tasks run again."""
    has_tests: bool = False
    """Whether some of the tasks will add the tests of another runner, which `tasks` does not count yet."""


class TasksAdded(Struct, frozen=True):
    """A task has added children."""

    parent: str
    count: int


class AttemptStarted(Struct, frozen=True):
    """A slot has begun an attempt of a task."""

    id: str
    attempt: int
    slot: int


class TaskEnded(Struct, frozen=True):
    """A task has its result. A task that never started because the run was stopped has no such event."""

    result: Result


class RunStopping(Struct, frozen=True):
    """No further task will start, and the running ones are being stopped."""

    reason: str


class RunPaused(Struct, frozen=True):
    """The run is paused: its tasks are frozen, and their timeouts do not advance."""


class RunUnpaused(Struct, frozen=True):
    """The run goes on after a pause."""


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
    """The rest of a sentence that begins with its name, as in "is lost: ..."."""


class DeviceChanged(Struct, frozen=True):
    """A device that the run uses has a new state."""

    name: str
    worker: str
    state: str
    """queued, booting, ready or set aside."""
    note: str
    """Who holds it, or why it is set aside."""


class TasksWaiting(Struct, frozen=True):
    """No worker can take this task, nor others like it. They are errors unless one joins within `seconds`.

    With 0 seconds, they wait for something else, however long.
    """

    id: str
    reason: str
    seconds: float


class FilesMoved(Struct, frozen=True):
    """Files have been transferred: `done` bytes in this run so far, while `due` bytes are known to remain."""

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

Listener = Callable[[Event], object]
