"""The command line, which is one caller of the Python API. This file sets up the process, and ends it.

`group.py` lists the commands, and says which module holds each.
"""

import contextlib
import gc
import io
import os
import select
import signal
import sys
from typing import Any, NoReturn

from covey.cli.stale_reports import StaleReportGuard
from covey.system.helpers import discard_prefork, prefork


def main() -> NoReturn:
    """Runs the command in `sys.argv`, and exits with its status."""
    if sys.getfilesystemencoding() != "utf-8":  # ids and suites are UTF-8, whatever the locale
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    _open_standard_streams()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, every exit status reads 0
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # no traceback for a Ctrl-C amid the imports
    gc.disable()  # importing makes no garbage, and collecting meanwhile is a tenth of the start-up
    status = _execute(sys.argv[1:])
    discard_prefork()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):  # the reader has left
            stream.flush()
    if mpi := sys.modules.get("covey.backends.mpi"):
        mpi.leave_job()
        sys.exit(status)  # MPICH finishes in an exit handler, without which mpiexec may report 0 for any status
    os._exit(status)  # nothing is left to clean up, and finalizing the interpreter costs a tenth of the start-up


def _execute(arguments: list[str]) -> int:
    """Loads and runs the command, and returns the exit status."""
    stale_reports = StaleReportGuard(arguments)
    status = None
    try:
        if arguments[:1] == ["run"]:
            prefork()
        from covey.cli.group import execute

        status = execute(arguments)
    except (MemoryError, ImportError) as error:
        if isinstance(error, ImportError) and "failed to map segment" not in str(error):  # glibc's words for no memory
            raise
        with contextlib.suppress(OSError):
            os.write(2, b"covey: out of memory; raise `ulimit -v`, or the container's limit\n")
        status = 3
    finally:
        if status not in (0, 1):
            stale_reports.empty()
    return status


def _open_standard_streams() -> None:
    """Replaces the three streams in `sys` with blocking ones. Output is UTF-8, whatever the locale."""
    for fd, name in enumerate(("stdin", "stdout", "stderr")):
        given = getattr(sys, name)
        if given is None:  # closed by the caller; the next file opened would take its number
            stream = open(os.devnull, "w" if fd else "r")  # noqa: SIM115
        elif fd == 0:
            stream = io.TextIOWrapper(io.BufferedReader(_BlockingFile(fd)), given.encoding, given.errors)
        else:
            buffer = io.BufferedWriter(_BlockingFile(fd))
            by_line = given.line_buffering or given.write_through
            kind = _GitHubLog if os.environ.get("GITHUB_ACTIONS") == "true" else io.TextIOWrapper
            stream = kind(buffer, "utf-8", "backslashreplace", line_buffering=by_line)
        setattr(sys, name, stream)


class _GitHubLog(io.TextIOWrapper):
    """A stream in a job of GitHub Actions, in which a task's text cannot pass for a workflow command."""

    def write(self, text: str) -> int:
        from covey.reports.text import without_workflow_commands

        super().write(without_workflow_commands(text))
        return len(text)


class _BlockingFile(io.RawIOBase):
    """A file descriptor whose reads and writes wait, whatever its flags.

    Any process that shares a pipe or a terminal can make it non-blocking at any time, as Node.js and ssh do. Python's
    own streams then drop what does not fit, and take an empty pipe for its end.
    """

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
        """Writes some of the data. The buffer above this calls again with the rest."""
        while True:
            try:
                return os.write(self._fd, data)
            except BlockingIOError:
                select.select([], [self._fd], [])
