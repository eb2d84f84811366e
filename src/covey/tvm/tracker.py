"""TVM's RPC tracker, which hands servers out to clients: its protocol, and its table of offers and requests."""

import asyncio
import heapq
import itertools
import math
import socket
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from covey.tvm import wire

_POLL_TIMEOUT = 10.0
_RESET_WAIT = 0.2


class _TrackerPeer(Struct, eq=False):
    """The other end of one connection: a server, a proxy or a client."""

    host: str
    port: int
    info: dict[str, object] = {}
    polled_at: float | None = None


class _ServerOffer(Struct, eq=False):
    """A server's offer of one session. The client shows `match_key` to the server."""

    server: _TrackerPeer
    key: str
    host: str
    port: int
    match_key: str
    holder: str = ""
    held_since: float = 0.0


class _ClientRequest(Struct, order=True):
    """A client's request for a server. The smallest is granted first."""

    sort_key: tuple[float, int]
    client: _TrackerPeer
    label: str
    on_grant: Callable[[_ServerOffer], None]


class TvmTracker:
    """Answers the requests of the tracker's protocol."""

    def __init__(self, log: Callable[[str], object]) -> None:
        self._offers = _OfferTable(log)

    async def serve(self, connection: wire.TvmConnection) -> None:
        """Serves one connection until it ends."""
        if await asyncio.wait_for(connection.read_integer(), wire.HANDSHAKE_TIMEOUT) != wire.TRACKER_MAGIC:
            return
        connection.writer.write(wire.pack_integer(wire.TRACKER_MAGIC))
        peer = _TrackerPeer(*connection.address)
        unconfirmed: list[_ServerOffer] = []
        was_reset = False
        self._offers.peers.append(peer)

        def on_grant(offer: _ServerOffer) -> None:
            unconfirmed.append(offer)
            connection.write_json([0, [offer.host, offer.port, offer.match_key]])

        try:
            while True:
                request = await connection.read_json()
                unconfirmed.clear()
                self._answer(request, peer, connection.write_json, on_grant)
                await connection.writer.drain()
        except wire.PEER_ERRORS as error:
            was_reset = isinstance(error, OSError)
        finally:
            self._offers.remove_peer(peer)
        # A client that left without reading its grant resets the connection, now or when the grant reaches it.
        if unconfirmed and (was_reset or await _is_reset_soon(connection)):
            for offer in unconfirmed:
                self._offers.take_back(offer)

    def _answer(
        self, request: Any, peer: _TrackerPeer, reply: Callable[[Any], None], on_grant: Callable[[_ServerOffer], None]
    ) -> None:
        match request:
            case [wire.PING]:
                reply(0)
            case [wire.STOP, _]:
                reply(-1)  # only a signal stops it
            case [wire.PUT, str(key), [int(port), str(match_key)], *hosts] if _is_optional_host(hosts):
                reply(0)
                host = next(filter(None, hosts), peer.host)
                if "key" in peer.info:  # the iOS app gives the tracker's port there, and older servers none
                    peer.info["addr"] = [host, port]
                self._offers.add_offer(_ServerOffer(peer, key, host=host, port=port, match_key=match_key))
            case [wire.REQUEST, str(key), user, int(priority) | float(priority)] if math.isfinite(priority):
                self._offers.add_request(peer, key, user=str(user or "")[:100], priority=priority, on_grant=on_grant)
            case [wire.UPDATE_INFO, dict(info)]:
                address = info.get("addr")
                host, port = address if isinstance(address, list) and len(address) == 2 else ("", 0)
                peer.info = {"key": str(info.get("key")), "addr": [str(host or peer.host), port]}
                reply(0)
            case [wire.SUMMARY]:
                reply([0, self._offers.summary()])
            case [wire.PENDING_KEYS]:
                reply(self._offers.poll(peer))
            case _:
                raise ValueError("not a request of the tracker's protocol")


def _is_optional_host(fields: list[object]) -> bool:
    return fields in ([], [None]) or isinstance(fields[0], str)


async def _is_reset_soon(connection: wire.TvmConnection) -> bool:
    await asyncio.sleep(_RESET_WAIT)
    return connection.writer.is_closing() or bool(connection.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))


