"""Carries requests to a run from other processes, as files in a folder that only its owner can enter.

Unlike a socket, this has no limit on the path's length, and works from another host that shares the folder.
"""

import contextlib
import os
import time
from collections.abc import Callable

from covey.model.errors import InputError, RunError
from covey.store.liveness import is_alive, run_folder

PATIENCE = 30.0
_READ_WITHIN = 1.0
_REQUEST = "request-"
_ANSWER = "answer-"


def _put(path: str, data: bytes) -> None:
    partial = os.path.join(os.path.dirname(path), f"partial-{os.path.basename(path)}")
    with open(partial, "wb") as file:
        file.write(data)
    os.rename(partial, path)


def answer_requests(folder: str, answer: Callable[[bytes], bytes]) -> None:
    """What `answer` raises is the run's own failure, and is passed on."""
    try:
        names = sorted(name for name in os.listdir(folder) if name.startswith(_REQUEST))
    except OSError:
        return
    for name in names:
        try:
            with open(os.path.join(folder, name), "rb") as file:
                os.unlink(file.name)
                request = file.read()
        except OSError:  # the asker gave up
            continue
        reply = answer(request)
        with contextlib.suppress(OSError):  # the disk is full; the asker will say that it got no answer
            _put(os.path.join(folder, name.replace(_REQUEST, _ANSWER)), reply)


def wait_until_answers_are_read(folder: str) -> None:
    """A run that has ended removes its folder, and with it an answer that the asker has yet to see."""
    deadline = time.monotonic() + _READ_WITHIN
    with contextlib.suppress(OSError):
        while any(name.startswith(_ANSWER) for name in os.listdir(folder)) and time.monotonic() < deadline:
            time.sleep(0.005)


def send_request(state: str, number: int, request: bytes) -> bytes | None:
    """None if the run ended first."""
    folder = run_folder(state, number)
    name = f"{time.time_ns()}-{os.urandom(4).hex()}"
    question, answer = (os.path.join(folder, kind + name) for kind in (_REQUEST, _ANSWER))
    deadline = time.monotonic() + PATIENCE
    try:
        with contextlib.suppress(FileNotFoundError):
            _put(question, request)
        while is_alive(state, number):
            with contextlib.suppress(FileNotFoundError), open(answer, "rb") as file:
                return file.read()
            if time.monotonic() > deadline:
                raise RunError(f"run {number} does not answer; if Ctrl-Z stopped it, `fg` in its shell goes on")
            time.sleep(0.01)
    except PermissionError:
        raise InputError(f"run {number} is another user's; only its owner can steer it") from None
    finally:
        for path in (question, answer):
            with contextlib.suppress(OSError):
                os.unlink(path)
    return None
