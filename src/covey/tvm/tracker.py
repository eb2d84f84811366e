"""Speaks the protocol of TVM's RPC tracker."""

import asyncio
import math
import socket
from collections.abc import Callable
from typing import Any

from covey.tvm import wire as w
from covey.tvm.market import Market, Offer, Party

_RESET_WITHIN = 0.2


class Tracker:
    def __init__(self, say: Callable[[str], object]) -> None:
        self._market = Market(say)

    async def attend(self, wire: w.Wire) -> None:
        if await asyncio.wait_for(wire.read_integer(), w.HANDSHAKE_WITHIN) != w.TRACKER_MAGIC:
            return
        wire.writer.write(w.integer(w.TRACKER_MAGIC))
        party = Party(*wire.address)
        unconfirmed = list[Offer]()
        was_reset = False
        self._market.parties.append(party)

        def grant(offer: Offer) -> None:
            unconfirmed.append(offer)
            wire.write_json([0, [offer.host, offer.port, offer.match_key]])

        try:
            while True:
                request = await wire.read_json()
                unconfirmed.clear()
                self._answer(request, party, wire, grant)
                await wire.writer.drain()
        except w.BROKEN as error:
            was_reset = isinstance(error, OSError)
        finally:
            self._market.leave(party)
        # A client that left without reading its grant resets the connection, now or when the grant reaches it.
        if unconfirmed and not was_reset:
            await asyncio.sleep(_RESET_WITHIN)
            was_reset = wire.writer.is_closing() or bool(wire.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))
        for offer in unconfirmed if was_reset else ():
            self._market.take_back(offer)

    def _answer(self, request: Any, party: Party, wire: w.Wire, grant: Callable[[Offer], None]) -> None:
        market = self._market
        reply = object()
        match request:
            case [w.PING]:
                reply = 0
            case [w.STOP, _]:
                reply = -1  # only a signal stops it
            case [w.PUT, str(key), [int(port), str(match_key)], *address] if address in ([], [None]) or isinstance(
                address[0], str
            ):
                wire.write_json(0)
                if "key" in party.info:  # the iOS app tells the tracker's port there, and older servers none
                    party.info["addr"] = [next(filter(None, address), party.host), port]
                return market.offer(Offer(party, key, next(filter(None, address), party.host), port, match_key))
            case [w.REQUEST, str(key), user, int(priority) | float(priority)] if math.isfinite(priority):
                return market.request(party, key, str(user or "")[:100], priority, grant)
            case [w.UPDATE_INFO, dict(info)]:
                told = info.get("addr")
                host, port = told if isinstance(told, list) and len(told) == 2 else (None, 0)
                party.info = {"key": str(info.get("key")), "addr": [str(host or party.host), port]}
                reply = 0
            case [w.SUMMARY]:
                reply = [0, market.summary()]
            case [w.PENDING_KEYS]:
                reply = market.poll(party)
            case _:
                raise ValueError("no request of the protocol's")
        return wire.write_json(reply)
