"""What a cluster backend needs of Dask or MPI: who is there, and a line of bytes to an agent on each."""

import contextlib
import os
import queue
import re
import signal
import socket
import subprocess
from collections.abc import Iterator, Mapping
from typing import Protocol

from msgspec import Struct, json

from covey.model.worker import WorkerConfig
from covey.system.helpers import python_command
from covey.system.limits import explain_start_failure


class WorkersListed(Struct):
    """The addresses of all workers, whenever they change."""

    addresses: list[str]


class DataReceived(Struct):
    line: int
    data: bytes


class ConnectionClosed(Struct):
    """The agent has ended, or could not be started."""

    line: int
    reason: str


TransportEvent = WorkersListed | DataReceived | ConnectionClosed


class Transport(Protocol):
    """Any thread may call it, but only one `receive`."""

    def open(self, line: int, address: str) -> None:
        """Starts an agent there."""

    def send(self, line: int, data: bytes) -> None: ...

    def hang_up(self, line: int) -> None:
        """Without waiting. Nothing more is said about the line."""

    def receive(self, seconds: float) -> list[TransportEvent]:
        """The first signal is Members. Raises RunError once the cluster is lost."""

    def close(self) -> None: ...


_START = """from covey.system.helpers import prefork
prefork()
from covey.worker.agent import serve
serve(int(sys.argv[1]), sys.argv[2])"""


def launch_agent(
    offer: WorkerConfig, environment: Mapping[bytes, bytes]
) -> tuple[socket.socket, subprocess.Popen[bytes]]:
    """Its tasks get this environment. It ends, after them, when the socket is shut. Raises RunError."""
    ours, theirs = socket.socketpair()
    with theirs, explain_start_failure("an agent"):
        process = subprocess.Popen(
            python_command(_START, str(theirs.fileno()), json.encode(offer).decode()),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            env=environment,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    return ours, process


def wake_agent(process: subprocess.Popen[bytes]) -> None:
    """Continues an agent that somebody has stopped. Its tasks would otherwise outlast its lease, and the run."""
    process.send_signal(signal.SIGCONT)


_OF_THE_LAUNCHER = re.compile(
    r"PMI_.*|PMIX_.*|MPI_LOCAL(RANKID|NRANKS)|HYDI_CONTROL_FD|MPIR_CVAR_CH3_INTERFACE_HOSTNAME|PRTE_.*"
    r"|GFORTRAN_UNBUFFERED_PRECONNECTED"
    r"|OMPI_(?!MCA_|ALLOW_RUN_AS_ROOT|CC$|CXX$|FC$).*|OMPI_MCA_(orte_|ess|pmix|initial_wdir|shmem_RUNTIME).*"
    r"|SLURM_(PROCID|LOCALID|NODEID|NTASKS|NPROCS|GTIDS|TASK_PID|STEP_.*|STEPID|PMIX_.*)"
)


def is_rank_variable(name: str) -> bool:
    return bool(_OF_THE_LAUNCHER.fullmatch(name))


@contextlib.contextmanager
def without_rank_variables() -> Iterator[None]:
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if is_rank_variable(name)}
    try:
        yield
    finally:
        os.environ.update(hidden)


def drain(signals: "queue.SimpleQueue[TransportEvent]", seconds: float) -> list[TransportEvent]:
    """Waits for the first only."""
    found = []
    with contextlib.suppress(queue.Empty):
        found.append(signals.get(timeout=seconds))
        while True:
            found.append(signals.get_nowait())
    return found
