"""Lets a worker find out whether it sees the coordinator's own folders, and not merely copies of them."""

import contextlib
import errno
import itertools
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from urllib.parse import urlsplit

from msgspec import DecodeError, Struct, msgpack

from covey.backends.backend import BackendEvent, WorkerConnected, WorkerLost
from covey.backends.transport import ConnectionClosed, DataReceived, Transport, WorkersListed
from covey.files.inputs import THIS_HOST, InputFileSystem
from covey.files.transfers import FileTransfers
from covey.model.errors import DISK_FULL, RunError
from covey.model.events import FilesMoved
from covey.model.text import duration, to_text
from covey.model.verdict import Verdict
from covey.model.worker import Worker, WorkerConfig
from covey.protocol import worker as p
from covey.protocol.slot import AttemptFinished, CancelTask, TasksReturned
from covey.protocol.worker import FromAgent, HostProbed, WorkerUpdate
from covey.system.ipc import FrameDecoder, frame
from covey.system.limits import start_thread
from covey.worker.host import identity_of


class Tokens:
    """Empty files with names that no copy can have."""

    def __init__(self, root: bytes, state: bytes, run_folder: bytes) -> None:
        self._root = root
        self._state = state
        self._name = b".covey-probe-" + os.urandom(8).hex().encode()
        self._in_state = os.path.join(run_folder, self._name)
        open(self._in_state, "xb").close()
        within = os.path.relpath(os.path.realpath(self._in_state), os.path.realpath(root))
        self._serves_both = not within.startswith(b"../") and os.stat(root).st_dev == os.stat(run_folder).st_dev
        self._in_root = os.path.join(root, within if self._serves_both else self._name)

    def offer(self) -> list[tuple[bytes, bytes, bytes]]:
        if not self._serves_both:
            with contextlib.suppress(OSError):  # a folder that cannot be written is shipped, unless it is on this host
                open(self._in_root, "xb").close()
        folders = ((self._root, self._in_root), (self._state, self._in_state))
        return [(folder, identity_of(folder), token) for folder, token in folders]

    def withdraw(self) -> None:
        """The suite's folder is the user's, so a token stays there only while a worker looks for it."""
        if not self._serves_both:
            with contextlib.suppress(OSError):
                os.unlink(self._in_root)


class NoTokens:
    """Where files are shipped in any case. The suite's folder may then be none of this host's."""

    def offer(self) -> list[tuple[bytes, bytes, bytes]]:
        return [(b"", b"", b"")] * 2

    def withdraw(self) -> None:
        pass


_DECODER: msgpack.Decoder[FromAgent] = msgpack.Decoder(FromAgent)


class AgentConnection:
    """A result is passed on once the files of its {out} are in the store."""

    def __init__(
        self, line: int, address: str, state: bytes, sources: dict[str, bytes], tell: Callable[[BackendEvent], object]
    ) -> None:
        self.line = line
        self.address = address
        self._state = state
        self._tell = tell
        self.frames = FrameDecoder(_DECODER)
        self.unsent: list[bytes] = []
        self.heard = time.monotonic()
        self.worker: Worker | None = None
        self.is_resting = self.is_unfit = False
        self.clock_offset = 0.0
        self.deadline: float | None = None
        """When it is to be given up, and `cause` says why."""
        self.cause = ""
        self.transfers = FileTransfers(state, self.say, sources.get, self._on_file)
        self._held: list[tuple[AttemptFinished, set[str]]] = []

    def say(self, message: Struct) -> None:
        self.unsent.append(frame(message))

    def on_ended(self, ended: AttemptFinished) -> None:
        attempt = ended.attempt
        if self.clock_offset:
            attempt.started += self.clock_offset
            for phase in attempt.phases:
                phase.started += self.clock_offset
        if attempt.files and (missing := self.transfers.fetch(attempt.files)):
            self._held.append((ended, missing))
        else:
            self._tell(ended)

    def on_cancel(self, cancel: CancelTask) -> None:
        for ended, _ in self._held:
            if ended.id == cancel.id:
                self._give_up(ended, Verdict.CANCELLED, cancel.reason)
                return

    def _on_file(self, digest: str, error: OSError | None) -> None:
        if error and error.errno:
            cause = DISK_FULL if error.errno in (errno.ENOSPC, errno.EDQUOT) else error.strerror
            raise RunError(f"cannot keep {{out}} in {to_text(self._state)}: {cause}")
        for ended, missing in [entry for entry in self._held if digest in entry[1]]:
            missing.remove(digest)
            if error:
                self._give_up(ended, Verdict.ERROR, f"cannot fetch {{out}} from the worker: {error.strerror}")
            elif not missing:
                self._pass_on(ended)

    def _give_up(self, ended: AttemptFinished, verdict: Verdict, reason: str) -> None:
        attempt = ended.attempt
        attempt.verdict = verdict
        attempt.reason = reason
        attempt.files = []
        attempt.children = ""
        self._pass_on(ended)
        self.transfers.keep_only({digest for _, missing in self._held for digest in missing})

    def _pass_on(self, ended: AttemptFinished) -> None:
        self._held = [entry for entry in self._held if entry[0] is not ended]
        self._tell(ended)


