"""The carrier for --ship on one machine: one agent, over a socket."""

import contextlib
import queue
import select
import socket
import subprocess

from covey.backends.transport import (
    ConnectionClosed,
    DataReceived,
    TransportEvent,
    WorkersListed,
    drain,
    launch_agent,
    wake_agent,
)
from covey.model.worker import WorkerConfig
from covey.system.host import task_environment
from covey.system.limits import start_thread

_WAKE_EVERY_MS = 250


class LocalTransport:
    def __init__(self, offer: WorkerConfig) -> None:
        self._offer = offer
        self._signals: queue.SimpleQueue[TransportEvent] = queue.SimpleQueue()
        self._signals.put(WorkersListed([""]))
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

    def receive(self, seconds: float) -> list[TransportEvent]:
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
                self._signals.put(DataReceived(line, data))
        process.wait()
        self._signals.put(ConnectionClosed(line, "its agent ended"))


def _write(connection: socket.socket, outbox: "queue.SimpleQueue[bytes]") -> None:
    with contextlib.suppress(OSError):
        while data := outbox.get():
            connection.sendall(data)
