"""The code in a Dask worker that passes bytes between its agents and their coordinators.

A coordinator sends and collects in one call, `exchange`. The relay asks for that with a Dask event, so no connection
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
_MAX_REPLY_BYTES = 4 << 20
_POLL_INTERVAL = 0.25

_relays: dict[tuple[str, int], "_AgentRelay"] = {}


async def open_line(client: str, number: int, dask_worker: Any) -> None:
    """Starts a run's agent. Never rename this: a worker with any other covey must get as far as naming its version."""
    dask_worker.handlers[EXCHANGE] = exchange
    if (client, number) not in _relays:
        _relays[client, number] = _AgentRelay(dask_worker, client, number)


async def exchange(client: str, number: int, sequence: int, data: bytes, is_last: bool) -> dict[str, object]:
    """Passes data on, and returns the agent's. A repeated call gets the same reply, and has no further effect."""
    relay = _relays.get((client, number))
    if not relay:
        return {"data": b"", "more": False, "ended": True}
    if is_last:
        relay.close()
    elif sequence > relay.sequence:
        relay.answer = relay.exchange(data)
        relay.sequence = sequence
    return relay.answer


class _AgentRelay:
    """One agent, with the bytes that are on their way to and from it."""

    def __init__(self, worker: Any, client: str, number: int) -> None:
        self._worker = worker
        self._client = client
        self._number = number
        self._connection, self._process = launch_agent(_worker_config(worker), _environment(worker))
        self._connection.setblocking(False)
        self.sequence = 0
        self.answer = dict[str, object]()
        self._received = bytearray()
        self._unsent = asyncio.Queue[bytes]()
        self._notified_at: float | None = None
        self._has_ended = False
        self._is_closed = False
        self._task = asyncio.create_task(self._run())

    def exchange(self, data: bytes) -> dict[str, object]:
        if data:
            self._unsent.put_nowait(data)
        received = bytes(self._received[:_MAX_REPLY_BYTES])
        del self._received[:_MAX_REPLY_BYTES]
        self._notified_at = time.monotonic() if self._received else None
        return {"data": received, "more": bool(self._received), "ended": self._has_ended and not self._received}

    def close(self) -> None:
        self._is_closed = True
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    async def _run(self) -> None:
        helpers = [asyncio.create_task(work()) for work in (self._read, self._write)]
        try:
            await self._watch()
        finally:
            self.close()
            for helper in helpers:
                helper.cancel()
            del _relays[self._client, self._number]
        await asyncio.wait(helpers)
        self._connection.close()
        while self._process.poll() is None:
            wake_agent(self._process)
            await asyncio.sleep(_POLL_INTERVAL)

    async def _read(self) -> None:
        with contextlib.suppress(OSError):
            while data := await asyncio.get_running_loop().sock_recv(self._connection, 1 << 18):
                self._received += data
                self._notify()
        self._has_ended = True
        self._notify()

    async def _write(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                await asyncio.get_running_loop().sock_sendall(self._connection, await self._unsent.get())

    def _notify(self) -> None:
        if self._notified_at is None and not self._is_closed:
            self._notified_at = time.monotonic()
            self._worker.log_event(self._client, self._number)

    async def _watch(self) -> None:
        """Returns once the worker closes or the coordinator has gone. A suspended coordinator is waited for."""
        ask_at = 0.0
        ended_at = None
        while not self._is_closed and self._worker.status in (Status.running, Status.paused, Status.closing_gracefully):
            await asyncio.sleep(_POLL_INTERVAL)
            wake_agent(self._process)
            now = time.monotonic()
            ended_at = ended_at or (now if self._has_ended else None)
            if ended_at and now - ended_at > 60:
                return
            if self._notified_at is not None and now >= max(ask_at, self._notified_at + _POLL_INTERVAL):
                ask_at = now + min(5.0, now - self._notified_at)
                with contextlib.suppress(OSError):  # TimeoutError is one
                    events = await asyncio.wait_for(self._worker.scheduler.events(topic=self._client), 2)
                    if any(isinstance(event, dict) and event.get("action") == "remove-client" for _, event in events):
                        return


def _worker_config(worker: Any) -> WorkerConfig:
    if config := getattr(worker, "covey_config", None):
        assert isinstance(config, WorkerConfig)
        return config
    name = worker.name if isinstance(worker.name, str) and worker.name != worker.address else ""
    return WorkerConfig(slots=worker.state.nthreads, memory=worker.memory_manager.memory_limit or None, name=name)


def _environment(worker: Any) -> dict[bytes, bytes]:
    """Returns the worker's environment, without what a launcher such as srun or a nanny has added."""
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
            if name in original:
                environment[name.encode()] = os.fsencode(original[name])
    return environment
