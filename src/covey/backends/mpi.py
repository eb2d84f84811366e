"""The transport for an MPI job: rank 0 is the coordinator, and each other rank relays for an agent."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import queue
import select
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from covey.backends.connections import ClusterRunConfig
from covey.backends.spec import BackendOptions, BackendSpec
from covey.backends.transport import (
    AGENT_ENDED,
    ConnectionClosed,
    DataReceived,
    Transport,
    TransportEvent,
    WorkersListed,
    is_rank_variable,
    launch_agent,
    wake_agent,
)
from covey.model.errors import InputError, RunError
from covey.model.worker import WorkerConfig
from covey.system.extras import require_extra
from covey.system.host import task_environment
from covey.system.signals import STOP_SIGNALS
from covey.worker.host import host_name

_OPEN, _DATA, _CLOSE, _RELEASE = range(4)
_MIN_SLEEP = 0.001
_MAX_SLEEP = 0.02
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")


class _Communicator:
    """Sends and receives this rank's messages. No method blocks, since a blocking call of MPI's spins on a core."""

    def __init__(self) -> None:
        require_extra("mpi", "mpi4py")
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError):
            raise InputError("mpi4py finds no MPI library; load your site's, or run: pip install mpich") from None
        self._mpi = MPI
        self.world = MPI.COMM_WORLD.Dup()
        self.rank = self.world.Get_rank()
        self.size = self.world.Get_size()
        self._sending: list[Any] = []
        self._sleep = _MIN_SLEEP
        if self.size == 1 and any(os.environ.get(name, "1") != "1" for name in _SIZE_VARIABLES):
            raise InputError("each rank is alone: mpi4py uses another MPI than the launcher does; use that MPI's own")
        cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
        places = self.world.allgather((host_name(), cores))
        here = [rank for rank in range(1, self.size) if places[rank][0] == host_name()] if self.rank else [0]
        sharers = sum(places[rank][1] == cores for rank in here)
        name = f"{host_name()}/{self.rank}"
        self.worker_config = WorkerConfig(name=name, share=(here.index(self.rank), len(here)), core_sharers=sharers)

    def send(self, rank: int, kind: int, connection: int = 0, data: bytes = b"") -> None:
        self._sending.append(self.world.Isend(connection.to_bytes(4) + data, rank, kind))
        self._sleep = _MIN_SLEEP

    def receive(self) -> Iterator[tuple[int, int, bytes]]:
        """Yields the kind, the connection and the data of each message that has come."""
        self._sending = [request for request in self._sending if not request.Test()]
        status = self._mpi.Status()
        # A probe that finds nothing may only just have made the next message visible.
        while self.world.Iprobe(status=status) or self.world.Iprobe(status=status):
            message = bytearray(status.Get_count())
            request = self.world.Irecv(message, status.source, status.tag)
            while not request.Test():
                time.sleep(_MIN_SLEEP / 10)
            self._sleep = _MIN_SLEEP
            yield status.tag, int.from_bytes(message[:4]), bytes(message[4:])

    def next_sleep(self) -> float:
        """Returns how long to sleep, which is longer each time that nothing has happened."""
        self._sleep = min(self._sleep * 1.3, _MAX_SLEEP)
        return self._sleep

    def finish(self) -> None:
        """Releases the other ranks, waits for all, and finalises MPI."""
        if self.rank == 0:
            for rank in range(1, self.size):
                self.send(rank, _RELEASE)
        everyone = self.world.Ibarrier()
        while not everyone.Test():
            for _ in self.receive():
                pass
            time.sleep(self.next_sleep())
        self._mpi.Finalize()


@functools.cache
def _communicator() -> _Communicator:
    return _Communicator()


class MpiSpec(BackendSpec):
    """`--on mpi`. On a rank other than 0, the constructor serves until rank 0 leaves, and then raises SystemExit."""

    def __init__(self, on: object, options: BackendOptions) -> None:
        super().__init__(on, options)
        communicator = _communicator()
        if communicator.rank:
            # A rank that exits first gets rank 0 killed before its reports are written.
            for number in STOP_SIGNALS:
                signal.signal(number, signal.SIG_IGN)
            with self.environment():
                _relay(communicator)
            leave_job()
            raise SystemExit(0)
        atexit.unregister(leave_job)
        atexit.register(leave_job)
        self.is_local = communicator.size == 1
        self.is_on_this_host = self.is_local
        self.launcher = [] if self.is_local else ["mpiexec", "-n", str(communicator.size)]

    @contextlib.contextmanager
    def environment(self) -> Iterator[None]:
        """Hides the launcher's variables, so that what this process starts does not take itself for a rank."""
        hidden = {name: os.environ.pop(name) for name in list(os.environ) if is_rank_variable(name)}
        try:
            yield
        finally:
            os.environ.update(hidden)

    def transport(self, config: ClusterRunConfig) -> contextlib.AbstractContextManager[Transport]:
        return super().transport(config) if self.is_local else contextlib.closing(MpiTransport())


