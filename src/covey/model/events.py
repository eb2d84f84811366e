"""What a run tells its listeners. Later releases may add kinds and fields."""

from collections.abc import Mapping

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


Event = RunStarted | TasksAdded | AttemptStarted | TaskEnded | RunStopping | RunPaused | RunUnpaused
