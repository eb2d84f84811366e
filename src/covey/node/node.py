"""`Node`, which is one member's end of a gang, and the protocol by which the members find each other."""

from __future__ import annotations

import atexit
import contextlib
import os
import struct
import sys
import threading
import time
import traceback
from collections.abc import Iterable
from concurrent.futures import Future, wait
from importlib.util import find_spec
from typing import TYPE_CHECKING

from msgspec import Struct, msgpack
from msgspec.structs import replace

from covey.model.errors import CoveyError, InputError, RunError, suggest
from covey.node.messages import (
    RECEIPT,
    Handler,
    HandlerError,
    IncomingMessage,
    MessageHandlers,
    NodeTimeout,
    RequestTable,
    as_bytes,
)

if TYPE_CHECKING:
    from typing_extensions import Buffer

Ranks = int | str | Iterable[int]
_HELLO_INTERVAL = 0.5
_EXPIRY_INTERVAL = 0.05
_LINGER = 10.0

_HEADER = struct.Struct("<BIQQQ")
"""The kind, the sender's rank and incarnation, the receiver's incarnation, and a request's number. A topic follows."""
_HELLO, _TABLE, _ONE_WAY, _REQUEST, _REPLY, _ERROR_REPLY = range(6)
_ANY_INCARNATION = 0


class _MemberInfo(Struct, array_like=True, frozen=True):
    """What each member knows of another."""

    incarnation: int  # is higher for each new process that has the rank
    endpoint: str
    barriers: int = 0
    has_left: bool = False


_decode_members = msgpack.Decoder(dict[int, _MemberInfo]).decode


