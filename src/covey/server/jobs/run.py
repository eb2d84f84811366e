"""The job that coordinates a run until it ends or is interrupted, just as `covey run --resume` would."""

import contextlib
import fcntl
import os
import threading
import time
from collections import deque
from typing import IO

from msgspec import msgpack
from msgspec.structs import replace

from covey.coordinator.control import Control
from covey.coordinator.edits import edited_uploads
from covey.coordinator.loop import CoordinatorConfig
from covey.coordinator.run import BROKEN, execute
from covey.model.errors import CoveyError
from covey.model.events import Event, RunStarted, TaskEnded, WorkerJoined, WorkerLeft
from covey.model.request import RunRequest
from covey.model.verdict import Verdict
from covey.model.worker import WorkerConfig
from covey.protocol import http, journal
from covey.protocol.fair_share import DemandUpdate
from covey.reports.merging import MergedRun
from covey.server import job_protocol as j
from covey.server.errors import TooLarge
from covey.server.jobs.connection import ServerConnection, plan_of
from covey.server.summary import RunSummary, summarize
from covey.server.uploads import UploadedSuite
from covey.store.database import Database
from covey.store.liveness import store_lock
from covey.store.maintenance import add_to_history_if_large
from covey.store.run import Run
from covey.store.writer import NOT_BEGUN, open_uploaded

_FLUSH_INTERVAL = 0.1
_MAX_EVENTS_PER_ENTRY = 2000


def coordinate(order: j.CoordinateRun, connection: ServerConnection) -> None:
    """Checks a new run's upload, and runs it. The first summary that it sends means that the run is accepted."""
    store = os.fsdecode(order.store)
    database = Database(store)
    uploaded = UploadedSuite(store, order.parts)
    with open(order.journal, "a+b", buffering=0) as journal_file, store_lock(store):
        fcntl.flock(journal_file, fcntl.LOCK_EX)  # the job of a killed server may still be ending
        digests = uploaded.check(order.limits) if order.limits else []
        bundle = uploaded.bundle()
        if bundle.request.is_merged:
            if order.limits:
                _merge(order.number, database, uploaded, bundle.request, digests, order.limits)
                connection.send(summarize(Run(database, order.number)))
            return
        plan = plan_of(bundle, order.workers)
        files = uploaded.snapshot()
        if order.limits:
            tasks = len(plan.matrix.positions())
            if tasks > order.limits.tasks:
                raise TooLarge(http.too_many_tasks(tasks, order.limits))
            open_uploaded(database, order.number, bundle.request, plan.matrix, digests)
            journal_file.truncate(0)
        run = Run(database, order.number)
        if run.state != "died" and run.stop_reason not in (NOT_BEGUN, BROKEN):
            return
        reporter = RunReporter(connection, database, journal_file, _running_summary(run))
        config = WorkerConfig(
            devices=plan.devices,
            device_keys=plan.device_keys(),
            reserved_groups=order.reserved_groups,
            purpose=f"a run of {order.owner}'s",
        )
        with (
            connection.backend_factory(order.workers, config, plan, files, bundle) as factory,
            contextlib.closing(reporter),
        ):
            setup = CoordinatorConfig(factory, bundle.options, Control(), listener=reporter.on_event, server=reporter)
            if order.earlier_parts:
                edited = edited_uploads(UploadedSuite(store, order.earlier_parts).files(), uploaded.files())
                setup.edited = [path for path in edited if path != bundle.request.source.path]
            finished = execute(plan, bundle.request, database, setup, run)
        with contextlib.suppress(CoveyError):  # it is tried again when someone asks
            add_to_history_if_large(database, finished)


def _merge(
    number: int,
    database: Database,
    uploaded: UploadedSuite,
    asked: RunRequest,
    digests: list[str],
    limits: http.ServerLimits,
) -> None:
    """Stores the uploaded files of some shards as one run."""
    merged = MergedRun(uploaded.file_paths(), asked.name)
    if merged.tasks > limits.tasks:
        raise TooLarge(http.too_many_tasks(merged.tasks, limits))
    merged.request.source = replace(merged.request.source, path=asked.source.path, is_uploaded=True)
    started = merged.start_time()
    open_uploaded(database, number, merged.request, merged.matrix, digests, started)
    merged.store(database, number, started)


def _running_summary(run: Run) -> RunSummary:
    """Returns a stored run's summary as it reads once the run goes on again."""
    whole = summarize(run)
    summary = whole.summary
    summary.state = "running"
    summary.stop_reason = ""
    summary.warnings = []
    summary.counts = {verdict: count for verdict, count in summary.counts.items() if verdict != "cancelled"}
    summary.parents.pop(Verdict.CANCELLED, None)
    return whole


class RunReporter:
    """A run's ServerHooks and listener. It reports a result only once that is stored, so that readers can find it."""

    def __init__(self, connection: ServerConnection, database: Database, file: IO[bytes], summary: RunSummary) -> None:
        self._connection = connection
        self._database = database
        self._file = file
        self._summary = summary
        self._unreported: deque[Event] = deque()
        self._slots: dict[str, int] = {}
        self._stored = 0  # how many of the unreported results are on the disk
        self._lock = threading.Lock()
        self._is_closed = threading.Event()
        self._offset = file.truncate(journal.whole_length(file))
        connection.send(summary)
        threading.Thread(target=self._flush_until_closed, name="covey-journal", daemon=True).start()

    def on_event(self, event: Event) -> None:
        self._unreported.append(event)
        if type(event) is RunStarted:
            with self._lock:  # the resume may have dropped results
                self._summary = _running_summary(Run(self._database, event.run))
            self._flush()

    def pending_requests(self) -> list[bytes]:
        self._connection.send(j.RunReady())
        pending = self._connection.received.get()
        assert isinstance(pending, j.PendingRequests)
        return [msgpack.encode(request) for request in pending.requests]

    def send_demand(self, update: DemandUpdate) -> None:
        self._connection.send(update)

    def on_stored(self, results: int) -> None:
        with self._lock:
            self._stored += results

    def close(self) -> None:
        self._is_closed.set()
        self._flush()

    def _flush_until_closed(self) -> None:
        while not self._is_closed.is_set():
            time.sleep(_FLUSH_INTERVAL)
            self._flush()

    def _flush(self) -> None:
        """Appends the events that may be reported to the journal, and sends the server the new summary."""
        with self._lock:
            while events := self._next_events():
                summary = self._summary.summary
                data = journal.encode_entry(self._offset, summary.tasks, summary.counts, events)
                try:
                    if self._file.write(data) != len(data):
                        raise OSError
                    self._offset += len(data)
                except OSError:  # the store will say that the disk is full
                    self._file.truncate(self._offset)
                self._connection.send(self._summary)

    def _next_events(self) -> list[Event]:
        events: list[Event] = []
        while self._unreported and len(events) < _MAX_EVENTS_PER_ENTRY:
            if type(self._unreported[0]) is TaskEnded:
                if not self._stored:
                    break
                self._stored -= 1
            event = self._unreported.popleft()
            events.append(event)
            self._summary.on_event(event)
            if isinstance(event, WorkerJoined | WorkerLeft):
                self._slots[event.name] = event.slots if isinstance(event, WorkerJoined) else 0
                self._summary.summary.slots = sum(self._slots.values())
        return events
