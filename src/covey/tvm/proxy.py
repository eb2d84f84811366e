"""Speaks the protocol of TVM's RPC proxy: pairs a server that has dialled in with a client, and copies their bytes."""

import asyncio
import contextlib
import secrets
from collections.abc import Callable
from typing import Any

from covey.tvm import wire as w

CLIENTS_WAIT = 600
_POLL_EVERY = 1.0
_UNUSED_AFTER = 5.0


class _End:
    def __init__(self, wire: w.Wire, greeting: bytes) -> None:
        self.wire = wire
        self.greeting = greeting
        self.partner: asyncio.Future[_End] = asyncio.get_running_loop().create_future()


class Proxy:
    def __init__(self, tracker: tuple[str, int] | None, say: Callable[[str], object]) -> None:
        self._tracker = tracker
        self._say = say
        self._waiting: dict[tuple[str, str], _End] = {}
        self.address: tuple[str | None, int] = (None, 0)
        """What the tracker tells clients; without a host, the one that it sees."""

    async def attend(self, wire: w.Wire) -> None:
        async with asyncio.timeout(w.HANDSHAKE_WITHIN):
            if await wire.read_integer() != w.RPC_MAGIC:
                return None
            end = _End(wire, await wire.read_frame())
        role, _, key = end.greeting.decode().partition(" ")[0].partition(":")
        helpers: list[asyncio.Future[Any]] = []
        try:
            if role == "server" and self._tracker:
                helpers.append(asyncio.create_task(self._advertise(end, key, self._tracker)))
            elif refusal := self._pair(end, role, key):
                return wire.writer.write(w.integer(refusal))
            # Neither side speaks before it is paired, so whatever comes is its leaving.
            helpers.append(first_words := asyncio.create_task(_read(wire)))
            patience = CLIENTS_WAIT if role == "client" else None
            await asyncio.wait([end.partner, helpers[-1]], timeout=patience, return_when=asyncio.FIRST_COMPLETED)
            if not end.partner.done():
                return wire.writer.write(w.integer(w.MISMATCH))
            with contextlib.closing(onward := end.partner.result().wire.writer):
                data = await first_words
                while data:
                    onward.write(data)
                    await onward.drain()
                    data = await _read(wire)
        finally:
            self._withdraw(end)
            for helper in helpers:
                helper.cancel()

    def _pair(self, end: _End, role: str, key: str) -> int | None:
        """Returns the code of a refusal."""
        if other := self._waiting.pop(({"client": "server", "server": "client"}.get(role, ""), key), None):
            for one, two in ((end, other), (other, end)):
                one.wire.writer.write(w.integer(w.RPC_MAGIC) + w.frame(two.greeting))
                one.partner.set_result(two)
            self._say("{}:{} is paired with {}:{} for ".format(*end.wire.address, *other.wire.address) + key)
            return None
        if self._tracker or role not in ("client", "server"):
            return w.MISMATCH
        return None if self._waiting.setdefault((role, key), end) is end else w.DUPLICATE

    def _withdraw(self, end: _End) -> None:
        self._waiting = {name: other for name, other in self._waiting.items() if other is not end}

    async def _advertise(self, end: _End, key: str, address: tuple[str, int]) -> None:
        """Each server has a connection of its own to the tracker, so its offer ends when it does."""
        while not end.partner.done():
            try:
                with contextlib.closing((tracker := await w.tracker_at(*address)).writer):
                    await tracker.ask(w.UPDATE_INFO, {"key": f"server:{key}", "addr": self.address})
                    while not end.partner.done():
                        await self._offer(end, key, tracker)
                    await asyncio.Future()  # the tracker shows the holder until the session ends
            except w.BROKEN as error:
                self._say(f"cannot offer {key} to the tracker: {error or 'it does not answer'}")
                await asyncio.sleep(_UNUSED_AFTER / 2)

    async def _offer(self, end: _End, key: str, tracker: w.Wire) -> None:
        """Returns once it is paired, or its grant has gone unused."""
        self._withdraw(end)
        match_key = f"{key}:{secrets.token_hex(8)}"
        unused_for = 0.0
        self._waiting["server", match_key] = end
        await tracker.ask(w.PUT, key, [self.address[1], match_key], self.address[0])
        while unused_for < _UNUSED_AFTER and not (await asyncio.wait([end.partner], timeout=_POLL_EVERY))[0]:
            unused_for = 0 if match_key in await tracker.ask(w.PENDING_KEYS) else unused_for + _POLL_EVERY


async def _read(wire: w.Wire) -> bytes:
    with contextlib.suppress(OSError):
        data = await wire.reader.read(1 << 18)
        wire.acknowledge()
        return data
    return b""
