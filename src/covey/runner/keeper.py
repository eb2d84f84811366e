"""The small process that forks slots on request, and ends the tasks of a slot that was killed.

A request is one byte with a socket, which becomes the new slot's line to the coordinator. The keeper
leaves once the coordinator and every slot have.
"""

import contextlib
import os
import select
import signal
import socket
import time

from covey.runner import slot
from covey.runner.forks import run_and_exit, wakeup_pipe
from covey.runner.keeper_line import SLOT_REQUEST_WITH_RECEIPT
from covey.runner.messages import Broken, frame
from covey.runner.process_limit import cause_of
from covey.runner.spawn import prepare_to_spawn
from covey.runner.system import system
from covey.runner.tree import send
from covey.runner.watch import KILL_WAIT


def serve(requests: socket.socket) -> None:
    prepare_to_spawn()
    _Keeper(requests).run()


class _Keeper:
    def __init__(self, requests: socket.socket) -> None:
        self.requests = requests
        self.slots: set[int] = set()
        self.wake, self.wake_writer = wakeup_pipe()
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
        if data == SLOT_REQUEST_WITH_RECEIPT:
            with contextlib.suppress(ConnectionError):
                self.requests.send(data)
        for fd in fds:
            with socket.socket(fileno=fd) as connection:
                self.start_slot(connection)
        return bool(data)

    def start_slot(self, connection: socket.socket) -> None:
        connection.set_inheritable(False)
        try:
            pid = os.fork()
        except OSError as error:
            with contextlib.suppress(OSError):
                connection.send(frame(Broken(f"cannot start a slot: {cause_of(error)}")))
            return
        if not pid:
            run_and_exit(lambda: self.become_slot(connection))
        self.slots.add(pid)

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
            while (child := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
                pid, status = child
                if os.WIFSTOPPED(status):
                    send([pid], signal.SIGCONT)  # a stopped slot would neither time its task out nor end it
                    continue
                if pid in self.slots and status:
                    killed.append(pid)
                self.slots.discard(pid)
        return killed
