"""The carrier for --ship on one machine: one agent, over a socket."""

import contextlib
import queue
import select
import socket
import subprocess

from covey.backends.carrier import Closed, Data, Members, Signal
from covey.runner.process_limit import start_thread
from covey.runner.system import task_environment
from covey.worker.host import Offer
from covey.worker.launch import launch_agent, wake_agent

_WAKE_EVERY_MS = 250


def drain(signals: "queue.SimpleQueue[Signal]", seconds: float) -> list[Signal]:
    """Waits for the first only."""
    found = []
    with contextlib.suppress(queue.Empty):
        found.append(signals.get(timeout=seconds))
        while True:
            found.append(signals.get_nowait())
    return found


class NearbyCarrier:
    def __init__(self, offer: Offer) -> None:
        self._offer = offer
        self._signals: queue.SimpleQueue[Signal] = queue.SimpleQueue()
        self._signals.put(Members([""]))
        self._outboxes: dict[int, tuple[socket.socket, queue.SimpleQueue[bytes]]] = {}

    def open(self, line: int, address: str) -> None:
        connection, process = launch_agent(self._offer, task_environment())
        self._outboxes[line] = connection, (outbox := queue.SimpleQueue[bytes]())
        start_thread(self._read, line, connection, process)
        start_thread(_write, connection, outbox)

    def send(self, line: int, data: bytes) -> None:
        if found := self._outboxes.get(line):
            found[1].put(data)

    def hang_up(self, line: int) -> None:
        if found := self._outboxes.pop(line, None):
            found[1].put(b"")
            with contextlib.suppress(OSError):
                found[0].shutdown(socket.SHUT_WR)

    def receive(self, seconds: float) -> list[Signal]:
        return drain(self._signals, seconds)

    def close(self) -> None:
        for line in list(self._outboxes):
            self.hang_up(line)

    def _read(self, line: int, connection: socket.socket, process: "subprocess.Popen[bytes]") -> None:
        poller = select.poll()
        poller.register(connection, select.POLLIN)
        with contextlib.suppress(OSError):
            while True:
                while not poller.poll(_WAKE_EVERY_MS):
                    wake_agent(process)
                if not (data := connection.recv(1 << 20)):
                    break
                self._signals.put(Data(line, data))
        process.wait()
        self._signals.put(Closed(line, "its agent ended"))


def _write(connection: socket.socket, outbox: "queue.SimpleQueue[bytes]") -> None:
    with contextlib.suppress(OSError):
        while data := outbox.get():
            connection.sendall(data)
