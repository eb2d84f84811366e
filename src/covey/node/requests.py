"""The requests that await replies. One that has ended is forgotten, so a late or repeated reply finds nothing."""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError

from msgspec import Struct

from covey.node.errors import HandlerError, NodeTimeout


class _Replies(Future[dict[int, bytes]]):
    def add_done_callback(self, fn: Callable[[Future[dict[int, bytes]]], object]) -> None:
        """Not in the thread that listens, since the callback may wait for a further reply."""
        if self.done():
            super().add_done_callback(fn)
        else:
            super().add_done_callback(lambda done: threading.Thread(target=fn, args=[done], daemon=True).start())


class Open(Struct):
    topic: str
    payload: bytes
    awaited: set[int]
    seconds: float
    deadline: float
    future: Future[dict[int, bytes]]
    replies: dict[int, bytes] = {}


class Requests:
    def __init__(self) -> None:
        self.open: dict[int, Open] = {}
        self.lock = threading.Lock()
        self._numbers = itertools.count(1)

    def add(self, topic: str, payload: bytes, ranks: list[int], seconds: float) -> tuple[int, Open]:
        """The caller holds the lock until it has sent it, so that it is not sent again meanwhile."""
        number = next(self._numbers)
        request = self.open[number] = Open(topic, payload, set(ranks), seconds, time.monotonic() + seconds, _Replies())
        return number, request

    def on_reply(self, number: int, rank: int, payload: bytes, is_fault: bool) -> None:
        with self.lock:
            if not (request := self.open.get(number)) or rank not in request.awaited:
                return
            request.awaited.remove(rank)
            if not is_fault:
                request.replies[rank] = payload
                if request.awaited:
                    return
            del self.open[number]
        _end(request, HandlerError(request.topic, rank, payload.decode(), request.replies) if is_fault else None)

    def expire(self, error: Exception | None = None) -> None:
        """Those that are overdue or cancelled; with an error, all."""
        with self.lock:
            now = time.monotonic()
            over = [n for n, each in self.open.items() if error or each.deadline <= now or each.future.cancelled()]
            ended = [self.open.pop(number) for number in over]
        for each in ended:
            _end(each, error or NodeTimeout(f"answer {each.topic!r}", sorted(each.awaited), each.seconds, each.replies))


def _end(request: Open, error: Exception | None) -> None:
    with contextlib.suppress(InvalidStateError):  # it was cancelled
        if error:
            request.future.set_exception(error)
        else:
            request.future.set_result(dict(sorted(request.replies.items())))
