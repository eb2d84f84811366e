"""Removes a server's runs, on request or by their age and number, and frees their space."""

import asyncio
import contextlib
import os
import time

from msgspec import Struct
from msgspec.structs import astuple

from covey.model.errors import CoveyError
from covey.server.errors import log
from covey.server.index import RunIndex
from covey.server.quotas import Quotas
from covey.server.report_cache import ReportCache
from covey.server.runs import ActiveRun
from covey.server.state import ServerState
from covey.store.maintenance import Cleaned, StoreLimits, clean
from covey.store.run import run_numbers

_FULL_SWEEP_INTERVAL = 3600
_JOURNAL_LIFETIME = 300
_QUOTA_DIVISOR = 4  # the cache and the history may each take a quarter of a user's quota


class RetentionPolicy(Struct):
    """What is kept for each user: how many ended runs, for how long, and how much cache and history."""

    runs: int
    seconds: float
    limits: StoreLimits


class RunPruner:
    """Removes runs and frees their space. It sweeps every store at the start and hourly, and one whose runs expire."""

    def __init__(
        self,
        state: ServerState,
        retention: RetentionPolicy,
        active: dict[int, ActiveRun],
        reports: ReportCache,
        quotas: Quotas,
    ) -> None:
        self._state = state
        self._retention = retention
        self._active = active
        self._reports = reports
        self._quotas = quotas
        self._index = RunIndex(state.catalogue)
        self._owners_to_sweep = set(state.users_with_stores())

    def on_run_ended(self, owner: int) -> None:
        if self._expired(owner):
            self._owners_to_sweep.add(owner)

    def sweep_soon(self, owner: int) -> None:
        self._owners_to_sweep.add(owner)

    async def run_forever(self) -> None:
        next_full_sweep = time.monotonic() + _FULL_SWEEP_INTERVAL
        while True:
            try:
                if time.monotonic() > next_full_sweep:
                    next_full_sweep = time.monotonic() + _FULL_SWEEP_INTERVAL
                    self._owners_to_sweep = set(self._state.users_with_stores())
                while self._owners_to_sweep:
                    owner = self._owners_to_sweep.pop()
                    await self.remove(owner, self._expired(owner))
                    self._remove_old_journals()
            except (CoveyError, OSError) as error:
                log(error)
            await asyncio.sleep(1)

    async def remove(self, owner: int, numbers: list[int], forgets: bool = False) -> Cleaned:
        """Removes runs and sweeps their owner's store. With `forgets`, they are removed from the history too."""
        for number in numbers:
            self._index.remove(number)
            self._reports.evict_run(number)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._state.journal_path(number))
        limits = self._retention.limits
        if share := self._quotas.limit(owner) // _QUOTA_DIVISOR:  # a user cannot remove these by hand
            limits = StoreLimits(*(share if own is None else min(own, share) for own in astuple(limits)))
        cleaned = await asyncio.to_thread(self._sweep, owner, limits, forgets)
        self._quotas.forget(owner)
        if forgets and numbers:
            self._reports.on_run_changed(owner, min(numbers))
        return cleaned

    def _expired(self, owner: int) -> list[int]:
        expired = self._index.expired(owner, self._retention.runs, self._retention.seconds)
        return [number for number in expired if number not in self._active]

    def _sweep(self, owner: int, limits: StoreLimits, forgets: bool) -> Cleaned:
        """Removes the stored runs that the index lacks, which also covers a crash amid a submission or a removal."""
        store = self._state.store(owner)
        # This is read first, or a run that is submitted between the two reads would be removed.
        stored = set(run_numbers(store, with_probes=True))
        cleaned = clean(store, sorted(stored - self._index.numbers(owner)), limits, forgets=forgets)
        if not cleaned.deferred:
            store.query("PRAGMA wal_checkpoint(TRUNCATE)")  # only this shrinks the database's file, and its log
        return cleaned

    def _remove_old_journals(self) -> None:
        for file in os.scandir(self._state.journals_folder):
            is_over = file.name.isdecimal() and int(file.name) not in self._active
            if is_over and file.stat().st_mtime < time.time() - _JOURNAL_LIFETIME:
                os.unlink(file)
