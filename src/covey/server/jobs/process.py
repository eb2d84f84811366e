"""The server's end of a job."""

import asyncio
import contextlib
import socket
from collections import deque
from collections.abc import AsyncIterator
from typing import TypeVar

from msgspec import msgpack

from covey.model.errors import RunError
from covey.server.errors import Lacking, Refusal
from covey.server.jobs import protocol as j
from covey.system.helpers import python_command
from covey.system.ipc import FrameDecoder, frame

T = TypeVar("T")
_START = "from covey.server.jobs.main import main; main(int(sys.argv[1]))"
_LAST_WORDS = 15


class Job:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._frames: FrameDecoder[j.FromJob] = FrameDecoder(msgpack.Decoder(j.FromJob))
        self._heard: deque[j.FromJob] = deque()

    def say(self, message: j.ToJob) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame(message))

    def dismiss(self) -> None:
        """It stops what it runs, and ends."""
        self._writer.close()

    async def hear(self) -> j.FromJob | None:
        """None once it has ended, or is dismissed."""
        with contextlib.suppress(OSError):
            while not self._heard and (data := await self._reader.read(1 << 20)):
                self._heard += self._frames.feed(data)
        return self._heard.popleft() if self._heard else None

    async def answer(self, kind: type[T]) -> T:
        """Raises what the job has raised."""
        if isinstance(message := await self.hear(), kind):
            return message
        if isinstance(message, j.JobFailed) and message.status < 500:
            refusal = Lacking(message.missing) if message.missing else Refusal(message.reason)
            refusal.status = message.status
            raise refusal
        if isinstance(message, j.JobFailed | j.ClusterUnreachable):
            raise RunError(message.reason)
        raise RunError("a process of the server's has crashed; see its log")


@contextlib.asynccontextmanager
async def started(work: j.JobOrder) -> AsyncIterator[Job]:
    """Its process has ended when the block has."""
    ours, theirs = socket.socketpair()
    with theirs:
        process = await asyncio.create_subprocess_exec(
            *python_command(_START, str(theirs.fileno())),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    job = Job(*await asyncio.open_connection(sock=ours))
    try:
        job.say(work)
        yield job
    finally:
        job.dismiss()
        try:
            await asyncio.wait_for(process.wait(), _LAST_WORDS)
        except TimeoutError:
            process.kill()
            await process.wait()