def leave_job() -> None:
    """Ends this process's part in the MPI job, if it has joined one."""
    if _communicator.cache_info().currsize:
        _communicator().finish()
        _communicator.cache_clear()


class _RelayedAgent(Struct):
    """An agent on this rank, with the bytes that it has yet to take."""

    connection: int
    process: subprocess.Popen[bytes]
    unsent: bytearray


def _relay(communicator: _Communicator) -> None:
    """Passes bytes between rank 0 and this rank's agents, until rank 0 releases it and they have ended."""
    agents: dict[socket.socket, _RelayedAgent] = {}
    is_released = False
    while agents or not is_released:
        for kind, connection, data in communicator.receive():
            is_released |= kind == _RELEASE
            if kind == _OPEN:
                try:
                    stream, process = launch_agent(communicator.worker_config, task_environment())
                except RunError as error:
                    communicator.send(0, _CLOSE, connection, str(error).encode())
                    continue
                stream.setblocking(False)
                agents[stream] = _RelayedAgent(connection, process, bytearray())
            for stream, agent in agents.items():
                if kind == _DATA and agent.connection == connection:
                    agent.unsent += data
                elif is_released or (kind == _CLOSE and agent.connection == connection):
                    with contextlib.suppress(OSError):
                        stream.shutdown(socket.SHUT_WR)
        with_unsent = [stream for stream, agent in agents.items() if agent.unsent]
        readable, writable, _ = select.select(agents, with_unsent, [], communicator.next_sleep())
        if not (readable or writable):
            for agent in agents.values():
                wake_agent(agent.process)
        for stream in writable:
            unsent = agents[stream].unsent
            try:
                del unsent[: stream.send(unsent)]
            except BlockingIOError:
                continue
            except OSError:
                unsent.clear()
        for stream in readable:
            data = b""
            with contextlib.suppress(ConnectionError):
                data = stream.recv(1 << 20)
            communicator.send(0, _DATA if data else _CLOSE, agents[stream].connection, data)
            if not data:
                agents.pop(stream).process.wait()
                stream.close()


class MpiTransport:
    """Rank 0's Transport. Only `receive` and `close` call MPI."""

    _connections_before = 0
    """The connections of earlier runs in this job, whose agents may still be heard."""

    def __init__(self) -> None:
        self._communicator = _communicator()
        self._first = MpiTransport._connections_before
        self._ranks: dict[int, int] = {}
        self._outbox: queue.SimpleQueue[tuple[int, int, int, bytes]] = queue.SimpleQueue()
        self._has_unsent = threading.Event()
        self._events: list[TransportEvent] = [
            WorkersListed([f"rank {rank}" for rank in range(1, self._communicator.size)])
        ]

    def connect(self, connection: int, address: str) -> None:
        self._ranks[connection] = int(address.split()[1])
        MpiTransport._connections_before = self._first + connection
        self._put(_OPEN, connection)

    def send(self, connection: int, data: bytes) -> None:
        self._put(_DATA, connection, data)

    def disconnect(self, connection: int) -> None:
        self._put(_CLOSE, connection)

    def receive(self, seconds: float) -> list[TransportEvent]:
        events = self._events
        self._events = []
        deadline = time.monotonic() + seconds
        while True:
            self._has_unsent.clear()
            self._flush()
            for kind, connection, data in self._communicator.receive():
                connection -= self._first
                if kind == _DATA:
                    events.append(DataReceived(connection, data))
                else:
                    events.append(ConnectionClosed(connection, data.decode() or AGENT_ENDED))
            if events or time.monotonic() >= deadline:
                return events
            self._has_unsent.wait(self._communicator.next_sleep())

    def close(self) -> None:
        self._flush()

    def _put(self, kind: int, connection: int, data: bytes = b"") -> None:
        self._outbox.put((self._ranks[connection], kind, self._first + connection, data))
        self._has_unsent.set()

    def _flush(self) -> None:
        while not self._outbox.empty():
            self._communicator.send(*self._outbox.get())
