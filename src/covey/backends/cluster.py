"""The backend for workers that a transport reaches."""

import threading
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from covey.backends.backend import BackendEvent, ClusterLost
from covey.backends.connections import CHECK_INTERVAL, AgentConnection, ClusterRunConfig, ConnectionManager
from covey.backends.transport import Transport
from covey.files.blobs import blob_path
from covey.files.manifest import CannotShip
from covey.model.attempt import error_attempt
from covey.model.errors import RunError
from covey.protocol.slot import AttemptFinished, CancelTask, StartTask
from covey.protocol.worker import SlotAddressed, WorkerOrder
from covey.system.ipc import frame
from covey.system.limits import start_thread

if TYPE_CHECKING:
    from covey.backends.shipping import FileShipper

_SUSPEND_TIMEOUT = 3.0


class ClusterBackend:
    """A Backend over a ConnectionManager, which a thread drives so that a busy coordinator still answers pings."""

    def __init__(self, transport: Transport, config: ClusterRunConfig) -> None:
        self._transport = transport
        self._config = config
        self._manager = ConnectionManager(transport, config)
        self._lock = threading.Condition()  # for the manager and `_failure`
        self._failure: Exception | None = None
        self.cleaned = self._manager.cleaned
        self._shipper: FileShipper | None = None
        self._unsent: dict[AgentConnection, list[bytes]] = {}
        self._pending_workers = self._manager.pending.copy()
        self._thread = start_thread(self._serve, name="covey-connections")

    def pending_workers(self) -> Collection[str]:
        return self._pending_workers

    def send(self, slot: int, order: WorkerOrder) -> None:
        """Buffers the order until the next `wait`, so that many travel as one packet."""
        connection = self._manager.by_slot.get(slot)
        if not (connection and connection.worker):
            return
        if isinstance(order, StartTask):
            for file in (file for files in order.needed.values() for file in files if file.digest):
                self._manager.sources[file.digest] = blob_path(self._config.store, file.digest)
            if order.checkpoint and (packed := order.checkpoint.packed):
                self._manager.sources[packed.digest] = packed.path
            if connection.worker.gets_files:
                try:
                    order = self._file_shipper().with_files(slot, order, connection.worker)
                except CannotShip as error:
                    attempt = error_attempt(order.attempt, str(error), connection.worker.name, slot)
                    self.post(AttemptFinished(order.task.id, attempt))
                    return
        elif isinstance(order, CancelTask):
            with self._lock:
                connection.on_cancel(order)
        self._unsent.setdefault(connection, []).append(frame(SlotAddressed(slot, order)))

    def wait(self, seconds: float) -> Sequence[BackendEvent]:
        manager = self._manager
        with self._lock:
            self._flush()
            if seconds and not (manager.events or self._failure):
                self._lock.wait(seconds)
            events = manager.events.copy()
            manager.events.clear()
            self._pending_workers = manager.pending.copy()
            if self._failure and not events:
                raise self._failure if isinstance(self._failure, RunError) else RunError(repr(self._failure))
        if self._shipper:
            for event in events:
                self._shipper.on_event(event)
        return events

    def post(self, item: BackendEvent | ClusterLost) -> None:
        """Has `wait` return an event, or raise an error. Any thread may call it."""
        with self._lock:
            if isinstance(item, ClusterLost):
                self._failure = item
            else:
                self._manager.events.append(item)
            self._lock.notify_all()

    def set_suspended(self, suspended: bool) -> None:
        with self._lock:
            self._flush()
            connections = self._manager.set_suspended(suspended)
            if suspended:
                self._lock.wait_for(lambda: all(each.is_suspended for each in connections), _SUSPEND_TIMEOUT)

    def close(self) -> None:
        with self._lock:
            self._manager.begin_closing()
        self._thread.join()

    def _serve(self) -> None:
        manager = self._manager
        failure = None
        try:
            while manager.connections or not manager.is_closing:
                events = self._transport.receive(CHECK_INTERVAL)
                with self._lock:
                    manager.handle(events)
                    self._lock.notify_all()
        except Exception as error:
            failure = error
        with self._lock:
            self._failure = failure or self._failure
            manager.close()
            self._lock.notify_all()

    def _flush(self) -> None:
        for connection, frames in self._unsent.items():
            connection.unsent += frames
            self._manager.flush(connection)
        self._unsent.clear()

    def _file_shipper(self) -> "FileShipper":
        if not self._shipper:
            from covey.backends.shipping import FileShipper

            self._shipper = FileShipper(self._config, self._manager.sources, self.post)
        return self._shipper
