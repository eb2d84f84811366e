"""The coordinator's connections to a cluster's agents: their handshake, heartbeat, file transfers and loss."""

import contextlib
import errno
import itertools
import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from urllib.parse import urlsplit

from msgspec import DecodeError, Struct, msgpack

from covey.backends.backend import BackendEvent, WorkerConnected, WorkerLost
from covey.backends.transport import ConnectionClosed, DataReceived, Transport, TransportEvent, WorkersListed
from covey.files.inputs import THIS_HOST, InputFileSystem, checkout_of
from covey.files.transfers import FileTransfers
from covey.model.attempt import FileEntry
from covey.model.errors import DISK_FULL, RunError
from covey.model.events import FilesMoved
from covey.model.text import duration, to_text
from covey.model.verdict import Verdict
from covey.model.worker import Worker, WorkerConfig
from covey.protocol import worker as p
from covey.protocol.slot import AttemptFinished, CancelTask, CheckpointCopied
from covey.system.ipc import FrameDecoder, frame
from covey.worker.host import folder_identity

CHECK_INTERVAL = 0.1
_TIME_TO_KILL = 0.3  # an agent sees its transport's death at once, and needs no longer than this to kill its tasks
_RECONNECT_DELAY = 1.0
_MAX_RECONNECT_DELAY = 15.0
_CLOSE_TIMEOUT = 8.0
_MAX_CLOCK_SKEW = 1.0
_ReplyWithFiles = AttemptFinished | CheckpointCopied
_DECODER: msgpack.Decoder[p.FromAgent] = msgpack.Decoder(p.FromAgent)


class ClusterRunConfig(Struct, kw_only=True):
    """What a run asks of every worker of a cluster."""

    root: bytes  # the suite's folder
    users_folder: bytes
    defaults: WorkerConfig
    wants_gpus: bool = False
    ship: bool = False
    heartbeat_timeout: float = p.HEARTBEAT_TIMEOUT
    clean: p.CleanUp | None = None  # in place of running tasks
    spare_slots: int = 0
    files: InputFileSystem = THIS_HOST
    store: bytes = b""
    run_folder: bytes = b""
    linger: float = 0.0
    largest_cpus: int = 1  # of its tasks, as far as that is known
    job_logs: bytes = b""
    ships_checkout: bool = False  # whether a worker that gets files gets all that git tracks
    mirrored: list[bytes] = []  # the folders that such a worker must show at their own paths


class FolderTokens:
    """Empty files with random names, by which a worker tells whether it sees the coordinator's own folders."""

    def __init__(self, root: bytes, store: bytes, run_folder: bytes) -> None:
        self._root = root
        self._store = store
        name = b".covey-probe-" + os.urandom(8).hex().encode()
        self._in_store = os.path.join(run_folder, name)
        open(self._in_store, "xb").close()
        within = os.path.relpath(os.path.realpath(self._in_store), os.path.realpath(root))
        self._serves_both = not within.startswith(b"../") and os.stat(root).st_dev == os.stat(run_folder).st_dev
        self._in_root = os.path.join(root, within if self._serves_both else name)

    def place(self) -> tuple[p.FolderToken, p.FolderToken]:
        """Returns the tokens of the suite's folder and of the store's."""
        if not self._serves_both:
            with contextlib.suppress(OSError):  # a folder that cannot be written is shipped, unless it is on this host
                open(self._in_root, "xb").close()
        suite = p.FolderToken(self._root, folder_identity(self._root), self._in_root)
        return suite, p.FolderToken(self._store, folder_identity(self._store), self._in_store)

    def remove(self) -> None:
        """Removes the token from the suite's folder, which is the user's, while no worker looks for it."""
        if not self._serves_both:
            with contextlib.suppress(OSError):
                os.unlink(self._in_root)


