"""The lock files in a store's `running/` folder. A run's process holds a lock, which the system frees if it dies."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator

from covey.model.errors import InputError
from covey.system.fs import remove_tree, try_lock
from covey.system.walk import OnError, ignore_error

_SCRATCH_NAME = b"covey-"
_REPORTING = ".reporting"


def _path(folder: str, name: int | str) -> str:
    return os.path.join(folder, "running", str(name))


def run_folder(folder: str, number: int) -> str:
    """Returns the path of the folder that a run has while it is alive. It holds the run's mailbox."""
    return _path(folder, f"{number}.d")


class RunLock:
    """The lock that marks a run as alive. Its file names the run's scratch folders, for whoever finds the run dead."""

    def __init__(self, folder: str, number: int, scratch_root: str) -> None:
        self._folder = folder
        self._number = number
        self._fd = os.open(_path(folder, number), os.O_RDWR | os.O_CREAT, 0o644)
        for _ in range(50):  # a reader may hold it for a moment
            if try_lock(self._fd):
                break
            time.sleep(0.01)
        else:
            os.close(self._fd)
            raise InputError(f"run {number} is still running; see `covey status`, or end it with `covey stop`")
        with contextlib.suppress(OSError):  # what stays has another prefix, and is in no task's way
            _remove_leftovers(folder, number)
        prefix = _SCRATCH_NAME + os.urandom(6).hex().encode() + b"-"
        self.scratch_prefix = os.path.join(os.fsencode(scratch_root), prefix)
        os.ftruncate(self._fd, 0)
        os.write(self._fd, self.scratch_prefix)
        self.run_folder = run_folder(folder, number)
        os.makedirs(self.run_folder, 0o711, exist_ok=True)  # a worker of another account looks for one name in it

    def release(self) -> None:
        with contextlib.suppress(OSError):
            _remove_leftovers(self._folder, self._number)
            os.unlink(_path(self._folder, self._number))
        os.close(self._fd)


def _is_locked(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            return not try_lock(file, shared=True)
    except OSError:
        return False


def is_alive(folder: str, number: int) -> bool:
    return _is_locked(_path(folder, number))


def is_in_use(folder: str, number: int) -> bool:
    """Says whether the run goes on, or its process has yet to write its reports."""
    return is_alive(folder, number) or _is_locked(_path(folder, f"{number}{_REPORTING}"))


@contextlib.contextmanager
def hold_for_reports(folder: str, number: int) -> Iterator[None]:
    """Keeps a run from being removed after its end. It must be entered while the run is alive."""
    path = _path(folder, f"{number}{_REPORTING}")
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # the store will say what is wrong with its folder
            file = stack.enter_context(open(path, "ab"))
            fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                os.unlink(path)


def _remove_leftovers(folder: str, number: int) -> int:
    """Removes a run's own and scratch folders, and counts the latter. Raises OSError at the end if one stays."""
    with open(_path(folder, number), "rb") as file:
        root, prefix = os.path.split(file.read())
    leftovers = []
    if prefix.startswith(_SCRATCH_NAME) and len(prefix) == len(_SCRATCH_NAME) + 13 and b"\0" not in root:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            leftovers = [os.path.join(root, name) for name in os.listdir(root) if name.startswith(prefix)]
    with contextlib.ExitStack() as removals:
        for path in (*leftovers, os.fsencode(run_folder(folder, number))):
            removals.callback(remove_tree, path)
    return len(leftovers)


def clean_dead_runs(folder: str, on_error: OnError = ignore_error) -> int:
    """Removes what killed runs have left, and returns the number of scratch folders.

    `on_error` gets the error for whatever cannot be removed, such as a mount. A later call tries that again.
    """
    removed = 0
    names = os.listdir(_path(folder, ""))
    for name in names:
        number = name.removesuffix(_REPORTING)
        if number != name and number.isdecimal() and not is_in_use(folder, int(number)):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(_path(folder, name))
    for name in filter(str.isdecimal, names):
        with contextlib.suppress(FileNotFoundError), open(_path(folder, name), "r+b") as file:
            if not try_lock(file):
                continue
            try:
                removed += _remove_leftovers(folder, int(name))
            except OSError as error:
                on_error(error)
            else:
                os.unlink(file.name)
    return removed


@contextlib.contextmanager
def store_lock(folder: str, exclusive: bool = False) -> Iterator[bool]:
    """Takes the lock that runs share. With `alone`, as a sweep needs it, it only tries, and yields whether it did."""
    os.makedirs(_path(folder, ""), exist_ok=True)
    with open(_path(folder, "store"), "a+b") as file:
        if not exclusive:
            fcntl.flock(file, fcntl.LOCK_SH)
        yield not exclusive or try_lock(file)
