"""Starts the helper processes that own other processes, and cuts them loose from their parent.

This imports little, so that the command line can fork before it loads anything else.
"""

import contextlib
import gc
import os
import signal
import socket
import sys
from collections.abc import Callable
from importlib import import_module
from typing import NoReturn

from covey.model.signals import STOP_SIGNALS
from covey.runner.python import python_command

_START = "from covey.runner.forks import become; become(sys.argv[1], int(sys.argv[2]))"


class Helper:
    """A helper as its parent sees it: a child process that runs `serve(connection)` of a module."""

    def __init__(self, module: str, may_fork: bool) -> None:
        """A fork is quick, but safe only while there is one thread. Raises OSError."""
        self.connection, theirs = socket.socketpair()
        self._wait: Callable[[], object]
        with theirs:
            try:
                if may_fork:
                    self._fork(module, theirs.fileno())
                else:
                    self._start_afresh(module, theirs.fileno())
            except BaseException:
                self.connection.close()
                raise

    def wake(self) -> None:
        """Continues it if somebody has stopped it, since it would hold covey up for ever."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(self._pid, signal.SIGCONT)

    def close(self) -> None:
        """Hangs up, and returns once it has ended."""
        hang_up(self.connection)
        self.wake()
        with contextlib.suppress(ChildProcessError):  # the calling program ignores SIGCHLD
            self._wait()

    def _fork(self, module: str, fd: int) -> None:
        before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self._pid = os.fork()
            if not self._pid:
                become(module, fd)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        self._wait = lambda: os.waitpid(self._pid, 0)

    def _start_afresh(self, module: str, fd: int) -> None:
        import subprocess

        command = python_command(_START, module, str(fd))
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[fd], start_new_session=True)
        self._pid = process.pid
        self._wait = process.wait


def hang_up(connection: socket.socket) -> None:
    with connection, contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)  # a fork of the calling program may hold a copy


def become(module: str, fd: int) -> NoReturn:
    """Takes over a new process, whether forked or started afresh."""
    run_and_exit(lambda: import_module(module).serve(_isolate(fd)))


def run_and_exit(work: Callable[[], None]) -> NoReturn:
    """A fork must never return into its parent's stack or run its exit handlers."""
    try:
        work()
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    os._exit(0)


def wakeup_pipe() -> tuple[int, int]:
    """Returns the two ends of a pipe that can be read after each signal."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    return reader, writer


def _isolate(fd: int) -> socket.socket:
    """Leaves the terminal, and all that tasks should not inherit: descriptors, ignored and blocked signals."""
    gc.freeze()  # a collection would copy the shared pages, and close descriptors by their old numbers
    gc.enable()
    signal.set_wakeup_fd(-1)
    if os.getsid(0) != os.getpid():
        os.setsid()
    os.chdir("/")
    if fd != 3:
        os.dup2(fd, 3)
    os.set_inheritable(3, False)
    null = os.open(os.devnull, os.O_RDWR)
    for standard in (0, 1):
        os.dup2(null, standard)
    for number in map(int, os.listdir("/dev/fd")):
        if number > 3:
            with contextlib.suppress(OSError):
                os.close(number)
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    for number in (signal.SIGCHLD, *STOP_SIGNALS):
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    connection = socket.socket(fileno=3)
    connection.setblocking(True)  # whatever default timeout the calling program has set
    return connection
