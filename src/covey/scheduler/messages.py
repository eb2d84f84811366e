"""What the dispatcher is told (facts), and what it answers (orders)."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

from msgspec import Struct

from covey.model.attempt import Attempt
from covey.model.device import DeviceState
from covey.model.events import Event
from covey.model.matrix import Matrix
from covey.model.result import TaskRecord
from covey.model.task import ChildTask, Task
from covey.model.verdict import Verdict
from covey.model.worker import Worker
from covey.protocol.fair_share import ResourcesGranted


class TaskSource(Protocol):
    """The tasks of a run, by position. One is made only when it is due."""

    matrix: Matrix

    def task(self, position: int) -> Task: ...

    def needs(self, position: int) -> Sequence[int]: ...


class SchedulerConfig(Struct):
    """The run that a dispatcher is for."""

    work: TaskSource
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


class RunOpened(Struct):
    """Tasks may start."""


class WorkerAdded(Struct):
    worker: Worker


class WorkerRemoved(Struct):
    """It takes no further task. Those that it has are reported one by one, as ended, lost or returned."""

    name: str
    reason: str


class DeviceStateChanged(Struct):
    worker: str
    device: str
    state: DeviceState
    note: str = ""


class MemberLost(Struct):
    """One member of a running gang is to start again on another worker."""

    position: int
    rank: int


class TimePassed(Struct):
    seconds: float
    awaits_workers: bool = False
    """Some are about to join."""


class AttemptEnded(Struct):
    position: int
    attempt: Attempt
    children: Sequence[ChildTask] = ()
    reusable: dict[str, TaskRecord] | None = None
    """Results that some of the children had before the run was resumed."""


class TaskReturned(Struct):
    """A task that was lined up in a slot has not started there, and will not."""

    position: int


class StopRequested(Struct):
    reason: str
    at_once: bool = False
    positions: Sequence[int] | None = None
    """None for the whole run. The children of these are meant too."""
    by_signal: bool = False


class PauseRequested(Struct):
    paused: bool
    positions: Sequence[int] | None = None


class ProcessSuspended(Struct):
    """By Ctrl-Z, and no longer by `fg`; this leaves other pauses as they are."""

    suspended: bool


class Continued(Struct):
    """Nothing has happened, but the dispatcher said that it has more to do."""


SchedulerEvent = (
    RunOpened
    | WorkerAdded
    | WorkerRemoved
    | DeviceStateChanged
    | MemberLost
    | TimePassed
    | AttemptEnded
    | TaskReturned
    | StopRequested
    | PauseRequested
    | ProcessSuspended
    | Continued
    | ResourcesGranted
)


class MemberPlacement(Struct):
    """Where one member of a gang runs."""

    slot: int
    cpus: int
    gpus: Sequence[int]


class StartAttempt(Struct):
    """In a busy slot, it starts when those before it have ended."""

    slot: int
    position: int
    task: Task
    attempt: int
    cpus: int
    gpus: Sequence[int]
    losses: int
    device: str = ""
    seats: Sequence[MemberPlacement] = ()


class MoveMember(Struct):
    id: str
    rank: int
    seat: MemberPlacement | None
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


class RecordResult(Struct):
    """Keep this, the one result of a task."""

    record: TaskRecord


class EmitEvent(Struct):
    event: Event


class EndRun(Struct):
    stop_reason: str
    """Empty if every task has its result."""


Instruction = StartAttempt | MoveMember | Lend | Recall | Cancel | Freeze | RecordResult | EmitEvent | EndRun
