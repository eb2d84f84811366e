"""The server's end of a job: starts its process, exchanges messages with it, and waits for its exit."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import AsyncIterator
from typing import TypeVar

from msgspec import msgpack

from covey.model.errors import RunError
from covey.server import job_protocol as j
from covey.server.errors import NotUploaded, RequestError
from covey.system.helpers import start_helper
from covey.system.ipc import FrameDecoder, frame

T = TypeVar("T")
_START = "from covey.server.jobs.main import main; main(int(sys.argv[1]))"
_EXIT_TIMEOUT = 15
_EXIT_POLL_INTERVAL = 0.005


class JobConnection:
    """The server's connection to one job."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._frames: FrameDecoder[j.FromJob] = FrameDecoder(msgpack.Decoder(j.FromJob))
        self._received: deque[j.FromJob] = deque()

    def send(self, message: j.ToJob) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame(message))

    def close(self) -> None:
        """Closes the connection, at which the job stops what it runs and ends."""
        self._writer.close()

    async def receive(self) -> j.FromJob | None:
        """Returns the next message, or None once either end has closed the connection."""
        with contextlib.suppress(OSError):
            while not self._received and (data := await self._reader.read(1 << 20)):
                self._received += self._frames.feed(data)
        return self._received.popleft() if self._received else None

    async def expect(self, kind: type[T]) -> T:
        """Returns the next message if it is of this kind, or else raises the error that the job has met."""
        message = await self.receive()
        if isinstance(message, kind):
            return message
        if isinstance(message, j.JobFailed) and message.status < 500:
            error = NotUploaded(message.missing) if message.missing else RequestError(message.reason)
            error.status = message.status
            raise error
        if isinstance(message, j.JobFailed | j.ClusterUnreachable):
            raise RunError(message.reason)
        raise RunError("a process of the server's has crashed; see its log")


@contextlib.asynccontextmanager
async def start_job(order: j.JobOrder) -> AsyncIterator[JobConnection]:
    """Starts a job for this order. Leaving the block closes its connection and waits for its end, or kills it."""
    connection, process = start_helper(_START)
    job = JobConnection(*await asyncio.open_connection(sock=connection))
    try:
        job.send(order)
        yield job
    finally:
        job.close()
        deadline = time.monotonic() + _EXIT_TIMEOUT
        while process.poll() is None:  # a wait in a thread would queue behind the threads of slow requests
            if time.monotonic() > deadline:
                process.kill()
            await asyncio.sleep(_EXIT_POLL_INTERVAL)
