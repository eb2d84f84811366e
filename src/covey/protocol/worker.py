"""What a coordinator and an agent say to each other. A carrier moves the bytes, in order, and knows none of this."""

import functools

from msgspec import Struct

from covey.model.attempt import Case
from covey.model.device import DeviceState, OfferedDevice
from covey.model.gang import NetworkInterface
from covey.model.task import HostDependencies
from covey.model.worker import HostInfo, WorkerConfig
from covey.protocol.slot import AttemptFinished, SlotOrder, TasksReturned
from covey.version import __version__


class ProbeHost(Struct, tag=109, array_like=True):
    """Asks for the worker's part of a cache key."""

    slot: int
    calls: HostDependencies


class HostProbed(Struct, tag=110, array_like=True):
    slot: int
    calls: HostDependencies
    parts: dict[str, bytes]
    problem: str = ""


class Lend(Struct, tag=120, array_like=True):
    """Asks a worker to get hold of one of its devices, or to let it go."""

    device: str
    is_wanted: bool


class DeviceUpdate(Struct, tag=121, array_like=True):
    slot: int
    """Any of the worker's."""
    device: str
    state: DeviceState
    note: str = ""
    values: dict[str, bytes] = {}
    """Of its {device.FIELD}, once it is ready."""


class ReservePorts(Struct, tag=122, array_like=True):
    """Asks for a gang's two ports, its program's and its Nodes'. Without a host, it gives them back."""

    slot: int
    gang: str = ""
    host: str = ""
    port: int = 0


class PortsReserved(Struct, tag=123, array_like=True):
    slot: int
    gang: str
    ports: list[int]
    problem: str = ""


WorkerOrder = Lend | ReservePorts
WorkerUpdate = DeviceUpdate | PortsReserved

HEARTBEAT_TIMEOUT = 20.0
"""The seconds after which a coordinator gives a silent worker up. The fractions below are of these."""
PING_FRACTION = 0.1
SELF_STOP_FRACTION = 0.7
SELF_KILL_FRACTION = 0.85


class Version(Struct, tag=100, array_like=True):
    """The agent's first words, which every release must keep as they are."""

    version: str


class ConfigureWorker(Struct, tag=101, array_like=True):
    defaults: WorkerConfig
    """For what the worker was not told at its start."""
    wants_gpus: bool
    silence: float
    folders: list[tuple[bytes, bytes, bytes]]
    """For the suite's folder and the store's: its path, its identity, and a file just made within it, or none."""


class WorkerReady(Struct, tag=102, array_like=True):
    name: str
    facts: HostInfo
    labels: dict[str, list[str]]
    sees: list[bool]
    """Whether it shares each of the greeting's folders."""
    time: float
    devices: list[OfferedDevice]
    interfaces: list[NetworkInterface]


class OpenRun(Struct, tag=103, array_like=True):
    name: str
    state: bytes
    shares_state: bool
    start_folder: bytes
    """The coordinator's."""
    root: bytes


class ToSlot(Struct, tag=104, array_like=True):
    slot: int
    order: SlotOrder | WorkerOrder


class Ping(Struct, tag=105, array_like=True):
    """Comes back as it is. The lease counts from the moment in it, so it ends before the coordinator's patience."""

    sent: float


class Suspend(Struct, tag=106, array_like=True):
    """The coordinator is about to be suspended, its tasks being frozen, or is back. Comes back as it is."""

    resting: bool


class FetchChunk(Struct, tag=107, array_like=True):
    ticket: int
    digest: str
    offset: int
    size: int
    due: int
    """The bytes that the asker still lacks, of all files."""


class FileChunk(Struct, tag=108, array_like=True):
    ticket: int
    data: bytes
    problem: str = ""


class CleanUp(Struct, tag=111, array_like=True):
    shared: bool


class CleanupResult(Struct, tag=112, array_like=True):
    scratch_folders: int
    freed_bytes: int
    deferred: bool
    devices: list[str] = []


class WorkerUnavailable(Struct, tag=113, array_like=True):
    """The worker wants no further task."""

    name: str
    reason: str


class CloseRun(Struct, tag=114, array_like=True):
    pass


ToAgent = ConfigureWorker | OpenRun | ToSlot | Ping | Suspend | FetchChunk | FileChunk | ProbeHost | CleanUp | CloseRun
FromAgent = (
    Version
    | WorkerReady
    | AttemptFinished
    | TasksReturned
    | Ping
    | Suspend
    | FetchChunk
    | FileChunk
    | HostProbed
    | WorkerUpdate
    | CleanupResult
    | WorkerUnavailable
)


@functools.cache
def version() -> str:
    """The release and a digest of the messages' types. A decoder drops unknown fields, so both sides must agree."""
    from covey.protocol.fingerprint import fingerprint

    return f"{__version__}+{fingerprint(ToAgent, FromAgent, Case)}"  # cases travel packed, as bytes
