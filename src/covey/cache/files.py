"""A task's files, and digests of their contents."""

import glob
import hashlib
import os
import stat
import time
from collections.abc import Callable, Iterator

from covey.model.ids import to_text
from covey.model.task import Task

Stamp = tuple[int, int, int, int]
"""Changes whenever a file does, even if it is changed back."""

ABSENT = b""
NEVER_INPUTS = (b".git", b".covey")
_CHUNK = 1 << 16
_MOST_REMEMBERED = 100_000
_TICK_NS, _COARSE_TICK_NS = 50_000_000, 2_000_000_000


class Unknowable(Exception):
    """No key can be made, so the task must run."""


class Disk:
    """Where tasks' files are looked up. A server's run has what its client uploaded in place of this host's files."""

    def glob(self, pattern: bytes) -> list[bytes]:
        return sorted(glob.glob(pattern, recursive=True))

    def stat(self, path: bytes) -> os.stat_result:
        return os.stat(path)

    def has_entry(self, path: bytes) -> bool:
        """Also for a link that leads nowhere."""
        return os.path.lexists(path)

    def names(self, folder: bytes) -> list[bytes]:
        return sorted(os.listdir(folder))

    def known_digest(self, path: bytes) -> bytes | None:
        """If it need not be read for that."""
        return None

    def source(self, path: bytes) -> bytes:
        """Where this host has its content."""
        return path

    def mode(self, path: bytes) -> int:
        """0 if there is nothing."""
        try:
            return self.stat(path).st_mode
        except OSError:
            return 0


THIS_HOST = Disk()


def task_files(task: Task, unmatched: list[bytes], disk: Disk) -> Iterator[bytes]:
    """Its inputs and glob values, stdin and expected files. Some may not exist; a folder stands for all in it."""
    for pattern in task.inputs:
        paths = disk.glob(pattern) if glob.has_magic(pattern) else [pattern] if disk.mode(pattern) else []
        yield from paths
        unmatched += [] if paths else [pattern]
    named = (*task.command.stdin, *(entry.path for entry in task.check.expect))
    yield from (path for path in named if b"\0" not in path)


class Digests:
    """Reads a file again only if it has changed, or was too fresh to tell."""

    def __init__(self, is_interrupted: Callable[[], object], disk: Disk) -> None:
        self._is_interrupted, self._disk = is_interrupted, disk
        self._known: dict[bytes, tuple[Stamp, bytes]] = {}

    def of(self, path: bytes, stamps: dict[bytes, Stamp], above: tuple[int, ...] = ()) -> bytes:
        """Notes in `stamps` the state of each file that it covers."""
        try:
            status = self._disk.stat(path)
            if stat.S_ISDIR(status.st_mode):
                return self._of_folder(path, stamps, above, status.st_ino)
            if not stat.S_ISREG(status.st_mode):
                if path == os.devnull.encode():
                    return b"empty"
                raise Unknowable(f"{to_text(path)} is no plain file")
            stamps[path] = _stamp(status)
            return (b"x" if status.st_mode & stat.S_IXUSR else b"-") + self.of_file(path, status)
        except (FileNotFoundError, NotADirectoryError):
            return ABSENT
        except OSError as error:
            raise Unknowable(f"cannot read {to_text(path)}: {error.strerror}") from None

    def of_file(self, path: bytes, status: os.stat_result) -> bytes:
        """The SHA-256 of a plain file."""
        if told := self._disk.known_digest(path):
            return told
        stamp = _stamp(status)
        if (known := self._known.get(path)) and known[0] == stamp:
            return known[1]
        is_settled = time.time_ns() - stamp[0] > (_TICK_NS if stamp[0] % 1_000_000_000 else _COARSE_TICK_NS)
        digest = self._read(path, status.st_size)
        if is_settled:
            if len(self._known) == _MOST_REMEMBERED:
                self._known.clear()
            self._known[path] = stamp, digest
        return digest

    def _of_folder(self, path: bytes, stamps: dict[bytes, Stamp], above: tuple[int, ...], inode: int) -> bytes:
        if inode in above:
            return b"loop"
        digest = hashlib.sha256(b"d")
        for name in self._disk.names(path):
            if name not in NEVER_INPUTS:
                inner = self.of(os.path.join(path, name), stamps, (*above, inode))
                digest.update(b"%s\0%s\0" % (name, inner.hex().encode()))
        return digest.digest()

    def _read(self, path: bytes, size: int) -> bytes:
        digest, fd = hashlib.sha256(), os.open(path, os.O_RDONLY)
        try:
            while chunk := os.read(fd, _CHUNK):
                digest.update(chunk)
                if (size := size - len(chunk)) == 0:
                    break
                if self._is_interrupted():
                    raise Unknowable("reading its files was interrupted")
        finally:
            os.close(fd)
        return digest.digest()


def _stamp(status: os.stat_result) -> Stamp:
    return status.st_ctime_ns, status.st_mtime_ns, status.st_ino, status.st_size
