"""The carrier for an MPI job: rank 0 coordinates, and each other rank relays for an agent."""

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

from covey.backends.transport import (
    ConnectionClosed,
    DataReceived,
    TransportEvent,
    WorkersListed,
    launch_agent,
    wake_agent,
    without_rank_variables,
)
from covey.model.errors import InputError, RunError
from covey.model.worker import WorkerConfig
from covey.system.extras import require_extra
from covey.system.host import task_environment
from covey.system.signals import STOP_SIGNALS
from covey.worker.host import host_name

_OPEN, _DATA, _CLOSE, _RELEASE = range(4)
_FIRST_NAP = 0.001
_LONGEST_NAP = 0.02
_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")


class _Post:
    """Never blocks, since a blocking call of MPI's spins."""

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
        self._nap = _FIRST_NAP
        if self.size == 1 and any(os.environ.get(name, "1") != "1" for name in _SIZES):
            raise InputError("each rank is alone: mpi4py uses another MPI than the launcher does; use that MPI's own")
        cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
        places = self.world.allgather((host_name(), cores))
        here = [rank for rank in range(1, self.size) if places[rank][0] == host_name()] if self.rank else [0]
        sharers = sum(places[rank][1] == cores for rank in here)
        name = f"{host_name()}/{self.rank}"
        self.offer = WorkerConfig(name=name, share=(here.index(self.rank), len(here)), core_sharers=sharers)

    def send(self, rank: int, kind: int, line: int = 0, data: bytes = b"") -> None:
        self._sending.append(self.world.Isend(line.to_bytes(4) + data, rank, kind))
        self._nap = _FIRST_NAP

    def receive(self) -> Iterator[tuple[int, int, bytes]]:
        self._sending = [request for request in self._sending if not request.Test()]
        status = self._mpi.Status()
        # A probe that finds nothing may only just have made the next message visible.
        while self.world.Iprobe(status=status) or self.world.Iprobe(status=status):
            request = self.world.Irecv(message := bytearray(status.Get_count()), status.source, status.tag)
            while not request.Test():
                time.sleep(_FIRST_NAP / 10)
            self._nap = _FIRST_NAP
            yield status.tag, int.from_bytes(message[:4]), bytes(message[4:])

    def nap(self) -> float:
        """How long to sleep: longer each time that nothing has happened."""
        self._nap = min(self._nap * 1.3, _LONGEST_NAP)
        return self._nap

    def finish(self) -> None:
        for rank in range(1, self.size) if self.rank == 0 else ():
            self.send(rank, _RELEASE)
        everyone = self.world.Ibarrier()
        while not everyone.Test():
            for _ in self.receive():
                pass
            time.sleep(self.nap())
        self._mpi.Finalize()


@functools.cache
def _post() -> _Post:
    return _Post()


def join_job() -> int:
    """Returns the number of other ranks, in rank 0. The others serve until it leaves, and then raise SystemExit."""
    post = _post()
    if post.rank == 0:
        atexit.unregister(leave_job)
        atexit.register(leave_job)
        return post.size - 1
    # A rank that exits first gets rank 0 killed before its reports are written.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    with without_rank_variables():
        _relay(post)
    leave_job()
    raise SystemExit(0)


def leave_job() -> None:
    if _post.cache_info().currsize:
        _post().finish()
        _post.cache_clear()


def _relay(post: _Post) -> None:
    agents: dict[socket.socket, tuple[int, subprocess.Popen[bytes], bytearray]] = {}
    is_released = False
    while agents or not is_released:
        for kind, line, data in post.receive():
            is_released |= kind == _RELEASE
            if kind == _OPEN:
                try:
                    connection, process = launch_agent(post.offer, task_environment())
                except RunError as error:
                    post.send(0, _CLOSE, line, str(error).encode())
                    continue
                connection.setblocking(False)
                agents[connection] = line, process, bytearray()
            for connection, (own, _, unsent) in agents.items():
                if kind == _DATA and own == line:
                    unsent += data
                elif is_released or (kind == _CLOSE and own == line):
                    with contextlib.suppress(OSError):
                        connection.shutdown(socket.SHUT_WR)
        readable, writable, _ = select.select(agents, [each for each in agents if agents[each][2]], [], post.nap())
        if not (readable or writable):
            for _, process, _ in agents.values():
                wake_agent(process)
        for connection in writable:
            unsent = agents[connection][2]
            try:
                del unsent[: connection.send(unsent)]
            except BlockingIOError:
                continue
            except OSError:
                unsent.clear()
        for connection in readable:
            data = b""
            with contextlib.suppress(ConnectionError):
                data = connection.recv(1 << 20)
            post.send(0, _DATA if data else _CLOSE, agents[connection][0], data)
            if not data:
                agents.pop(connection)[1].wait()
                connection.close()


class MpiTransport:
    """Only `receive` and `close` call MPI."""

    _lines_before = 0
    """Of earlier runs in this job, whose agents may still be heard."""

    def __init__(self) -> None:
        self._post = _post()
        self._first = MpiTransport._lines_before
        self._ranks: dict[int, int] = {}
        self._outbox: queue.SimpleQueue[tuple[int, int, int, bytes]] = queue.SimpleQueue()
        self._has_mail = threading.Event()
        self._signals: list[TransportEvent] = [WorkersListed([f"rank {rank}" for rank in range(1, self._post.size)])]

    def open(self, line: int, address: str) -> None:
        self._ranks[line] = int(address.split()[1])
        MpiTransport._lines_before = self._first + line
        self._put(_OPEN, line)

    def send(self, line: int, data: bytes) -> None:
        self._put(_DATA, line, data)

    def hang_up(self, line: int) -> None:
        self._put(_CLOSE, line)

    def receive(self, seconds: float) -> list[TransportEvent]:
        signals = self._signals
        self._signals = []
        deadline = time.monotonic() + seconds
        while True:
            self._has_mail.clear()
            self._flush()
            for kind, line, data in self._post.receive():
                line -= self._first
                signals.append(
                    DataReceived(line, data)
                    if kind == _DATA
                    else ConnectionClosed(line, data.decode() or "its agent ended")
                )
            if signals or time.monotonic() >= deadline:
                return signals
            self._has_mail.wait(self._post.nap())

    def close(self) -> None:
        self._flush()

    def _put(self, kind: int, line: int, data: bytes = b"") -> None:
        self._outbox.put((self._ranks[line], kind, self._first + line, data))
        self._has_mail.set()

    def _flush(self) -> None:
        while not self._outbox.empty():
            self._post.send(*self._outbox.get())
