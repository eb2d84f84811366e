"""The transport for --ship on one machine, and for a server's own slots: one agent, over a socket."""

import contextlib
import queue
import select
import socket
import subprocess

from covey.backends import transport as t
from covey.model.worker import WorkerConfig
from covey.system.host import task_environment
from covey.system.limits import start_thread

_WAKE_INTERVAL_MS = 250


class LocalTransport:
    """A Transport to agents that are children of this process, with a thread for each direction."""

    def __init__(self) -> None:
        self._events: queue.SimpleQueue[t.TransportEvent] = queue.SimpleQueue()
        self._events.put(t.WorkersListed([""]))
        self._agents: dict[int, tuple[socket.socket, queue.SimpleQueue[bytes]]] = {}

    def connect(self, connection: int, address: str) -> None:
        stream, process = t.launch_agent(WorkerConfig(), task_environment())
        outbox = queue.SimpleQueue[bytes]()
        self._agents[connection] = stream, outbox
        start_thread(self._read, connection, stream, process)
        start_thread(_write, stream, outbox)

    def send(self, connection: int, data: bytes) -> None:
        if agent := self._agents.get(connection):
            agent[1].put(data)

    def disconnect(self, connection: int) -> None:
        if agent := self._agents.pop(connection, None):
            stream, outbox = agent
            outbox.put(b"")
            with contextlib.suppress(OSError):
                stream.shutdown(socket.SHUT_WR)

    def receive(self, seconds: float) -> list[t.TransportEvent]:
        return t.drain(self._events, seconds)

    def close(self) -> None:
        for connection in list(self._agents):
            self.disconnect(connection)

    def _read(self, connection: int, stream: socket.socket, process: "subprocess.Popen[bytes]") -> None:
        poller = select.poll()
        poller.register(stream, select.POLLIN)
        with contextlib.suppress(OSError):
            while True:
                while not poller.poll(_WAKE_INTERVAL_MS):
                    t.wake_agent(process)
                data = stream.recv(1 << 20)
                if not data:
                    break
                self._events.put(t.DataReceived(connection, data))
        process.wait()
        self._events.put(t.ConnectionClosed(connection, t.AGENT_ENDED))


def _write(stream: socket.socket, outbox: "queue.SimpleQueue[bytes]") -> None:
    with contextlib.suppress(OSError):
        while data := outbox.get():
            stream.sendall(data)
