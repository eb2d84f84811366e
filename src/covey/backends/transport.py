"""The interface of a transport, which lists workers and carries bytes to agents, and what transports share."""

import contextlib
import queue
import re
import signal
import socket
import subprocess
from collections.abc import Mapping
from typing import Protocol

from msgspec import Struct, json

from covey.model.worker import WorkerConfig
from covey.system.helpers import start_helper
from covey.system.limits import explain_start_failure, start_thread

AGENT_ENDED = "its agent ended"
_START_AGENT = """from covey.system.helpers import prefork
prefork()
from covey.worker.agent import serve_encoded
serve_encoded(int(sys.argv[1]), sys.argv[2])"""
_RANK_VARIABLE = re.compile(
    r"PMI_.*|PMIX_.*|MPI_LOCAL(RANKID|NRANKS)|HYDI_CONTROL_FD|MPIR_CVAR_CH3_INTERFACE_HOSTNAME|PRTE_.*"
    r"|GFORTRAN_UNBUFFERED_PRECONNECTED"
    r"|OMPI_(?!MCA_|ALLOW_RUN_AS_ROOT|CC$|CXX$|FC$).*|OMPI_MCA_(orte_|ess|pmix|initial_wdir|shmem_RUNTIME).*"
    r"|SLURM_(PROCID|LOCALID|NODEID|NTASKS|NPROCS|GTIDS|TASK_PID|STEP_.*|STEPID|PMIX_.*)"
)


class WorkersListed(Struct):
    """The addresses of all workers. It comes first, and again whenever they change."""

    addresses: list[str]


class DataReceived(Struct):
    """Bytes have come from an agent."""

    connection: int
    data: bytes


class ConnectionClosed(Struct):
    """An agent has ended, or could not be started."""

    connection: int
    reason: str
    is_link_down: bool = False  # if so, the agent may not know, and another try may work


TransportEvent = WorkersListed | DataReceived | ConnectionClosed


class Transport(Protocol):
    """Numbered byte streams to agents. Any thread may call it, but only one calls `receive`."""

    def connect(self, connection: int, address: str) -> None:
        """Starts an agent on that worker."""

    def send(self, connection: int, data: bytes) -> None: ...

    def disconnect(self, connection: int) -> None:
        """Closes a connection without waiting. Later events about it are ignored."""

    def receive(self, seconds: float) -> list[TransportEvent]:
        """Waits at most so long for events. Raises RunError once the cluster is lost."""

    def close(self) -> None: ...


class StreamTransport:
    """The common part of transports that have a socket for each agent. A subclass connects, and reads into `events`."""

    def __init__(self, addresses: list[str]) -> None:
        self.events: queue.SimpleQueue[TransportEvent] = queue.SimpleQueue()
        self.events.put(WorkersListed(addresses))
        self.streams: dict[int, tuple[socket.socket, queue.SimpleQueue[bytes]]] = {}  # each with its unsent data

    def add(self, connection: int, stream: socket.socket) -> None:
        outbox = queue.SimpleQueue[bytes]()
        self.streams[connection] = stream, outbox
        start_thread(_write, stream, outbox)

    def send(self, connection: int, data: bytes) -> None:
        if found := self.streams.get(connection):
            found[1].put(data)

    def disconnect(self, connection: int) -> None:
        if found := self.streams.pop(connection, None):
            stream, outbox = found
            outbox.put(b"")
            with contextlib.suppress(OSError):
                stream.shutdown(socket.SHUT_WR)

    def receive(self, seconds: float) -> list[TransportEvent]:
        return drain(self.events, seconds)

    def close(self) -> None:
        for connection in list(self.streams):
            self.disconnect(connection)


def _write(stream: socket.socket, outbox: "queue.SimpleQueue[bytes]") -> None:
    with contextlib.suppress(OSError):
        while data := outbox.get():
            stream.sendall(data)


def launch_agent(config: WorkerConfig, env: Mapping[bytes, bytes]) -> tuple[socket.socket, subprocess.Popen[bytes]]:
    """Starts an agent whose tasks get this environment, or raises RunError. It ends when the socket is shut.

    It is a process of its own, so that it ends its tasks even if its transport's process is killed or stopped.
    """
    with explain_start_failure("an agent"):
        return start_helper(_START_AGENT, json.encode(config).decode(), env=env)


def wake_agent(process: subprocess.Popen[bytes]) -> None:
    """Continues an agent that somebody has stopped. Its tasks would otherwise outlast the run."""
    process.send_signal(signal.SIGCONT)


def is_rank_variable(name: str) -> bool:
    """Says whether mpiexec or srun sets this variable for its ranks. A task that inherits one hangs in MPI_Init."""
    return bool(_RANK_VARIABLE.fullmatch(name))


def drain(events: "queue.SimpleQueue[TransportEvent]", seconds: float) -> list[TransportEvent]:
    """Returns all that is in the queue, after waiting at most so long for the first."""
    found = []
    with contextlib.suppress(queue.Empty):
        found.append(events.get(timeout=seconds))
        while True:
            found.append(events.get_nowait())
    return found