class AgentConnection:
    """The coordinator's end of the connection to one agent. A result is emitted once its {out} is in the store."""

    def __init__(
        self, number: int, address: str, store: bytes, sources: dict[str, bytes], emit: Callable[[BackendEvent], object]
    ) -> None:
        self.number = number
        self.address = address
        self._store = store
        self._emit = emit
        self.frames = FrameDecoder(_DECODER)
        self.unsent: list[bytes] = []
        self.last_heard = 0.0
        self.worker: Worker | None = None  # once it has described itself
        self.is_suspended = False
        self.is_unusable = False  # if so, no further agent is started there
        self.clock_offset = 0.0
        self.deadline: float | None = None  # when it is to be given up, for `cause`
        self.cause = ""
        self.transfers = FileTransfers(store, send=self.send, source=sources.get, on_end=self._on_download_end)
        self._held: list[tuple[_ReplyWithFiles, set[str]]] = []  # each with the digests that it lacks

    def send(self, message: p.ToAgent) -> None:
        self.unsent.append(frame(message))

    def on_finished(self, finished: AttemptFinished) -> None:
        attempt = finished.attempt
        if self.clock_offset:
            attempt.started += self.clock_offset
            for phase in attempt.phases:
                phase.started += self.clock_offset
        if attempt.files or finished.checkpoint or self._held:
            self.emit_with_files(finished, attempt.files)
        else:
            self._emit(finished)

    def emit_with_files(self, reply: _ReplyWithFiles, files: Sequence[FileEntry] = ()) -> None:
        missing = self.transfers.fetch([*files, reply.checkpoint] if reply.checkpoint else files)
        if isinstance(reply, AttemptFinished) and reply.attempt.verdict is not Verdict.PASS:
            # A copy of its checkpoint that is on its way may be the latest.
            missing.update(*(own for held, own in self._held if type(held) is CheckpointCopied and held.id == reply.id))
        if missing:
            self._held.append((reply, missing))
        else:
            self._release(reply)

    def on_cancel(self, cancel: CancelTask) -> None:
        for finished, _ in self._held:
            if isinstance(finished, AttemptFinished) and finished.id == cancel.id:
                if finished.checkpoint and not cancel.at_once:  # it is worth the wait
                    return
                attempt = finished.attempt
                if attempt.verdict.red and not attempt.children:  # a failure counts without its files
                    attempt.notes.append(f"its files were not fetched: {cancel.reason}")
                    self._drop_files(finished, attempt.verdict, attempt.reason)
                else:
                    self._drop_files(finished, Verdict.CANCELLED, cancel.reason)
                return

    def _on_download_end(self, digest: str, error: OSError | None) -> None:
        if error and error.errno:
            cause = DISK_FULL if error.errno in (errno.ENOSPC, errno.EDQUOT) else error.strerror
            raise RunError(f"cannot keep {{out}} in {to_text(self._store)}: {cause}")
        for finished, missing in [entry for entry in self._held if digest in entry[1]]:
            missing.remove(digest)
            if error:
                what = "{checkpoint}" if finished.checkpoint and finished.checkpoint.digest == digest else "{out}"
                self._drop_files(finished, Verdict.ERROR, f"cannot fetch {what} from the worker: {error.strerror}")
            elif not missing:
                self._release(finished)

    def _drop_files(self, reply: _ReplyWithFiles, verdict: Verdict, reason: str) -> None:
        """Emits a held reply without its files. A result then gets this verdict and reason in place of its own."""
        if isinstance(reply, AttemptFinished):
            attempt = reply.attempt
            attempt.verdict = verdict
            attempt.reason = reason
            attempt.files = []
            attempt.children = ""
        else:
            reply.problem = reason
        self._release(reply, has_files=False)
        self.transfers.cancel_except({digest for _, missing in self._held for digest in missing})

    def _release(self, reply: _ReplyWithFiles, has_files: bool = True) -> None:
        self._held = [entry for entry in self._held if entry[0] is not reply]
        if reply.checkpoint:
            self.send(p.DropBlob(reply.checkpoint.digest))
        if not has_files:
            reply.checkpoint = None
        self._emit(reply)