class _JoinedMembers:
    """Who has joined, where each listens, and how many barriers each has reached.

    Each member sends rank 0 its own entry again and again, and rank 0 sends the table to all whenever it changes. So a
    member that is started again, rank 0 too, catches up with no special case.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self.entries: dict[int, _MemberInfo] = {}
        self._changed = threading.Condition()

    def update(self, received: dict[int, _MemberInfo]) -> tuple[bool, list[int]]:
        """Returns whether the table has changed, and the ranks that were restarted. A barrier once reached stays so."""
        has_changed = False
        restarted = []
        with self._changed:
            for rank, entry in received.items():
                if old := self.entries.get(rank):
                    if entry.incarnation < old.incarnation:
                        continue
                    if entry.incarnation > old.incarnation:
                        restarted.append(rank)
                    elif old.has_left:
                        entry = replace(entry, has_left=True)
                    entry = replace(entry, barriers=max(entry.barriers, old.barriers))
                has_changed |= entry != old
                self.entries[rank] = entry
            self._changed.notify_all()
        return has_changed, restarted

    def wait_for_all(self, what: str, timeout: float, barriers: int) -> None:
        """Waits until every member has joined and reached so many barriers. `what` is for the message."""

        def missing() -> list[int]:
            entries = self.entries
            return [rank for rank in range(self._size) if rank not in entries or entries[rank].barriers < barriers]

        with self._changed:
            if not self._changed.wait_for(lambda: not missing(), min(timeout, threading.TIMEOUT_MAX)):
                # Without rank 0, nothing is known of the others.
                raise NodeTimeout(what, missing() if 0 in self.entries else [0], timeout)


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
        from covey.node.mesh import MemberSockets

        rank_0_address, own_host, roles, secret = os.environ["COVEY_GANG"].split()
        sizes = [pair.split("=") for pair in roles.split(",")]
        self._roles = [role for role, count in sizes for _ in range(int(count))]
        self.rank = int(os.environ["COVEY_RANK"])
        self.size = len(self._roles)
        self._timeout = _checked_timeout(timeout)
        self.role = self._roles[self.rank]
        self.id = f"{self.role}-{self.rank - self._roles.index(self.role)}"
        self._rank_0_endpoint = f"tcp://{rank_0_address}"
        self._mesh = MemberSockets(bytes.fromhex(secret), f"{own_host}:*" if self.rank else rank_0_address, _LINGER)
        self._own = _MemberInfo(_new_incarnation(int(os.environ["COVEY_RESTART"])), self._mesh.endpoint)
        self._members = _JoinedMembers(self.size)
        self._requests = RequestTable()
        self._handlers = MessageHandlers(self._reply)
        self._is_closed = False
        self._pid = os.getpid()
        self._sent_to: set[int] = set()
        self._undelivered: list[tuple[int, IncomingMessage]] = []
        self._barrier_lock = threading.Lock()
        self._listener = threading.Thread(target=self._listen, name="covey-node", daemon=True)
        self._listener.start()
        try:
            self._members.wait_for_all("join", timeout, barriers=0)
        except BaseException:
            self._shut_down(awaited=set())
            raise
        atexit.register(self._close_at_exit)

    def __enter__(self) -> Node:
        return self

    def __exit__(self, kind: object, error: object = None, _traceback: object = None) -> None:
        if kind is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        else:
            self._shut_down(awaited=set())

    def on(self, topic: str, handler: Handler) -> None:
        """Sets a topic's handler. `handler(payload, sender)` gets bytes and a rank, and returns the reply.

        Messages that came earlier have waited for it.
        """
        if not callable(handler):
            raise TypeError(f"a handler is a function of the payload and its sender, not {handler!r}")
        self._handlers.set(_checked_topic(topic), handler)

    def barrier(self, timeout: float | None = None) -> None:
        """Returns once every member has called it as often."""
        seconds = self._seconds_or_default(timeout)
        with self._barrier_lock:
            barriers = self._own.barriers + 1
            self._own = replace(self._own, barriers=barriers)
        self._check_open()
        self._send_hello()
        self._members.wait_for_all("reach the barrier", seconds, barriers)

    def send(self, topic: str, payload: Buffer = b"", *, to: Ranks) -> None:
        """Sends a message that gets no reply, and does not wait. `to` is a rank, several, or a role."""
        data = as_bytes(payload)
        topic = _checked_topic(topic)
        for rank in self._ranks(to):
            self._sent_to.add(rank)
            self._send(rank, _ONE_WAY, data, topic)

    def request(
        self, topic: str, payload: Buffer = b"", *, to: Ranks, timeout: float | None = None
    ) -> dict[int, bytes]:
        """Returns each rank's reply. Raises NodeTimeout or HandlerError."""
        return self.request_async(topic, payload, to=to, timeout=timeout).result()

    def request_async(
        self, topic: str, payload: Buffer = b"", *, to: Ranks, timeout: float | None = None
    ) -> Future[dict[int, bytes]]:
        """Sends a request, and returns a future of what `request` returns."""
        return self._request(_checked_topic(topic), as_bytes(payload), to, timeout)

    def _request(self, topic: str, data: bytes, to: Ranks, timeout: float | None = None) -> Future[dict[int, bytes]]:
        seconds = self._seconds_or_default(timeout)
        with self._requests.lock:
            ranks = self._ranks(to)
            if not ranks:
                no_replies = Future[dict[int, bytes]]()
                no_replies.set_result({})
                return no_replies
            number = self._requests.add(topic, data, ranks, seconds)
            for rank in ranks:
                self._send(rank, _REQUEST, data, topic=topic, number=number)
            return self._requests.open[number].future

    def close(self) -> None:
        """Waits for what it has sent to be handled, and handles what has come. Raises what went wrong with either."""
        if self._is_closed:
            return
        receivers_error = self._collect_receipts()
        self._handlers.finish(self._timeout)
        self._own = replace(self._own, has_left=True)
        self._send_hello()
        self._shut_down(awaited=self._present_ranks())
        if error := self._handlers.unreported_error or receivers_error:
            raise error

    def _collect_receipts(self) -> CoveyError | None:
        """Asks the receivers whether this member's sends have raised an exception, or have found no handler.

        The sender must report it, since a receiver that is a helper never closes, and so never raises.
        """
        # A handler of this member's own message would wait for itself.
        ranks = self._sent_to - {self.rank} if self._handlers.is_thread_of(self.rank) else self._sent_to
        deadline = time.monotonic() + self._timeout
        receipts = {rank: self._request(RECEIPT, b"", to=rank) for rank in sorted(ranks)}
        for rank, receipt in receipts.items():
            while answer := self._answer_to(receipt, rank):
                topic, has_raised, text = answer.partition("\0")
                if has_raised:
                    return HandlerError(topic, rank, text, replies={})
                if rank == self.rank or time.monotonic() > deadline:
                    return RunError(f"rank {self.rank} has sent {topic}, for which no handler was set on rank {rank}")
                time.sleep(_EXPIRY_INTERVAL)  # it may yet set one
                receipt = self._request(RECEIPT, b"", to=rank)
        return None

    def _answer_to(self, receipt: Future[dict[int, bytes]], rank: int) -> str:
        """Waits for a receipt. The answer is empty if the rank leaves first, or does not reply in time."""
        while not (receipt.done() or self._members.entries[rank].has_left):
            wait([receipt], timeout=0.01)
        return receipt.result()[rank].decode() if receipt.done() and not receipt.exception() else ""

    def _close_at_exit(self) -> None:
        """Closes the node at the program's end, or the interpreter would free a payload that is being sent."""
        if os.getpid() != self._pid:
            return
        try:
            self.close()
        except Exception:
            traceback.print_exc()
            with contextlib.suppress(OSError, ValueError):
                sys.stdout.flush()
            os._exit(1)

    def _shut_down(self, awaited: set[int]) -> None:
        with self._requests.lock:
            was_closed = self._is_closed
            self._is_closed = True
        if not was_closed:
            atexit.unregister(self._close_at_exit)
            self._listener.join()
            self._handlers.finish(timeout=0)
            self._requests.expire(RunError("the node was closed before the request ended"))
            self._mesh.close(awaited)

    def _seconds_or_default(self, timeout: float | None) -> float:
        return self._timeout if timeout is None else _checked_timeout(timeout)

    def _check_open(self) -> None:
        if self._is_closed:
            raise RunError("the node is closed")

    def _ranks(self, to: Ranks) -> list[int]:
        self._check_open()
        if isinstance(to, str):
            if to not in self._roles:
                raise InputError(f"the gang has no role {to!r}; {suggest(to, dict.fromkeys(self._roles))}")
            return [rank for rank, role in enumerate(self._roles) if role == to]
        ranks = [*dict.fromkeys(to)] if isinstance(to, Iterable) else [to]
        for rank in ranks:
            if rank not in range(self.size):
                raise InputError(f"the gang has no rank {rank!r}; its ranks are 0 to {self.size - 1}")
        return [*map(int, ranks)]

    def _send(
        self, rank: int, kind: int, payload: bytes, topic: str = "", number: int = 0, incarnation: int = 0
    ) -> None:
        """Sends to one incarnation of the rank, by default its latest."""
        entry = self._members.entries[rank]
        header = _HEADER.pack(kind, self.rank, self._own.incarnation, incarnation or entry.incarnation, number)
        self._mesh.send(rank, entry.endpoint, header + topic.encode(), payload)

    def _reply(self, sender: int, message: IncomingMessage, answer: bytes, is_error: bool) -> None:
        kind = _ERROR_REPLY if is_error else _REPLY
        self._send(sender, kind, answer, number=message.number, incarnation=message.incarnation)

    def _send_hello(self) -> None:
        """Gives rank 0 this member's entry."""
        if self.rank:
            header = _HEADER.pack(_HELLO, self.rank, self._own.incarnation, _ANY_INCARNATION, 0)
            self._mesh.send(0, self._rank_0_endpoint, header, msgpack.encode({self.rank: self._own}))
        else:
            self._update_members({0: self._own})

    def _update_members(self, received: dict[int, _MemberInfo]) -> None:
        with self._requests.lock:
            has_changed, restarted = self._members.update(received)
            for rank in restarted:  # its former process may have died with these requests
                for number, request in self._requests.open.items():
                    if rank in request.awaited:
                        self._send(rank, _REQUEST, request.payload, topic=request.topic, number=number)
            if has_changed and self.rank == 0:
                table = msgpack.encode(self._members.entries)
                for rank in self._present_ranks() - {0}:
                    self._send(rank, _TABLE, table)

    def _present_ranks(self) -> set[int]:
        return {rank for rank, entry in self._members.entries.items() if not entry.has_left}

    def _listen(self) -> None:
        """Receives until the node is closed. Meanwhile it expires requests, and repeats the hello."""
        next_expiry = 0.0
        next_hello = 0.0
        while not self._is_closed:
            now = time.monotonic()
            if now >= next_expiry:
                next_expiry = now + _EXPIRY_INTERVAL
                self._requests.expire()
                if now >= next_hello:
                    next_hello = now + _HELLO_INTERVAL
                    self._send_hello()
            if frames := self._mesh.receive():
                self._on_message(*frames)

    def _on_message(self, header: bytes, payload: bytes) -> None:
        kind, sender, incarnation, meant_for, number = _HEADER.unpack_from(header)
        if meant_for not in (self._own.incarnation, _ANY_INCARNATION):
            return
        if kind in (_REPLY, _ERROR_REPLY):
            self._requests.on_reply(number, sender, payload, is_error=kind == _ERROR_REPLY)
        elif kind in (_ONE_WAY, _REQUEST):
            topic = header[_HEADER.size :].decode()
            self._undelivered.append((sender, IncomingMessage(topic, payload, number, incarnation)))
        else:
            self._update_members(_decode_members(payload))
        if self._undelivered:
            self._deliver()

    def _deliver(self) -> None:
        """Hands messages to the handlers. Each waits until its sender is in the table, which may come after it."""
        entries = self._members.entries
        waiting = []
        for sender, message in self._undelivered:
            if len(entries) == self.size and entries[sender].incarnation >= message.incarnation:
                self._handlers.deliver(sender, message)
            else:
                waiting.append((sender, message))
        self._undelivered = waiting


def _new_incarnation(restart: int) -> int:
    """Returns a number that is higher for each later process of a rank: its restart count, and then the time."""
    return (restart + 1) << 44 | time.time_ns() // 1_000_000 % (1 << 44)


def _checked_timeout(timeout: object) -> float:
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not timeout >= 0:
        raise InputError(f"a timeout is a number of seconds, not {timeout!r}")
    return timeout


def _checked_topic(topic: object) -> str:
    if not isinstance(topic, str) or "\0" in topic:
        raise InputError(f"a topic is a string without NUL, not {topic!r}")
    return topic
