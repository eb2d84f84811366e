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
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

from msgspec.structs import asdict

from covey.client.connection import RETRY_FOR, HttpConnection
from covey.files.blobs import damaged_content, verify_content
from covey.model.control import DEFAULT_STOP_REASON, ControlRequest, Status
from covey.model.errors import InputError
from covey.model.history import Flaky, FlakyTable, History
from covey.model.result import ResultOrigin
from covey.model.text import escape_surrogates
from covey.model.verdict import Verdict
from covey.protocol import http
from covey.store.maintenance import Cleaned
from covey.store.run import RowKind, Run, lazy_request
from covey.suite.suite import SUITE_FILE
from covey.system.fs import write_sparsely

_RUNS_PER_PAGE = 200
_MAX_HISTORIES = 100  # for one report, since each takes a request


class ServerRun(Run):
    """A run on a server."""

    owner: str
    description: str
    priority: int
    suite: str
    """A few words on what it runs."""
    problem: str
    """What keeps it from going on, if anything."""
    notifications: list[http.Notification]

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
        self.notifications = info.notifications
        self.state = summary.state
        self.stop_reason = summary.stop_reason
        self.warnings = summary.warnings
        self.commit = summary.commit
        self.branch = summary.branch
        self.dirty = summary.dirty
        self.suite = summary.suite
        self.problem = summary.problem
        self.started = summary.started
        self.seconds = summary.seconds
        self.tasks = summary.tasks
        self.slots = summary.slots
        self.counts = Counter(summary.counts)
        self._origin = ResultOrigin(
            folder=client.url,
            run=info.number,
            read=functools.lru_cache(8)(self._read),
            request=lazy_request(self),
            download=self._download,
            matrix=lambda: self._matrix,
        )

    def _packed(self, column: str) -> bytes:
        return self._client.content(f"{self._path}/packed/{column}")

    def _row(self, id: str) -> Sequence[Any] | None:
        page = self._client.get(f"{self._path}/results", http.ResultPage, id=id)
        return self._tuples(page, "all")[0] if page.rows else None

    def _page(self, kind: RowKind, after: int, most: int = 0) -> tuple[Sequence[Any], int | None]:
        page = self._client.get(f"{self._path}/results", http.ResultPage, kind=kind, after=after, most=1000)
        return self._tuples(page, kind), page.after

    def _tuples(self, page: http.ResultPage, kind: RowKind) -> list[tuple[Any, ...]]:
        width = 3 if kind == "verdicts" else 6
        return [(r.position, r.id, r.verdict, r.reason, r.task, r.attempts)[:width] for r in page.rows]

    def _cached_count(self) -> int:
        return self._info.summary.cached

    def _parent_counts(self) -> Mapping[Verdict, int]:
        return self._info.summary.parents

    def _earlier(self) -> Iterator[Run]:
        folder = self._info.summary.folder
        return (run for run in self._client.runs(self.owner, self.number) if run._info.summary.folder == folder)

    def _known_flaky(self) -> list[Flaky]:
        with contextlib.suppress(InputError):  # an older server has no history
            return self._client.get(f"{self._path}/flaky", list[Flaky])
        return []

    def _histories(self, ids: Sequence[str]) -> Mapping[str, History]:
        if self._info.right != "owner":
            return {}
        found = {}
        for id in ids[:_MAX_HISTORIES]:
            with contextlib.suppress(InputError):  # it has none yet
                whole = self._client.get("/history", History, id=id, folder=self._info.summary.folder)
                if entries := [entry for entry in whole.entries if entry.run <= self.number]:
                    found[id] = History(id, entries)
        return found

    def _flaky_so_far(self) -> FlakyTable | None:
        if self._info.right == "owner":
            with contextlib.suppress(InputError):  # an older server has no history
                return self._client.get("/flaky", FlakyTable, folder=self._info.summary.folder, until=self.number)
        return None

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
        """Returns a temporary file with the content, whose hash has been checked."""

        def try_once() -> IO[bytes]:
            hasher = hashlib.sha256()
            with contextlib.ExitStack() as on_failure:
                file = on_failure.enter_context(tempfile.TemporaryFile())
                with self._client.stream("GET", self._content_path(digest)) as response:
                    for chunk in response.iter_bytes(1 << 20):
                        hasher.update(chunk)
                        write_sparsely(file, chunk)
                if hasher.hexdigest() != digest:
                    raise damaged_content(self._client.url, digest, "does not match its hash")
                file.seek(0)
                on_failure.pop_all()
            return file

        return self._client.with_retries(try_once)


