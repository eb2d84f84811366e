"""Starts covey's helper processes: fork servers, supervisors, agents, device daemons and a server's jobs.

This imports little, so that the command line can fork before it loads anything else.
"""

import contextlib
import errno
import gc
import os
import signal
import socket
import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import TYPE_CHECKING, NoReturn

from covey.system.signals import STOP_SIGNALS

if TYPE_CHECKING:
    from subprocess import Popen

_RUN_HELPER = "from covey.system.helpers import run_helper; run_helper(sys.argv[2], int(sys.argv[1]))"
_FORKSERVER = "covey.slot.forkserver"
_COMMON_MODULE = "covey.protocol.slot"  # with what it imports, half of what both processes would each load
_preforked: list["HelperProcess"] = []


def python_command(code: str, *arguments: str) -> list[str]:
    """Returns the argv of a Python that runs `code` with `sys` imported, and with this process's module path."""
    prologue = f"import sys; sys.path[:] = sys.argv[{len(arguments) + 1}:]; "
    return [sys.executable, "-X", "utf8", "-P", "-c", prologue + code, *arguments, *map(os.path.abspath, sys.path)]


def start_helper(
    code: str, *arguments: str, env: Mapping[bytes, bytes] | None = None, cwd: str | None = None
) -> "tuple[socket.socket, Popen[bytes]]":
    """Runs `code` in a new Python and a new session, and returns a socket to it. Raises OSError.

    The code finds the descriptor of its own end in `sys.argv[1]`, and the arguments after that.
    """
    import subprocess

    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.setblocking(True)  # whatever default timeout the calling program has set
        process = subprocess.Popen(
            python_command(code, str(theirs.fileno()), *arguments),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            env=env,
            cwd=cwd,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
        return socket.socket(fileno=ours.detach()), process


class HelperProcess:
    """A child process that runs `serve(connection)` of a module, cut loose from its parent's terminal and signals."""

    def __init__(self, module: str, may_fork: bool) -> None:
        """Starts it, or raises OSError. A fork is quicker than a new Python, but safe only with one thread."""
        self._wait: Callable[[], object]
        if may_fork:
            self._fork(module)
        else:
            self.connection, process = start_helper(_RUN_HELPER, module)
            self._pid = process.pid
            self._wait = process.wait

    def wake(self) -> None:
        """Continues it if somebody has stopped it, since it would hold covey up for ever."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(self._pid, signal.SIGCONT)

    def close(self) -> None:
        """Closes the connection, and returns once the process has ended."""
        close_connection(self.connection)
        self.wake()
        with contextlib.suppress(ChildProcessError):  # the calling program ignores SIGCHLD
            self._wait()

    def _fork(self, module: str) -> None:
        ours, theirs = socket.socketpair()
        before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        with ours, theirs:
            try:
                self._pid = os.fork()
                if not self._pid:
                    run_helper(module, theirs.fileno())
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, before)
            self.connection = socket.socket(fileno=ours.detach())
        self._wait = lambda: os.waitpid(self._pid, 0)


def close_connection(connection: socket.socket) -> None:
    with connection, contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)  # a fork of the calling program may hold a copy


def run_helper(module: str, fd: int) -> NoReturn:
    """Runs a helper's `serve` in a new process, whether forked or started afresh."""
    run_and_exit(lambda: import_module(module).serve(_isolate(fd)))


def run_and_exit(work: Callable[[], None]) -> NoReturn:
    """Runs `work` and exits, since a fork must never return into its parent's stack or run its exit handlers."""
    try:
        work()
    except BaseException as error:
        is_at_limit = isinstance(error, MemoryError) or getattr(error, "errno", 0) in (errno.EMFILE, errno.ENFILE)
        if not is_at_limit:  # the parent has the same limits, and mostly reports them itself
            sys.excepthook(*sys.exc_info())
        os._exit(1)
    os._exit(0)


def _isolate(fd: int) -> socket.socket:
    """Drops what tasks must not inherit: the terminal, descriptors, and ignored or blocked signals."""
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


def prefork() -> None:
    """Forks the next run's fork server while there is only one thread. It loads its code while the caller does."""
    import_module(_COMMON_MODULE)
    with contextlib.suppress(OSError):  # `start_forkserver` tries again, where an error can be reported
        _preforked.append(HelperProcess(_FORKSERVER, may_fork=True))


def discard_prefork() -> None:
    """Ends a fork server that no run has taken."""
    while _preforked:
        _preforked.pop().close()


def start_forkserver() -> HelperProcess:
    """Returns the preforked fork server, or else starts one."""
    return _preforked.pop() if _preforked else HelperProcess(_FORKSERVER, may_fork=False)
