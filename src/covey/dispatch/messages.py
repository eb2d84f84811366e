"""What the dispatcher is told (facts), and what it answers (orders)."""

from collections.abc import Iterator

from msgspec import Struct

from covey.model.attempt import Attempt
from covey.model.events import Event
from covey.model.result import Record
from covey.model.task import Task


class Submitted(Struct):
    run: int
    tasks: Iterator[tuple[int, Task]]
    """Each with its position. One is taken only when it can start."""
    max_failures: int | None = None


class AttemptEnded(Struct):
    run: int
    position: int
    attempt: Attempt


class StopAsked(Struct):
    run: int
    reason: str
    at_once: bool = False


class PauseAsked(Struct):
    run: int


class UnpauseAsked(Struct):
    run: int


class Nudged(Struct):
    """Nothing has happened, but the dispatcher said that it has more to do."""


Fact = Submitted | AttemptEnded | StopAsked | PauseAsked | UnpauseAsked | Nudged


class Start(Struct):
    slot: int
    run: int
    position: int
    task: Task
    attempt: int


class Cancel(Struct):
    slot: int
    reason: str
    at_once: bool


class Freeze(Struct):
    slot: int


class Thaw(Struct):
    slot: int


class Finish(Struct):
    """Keep this, the one result of a task."""

    run: int
    record: Record


class Announce(Struct):
    run: int
    event: Event


class Close(Struct):
    run: int
    stop_reason: str
    """Empty if every task has its result."""


Instruction = Start | Cancel | Freeze | Thaw | Finish | Announce | Close
