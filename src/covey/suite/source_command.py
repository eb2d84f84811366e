"""Runs the command that lists an axis's values."""

import contextlib
import os
import select
import socket

from msgspec import msgpack

from covey.model.errors import InputError, RunError
from covey.model.text import signal_name, to_text
from covey.suite.files import ErrorFactory, ListBuffer
from covey.system import supervisor
from covey.system.helpers import HelperProcess
from covey.system.host import native, task_environment
from covey.system.ipc import Channel
from covey.system.limits import LIMIT_REACHED, explain_start_failure
from covey.system.processes import end_marked, new_mark

_MAX_STDERR_KEPT = 2000
_POLL_INTERVAL_MS = 100
_OUTCOME: msgpack.Decoder[supervisor.CommandOutcome] = msgpack.Decoder(supervisor.CommandOutcome)


def output_lines(argv: list[bytes], folder: bytes, make_error: ErrorFactory) -> list[str]:
    """Runs a command, and returns the lines that it prints. None of its processes is left when this ends."""
    output = ListBuffer(make_error)
    mark = new_mark()
    request = supervisor.CommandRequest(argv, os.path.abspath(folder), task_environment() | {mark.encode(): b"1"})
    try:
        outcome, errors = _run(request, output)
    except BaseException:
        end_marked(mark, grace=0)  # the supervisor may have died before it could end them
        raise
    if outcome.cannot_start:
        error = make_error(f"cannot start {to_text(argv[0])}: {outcome.cannot_start}")
        raise RunError(str(error)) if outcome.cannot_start == LIMIT_REACHED else error
    if status := outcome.status:
        ending = f"was killed by {signal_name(-status)}" if status < 0 else f"failed with exit status {status}"
        headline = make_error(f"the command {ending}")
        raise InputError("\n  ".join([str(headline), *to_text(errors).splitlines()[-10:]]))
    return output.lines()


def _run(request: supervisor.CommandRequest, output: ListBuffer) -> tuple[supervisor.CommandOutcome, bytes]:
    """Runs a command below a supervisor. Returns how it ended, and the end of its standard error."""
    with contextlib.ExitStack() as stack:
        # The writing ends stay open too, so the outcome alone says when the output is complete.
        stdout, stdout_writer = os.pipe()
        stderr, stderr_writer = os.pipe()
        for fd in (stdout, stdout_writer, stderr, stderr_writer):
            stack.callback(os.close, fd)
        with explain_start_failure("the command of an axis"):
            helper = HelperProcess(supervisor.__name__, may_fork=native.has_one_thread())
            stack.callback(helper.close)
            socket.send_fds(helper.connection, [b"+"], [stdout_writer, stderr_writer])
        channel = Channel(helper.connection, _OUTCOME)
        channel.send(request)
        poller = select.poll()
        for fd in (stdout, stderr, channel.fd):
            poller.register(fd, select.POLLIN)
        errors = b""
        while not channel.closed:
            ready = [fd for fd, _ in poller.poll(_POLL_INTERVAL_MS)]
            if stdout in ready:
                output.add(os.read(stdout, 1 << 16))
            if stderr in ready:
                errors = (errors + os.read(stderr, 1 << 16))[-_MAX_STDERR_KEPT:]
            if ready == [channel.fd] and _are_empty(stdout, stderr):
                outcomes = channel.receive()
                if outcomes:
                    return outcomes[0], errors
            if not ready:
                helper.wake()
    raise RunError("the process that watched the command of an axis was killed")


def _are_empty(*pipes: int) -> bool:
    poller = select.poll()
    for fd in pipes:
        poller.register(fd, select.POLLIN)
    return not poller.poll(0)
