"""Starts threads, and explains why a process or a thread could not start."""

import contextlib
import errno
import threading
from collections.abc import Callable, Iterator

from covey.model.errors import RunError

LIMIT_REACHED = "the limit on processes is reached; lower -j, or raise `ulimit -u` or the container's limit on pids"


def start_failure_cause(error: OSError) -> str:
    """Says why a start failed. The system's words for a limit are "Resource temporarily unavailable"."""
    return LIMIT_REACHED if error.errno == errno.EAGAIN else error.strerror or str(error)


@contextlib.contextmanager
def explain_start_failure(what: str) -> Iterator[None]:
    """Turns the failure to start a process into a RunError."""
    try:
        yield
    except OSError as error:
        raise RunError(f"cannot start {what}: {start_failure_cause(error)}") from None


@contextlib.contextmanager
def explain_thread_failure() -> Iterator[None]:
    """Turns the failure to start a thread into a RunError. Python gives it no class of its own."""
    try:
        yield
    except RuntimeError as error:
        if "can't start new thread" not in str(error):
            raise
        raise RunError(f"cannot start a thread: {LIMIT_REACHED}") from None


def start_thread(target: Callable[..., object], *arguments: object, name: str | None = None) -> threading.Thread:
    """Starts a daemon thread, or raises RunError."""
    thread = threading.Thread(target=target, args=arguments, name=name, daemon=True)
    with explain_thread_failure():
        thread.start()
    return thread