class ServerClient(HttpConnection):
    """A connection that can list, open, control and remove a server's runs."""

    @functools.cached_property
    def about(self) -> http.ServerInfo:
        return self.get("/server", http.ServerInfo)

    def runs(self, owner: str | None = None, before: int | None = None) -> Iterator[ServerRun]:
        """Yields the runs that this user may see, the latest first."""
        while True:
            infos = self.get("/runs", list[http.RunInfo], owner=owner, before=before, most=_RUNS_PER_PAGE)
            yield from (ServerRun(self, info) for info in infos)
            if len(infos) < _RUNS_PER_PAGE:
                return
            before = infos[-1].number

    def own_runs(self, folder: str) -> Iterator[ServerRun]:
        """Yields this user's runs of the suites in a folder: those that a local store there would have."""
        return _from_folder(self.runs(self.about.user), folder)

    def default_runs(self) -> list[ServerRun]:
        """Returns the runs for a command that names none: the user's from this folder, or all if it has no suite."""
        own = [*self.runs(self.about.user)]
        here = [*_from_folder(own, ".")]
        return here if here or os.path.exists(SUITE_FILE) else own

    def run(self, number: int | None) -> ServerRun:
        """Returns the run with this number, by default the latest of `default_runs`."""
        if number is not None:
            if number < 0:
                raise InputError(f"there is no run {number}")
            return ServerRun(self, self.get(f"/runs/{number}", http.RunInfo))
        if runs := self.default_runs():
            return runs[0]
        raise InputError(f"{self.url} has no run of yours from this folder; name one, or use `covey run --on`")

    def history(self, id: str) -> History:
        return self.get("/history", History, id=id, folder=self._default_folder())

    def flaky(self, last: int | None) -> FlakyTable:
        return self.get("/flaky", FlakyTable, last=last, folder=self._default_folder())

    def _default_folder(self) -> str | None:
        """Returns the folder of `default_runs`, or None if they are those of all folders."""
        if latest := next(self.own_runs("."), None):
            return latest._info.summary.folder
        return escape_surrogates(os.getcwd()) if os.path.exists(SUITE_FILE) else None

    def control(self, number: int, request: ControlRequest, retry_for: float = RETRY_FOR) -> Status:
        """Pauses, unpauses or stops a run, or only asks about it. Returns its status."""
        path = f"/runs/{number}/{request.action}"
        if request.action == "status":
            return self.get(path, Status, match=request.patterns, most=min(request.most, 100_000))
        if request.action == "tail":
            since = asdict(request.since) if request.since else {}
            return self.get(path, Status, id=request.patterns[0], rank=request.rank, **since)
        reason = "" if request.reason == DEFAULT_STOP_REASON else request.reason[:200]
        body = http.ControlArguments(request.patterns, request.at_once, reason)
        return self.send("POST", path, body, Status, retry_for=retry_for)

    def remove(self, numbers: list[int]) -> Cleaned:
        """Removes the runs, or none if any is unknown or still running."""
        if running := [run.number for run in map(self.run, numbers) if run.state == "running"]:
            raise InputError(f"run {running[0]} is still running; end it with `covey stop {running[0]}` first")
        removed = [self.send("DELETE", f"/runs/{number}", None, http.RemovalInfo) for number in numbers]
        freed = sum(each.freed_bytes for each in removed)
        deferred = any(each.deferred for each in removed)
        return Cleaned(numbers, cache_entries=0, scratch_folders=0, freed_bytes=freed, deferred=deferred)

    def await_end(self, number: int) -> None:
        while self.run(number).state == "running":
            time.sleep(0.05)


def _from_folder(runs: Iterable[ServerRun], folder: str) -> Iterator[ServerRun]:
    real = functools.cache(os.path.realpath)
    return (run for run in runs if real(run._info.summary.folder) == real(folder))
