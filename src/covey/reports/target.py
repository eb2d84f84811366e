"""Checks and opens the file that a report is written to."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import IO

from covey.model.errors import InputError, RunError

Path = str | os.PathLike[str]
STANDARD_OUTPUT = ("-", "/dev/stdout")
"""The names for standard output. Opening the second as a file would erase a log that it goes to."""


def check_target(path: str, option: str) -> None:
    """Raises an InputError now for what would keep the report from being written after a long run."""
    if path in STANDARD_OUTPUT:
        return
    if path.endswith(".toml"):
        raise InputError(f"{option} {path} would overwrite a suite; name the report's file right after {option}")
    existing = os.path.abspath(path)
    while not os.path.exists(existing):
        existing = os.path.dirname(existing)
    is_new = existing != os.path.abspath(path)
    if not path or path.endswith("/") or os.path.isdir(path):
        raise InputError(f"{option} {path}: that is a folder; name a file")
    if is_new and not os.path.isdir(existing):
        raise InputError(f"{option} {path}: {existing} is not a folder")
    if not os.access(existing, os.W_OK):
        raise InputError(f"{option} {path}: {existing} is not writable; choose another place")


def is_appended_to(path: Path) -> bool:
    """Says whether a report is added to this file, which is a stream or has other commands' text too."""
    return os.fspath(path).startswith("/dev/std") or os.fspath(path) == os.environ.get("GITHUB_STEP_SUMMARY")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[IO[bytes]]:
    """Opens a report's file, and empties it if the writing fails. The path `-` is standard output."""
    try:
        if path in STANDARD_OUTPUT:
            sys.stdout.flush()
            yield sys.stdout.buffer
            sys.stdout.buffer.flush()
            return
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        is_stream = is_appended_to(path)
        with contextlib.ExitStack() as on_failure:
            with open(path, "ab" if is_stream else "wb") as file:
                if not is_stream:
                    on_failure.callback(_empty, path)
                yield file
            on_failure.pop_all()
    except BrokenPipeError:
        return
    except OSError as error:
        raise RunError(f"cannot write {os.fspath(path)}: {error.strerror}") from None


def _empty(path: Path) -> None:
    """Empties a half-written report, since its first part might have none of the failures."""
    with contextlib.suppress(OSError):
        os.truncate(path, 0)
