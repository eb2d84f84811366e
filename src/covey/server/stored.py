"""A run's results, as the server reads them for a user."""

import os
from collections.abc import Iterator, Sequence
from typing import IO, Any, Literal

from msgspec.structs import replace

from covey.files.blobs import open_blob, verify_content
from covey.reports.html import write_html
from covey.reports.json_lines import write_json
from covey.reports.junit import write_junit
from covey.reports.trace import write_trace
from covey.server.errors import NotFound
from covey.server.jobs.protocol import WriteReport
from covey.store.database import Database
from covey.store.run import RowKind, Run


class ServedRun(Run):
    """It is still running between two of its stretches, and its reports name the server and not its folder."""

    def __init__(self, database: Database, number: int, is_running: bool, url: str, compares: bool = False) -> None:
        super().__init__(database, number)
        self._compares = compares
        self._origin = replace(self._origin, folder=url, download=self._open)
        if is_running:
            self.state = "running"
            self.stop_reason = ""

    def rows(self, kind: RowKind, after: int, most: int, id: str | None = None) -> tuple[Sequence[Any], int | None]:
        """With an id, only that one."""
        return self._page(kind, after, most) if id is None else ([*filter(None, [self._row(id)])], None)

    def packed(self, part: Literal["matrix", "request"]) -> bytes:
        return self._packed(part)

    def children(self, id: str, most: int) -> list[tuple[str, str]]:
        """Ids and verdicts."""
        query = "SELECT id, verdict FROM results WHERE run = ? AND id > ? AND id < ? LIMIT ?"
        return self._database.query(query, (self.number, f"{id}/", f"{id}0", most))

    def _open(self, digest: str) -> IO[bytes]:
        return open_blob(os.fsencode(self._database.folder), digest)

    def _earlier(self) -> Iterator[Run]:
        return super()._earlier() if self._compares else iter(())


def content_of(database: Database, number: int, digest: str) -> bytes | IO[bytes]:
    """Returns the bytes or their open file, which match their hash.

    It gives only what the run itself has, since the store has its owner's other runs too.
    """
    if not database.query("SELECT 1 FROM uses WHERE owner = ? AND digest = ?", (number, digest)):
        raise NotFound(f"run {number} has no such content")
    for (data,) in database.rows(list[tuple[bytes]], "SELECT data FROM contents WHERE digest = ?", [digest]):
        return verify_content(data, digest, database.label)
    return open_blob(os.fsencode(database.folder), digest)


def write_report(work: WriteReport) -> None:
    run = ServedRun(Database(os.fsdecode(work.store)), work.number, work.is_running, work.url, work.compares)
    {"json": write_json, "junit": write_junit, "html": write_html, "trace": write_trace}[work.kind](
        run, os.fsdecode(work.path)
    )
