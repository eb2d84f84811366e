"""The helper process that runs one command outside any slot, and kills all that comes of it.

It does so when the command ends, or when the caller hangs up or dies. As the command's parent it also learns the exit
status, which a caller that ignores SIGCHLD would lose.
"""

import os
import select
import socket
import subprocess
import time

from msgspec import Struct, msgpack

from covey.runner.forks import wakeup_pipe
from covey.runner.messages import Channel
from covey.runner.process_limit import cause_of
from covey.runner.system import system
from covey.runner.tree import Tree

_KILL_WAIT = 5.0


class Request(Struct):
    """What to run. One byte with the descriptors for its standard output and error comes first."""

    argv: list[bytes]
    folder: bytes
    environment: dict[bytes, bytes]


class Outcome(Struct):
    """How the command ended. It is sent once all its processes are gone."""

    status: int = 0
    """Negative for a signal."""
    cannot_start: str = ""


def serve(connection: socket.socket) -> None:
    marks = system.claim_descendants("task-source")
    wake, _ = wakeup_pipe()
    _, streams, _, _ = socket.recv_fds(connection, 1, 2)
    channel: Channel[Request] = Channel(connection, msgpack.Decoder(Request))
    while not channel.closed:
        for request in channel.receive():
            request.environment.update(marks)
            channel.send(_run(request, streams, channel.fd, wake))
            return


def _run(request: Request, streams: list[int], caller: int, wake: int) -> Outcome:
    stdout, stderr = streams
    try:
        process = subprocess.Popen(
            request.argv,
            cwd=request.folder,
            env=request.environment,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
    except OSError as error:
        return Outcome(cannot_start=cause_of(error))
    process.returncode = 0  # the tree reaps it, so Popen must not
    tree = Tree(process.pid)
    while tree.wait_status is None and caller not in select.select([caller, wake], [], [])[0]:
        os.read(wake, 4096)
        tree.reap()
    deadline = time.monotonic() + _KILL_WAIT
    while not tree.is_gone() and time.monotonic() < deadline:
        tree.kill()
        time.sleep(0.002)
    return Outcome(os.waitstatus_to_exitcode(tree.wait_status or 0))
