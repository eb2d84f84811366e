"""Standard streams that lose nothing when they are non-blocking.

Any process that shares a pipe or a terminal can make it so at any time, as Node.js and ssh do. Python's own streams
then drop what does not fit, and take an empty pipe for its end.
"""

import io
import os
import select
import sys
from typing import Any


class _Waiting(io.RawIOBase):
    """A file descriptor whose reads and writes wait, whatever its flags."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self.name = fd

    def fileno(self) -> int:
        return self._fd

    def isatty(self) -> bool:
        return os.isatty(self._fd)

    def readable(self) -> bool:
        return self._fd == 0

    def writable(self) -> bool:
        return self._fd != 0

    def readinto(self, buffer: Any) -> int:
        while True:
            try:
                return os.readv(self._fd, [buffer])
            except BlockingIOError:
                select.select([self._fd], [], [])

    def write(self, data: Any) -> int:
        """It may write only a part, and the buffer above it comes back with the rest."""
        while True:
            try:
                return os.write(self._fd, data)
            except BlockingIOError:
                select.select([], [self._fd], [])


def open_standard_streams() -> None:
    """Replaces the three in `sys`. Output is UTF-8, whatever the locale."""
    for fd, name in enumerate(("stdin", "stdout", "stderr")):
        given = getattr(sys, name)
        if given is None:  # closed by the caller; the next file opened would take its number
            stream = open(os.devnull, "w" if fd else "r")  # noqa: SIM115
        elif fd == 0:
            stream = io.TextIOWrapper(io.BufferedReader(_Waiting(fd)), given.encoding, given.errors)
        else:
            by_line = given.line_buffering or given.write_through
            stream = io.TextIOWrapper(io.BufferedWriter(_Waiting(fd)), "utf-8", "backslashreplace", None, by_line)
        setattr(sys, name, stream)
