"""Removes a server's runs, by wish or by age, and gives their space back."""

import asyncio
import contextlib
import os
import sys
import time
from collections.abc import Iterator

from msgspec import Struct

from covey.model.errors import CoveyError
from covey.server.register import RunIndex
from covey.server.reports import Reports
from covey.server.runs import Active
from covey.server.state import State
from covey.store import maintenance
from covey.store.run import run_numbers

_TIDY_EVERY = 3600
_JOURNALS_LAST = 300


class Retention(Struct):
    """For each user."""

    runs: int
    seconds: float
    cache_size: int


class Housekeeping:
    def __init__(self, state: State, retention: Retention, active: dict[int, Active], reports: Reports) -> None:
        self._state = state
        self._retention = retention
        self._active = active
        self._reports = reports
        self._register = RunIndex(state.catalogue)
        self._untidy = set(state.users_with_stores())

    def on_end(self, owner: int) -> None:
        if self._expired(owner):
            self._untidy.add(owner)

    async def keep_tidy(self) -> None:
        due = time.monotonic() + _TIDY_EVERY
        while True:
            with logged():
                if time.monotonic() > due:
                    due = time.monotonic() + _TIDY_EVERY
                    self._untidy = set(self._state.users_with_stores())
                while self._untidy:
                    await self.remove(owner := self._untidy.pop(), self._expired(owner))
                    self._remove_old_journals()
            await asyncio.sleep(1)

    async def remove(self, owner: int, numbers: list[int]) -> maintenance.Cleaned:
        for number in numbers:
            self._register.remove(number)
            self._reports.forget(number)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._state.journal(number))
        return await asyncio.to_thread(self._sweep, owner)

    def _expired(self, owner: int) -> list[int]:
        expired = self._register.expired(owner, self._retention.runs, self._retention.seconds)
        return [number for number in expired if number not in self._active]

    def _sweep(self, owner: int) -> maintenance.Cleaned:
        """Of all that the register does not have, which covers a crash in the midst of a submission or a removal."""
        stored = run_numbers(store := self._state.store(owner))
        return maintenance.clean(store, sorted({*stored} - self._register.numbers(owner)), self._retention.cache_size)

    def _remove_old_journals(self) -> None:
        for file in os.scandir(os.path.dirname(self._state.journal(0))):
            is_over = file.name.isdecimal() and int(file.name) not in self._active
            if is_over and file.stat().st_mtime < time.time() - _JOURNALS_LAST:
                os.unlink(file)


@contextlib.contextmanager
def logged() -> Iterator[None]:
    try:
        yield
    except (CoveyError, OSError) as error:
        print(f"covey: {error}", file=sys.stderr, flush=True)
