"""TVM's framing: little-endian 32-bit integers, and texts behind their length."""

import asyncio
import contextlib
import json
import socket
from collections.abc import Awaitable, Callable
from typing import Any

from covey.model.errors import InputError

TRACKER_MAGIC = 0x2F271
RPC_MAGIC = 0xFF271
DUPLICATE = 0xFF272
MISMATCH = 0xFF273
PING, STOP, PUT, REQUEST, UPDATE_INFO, SUMMARY, PENDING_KEYS = range(1, 8)
_MAX_FRAME = 1 << 20
HANDSHAKE_TIMEOUT = 30

PEER_ERRORS = (OSError, EOFError, ValueError, RecursionError)
"""The exceptions that a peer can cause by leaving or by sending nonsense."""


def pack_integer(number: int) -> bytes:
    return number.to_bytes(4, "little", signed=True)


def pack_frame(data: bytes) -> bytes:
    return pack_integer(len(data)) + data


class TvmConnection:
    """A TCP connection that reads and writes TVM's frames."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader = reader
        self.writer = writer
        self.socket = writer.get_extra_info("socket")
        self.address = (writer.get_extra_info("peername") or ("", 0))[:2]
        # A phone that leaves the network says nothing, and a busy server is silent for hours.
        self._set_option(socket.SOL_SOCKET, "SO_KEEPALIVE", 1)
        idle = "TCP_KEEPIDLE" if hasattr(socket, "TCP_KEEPIDLE") else "TCP_KEEPALIVE"  # as macOS calls it
        for option, value in ((idle, 20), ("TCP_KEEPINTVL", 5), ("TCP_KEEPCNT", 4)):
            self._set_option(socket.IPPROTO_TCP, option, value)

    async def read_integer(self) -> int:
        return int.from_bytes(await self.reader.readexactly(4), "little", signed=True)

    async def read_frame(self) -> bytes:
        if not 0 < (size := await self.read_integer()) <= _MAX_FRAME:
            raise ValueError(f"a frame of {size} bytes")
        self.acknowledge()
        return await self.reader.readexactly(size)

    async def read_json(self) -> Any:
        return json.loads(await self.read_frame())

    def write_json(self, value: object) -> None:
        self.writer.write(pack_frame(json.dumps(value).encode()))

    async def request(self, *fields: object) -> Any:
        self.write_json(fields)
        return await asyncio.wait_for(self.read_json(), HANDSHAKE_TIMEOUT)

    def acknowledge(self) -> None:
        """Sends the ACK now. A stock peer writes a length and holds the text back until then: 40 ms, by default."""
        self._set_option(socket.IPPROTO_TCP, "TCP_QUICKACK", 1)

    def _set_option(self, level: int, option: str, value: int) -> None:
        with contextlib.suppress(OSError, AttributeError):  # not every system has each
            self.socket.setsockopt(level, getattr(socket, option), value)


async def listen(serve: Callable[[TvmConnection], Awaitable[None]], host: str, port: int) -> asyncio.Server:
    """Starts a server that calls `serve` for each connection, and closes the connection afterwards."""

    async def on_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(*PEER_ERRORS, asyncio.CancelledError), contextlib.closing(writer):
            await serve(TvmConnection(reader, writer))

    try:
        return await asyncio.start_server(on_connection, host, port, backlog=1024)
    except OSError as error:
        raise InputError(f"cannot listen on {host} port {port}: {error.strerror}; see --host and --port") from None


async def connect_to_tracker(host: str, port: int) -> TvmConnection:
    async with asyncio.timeout(HANDSHAKE_TIMEOUT):
        connection = TvmConnection(*await asyncio.open_connection(host, port))
        connection.writer.write(pack_integer(TRACKER_MAGIC))
        if await connection.read_integer() != TRACKER_MAGIC:
            connection.writer.close()
            raise ValueError("it is no tracker")
    return connection
