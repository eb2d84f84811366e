"""The coordinator's side of Dask: a client of its own, in a thread of its own."""

import asyncio
import contextlib
import functools
import os
import queue
import threading
import warnings
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any

from distributed import Client, Security
from distributed.versions import VersionMismatchWarning

from covey.backends.backend import ClusterLost
from covey.backends.dask import relay
from covey.backends.transport import ConnectionClosed, DataReceived, TransportEvent, WorkersListed, drain
from covey.model.errors import RunError
from covey.system.limits import start_thread

CONNECT_WITHIN = 10
_LIST_EVERY = 1.0
_RETRY_AFTER = 0.2


class _Line:
    def __init__(self, address: str) -> None:
        self.address = address
        self.unsent: list[bytes] = []
        self.has_mail = asyncio.Event()
        self.task: asyncio.Task[None] | None = None


class DaskTransport:
    def __init__(self, address: str, security: Security | None, silence: float) -> None:
        self._address = address
        self._security = security
        self._silence = silence
        self._signals: queue.SimpleQueue[TransportEvent] = queue.SimpleQueue()
        self._lines: dict[int, _Line] = {}
        self._members: list[str] | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._loss = ""
        self._is_closing = False
        self._connected: Future[None] = Future()
        self._loop = asyncio.new_event_loop()
        self._changed = asyncio.Event()
        self._life = self._loop.create_task(self._live())
        self._thread: threading.Thread | None = None

    def connect(self) -> None:
        with warnings.catch_warnings():
            if not os.environ.get("COVEY_DEBUG"):
                # Dask carries only bytes for covey, whose agents compare their own versions.
                warnings.simplefilter("ignore", VersionMismatchWarning)
            self._thread = start_thread(self._run_loop, name="covey-dask")
            self._connected.result()

    def open(self, line: int, address: str) -> None:
        self._later(self._open, line, address)

    def send(self, line: int, data: bytes) -> None:
        self._later(self._send, line, data)

    def hang_up(self, line: int) -> None:
        self._later(self._hang_up, line)

    def receive(self, seconds: float) -> list[TransportEvent]:
        if not (signals := drain(self._signals, seconds)) and self._loss:
            raise ClusterLost(f"lost the Dask scheduler at {self._address}: {self._loss}")
        return signals

    def close(self) -> None:
        self._later(self._life.cancel)
        if self._thread:
            self._thread.join(5)

    def _later(self, function: Any, *arguments: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has ended
            self._loop.call_soon_threadsafe(function, *arguments)

    # The rest runs in the loop.

    def _run_loop(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner, contextlib.suppress(asyncio.CancelledError):
            runner.get_loop().run_until_complete(self._life)

    async def _live(self) -> None:
        try:
            options = {"security": self._security, "timeout": CONNECT_WITHIN, "set_as_default": False}
            self._client: Any = await Client(self._address, asynchronous=True, name="covey", **options)
        except Exception as error:
            self._connected.set_exception(RunError(_explain(self._address, error)))
            return
        try:
            self._client.subscribe_topic("all", lambda _: self._changed.set())
            self._client.subscribe_topic(self._client.id, self._on_ring)
            self._connected.set_result(None)
            self._spawn(self._follow_members())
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
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _follow_members(self) -> None:
        misses = 0  # counted and not timed, since this process may have been suspended
        while misses < 3:
            if self._is_closing:
                return
            self._changed.clear()
            try:
                members = sorted(await asyncio.wait_for(self._client.scheduler.ncores(), self._silence / 4))
                misses = 0
            except OSError:
                misses += 1
                continue
            if members != self._members:
                self._members = members
                self._signals.put(WorkersListed(members))
            await asyncio.sleep(0.02)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _LIST_EVERY)
        self._loss = "it does not answer"

    def _on_ring(self, event: tuple[float, object]) -> None:
        if isinstance(event[1], int) and (line := self._lines.get(event[1])):
            line.has_mail.set()

    def _open(self, number: int, address: str) -> None:
        line = self._lines[number] = _Line(address)
        line.task = self._spawn(self._carry(number, line))

    def _send(self, number: int, data: bytes) -> None:
        if line := self._lines.get(number):
            line.unsent.append(data)
            line.has_mail.set()

    def _hang_up(self, number: int) -> None:
        if (line := self._lines.pop(number, None)) and line.task:
            line.task.cancel()
            self._spawn(self._say_goodbye(number, line))

    async def _say_goodbye(self, number: int, line: _Line) -> None:
        with contextlib.suppress(Exception):
            if line.address in (self._members or ()):
                await asyncio.wait_for(self._exchange(number, line, 0, b"", hang_up=True), self._silence)

    async def _carry(self, number: int, line: _Line) -> None:
        try:
            await self._insisting(
                lambda: self._client.run(relay.open_line, self._client.id, number, workers=[line.address])
            )
            turn = 0
            answer = {"more": True, "ended": False}
            while not answer["ended"]:
                if not answer["more"]:
                    await line.has_mail.wait()
                line.has_mail.clear()
                turn = turn + 1
                data = b"".join(line.unsent)
                line.unsent = []
                answer = await self._insisting(functools.partial(self._exchange, number, line, turn, data))
                if answer["data"]:
                    self._signals.put(DataReceived(number, bytes(answer["data"])))
            reason = "its agent ended"
        except ImportError as error:
            reason = f"it has no covey that works ({error}); install the same version there"
        except RunError as error:
            reason = str(error)
        except Exception as error:
            reason = f"Dask says {error!r}"
        self._signals.put(ConnectionClosed(number, reason))

    async def _insisting(self, call: Callable[[], Awaitable[Any]]) -> Any:
        """Until the line is hung up, which the switchboard does to a silent one."""
        while True:
            try:
                return await call()
            except (OSError, KeyError):
                await asyncio.sleep(_RETRY_AFTER)

    async def _exchange(self, number: int, line: _Line, turn: int, data: bytes, hang_up: bool = False) -> Any:
        call = {"client": self._client.id, "line": number, "number": turn, "data": data, "hang_up": hang_up}
        message = {"op": relay.EXCHANGE, **call}
        answers = await self._client.scheduler.broadcast(msg=message, workers=[line.address], on_error="ignore")
        return answers[line.address]


def _explain(address: str, error: Exception) -> str:
    cause = str(error.__cause__ or "") or "it does not answer"
    if address.startswith("tls://"):
        advice = "is it running, and is the join file or certificate the one that it has?"
    else:
        advice = "is it running? One from `covey scheduler` needs --on DIR/join.json"
    return f"cannot reach the Dask scheduler at {address} ({cause.rpartition('>: ')[2]}); {advice}"
