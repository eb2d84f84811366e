"""Reports that jobs write and many readers share, since one takes as long as its run is large."""

import asyncio
import contextlib
import math
import os
import time
from collections import OrderedDict

from msgspec import Struct

from covey.server.jobs import protocol as j
from covey.server.jobs.process import started
from covey.server.register import Entry
from covey.server.state import State
from covey.system.fs import remove_tree

_MAX_KEPT = 64
_AT_ONCE = 2
_FRESH_FOR = 2.0
_IDLE_FACTOR = 10
"""The report of a run that goes on serves for so many seconds, or so many times as long as it took to write."""


class _Written(Struct):
    path: str
    task: "asyncio.Task[None] | None" = None
    stale_at: float = math.inf


class Reports:
    def __init__(self, state: State) -> None:
        self._state = state
        self._folder = os.path.join(state.folder, "reports")
        self._written: OrderedDict[tuple[object, ...], _Written] = OrderedDict()
        self._turns = asyncio.Semaphore(_AT_ONCE)
        remove_tree(os.fsencode(self._folder))

    async def path(self, entry: Entry, kind: j.ReportKind, url: str) -> str:
        compares = kind == "html" and entry.allows("owner")  # a reader may not see the run before
        key = entry.number, entry.is_active, entry.tally.since, kind, url, compares
        written = self._written.setdefault(key, _Written(os.path.join(self._folder, os.urandom(8).hex())))
        self._written.move_to_end(key)
        if not written.task or time.monotonic() > written.stale_at:
            store = os.fsencode(self._state.store_folder(entry.owner))
            partial = os.fsencode(f"{written.path}.new")
            work = j.WriteReport(store, entry.number, entry.is_active, kind, url, compares, partial)
            written.stale_at, written.task = math.inf, asyncio.create_task(self._write(work, written))
        if not os.path.exists(written.path):
            await asyncio.shield(written.task)
        self._forget([*self._written][:-_MAX_KEPT])
        return written.path

    def forget(self, number: int) -> None:
        self._forget([key for key in self._written if key[0] == number])

    def _forget(self, keys: list[tuple[object, ...]]) -> None:
        for key in keys:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._written.pop(key).path)

    async def _write(self, work: j.WriteReport, written: _Written) -> None:
        began = time.monotonic()
        try:
            async with self._turns, started(work) as job:
                await job.answer(j.JobDone)
            os.replace(work.path, written.path)
        finally:
            if work.is_running or not os.path.exists(written.path):
                written.stale_at = time.monotonic() + max(_FRESH_FOR, _IDLE_FACTOR * (time.monotonic() - began))
