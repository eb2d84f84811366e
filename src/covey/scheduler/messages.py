"""The events that the scheduler is told, and the instructions that it answers with."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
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
from covey.protocol.worker import WorkerOrder


class TaskSource(Protocol):
    """The tasks of a run, by position. A task is made only when it is due."""

    matrix: Matrix

    def task(self, position: int) -> Task: ...

    def needs(self, position: int) -> Sequence[int]: ...


class SchedulerConfig(Struct):
    """The run that a scheduler is for."""

    source: TaskSource
    order: Iterator[int]  # every selected position, the most urgent first
    max_failures: int | None = None
    earlier: dict[int, Verdict] = {}  # the results that a resumed run has already
    expected: Mapping[str, float] = {}  # the seconds that the longer tasks took before, by id
    worker_timeout: float = 0.0  # how long a task that no worker can take waits for one to join
    failures: int = 0  # those that count towards `max_failures` already
    shares_workers: bool = False  # on a server, it may use only what the fair-share scheduler grants
    max_cpus: int | None = None  # on a server, the most cores that it may hold on each worker
    is_work_shared: bool = True  # see Worker.has_own_work
    work_places: dict[str, str] = {}  # see TaskTable.places; from before a resume
    work_name: Callable[[str], str] = str  # gives the name of a task's {work} folder
    preloads: Mapping[str, int] = {}  # by a suite's id, how many further processes of its runner are likely to pay
    has_serial_turns: bool = False  # whether each turn of --repeat waits for the one before
    compared_group: Callable[[int], Hashable] | None = None  # see WorkerAffinity


class RunOpened(Struct):
    """Tasks may start from now on."""


class WorkerAdded(Struct):
    """A worker has passed its checks."""

    worker: Worker
    pinned: Sequence[str] = ()  # the ids of the tasks that linger on its host, and must start there
    returned: Sequence[int] = ()  # the positions of those of them that still count as running in its former slots


class WorkerRemoved(Struct):
    """A worker takes no further task. Those that it has are reported one by one, as ended, lost or returned."""

    name: str
    reason: str


class DeviceStateChanged(Struct):
    """A device that the scheduler has asked for has a new state."""

    worker: str
    device: str
    state: DeviceState
    note: str = ""


class MemberLost(Struct):
    """One member of a running gang has lost its worker, and is to start again on another."""

    position: int
    rank: int


class TimePassed(Struct):
    """Some time has passed. The scheduler has no other clock."""

    seconds: float
    awaits_workers: bool = False  # whether some are about to join


class AttemptEnded(Struct, gc=False):
    """An attempt has ended, and may have added children."""

    position: int
    attempt: Attempt
    children: Sequence[ChildTask] = ()
    reusable: dict[str, TaskRecord] | None = None  # results that children had before the run was resumed
    blames_worker: bool = False  # whether it has failed for lack of a program, or of room on a disk


class TaskReturned(Struct):
    """A task that was sent to a slot has not started there, and will not."""

    position: int
    restart: str = ""  # how it is to start again, if it has started and its attempt is discarded
    avoids_worker: bool = False


class StopRequested(Struct):
    """The user has asked to stop the run, or only some tasks with their descendants."""

    reason: str
    at_once: bool = False
    positions: Sequence[int] | None = None
    by_signal: bool = False


class PauseRequested(Struct):
    """The user has asked to pause or unpause the run, or only some tasks with their descendants."""

    paused: bool
    positions: Sequence[int] | None = None


class ProcessSuspended(Struct):
    """The coordinator is suspended by Ctrl-Z, or continued by `fg`. This leaves other pauses as they are."""

    suspended: bool


class WorkLocked(Struct):
    """Another run has taken the suite's {work} folders, or has given them up."""

    is_locked: bool


class PacketBegan(Struct):
    """Several attempts have ended together. Their slots are filled in one go, at the next event of another kind."""


class WorkContinued(Struct):
    """Nothing has happened, but the scheduler has said that it has more to do."""


_WorkerEvent = WorkerAdded | WorkerRemoved | DeviceStateChanged | ResourcesGranted
_TaskEvent = PacketBegan | AttemptEnded | TaskReturned | MemberLost
ControlEvent = StopRequested | PauseRequested | ProcessSuspended
SchedulerEvent = RunOpened | TimePassed | WorkContinued | WorkLocked | _WorkerEvent | _TaskEvent | ControlEvent


class MemberPlacement(Struct):
    """Where one member of a gang runs."""

    slot: int
    cpus: int
    gpus: Sequence[int]


class StartAttempt(Struct, gc=False):
    """The instruction to start an attempt. In a busy slot, it starts when those before it have ended."""

    slot: int
    position: int
    task: Task
    attempt: int
    cpus: int
    gpus: Sequence[int]
    losses: int
    device: str = ""
    members: Sequence[MemberPlacement] = ()
    batch: int = 0
    joins_batch: bool = False
    is_pinned: bool = False


class Preload(Struct):
    """The instruction to have an idle slot start the runner whose tests this task is listing."""

    slot: int
    task: Task


class MoveMember(Struct):
    """The instruction to start a gang's lost member in another slot."""

    id: str
    rank: int
    placement: MemberPlacement | None  # None if no slot can be waited for


class SendOrder(Struct):
    """The instruction to pass an order on to a slot, or to its worker."""

    slot: int
    order: WorkerOrder


class RecordResult(Struct, gc=False):
    """The instruction to store the one result of a task."""

    record: TaskRecord


class EmitEvent(Struct):
    """The instruction to send an event to the run's listener."""

    event: Event


class Warn(Struct):
    """The instruction to add a warning to the run."""

    text: str


class EndRun(Struct):
    """The last instruction. Its `stop_reason` is empty if every task has its result."""

    stop_reason: str


Instruction = StartAttempt | Preload | MoveMember | SendOrder | RecordResult | EmitEvent | Warn | EndRun
