"""Writes from a thread of its own, so that a slow or stopped terminal holds up no task."""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable
from typing import TextIO

from covey.reports.table import width
from covey.system.limits import start_thread

_REDRAW = 0.1
_MAX_WAITING = 100_000


def is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def wants_colour(stream: TextIO) -> bool:
    return not os.environ.get("NO_COLOR") and (is_terminal(stream) or bool(os.environ.get("FORCE_COLOR")))


def fitted(text: str, columns: int) -> str:
    """Cut so that it cannot wrap, which would leave lines of an old footer behind."""
    for end, char in enumerate(text):
        columns -= width(char)
        if columns < 1:
            return text[:end]
    return text


class Screen:
    """Lines scroll. On a terminal a footer stays below them; elsewhere `tick` may add a line now and then."""

    def __init__(
        self, stream: TextIO, footer: Callable[[int, int], list[str]] | None, tick: Callable[[], str | None]
    ) -> None:
        self._stream = stream
        self._footer = footer
        self._tick = tick
        self._queue: queue.Queue[str | threading.Event | None] = queue.Queue(_MAX_WAITING)
        self._footer_lines = 0
        self._thread = start_thread(self._serve, name="covey-screen")

    def say(self, text: str) -> None:
        self._queue.put(text + "\n")

    def settle(self) -> None:
        """Waits a moment for all to be written, and takes the footer away."""
        self._queue.put(written := threading.Event())
        written.wait(0.5)

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join()

    def _serve(self) -> None:
        while True:
            items: list[str | threading.Event | None] = []
            with contextlib.suppress(queue.Empty):
                items.append(self._queue.get(timeout=_REDRAW))
                while len(items) < 5000:
                    items.append(self._queue.get_nowait())
            texts = [item for item in items if isinstance(item, str)]
            beat = self._tick()
            self._write("".join(texts) + (f"{beat}\n" if beat else ""), with_footer=len(texts) == len(items))
            for item in items:
                if item is None:
                    return
                if isinstance(item, threading.Event):
                    item.set()
            if len(texts) > 1:
                time.sleep(0.01)  # lets lines gather, since each write costs a redraw

    def _write(self, text: str, with_footer: bool) -> None:
        # A reader that has left, as `head` does, is no reason to lose the run.
        with contextlib.suppress(OSError):
            footer = self._current_footer() if with_footer else []
            up = f"\x1b[{self._footer_lines - 1}A" if self._footer_lines > 1 else ""
            erase = f"\r{up}\x1b[J" if self._footer_lines else ""
            self._footer_lines = len(footer)
            if erase or text or footer:
                self._stream.write(erase + text + "\n".join(footer))
                self._stream.flush()

    def _current_footer(self) -> list[str]:
        if not self._footer:
            return []
        with contextlib.suppress(OSError):
            if os.tcgetpgrp(self._stream.fileno()) != os.getpgrp():
                return []  # in the background, it would draw over the prompt
        columns, rows = os.get_terminal_size(self._stream.fileno())
        return self._footer(columns or 80, rows or 24)
