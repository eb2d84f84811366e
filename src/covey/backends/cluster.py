"""The backend for workers that a transport reaches. It ships a task's files to a worker that does not see them."""

import threading
from collections.abc import Sequence

from msgspec.structs import replace

from covey.backends.backend import BackendEvent, ClusterLost, WorkerLost
from covey.backends.connections import CHECK_INTERVAL, AgentConnection, ClusterRunConfig, ConnectionManager
from covey.backends.transport import Transport
from covey.files.blobs import blob_path
from covey.files.inputs import checkout_of
from covey.files.manifest import CannotShip, Extras, ManifestBuilder, relocation
from covey.files.missing import MissingFileDetector
from covey.files.unsent import Missed, UnsentFiles
from covey.model.attempt import WORKSPACE, FileEntry, error_attempt
from covey.model.command import late_mark, map_words
from covey.model.errors import RunError
from covey.model.ids import root_id
from covey.model.task import map_paths
from covey.model.verdict import Verdict
from covey.protocol.slot import AttemptFinished, CancelTask, StartTask, TasksReturned
from covey.protocol.worker import SlotAddressed, WorkerOrder
from covey.system.ipc import frame
from covey.system.limits import start_thread

_SUSPEND_TIMEOUT = 3.0
_Shipment = tuple[list[FileEntry], list[bytes]]  # a task's files, and the paths to translate


class ClusterBackend:
    """A Backend over a ConnectionManager, which a thread drives so that a busy coordinator still answers pings."""

    def __init__(self, transport: Transport, config: ClusterRunConfig) -> None:
        self._transport = transport
        self._config = config
        self._manager = ConnectionManager(transport, config)
        self._lock = threading.Condition()  # for the manager and `_failure`
        self._failure: Exception | None = None
        self.cleaned = self._manager.cleaned
        self._manifests = ManifestBuilder(self._manager.sources, config.files)
        self._missing_files = MissingFileDetector(config.root, "worker", config.files.glob)
        self._unsent: dict[AgentConnection, list[bytes]] = {}
        self._shipped: dict[tuple[int, str], StartTask] = {}  # by slot and id
        self._files_of_tests: dict[str, tuple[Extras, _Shipment]] = {}  # by their parent's id
        self._unsent_files = UnsentFiles(config.files, config.root, checkout_of(config.root, config.files))
        self._batch_files: dict[int, _Shipment] = {}  # by slot, as is the next
        self._missed_by_batch: dict[int, Missed] = {}
        self._pending_workers = 1
        self._thread = start_thread(self._serve, name="covey-connections")

    def pending_workers(self) -> int:
        return self._pending_workers

    def send(self, slot: int, order: WorkerOrder) -> None:
        """Buffers the order until the next `wait`, so that many travel as one packet."""
        connection = self._manager.by_slot.get(slot)
        if not (connection and connection.worker):
            return
        if isinstance(order, StartTask):
            for file in (file for files in order.needed.values() for file in files if file.digest):
                self._manager.sources[file.digest] = blob_path(self._config.store, file.digest)
            if connection.worker.gets_files:
                try:
                    order = self._with_files(slot, order)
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
            self._pending_workers = len(manager.pending)
            if self._failure and not events:
                raise self._failure if isinstance(self._failure, RunError) else RunError(repr(self._failure))
        if self._shipped:
            for event in events:
                self._check_shipped(event)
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

    def _with_files(self, slot: int, start: StartTask) -> StartTask:
        """Returns the order with the task's files, and with its paths moved into the workspace. Raises CannotShip."""
        task = start.task
        if task.runner:
            files, roots = self._files_of_runner(slot, start)
        else:
            extras = self._unsent_files.extras_of(task, is_observed=bool(start.observation))
            files, roots = self._manifests.build_with(task, self._config.root, extras)
            start.files = files
        self._shipped[slot, task.id] = replace(start, files=files)
        relocate = relocation(roots, late_mark(WORKSPACE))
        task = map_paths(task, relocate)
        task.command.late = [*task.command.late, WORKSPACE]
        task.services = [
            replace(service, command=map_words(service.command, relocate), bundle=relocate(service.bundle))
            for service in task.services
        ]
        return replace(start, task=task)

    def _files_of_runner(self, slot: int, start: StartTask) -> _Shipment:
        """Returns the files of a listing or a test, and adds them to the order if it must."""
        if start.joins_batch and slot in self._batch_files:  # the slot has them
            return self._batch_files[slot]
        task = start.task
        parent = root_id(task.id)
        extras = self._unsent_files.extras_of(task, is_observed=bool(start.observation))
        known = self._files_of_tests.get(parent)
        if not (known and task.test and known[0] == extras):
            known = self._files_of_tests[parent] = extras, self._manifests.build_with(task, self._config.root, extras)
        self._batch_files[slot] = known[1]
        self._missed_by_batch.pop(slot, None)
        is_beside_work = task.test and start.work and not (extras.whole or extras.names)  # from its listing
        start.files = None if is_beside_work else known[1][0]
        return known[1]

    def _send_missed_files(self, finished: AttemptFinished, start: StartTask) -> None:
        """Has an observed task start again with what it has missed, or makes that an error."""
        attempt = finished.attempt
        assert finished.observed
        missed = self._unsent_files.find(finished.observed.in_vain, start.files or [])
        if start.batch:  # its process may have kept what it found for an earlier test
            missed = missed or self._missed_by_batch.get(attempt.slot)
            if missed:
                self._missed_by_batch[attempt.slot] = missed
        if not missed or attempt.lost or attempt.verdict is Verdict.CANCELLED:
            return
        if not (missed.names or missed.problem):
            attempt.may_lack_files = True
            attempt.notes.append(missed.note)
        elif problem := self._unsent_files.add(start.task, missed):
            attempt.may_lack_files = True
            attempt.children = ""
            attempt.set_error(problem)
        else:
            finished.sent_later = missed.names

    def _check_shipped(self, event: BackendEvent) -> None:
        """Looks for files that a shipped task has missed, and forgets the tasks that are over."""
        if isinstance(event, AttemptFinished) and (start := self._shipped.pop((event.attempt.slot, event.id), None)):
            if event.observed and event.observed.is_complete:
                self._send_missed_files(event, start)
            elif not start.task.test:
                self._missing_files.check(event, start)
        elif isinstance(event, TasksReturned):
            for id in event.ids:
                self._shipped.pop((event.slot, id), None)
        elif isinstance(event, WorkerLost) and event.is_gone:
            manager = self._manager
            for key in [key for key in self._shipped if manager.by_slot[key[0]].number not in manager.connections]:
                del self._shipped[key]
