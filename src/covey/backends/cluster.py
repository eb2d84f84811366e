"""The backend for workers that a carrier reaches."""

import time
from collections.abc import Sequence

from covey.backends.backend import Arrived, ClusterLost, Departed, News
from covey.backends.carrier import Carrier
from covey.backends.peer import Peer
from covey.backends.shipping import Shipper
from covey.backends.switchboard import Switchboard, Terms
from covey.cache.manifest import CannotShip
from covey.model.attempt import Attempt
from covey.model.errors import RunError
from covey.model.verdict import Verdict
from covey.runner.files import path_of
from covey.runner.hints import Hints
from covey.runner.messages import (
    Cancel,
    Ended,
    HostOrder,
    Order,
    Probe,
    Returned,
    Start,
    frame,
)
from covey.worker import protocol as p

_FAREWELL = 8.0
_BEFORE_REST = 3.0


class ClusterBackend:
    def __init__(self, carrier: Carrier, terms: Terms) -> None:
        self._terms, self._board = terms, Switchboard(carrier, terms)
        self.swept = self._board.swept
        self._shipper = Shipper(terms.root, self._board.sources, terms.disk)
        self._hints = Hints(terms.root, "worker", terms.disk.glob)
        self._peers: dict[int, Peer] = {}
        self._unsent: dict[Peer, list[bytes]] = {}
        self._shipped: dict[tuple[int, str], Start] = {}
        self._awaited = 1

    def awaited(self) -> int:
        return self._awaited

    def send(self, slot: int, order: Order | Probe | HostOrder) -> None:
        """Orders gather until the next `wait`, and travel as one packet."""
        if not (peer := self._peers.get(slot)):
            return
        if isinstance(order, Start):
            for file in (file for files in order.needed.values() for file in files if file.digest):
                self._board.sources[file.digest] = path_of(self._terms.state, file.digest)
            if not (
                shipped := self._shipped_order(slot, order, peer) if peer.worker and peer.worker.gets_files else order
            ):
                return
            order = shipped
        elif isinstance(order, Cancel):
            with self._board.lock:
                peer.on_cancel(order)
        self._unsent.setdefault(peer, []).append(frame(order if isinstance(order, Probe) else p.ToSlot(slot, order)))

    def wait(self, seconds: float) -> Sequence[News]:
        board = self._board
        with board.lock:
            self._flush()
            if seconds and not (board.news or board.failure):
                board.lock.wait(seconds)
            news, self._awaited = list(board.news), len(board.awaited)
            board.news.clear()
            if board.failure and not news:
                raise board.failure if isinstance(board.failure, RunError) else RunError(repr(board.failure))
            for item in news:
                if isinstance(item, Arrived):
                    peer = next((peer for peer in board.peers.values() if peer.worker is item.worker), None)
                    self._peers |= dict.fromkeys(item.worker.slots, peer) if peer else {}
        for item in news if self._shipped else ():
            self._follow_shipment(item)
        return news

    def post(self, item: News | ClusterLost) -> None:
        """From any thread: `wait` returns it, or raises it."""
        with self._board.lock:
            if isinstance(item, ClusterLost):
                self._board.failure = item
            else:
                self._board.news.append(item)
            self._board.lock.notify_all()

    def rest(self, resting: bool) -> None:
        board = self._board
        with board.lock:
            self._flush()
            board.is_resting, peers = resting, [peer for peer in board.peers.values() if peer.worker]
            for peer in board.peers.values():
                peer.heard = time.monotonic()
            self._tell_all(p.Rest(resting), peers)
            board.lock.wait_for(lambda: not resting or all(peer.is_resting for peer in peers), _BEFORE_REST)

    def close(self) -> None:
        board = self._board
        with board.lock:
            board.is_closing, now = True, time.monotonic()
            self._tell_all(p.Bye(), list(board.peers.values()))
            for peer in board.peers.values():
                answers = peer.worker and now - peer.heard < 2 * p.PING_EVERY * self._terms.silence
                peer.deadline = peer.deadline or now + (_FAREWELL if answers else 1.0)
        board.thread.join()

    def _tell_all(self, message: p.ToAgent, peers: list[Peer]) -> None:
        for peer in peers:
            peer.say(message)
            self._board.flush(peer)

    def _flush(self) -> None:
        for peer, frames in self._unsent.items():
            peer.unsent += frames
            self._board.flush(peer)
        self._unsent.clear()

    def _shipped_order(self, slot: int, start: Start, peer: Peer) -> Start | None:
        try:
            shipped = self._shipper.ship(start)
        except CannotShip as error:
            name = peer.worker.name if peer.worker else ""
            attempt = Attempt(start.attempt, Verdict.ERROR, str(error), name, slot, time.time())
            with self._board.lock:
                self._board.news.append(Ended(start.task.id, attempt))
            return None
        start.files = shipped.files
        self._shipped[slot, start.task.id] = start
        return shipped

    def _follow_shipment(self, item: News) -> None:
        if isinstance(item, Ended) and (start := self._shipped.pop((item.attempt.slot, item.id), None)):
            self._hints.add_to(item, start)
        elif isinstance(item, Returned):
            for id in item.ids:
                self._shipped.pop((item.slot, id), None)
        elif isinstance(item, Departed) and item.is_gone:
            lines = self._board.peers
            self._shipped = {key: start for key, start in self._shipped.items() if self._peers[key[0]].line in lines}
