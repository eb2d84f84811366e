"""Lives in a Dask worker, and passes bytes between its agents and their coordinators.

A coordinator sends and collects in one call, `exchange`. The relay rings for that with an event, so no connection
stays busy while nothing happens.
"""

import asyncio
import contextlib
import os
import socket
import time
from typing import Any

import dask.config
import psutil
from distributed import Status

from covey.backends.transport import is_rank_variable, launch_agent, wake_agent
from covey.model.worker import WorkerConfig
from covey.system.host import task_environment

EXCHANGE = "covey_exchange"
_MAX_AT_ONCE = 4 << 20
_LOOK_EVERY = 0.25

_lines: dict[tuple[str, int], "_Line"] = {}


async def open_line(client: str, line: int, dask_worker: Any) -> None:
    dask_worker.handlers[EXCHANGE] = exchange
    if (client, line) not in _lines:
        _lines[client, line] = _Line(dask_worker, client, line)


async def exchange(client: str, line: int, number: int, data: bytes, hang_up: bool) -> dict[str, object]:
    """A call that is repeated, with the same number, gets the same answer and has no further effect."""
    if not (found := _lines.get((client, line))):
        return {"data": b"", "more": False, "ended": True}
    if hang_up:
        found.hang_up()
    elif number > found.number:
        found.number, found.answer = number, found.exchange(data)
    return found.answer


class _Line:
    def __init__(self, worker: Any, client: str, line: int) -> None:
        self._worker = worker
        self._client = client
        self._line = line
        self._connection, self._process = launch_agent(_offer(worker), _environment(worker))
        self._connection.setblocking(False)
        self.number = 0
        self.answer = dict[str, object]()
        self._heard = bytearray()
        self._unsent = asyncio.Queue[bytes]()
        self._rung_at: float | None = None
        self._has_ended = self._is_over = False
        self._task = asyncio.create_task(self._live())

    def exchange(self, data: bytes) -> dict[str, object]:
        if data:
            self._unsent.put_nowait(data)
        heard = bytes(self._heard[:_MAX_AT_ONCE])
        del self._heard[:_MAX_AT_ONCE]
        self._rung_at = time.monotonic() if self._heard else None
        return {"data": heard, "more": bool(self._heard), "ended": self._has_ended and not self._heard}

    def hang_up(self) -> None:
        self._is_over = True
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    async def _live(self) -> None:
        helpers = [asyncio.create_task(work()) for work in (self._read, self._write)]
        try:
            await self._watch()
        finally:
            self.hang_up()
            for helper in helpers:
                helper.cancel()
            del _lines[self._client, self._line]
        await asyncio.wait(helpers)
        self._connection.close()
        while self._process.poll() is None:
            wake_agent(self._process)
            await asyncio.sleep(_LOOK_EVERY)

    async def _read(self) -> None:
        with contextlib.suppress(OSError):
            while data := await asyncio.get_running_loop().sock_recv(self._connection, 1 << 18):
                self._heard += data
                self._ring()
        self._has_ended = True
        self._ring()

    async def _write(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                await asyncio.get_running_loop().sock_sendall(self._connection, await self._unsent.get())

    def _ring(self) -> None:
        if self._rung_at is None and not self._is_over:
            self._rung_at = time.monotonic()
            self._worker.log_event(self._client, self._line)

    async def _watch(self) -> None:
        """Until the worker closes or the coordinator has gone. One that is only suspended is still a client."""
        ask_at = 0.0
        ended_at = None
        while not self._is_over and self._worker.status in (Status.running, Status.paused, Status.closing_gracefully):
            await asyncio.sleep(_LOOK_EVERY)
            wake_agent(self._process)
            now = time.monotonic()
            ended_at = ended_at or (now if self._has_ended else None)
            if ended_at and now - ended_at > 60:
                return
            if self._rung_at is not None and now >= max(ask_at, self._rung_at + _LOOK_EVERY):
                ask_at = now + min(5.0, now - self._rung_at)
                with contextlib.suppress(OSError):  # TimeoutError is one
                    events = await asyncio.wait_for(self._worker.scheduler.events(topic=self._client), 2)
                    if any(isinstance(event, dict) and event.get("action") == "remove-client" for _, event in events):
                        return


def _offer(worker: Any) -> WorkerConfig:
    if offer := getattr(worker, "covey_offer", None):
        assert isinstance(offer, WorkerConfig)
        return offer
    name = worker.name if isinstance(worker.name, str) and worker.name != worker.address else ""
    return WorkerConfig(slots=worker.state.nthreads, memory=worker.memory_manager.memory_limit or None, name=name)


def _environment(worker: Any) -> dict[bytes, bytes]:
    """The worker's environment, without what a launcher such as srun or a nanny added."""
    environment = {name: value for name, value in task_environment().items() if not is_rank_variable(os.fsdecode(name))}
    for name in [name for name in environment if name.startswith((b"DASK_INTERNAL_", b"__DASK_PARENT"))]:
        del environment[name]
    if worker.nanny:
        original = {}
        with contextlib.suppress(psutil.Error):
            original = psutil.Process(os.getppid()).environ()
        added = {
            "PYTHONHASHSEED": "6640",
            "LC_CTYPE": "C.UTF-8",  # by its Python, in the C locale
            **dask.config.get("distributed.nanny.pre-spawn-environ"),
        }
        for name in [name for name, value in added.items() if os.environ.get(name) == str(value)]:
            environment.pop(name.encode(), None)
            environment |= {name.encode(): os.fsencode(original[name])} if name in original else {}
    return environment
