"""The signals that ask covey to stop, and the ways in which its processes receive them."""

import contextlib
import os
import signal
from collections.abc import Awaitable, Callable

IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


def catch_stop_signals(handler: Callable[[int], object]) -> None:
    """Sets up a new helper's signals: the stop signals go to `handler`, and none is blocked or hides exit statuses."""
    for number in STOP_SIGNALS:
        signal.signal(number, lambda received, _frame: handler(received))
    for number in (signal.SIGCHLD, signal.SIGALRM):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


def run_until_signalled(work: Awaitable[None]) -> int:
    """Runs a server's coroutine until it ends or a stop signal cancels it. Returns the exit status."""
    import asyncio

    received = []

    async def main() -> None:
        task = asyncio.ensure_future(work)

        def stop(number: int) -> None:
            received.append(number)
            task.cancel()

        for number in STOP_SIGNALS:
            if number == signal.SIGINT or signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
                asyncio.get_running_loop().add_signal_handler(number, stop, number)
        with contextlib.suppress(asyncio.CancelledError):
            await task

    asyncio.run(main())
    return 128 + received[0] if received else 0


def wakeup_pipe() -> tuple[int, int]:
    """Returns the two ends of a pipe that can be read after each signal."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    return reader, writer
