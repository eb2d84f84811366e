"""Coordinates one stretch of a run, just as `covey run --resume` would."""

import contextlib
import fcntl
import os
import threading
import time
from collections import deque
from typing import IO

from msgspec import msgpack

from covey.coordinator.control import Control
from covey.coordinator.run import BROKEN, RunSetup, execute
from covey.model.events import Event, RunStarted, TaskEnded, WorkerJoined, WorkerLeft
from covey.model.worker import WorkerConfig
from covey.protocol import http, journal
from covey.protocol.fair_share import DemandUpdate
from covey.server.errors import TooLarge
from covey.server.jobs import protocol as j
from covey.server.jobs.line import ServerConnection
from covey.server.jobs.site import open_site, plan_of
from covey.server.summary import RunSummary, tally_of
from covey.server.uploads import Uploaded
from covey.store.database import Database
from covey.store.liveness import store_lock
from covey.store.opening import NOT_BEGUN, open_uploaded
from covey.store.run import Run

_TELL_EVERY = 0.1
_EVENTS_AT_ONCE = 2000


def coordinate(work: j.CoordinateRun, line: ServerConnection) -> None:
    """The first tally says that the run is accepted."""
    store = os.fsdecode(work.store)
    database = Database(store)
    uploaded = Uploaded(store, work.parts)
    with open(work.journal, "a+b", buffering=0) as events, store_lock(store):
        fcntl.flock(events, fcntl.LOCK_EX)  # the job of a killed server may still be ending
        digests = uploaded.check(work.limits) if work.limits else []
        plan = plan_of(bundle := uploaded.bundle())
        disk = uploaded.snapshot()
        options = bundle.options
        if work.limits:
            if (tasks := len(plan.matrix.positions())) > work.limits.tasks:
                raise TooLarge(http.too_many_tasks(tasks, work.limits))
            open_uploaded(database, work.number, bundle.request, plan.matrix, digests)
            events.truncate(0)
        run = Run(database, work.number)
        if run.state != "died" and run.stop_reason not in (NOT_BEGUN, BROKEN):
            return
        host = _Host(line, database, events, _as_running(tally_of(run)), options.jobs)
        offer = WorkerConfig(devices=plan.devices, device_keys=plan.device_keys(), reserved_groups=work.reserved_groups)
        offer.purpose = f"a run of {work.owner}'s"
        with open_site(line, work.workers, offer, plan, disk, bundle) as site, contextlib.closing(host):
            setup = RunSetup(site, options.max_failures, options.cache, Control(), host.hear, options.interface, host)
            execute(plan, bundle.request, database, setup, run)


def _as_running(tally: RunSummary) -> RunSummary:
    summary = tally.summary
    summary.state = "running"
    summary.stop_reason = ""
    summary.warnings = []
    summary.counts = {verdict: count for verdict, count in summary.counts.items() if verdict != "cancelled"}
    return tally


class _Host:
    """Tells of a result only once it is stored, so that whoever hears of it can read it."""

    def __init__(
        self, line: ServerConnection, database: Database, events: IO[bytes], tally: RunSummary, most_cpus: int | None
    ) -> None:
        self._line = line
        self._database = database
        self._file = events
        self._tally = tally
        self.most_cpus = most_cpus
        self._untold: deque[Event] = deque()
        self._slots: dict[str, int] = {}
        self._stored = 0
        self._telling = threading.Lock()
        self._is_over = threading.Event()
        self._offset = events.truncate(journal.whole_length(events))
        line.say(tally)
        threading.Thread(target=self._keep_telling, name="covey-journal", daemon=True).start()

    def hear(self, event: Event) -> None:
        self._untold.append(event)
        if type(event) is RunStarted:
            with self._telling:  # the resume may have dropped results
                self._tally = _as_running(tally_of(Run(self._database, event.run)))
            self._tell()

    def standing_questions(self) -> list[bytes]:
        self._line.say(j.RunReady())
        standing = self._line.heard.get()
        assert isinstance(standing, j.PendingRequests)
        return [*map(msgpack.encode, standing.questions)]

    def claim(self, claim: DemandUpdate) -> None:
        self._line.say(claim)

    def on_stored(self, results: int) -> None:
        with self._telling:
            self._stored += results

    def close(self) -> None:
        self._is_over.set()
        self._tell()

    def _keep_telling(self) -> None:
        while not self._is_over.is_set():
            time.sleep(_TELL_EVERY)
            self._tell()

    def _tell(self) -> None:
        with self._telling:
            while events := self._next_events():
                summary = self._tally.summary
                data = journal.entry(self._offset, summary.tasks, summary.counts, events)
                try:
                    if self._file.write(data) != len(data):
                        raise OSError
                    self._offset += len(data)
                except OSError:  # the store will say that the disk is full
                    self._file.truncate(self._offset)
                self._line.say(self._tally)

    def _next_events(self) -> list[Event]:
        untold = self._untold
        events = list[Event]()
        while untold and len(events) < _EVENTS_AT_ONCE and (self._stored or type(untold[0]) is not TaskEnded):
            events.append(event := untold.popleft())
            self._stored -= type(event) is TaskEnded
            self._tally.note(event)
            if isinstance(event, WorkerJoined | WorkerLeft):
                self._slots[event.name] = event.slots if isinstance(event, WorkerJoined) else 0
                self._tally.summary.slots = sum(self._slots.values())
        return events
