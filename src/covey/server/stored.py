"""Reads a run's results for a user: as rows, as contents, or as a report that a job writes."""

import gzip
import os
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Any, Literal

from msgspec import json
from msgspec.structs import replace

from covey.files.blobs import open_blob, verify_content
from covey.model.history import Flaky, FlakyTable, History
from covey.reports.csv_table import write_csv
from covey.reports.html import write_html
from covey.reports.json_lines import write_json
from covey.reports.junit import write_junit
from covey.reports.markdown import write_summary
from covey.reports.trace import write_trace
from covey.reports.view.parts import RunView
from covey.server.errors import NotFound
from covey.server.job_protocol import WriteReport
from covey.store.cache import SUBSETS_OF
from covey.store.database import Database
from covey.store.run import RowKind, Run, request_of

ReportKind = Literal["json", "junit", "html", "trace", "markdown", "csv"]
REPORT_FORMATS: dict[str, tuple[Callable[[Run, str], object], str]] = {  # each kind's writer and file extension
    "json": (write_json, "jsonl"),
    "csv": (write_csv, "csv"),
    "junit": (write_junit, "xml"),
    "html": (write_html, "html"),
    "trace": (write_trace, "json"),
    "markdown": (write_summary, "md"),
}


class ServedRun(Run):
    """A stored run as a server shows it: still running between two jobs, and at the server's URL, not in a folder.

    It reads its owner's other runs only if it is given `names`, which has their current names by number.
    """

    def __init__(
        self, database: Database, number: int, is_running: bool, url: str, names: Mapping[int, str] | None = None
    ) -> None:
        super().__init__(database, number)
        self._names = names
        self._origin = replace(self._origin, folder=url, download=self._open)
        if names and number in names:
            self.name = names[number]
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

    def _open(self, digest: str) -> IO[bytes]:
        return open_blob(os.fsencode(self._database.folder), digest)

    def _known_flaky(self) -> list[Flaky]:
        return [] if self._names is None else super()._known_flaky()

    def _flaky_so_far(self) -> FlakyTable | None:
        return None if self._names is None else super()._flaky_so_far()

    def _histories(self, ids: Sequence[str]) -> Mapping[str, History]:
        return {} if self._names is None else super()._histories(ids)

    def _earlier(self) -> Iterator[Run]:
        if self._names is None:
            return
        folder = request_of(self).source.folder()
        for run in super()._earlier():
            if request_of(run).source.folder() == folder:
                run.name = self._names.get(run.number, run.name)
                yield run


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
    database = Database(os.fsdecode(order.store))
    run = ServedRun(database, order.number, is_running=order.is_running, url=order.url, names=order.names)
    write = _write_view if order.kind == "view" else REPORT_FORMATS[order.kind][0]
    write(run, os.fsdecode(order.path))


def _write_view(run: Run, path: str) -> None:
    """Writes the parts of a run's view into a ZIP file, each already compressed as a browser takes it."""
    with zipfile.ZipFile(path, "w") as file:
        for name, part in RunView(run).parts():
            file.writestr(name, gzip.compress(json.encode(part), compresslevel=1))
