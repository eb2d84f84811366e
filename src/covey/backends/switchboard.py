"""Keeps a line to each worker of a cluster. It has a thread, so that a busy coordinator costs no worker its lease."""

import itertools
import threading
import time
from collections import deque
from urllib.parse import urlsplit

from msgspec import DecodeError, Struct

from covey.backends.backend import Arrived, Departed, News
from covey.backends.carrier import Carrier, Closed, Data, Members
from covey.backends.peer import Peer
from covey.backends.sharing import NoTokens, Tokens
from covey.cache.files import THIS_HOST, Disk
from covey.model.events import FilesMoved
from covey.model.units import duration
from covey.model.worker import Worker
from covey.runner.messages import Ended, HostNews, Probed, Returned
from covey.runner.process_limit import start_thread
from covey.worker import protocol as p
from covey.worker.host import Offer

_ROUND = 0.1
_AFTER_DEATH = 0.3
"""An agent sees the death of its carrier at once, and needs no longer than this to kill its tasks."""
_REOPEN_AFTER = 1.0
_SKEW = 1.0


class Terms(Struct):
    """What a run asks of every worker."""

    root: bytes
    users_folder: bytes
    defaults: Offer
    wants_gpus: bool = False
    ship: bool = False
    silence: float = p.SILENCE
    clean: p.Clean | None = None
    """Instead of running tasks."""
    spare_slots: int = 0
    disk: Disk = THIS_HOST
    state: bytes = b""
    run_folder: bytes = b""


