"""Makes sure that a results file outside the attempt's own folders is this attempt's work."""

import fcntl
import os
import time
import zlib

from covey.runner.inbox import Inbox

_CLOCK_TICK = 0.02
_COARSEST_TICK = 2.0


class ResultsFile:
    """Tasks that name the same file take turns, or one could be judged by the other's cases."""

    def __init__(self, path: bytes, state: bytes, inbox: Inbox) -> None:
        self._path = path
        self._lock = os.open(state + b"/results.lock", os.O_RDWR | os.O_CREAT, 0o666)
        self._take_turn(inbox)
        self._before = self._fingerprint()
        if self._before:
            # File times move in ticks; a write within the tick of the last one would not show.
            changed = self._before[0]
            tick = _COARSEST_TICK if changed % 1_000_000_000 == 0 else _CLOCK_TICK
            time.sleep(min(tick, max(0, changed / 1e9 + tick - time.time())))

    def _take_turn(self, inbox: Inbox) -> None:
        byte = zlib.crc32(os.path.realpath(self._path)) >> 1
        while not inbox.cancel:
            try:
                fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
                return
            except (BlockingIOError, PermissionError):
                inbox.give_back()
                for fd, _ in inbox.poller.poll(10):
                    inbox.attend(fd)

    def _fingerprint(self) -> tuple[int, ...] | None:
        """Without the time of its last change of any kind, which a mere chmod moves."""
        try:
            status = os.stat(self._path)
        except OSError:
            return None
        return status.st_mtime_ns, status.st_ino, status.st_size

    def is_stale(self) -> bool:
        return self._before is not None and self._before == self._fingerprint()

    def close(self) -> None:
        os.close(self._lock)


def is_older(path: bytes, started: float) -> bool:
    """For a file in the attempt's own folder, which can still be a link to an old one."""
    try:
        status = os.stat(path)
    except OSError:
        return False
    is_link = status.st_nlink > 1 or os.path.realpath(path) != os.path.normpath(path)
    return is_link and status.st_mtime < started - (_COARSEST_TICK if status.st_mtime % 1 == 0 else _CLOCK_TICK)
