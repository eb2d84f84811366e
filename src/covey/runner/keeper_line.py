"""Starts the keeper, which forks the slots. This imports little, so that it can be called first of all."""

import os
import signal
import socket
from collections.abc import Callable

from covey.runner.python import python_command

KeeperLine = tuple[socket.socket, Callable[[], object]]
"""The line to a keeper, and a function that waits for its end."""

_START = "from covey.runner.keeper import keep; keep(int(sys.argv[1]))"
_preforked: list[KeeperLine] = []


def prefork() -> None:
    """Starts the next run's keeper by a fork, which is quick but safe only while there is one thread.

    It loads its code while the caller loads its own.
    """
    ours, theirs = socket.socketpair()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        if not (pid := os.fork()):
            try:
                from covey.runner.keeper import keep

                keep(theirs.fileno())
            finally:
                os._exit(1)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
        theirs.close()
    _preforked.append((ours, lambda: os.waitpid(pid, 0)))


def discard_prefork() -> None:
    """For a run that never began. The keeper has no slot yet."""
    for line, wait in _preforked:
        line.close()
        wait()
    _preforked.clear()


def keeper_line() -> KeeperLine:
    if _preforked:
        return _preforked.pop()
    import subprocess

    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            python_command(_START, str(theirs.fileno())),
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    return ours, process.wait
