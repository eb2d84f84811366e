"""The helper process that runs one command outside any slot, and kills all that comes of it.

It does so when the command ends, or when the caller disconnects or dies. As the command's parent it also learns the
exit status, which a caller that ignores SIGCHLD would lose.
"""

import os
import select
import socket
import subprocess

from msgspec import Struct, msgpack

from covey.system.host import native
from covey.system.ipc import Channel
from covey.system.limits import start_failure_cause
from covey.system.processes import ProcessTree, kill_until_gone
from covey.system.signals import wakeup_pipe


class CommandRequest(Struct):
    """The command to run. One byte with the descriptors for its standard output and error is sent first."""

    argv: list[bytes]
    folder: bytes
    environment: dict[bytes, bytes]


class CommandOutcome(Struct):
    """How the command ended. It is sent once all its processes are gone."""

    status: int = 0
    """Negative for a signal."""
    cannot_start: str = ""


def serve(connection: socket.socket) -> None:
    marks = native.claim_descendants("task-source")
    wake, _ = wakeup_pipe()
    _, streams, _, _ = socket.recv_fds(connection, 1, 2)
    channel: Channel[CommandRequest] = Channel(connection, msgpack.Decoder(CommandRequest))
    while not channel.closed:
        for request in channel.receive():
            request.environment.update(marks)
            channel.send(_run(request, streams, channel.fd, wake))
            return


def _run(request: CommandRequest, streams: list[int], caller: int, wake: int) -> CommandOutcome:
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
        return CommandOutcome(cannot_start=start_failure_cause(error))
    process.returncode = 0  # the tree reaps it, so Popen must not
    tree = ProcessTree(process.pid)
    while tree.wait_status is None and caller not in select.select([caller, wake], [], [])[0]:
        os.read(wake, 4096)
        tree.reap()
    kill_until_gone(tree)
    return CommandOutcome(os.waitstatus_to_exitcode(tree.wait_status or 0))
