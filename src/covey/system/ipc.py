"""The framing that covey's processes use on sockets: each message is its length, and then its MessagePack."""

import os
import select
import socket
import zlib
from collections.abc import Iterator
from typing import Generic, TypeVar

from msgspec import Struct, msgpack

Incoming = TypeVar("Incoming")
_LENGTH_BYTES = 4


def frame(message: Struct) -> bytes:
    data = msgpack.encode(message)
    return len(data).to_bytes(_LENGTH_BYTES) + data


class FrameDecoder(Generic[Incoming]):
    """A decoder that cuts a stream of bytes into the messages that `frame` made."""

    def __init__(self, incoming: "msgpack.Decoder[Incoming]") -> None:
        self._decode = incoming.decode
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[Incoming]:
        """Adds received bytes, and yields the messages that they complete."""
        buffer = self._buffer
        buffer += data
        while len(buffer) >= (end := _LENGTH_BYTES + int.from_bytes(buffer[:_LENGTH_BYTES])):
            message = self._decode(buffer[_LENGTH_BYTES:end])
            del buffer[:end]
            yield message


class Channel(Generic[Incoming]):
    """A stream socket that sends and receives framed messages."""

    def __init__(self, connection: socket.socket, incoming: "msgpack.Decoder[Incoming]") -> None:
        self.connection = connection
        self.fd = connection.fileno()
        self.closed = False
        """Whether the other end is gone."""
        self._frames = FrameDecoder(incoming)
        self.unsent = bytearray()
        self._may_block = True

    def send(self, message: Struct) -> None:
        """Sends a message, and waits until the socket has taken all of it."""
        self.put(message)
        self.flush(wait=True)

    def put(self, message: Struct) -> None:
        """Buffers a message until the next `flush`."""
        self.unsent += frame(message)

    def flush(self, wait: bool = False) -> None:
        """Sends what is buffered. Only one end may `wait`, or both could block. A lost peer shows in `receive`."""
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


def pack(value: object) -> bytes:
    """Returns the value as compressed MessagePack, in which large values are stored and uploaded."""
    return zlib.compress(msgpack.encode(value), 1)
