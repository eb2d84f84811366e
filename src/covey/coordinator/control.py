"""Brings stops and pauses to a run from within its own process: from threads, listeners and signals."""

import contextlib
import os
import signal
import threading
from collections import deque
from collections.abc import Iterable, Iterator

from covey.model.text import escape_surrogates, signal_name
from covey.scheduler.messages import ControlEvent, PauseRequested, ProcessSuspended, StopRequested
from covey.system.signals import STOP_SIGNALS


class Control:
    """A handle that stops or pauses the run that it is given to. Any thread may call it."""

    def __init__(self) -> None:
        self._events: deque[ControlEvent] = deque()

    def stop(self, reason: str = "stopped on request", *, at_once: bool = False) -> None:
        """Starts no further task, and ends the running ones: after their grace, unless `at_once`."""
        self._events.append(StopRequested(escape_surrogates(reason) or "stopped", at_once))

    def pause(self) -> None:
        """Freezes the tasks and their timeouts."""
        self._events.append(PauseRequested(paused=True))

    def unpause(self) -> None:
        self._events.append(PauseRequested(paused=False))


def pending_events(control: Control) -> deque[ControlEvent]:
    """Returns the queue of what has been asked for and not yet done. It is no part of the API."""
    return control._events


def is_stop_pending(control: Control) -> bool:
    return bool(control._events) and any(isinstance(event, StopRequested) for event in control._events.copy())


def suspend_this_process() -> None:
    """Does what Ctrl-Z would have done, and returns after `fg`."""
    handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
    os.kill(os.getpid(), signal.SIGTSTP)
    signal.signal(signal.SIGTSTP, handler)


@contextlib.contextmanager
def controlled_by_signals(control: Control, numbers: Iterable[int] = (*STOP_SIGNALS, signal.SIGTSTP)) -> Iterator[None]:
    """Turns signals into control events. Afterwards the first that stopped the run goes to its earlier handler."""
    received: list[int] = []

    def on_stop(number: int, _frame: object) -> None:
        # `timeout` and batch systems may send TERM twice; only a person's second Ctrl-C means haste.
        at_once = number == signal.SIGQUIT or (number == signal.SIGINT and bool(received))
        control._events.append(StopRequested(f"stopped by {signal_name(number)}", at_once, by_signal=True))
        received.append(number)

    def on_suspend(_number: int, _frame: object) -> None:
        control._events.append(ProcessSuspended(suspended=True))

    before = {}
    if threading.current_thread() is threading.main_thread():
        for number in numbers:
            # A shell starts background jobs with INT ignored, but whoever sends it on purpose means it.
            if signal.getsignal(number) not in (signal.SIG_IGN, None) or number == signal.SIGINT:
                before[number] = signal.signal(number, on_suspend if number == signal.SIGTSTP else on_stop)
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
    if received:
        signal.raise_signal(received[0])
