"""A service's process, and what its output says about it."""

import contextlib
import os
import re
import subprocess
import termios
import threading
import time
import tty
from collections import deque

from covey.devices import processes
from covey.model.device import Service
from covey.model.errors import RunError
from covey.model.ids import to_bytes, to_text, unicode
from covey.model.units import duration, signal_name
from covey.runner.process_limit import cause_of, start_thread

_COLOUR = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]|\r+$")
_LONGEST_LINE, _LINES_KEPT = 8192, 100
_QUIET = 0.3
"""After so long, a line without its end counts, as a prompt does."""


class Console:
    """Its output is a terminal, or it would keep its first words in a buffer. All of it is read, for ever."""

    def __init__(self, service: Service, argv: list[bytes], env: dict[bytes, bytes], cwd: bytes) -> None:
        self.service, self.values, self.crash = service, dict[str, bytes](), ""
        self._awaited, self._failed = [*map(re.compile, service.ready)], [*map(re.compile, service.failed)]
        self._lines, self._partial, self._heard = deque[bytes](maxlen=_LINES_KEPT), b"", time.monotonic()
        self._mark, self._lock = processes.new_mark(), threading.Lock()
        ours, theirs = os.openpty()
        try:
            tty.setraw(theirs, termios.TCSANOW)
            env = {**env, self._mark.encode(): b"1"}
            streams = {"stdin": subprocess.PIPE, "stdout": theirs, "stderr": theirs}
            self._process = subprocess.Popen(argv, env=env, cwd=cwd, start_new_session=True, **streams)  # type: ignore[call-overload]
        except OSError as error:
            os.close(ours)
            raise RunError(
                unicode(f"cannot start {os.fsdecode(error.filename or argv[0])}: {cause_of(error)}")
            ) from None
        finally:
            os.close(theirs)
        self.pid: int = self._process.pid
        try:
            self._reader = start_thread(self._read, ours)
        except RunError:
            os.close(ours)
            self.stop()
            raise

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + self.service.timeout
        while True:
            if trouble := self.trouble():
                raise RunError(f"{trouble} before it was ready")
            with self._lock:
                if self._partial and time.monotonic() - self._heard > _QUIET:
                    self._match(self._partial, is_whole=False)
                if not self._awaited:
                    return
                if time.monotonic() > deadline:
                    raise RunError(
                        f"did not print {self._awaited[0].pattern!r} within {duration(self.service.timeout)}"
                    )
            processes.pause(0.01)

    def wait_for_end(self, seconds: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)

    def trouble(self) -> str:
        """Empty while it lives."""
        if (status := self._process.poll()) is not None:
            self._reader.join(0.2)
        with self._lock:
            self._look_for_crash(_plain(self._partial))
        if self.crash or status is None:
            return self.crash
        return f"was killed by {signal_name(-status)}" if status < 0 else f"ended with exit status {status}"

    def tail(self) -> bytes:
        with self._lock:
            return b"".join(line + b"\n" for line in (*self._lines, *filter(None, [self._partial])))

    def stop(self) -> None:
        is_alive = self._process.poll() is None
        processes.end_marked(self._mark, self.service.grace, self._process.pid if is_alive else None)
        self._process.stdin.close()
        self._process.wait()

    def _read(self, fd: int) -> None:
        with open(fd, "rb", buffering=0) as file, contextlib.suppress(OSError):
            while data := file.read(65536):
                with self._lock:
                    *lines, partial = (self._partial + data).split(b"\n")
                    self._partial, self._heard = partial[-_LONGEST_LINE:], time.monotonic()
                    for line in lines:
                        self._lines.append(line := line[-_LONGEST_LINE:])
                        self._match(line)

    def _match(self, line: bytes, is_whole: bool = True) -> None:
        if not (self._awaited or self._failed):
            return
        self._look_for_crash(text := _plain(line))
        for pattern in list(self._awaited):
            # A value at the end of an unfinished line may be only half there.
            if (match := pattern.search(text)) and (is_whole or len(text) not in map(match.end, pattern.groupindex)):
                groups = match.groupdict("").items()
                self.values |= {f"{self.service.name}.{name}": to_bytes(v).replace(b"\0", b"") for name, v in groups}
                self._awaited.remove(pattern)

    def _look_for_crash(self, text: str) -> None:
        if text and not self.crash and any(pattern.search(text) for pattern in self._failed):
            self.crash = unicode(f"printed {text.strip()[:200]!r}")


def _plain(line: bytes) -> str:
    return to_text(_COLOUR.sub(b"", line))
