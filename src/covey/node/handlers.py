"""Calls a member's handlers: for each sender in the order of its messages, and for different senders at once."""

import queue
import threading
import traceback
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from covey.model.errors import RunError

Handler = Callable[[bytes, int], Any]
RECEIPT = "\0receipt"
"""A request that follows a sender's messages. The reply has the first exception that they have raised, if any."""


class Message(Struct, gc=False):
    topic: str
    payload: bytes
    number: int
    """0 if it wants no reply."""
    life: int


class Handlers:
    def __init__(self, reply: Callable[[int, Message, Any, bool], object]) -> None:
        """`reply` takes the sender, its message, the answer, and whether that describes an exception."""
        self._reply = reply
        self._faults: dict[int, bytes] = {}
        self._by_topic: dict[str, Handler] = {RECEIPT: lambda _, sender: self._faults.pop(sender, b"")}
        self._inboxes: dict[int, tuple[queue.SimpleQueue[Message | bool], threading.Thread]] = {}
        self.unheard_error: BaseException | None = None
        """The first from a message that wanted no reply."""

    def set(self, topic: str, handler: Handler) -> None:
        self._by_topic[topic] = handler
        for inbox, _ in list(self._inboxes.values()):
            inbox.put(True)

    def deliver(self, sender: int, message: Message) -> None:
        if sender not in self._inboxes:
            inbox: queue.SimpleQueue[Message | bool] = queue.SimpleQueue()
            thread = threading.Thread(
                target=self._serve, args=(sender, inbox), name=f"covey-from-{sender}", daemon=True
            )
            self._inboxes[sender] = inbox, thread
            try:
                thread.start()
            except RuntimeError as error:
                del self._inboxes[sender]
                self._report_fault(
                    sender, message, RunError(f"cannot handle {message.topic!r}: {error}; see `ulimit -u`")
                )
                return
        self._inboxes[sender][0].put(message)

    def finish(self, seconds: float) -> None:
        """Lets the messages that have come be handled."""
        inboxes = list(self._inboxes.values())
        for inbox, _ in inboxes:
            inbox.put(False)
        for _, thread in inboxes:
            if thread is not threading.current_thread():
                thread.join(min(seconds, threading.TIMEOUT_MAX))

    def _serve(self, sender: int, inbox: "queue.SimpleQueue[Message | bool]") -> None:
        early: dict[str, list[Message]] = {}
        while item := inbox.get():
            if isinstance(item, Message):
                early.setdefault(item.topic, []).append(item)
            for topic in [topic for topic in early if topic in self._by_topic]:
                for message in early.pop(topic):
                    self._call(sender, message)
        for topic in [topic for topic, messages in early.items() if not all(each.number for each in messages)]:
            error = RunError(f"rank {sender} has sent {topic!r}, for which no handler was set")
            self.unheard_error = self.unheard_error or error

    def _call(self, sender: int, message: Message) -> None:
        try:
            answer = self._by_topic[message.topic](message.payload, sender)
            if message.number:
                self._reply(sender, message, b"" if answer is None else as_bytes(answer), False)
        except BaseException as error:
            self._report_fault(sender, message, error)

    def _report_fault(self, sender: int, message: Message, error: BaseException) -> None:
        trace = "".join(traceback.format_exception(error)[2:])
        text = f"{error!r}\n{trace}".rstrip().encode(errors="backslashreplace")
        if message.number:
            self._reply(sender, message, text, True)
        else:
            traceback.print_exception(error)
            self.unheard_error = self.unheard_error or error
            self._faults.setdefault(sender, message.topic.encode() + b"\0" + text)


def as_bytes(payload: Any) -> bytes:
    """A copy of any other buffer, which its owner may change as soon as the call returns."""
    if type(payload) is bytes:
        return payload
    try:
        return memoryview(payload).tobytes()
    except TypeError:
        raise TypeError(f"a payload is bytes or a buffer, not {type(payload).__name__}; encode it first") from None
