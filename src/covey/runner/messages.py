"""What a slot is told and what it answers, and the socket that carries both."""

import os
import select
import socket
from collections.abc import Iterator, Sequence
from typing import Generic, Literal, TypeVar

from msgspec import Struct, msgpack

from covey.model.attempt import Attempt, Contents, KeptFile
from covey.model.device import Standing
from covey.model.task import Calls, Task


class Settings(Struct):
    """What a slot needs to know before its first task."""

    worker: str
    environment: dict[bytes, bytes]
    start_folder: bytes
    """Where the environment's PWD is true."""
    users_folder: bytes
    """What paths in messages are relative to."""
    scratch_prefix: bytes
    """How the path of each folder that this run makes for its tasks begins."""
    state: bytes
    """Where files are kept by hash."""
    spool: bytes
    shared: bytes
    run_folder: bytes
    """Private to this run, and gone after it."""
    patience: float
    """How long a task may keep those waiting that are lined up behind it."""
    slot: int = 0


class Stewards(Struct, array_like=True):
    """Where a slot finds the holders of its task's device and of the host's services."""

    device: bytes
    host: bytes
    root: bytes


class Start(Struct, tag=0, array_like=True):
    """A busy slot lines it up."""

    task: Task
    attempt: int
    cpus: int = 1
    gpus: Sequence[int] = ()
    env: dict[bytes, bytes] = {}
    """What shows it its GPUs."""
    needed: dict[str, list[KeptFile]] = {}
    """The files of each {needs.NAME}."""
    files: list[KeptFile] | None = None
    """Its own files, if they are shipped."""
    calls: Calls | None = None
    """For a remote worker to watch, since the result may be cached."""
    device: str = ""
    stewards: Stewards | None = None
    values: dict[str, bytes] = {}
    """Of its {gang.FIELD}."""
    fallback_env: dict[bytes, bytes] = {}
    min_seconds: float = 0.0
    """How long it runs before a Cancel that is not `at_once` takes effect."""


class Cancel(Struct, tag=1, array_like=True):
    id: str
    reason: str
    at_once: bool = False


class Pause(Struct, tag=2, array_like=True):
    id: str
    paused: bool


class Recall(Struct, tag=3, array_like=True):
    """Asks for nothing but what every order does: that the lined-up tasks be returned."""


class Configure(Struct, tag=4, array_like=True):
    settings: Settings


Order = Start | Cancel | Pause | Recall | Configure


Lack = Literal["folder", "program", "service", "process"]


class Ended(Struct, tag=0, array_like=True):
    id: str
    attempt: Attempt
    contents: Contents = {}
    host_parts: dict[str, bytes] | None = None
    """The cache key's parts for the task's `calls`, if they were the same before and after."""
    lacked: Lack | None = None
    """What it could not start without, or lost on its way."""


class Broken(Struct, tag=1, array_like=True):
    """The slot cannot start, or cannot keep a result, so the run cannot go on."""

    reason: str


class Returned(Struct, tag=2, array_like=True):
    """These were lined up, and have not started."""

    slot: int
    ids: list[str]


Answer = Ended | Broken | Returned


class Probe(Struct, tag=109, array_like=True):
    """Asks for the worker's part of a cache key."""

    slot: int
    calls: Calls


class Probed(Struct, tag=110, array_like=True):
    slot: int
    calls: Calls
    parts: dict[str, bytes]
    problem: str = ""


class Lend(Struct, tag=120, array_like=True):
    """Asks a worker to get hold of one of its devices, or to let it go."""

    device: str
    is_wanted: bool


class DeviceNews(Struct, tag=121, array_like=True):
    slot: int
    """Any of the worker's."""
    device: str
    standing: Standing
    note: str = ""
    values: dict[str, bytes] = {}
    """Of its {device.FIELD}, once it is ready."""


class Meet(Struct, tag=122, array_like=True):
    """Asks for a gang's two ports, its program's and its Nodes'. Without a host, it gives them back."""

    slot: int
    gang: str = ""
    host: str = ""
    port: int = 0


class Met(Struct, tag=123, array_like=True):
    slot: int
    gang: str
    ports: list[int]
    problem: str = ""


HostOrder = Lend | Meet
HostNews = DeviceNews | Met

Incoming = TypeVar("Incoming")
_LENGTH_BYTES = 4


def frame(message: Struct) -> bytes:
    data = msgpack.encode(message)
    return len(data).to_bytes(_LENGTH_BYTES) + data


class Frames(Generic[Incoming]):
    """Cuts a stream of bytes into the messages that `frame` made."""

    def __init__(self, incoming: "msgpack.Decoder[Incoming]") -> None:
        self._decode = incoming.decode
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[Incoming]:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= (end := _LENGTH_BYTES + int.from_bytes(buffer[:_LENGTH_BYTES])):
            message = self._decode(buffer[_LENGTH_BYTES:end])
            del buffer[:end]
            yield message


class Channel(Generic[Incoming]):
    """Messages over a stream socket."""

    def __init__(self, connection: socket.socket, incoming: "msgpack.Decoder[Incoming]") -> None:
        self.connection = connection
        self.fd = connection.fileno()
        self.closed = False
        """Whether the other end is gone."""
        self._frames = Frames(incoming)
        self.unsent = bytearray()
        self._may_block = True

    def send(self, message: Struct) -> None:
        self.put(message)
        self.flush(wait=True)

    def put(self, message: Struct) -> None:
        self.unsent += frame(message)

    def flush(self, wait: bool = False) -> None:
        """Only one end may wait, or each could wait for the other. A peer that is gone shows in `receive`."""
        if self._may_block and not wait:
            self.connection.setblocking(False)  # macOS ignores MSG_DONTWAIT when the buffer is full
            self._may_block = False
        while self.unsent:
            try:
                del self.unsent[: self.connection.send(self.unsent)]
            except BlockingIOError:
                if not wait:
                    return
                self._wait_for(select.POLLOUT)
            except ConnectionError:
                self.unsent.clear()

    def receive(self) -> list[Incoming]:
        """Reads once, and returns the messages which that completes."""
        data = self._read()
        if not data:
            self.closed = True
        return list(self._frames.feed(data))

    def _read(self) -> bytes:
        while True:
            try:
                return os.read(self.fd, 65536)
            except BlockingIOError:
                self._wait_for(select.POLLIN)
            except ConnectionError:
                return b""

    def _wait_for(self, event: int) -> None:
        poller = select.poll()
        poller.register(self.fd, event)
        poller.poll()
