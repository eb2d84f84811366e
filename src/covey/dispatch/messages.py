"""What the dispatcher is told (facts), and what it answers (orders)."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

from msgspec import Struct

from covey.dispatch.claims import Allotted
from covey.model.attempt import Attempt
from covey.model.device import Standing
from covey.model.events import Event
from covey.model.matrix import Matrix
from covey.model.result import Record
from covey.model.task import Child, Task
from covey.model.verdict import Verdict
from covey.model.worker import Worker


class Work(Protocol):
    """The tasks of a run, by position. One is made only when it is due."""

    matrix: Matrix

    def task(self, position: int) -> Task: ...

    def needs(self, position: int) -> Sequence[int]: ...


class Assignment(Struct):
    """The run that a dispatcher is for."""

    work: Work
    order: Iterator[int]
    """Every selected position, the most urgent first."""
    max_failures: int | None = None
    earlier: dict[int, Verdict] = {}
    """The results that a resumed run has already."""
    expected: Mapping[str, float] = {}
    """How long the longer tasks took before, by id."""
    patience: float = 0.0
    """How long a task that no worker can take waits for one to join."""
    failures: int = 0
    """Those that count towards `max_failures` already."""


class Opened(Struct):
    """Tasks may start."""


class Joined(Struct):
    worker: Worker


class Left(Struct):
    """It takes no further task. Those that it has are reported one by one, as ended, lost or returned."""

    name: str
    reason: str


class DeviceChanged(Struct):
    worker: str
    device: str
    standing: Standing
    note: str = ""


class SeatLost(Struct):
    """One member of a running gang is to start again on another worker."""

    position: int
    rank: int


class Ticked(Struct):
    seconds: float
    awaits_workers: bool = False
    """Some are about to join."""


class AttemptEnded(Struct):
    position: int
    attempt: Attempt
    children: Sequence[Child] = ()
    reusable: dict[str, Record] | None = None
    """Results that some of the children had before the run was resumed."""


class Returned(Struct):
    """A task that was lined up in a slot has not started there, and will not."""

    position: int


class StopAsked(Struct):
    reason: str
    at_once: bool = False
    positions: Sequence[int] | None = None
    """None for the whole run. The children of these are meant too."""
    by_signal: bool = False


class PauseAsked(Struct):
    paused: bool
    positions: Sequence[int] | None = None


class Suspended(Struct):
    """By Ctrl-Z, and no longer by `fg`; this leaves other pauses as they are."""

    suspended: bool


class Nudged(Struct):
    """Nothing has happened, but the dispatcher said that it has more to do."""


Fact = (
    Opened
    | Joined
    | Left
    | DeviceChanged
    | SeatLost
    | Ticked
    | AttemptEnded
    | Returned
    | StopAsked
    | PauseAsked
    | Suspended
    | Nudged
    | Allotted
)


class Seat(Struct):
    """Where one member of a gang runs."""

    slot: int
    cpus: int
    gpus: Sequence[int]


class Start(Struct):
    """In a busy slot, it starts when those before it have ended."""

    slot: int
    position: int
    task: Task
    attempt: int
    cpus: int
    gpus: Sequence[int]
    losses: int
    device: str = ""
    seats: Sequence[Seat] = ()


class Reseat(Struct):
    id: str
    rank: int
    seat: Seat | None
    """None if there is no room to wait for."""


class Lend(Struct):
    slot: int
    """Any of the worker's."""
    device: str
    is_wanted: bool


class Recall(Struct):
    """Have the slot return the tasks that are lined up in it."""

    slot: int


class Cancel(Struct):
    slot: int
    id: str
    reason: str
    at_once: bool


class Freeze(Struct):
    slot: int
    id: str
    frozen: bool


class Finish(Struct):
    """Keep this, the one result of a task."""

    record: Record


class Announce(Struct):
    event: Event


class Close(Struct):
    stop_reason: str
    """Empty if every task has its result."""


Instruction = Start | Reseat | Lend | Recall | Cancel | Freeze | Finish | Announce | Close
