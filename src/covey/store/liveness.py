"""Tells a run that goes on from one that died: its process holds a lock, which the system frees."""

import contextlib
import fcntl
import os


def _path(folder: str, number: int) -> str:
    return os.path.join(folder, "running", str(number))


class LifeSign:
    def __init__(self, folder: str, number: int) -> None:
        self._path = _path(folder, number)
        os.makedirs(os.path.dirname(self._path), exist_ok=True)
        self._fd = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o644)
        fcntl.flock(self._fd, fcntl.LOCK_EX)

    def end(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._path)
        os.close(self._fd)


def is_alive(folder: str, number: int) -> bool:
    try:
        with open(_path(folder, number), "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
