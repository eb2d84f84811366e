"""The two ends of a message between members: the receiver's handlers, and the sender's requests that await replies."""

import contextlib
import enum
import itertools
import queue
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import Any

from msgspec import Struct

from covey.model.errors import CoveyError, RunError
from covey.model.text import join_truncated

Handler = Callable[[bytes, int], Any]
RECEIPT = "\0receipt"
"""The topic of a request that follows a sender's messages.

The reply has the topic of the first that raised an exception, a NUL, and that exception; or else a topic that still
has no handler, and no NUL; or else nothing.
"""


class _Control(enum.Enum):
    """What a sender's thread is told, besides messages."""

    HANDLER_ADDED = enum.auto()
    STOP = enum.auto()


class IncomingMessage(Struct, gc=False):
    """A message from another member, on its way to a handler."""

    topic: str
    payload: bytes
    number: int  # of the request, or 0 if it wants no reply
    incarnation: int  # the sender's


_Inbox = queue.SimpleQueue[IncomingMessage | _Control]


class MessageHandlers:
    """Calls a member's handlers: for each sender in the order of its messages, and for different senders at once."""

    def __init__(self, reply: Callable[[int, IncomingMessage, bytes, bool], object]) -> None:
        """`reply` takes the sender, its message, the answer, and whether that describes an exception."""
        self._reply = reply
        self._first_errors: dict[int, bytes] = {}  # by sender
        self._by_topic: dict[str, Handler] = {RECEIPT: self._receipt}
        self._waiting: dict[int, dict[str, list[IncomingMessage]]] = {}  # for a handler, by sender and topic
        self._inboxes: dict[int, tuple[_Inbox, threading.Thread]] = {}
        self.unreported_error: BaseException | None = None
        """The first exception from a message that wanted no reply."""

    def set(self, topic: str, handler: Handler) -> None:
        self._by_topic[topic] = handler
        for inbox, _ in list(self._inboxes.values()):
            inbox.put(_Control.HANDLER_ADDED)

    def deliver(self, sender: int, message: IncomingMessage) -> None:
        """Queues the message for its sender's thread, and starts that if it is the sender's first."""
        if sender not in self._inboxes:
            inbox = _Inbox()
            thread = threading.Thread(target=self._serve, args=(sender, inbox), daemon=True)
            thread.name = f"covey-from-{sender}"
            self._inboxes[sender] = inbox, thread
            try:
                thread.start()
            except RuntimeError as error:
                del self._inboxes[sender]
                self._report(sender, message, RunError(f"cannot handle {message.topic!r}: {error}; see `ulimit -u`"))
                return
        self._inboxes[sender][0].put(message)

    def is_thread_of(self, sender: int) -> bool:
        """Says whether the calling thread is the one that handles this sender's messages."""
        return sender in self._inboxes and self._inboxes[sender][1] is threading.current_thread()

    def finish(self, timeout: float) -> None:
        """Waits until the messages that have come are handled, and ends the threads."""
        inboxes = list(self._inboxes.values())
        for inbox, _ in inboxes:
            inbox.put(_Control.STOP)
        for _, thread in inboxes:
            if thread is not threading.current_thread():
                thread.join(min(timeout, threading.TIMEOUT_MAX))

    def _receipt(self, _payload: bytes, sender: int) -> bytes:
        topic = self._unhandled_topic(sender)
        return self._first_errors.pop(sender, b"") or (b"" if topic is None else repr(topic).encode())

    def _unhandled_topic(self, sender: int) -> str | None:
        """Returns the first topic in which a message that wants no reply still waits for a handler."""
        waiting = self._waiting[sender].items()
        return next((topic for topic, messages in waiting if not all(message.number for message in messages)), None)

    def _serve(self, sender: int, inbox: _Inbox) -> None:
        """Handles one sender's messages. Those whose topic has no handler wait for one."""
        waiting = self._waiting[sender] = {}
        while (item := inbox.get()) is not _Control.STOP:
            if isinstance(item, IncomingMessage):
                waiting.setdefault(item.topic, []).append(item)
            for topic in [topic for topic in waiting if topic in self._by_topic]:
                for message in waiting.pop(topic):
                    self._call(sender, message)
        unhandled = self._unhandled_topic(sender)
        if unhandled is not None and not self.unreported_error:
            self.unreported_error = RunError(f"rank {sender} has sent {unhandled!r}, for which no handler was set")

    def _call(self, sender: int, message: IncomingMessage) -> None:
        try:
            answer = self._by_topic[message.topic](message.payload, sender)
            if message.number:
                self._reply(sender, message, b"" if answer is None else as_bytes(answer), False)
        except BaseException as error:
            self._report(sender, message, error)

    def _report(self, sender: int, message: IncomingMessage, error: BaseException) -> None:
        """Replies with a handler's exception, or else keeps it for the `close` of both members."""
        trace = "".join(traceback.format_exception(error)[2:])
        text = f"{error!r}\n{trace}".rstrip().encode(errors="backslashreplace")
        if message.number:
            self._reply(sender, message, text, True)
        else:
            traceback.print_exception(error)
            self.unreported_error = self.unreported_error or error
            self._first_errors.setdefault(sender, message.topic.encode() + b"\0" + text)