class Switchboard:
    """Other threads hold `lock` while they touch a peer."""

    def __init__(self, carrier: Carrier, terms: Terms) -> None:
        self._carrier, self._terms = carrier, terms
        self._version = p.version()  # here, since it recurses deeply and a thread on musl may have a small stack
        self.lock = threading.Condition()
        self.news: deque[News] = deque()
        self.failure: Exception | None = None
        self.peers: dict[int, Peer] = {}
        self.sources: dict[str, bytes] = {}
        """The paths of the contents that workers may fetch."""
        self.swept: dict[str, p.Swept] = {}
        self.awaited = {"the list of workers"}
        self.is_resting = self.is_closing = False
        self._tokens = Tokens(terms.root, terms.state, terms.run_folder) if not terms.ship else NoTokens()
        self._due: dict[str, float] = {}
        """When to open a line to each worker that has none."""
        self._members: set[str] = set()
        self._names: dict[str, str] = {}
        self._lines, self._slots = itertools.count(1), 0
        self._moved_on_old_lines, self._last_moved = 0, FilesMoved(0, 0)
        self.thread = start_thread(self._serve, name="covey-switchboard")

    def flush(self, peer: Peer) -> None:
        if peer.unsent:
            data, peer.unsent = b"".join(peer.unsent), []
            if peer.line in self.peers:
                self._carrier.send(peer.line, data)

    def _serve(self) -> None:
        next_round = 0.0
        try:
            while self.peers or not self.is_closing:
                signals = self._carrier.receive(_ROUND)
                with self.lock:
                    for signal in signals:
                        if isinstance(signal, Members):
                            self._on_members(set(signal.addresses))
                        elif peer := self.peers.get(signal.line):
                            self._on_data(peer, signal) if isinstance(signal, Data) else self._on_closed(peer, signal)
                    if (now := time.monotonic()) >= next_round or self._due:
                        next_round = now + _ROUND
                        self._make_round(now)
                    self.lock.notify_all()
        except Exception as error:
            with self.lock:
                self.failure = error
                for peer in list(self.peers.values()):
                    self._drop(peer, "")
                self.lock.notify_all()
        finally:
            self._tokens.withdraw()

    def _on_members(self, addresses: set[str]) -> None:
        now, silence = time.monotonic(), self._terms.silence
        self._due = {address: self._due[address] for address in self._due if address in addresses}
        self._due |= dict.fromkeys(sorted(addresses - self._members), now)
        self.awaited = (self.awaited & addresses) | (addresses - self._members)
        self._members = addresses
        for peer in self.peers.values():
            # One that had fallen silent before may be cut off and alive, so its lease must run out.
            if peer.address not in addresses and (now - peer.heard < 2 * p.PING_EVERY * silence or not peer.worker):
                peer.deadline, peer.cause = peer.deadline or now + _AFTER_DEATH, "it has left the cluster"

    def _make_round(self, now: float) -> None:
        for address in [address for address, due in self._due.items() if due <= now and not self.is_closing]:
            del self._due[address]
            line = next(self._lines)
            self.peers[line] = Peer(line, address, self._terms.state, self.sources, self.news.append)
            self._carrier.open(line, address)
        for peer in list(self.peers.values()):
            if peer.deadline and now >= peer.deadline:
                self._drop(peer, f"is lost: {peer.cause}" if peer.worker else f"is left out: {peer.cause}")
            elif now - peer.heard > self._terms.silence and not self.is_resting:
                silent = f"nothing was heard of it for {duration(self._terms.silence)}"
                self._drop(peer, f"is lost: {silent}" if peer.worker else f"is left out: {silent}; is its port open?")
        if all(peer.worker for peer in self.peers.values()):
            self._tokens.withdraw()
        transfers = [peer.transfers for peer in self.peers.values()]
        done = self._moved_on_old_lines + sum(each.moved for each in transfers)
        if (moved := FilesMoved(done, sum(each.due_here + each.due_there for each in transfers))) != self._last_moved:
            self._last_moved = moved
            self.news.append(moved)

    def _on_closed(self, peer: Peer, closed: Closed) -> None:
        peer.is_unfit |= not peer.worker
        wait = _AFTER_DEATH if peer.worker and not self.is_closing else 0
        peer.deadline, peer.cause = time.monotonic() + wait, closed.reason
        if not wait:
            self._make_round(peer.deadline)

    def _drop(self, peer: Peer, reason: str) -> None:
        del self.peers[peer.line]
        self._carrier.hang_up(peer.line)
        peer.transfers.keep_only(set())
        self._moved_on_old_lines += peer.transfers.moved
        if reason and (peer.worker or peer.address in self.awaited):
            self.news.append(Departed(self._names.get(peer.address, peer.address), reason))
        self.awaited.discard(peer.address)
        if peer.address in self._members and not peer.is_unfit:
            self._due[peer.address] = time.monotonic() + _REOPEN_AFTER

    def _on_data(self, peer: Peer, data: Data) -> None:
        peer.heard = time.monotonic()
        try:
            for message in peer.frames.feed(data.data):
                if type(message) is Ended:
                    peer.on_ended(message)
                elif peer.line in self.peers:
                    self._on_message(peer, message)
        except DecodeError:
            peer.is_unfit = True
            self._drop(peer, "is left out: its covey is not the same as this one; install one version everywhere")
        self.flush(peer)

    def _on_message(self, peer: Peer, message: p.FromAgent) -> None:
        terms = self._terms
        if isinstance(message, Returned | Probed | HostNews):
            self.news.append(message)
        elif isinstance(message, p.Ping):
            peer.say(message)
        elif isinstance(message, p.Fetch):
            peer.transfers.on_fetch(message)
        elif isinstance(message, p.Chunk):
            peer.transfers.on_chunk(message)
        elif isinstance(message, p.Rest):
            peer.is_resting = message.resting
        elif isinstance(message, p.Version):
            if message.version == self._version:
                peer.say(p.Greeting(terms.defaults, terms.wants_gpus, terms.silence, self._tokens.offer()))
            else:
                peer.is_unfit = True
                self._drop(peer, f"is left out: it has covey {message.version}, and this is {self._version}")
        elif isinstance(message, p.Hello):
            self._on_hello(peer, message)
        elif isinstance(message, p.Swept) and peer.worker:
            self.swept[peer.worker.name] = message
        elif isinstance(message, p.Unfit):
            peer.is_unfit = True
            name = peer.worker.name if peer.worker else self._name(peer, message.name)
            self.news.append(Departed(name, message.reason, is_gone=not peer.worker))
            self.awaited.discard(peer.address)

    def _on_hello(self, peer: Peer, hello: p.Hello) -> None:
        terms, capacity = self._terms, hello.facts.capacity
        peer.worker = Worker(self._name(peer, hello.name), capacity, hello.labels, self._slots, is_remote=True)
        peer.worker.devices, peer.worker.interfaces = hello.devices, hello.interfaces
        peer.worker.reached_at, peer.worker.spare_slots = urlsplit(peer.address).hostname or "", terms.spare_slots
        peer.worker.address = peer.address
        self._slots = peer.worker.slots.stop  # never used again, so that no order can reach a worker that has come back
        peer.worker.gets_files, shares_state = terms.ship or not hello.sees[0], hello.sees[1] and not terms.ship
        if abs(offset := time.time() - hello.time) > _SKEW:
            peer.clock_offset = offset
        peer.say(terms.clean or p.Open(peer.worker.name, terms.state, shares_state, terms.users_folder, terms.root))
        self.news.append(Arrived(peer.worker, hello.facts))
        self.awaited.discard(peer.address)

    def _name(self, peer: Peer, wanted: str) -> str:
        if peer.address not in self._names:
            taken = set(self._names.values())
            names = itertools.chain([wanted], (f"{wanted}#{number}" for number in itertools.count(2)))
            self._names[peer.address] = next(name for name in names if name not in taken)
        return self._names[peer.address]
