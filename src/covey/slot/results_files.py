"""Tells which of the files that a task is judged by were written while it ran."""

import fcntl
import os
import stat
import time
import zlib
from collections.abc import Iterable

from covey.judge.formats import FORMATS
from covey.model.task import CaseSource
from covey.slot.inbox import SlotInbox
from covey.system.walk import OnError, glob, ignore_error, raise_error

_CLOCK_TICK = 0.02
_COARSEST_TICK = 2.0
_MAX_COMPARED_BYTES = 4 << 20

_Fingerprint = tuple[int, int, int]


class FileSnapshot:
    """The state of some files before a task starts. `with_contents`, it also sees a write that restores the time."""

    def __init__(self, paths: Iterable[bytes], with_contents: bool = False) -> None:
        self._before = {path: _fingerprint(path) for path in paths}
        self._checksums = {path: _checksum(path) for path, found in self._before.items() if found and with_contents}
        # File times move in ticks; a write within the tick of the last one would not show.
        now = time.time()
        wait = max((_rest_of_tick(found[0], now) for found in self._before.values() if found), default=0)
        if wait > 0:
            time.sleep(wait)

    def has_changed(self, path: bytes) -> bool:
        if self._before.get(path) != _fingerprint(path):
            return True
        return path in self._checksums and self._checksums[path] != _checksum(path)

    def changed(self) -> list[bytes]:
        return [path for path in self._before if self.has_changed(path)]


class ResultsFiles:
    """The files that hold one attempt's cases: a single one, those in a folder, or those that match a glob."""

    def __init__(self, source: CaseSource, place: bytes, is_private: bool, store: bytes, inbox: SlotInbox) -> None:
        """Waits until no other task uses the place, or one could be judged by the other's cases."""
        self._source = source
        self._place = place
        self._started = time.time()
        self._lock: int | None = None
        self._snapshot: FileSnapshot | None = None
        if not is_private:
            if not source.optional:  # a gang's members must run together
                self._lock = os.open(store + b"/results.lock", os.O_RDWR | os.O_CREAT, 0o666)
                self._wait_for_lock(self._lock, inbox)
            self._snapshot = FileSnapshot(self._find(ignore_error))

    def fresh_and_stale(self) -> tuple[list[bytes], list[bytes]]:
        """Returns the paths that this attempt wrote, and those from before it. Raises OSError."""
        fresh: list[bytes] = []
        stale: list[bytes] = []
        for path in self._find(raise_error):
            if self._snapshot:
                is_stale = _fingerprint(path) is not None and not self._snapshot.has_changed(path)
            else:
                is_stale = _leads_to_older_file(path, self._started)
            (stale if is_stale else fresh).append(path)
        return fresh, stale

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)

    def _find(self, on_error: OnError) -> list[bytes]:
        pattern = self._source.glob
        if not pattern and not os.path.isdir(self._place):
            return [self._place] if os.path.lexists(self._place) else []
        pattern = pattern or FORMATS[self._source.format].folder_glob
        paths = (self._place + b"/" + path for path in glob(pattern, self._place, on_error=on_error).paths)
        return [path for path in paths if not os.path.isdir(path)]

    def _wait_for_lock(self, lock: int, inbox: SlotInbox) -> None:
        byte = zlib.crc32(os.path.realpath(self._place)) >> 1
        while not inbox.cancel:
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
                return
            except (BlockingIOError, PermissionError):
                inbox.return_prefetched()
                for fd, _ in inbox.poller.poll(10):
                    inbox.handle_ready(fd)


def _fingerprint(path: bytes) -> _Fingerprint | None:
    """Returns a file's time of modification, inode and size, none of which a mere chmod changes."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_ino, status.st_size


def _checksum(path: bytes) -> int | None:
    """Returns a small file's CRC. For any other it returns the time of its last change, which even chmod moves."""
    try:
        status = os.stat(path)
        if status.st_size > _MAX_COMPARED_BYTES or not stat.S_ISREG(status.st_mode):
            return status.st_ctime_ns
        with open(path, "rb", buffering=0) as file:
            return zlib.crc32(file.read())
    except OSError:
        return None


def _rest_of_tick(changed_ns: int, now: float) -> float:
    tick = _COARSEST_TICK if changed_ns % 1_000_000_000 == 0 else _CLOCK_TICK
    left = changed_ns / 1e9 + tick - now
    return left if left <= tick else 0  # a time in the future changes with any write


def _leads_to_older_file(path: bytes, started: float) -> bool:
    """Says whether a file in the attempt's own folder is a link to a report from before it."""
    try:
        status = os.stat(path)
    except OSError:
        return False
    is_link = status.st_nlink > 1 or os.path.realpath(path) != os.path.normpath(path)
    return is_link and status.st_mtime < started - (_COARSEST_TICK if status.st_mtime % 1 == 0 else _CLOCK_TICK)