_ROUND = 0.1
_AFTER_DEATH = 0.3
"""An agent sees the death of its carrier at once, and needs no longer than this to kill its tasks."""
_REOPEN_AFTER = 1.0
_SKEW = 1.0


class ClusterRunConfig(Struct):
    """What a run asks of every worker."""

    root: bytes
    users_folder: bytes
    defaults: WorkerConfig
    wants_gpus: bool = False
    ship: bool = False
    silence: float = p.HEARTBEAT_TIMEOUT
    clean: p.CleanUp | None = None
    """Instead of running tasks."""
    spare_slots: int = 0
    disk: InputFileSystem = THIS_HOST
    state: bytes = b""
    run_folder: bytes = b""


class ConnectionManager:
    """Other threads hold `lock` while they touch a peer."""

    def __init__(self, carrier: Transport, terms: ClusterRunConfig) -> None:
        self._carrier = carrier
        self._terms = terms
        self._version = p.version()  # here, since it recurses deeply and a thread on musl may have a small stack
        self.lock = threading.Condition()
        self.news: deque[BackendEvent] = deque()
        self.failure: Exception | None = None
        self.peers: dict[int, AgentConnection] = {}
        self.sources: dict[str, bytes] = {}
        """The paths of the contents that workers may fetch."""
        self.swept: dict[str, p.CleanupResult] = {}
        self.awaited = {"the list of workers"}
        self.is_resting = self.is_closing = False
        self._tokens = Tokens(terms.root, terms.state, terms.run_folder) if not terms.ship else NoTokens()
        self._due: dict[str, float] = {}
        """When to open a line to each worker that has none."""
        self._members: set[str] = set()
        self._names: dict[str, str] = {}
        self._lines = itertools.count(1)
        self._slots = 0
        self._moved_on_old_lines = 0
        self._last_moved = FilesMoved(0, 0)
        self.thread = start_thread(self._serve, name="covey-switchboard")

    def flush(self, peer: AgentConnection) -> None:
        if peer.unsent:
            data = b"".join(peer.unsent)
            peer.unsent = []
            if peer.line in self.peers:
                self._carrier.send(peer.line, data)

    def _serve(self) -> None:
        next_round = 0.0
        try:
            while self.peers or not self.is_closing:
                signals = self._carrier.receive(_ROUND)
                with self.lock:
                    for signal in signals:
                        if isinstance(signal, WorkersListed):
                            self._on_members(set(signal.addresses))
                        elif peer := self.peers.get(signal.line):
                            self._on_data(peer, signal) if isinstance(signal, DataReceived) else self._on_closed(
                                peer, signal
                            )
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
        now = time.monotonic()
        silence = self._terms.silence
        self._due = {address: self._due[address] for address in self._due if address in addresses}
        self._due |= dict.fromkeys(sorted(addresses - self._members), now)
        self.awaited = (self.awaited & addresses) | (addresses - self._members)
        self._members = addresses
        for peer in self.peers.values():
            # One that had fallen silent before may be cut off and alive, so its lease must run out.
            if peer.address not in addresses and (now - peer.heard < 2 * p.PING_FRACTION * silence or not peer.worker):
                peer.deadline = peer.deadline or now + _AFTER_DEATH
                peer.cause = "it has left the cluster"

    def _make_round(self, now: float) -> None:
        for address in [address for address, due in self._due.items() if due <= now and not self.is_closing]:
            del self._due[address]
            line = next(self._lines)
            self.peers[line] = AgentConnection(line, address, self._terms.state, self.sources, self.news.append)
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

    def _on_closed(self, peer: AgentConnection, closed: ConnectionClosed) -> None:
        peer.is_unfit |= not peer.worker
        wait = _AFTER_DEATH if peer.worker and not self.is_closing else 0
        peer.deadline = time.monotonic() + wait
        peer.cause = closed.reason
        if not wait:
            self._make_round(peer.deadline)

    def _drop(self, peer: AgentConnection, reason: str) -> None:
        del self.peers[peer.line]
        self._carrier.hang_up(peer.line)
        peer.transfers.keep_only(set())
        self._moved_on_old_lines += peer.transfers.moved
        if reason and (peer.worker or peer.address in self.awaited):
            self.news.append(WorkerLost(self._names.get(peer.address, peer.address), reason))
        self.awaited.discard(peer.address)
        if peer.address in self._members and not peer.is_unfit:
            self._due[peer.address] = time.monotonic() + _REOPEN_AFTER

    def _on_data(self, peer: AgentConnection, data: DataReceived) -> None:
        peer.heard = time.monotonic()
        try:
            for message in peer.frames.feed(data.data):
                if type(message) is AttemptFinished:
                    peer.on_ended(message)
                elif peer.line in self.peers:
                    self._on_message(peer, message)
        except DecodeError:
            peer.is_unfit = True
            self._drop(peer, "is left out: its covey is not the same as this one; install one version everywhere")
        self.flush(peer)

    def _on_message(self, peer: AgentConnection, message: p.FromAgent) -> None:
        terms = self._terms
        if isinstance(message, TasksReturned | HostProbed | WorkerUpdate):
            self.news.append(message)
        elif isinstance(message, p.Ping):
            peer.say(message)
        elif isinstance(message, p.FetchChunk):
            peer.transfers.on_fetch(message)
        elif isinstance(message, p.FileChunk):
            peer.transfers.on_chunk(message)
        elif isinstance(message, p.Suspend):
            peer.is_resting = message.resting
        elif isinstance(message, p.Version):
            if message.version == self._version:
                peer.say(p.ConfigureWorker(terms.defaults, terms.wants_gpus, terms.silence, self._tokens.offer()))
            else:
                peer.is_unfit = True
                self._drop(peer, f"is left out: it has covey {message.version}, and this is {self._version}")
        elif isinstance(message, p.WorkerReady):
            self._on_hello(peer, message)
        elif isinstance(message, p.CleanupResult) and peer.worker:
            self.swept[peer.worker.name] = message
        elif isinstance(message, p.WorkerUnavailable):
            peer.is_unfit = True
            name = peer.worker.name if peer.worker else self._name(peer, message.name)
            self.news.append(WorkerLost(name, message.reason, is_gone=not peer.worker))
            self.awaited.discard(peer.address)

    def _on_hello(self, peer: AgentConnection, hello: p.WorkerReady) -> None:
        terms = self._terms
        capacity = hello.facts.capacity
        peer.worker = Worker(self._name(peer, hello.name), capacity, hello.labels, self._slots, is_remote=True)
        peer.worker.devices = hello.devices
        peer.worker.interfaces = hello.interfaces
        peer.worker.reached_at = urlsplit(peer.address).hostname or ""
        peer.worker.spare_slots = terms.spare_slots
        peer.worker.address = peer.address
        self._slots = peer.worker.slots.stop  # never used again, so that no order can reach a worker that has come back
        peer.worker.gets_files = terms.ship or not hello.sees[0]
        shares_state = hello.sees[1] and not terms.ship
        if abs(offset := time.time() - hello.time) > _SKEW:
            peer.clock_offset = offset
        peer.say(terms.clean or p.OpenRun(peer.worker.name, terms.state, shares_state, terms.users_folder, terms.root))
        self.news.append(WorkerConnected(peer.worker, hello.facts))
        self.awaited.discard(peer.address)

    def _name(self, peer: AgentConnection, wanted: str) -> str:
        if peer.address not in self._names:
            taken = set(self._names.values())
            names = itertools.chain([wanted], (f"{wanted}#{number}" for number in itertools.count(2)))
            self._names[peer.address] = next(name for name in names if name not in taken)
        return self._names[peer.address]
