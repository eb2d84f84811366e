"""Has jobs write reports and views, and keeps their files for all readers."""

import asyncio
import contextlib
import math
import os
import time
from collections import OrderedDict
from typing import Literal, NamedTuple

from msgspec import Struct

from covey.model.errors import CoveyError
from covey.server.index import RunEntry, RunIndex
from covey.server.job_connection import start_job
from covey.server.job_protocol import JobDone, WriteReport
from covey.server.state import ServerState
from covey.server.stored import ReportKind
from covey.system.fs import remove_tree

LARGE_RUN = 20_000
"""The number of tasks from which a run's report takes seconds to write."""
_MAX_CACHED_REPORTS = 64
_MAX_JOBS = 2  # at once for small runs, and as many again for large ones
_MIN_LIFETIME = 2.0  # a live run's report is served for so many seconds,
_LIFETIME_FACTOR = 10  # or for so many times as long as it took to write, if that is longer
_COMPARING_KINDS = ("html", "markdown", "view")


class _Key(NamedTuple):
    """What tells one report's file from another."""

    owner: int
    number: int
    is_active: bool
    since: float
    kind: str
    url: str
    compares: bool


class CachedReport(Struct):
    """A report's file, and the task that last began to write it."""

    path: str
    version: str = ""  # changes with the file, and is empty until there is one
    error: CoveyError | OSError | None = None  # that of the last job
    task: "asyncio.Task[None] | None" = None
    stale_at: float = -math.inf


class ReportCache:
    """The reports that jobs have written. A stale one is served while the next is written."""

    def __init__(self, state: ServerState) -> None:
        self._state = state
        self._index = RunIndex(state.catalogue)
        self._folder = os.path.join(state.folder, "reports")
        self._reports: OrderedDict[_Key, CachedReport] = OrderedDict()
        self._job_limits = {is_large: asyncio.Semaphore(_MAX_JOBS) for is_large in (False, True)}
        remove_tree(os.fsencode(self._folder))

    async def path(self, entry: RunEntry, kind: ReportKind | Literal["view"], url: str = "") -> str:
        """Returns a report's file, and waits if there is none yet."""
        while not (report := self._refreshed(entry, kind, url)).version:
            assert report.task
            await asyncio.shield(report.task)
            if report.error:
                raise report.error
        return report.path

    def view(self, entry: RunEntry) -> CachedReport:
        """Returns a run's view as it is now, without waiting."""
        return self._refreshed(entry, "view", url="")

    def on_run_changed(self, owner: int, number: int) -> None:
        """Makes those reports stale that may compare a run with this one, which has ended, gone or been renamed."""
        for key, report in self._reports.items():
            if key.compares and key.owner == owner and key.number >= number:
                report.stale_at = -math.inf

    def evict_run(self, number: int) -> None:
        self._evict([key for key in self._reports if key.number == number])

    def _refreshed(self, entry: RunEntry, kind: str, url: str) -> CachedReport:
        """Returns a report's cache entry, and starts a job to write the report if it is missing or stale."""
        compares = kind in _COMPARING_KINDS and entry.allows("owner")  # a reader may not see the runs before
        key = _Key(
            owner=entry.owner,
            number=entry.number,
            is_active=entry.is_active,
            since=entry.summary.since,
            kind=kind,
            url=url,
            compares=compares,
        )
        report = self._reports.setdefault(key, CachedReport(os.path.join(self._folder, os.urandom(8).hex())))
        self._reports.move_to_end(key)
        if time.monotonic() > report.stale_at and (not report.task or report.task.done()):
            report.stale_at = math.inf
            report.task = asyncio.create_task(self._write(key, report, entry.summary.summary.tasks >= LARGE_RUN))
        idle = [key for key, each in self._reports.items() if each.task and each.task.done()]
        self._evict(idle[:-_MAX_CACHED_REPORTS])
        return report

    def _evict(self, keys: list[_Key]) -> None:
        for key in keys:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._reports.pop(key).path)

    async def _write(self, key: _Key, report: CachedReport, is_large: bool) -> None:
        began = time.monotonic()
        partial = f"{report.path}.new"
        try:
            order = WriteReport(
                store=os.fsencode(self._state.store_folder(key.owner)),
                number=key.number,
                is_running=key.is_active,
                kind=key.kind,
                url=key.url,
                names=self._index.names(key.owner) if key.compares else None,
                path=os.fsencode(partial),
            )
            os.makedirs(self._folder, exist_ok=True)
            async with self._job_limits[is_large], start_job(order) as job:
                await job.expect(JobDone)
            if self._reports.get(key) is report:
                os.replace(partial, report.path)
                report.version = os.urandom(8).hex()
            report.error = None
        except (CoveyError, OSError) as error:
            report.error = error
        finally:
            with contextlib.suppress(OSError):
                os.unlink(partial)
        if key.is_active or report.error:
            now = time.monotonic()
            report.stale_at = now + max(_MIN_LIFETIME, _LIFETIME_FACTOR * (now - began))
