"""Wishes that reach a run from outside its loop: from threads, listeners and signals."""

import contextlib
import os
import signal
import threading
from collections import deque
from collections.abc import Iterable, Iterator

from covey.dispatch.messages import PauseAsked, StopAsked, Suspended
from covey.model.ids import unicode
from covey.model.signals import STOP_SIGNALS
from covey.model.units import signal_name

Wish = StopAsked | PauseAsked | Suspended


class Control:
    """Steers the run that it is given to. Any thread may call it."""

    def __init__(self) -> None:
        self._wishes: deque[Wish] = deque()

    def stop(self, reason: str = "stopped on request", *, at_once: bool = False) -> None:
        """Starts no further task, and ends the running ones: after their grace, unless `at_once`."""
        self._wishes.append(StopAsked(unicode(reason) or "stopped", at_once))

    def pause(self) -> None:
        """Freezes the tasks and their timeouts."""
        self._wishes.append(PauseAsked(True))

    def unpause(self) -> None:
        self._wishes.append(PauseAsked(False))


def wishes_of(control: Control) -> deque[Wish]:
    return control._wishes


def suspend_this_process() -> None:
    """As Ctrl-Z would have done. Returns after `fg`."""
    handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
    os.kill(os.getpid(), signal.SIGTSTP)
    signal.signal(signal.SIGTSTP, handler)


@contextlib.contextmanager
def steered_by_signals(control: Control, numbers: Iterable[int] = (*STOP_SIGNALS, signal.SIGTSTP)) -> Iterator[None]:
    """Turns signals into wishes. Afterwards the first that stopped the run goes to its earlier handler."""
    received: list[int] = []

    def on_stop(number: int, _frame: object) -> None:
        # `timeout` and batch systems may send TERM twice; only a person's second Ctrl-C means haste.
        hasty = number == signal.SIGQUIT or (number == signal.SIGINT and bool(received))
        control._wishes.append(StopAsked(f"stopped by {signal_name(number)}", hasty, by_signal=True))
        received.append(number)

    def on_suspend(_number: int, _frame: object) -> None:
        control._wishes.append(Suspended(True))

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
