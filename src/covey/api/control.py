"""Pauses, stops and inspects a run that goes on in another process or thread."""

import time
from collections.abc import Sequence

from msgspec import msgpack

from covey.api.arguments import RunName, Store, Words, server_of, state_folder, words
from covey.api.stored import list_runs, open_run
from covey.model.control import ControlReply, ControlRequest, Status
from covey.model.errors import InputError
from covey.model.text import join_truncated
from covey.store.liveness import is_alive
from covey.store.mailbox import send_request
from covey.store.run import Run


def pause(run: int | str | None = None, *, match: Words = (), state: Store = None) -> Status:
    """Freezes the run's tasks and their timeouts, and starts none. With `match`, only those and their subtrees."""
    return _send(run, state, ControlRequest("pause", words(match, "-k")))


def unpause(run: int | str | None = None, *, match: Words = (), state: Store = None) -> Status:
    """Lets paused tasks go on."""
    return _send(run, state, ControlRequest("unpause", words(match, "-k")))


def stop(run: int | str | None = None, *, match: Words = (), at_once: bool = False, state: Store = None) -> Status:
    """Cancels the run, and waits for its end. With `match`, it cancels only those tasks and does not wait."""
    patterns = words(match, "-k")
    reply = _send(run, state, ControlRequest("stop", patterns, at_once))
    if server := server_of(state):
        if not patterns:
            server.await_end(reply.run)
        return reply
    while not patterns and is_alive(state_folder(state), reply.run):
        time.sleep(0.02)
    return reply


def status(run: int | str | None = None, *, match: Words = (), most: int = 1000, state: Store = None) -> Status:
    """Returns what runs, with its last line and latest metrics, and why each waiting task waits."""
    return _send(run, state, ControlRequest("status", words(match, "-k"), most=most, wants_progress=True))


def _send(number: int | str | None, state: Store, request: ControlRequest) -> Status:
    run = live_run(number, state)
    if run.state == "running":
        return ask(run.number, state, request)
    if request.only_reads:
        return Status(run.number)
    raise InputError(f"nothing to {request.action}: run {run.number} is over")


def live_run(number: RunName | None, state: Store) -> Run:
    """Returns the run with this number, or by default the only one that goes on, or else the latest."""
    if number is not None:
        return open_run(number, state=state)
    server = server_of(state)
    runs: Sequence[Run] = server.default_runs()[::-1] if server else list_runs(state=state)
    running = [run for run in runs if run.state == "running"]
    if len(running) > 1:
        numbers = join_truncated([str(run.number) for run in running])
        raise InputError(f"several runs are going on; name one of {numbers}")
    return (running or runs)[-1] if runs else open_run(state=state)


def ask(number: int, state: Store, request: ControlRequest) -> Status:
    """Sends a request to a run. One that has ended has an empty status."""
    if server := server_of(state):
        return server.control(number, request)
    data = send_request(state_folder(state), number, msgpack.encode(request))
    reply = msgpack.decode(data, type=ControlReply) if data else ControlReply(Status(number))
    if reply.error:
        raise InputError(reply.error)
    return reply.status
