"""A guest's end of the connection to its slot. `runners/resident.py` has the other."""

from __future__ import annotations

import hashlib
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from json import dumps, loads
from typing import Any, TypeVar

T = TypeVar("T")

FOLDER = os.environ.pop("COVEY_GUEST_FOLDER", "")  # so that a runner which a test starts is left alone
_MAX_OUTPUT = 2 << 20


def text(value: object) -> str:
    """Returns text that UTF-8 can hold."""
    return str(value).encode("utf-8", "backslashreplace").decode("utf-8")


def key_of(name: str) -> str:
    return hashlib.sha256(text(name).encode()).hexdigest()[:24]


def index(tests: Iterable[T], name_of: Callable[[T], str]) -> dict[tuple[str, int], T]:
    """Returns the tests by a pair: the key of a test's name, and its number among the tests of that name."""
    seen: Counter[str] = Counter()
    found = {}
    for test in tests:
        key = key_of(name_of(test))
        seen[key] += 1
        found[key, seen[key]] = test
    return found


def outcome(verdict: str, reason: str = "", output: str = "", is_shared: bool = False) -> dict[str, Any]:
    if len(output) > _MAX_OUTPUT:
        output = output[: _MAX_OUTPUT // 2] + "\n[covey: output cut here]\n" + output[-_MAX_OUTPUT // 2 :]
    return {"verdict": verdict, "reason": text(reason), "output": text(output), "is_shared": is_shared}


NOT_FOUND = outcome(
    "error",
    "the runner found it at first, but not when it was started again; are its names stable, and its imports there?",
)


def serve(
    refusal: str, handle: Callable[[dict[str, Any]], object], on_interrupt: Callable[[], object] | None = None
) -> None:
    """Says that the runner has loaded, and answers each order with what `handle` returns, until the last.

    After a SIGINT, `on_interrupt` ends what the tests so far have shared, and returns the outcome of that.
    """
    owner = os.getpid()
    with open(f"{FOLDER}/orders", "rb") as orders, open(f"{FOLDER}/replies", "wb") as replies:

        def send(reply: object) -> None:
            for stream in (sys.__stdout__, sys.__stderr__):
                if stream and not stream.closed:
                    stream.flush()
            replies.write(dumps(reply).encode() + b"\n")
            replies.flush()

        try:
            send({"refusal": refusal})
            while (order := loads(orders.readline()))["do"] != "end":
                reply = handle(order)
                if os.getpid() != owner:  # a test has forked, and its child has returned
                    os._exit(0)
                send(reply)
        except KeyboardInterrupt:
            if on_interrupt and os.getpid() == owner:
                send({"interrupted": on_interrupt()})
            raise