class _RepliesFuture(Future[dict[int, bytes]]):
    """A future that runs its callbacks outside the thread that receives, since they may wait for a further reply."""

    def add_done_callback(self, fn: Callable[[Future[dict[int, bytes]]], object]) -> None:
        if self.done():
            super().add_done_callback(fn)
        else:
            super().add_done_callback(lambda done: threading.Thread(target=fn, args=[done], daemon=True).start())


class _OpenRequest(Struct):
    """A request that some ranks have yet to answer."""

    topic: str
    payload: bytes
    awaited: set[int]
    timeout: float
    deadline: float
    future: Future[dict[int, bytes]]
    replies: dict[int, bytes] = {}

    def end(self, error: Exception | None) -> None:
        with contextlib.suppress(InvalidStateError):  # it was cancelled
            if error:
                self.future.set_exception(error)
            else:
                self.future.set_result(dict(sorted(self.replies.items())))


class RequestTable:
    """The requests that await replies. One that has ended is forgotten, so a late or repeated reply finds nothing."""

    def __init__(self) -> None:
        self.open: dict[int, _OpenRequest] = {}
        self.lock = threading.Lock()
        self._numbers = itertools.count(1)

    def add(self, topic: str, payload: bytes, ranks: list[int], timeout: float) -> int:
        """Returns a new request's number. Hold the lock until it is sent, or it may be sent again meanwhile."""
        number = next(self._numbers)
        deadline = time.monotonic() + timeout
        self.open[number] = _OpenRequest(topic, payload, set(ranks), timeout, deadline, future=_RepliesFuture())
        return number

    def on_reply(self, number: int, rank: int, payload: bytes, is_error: bool) -> None:
        with self.lock:
            request = self.open.get(number)
            if not request or rank not in request.awaited:
                return
            request.awaited.remove(rank)
            if not is_error:
                request.replies[rank] = payload
                if request.awaited:
                    return
            del self.open[number]
        request.end(HandlerError(request.topic, rank, payload.decode(), request.replies) if is_error else None)

    def expire(self, error: Exception | None = None) -> None:
        """Ends the requests that are overdue or cancelled, or, given an error, all."""
        with self.lock:
            now = time.monotonic()
            over = [n for n, each in self.open.items() if error or each.deadline <= now or each.future.cancelled()]
            ended = [self.open.pop(number) for number in over]
        for each in ended:
            each.end(error or NodeTimeout(f"answer {each.topic!r}", sorted(each.awaited), each.timeout, each.replies))


def as_bytes(payload: Any) -> bytes:
    """Returns bytes as they are, and a copy of any other buffer, since its owner may change it after the call."""
    if type(payload) is bytes:
        return payload
    try:
        return memoryview(payload).tobytes()
    except TypeError:
        raise TypeError(f"a payload is bytes or a buffer, not {type(payload).__name__}; encode it first") from None


class NodeTimeout(CoveyError, TimeoutError):
    """Some ranks have not joined, reached a barrier or replied in time. `replies` has those that came."""

    def __init__(self, what: str, missing: list[int], seconds: float, replies: dict[int, bytes] | None = None) -> None:
        noun = "ranks" if len(missing) > 1 else "rank"
        super().__init__(f"{noun} {join_truncated([*map(str, missing)])} did not {what} within {seconds:g} s")
        self.missing = missing
        self.replies = replies or {}


class HandlerError(CoveyError):
    """Another member's handler has raised. The message ends with its traceback."""

    def __init__(self, topic: str, rank: int, text: str, replies: dict[int, bytes]) -> None:
        super().__init__(f"the handler of {topic!r} on rank {rank} raised {text}")
        self.rank = rank
        self.replies = replies