class ConnectionManager:
    """The connections to all workers. It has no thread and no lock, and reads the time only from `clock`."""

    def __init__(
        self, transport: Transport, config: ClusterRunConfig, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._transport = transport
        self._config = config
        self._clock = clock
        self._version = p.version()
        self.events: list[BackendEvent] = []  # for the caller to take
        self.connections: dict[int, AgentConnection] = {}
        self.by_slot: dict[int, AgentConnection] = {}  # also those that are lost
        self.sources: dict[str, bytes] = {}  # the paths of the blobs that workers may fetch
        self.cleaned: dict[str, p.CleanupResult] = {}
        self.pending = {""}  # the addresses of the workers that have yet to connect; at first, one for the list
        self.is_closing = False
        self._is_suspended = False
        self._tokens = None if config.ship else FolderTokens(config.root, config.store, config.run_folder)
        self._connect_at: dict[str, float] = {}  # for each worker that has no connection
        self._addresses: set[str] = set()
        self._failures = Counter[str]()  # by address, the tries in a row that have reached no agent
        self._names: dict[str, str] = {}
        self._numbers = itertools.count(1)
        self._next_slot = 0
        self._next_check = 0.0
        self._moved_before = 0  # the bytes that closed connections have moved
        self._last_moved = FilesMoved(0, 0)

    def handle(self, events: list[TransportEvent]) -> None:
        """Handles what the transport has received, and what is due by now. It must be called every CHECK_INTERVAL."""
        for event in events:
            if isinstance(event, WorkersListed):
                self._on_workers_listed(set(event.addresses))
            elif connection := self.connections.get(event.connection):
                if isinstance(event, DataReceived):
                    self._on_data(connection, event.data)
                else:
                    self._on_closed(connection, event)
        if self._connect_at or self._clock() >= self._next_check:
            self._check_deadlines()

    def flush(self, connection: AgentConnection) -> None:
        unsent, connection.unsent = connection.unsent, []
        if unsent and connection.number in self.connections:
            self._transport.send(connection.number, b"".join(unsent))

    def set_suspended(self, suspended: bool) -> list[AgentConnection]:
        """Turns the heartbeat's deadlines off or on, on both sides. Returns the connections that will echo that."""
        self._is_suspended = suspended
        for connection in self.connections.values():
            connection.last_heard = self._clock()
        connected = [connection for connection in self.connections.values() if connection.worker]
        for connection in connected:
            connection.send(p.CoordinatorSuspended(suspended))
            self.flush(connection)
        return connected

    def begin_closing(self) -> None:
        """Tells every agent to end. Each connection then closes by itself, or is given up."""
        self.is_closing = True
        for connection in self.connections.values():
            connection.send(p.CloseRun())
            self.flush(connection)
            seconds = _CLOSE_TIMEOUT if connection.worker and self._is_responsive(connection) else 1.0
            connection.deadline = connection.deadline or self._clock() + seconds

    def close(self) -> None:
        for connection in list(self.connections.values()):
            self._drop(connection, "")
        if self._tokens:
            self._tokens.remove()

    def _is_responsive(self, connection: AgentConnection) -> bool:
        return self._clock() - connection.last_heard < 2 * p.PING_FRACTION * self._config.heartbeat_timeout

    def _on_workers_listed(self, addresses: set[str]) -> None:
        now = self._clock()
        new = addresses - self._addresses
        self._connect_at = {address: due for address, due in self._connect_at.items() if address in addresses}
        self._connect_at |= dict.fromkeys(sorted(new), now)
        self.pending = (self.pending & addresses) | new
        self._addresses = addresses
        for connection in self.connections.values():
            # One that had fallen silent before may be cut off and alive, so its heartbeat must time out.
            if connection.address not in addresses and (self._is_responsive(connection) or not connection.worker):
                connection.deadline = connection.deadline or now + _TIME_TO_KILL
                connection.cause = "it has left the cluster"

    def _check_deadlines(self) -> None:
        now = self._clock()
        self._next_check = now + CHECK_INTERVAL
        for address in [address for address, due in self._connect_at.items() if due <= now and not self.is_closing]:
            del self._connect_at[address]
            number = next(self._numbers)
            connection = AgentConnection(number, address, self._config.store, self.sources, self.events.append)
            connection.last_heard = now
            self.connections[number] = connection
            self._transport.connect(number, address)
        timeout = self._config.heartbeat_timeout
        for connection in list(self.connections.values()):
            prefix = "is lost" if connection.worker else "is left out"
            if connection.deadline and now >= connection.deadline:
                self._drop(connection, f"{prefix}: {connection.cause}")
            elif now - connection.last_heard > timeout and not self._is_suspended:
                advice = "" if connection.worker else "; is its port open?"
                self._drop(connection, f"{prefix}: nothing was heard of it for {duration(timeout)}{advice}")
        if self._tokens and all(connection.worker for connection in self.connections.values()):
            self._tokens.remove()
        transfers = [connection.transfers for connection in self.connections.values()]
        done = self._moved_before + sum(each.moved for each in transfers)
        moved = FilesMoved(done, sum(each.due_here + each.due_there for each in transfers))
        if moved != self._last_moved:
            self._last_moved = moved
            self.events.append(moved)

    def _on_closed(self, connection: AgentConnection, event: ConnectionClosed) -> None:
        connection.is_unusable |= not (connection.worker or event.is_link_down)
        connection.cause = event.reason
        if connection.worker and event.is_link_down and not self.is_closing:  # its tasks may run until it times out
            connection.deadline = connection.last_heard + self._config.heartbeat_timeout
            self.events.append(WorkerLost(connection.worker.name, f"is lost: {event.reason}", is_gone=False))
        elif connection.worker and not self.is_closing:
            connection.deadline = self._clock() + _TIME_TO_KILL
        else:
            connection.deadline = self._clock()
            self._check_deadlines()

    def _drop(self, connection: AgentConnection, reason: str) -> None:
        address = connection.address
        del self.connections[connection.number]
        self._transport.disconnect(connection.number)
        connection.transfers.cancel_except(set())
        self._moved_before += connection.transfers.moved
        may_return = address in self._addresses and not connection.is_unusable
        if reason and (connection.worker or address in self.pending):
            self.events.append(WorkerLost(self._names.get(address, address), reason, may_return=may_return))
        self.pending.discard(address)
        self._failures[address] = 0 if connection.worker else self._failures[address] + 1
        if may_return:
            delay = _RECONNECT_DELAY * max(1, self._failures[address])
            self._connect_at[address] = self._clock() + min(delay, _MAX_RECONNECT_DELAY)

    def _refuse(self, connection: AgentConnection, reason: str) -> None:
        connection.is_unusable = True
        self._drop(connection, f"is left out: {reason}")

    def _on_data(self, connection: AgentConnection, data: bytes) -> None:
        connection.last_heard = self._clock()
        try:
            for message in connection.frames.feed(data):
                if type(message) is AttemptFinished:
                    connection.on_finished(message)
                elif connection.number in self.connections:
                    self._on_message(connection, message)
        except DecodeError:
            self._refuse(connection, "its covey is not the same as this one; install one version everywhere")
        self.flush(connection)

    def _on_message(self, connection: AgentConnection, message: p.FromAgent) -> None:
        match message:
            case p.Ping():
                connection.send(message)
            case CheckpointCopied():
                connection.emit_with_files(message)
            case p.FetchChunk():
                connection.transfers.on_fetch(message)
            case p.FileChunk():
                connection.transfers.on_chunk(message)
            case p.CoordinatorSuspended():
                connection.is_suspended = message.suspended
            case p.Version() if message.version != self._version:
                self._refuse(connection, f"it has covey {message.version}, and this is {self._version}")
            case p.Version():
                self._configure_worker(connection)
            case p.WorkerReady():
                self._on_worker_ready(connection, message)
            case p.CleanupResult():
                self.cleaned[self._names[connection.address]] = message
            case p.WorkerUnavailable():
                connection.is_unusable = True
                name = self._unique_name(connection.address, message.name)
                self.events.append(WorkerLost(name, message.reason, is_gone=not connection.worker))
                self.pending.discard(connection.address)
            case _:
                self.events.append(message)

    def _configure_worker(self, connection: AgentConnection) -> None:
        config = self._config
        suite_token, store_token = self._tokens.place() if self._tokens else (p.FolderToken(), p.FolderToken())
        message = p.ConfigureWorker(
            defaults=config.defaults,
            wants_gpus=config.wants_gpus,
            heartbeat_timeout=config.heartbeat_timeout,
            suite=suite_token,
            store=store_token,
            store_path=config.store,
            checkout=checkout_of(config.root, config.files),
            mirrored=config.mirrored,
            linger=config.linger,
            run_key=os.fsencode(os.uname().nodename) + b":" + config.run_folder,
        )
        connection.send(message)

    def _on_worker_ready(self, connection: AgentConnection, ready: p.WorkerReady) -> None:
        config = self._config
        worker = connection.worker = Worker(
            name=self._unique_name(connection.address, ready.name),
            capacity=ready.info.capacity,
            labels=ready.labels,
            first_slot=self._next_slot,
            is_remote=True,
            gets_files=config.ship or not ready.sees_suite,
            devices=ready.devices,
            interfaces=ready.interfaces,
            reached_at=ready.reached_at or urlsplit(connection.address).hostname or "",
            spare_slots=config.spare_slots,
            address=connection.address,
            work_folders=ready.work_folders,
            identity=ready.identity,
            lingering=ready.lingering if config.linger else None,
            seconds_left=ready.seconds_left,
        )
        self._next_slot = worker.slots.stop  # never used again, so that no order can reach a worker that has come back
        self.by_slot |= dict.fromkeys(worker.slots, connection)
        offset = time.time() - ready.time
        if abs(offset) > _MAX_CLOCK_SKEW:
            connection.clock_offset = offset
        worker.shares_store = ready.sees_store and not config.ship
        open_run = p.OpenRun(
            name=worker.name,
            store=config.store,
            shares_store=worker.shares_store,
            users_folder=config.users_folder,
            root=config.root,
        )
        connection.send(config.clean or open_run)
        self.events.append(WorkerConnected(worker, ready.info))
        self.pending.discard(connection.address)

    def _unique_name(self, address: str, wanted: str) -> str:
        """Returns the name that the worker at an address has for the whole run."""
        if address not in self._names:
            taken = set(self._names.values())
            names = itertools.chain([wanted], (f"{wanted}#{number}" for number in itertools.count(2)))
            self._names[address] = next(name for name in names if name not in taken)
        return self._names[address]
