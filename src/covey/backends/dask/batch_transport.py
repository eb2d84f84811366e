"""The coordinator's side of `--on slurm`: Dask's transport, and the orders to the process that submits jobs."""

import contextlib
import subprocess
from collections.abc import Iterator

from msgspec import json

from covey.backends.backend import ClusterLost
from covey.backends.dask.batch import BatchConfig, QueueOrder, QueueStatus
from covey.backends.transport import Transport, TransportEvent, WorkersListed
from covey.model.errors import RunError
from covey.system.extras import load_dask
from covey.system.helpers import python_command
from covey.system.host import task_environment
from covey.system.limits import explain_start_failure, start_thread

_START = "from covey.backends.dask.batch import serve; serve(sys.argv[1])"


class BatchTransport:
    """A Transport and JobQueue. It lists no workers until there is one, so that `covey check` waits for that."""

    def __init__(self, inner: Transport, process: "subprocess.Popen[bytes]") -> None:
        self._inner = inner
        self._process = process
        self._status = QueueStatus()
        self._backlog = 1
        self._has_listed = False
        self.connect = inner.connect
        self.send = inner.send
        self.disconnect = inner.disconnect
        self.close = inner.close
        start_thread(self._read_statuses)

    def receive(self, seconds: float) -> list[TransportEvent]:
        if self._status.problem:
            raise ClusterLost(self._status.problem, "the batch system gave no worker")
        events = self._inner.receive(seconds)
        self._has_listed |= any(isinstance(event, WorkersListed) and event.addresses for event in events)
        return events if self._has_listed else []

    def set_backlog(self, cpus: int) -> None:
        if cpus != self._backlog:
            self._backlog = cpus
            self._order(QueueOrder(backlog=cpus))

    def release(self, worker: str, has_failed: bool) -> None:
        self._order(QueueOrder(release=worker, has_failed=has_failed))

    def waiting_jobs(self) -> str:
        return self._status.waiting

    def _order(self, order: QueueOrder) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):  # the loss of its scheduler will show
            self._process.stdin.write(json.encode(order) + b"\n")

    def _read_statuses(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            for line in self._process.stdout or ():
                self._status = json.decode(line, type=QueueStatus)


@contextlib.contextmanager
def batch_cluster(config: BatchConfig, heartbeat_timeout: float) -> Iterator[BatchTransport]:
    """Yields the transport of a new cluster, and returns once its jobs are cancelled."""
    command = python_command(_START, json.encode(config).decode())
    with explain_start_failure("the process that submits jobs"):
        process = subprocess.Popen(
            command,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=task_environment(),
            start_new_session=True,
        )
    assert process.stdin and process.stdout
    try:
        load_dask()
        from covey.backends.dask.nodes import JoinInfo
        from covey.backends.dask.transport import connected

        line = process.stdout.readline()
        if not line:
            raise RunError("the Dask scheduler for the jobs did not start")
        join = json.decode(line, type=JoinInfo)
        address = "tls://127.0.0.1:" + join.address.rpartition(":")[2]
        with connected(address, join.security(), heartbeat_timeout) as transport:
            yield BatchTransport(transport, process)
    finally:
        process.stdin.close()
        process.wait()
