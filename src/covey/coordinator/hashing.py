"""Reads large files for their digests in threads, so that the coordinator goes on meanwhile."""

import contextlib
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from covey.files.digests import DigestCache, seconds_until_settled
from covey.files.inputs import InputFileSystem, Uncacheable

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

_MAX_BYTES_AT_ONCE = 4 << 20  # of one look-up, on the coordinator's thread
_BYTES_PER_OPEN = 16 << 10  # what opening a file costs, as if it were so much larger
_THREADS = 4


class DeferringDigests(DigestCache):
    """A table of file digests that puts off the slow ones. A key that was built while any is `deferred` is invalid."""

    def __init__(self, is_interrupted: Callable[[], object], files: InputFileSystem, folder: bytes) -> None:
        super().__init__(lambda: self._is_closed or is_interrupted(), files, folder)
        self._is_closed = False
        self._bytes_left = float("inf")
        self.deferred: dict[bytes, os.stat_result] = {}
        self._pool: ThreadPoolExecutor | None = None
        self._running: dict[bytes, Future[None]] = {}

    def begin(self, may_defer: bool) -> None:
        self._bytes_left = _MAX_BYTES_AT_ONCE if may_defer else float("inf")

    def file_digest(self, path: bytes, status: os.stat_result) -> bytes:
        if known := self.known_digest(path, status):
            return known
        self._bytes_left -= status.st_size + _BYTES_PER_OPEN
        if self._bytes_left >= 0:
            return self.read_digest(path, status)
        self.deferred[path] = status
        return b""

    def read_deferred(self) -> Callable[[], bool]:
        """Starts to read the deferred files, and returns a function that says whether that is done."""
        from concurrent.futures import ThreadPoolExecutor

        self._pool = self._pool or ThreadPoolExecutor(_THREADS, "covey-digests")
        self._running = {path: future for path, future in self._running.items() if not future.done()}
        for path in self.deferred.keys() - self._running.keys():
            self._running[path] = self._pool.submit(self._read, path, self.deferred[path])
        futures = [self._running[path] for path in self.deferred]
        self.deferred = {}
        return lambda: all(future.done() for future in reversed(futures))

    def close(self) -> None:
        self._is_closed = True
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
        self.log.flush()

    def _read(self, path: bytes, status: os.stat_result) -> None:
        time.sleep(seconds_until_settled(status))  # or its digest would not be remembered
        with contextlib.suppress(OSError, Uncacheable):  # the look-up will meet the same fault
            self.read_digest(path, status)
