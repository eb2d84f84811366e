"""The protocols of a device daemon, which holds a device or a host's services for longer than a task.

The process that starts it sends a DaemonConfig and receives DaemonStatus messages. Slots send requests to its socket.
"""

import select
import socket
from collections.abc import Callable
from typing import TypeVar

from msgspec import Struct, msgpack

from covey.model.attempt import FileEntry
from covey.model.device import Device, DeviceState, Service
from covey.model.task import Task
from covey.protocol.slot import SlotConfig
from covey.system.ipc import Channel

DURING_TASK = " during the task"  # in a HealthReport, which `covey.service` shows without it


class DaemonConfig(Struct):
    """A daemon's first message, which says which devices it may lease, and for whom."""

    devices: list[Device]  # it leases the first that is free and works; without any, it holds a host's services
    slot_config: SlotConfig
    mark: str
    holder: str
    owner_uses_device: bool  # if so, and the lease is revoked, the owner must let go or be killed


class DaemonStatus(Struct):
    """The new state of a daemon's device, or else a warning for the run."""

    state: DeviceState
    device: str = ""
    values: dict[str, bytes] = {}
    note: str = ""
    warning: str = ""


class BeginTask(Struct, tag=0, array_like=True):
    """The notice that a task is about to use the device."""

    task: str


class StartService(Struct, tag=1, array_like=True):
    """The request to start a service unless it runs already."""

    service: Service
    values: dict[str, bytes]  # those of the device, and of the services before it
    root: bytes
    files: list[FileEntry] | None = None  # the suite's files, if they were shipped
    tree: FileEntry | None = None
    setups: list[bytes] = []  # the folders of those that it names


class StopServices(Struct, tag=2, array_like=True):
    """The request to end the services that were asked for on this connection."""


class DeployTask(Struct, tag=3, array_like=True):
    """The request to put a task's files on the device, and to say how the task is started there."""

    task: Task
    root: bytes
    folders: dict[str, bytes]  # the host's paths behind its late placeholders


class CollectTask(Struct, tag=4, array_like=True):
    """The request to end what is left of a task on the device, and to bring its files back."""

    has_ended: bool  # whether the device has reported the task's end
    has_metrics: bool


class CheckHealth(Struct, tag=5, array_like=True):
    """The question whether the device and the services have lasted through a task."""

    has_failure: bool  # whether the task did not pass, or has a case that failed as is known
    excused_task: str = ""  # its id, if that failure would count as known or as a skip


class PlaceholderValues(Struct, tag=0, array_like=True):
    """The reply to most requests, with the values that the task may use."""

    values: dict[str, bytes] = {}
    env: dict[bytes, bytes] = {}
    pid: int = 0  # of a service


class DeviceLaunch(Struct, tag=1, array_like=True):
    """The reply to DeployTask: what to start on the host, so that the task runs on the device."""

    argv: list[bytes]
    env: dict[bytes, bytes] = {}
    done: bytes = b""  # a regex for the marker that the output must end with; its group `status` is the exit status
    lingers: bool = False  # whether the process might keep running after the marker
    prefix: bytes = b""  # what stands before the host's paths there; with one, the task lives while its stdin is open
    files: list[FileEntry] = []  # all that the task has there
    launcher: bytes = b""  # the name of the host's program, if that is not the task's own


class HealthReport(Struct, tag=2, array_like=True):
    """The reply to CheckHealth."""

    crash: str = ""  # names a service that printed one of its `failed` lines
    death: str = ""  # names a service that printed such a line, or that exited
    notes: list[str] = []


class RequestFailed(Struct, tag=3, array_like=True):
    """The reply to any request that could not be carried out."""

    reason: str
    blames_device: bool = False
    console: bytes = b""
    is_interference: bool = False  # whether the cause lies outside the task, as with a service that does not start


DaemonRequest = BeginTask | StartService | StopServices | DeployTask | CollectTask | CheckHealth
DaemonReply = PlaceholderValues | DeviceLaunch | HealthReport | RequestFailed
_Reply = TypeVar("_Reply", PlaceholderValues, DeviceLaunch, HealthReport)
_DECODER: msgpack.Decoder[DaemonReply] = msgpack.Decoder(DaemonReply)


class DaemonError(Exception):
    """A RequestFailed as an exception."""

    def __init__(self, reply: RequestFailed) -> None:
        super().__init__(reply.reason)
        self.reply = reply


class DaemonClient:
    """A connection to a daemon's socket. The daemon gives up a request whose connection is closed."""

    def __init__(self, address: bytes, wait: Callable[[int], object] = lambda fd: select.select([fd], [], [])) -> None:
        """`wait` returns once the descriptor can be read."""
        self._channel = Channel(socket.socket(socket.AF_UNIX), _DECODER)
        self._wait = wait
        try:
            self._channel.connection.connect(address)
        except OSError:
            self._channel.closed = True

    def request(self, request: DaemonRequest, reply_type: type[_Reply]) -> _Reply:
        """Returns the reply, or raises DaemonError."""
        channel = self._channel
        if not channel.closed:
            channel.send(request)
        while not channel.closed:
            self._wait(channel.fd)
            for reply in channel.receive():
                if isinstance(reply, RequestFailed):
                    raise DaemonError(reply)
                assert isinstance(reply, reply_type)
                return reply
        raise DaemonError(RequestFailed("the process that held its device or services has ended", blames_device=True))

    def close(self) -> None:
        self._channel.connection.close()
