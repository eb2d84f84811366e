"""Carries requests to a run from other processes, as files in a folder that only its owner can enter.

Unlike a socket, this has no limit on the path's length, and works from another host that shares the folder.
"""

import contextlib
import functools
import os
import time
from collections.abc import Callable

from covey.model.errors import InputError, RunError
from covey.store.liveness import is_alive, run_folder
from covey.system.fs import write_atomically

_ANSWER_TIMEOUT = 30.0
_READ_TIMEOUT = 1.0
_REQUEST = "request-"
_ANSWER = "answer-"


def answer_requests(folder: str, answer: Callable[[bytes, Callable[[bytes], None]], None]) -> None:
    """Passes each request in a run's folder to `answer`, with a function that sends the reply, then or later."""
    try:
        names = sorted(name for name in os.listdir(folder) if name.startswith(_REQUEST))
    except OSError:
        return
    for name in names:
        try:
            with open(os.path.join(folder, name), "rb") as file:
                os.unlink(file.name)
                request = file.read()
        except OSError:  # the sender gave up
            continue
        answer(request, functools.partial(_reply, os.path.join(folder, name.replace(_REQUEST, _ANSWER))))


def _reply(path: str, data: bytes) -> None:
    with contextlib.suppress(OSError):  # the disk is full; the sender will say that it got no answer
        write_atomically(path, data)


def wait_until_answers_are_read(folder: str) -> None:
    """Waits briefly for senders to take their answers, since an ended run removes its folder with all in it."""
    deadline = time.monotonic() + _READ_TIMEOUT
    with contextlib.suppress(OSError):
        while any(name.startswith(_ANSWER) for name in os.listdir(folder)) and time.monotonic() < deadline:
            time.sleep(0.005)


def send_request(state: str, number: int, request: bytes) -> bytes | None:
    """Sends a request to a live run and returns its answer, or None if the run ended first."""
    folder = run_folder(state, number)
    name = f"{time.time_ns()}-{os.urandom(4).hex()}"
    request_path = os.path.join(folder, _REQUEST + name)
    answer_path = os.path.join(folder, _ANSWER + name)
    deadline = time.monotonic() + _ANSWER_TIMEOUT
    try:
        with contextlib.suppress(FileNotFoundError):
            write_atomically(request_path, request)
        while is_alive(state, number):
            with contextlib.suppress(FileNotFoundError), open(answer_path, "rb") as file:
                return file.read()
            if time.monotonic() > deadline:
                raise RunError(f"run {number} does not answer; if Ctrl-Z stopped it, `fg` in its shell goes on")
            time.sleep(0.01)
    except PermissionError:
        raise InputError(f"run {number} is another user's; only its owner can steer it") from None
    finally:
        for path in (request_path, answer_path):
            with contextlib.suppress(OSError):
                os.unlink(path)
    return None
