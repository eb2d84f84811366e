"""One member's end of a gang."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterable
from concurrent.futures import Future, wait
from importlib.util import find_spec
from typing import TYPE_CHECKING

from msgspec import msgpack
from msgspec.structs import replace

from covey.model.errors import InputError, RunError, suggest
from covey.node.errors import HandlerError
from covey.node.handlers import RECEIPT, Handler, Handlers, Message, as_bytes
from covey.node.requests import Requests
from covey.node.roll import Entry, Roll, new_life

if TYPE_CHECKING:
    from typing_extensions import Buffer

Ranks = int | str | Iterable[int]
_HELLO_EVERY = 0.5
_TICK = 0.05
_LINGER = 10.0
_decode_entries = msgpack.Decoder(dict[int, Entry]).decode


class Node:
    """Joins the gang that this process is a member of, and returns once all members have. Any thread may use it."""

    id: str
    """Such as worker-2. A member that is started again has the same."""
    rank: int
    role: str
    size: int

    def __init__(self, timeout: float = 60) -> None:
        """`timeout` is for joining, and the default for barriers and requests."""
        if not find_spec("zmq"):
            raise InputError("this needs pyzmq; run: pip install 'covey[gang]'")
        if "COVEY_GANG" not in os.environ:
            raise InputError("covey.Node works only in a member of a gang; give the task gang = { size = N }")
        from covey.node import mesh

        first, own, listed, secret = os.environ["COVEY_GANG"].split()
        sizes = [pair.split("=") for pair in listed.split(",")]
        self._roles = [role for role, count in sizes for _ in range(int(count))]
        self.rank = int(os.environ["COVEY_RANK"])
        self.size = len(self._roles)
        self._timeout = _seconds(timeout)
        self.role = self._roles[self.rank]
        self.id = f"{self.role}-{self.rank - self._roles.index(self.role)}"
        self._wire = mesh
        self._first = f"tcp://{first}"
        self._mesh = mesh.Mesh(bytes.fromhex(secret), f"{own}:*" if self.rank else first, _LINGER)
        self._own = Entry(new_life(int(os.environ["COVEY_RESTART"])), self._mesh.endpoint)
        self._roll = Roll(self.size)
        self._requests = Requests()
        self._handlers = Handlers(self._reply)
        self._is_closed = False
        self._pid = os.getpid()
        self._sent_to: set[int] = set()
        self._barrier_lock = threading.Lock()
        self._listener = threading.Thread(target=self._listen, name="covey-node", daemon=True)
        self._listener.start()
        try:
            self._roll.wait_for_all("join", timeout, lambda _: True)
        except BaseException:
            self._shut(set())
            raise
        atexit.register(self._close_at_exit)

    def __enter__(self) -> Node:
        return self

    def __exit__(self, kind: object, error: object = None, _traceback: object = None) -> None:
        if kind is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        else:
            self._shut(set())

    def on(self, topic: str, handler: Handler) -> None:
        """`handler(payload, sender)` gets bytes and a rank, and returns the reply. Earlier messages wait for it."""
        if not callable(handler):
            raise TypeError(f"a handler is a function of the payload and its sender, not {handler!r}")
        self._handlers.set(_checked(topic), handler)

    def barrier(self, timeout: float | None = None) -> None:
        """Returns once every member has called it as often."""
        seconds = self._timeout if timeout is None else _seconds(timeout)
        with self._barrier_lock:
            own = self._own = replace(self._own, barriers=self._own.barriers + 1)
        self._ranks(0)
        self._say_hello()
        self._roll.wait_for_all("reach the barrier", seconds, lambda entry: entry.barriers >= own.barriers)

    def send(self, topic: str, payload: Buffer = b"", *, to: Ranks) -> None:
        """Does not wait. `to` is a rank, several, or a role."""
        data = as_bytes(payload)
        topic = _checked(topic)
        for rank in self._ranks(to):
            self._sent_to.add(rank)
            self._post(rank, self._wire.NOTE, 0, topic, data)

    def request(
        self, topic: str, payload: Buffer = b"", *, to: Ranks, timeout: float | None = None
    ) -> dict[int, bytes]:
        """Returns each rank's reply. Raises NodeTimeout or HandlerError."""
        return self.request_async(topic, payload, to=to, timeout=timeout).result()

    def request_async(
        self, topic: str, payload: Buffer = b"", *, to: Ranks, timeout: float | None = None
    ) -> Future[dict[int, bytes]]:
        return self._request(
            _checked(topic), as_bytes(payload), to, self._timeout if timeout is None else _seconds(timeout)
        )

    def _request(self, topic: str, data: bytes, to: Ranks, seconds: float) -> Future[dict[int, bytes]]:
        requests = self._requests
        with requests.lock:
            if not (ranks := self._ranks(to)):
                (nothing := Future[dict[int, bytes]]()).set_result({})
                return nothing
            number, request = requests.add(topic, data, ranks, seconds)
            for rank in ranks:
                self._post(rank, self._wire.REQUEST, number, topic, data)
        return request.future

    def close(self) -> None:
        """Waits for what it has sent to be handled, and handles what has come. Raises what went wrong with either."""
        if self._is_closed:
            return
        theirs = self._await_handling()
        self._handlers.finish(self._timeout)
        self._own = replace(self._own, has_left=True)
        self._say_hello()
        self._shut({rank for rank, entry in self._roll.entries.items() if not entry.has_left})
        if error := self._handlers.unheard_error or theirs:
            raise error

    def _await_handling(self) -> BaseException | None:
        """A helper is stopped and never closes, so the senders must learn of its handlers' exceptions."""
        asked = {rank: self._request(RECEIPT, b"", rank, self._timeout) for rank in sorted(self._sent_to - {self.rank})}
        for rank, receipt in asked.items():
            while not (receipt.done() or self._roll.entries[rank].has_left):
                wait([receipt], _TICK / 5)
            if receipt.done() and not receipt.exception() and (fault := receipt.result()[rank]):
                topic, _, text = fault.decode().partition("\0")
                return HandlerError(topic, rank, text, {})
        return None

    def _close_at_exit(self) -> None:
        """Or the interpreter would free a payload that is still being sent."""
        if os.getpid() != self._pid:
            return
        try:
            self.close()
        except Exception:
            traceback.print_exc()
            with contextlib.suppress(OSError, ValueError):
                sys.stdout.flush()
            os._exit(1)

    def _shut(self, awaited: set[int]) -> None:
        with self._requests.lock:
            was_closed = self._is_closed
            self._is_closed = True
        if not was_closed:
            atexit.unregister(self._close_at_exit)
            self._listener.join()
            self._handlers.finish(0)
            self._requests.expire(RunError("the node was closed before the request ended"))
            self._mesh.close(awaited)

    def _ranks(self, to: Ranks) -> list[int]:
        if self._is_closed:
            raise RunError("the node is closed")
        if isinstance(to, str):
            if to not in self._roles:
                raise InputError(f"the gang has no role {to!r}; {suggest(to, dict.fromkeys(self._roles))}")
            return [rank for rank, role in enumerate(self._roles) if role == to]
        ranks = [*dict.fromkeys(to)] if isinstance(to, Iterable) else [to]
        for rank in ranks:
            if rank not in range(self.size):
                raise InputError(f"the gang has no rank {rank!r}; its ranks are 0 to {self.size - 1}")
        return [*map(int, ranks)]

    def _post(self, rank: int, kind: int, number: int, topic: str, payload: bytes, life: int = 0) -> None:
        entry = self._roll.entries[rank]
        head = self._wire.HEAD.pack(kind, self.rank, self._own.life, life or entry.life, number) + topic.encode()
        self._mesh.send(rank, entry.endpoint, head, payload)

    def _reply(self, sender: int, message: Message, answer: bytes, is_fault: bool) -> None:
        self._post(sender, self._wire.FAULT if is_fault else self._wire.REPLY, message.number, "", answer, message.life)

    def _say_hello(self) -> None:
        if self.rank:
            head = self._wire.HEAD.pack(self._wire.HELLO, self.rank, self._own.life, self._wire.ANYONE, 0)
            self._mesh.send(0, self._first, head, msgpack.encode({self.rank: self._own}))
        else:
            self._learn({0: self._own})

    def _learn(self, news: dict[int, Entry]) -> None:
        roll = self._roll
        requests = self._requests
        with requests.lock:
            is_news, reborn = roll.update(news)
            for rank in reborn:  # its former process may have died with these
                for number, request in requests.open.items():
                    if rank in request.awaited:
                        self._post(rank, self._wire.REQUEST, number, request.topic, request.payload)
            if is_news and not self.rank:
                table = msgpack.encode(roll.entries)
                for rank in [rank for rank, entry in roll.entries.items() if rank and not entry.has_left]:
                    self._post(rank, self._wire.TABLE, 0, "", table)

    def _listen(self) -> None:
        import zmq

        wire = self._wire
        inlet = self._mesh.inlet
        tick_at = 0.0
        hello_at = 0.0
        held: list[tuple[int, Message]] = []
        while not self._is_closed:
            if (now := time.monotonic()) >= tick_at:
                tick_at = now + _TICK
                self._requests.expire()
                if now >= hello_at:
                    hello_at = now + _HELLO_EVERY
                    self._say_hello()
            try:
                head = inlet.recv()
                payload = inlet.recv()
            except zmq.Again:
                continue
            kind, sender, life, meant_for, number = wire.HEAD.unpack_from(head)
            if meant_for not in (self._own.life, wire.ANYONE):
                continue
            if kind >= wire.REPLY:
                self._requests.on_reply(number, sender, payload, kind == wire.FAULT)
            elif kind >= wire.NOTE:
                held.append((sender, Message(head[wire.HEAD.size :].decode(), payload, number, life)))
            else:
                self._learn(_decode_entries(payload))
            if held:  # a sender may hear of this member before this one hears of that sender's life
                entries = self._roll.entries
                waiting = held
                held = []
                for sender, message in waiting:
                    if len(entries) == self.size and entries[sender].life >= message.life:
                        self._handlers.deliver(sender, message)
                    else:
                        held.append((sender, message))


def _seconds(timeout: object) -> float:
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not timeout >= 0:
        raise InputError(f"a timeout is a number of seconds, not {timeout!r}")
    return timeout


def _checked(topic: object) -> str:
    if not isinstance(topic, str) or "\0" in topic:
        raise InputError(f"a topic is a string without NUL, not {topic!r}")
    return topic
