"""What a slot is told and what it answers, and the socket that carries both."""

import os
import socket
from typing import Generic, TypeVar

from msgspec import Struct, msgpack

from covey.model.attempt import Attempt, Contents, KeptFile
from covey.model.task import Task


class Settings(Struct):
    """What a slot needs to know before its first task."""

    worker: str
    slot: int
    environment: dict[bytes, bytes]
    start_folder: bytes
    """Where the environment's PWD is true."""
    scratch_prefix: bytes
    """How the path of each folder that this run makes for its tasks begins."""
    state: bytes
    run_folder: bytes
    """Private to this run, and gone after it."""


class Start(Struct, tag=0, array_like=True):
    """A busy slot lines it up."""

    task: Task
    attempt: int
    cpus: int = 1
    env: dict[bytes, bytes] = {}
    """What shows it its GPUs."""
    needed: dict[str, list[KeptFile]] = {}
    """The files of each {needs.NAME}."""


class Cancel(Struct, tag=1, array_like=True):
    id: str
    reason: str
    at_once: bool = False


class Pause(Struct, tag=2, array_like=True):
    id: str
    paused: bool


class Configure(Struct, tag=4, array_like=True):
    settings: Settings


Order = Start | Cancel | Pause | Configure


class Ended(Struct, tag=0, array_like=True):
    attempt: Attempt
    contents: Contents


class Broken(Struct, tag=1, array_like=True):
    """The slot cannot keep a result, so the run cannot go on."""

    reason: str


class Returned(Struct, tag=2, array_like=True):
    """These were lined up, and have not started."""

    ids: list[str]


Answer = Ended | Broken | Returned

Incoming = TypeVar("Incoming")
_LENGTH_BYTES = 4


class Channel(Generic[Incoming]):
    """Messages over a stream socket, each behind its length."""

    def __init__(self, connection: socket.socket, incoming: "msgpack.Decoder[Incoming]") -> None:
        self.connection = connection
        self.fd = connection.fileno()
        self.closed = False
        """Whether the other end is gone."""
        self._decode = incoming.decode
        self._encode = msgpack.Encoder().encode
        self._buffer = bytearray()
        self.unsent = bytearray()

    def send(self, message: Order | Answer) -> None:
        self.put(message)
        self.flush(wait=True)

    def put(self, message: Order | Answer) -> None:
        data = self._encode(message)
        self.unsent += len(data).to_bytes(_LENGTH_BYTES) + data

    def flush(self, wait: bool = False) -> None:
        """Only one end may wait, or each could wait for the other. A peer that is gone shows in `receive`."""
        try:
            while self.unsent:
                del self.unsent[: self.connection.send(self.unsent, 0 if wait else socket.MSG_DONTWAIT)]
        except BlockingIOError:
            return
        except ConnectionError:
            self.unsent.clear()

    def receive(self) -> list[Incoming]:
        """Reads once, and returns the messages which that completes."""
        try:
            data = os.read(self.fd, 65536)
        except ConnectionError:
            data = b""
        if not data:
            self.closed = True
        buffer, messages = self._buffer, []
        buffer += data
        while len(buffer) >= (end := _LENGTH_BYTES + int.from_bytes(buffer[:_LENGTH_BYTES])):
            messages.append(self._decode(buffer[_LENGTH_BYTES:end]))
            del buffer[:end]
        return messages
