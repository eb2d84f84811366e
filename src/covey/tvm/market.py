"""A tracker's offers, requests and holders. It does no I/O."""

import heapq
import itertools
import time
from collections import defaultdict
from collections.abc import Callable

from msgspec import Struct

_POLLS_WITHIN = 10.0


class Party(Struct, eq=False):
    """One connection: a server, a proxy or a client."""

    host: str
    port: int
    info: dict[str, object] = {}
    polled: float | None = None


class Offer(Struct, eq=False):
    server: Party
    key: str
    host: str
    port: int
    match_key: str
    holder: str = ""
    since: float = 0.0


class Market:
    def __init__(self, say: Callable[[str], object]) -> None:
        self._say = say
        self.parties: list[Party] = []
        self._free: dict[str, list[Offer]] = defaultdict(list)
        self._held: list[Offer] = []
        self._requests: dict[str, list[tuple[float, int, Party, str, Callable[[Offer], object]]]] = defaultdict(list)
        self._arrivals = itertools.count()

    def offer(self, offer: Offer) -> None:
        """There is no message for a release: a server's next offer is the sign."""
        if earlier := next((held for held in self._held if (held.server, held.key) == (offer.server, offer.key)), None):
            self._release(earlier)
        offer.server.polled = offer.server.polled and time.monotonic()
        self._free[offer.key].append(offer)
        self._match(offer.key)

    def request(self, client: Party, key: str, user: str, priority: float, grant: Callable[[Offer], object]) -> None:
        who = f"{user}@" * bool(user) + f"{client.host}:{client.port}"
        heapq.heappush(self._requests[key], (-priority, next(self._arrivals), client, who, grant))
        self._match(key)

    def take_back(self, offer: Offer) -> None:
        """Its client never heard of it."""
        if offer in self._held:
            self._release(offer)
            self._free[offer.key].insert(0, offer)
            self._match(offer.key)

    def poll(self, server: Party) -> list[str]:
        """The match keys that it has on offer."""
        server.polled = time.monotonic()
        for key in {offer.key for offer in self._offers_of(server)}:
            self._match(key)
        return [offer.match_key for offer in self._offers_of(server)]

    def leave(self, party: Party) -> None:
        self.parties.remove(party)
        for offer in self._offers_of(party):
            self._free[offer.key].remove(offer)
        for offer in [offer for offer in self._held if offer.server is party]:
            self._release(offer)
        for key in self._keys():
            self._requests[key] = sorted(request for request in self._requests[key] if request[2] is not party)
            if not (self._requests[key] or self._free[key]):
                del self._requests[key], self._free[key]

    def summary(self) -> dict[str, object]:
        """TVM's two entries, and covey's own."""
        keys = sorted({*self._keys(), *(offer.key for offer in self._held)})
        now = time.monotonic()
        return {
            "queue_info": {
                key: {"free": len(self._usable(key)), "pending": len(self._requests.get(key, ()))} for key in keys
            },
            "server_info": [party.info for party in self.parties if str(party.info.get("key")).startswith("server:")],
            "holders": [
                {
                    "key": held.key,
                    "server": f"{held.host}:{held.port}",
                    "holder": held.holder,
                    "seconds": now - held.since,
                }
                for held in self._held
            ],
            "waiting": {key: [request[3] for request in sorted(self._requests.get(key, ()))] for key in keys},
        }

    def _keys(self) -> list[str]:
        return [*{**self._free, **self._requests}]

    def _offers_of(self, server: Party) -> list[Offer]:
        return [offer for offers in self._free.values() for offer in offers if offer.server is server]

    def _usable(self, key: str) -> list[Offer]:
        """A server that used to poll while it was free, and has stopped, hangs: its open port proves nothing."""
        recently = time.monotonic() - _POLLS_WITHIN
        return [offer for offer in self._free.get(key, ()) if (offer.server.polled or recently) >= recently]

    def _match(self, key: str) -> None:
        while self._requests.get(key) and (usable := self._usable(key)):
            *_, offer_to, grant = heapq.heappop(self._requests[key])
            self._free[key].remove(offer := usable[0])
            offer.holder = offer_to
            offer.since = time.monotonic()
            self._held.append(offer)
            self._say(f"{offer.holder} holds {key} at {offer.host}:{offer.port}")
            grant(offer)

    def _release(self, offer: Offer) -> None:
        self._held.remove(offer)
        self._say(f"{offer.holder} no longer holds {offer.key} at {offer.host}:{offer.port}")
