"""The small process that forks slots on request, and ends the tasks of a slot that was killed.

A request is one byte with a socket, which becomes the new slot's line to the coordinator. The keeper
leaves once the coordinator and every slot have.
"""

import contextlib
import gc
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Callable
from typing import NoReturn

from covey.model.signals import STOP_SIGNALS
from covey.runner import slot
from covey.runner.system import system
from covey.runner.tree import send
from covey.runner.watch import KILL_WAIT


def keep(fd: int) -> NoReturn:
    """Takes over a new process, whether forked or started afresh."""
    _run_and_exit(lambda: _Keeper(_isolate(fd)).run())


def _run_and_exit(work: Callable[[], None]) -> NoReturn:
    """A fork must never return into its parent's stack or run its exit handlers."""
    try:
        work()
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    os._exit(0)


def _isolate(fd: int) -> socket.socket:
    """Leaves the terminal, and all that tasks should not inherit: descriptors, ignored and blocked signals."""
    gc.freeze()  # a collection would copy the shared pages, and close descriptors by their old numbers
    gc.enable()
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
    return socket.socket(fileno=3)


class _Keeper:
    def __init__(self, requests: socket.socket) -> None:
        self.requests = requests
        self.slots: set[int] = set()
        self.wake, self.wake_writer = os.pipe()
        os.set_blocking(self.wake_writer, False)
        signal.set_wakeup_fd(self.wake_writer, warn_on_full_buffer=False)
        system.claim_descendants("task-keeper")

    def run(self) -> None:
        sources = [self.wake, self.requests.fileno()]
        while self.slots or len(sources) > 1:
            for fd in select.select(sources, [], [])[0]:
                if fd == self.wake:
                    os.read(fd, 4096)
                elif not self.take_request():
                    sources.remove(fd)
            self.reap()

    def take_request(self) -> bool:
        try:
            data, fds, _, _ = socket.recv_fds(self.requests, 1, 1)
        except ConnectionError:
            return False
        for fd in fds:
            with socket.socket(fileno=fd) as connection, contextlib.suppress(BlockingIOError):
                connection.set_inheritable(False)
                if pid := os.fork():
                    self.slots.add(pid)
                else:
                    _run_and_exit(lambda: self.become_slot(connection))
        return bool(data)

    def become_slot(self, connection: socket.socket) -> None:
        signal.set_wakeup_fd(-1)
        self.requests.close()
        os.close(self.wake)
        os.close(self.wake_writer)
        slot.serve(connection)

    def reap(self) -> None:
        for pid in self.reap_killed_slots():
            deadline = time.monotonic() + KILL_WAIT
            while (orphans := system.orphans(pid, self.slots)) and time.monotonic() < deadline:
                send(orphans, signal.SIGKILL)
                time.sleep(0.005)
                for orphan in orphans:
                    with contextlib.suppress(ChildProcessError):
                        os.waitpid(orphan, os.WNOHANG)

    def reap_killed_slots(self) -> list[int]:
        killed = []
        with contextlib.suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = child
                if pid in self.slots and status:
                    killed.append(pid)
                self.slots.discard(pid)
        return killed
