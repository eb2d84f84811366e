"""The coordinator's side of Dask. It uses no futures, which cannot be paused and are silently run again."""

import asyncio
import contextlib
import functools
import os
import queue
import threading
import warnings
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future
from typing import Any

from distributed import Client, Security
from distributed.versions import VersionMismatchWarning

from covey.backends.backend import ClusterLost
from covey.backends.dask import relay
from covey.backends.transport import AGENT_ENDED, ConnectionClosed, DataReceived, TransportEvent, WorkersListed, drain
from covey.model.errors import RunError
from covey.system.limits import start_thread

_CONNECT_TIMEOUT = 10
_LIST_INTERVAL = 1.0
_RETRY_AFTER = 0.2


class _DaskConnection:
    """The connection to the relay on one Dask worker."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.unsent: list[bytes] = []
        self.has_work = asyncio.Event()
        self.task: asyncio.Task[None] | None = None


class DaskTransport:
    """A Transport with a Dask client of its own, whose event loop has a thread."""

    def __init__(self, address: str, security: Security | None, heartbeat_timeout: float) -> None:
        self._address = address
        self._security = security
        self._heartbeat_timeout = heartbeat_timeout
        self._events: queue.SimpleQueue[TransportEvent] = queue.SimpleQueue()
        self._connections: dict[int, _DaskConnection] = {}
        self._addresses: list[str] | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._loss = ""
        self._is_closing = False
        self._connected: Future[None] = Future()
        self._loop = asyncio.new_event_loop()
        self._changed = asyncio.Event()
        self._main_task = self._loop.create_task(self._main())
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        with warnings.catch_warnings():
            if not os.environ.get("COVEY_DEBUG"):
                # Dask carries only bytes for covey, whose agents compare their own versions.
                warnings.simplefilter("ignore", VersionMismatchWarning)
            self._thread = start_thread(self._run_loop, name="covey-dask")
            self._connected.result()

    def connect(self, connection: int, address: str) -> None:
        self._call_in_loop(self._open, connection, address)

    def send(self, connection: int, data: bytes) -> None:
        self._call_in_loop(self._send, connection, data)

    def disconnect(self, connection: int) -> None:
        self._call_in_loop(self._disconnect, connection)

    def receive(self, seconds: float) -> list[TransportEvent]:
        events = drain(self._events, seconds)
        if not events and self._loss:
            raise ClusterLost(f"lost the Dask scheduler at {self._address}: {self._loss}")
        return events

    def close(self) -> None:
        self._call_in_loop(self._main_task.cancel)
        if self._thread:
            self._thread.join(5)

    def _call_in_loop(self, function: Any, *arguments: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has ended
            self._loop.call_soon_threadsafe(function, *arguments)

    # The rest runs in the loop.

    def _run_loop(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner, contextlib.suppress(asyncio.CancelledError):
            runner.get_loop().run_until_complete(self._main_task)

    async def _main(self) -> None:
        try:
            options = {"security": self._security, "timeout": _CONNECT_TIMEOUT, "set_as_default": False}
            self._client: Any = await Client(self._address, asynchronous=True, name="covey", **options)
        except Exception as error:
            self._connected.set_exception(RunError(_explain(self._address, error)))
            return
        try:
            self._client.subscribe_topic("all", lambda _: self._changed.set())
            self._client.subscribe_topic(self._client.id, self._on_data_available)
            self._connected.set_result(None)
            self._spawn(self._follow_workers())
            while self._client.status == "running" and not self._loss:
                await asyncio.sleep(0.1)
            self._loss = self._loss or "it has closed the connection"
        finally:
            self._is_closing = True
            self._changed.set()
            if self._tasks and not self._loss:  # a call that is cut short fills the scheduler's log
                await asyncio.wait(self._tasks, timeout=1)
            for task in self._tasks:
                task.cancel()
            with contextlib.suppress(Exception):
                await asyncio.wait_for(self._client._close(fast=True) if self._loss else self._client.close(), 2)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _follow_workers(self) -> None:
        misses = 0  # counted and not timed, since this process may have been suspended
        while misses < 3:
            if self._is_closing:
                return
            self._changed.clear()
            try:
                addresses = sorted(await asyncio.wait_for(self._client.scheduler.ncores(), self._heartbeat_timeout / 4))
                misses = 0
            except OSError:
                misses += 1
                continue
            if addresses != self._addresses:
                self._addresses = addresses
                self._events.put(WorkersListed(addresses))
            await asyncio.sleep(0.02)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _LIST_INTERVAL)
        self._loss = "it does not answer"

    def _on_data_available(self, event: tuple[float, object]) -> None:
        if isinstance(event[1], int) and (connection := self._connections.get(event[1])):
            connection.has_work.set()

    def _open(self, number: int, address: str) -> None:
        connection = self._connections[number] = _DaskConnection(address)
        connection.task = self._spawn(self._exchange_until_closed(number, connection))

    def _send(self, number: int, data: bytes) -> None:
        if connection := self._connections.get(number):
            connection.unsent.append(data)
            connection.has_work.set()

    def _disconnect(self, number: int) -> None:
        if (connection := self._connections.pop(number, None)) and connection.task:
            connection.task.cancel()
            self._spawn(self._close_relay(number, connection))

    async def _close_relay(self, number: int, connection: _DaskConnection) -> None:
        with contextlib.suppress(Exception):
            if connection.address in (self._addresses or ()):
                await asyncio.wait_for(
                    self._exchange(number, connection, sequence=0, data=b"", is_last=True), self._heartbeat_timeout
                )

    async def _exchange_until_closed(self, number: int, connection: _DaskConnection) -> None:
        try:
            await self._with_retries(
                lambda: self._client.run(relay.open_line, self._client.id, number, workers=[connection.address])
            )
            sequence = 0
            answer = {"more": True, "ended": False}
            while not answer["ended"]:
                if not answer["more"]:
                    await connection.has_work.wait()
                connection.has_work.clear()
                sequence += 1
                data = b"".join(connection.unsent)
                connection.unsent = []
                answer = await self._with_retries(functools.partial(self._exchange, number, connection, sequence, data))
                if answer["data"]:
                    self._events.put(DataReceived(number, bytes(answer["data"])))
            reason = AGENT_ENDED
        except ImportError as error:
            reason = f"it has no covey that works ({error}); install the same version there"
        except RunError as error:
            reason = str(error)
        except Exception as error:
            reason = f"Dask says {error!r}"
        self._events.put(ConnectionClosed(number, reason))

    async def _with_retries(self, call: Callable[[], Awaitable[Any]]) -> Any:
        """Repeats a call until it works. The heartbeat timeout closes the connection, which cancels this."""
        while True:
            try:
                return await call()
            except (OSError, KeyError):
                await asyncio.sleep(_RETRY_AFTER)

    async def _exchange(
        self, number: int, connection: _DaskConnection, sequence: int, data: bytes, is_last: bool = False
    ) -> Any:
        call = {"client": self._client.id, "number": number, "sequence": sequence, "data": data, "is_last": is_last}
        message = {"op": relay.EXCHANGE, **call}
        answers = await self._client.scheduler.broadcast(msg=message, workers=[connection.address], on_error="ignore")
        return answers[connection.address]


@contextlib.contextmanager
def connected(address: str, security: Security | None, heartbeat_timeout: float) -> Iterator[DaskTransport]:
    """Yields a transport once it has reached Dask's scheduler, or raises RunError."""
    with contextlib.closing(DaskTransport(address, security, heartbeat_timeout)) as transport:
        transport.start()
        yield transport


def _explain(address: str, error: Exception) -> str:
    cause = str(error.__cause__ or "") or "it does not answer"
    if address.startswith("tls://"):
        advice = "is it running, and is the join file or certificate the one that it has?"
    else:
        advice = "is it running? One from `covey scheduler` needs --on DIR/join.json"
    return f"cannot reach the Dask scheduler at {address} ({cause.rpartition('>: ')[2]}); {advice}"