class _OfferTable:
    """Matches the servers' offers with the clients' requests, by key. It does no I/O."""

    def __init__(self, log: Callable[[str], object]) -> None:
        self._log = log
        self.peers: list[_TrackerPeer] = []
        self._free: dict[str, list[_ServerOffer]] = defaultdict(list)
        self._held: list[_ServerOffer] = []
        self._requests: dict[str, list[_ClientRequest]] = defaultdict(list)  # heaps
        self._arrivals = itertools.count()

    def add_offer(self, offer: _ServerOffer) -> None:
        """Adds the offer and releases the server's last one, since the protocol has no message for a release."""
        earlier = next((held for held in self._held if held.server is offer.server and held.key == offer.key), None)
        if earlier:
            self._release(earlier)
        if offer.server.polled_at:
            offer.server.polled_at = time.monotonic()
        self._free[offer.key].append(offer)
        self._match(offer.key)

    def add_request(
        self, client: _TrackerPeer, key: str, user: str, priority: float, on_grant: Callable[[_ServerOffer], None]
    ) -> None:
        label = f"{user}@{client.host}:{client.port}" if user else f"{client.host}:{client.port}"
        heapq.heappush(self._requests[key], _ClientRequest((-priority, next(self._arrivals)), client, label, on_grant))
        self._match(key)

    def take_back(self, offer: _ServerOffer) -> None:
        """Frees an offer whose client never read its grant."""
        if offer in self._held:
            self._release(offer)
            self._free[offer.key].insert(0, offer)
            self._match(offer.key)

    def poll(self, server: _TrackerPeer) -> list[str]:
        """Notes that the server is alive, and returns the match keys of its free offers."""
        server.polled_at = time.monotonic()
        for key in {offer.key for offer in self._offers_of(server)}:
            self._match(key)
        return [offer.match_key for offer in self._offers_of(server)]

    def remove_peer(self, peer: _TrackerPeer) -> None:
        self.peers.remove(peer)
        for offer in self._offers_of(peer):
            self._free[offer.key].remove(offer)
        for offer in [offer for offer in self._held if offer.server is peer]:
            self._release(offer)
        for key in {*self._free, *self._requests}:
            self._requests[key] = sorted(request for request in self._requests[key] if request.client is not peer)
            if not (self._requests[key] or self._free[key]):
                del self._requests[key], self._free[key]

    def summary(self) -> dict[str, object]:
        """Returns the two entries of TVM's summary, and covey's own `holders` and `waiting`."""
        keys = sorted({*self._free, *self._requests, *(offer.key for offer in self._held)})
        waiting = {key: [request.label for request in sorted(self._requests.get(key, ()))] for key in keys}
        now = time.monotonic()
        return {
            "queue_info": {key: {"free": len(self._usable(key)), "pending": len(waiting[key])} for key in keys},
            "server_info": [peer.info for peer in self.peers if str(peer.info.get("key")).startswith("server:")],
            "holders": [
                {"key": o.key, "server": f"{o.host}:{o.port}", "holder": o.holder, "seconds": now - o.held_since}
                for o in self._held
            ],
            "waiting": waiting,
        }

    def _offers_of(self, server: _TrackerPeer) -> list[_ServerOffer]:
        return [offer for offers in self._free.values() for offer in offers if offer.server is server]

    def _usable(self, key: str) -> list[_ServerOffer]:
        """Returns the free offers, but none of a server that has stopped polling: it hangs, though its port is open."""
        oldest = time.monotonic() - _POLL_TIMEOUT
        return [offer for offer in self._free.get(key, ()) if (offer.server.polled_at or oldest) >= oldest]

    def _match(self, key: str) -> None:
        while self._requests.get(key) and (usable := self._usable(key)):
            request = heapq.heappop(self._requests[key])
            offer = usable[0]
            self._free[key].remove(offer)
            offer.holder = request.label
            offer.held_since = time.monotonic()
            self._held.append(offer)
            self._log(f"{offer.holder} holds {key} at {offer.host}:{offer.port}")
            request.on_grant(offer)

    def _release(self, offer: _ServerOffer) -> None:
        self._held.remove(offer)
        self._log(f"{offer.holder} no longer holds {offer.key} at {offer.host}:{offer.port}")
