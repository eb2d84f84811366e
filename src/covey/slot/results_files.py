"""Tells which of the files that a task is judged by were written while it ran."""

import fcntl
import os
import time
import zlib
from collections.abc import Iterable

from covey.model.task import CaseSource
from covey.slot.inbox import Inbox
from covey.system.walk import OnError, glob, ignore_error, raise_error

_CLOCK_TICK = 0.02
_COARSEST_TICK = 2.0
_IN_A_FOLDER = {"junit": b"**/*.xml", "tap": b"**/*.tap", "lines": b"**/*"}

_Fingerprint = tuple[int, int, int]


class FileSnapshot:
    """The state of some files before a task starts."""

    def __init__(self, paths: Iterable[bytes]) -> None:
        self._before = {path: _fingerprint(path) for path in paths}
        # File times move in ticks; a write within the tick of the last one would not show.
        now = time.time()
        waits = [_rest_of_tick(found[0], now) for found in self._before.values() if found]
        if (wait := max(waits, default=0)) > 0:
            time.sleep(wait)

    def has_changed(self, path: bytes) -> bool:
        return self._before.get(path) != _fingerprint(path)

    def changed(self) -> list[bytes]:
        return [path for path in self._before if self.has_changed(path)]


class ResultsFiles:
    """The files that hold one attempt's cases: a single one, those in a folder, or those that match a glob."""

    def __init__(self, source: CaseSource, place: bytes, is_private: bool, state: bytes, inbox: Inbox) -> None:
        """Tasks that name the same place take turns, or one could be judged by the other's cases."""
        self._source = source
        self._place = place
        self._started = time.time()
        self._lock: int | None = None
        self._snapshot: FileSnapshot | None = None
        if not is_private:
            if not source.optional:  # a gang's members must run together
                self._lock = os.open(state + b"/results.lock", os.O_RDWR | os.O_CREAT, 0o666)
                self._take_turn(self._lock, inbox)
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
        pattern = pattern or _IN_A_FOLDER[self._source.format]
        paths = (self._place + b"/" + path for path in glob(pattern, self._place, on_error=on_error).paths)
        return [path for path in paths if not os.path.isdir(path)]

    def _take_turn(self, lock: int, inbox: Inbox) -> None:
        byte = zlib.crc32(os.path.realpath(self._place)) >> 1
        while not inbox.cancel:
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
                return
            except (BlockingIOError, PermissionError):
                inbox.give_back()
                for fd, _ in inbox.poller.poll(10):
                    inbox.attend(fd)


def _fingerprint(path: bytes) -> _Fingerprint | None:
    """It leaves out the time of the last change of any kind, which a mere chmod moves."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_ino, status.st_size


def _rest_of_tick(changed_ns: int, now: float) -> float:
    tick = _COARSEST_TICK if changed_ns % 1_000_000_000 == 0 else _CLOCK_TICK
    left = changed_ns / 1e9 + tick - now
    return left if left <= tick else 0  # a time in the future changes with any write


def _leads_to_older_file(path: bytes, started: float) -> bool:
    """A file in the attempt's own folder can still be a link to an old report."""
    try:
        status = os.stat(path)
    except OSError:
        return False
    is_link = status.st_nlink > 1 or os.path.realpath(path) != os.path.normpath(path)
    return is_link and status.st_mtime < started - (_COARSEST_TICK if status.st_mtime % 1 == 0 else _CLOCK_TICK)
