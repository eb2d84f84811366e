"""What a signal does to the command line, outside a run's own handling of it."""

import signal
from collections.abc import Callable

from covey.system.signals import STOP_SIGNALS

_MAX_DEFERRED = 2


class Stopped(BaseException):
    """Raised in the main thread when a signal stops the command."""

    def __init__(self, number: int) -> None:
        self.number = number


def stop_on_signals() -> None:
    """Makes stop signals raise Stopped. The stack unwinds, so that a command that lists an axis is not left behind."""

    def stop(number: int, _frame: object) -> None:
        raise Stopped(number)

    _set_handler(stop)


class Deferred:
    """Holds stop signals back once it is armed, so that a run's reports are written. The third stops it anyway."""

    def __init__(self) -> None:
        self.armed = False
        self.received: list[int] = []
        _set_handler(self._on_signal)

    def _on_signal(self, number: int, _frame: object) -> None:
        self.received.append(number)
        if not self.armed or len(self.received) > _MAX_DEFERRED:
            raise Stopped(self.received[0])


def _set_handler(handler: Callable[[int, object], None]) -> None:
    for number in STOP_SIGNALS:
        if number == signal.SIGINT or signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, handler)
