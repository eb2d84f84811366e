"""Runs a server until a signal stops it."""

import asyncio
import contextlib
import signal
from collections.abc import Awaitable

from covey.model.signals import STOP_SIGNALS


def run_until_signalled(work: Awaitable[None]) -> int:
    """Returns the exit status."""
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
