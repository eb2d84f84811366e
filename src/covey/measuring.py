"""Lets a Python program that covey runs report metrics and phases. Outside covey these functions do nothing."""

import contextlib
import os
import time
from collections.abc import Iterator
from typing import SupportsFloat


def metric(name: str, value: SupportsFloat) -> None:
    """Reports a number. The last value of a name counts."""
    _append(name, float(value))


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    """Adds the time spent in the block to the metric phase.NAME."""
    started = time.time()
    clock = time.perf_counter()
    try:
        yield
    finally:
        _append(f"phase.{name}", time.perf_counter() - clock, started)


def _append(name: str, *numbers: float) -> None:
    if path := os.environ.get("COVEY_METRICS"):
        line = " ".join(["_".join(name.split()) or "_", *map(repr, numbers)])
        # One write of one line, so that the task's processes and threads can all report at once.
        with contextlib.suppress(FileNotFoundError), open(path, "ab", buffering=0) as file:
            file.write(line.encode(errors="replace") + b"\n")
