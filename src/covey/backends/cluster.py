"""The backend for workers that a carrier reaches."""

import time
from collections.abc import Sequence

from msgspec.structs import replace

from covey.backends.backend import BackendEvent, ClusterLost, WorkerConnected, WorkerLost
from covey.backends.connections import AgentConnection, ClusterRunConfig, ConnectionManager
from covey.backends.transport import Transport
from covey.files.blobs import blob_path
from covey.files.inputs import InputFileSystem
from covey.files.manifest import CannotShip, ManifestBuilder, relocation
from covey.files.missing import MissingFileDetector
from covey.model.attempt import WORKSPACE, Attempt
from covey.model.command import late_mark, map_words
from covey.model.errors import RunError
from covey.model.task import map_paths
from covey.model.verdict import Verdict
from covey.protocol import worker as p
from covey.protocol.slot import AttemptFinished, CancelTask, SlotOrder, StartTask, TasksReturned
from covey.protocol.worker import ProbeHost, WorkerOrder
from covey.system.ipc import frame

_FAREWELL = 8.0
_BEFORE_REST = 3.0


class ClusterBackend:
    def __init__(self, carrier: Transport, terms: ClusterRunConfig) -> None:
        self._terms = terms
        self._board = ConnectionManager(carrier, terms)
        self.swept = self._board.swept
        self._shipper = Shipper(terms.root, self._board.sources, terms.disk)
        self._hints = MissingFileDetector(terms.root, "worker", terms.disk.glob)
        self._peers: dict[int, AgentConnection] = {}
        self._unsent: dict[AgentConnection, list[bytes]] = {}
        self._shipped: dict[tuple[int, str], StartTask] = {}
        self._awaited = 1

    def awaited(self) -> int:
        return self._awaited

    def send(self, slot: int, order: SlotOrder | ProbeHost | WorkerOrder) -> None:
        """Orders gather until the next `wait`, and travel as one packet."""
        if not (peer := self._peers.get(slot)):
            return
        if isinstance(order, StartTask):
            for file in (file for files in order.needed.values() for file in files if file.digest):
                self._board.sources[file.digest] = blob_path(self._terms.state, file.digest)
            if not (
                shipped := self._shipped_order(slot, order, peer) if peer.worker and peer.worker.gets_files else order
            ):
                return
            order = shipped
        elif isinstance(order, CancelTask):
            with self._board.lock:
                peer.on_cancel(order)
        self._unsent.setdefault(peer, []).append(
            frame(order if isinstance(order, ProbeHost) else p.ToSlot(slot, order))
        )

    def wait(self, seconds: float) -> Sequence[BackendEvent]:
        board = self._board
        with board.lock:
            self._flush()
            if seconds and not (board.news or board.failure):
                board.lock.wait(seconds)
            news = list(board.news)
            self._awaited = len(board.awaited)
            board.news.clear()
            if board.failure and not news:
                raise board.failure if isinstance(board.failure, RunError) else RunError(repr(board.failure))
            for item in news:
                if isinstance(item, WorkerConnected):
                    peer = next((peer for peer in board.peers.values() if peer.worker is item.worker), None)
                    self._peers |= dict.fromkeys(item.worker.slots, peer) if peer else {}
        for item in news if self._shipped else ():
            self._follow_shipment(item)
        return news

    def post(self, item: BackendEvent | ClusterLost) -> None:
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
            board.is_resting = resting
            peers = [peer for peer in board.peers.values() if peer.worker]
            for peer in board.peers.values():
                peer.heard = time.monotonic()
            self._tell_all(p.Suspend(resting), peers)
            board.lock.wait_for(lambda: not resting or all(peer.is_resting for peer in peers), _BEFORE_REST)

    def close(self) -> None:
        board = self._board
        with board.lock:
            board.is_closing = True
            now = time.monotonic()
            self._tell_all(p.CloseRun(), list(board.peers.values()))
            for peer in board.peers.values():
                answers = peer.worker and now - peer.heard < 2 * p.PING_FRACTION * self._terms.silence
                peer.deadline = peer.deadline or now + (_FAREWELL if answers else 1.0)
        board.thread.join()

    def _tell_all(self, message: p.ToAgent, peers: list[AgentConnection]) -> None:
        for peer in peers:
            peer.say(message)
            self._board.flush(peer)

    def _flush(self) -> None:
        for peer, frames in self._unsent.items():
            peer.unsent += frames
            self._board.flush(peer)
        self._unsent.clear()

    def _shipped_order(self, slot: int, start: StartTask, peer: AgentConnection) -> StartTask | None:
        try:
            shipped = self._shipper.ship(start)
        except CannotShip as error:
            name = peer.worker.name if peer.worker else ""
            attempt = Attempt(start.attempt, Verdict.ERROR, str(error), name, slot, time.time())
            with self._board.lock:
                self._board.news.append(AttemptFinished(start.task.id, attempt))
            return None
        start.files = shipped.files
        self._shipped[slot, start.task.id] = start
        return shipped

    def _follow_shipment(self, item: BackendEvent) -> None:
        if isinstance(item, AttemptFinished) and (start := self._shipped.pop((item.attempt.slot, item.id), None)):
            self._hints.add_to(item, start)
        elif isinstance(item, TasksReturned):
            for id in item.ids:
                self._shipped.pop((item.slot, id), None)
        elif isinstance(item, WorkerLost) and item.is_gone:
            lines = self._board.peers
            self._shipped = {key: start for key, start in self._shipped.items() if self._peers[key[0]].line in lines}


class Shipper:
    def __init__(self, root: bytes, sources: dict[str, bytes], disk: InputFileSystem) -> None:
        """It notes in `sources` where each content is."""
        self._root = root
        self._manifests = ManifestBuilder(sources, disk)

    def ship(self, start: StartTask) -> StartTask:
        """Raises CannotShip."""
        files, roots = self._manifests.of(start.task, [self._root])
        relocate = relocation(roots, late_mark(WORKSPACE))
        task = map_paths(start.task, relocate)
        task.command.late = [*task.command.late, WORKSPACE]
        task.services = [
            replace(service, command=map_words(service.command, relocate), bundle=relocate(service.bundle))
            for service in task.services
        ]
        return replace(start, task=task, files=files)
