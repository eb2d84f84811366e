"""Reads a run's results for a user: as rows, as contents, or as a report that a job writes."""

import asyncio
import contextlib
import math
import os
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from covey.files.blobs import open_blob, verify_content
from covey.model.history import Flaky
from covey.reports.csv_table import write_csv
from covey.reports.html import write_html
from covey.reports.json_lines import write_json
from covey.reports.junit import write_junit
from covey.reports.markdown import write_summary
from covey.reports.trace import write_trace
from covey.server.errors import NotFound
from covey.server.index import RunEntry
from covey.server.job_connection import start_job
from covey.server.job_protocol import JobDone, WriteReport
from covey.server.state import ServerState
from covey.store.cache import SUBSETS_OF
from covey.store.database import Database
from covey.store.run import RowKind, Run
from covey.system.fs import remove_tree

ReportKind = Literal["json", "junit", "html", "trace", "markdown", "csv"]
REPORT_FORMATS: dict[str, tuple[Callable[[Run, str], object], str]] = {  # each kind's writer and file extension
    "json": (write_json, "jsonl"),
    "csv": (write_csv, "csv"),
    "junit": (write_junit, "xml"),
    "html": (write_html, "html"),
    "trace": (write_trace, "json"),
    "markdown": (write_summary, "md"),
}
_MAX_CACHED_REPORTS = 64
_MAX_REPORT_JOBS = 2
_MIN_REPORT_LIFETIME = 2.0  # a live run's report is served for so many seconds,
_REPORT_LIFETIME_FACTOR = 10  # or for so many times as long as it took to write, if that is longer


class ServedRun(Run):
    """A stored run as a server shows it: still running between two jobs, and at the server's URL, not in a folder."""

    def __init__(self, database: Database, number: int, is_running: bool, url: str, compares: bool = False) -> None:
        super().__init__(database, number)
        self._compares = compares
        self._origin = replace(self._origin, folder=url, download=self._open)
        if is_running:
            self.state = "running"
            self.stop_reason = ""

    def rows(self, kind: RowKind, after: int, limit: int, id: str | None = None) -> tuple[Sequence[Any], int | None]:
        """Returns a page of rows and the `after` of the next, or only the row with this id."""
        if id is None:
            return self._page(kind, after, limit)
        row = self._row(id)
        return [row] if row else [], None

    def packed(self, part: Literal["matrix", "request"]) -> bytes:
        return self._packed(part)

    def children(self, id: str, limit: int) -> list[tuple[str, str]]:
        """Returns the ids and verdicts of a task's descendants."""
        query = "SELECT id, verdict FROM results WHERE run = ? AND id > ? AND id < ? LIMIT ?"
        return self._database.query(query, (self.number, f"{id}/", f"{id}0", limit))

    def _open(self, digest: str) -> IO[bytes]:
        return open_blob(os.fsencode(self._database.folder), digest)

    def _known_flaky(self) -> list[Flaky]:
        return super()._known_flaky() if self._compares else []

    def _earlier(self) -> Iterator[Run]:
        return super()._earlier() if self._compares else iter(())


_IS_AMONG_READ_SETS = f"""WITH RECURSIVE used (digest) AS (
    SELECT digest FROM uses WHERE owner = ?
    UNION SELECT uses.digest FROM used JOIN uses ON owner = '{SUBSETS_OF}' || used.digest
) SELECT 1 FROM used WHERE digest = ? LIMIT 1"""


def content_of(database: Database, number: int, digest: str) -> bytes | IO[bytes]:
    """Returns an output or file of this run, as bytes or an open file, once it is found to match its hash."""
    # The store has its owner's other runs too, which the user may not be allowed to see.
    is_own = database.query("SELECT 1 FROM uses WHERE owner = ? AND digest = ?", (number, digest))
    if not (is_own or database.query(_IS_AMONG_READ_SETS, (number, digest))):
        raise NotFound(f"run {number} has no such content")
    if rows := database.rows(list[tuple[bytes]], "SELECT data FROM contents WHERE digest = ?", [digest]):
        return verify_content(rows[0][0], digest, database.label)
    return open_blob(os.fsencode(database.folder), digest)


def write_report(order: WriteReport) -> None:
    """Writes a report. It runs in a job, since it takes as long as the run is large."""
    run = ServedRun(Database(os.fsdecode(order.store)), order.number, order.is_running, order.url, order.compares)
    write, _ = REPORT_FORMATS[order.kind]
    write(run, os.fsdecode(order.path))


class _CachedReport(Struct):
    """A report's file, and the task that last began to write it."""

    path: str
    task: "asyncio.Task[None] | None" = None
    stale_at: float = math.inf


class ReportCache:
    """The reports that jobs have written, which all their readers share."""

    def __init__(self, state: ServerState) -> None:
        self._state = state
        self._folder = os.path.join(state.folder, "reports")
        self._reports: OrderedDict[tuple[object, ...], _CachedReport] = OrderedDict()
        self._job_limit = asyncio.Semaphore(_MAX_REPORT_JOBS)
        remove_tree(os.fsencode(self._folder))

    async def path(self, entry: RunEntry, kind: ReportKind, url: str) -> str:
        """Returns a report's file. It waits only for the first; a stale one is served while the next is written."""
        compares = kind in ("html", "markdown") and entry.allows("owner")  # a reader may not see the run before
        key = entry.number, entry.is_active, entry.summary.since, kind, url, compares
        report = self._reports.setdefault(key, _CachedReport(os.path.join(self._folder, os.urandom(8).hex())))
        self._reports.move_to_end(key)
        if not report.task or time.monotonic() > report.stale_at:
            store = os.fsencode(self._state.store_folder(entry.owner))
            partial = os.fsencode(f"{report.path}.new")
            order = WriteReport(store, entry.number, entry.is_active, kind, url, compares=compares, path=partial)
            report.stale_at = math.inf
            report.task = asyncio.create_task(self._write(order, report))
        if not os.path.exists(report.path):
            await asyncio.shield(report.task)
        self._evict([*self._reports][:-_MAX_CACHED_REPORTS])
        return report.path

    def evict_run(self, number: int) -> None:
        self._evict([key for key in self._reports if key[0] == number])

    def _evict(self, keys: list[tuple[object, ...]]) -> None:
        for key in keys:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._reports.pop(key).path)

    async def _write(self, order: WriteReport, report: _CachedReport) -> None:
        began = time.monotonic()
        try:
            async with self._job_limit, start_job(order) as job:
                await job.expect(JobDone)
            os.replace(order.path, report.path)
        finally:
            if order.is_running or not os.path.exists(report.path):
                now = time.monotonic()
                report.stale_at = now + max(_MIN_REPORT_LIFETIME, _REPORT_LIFETIME_FACTOR * (now - began))
