"""The protocol between a coordinator and a worker. A local worker gets only the orders, and has no agent.

A transport moves the bytes to and from an agent, in order, and knows none of this.
"""

import functools

from msgspec import Struct

from covey.model.attempt import Case, KeyParts
from covey.model.device import DeviceState, OfferedDevice
from covey.model.gang import NetworkInterface
from covey.model.task import HostDependencies
from covey.model.worker import HostIdentity, HostInfo, LingeringTask, WorkerConfig
from covey.protocol.slot import Answer, AttemptFinished, ReadsChecked, SlotOrder, TasksReturned
from covey.version import __version__

HEARTBEAT_TIMEOUT = 20.0
"""The seconds after which a coordinator gives a silent worker up. The fractions below are of this time."""
PING_FRACTION = 0.1
SELF_STOP_FRACTION = 0.7  # an agent whose pings go unanswered stops its tasks
SELF_KILL_FRACTION = 0.85  # the system kills an agent that has not done so


class AcquireDevice(Struct, tag=120, array_like=True):
    """The order to lease one of the worker's devices. DeviceUpdates answer it."""

    device: str


class ReleaseDevice(Struct, tag=121, array_like=True):
    """The order to end the lease of a device, or the wait for it."""

    device: str


class DeviceUpdate(Struct, tag=122, array_like=True):
    """The new state of a device that was asked for."""

    slot: int  # any slot of the worker, which identifies it
    device: str
    state: DeviceState
    note: str = ""
    values: dict[str, bytes] = {}  # of its {device.FIELD}, once it is ready


class ReservePorts(Struct, tag=123, array_like=True):
    """The order to reserve two ports for the gang that this slot leads: one for its program, and one for its Nodes."""

    gang: str
    host: str
    port: int  # the program's, or 0 for any


class ReleasePorts(Struct, tag=124, array_like=True):
    """The order to free the ports that this slot has reserved."""


class PortsReserved(Struct, tag=125, array_like=True):
    """The reply to ReservePorts."""

    slot: int
    gang: str
    ports: list[int]
    problem: str = ""


class ProbeHost(Struct, tag=109, array_like=True):
    """The order to compute a remote worker's part of a cache key."""

    dependencies: HostDependencies


class HostProbed(Struct, tag=110, array_like=True):
    """The reply to ProbeHost."""

    slot: int
    dependencies: HostDependencies
    parts: KeyParts
    problem: str = ""


class WorkerWarning(Struct, tag=126, array_like=True):
    """A worker's warning for the run's summary."""

    text: str


class GpusAwaited(Struct, tag=128, array_like=True):
    """The notice that a task waits for GPUs that another run on the worker's host holds."""

    worker: str


class DropLingering(Struct, tag=127, array_like=True):
    """The order to stop and forget these tasks of an earlier agent."""

    ids: list[str]


WorkerOrder = SlotOrder | AcquireDevice | ReleaseDevice | ReservePorts | ReleasePorts | ProbeHost | DropLingering
WorkerReply = (
    AttemptFinished
    | TasksReturned
    | DeviceUpdate
    | PortsReserved
    | HostProbed
    | ReadsChecked
    | WorkerWarning
    | GpusAwaited
    | Answer
)


class Version(Struct, tag=100, array_like=True):
    """An agent's first message, whose form every release must keep."""

    version: str


class FolderToken(Struct, array_like=True):
    """The evidence by which a worker tells whether it sees one of the coordinator's folders, and not a copy."""

    folder: bytes = b""
    identity: bytes = b""  # see `folder_identity`
    token: bytes = b""  # the path of a file that has just been made within it


class ConfigureWorker(Struct, tag=101, array_like=True):
    """The coordinator's reply to a Version that matches its own."""

    defaults: WorkerConfig
    wants_gpus: bool
    heartbeat_timeout: float
    suite: FolderToken
    store: FolderToken
    store_path: bytes = b""
    checkout: bytes = b""
    mirrored: list[bytes] = []  # the folders that it must show at their own paths, if it does not see the suite's
    linger: float = 0.0
    run_key: bytes = b""  # identifies the run, and stays the same after a resume


class WorkerReady(Struct, tag=102, array_like=True):
    """The reply to ConfigureWorker, which describes the worker."""

    name: str
    info: HostInfo
    labels: dict[str, list[str]]
    sees_suite: bool
    sees_store: bool
    time: float
    devices: list[OfferedDevice]
    interfaces: list[NetworkInterface]
    work_folders: frozenset[str] = frozenset()
    identity: HostIdentity | None = None
    reached_at: str = ""
    lingering: list[LingeringTask] = []
    seconds_left: float | None = None


class OpenRun(Struct, tag=103, array_like=True):
    """The order to prepare for tasks. It has the name that the worker has in this run, and the coordinator's paths."""

    name: str
    store: bytes
    shares_store: bool
    users_folder: bytes
    root: bytes


class SlotAddressed(Struct, tag=104, array_like=True):
    """An order with the number of the slot that it is for."""

    slot: int
    order: WorkerOrder


class Ping(Struct, tag=105, array_like=True):
    """An agent's heartbeat, which the coordinator echoes. The agent's deadlines count from the time in it."""

    sent: float


class CoordinatorSuspended(Struct, tag=106, array_like=True):
    """The notice that the coordinator is being suspended with its tasks frozen, or is back. The agent echoes it."""

    suspended: bool


class FetchChunk(Struct, tag=107, array_like=True):
    """A request from either side for a part of a file."""

    request: int
    digest: str
    offset: int
    size: int
    due: int  # the bytes that the sender still lacks, of all files


class FileChunk(Struct, tag=108, array_like=True):
    """The reply to FetchChunk."""

    request: int
    data: bytes
    problem: str = ""


class DropBlob(Struct, tag=115, array_like=True):
    """The order to remove a packed checkpoint, which the coordinator has fetched or no longer wants."""

    digest: str


class CleanUp(Struct, tag=111, array_like=True):
    """The order to clean the worker, which `covey clean` sends instead of OpenRun."""

    shared: bool
    work: bool = False


class CleanupResult(Struct, tag=112, array_like=True):
    """The reply to CleanUp."""

    scratch_folders: int
    freed_bytes: int
    deferred: bool
    devices: list[str] = []


class WorkerUnavailable(Struct, tag=113, array_like=True):
    """The notice that a worker takes no further task."""

    name: str
    reason: str


class CloseRun(Struct, tag=114, array_like=True):
    """The order to end all tasks, and then the agent."""


_EitherWay = Ping | CoordinatorSuspended | FetchChunk | FileChunk
ToAgent = ConfigureWorker | OpenRun | SlotAddressed | DropBlob | CleanUp | CloseRun | _EitherWay
FromAgent = Version | WorkerReady | WorkerReply | CleanupResult | WorkerUnavailable | _EitherWay


@functools.cache
def version() -> str:
    """Returns the release and a digest of the messages' types. A decoder drops unknown fields, so both must agree."""
    from covey.protocol.fingerprint import fingerprint

    return f"{__version__}+{fingerprint(ToAgent, FromAgent, Case)}"  # cases travel packed, as bytes
