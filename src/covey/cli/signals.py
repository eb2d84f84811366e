"""What a signal does to the command line, outside a run's own handling of it."""

import signal
from collections.abc import Callable

from covey.system.signals import STOP_SIGNALS

_PATIENCE = 3


class Stopped(BaseException):
    def __init__(self, number: int) -> None:
        self.number = number


def stop_on_signals() -> None:
    """Unwinds, so that a command that lists an axis's values is not left behind."""

    def stop(number: int) -> None:
        raise Stopped(number)

    _handle(stop)


class Deferred:
    """Once a run has started, a signal waits until its reports are written, unless the user insists."""

    def __init__(self) -> None:
        self.armed = False
        self.received: list[int] = []
        _handle(self._on_signal)

    def _on_signal(self, number: int) -> None:
        self.received.append(number)
        if not self.armed or len(self.received) >= _PATIENCE:
            raise Stopped(self.received[0])


def _handle(handler: Callable[[int], None]) -> None:
    for number in STOP_SIGNALS:
        if number == signal.SIGINT or signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda number, _: handler(number))
