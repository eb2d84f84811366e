"""Who holds a device on this host, and who waits. A holder or waiter counts while it has its file locked."""

import contextlib
import fcntl
import hashlib
import os
import time
from collections.abc import Iterator

from msgspec import DecodeError, Struct, json

from covey.model.device import Device
from covey.model.errors import RunError
from covey.system.host import devices_folder


class LockInfo(Struct):
    """What the lock file says. Any user may have written it, so it is only ever shown."""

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
    """Without O_CREAT first, which Linux refuses for another user's file in a sticky folder."""
    while True:
        try:
            return os.open(path, os.O_RDWR | os.O_NOFOLLOW)
        except FileNotFoundError:
            if not create:
                raise
        with contextlib.suppress(FileExistsError):
            os.fchmod(fd := os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666), 0o666)
            return fd


def open_common(name: str) -> tuple[str, int]:
    """A file that all of this host's users may lock."""
    folder = devices_folder()
    try:
        with contextlib.suppress(FileExistsError):
            os.makedirs(folder)
            os.chmod(folder, 0o1777)
        return (path := os.path.join(folder, name)), _open(path, create=True)
    except OSError as error:
        raise RunError(f"cannot use {folder}: {error.strerror}; name another in COVEY_LOCK_DIR") from None


def _lock(fd: int, kind: int = fcntl.LOCK_EX) -> bool:
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(fd, kind | fcntl.LOCK_NB)
        return True
    return False


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


class DeviceLock:
    def __init__(self, identity: str) -> None:
        self._folder = devices_folder()
        self._name = hashlib.sha256(identity.encode()).hexdigest()[:20]
        self._path = os.path.join(self._folder, self._name)
        self._traces = f"{self._path}.{os.geteuid()}.traces"
        self._ticket: tuple[str, int] | None = None
        _, self._fd = open_common(f"{self._name}.lock")

    def close(self) -> None:
        self.leave_queue()
        os.close(self._fd)

    def join_queue(self, who: str) -> None:
        """The ticket gets its name once it is locked, or it could be taken for a dead one."""
        name = f"{time.time_ns():020}-{os.getpid()}"
        fd = _open(draft := f"{self._path}.draft-{name}", create=True)
        _lock(fd)
        os.write(fd, who.encode())
        os.rename(draft, path := f"{self._path}.wait-{name}")
        self._ticket = path, fd

    def leave_queue(self) -> None:
        if self._ticket:
            _remove(self._ticket[0])
            os.close(self._ticket[1])
        self._ticket = None

    def waiters(self) -> Iterator[tuple[str, int]]:
        """Each one's description and user, up to this process's own place in the queue."""
        for name in sorted(name for name in os.listdir(self._folder) if name.startswith(f"{self._name}.wait-")):
            if (path := os.path.join(self._folder, name)) == (self._ticket and self._ticket[0]):
                return
            with contextlib.suppress(OSError), open(_open(path, create=False), "rb") as file:
                if _lock(file.fileno(), fcntl.LOCK_SH):
                    _remove(path)
                else:
                    yield file.read(500).decode(errors="replace"), os.fstat(file.fileno()).st_uid

    def take(self) -> bool:
        return not any(self.waiters()) and _lock(self._fd)

    def is_held(self) -> bool:
        if is_free := _lock(self._fd, fcntl.LOCK_SH):
            fcntl.flock(self._fd, fcntl.LOCK_UN)
        return not is_free

    def card(self) -> LockInfo:
        with contextlib.suppress(DecodeError, ValueError):
            return json.decode(os.pread(self._fd, 4096, 0).partition(b"\n")[0], type=LockInfo)
        return LockInfo()

    def write_card(self, card: LockInfo) -> None:
        os.pwrite(self._fd, json.encode(card) + b"\n", 0)

    @contextlib.contextmanager
    def revoking(self, mark: str) -> Iterator[None]:
        os.close(_open(path := self._revocation(mark), create=True))
        try:
            yield
        finally:
            _remove(path)

    def is_revoked(self, mark: str) -> bool:
        return os.path.exists(self._revocation(mark))

    def _revocation(self, mark: str) -> str:
        return f"{self._path}.revoke-{hashlib.sha256(mark.encode()).hexdigest()[:16]}"

    def traces(self) -> UndoLog | None:
        return read_traces(self._traces)

    def write_traces(self, traces: UndoLog | None) -> None:
        if not traces:
            return _remove(self._traces)
        draft = f"{self._traces}-{os.urandom(8).hex()}"
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(json.encode(traces))
        return os.rename(draft, self._traces)


def read_traces(path: str) -> UndoLog | None:
    """They name commands to run, so they must be this user's own."""
    with contextlib.suppress(OSError, DecodeError), open(_open(path, create=False), "rb") as file:
        if os.fstat(file.fileno()).st_uid == os.geteuid():
            return json.decode(file.read(), type=UndoLog)
    return None
