"""The files that say who holds a device on this host, and who waits. Each counts while its process has it locked."""

import contextlib
import fcntl
import hashlib
import os
import time
from collections.abc import Iterator

from msgspec import DecodeError, Struct, json

from covey.model.device import Device
from covey.model.errors import RunError
from covey.system.fs import try_lock, write_atomically
from covey.system.host import devices_folder


class LockInfo(Struct):
    """The content of a lock file. Any user may have written it, so it is only ever shown."""

    holder: str = ""
    since: float = 0.0
    state: str = "free"
    mark: str = ""
    note: str = ""


class UndoLog(Struct):
    """What this user's covey has done to a device, and must undo."""

    device: Device
    mark: str = ""
    booted: bool = False
    folder: str = ""
    apps: list[str] = []


def _open(path: str, create: bool) -> int:
    """Opens a file without O_CREAT first, which Linux refuses for another user's file in a sticky folder."""
    while True:
        try:
            return os.open(path, os.O_RDWR | os.O_NOFOLLOW)
        except FileNotFoundError:
            if not create:
                raise
        with contextlib.suppress(FileExistsError):
            fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
            os.fchmod(fd, 0o666)
            return fd


def open_lock_file(name: str) -> tuple[str, int]:
    """Opens a file that all of this host's users may lock, and returns its path and descriptor."""
    folder = devices_folder()
    try:
        with contextlib.suppress(FileExistsError):
            os.makedirs(folder)
            os.chmod(folder, 0o1777)
        path = os.path.join(folder, name)
        return path, _open(path, create=True)
    except OSError as error:
        raise RunError(f"cannot use {folder}: {error.strerror}; name another in COVEY_LOCK_DIR") from None


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


class DeviceLock:
    """One process's handle on a device's lock, its queue of waiters, and its undo log."""

    def __init__(self, identity: str) -> None:
        self._folder = devices_folder()
        self._name = hashlib.sha256(identity.encode()).hexdigest()[:20]
        self._path = os.path.join(self._folder, self._name)
        self._undo_log = f"{self._path}.{os.geteuid()}.traces"
        self._queue_entry: tuple[str, int] | None = None
        _, self._fd = open_lock_file(f"{self._name}.lock")

    def close(self) -> None:
        self.leave_queue()
        os.close(self._fd)

    def join_queue(self, who: str, since_ns: int = 0) -> None:
        """Adds a file to the queue. It gets its name once it is locked, or it could be taken for a dead one."""
        name = f"{since_ns or time.time_ns():020}-{os.getpid()}"
        draft = f"{self._path}.draft-{name}"
        path = f"{self._path}.wait-{name}"
        fd = _open(draft, create=True)
        try_lock(fd)
        os.write(fd, who.encode())
        os.rename(draft, path)
        self._queue_entry = path, fd

    def leave_queue(self) -> None:
        if self._queue_entry:
            _remove(self._queue_entry[0])
            os.close(self._queue_entry[1])
        self._queue_entry = None

    def waiters(self) -> Iterator[tuple[str, int]]:
        """Yields each waiter's description and user, up to this process's own place in the queue."""
        for name in sorted(name for name in os.listdir(self._folder) if name.startswith(f"{self._name}.wait-")):
            path = os.path.join(self._folder, name)
            if self._queue_entry and path == self._queue_entry[0]:
                return
            with contextlib.suppress(OSError), open(_open(path, create=False), "rb") as file:
                if try_lock(file, shared=True):
                    _remove(path)
                else:
                    yield file.read(500).decode(errors="replace"), os.fstat(file.fileno()).st_uid

    def acquire(self) -> bool:
        """Takes the lock if it is free and nobody waits before this process, and says whether it did."""
        return not any(self.waiters()) and try_lock(self._fd)

    def release(self) -> None:
        fcntl.flock(self._fd, fcntl.LOCK_UN)

    def is_held(self) -> bool:
        if is_free := try_lock(self._fd, shared=True):
            fcntl.flock(self._fd, fcntl.LOCK_UN)
        return not is_free

    def read_info(self) -> LockInfo:
        with contextlib.suppress(DecodeError, ValueError):
            return json.decode(os.pread(self._fd, 4096, 0).partition(b"\n")[0], type=LockInfo)
        return LockInfo()

    def write_info(self, info: LockInfo) -> None:
        os.pwrite(self._fd, json.encode(info) + b"\n", 0)

    @contextlib.contextmanager
    def revoking(self, mark: str) -> Iterator[None]:
        """Asks the holder with this mark to let go, for as long as the block lasts."""
        path = self._revocation(mark)
        os.close(_open(path, create=True))
        try:
            yield
        finally:
            _remove(path)

    def is_revoked(self, mark: str) -> bool:
        return os.path.exists(self._revocation(mark))

    def _revocation(self, mark: str) -> str:
        return f"{self._path}.revoke-{hashlib.sha256(mark.encode()).hexdigest()[:16]}"

    def read_undo_log(self) -> UndoLog | None:
        return read_undo_log(self._undo_log)

    def write_undo_log(self, log: UndoLog | None) -> None:
        if log:
            write_atomically(self._undo_log, json.encode(log), mode=0o600)
        else:
            _remove(self._undo_log)


def read_undo_log(path: str) -> UndoLog | None:
    """Reads an undo log if it is this user's own, since it names commands to run."""
    with contextlib.suppress(OSError, DecodeError), open(_open(path, create=False), "rb") as file:
        if os.fstat(file.fileno()).st_uid == os.geteuid():
            return json.decode(file.read(), type=UndoLog)
    return None
