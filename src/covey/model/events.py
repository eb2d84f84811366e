"""What a run tells its listeners. Later releases may add kinds and fields."""

from msgspec import Struct

from covey.model.result import Result


class RunStarted(Struct, frozen=True):
    run: int
    tasks: int
    slots: int


class AttemptStarted(Struct, frozen=True):
    id: str
    attempt: int
    slot: int


class TaskEnded(Struct, frozen=True):
    """Comes once for each task that started or was skipped."""

    result: Result


class RunStopping(Struct, frozen=True):
    """No further task will start, and the running ones are being stopped."""

    reason: str


class RunPaused(Struct, frozen=True):
    """The tasks and their clocks stand still."""


class RunUnpaused(Struct, frozen=True):
    """The tasks go on."""


Event = RunStarted | AttemptStarted | TaskEnded | RunStopping | RunPaused | RunUnpaused
