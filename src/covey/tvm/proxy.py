"""TVM's RPC proxy, for servers that can only dial out."""

import asyncio
import contextlib
import secrets
from collections.abc import Callable
from typing import Any

from msgspec import Struct, field

from covey.tvm import wire

_CLIENT_TIMEOUT = 600
_POLL_INTERVAL = 1.0
_GRANT_TIMEOUT = 5.0
_OTHER_ROLE = {"client": "server", "server": "client"}


class _ProxyPeer(Struct, eq=False):
    """A server or a client that has connected. Its greeting is `ROLE:KEY`, and then any options."""

    connection: wire.TvmConnection
    greeting: bytes
    partner: "asyncio.Future[_ProxyPeer]" = field(default_factory=asyncio.Future)


class TvmProxy:
    """Pairs a server with a client that has the same key, and copies their bytes."""

    def __init__(self, tracker: tuple[str, int] | None, log: Callable[[str], object]) -> None:
        self._tracker = tracker
        self._log = log
        self._waiting: dict[tuple[str, str], _ProxyPeer] = {}  # by role and key
        self.address: tuple[str | None, int] = (None, 0)
        """What the tracker tells clients. Without a host, it gives the one that it sees."""

    async def serve(self, connection: wire.TvmConnection) -> None:
        """Serves one connection: waits for its partner, and passes on all that it sends."""
        async with asyncio.timeout(wire.HANDSHAKE_TIMEOUT):
            if await connection.read_integer() != wire.RPC_MAGIC:
                return
            peer = _ProxyPeer(connection, await connection.read_frame())
        role, _, key = peer.greeting.decode().partition(" ")[0].partition(":")
        tasks: list[asyncio.Future[Any]] = []
        try:
            if role == "server" and self._tracker:
                tasks.append(asyncio.create_task(self._advertise(peer, key, self._tracker)))
            elif refusal := self._pair(peer, role, key):
                connection.writer.write(wire.pack_integer(refusal))
                return
            # Neither side sends before it is paired, so a read that ends earlier means that it has left.
            first_read = asyncio.create_task(_read(connection))
            tasks.append(first_read)
            timeout = _CLIENT_TIMEOUT if role == "client" else None
            await asyncio.wait([peer.partner, tasks[-1]], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
            if not peer.partner.done():
                connection.writer.write(wire.pack_integer(wire.MISMATCH))
                return
            with contextlib.closing(peer.partner.result().connection.writer) as to_partner:
                data = await first_read
                while data:
                    to_partner.write(data)
                    await to_partner.drain()
                    data = await _read(connection)
        finally:
            self._withdraw(peer)
            for task in tasks:
                task.cancel()

    def _pair(self, peer: _ProxyPeer, role: str, key: str) -> int | None:
        """Pairs the peer with one that waits, or lets it wait. Returns the code of a refusal if it can do neither."""
        if other := self._waiting.pop((_OTHER_ROLE.get(role, ""), key), None):
            for one, partner in ((peer, other), (other, peer)):
                one.connection.writer.write(wire.pack_integer(wire.RPC_MAGIC) + wire.pack_frame(partner.greeting))
                one.partner.set_result(partner)
            addresses = (*peer.connection.address, *other.connection.address)
            self._log("{}:{} is paired with {}:{} for {}".format(*addresses, key))
            return None
        if self._tracker or role not in _OTHER_ROLE:
            return wire.MISMATCH
        return None if self._waiting.setdefault((role, key), peer) is peer else wire.DUPLICATE

    def _withdraw(self, peer: _ProxyPeer) -> None:
        self._waiting = {name: other for name, other in self._waiting.items() if other is not peer}

    async def _advertise(self, server: _ProxyPeer, key: str, address: tuple[str, int]) -> None:
        """Keeps the server on offer at the tracker, over a connection of its own, so the offer ends when it leaves."""
        while not server.partner.done():
            try:
                tracker = await wire.connect_to_tracker(*address)
                with contextlib.closing(tracker.writer):
                    await tracker.request(wire.UPDATE_INFO, {"key": f"server:{key}", "addr": self.address})
                    while not server.partner.done():
                        await self._offer(server, key, tracker)
                    await asyncio.Future()  # the tracker shows the holder until the session ends
            except wire.PEER_ERRORS as error:
                self._log(f"cannot offer {key} to the tracker: {error or 'it does not answer'}")
                await asyncio.sleep(_GRANT_TIMEOUT / 2)

    async def _offer(self, server: _ProxyPeer, key: str, tracker: wire.TvmConnection) -> None:
        """Offers the server under a new match key. Returns once it is paired, or its grant has gone unused."""
        self._withdraw(server)
        match_key = f"{key}:{secrets.token_hex(8)}"
        unused_for = 0.0
        self._waiting["server", match_key] = server
        await tracker.request(wire.PUT, key, [self.address[1], match_key], self.address[0])
        while unused_for < _GRANT_TIMEOUT:
            await asyncio.wait([server.partner], timeout=_POLL_INTERVAL)
            if server.partner.done():
                return
            unused_for = 0 if match_key in await tracker.request(wire.PENDING_KEYS) else unused_for + _POLL_INTERVAL


async def _read(connection: wire.TvmConnection) -> bytes:
    """Returns the next bytes, or none once the connection has ended or failed."""
    with contextlib.suppress(OSError):
        data = await connection.reader.read(1 << 18)
        connection.acknowledge()
        return data
    return b""
