"""The fork server: a small process that forks slots on request, and ends the tasks of a slot that was killed.

Slots share its memory, and start in about a millisecond. It is `task-keeper` in `ps`.
"""

import contextlib
import functools
import os
import select
import signal
import socket

from covey.protocol.slot import SLOT_REQUEST_WITH_RECEIPT, SlotFailed
from covey.slot import main
from covey.slot.spawn import prepare_to_spawn
from covey.system.helpers import run_and_exit
from covey.system.host import native
from covey.system.ipc import frame
from covey.system.limits import start_failure_cause
from covey.system.processes import kill_until_gone, send_signal
from covey.system.signals import wakeup_pipe


def serve(requests: socket.socket) -> None:
    prepare_to_spawn()
    _ForkServer(requests).run()


class _ForkServer:
    """The fork server's loop, which ends once the worker and every slot have."""

    def __init__(self, requests: socket.socket) -> None:
        self.requests = requests
        self.slots: set[int] = set()
        self._wakeup, self._wakeup_writer = wakeup_pipe()
        native.claim_descendants("task-keeper")

    def run(self) -> None:
        sources = [self._wakeup, self.requests.fileno()]
        while self.slots or len(sources) > 1:
            for fd in select.select(sources, [], [])[0]:
                if fd == self._wakeup:
                    os.read(fd, 4096)
                elif not self._receive_request():
                    sources.remove(fd)
            for pid in self._reap_slots():
                kill_until_gone(_Orphans(pid, self.slots))

    def _receive_request(self) -> bool:
        """Starts the slot that is asked for, or returns False if the worker has gone."""
        try:
            data, fds, _, _ = socket.recv_fds(self.requests, 1, 1)
        except ConnectionError:
            return False
        if data == SLOT_REQUEST_WITH_RECEIPT:
            with contextlib.suppress(ConnectionError):
                self.requests.send(data)
        for fd in fds:
            with socket.socket(fileno=fd) as connection:
                self._start_slot(connection)
        return bool(data)

    def _start_slot(self, connection: socket.socket) -> None:
        connection.set_inheritable(False)
        try:
            pid = os.fork()
        except OSError as error:
            with contextlib.suppress(OSError):
                connection.send(frame(SlotFailed(f"cannot start a slot: {start_failure_cause(error)}")))
            return
        if not pid:
            run_and_exit(lambda: self._become_slot(connection))
        self.slots.add(pid)

    def _become_slot(self, connection: socket.socket) -> None:
        signal.set_wakeup_fd(-1)
        self.requests.close()
        os.close(self._wakeup)
        os.close(self._wakeup_writer)
        main.serve(connection)

    def _reap_slots(self) -> list[int]:
        """Collects the slots that have ended, and returns those that did not end by themselves."""
        killed = []
        with contextlib.suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
                pid, status = child
                if os.WIFSTOPPED(status):
                    send_signal([pid], signal.SIGCONT)  # a stopped slot would neither time its task out nor end it
                    continue
                if pid in self.slots and status:
                    killed.append(pid)
                self.slots.discard(pid)
        return killed


class _Orphans:
    """The processes that a killed slot has left, of which the fork server is now the parent."""

    def __init__(self, dead_slot: int, living_slots: set[int]) -> None:
        self._find = functools.partial(native.orphans, dead_slot, living_slots)
        self._pids: list[int] = []

    def kill(self) -> None:
        send_signal(self._pids, signal.SIGKILL)

    def is_gone(self) -> bool:
        for pid in self._pids:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)
        self._pids = self._find()
        return not self._pids
