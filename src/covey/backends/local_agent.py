"""The transport for --ship on one machine, and for a server's own slots: one agent, over a socket."""

import contextlib
import select
import socket
import subprocess

from covey.backends import transport as t
from covey.model.worker import WorkerConfig
from covey.system.host import task_environment
from covey.system.limits import start_thread

_WAKE_INTERVAL_MS = 250


class LocalTransport(t.StreamTransport):
    """A Transport to agents that are children of this process, with a thread for each direction."""

    def __init__(self) -> None:
        super().__init__([""])

    def connect(self, connection: int, address: str) -> None:
        stream, process = t.launch_agent(WorkerConfig(), task_environment())
        self.add(connection, stream)
        start_thread(self._read, connection, stream, process)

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
                self.events.put(t.DataReceived(connection, data))
        process.wait()
        self.events.put(t.ConnectionClosed(connection, t.AGENT_ENDED))
