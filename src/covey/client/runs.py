"""A server's runs, which read as stored ones do, so that every report works on them."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

from covey.client.connection import PATIENCE, Connection
from covey.files.blobs import damaged_content, verify_content
from covey.model.control import ControlRequest, Status
from covey.model.errors import InputError
from covey.model.result import ResultOrigin
from covey.protocol import http
from covey.store.maintenance import Cleaned
from covey.store.run import RowKind, Run, lazy_request
from covey.suite.suite import SUITE_FILE
from covey.system.fs import write_sparsely

_RUNS_AT_ONCE = 200


class ServerRun(Run):
    """A run on a server."""

    owner: str
    name: str
    description: str
    priority: int
    suite: str
    """A few words on what it runs."""
    problem: str
    """What keeps it from going on, if anything."""

    def __init__(self, client: ServerClient, info: http.RunInfo) -> None:
        self._client = client
        self._info = info
        self._path = f"/runs/{info.number}"
        summary = info.summary
        self.number = info.number
        self.owner = info.owner
        self.name = info.name
        self.description = info.description
        self.priority = info.priority
        self.state = summary.state
        self.stop_reason = summary.stop_reason
        self.warnings = summary.warnings
        self.suite = summary.suite
        self.problem = summary.problem
        self.started = summary.started
        self.seconds = summary.seconds
        self.tasks = summary.tasks
        self.slots = summary.slots
        self.counts = Counter(summary.counts)
        self._origin = ResultOrigin(
            client.url, info.number, functools.lru_cache(8)(self._read), lazy_request(self), self._download
        )

    def _packed(self, column: str) -> bytes:
        return self._client.content(f"{self._path}/packed/{column}")

    def _row(self, id: str) -> Sequence[Any] | None:
        return next(iter(self._tuples(self._client.get(f"{self._path}/results", http.Page, id=id), "all")), None)

    def _page(self, kind: RowKind, after: int, most: int = 0) -> tuple[Sequence[Any], int | None]:
        page = self._client.get(f"{self._path}/results", http.Page, kind=kind, after=after, most=1000)
        return self._tuples(page, kind), page.after

    def _tuples(self, page: http.Page, kind: RowKind) -> list[tuple[Any, ...]]:
        width = 3 if kind == "verdicts" else 6
        return [(r.position, r.id, r.verdict, r.reason, r.task, r.attempts)[:width] for r in page.rows]

    def _cached_count(self) -> int:
        return self._info.summary.cached

    def _earlier(self) -> Iterator[Run]:
        folder = self._info.summary.folder
        return (run for run in self._client.runs(self.owner, self.number) if run._info.summary.folder == folder)

    def _check_not_resumed(self) -> None:
        if self._client.run(self.number)._info.summary != self._info.summary:
            raise InputError(f"run {self.number} was resumed while it was being read; try again when it has ended")

    def _content_path(self, digest: str) -> str:
        if not re.fullmatch(http.DIGEST, digest):
            raise self._damaged()
        return f"{self._path}/contents/{digest}"

    def _read(self, digest: str) -> bytes:
        return verify_content(self._client.content(self._content_path(digest)), digest, self._client.url)

    def _download(self, digest: str) -> IO[bytes]:
        def once() -> IO[bytes]:
            found = hashlib.sha256()
            with contextlib.ExitStack() as on_failure:
                file = on_failure.enter_context(tempfile.TemporaryFile())
                with self._client.stream("GET", self._content_path(digest)) as response:
                    for chunk in response.iter_bytes(1 << 20):
                        found.update(chunk)
                        write_sparsely(file, chunk)
                if found.hexdigest() != digest:
                    raise damaged_content(self._client.url, digest, "does not match its hash")
                file.seek(0)
                on_failure.pop_all()
            return file

        return self._client.insisting(once)


class ServerClient(Connection):
    @functools.cached_property
    def about(self) -> http.About:
        return self.get("/server", http.About)

    def runs(self, owner: str | None = None, before: int | None = None) -> Iterator[ServerRun]:
        """Those that this user may see, the latest first."""
        while True:
            infos = self.get("/runs", list[http.RunInfo], owner=owner, before=before, most=_RUNS_AT_ONCE)
            yield from (ServerRun(self, info) for info in infos)
            if len(infos) < _RUNS_AT_ONCE:
                return
            before = infos[-1].number

    def own_runs(self, folder: str) -> Iterator[ServerRun]:
        """Those of the suites in a folder: the ones that a local store there would have."""
        return _from_folder(self.runs(self.about.user), folder)

    def runs_meant(self) -> list[ServerRun]:
        """Where a command names none: this folder's, or outside any suite's folder all one's own."""
        own = [*self.runs(self.about.user)]
        here = [*_from_folder(own, ".")]
        return here if here or os.path.exists(SUITE_FILE) else own

    def run(self, number: int | None) -> ServerRun:
        """By default the latest that is meant."""
        if number is not None:
            if number < 0:
                raise InputError(f"there is no run {number}")
            return ServerRun(self, self.get(f"/runs/{number}", http.RunInfo))
        if not (latest := next(iter(self.runs_meant()), None)):
            raise InputError(f"{self.url} has no run of yours from this folder; name one, or use `covey run --on`")
        return latest

    def ask(self, number: int, question: ControlRequest, patience: float = PATIENCE) -> Status:
        path = f"/runs/{number}/{question.action}"
        if question.action == "status":
            return self.get(path, Status, match=question.patterns, most=min(question.most, 100_000))
        reason = "" if question.reason == ControlRequest("stop").reason else question.reason[:200]
        return self.send("POST", path, http.Steering(question.patterns, question.at_once, reason), Status, patience)

    def remove(self, numbers: list[int]) -> Cleaned:
        """None goes if any is unknown or still running."""
        for run in [run for run in map(self.run, numbers) if run.state == "running"]:
            raise InputError(f"run {run.number} is still running; end it with `covey stop {run.number}` first")
        each = [self.send("DELETE", f"/runs/{number}", None, http.Removed) for number in numbers]
        return Cleaned(numbers, 0, 0, sum(one.freed_bytes for one in each), any(one.deferred for one in each))

    def await_end(self, number: int) -> None:
        while self.run(number).state == "running":
            time.sleep(0.05)


def _from_folder(runs: Iterable[ServerRun], folder: str) -> Iterator[ServerRun]:
    real = functools.cache(os.path.realpath)
    return (run for run in runs if real(run._info.summary.folder) == real(folder))
