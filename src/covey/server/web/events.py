"""A run's journal as a stream, for as long as its reader may see the run."""

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncIterator, Callable

from covey.protocol import journal
from covey.server.accounts import User
from covey.server.errors import NotFound
from covey.server.service import Operations

_LOOK_EVERY = 0.1
_HEARTBEAT_EVERY = 5.0


async def events(
    service: Operations, number: int, offset: int, reader: Callable[[], User | None]
) -> AsyncIterator[bytes]:
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(open(service.state.journal(number), "rb"))
        except FileNotFoundError:
            file = None
        yield journal.HEARTBEAT
        beat_at = time.monotonic()
        waits_for = ""
        while not service.is_closing:
            run = service.runs.active.get(number)  # before the read, or the last entries could be missed
            data = journal.read_entries(file, offset) if file else b""
            try:
                if not (user := reader()):
                    return
                service.register.entry(user, number)
            except NotFound:
                return
            if data:
                offset += len(data)
                yield data
            elif not run:
                yield journal.END
                return
            elif not file and run.tally and os.path.exists(service.state.journal(number)):  # as after a restore
                file = stack.enter_context(open(service.state.journal(number), "rb"))
            elif run.waits_for != waits_for and (waits_for := run.waits_for):
                yield f": waiting: {' '.join(waits_for.split())}".encode() + journal.BOUNDARY
            elif time.monotonic() > beat_at + _HEARTBEAT_EVERY:
                beat_at = time.monotonic()
                yield journal.HEARTBEAT
            await asyncio.sleep(0 if len(data) > journal.PIECE // 2 else _LOOK_EVERY)
