"""What is asked of a steward: the process that holds a device, or a host's services, for longer than a task."""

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


class BeginTask(Struct, tag=0, array_like=True):
    """A task is about to use the device."""

    task: str


class StartService(Struct, tag=1, array_like=True):
    service: Service
    values: dict[str, bytes]
    """Those of the device, and of the services before it."""
    root: bytes
    files: list[FileEntry] | None = None
    """If the suite's files were shipped."""


class StopServices(Struct, tag=2, array_like=True):
    """Ends the services that were asked for on this connection."""


class DeployTask(Struct, tag=3, array_like=True):
    task: Task
    root: bytes
    folders: dict[str, bytes]
    """The host's paths behind its late placeholders."""


class CollectTask(Struct, tag=4, array_like=True):
    """After the task's processes on the host have ended."""

    was_whole: bool
    """Whether the device said that it had ended."""
    has_metrics: bool


class CheckHealth(Struct, tag=5, array_like=True):
    """Asks whether the device and the services have lasted through the task."""

    has_failure: bool
    """Whether it did not pass, or has a case that failed as is known."""


class PlaceholderValues(Struct, tag=0, array_like=True):
    values: dict[str, bytes] = {}
    env: dict[bytes, bytes] = {}


class DeviceLaunch(Struct, tag=1, array_like=True):
    """What to start on the host, so that a command runs on the device."""

    argv: list[bytes]
    env: dict[bytes, bytes] = {}
    done: bytes = b""
    """A regex for the words that the output must end with. Its group `status` is the exit status."""
    lingers: bool = False
    """It may not end by itself after them."""
    prefix: bytes = b""
    """What stands before the host's paths on the device. With one, the command lives while its stdin is open."""
    files: list[FileEntry] = []
    """All that it has there."""
    launcher: bytes = b""
    """The name of the host's program, if that is not the task's own."""


class HealthReport(Struct, tag=2, array_like=True):
    crash: str = ""
    """Names a service that printed one of its `failed` lines."""
    death: str = ""
    """Names one that did so, or ended."""
    notes: list[str] = []


class RequestFailed(Struct, tag=3, array_like=True):
    reason: str
    blames_device: bool = False
    console: bytes = b""
    is_interference: bool = False
    """The cause lies outside the task, as with a service that does not start."""


DaemonRequest = BeginTask | StartService | StopServices | DeployTask | CollectTask | CheckHealth
DaemonReply = PlaceholderValues | DeviceLaunch | HealthReport | RequestFailed
Wanted = TypeVar("Wanted", PlaceholderValues, DeviceLaunch, HealthReport)
_DECODER: msgpack.Decoder[DaemonReply] = msgpack.Decoder(DaemonReply)


class DaemonError(Exception):
    def __init__(self, refused: RequestFailed) -> None:
        super().__init__(refused.reason)
        self.refused = refused


class DaemonClient:
    """A steward gives up what it does for a line that is closed."""

    def __init__(self, address: bytes, wait: Callable[[int], object] = lambda fd: select.select([fd], [], [])) -> None:
        """`wait` returns once the descriptor can be read."""
        self._channel = Channel(socket.socket(socket.AF_UNIX), _DECODER)
        self._wait = wait
        try:
            self._channel.connection.connect(address)
        except OSError:
            self._channel.closed = True

    def ask(self, request: DaemonRequest, kind: type[Wanted]) -> Wanted:
        channel = self._channel
        if not channel.closed:
            channel.send(request)
        while not channel.closed:
            self._wait(channel.fd)
            for reply in channel.receive():
                if isinstance(reply, RequestFailed):
                    raise DaemonError(reply)
                assert isinstance(reply, kind)
                return reply
        raise DaemonError(RequestFailed("the process that held its device or services has ended", blames_device=True))

    def close(self) -> None:
        self._channel.connection.close()


class DaemonConfig(Struct):
    devices: list[Device]
    """It leases the first that is free and works. Without any, it keeps a host's services."""
    settings: SlotConfig
    mark: str
    holder: str
    holder_uses_it: bool
    """The owner itself, and not only processes with the mark. If the lease is revoked, it must let go or die."""


class DaemonStatus(Struct):
    state: DeviceState
    device: str = ""
    values: dict[str, bytes] = {}
    note: str = ""
