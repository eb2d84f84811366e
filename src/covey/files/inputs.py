"""Finds the files that a task reads, and computes digests of their contents."""

import hashlib
import os
import stat
import time
from collections.abc import Callable, Iterator

from covey.model.task import Task
from covey.model.text import to_text
from covey.system.walk import (
    NOT_THERE,
    FileSystem,
    VisitedFolder,
    check_not_stopped,
    describe_error,
    glob,
    has_wildcard,
    ignore_error,
    walk,
)

FileStamp = tuple[int, int, int, int]
"""A file's times, inode and size, which change whenever it does, even if it is changed back."""

ABSENT = b""
NEVER_INPUTS = (b".git", b".covey")
_CHUNK = 1 << 16
_MAX_REMEMBERED = 100_000
_TICK_NS = 50_000_000
_COARSE_TICK_NS = 2_000_000_000


class Uncacheable(Exception):
    """Raised when no cache key can be made, so that the task must run."""


class FolderAlias(bytes):
    """The path of a folder that a glob has already entered by another path, `first`."""

    first: bytes


class InputFileSystem(FileSystem):
    """The files in which tasks' inputs are looked up: this host's, or on a server what a client uploaded."""

    def glob(self, pattern: bytes) -> list[bytes]:
        """Returns the matches that can be read, which is enough for a hint."""
        return glob(pattern, on_error=ignore_error, files=self).paths

    def has_entry(self, path: bytes) -> bool:
        """Says whether the path exists, also as a dangling link. Raises OSError if it cannot tell."""
        return _exists(self.lstat, path)

    def leads_somewhere(self, path: bytes) -> bool:
        """Says whether the path exists after following links. Raises OSError if it cannot tell."""
        return _exists(self.stat, path)

    def input_folders(self, top: bytes) -> Iterator[VisitedFolder]:
        """Walks a folder that is an input. Links are followed, since what they lead to may be no other input."""
        for folder in walk([top], follow_links=True, files=self):
            folder.entries = [
                entry
                for entry in folder.entries
                if entry.name not in NEVER_INPUTS and not entry.name.startswith(b".covey-probe-")
            ]
            yield folder

    def known_digest(self, path: bytes) -> bytes | None:
        """Returns a file's digest if that is known without reading it."""
        return None

    def source(self, path: bytes) -> bytes:
        """Returns the path at which this host has the file's content."""
        return path

    def mode(self, path: bytes) -> int:
        """Returns the file's mode, or 0 if there is nothing."""
        try:
            return self.stat(path).st_mode
        except OSError:
            return 0


THIS_HOST = InputFileSystem()


def task_files(task: Task, unmatched: list[bytes], files: InputFileSystem) -> Iterator[bytes]:
    """Yields its inputs and glob values, stdin and expected files. Raises Unknowable for what cannot be searched.

    Some may not exist, and a folder stands for all in it.
    """
    for pattern in task.inputs:
        try:
            paths = _matches(pattern, files)
        except OSError as error:
            raise Uncacheable(f"cannot read {describe_error(error)}") from None
        yield from paths
        if not paths:
            unmatched.append(pattern)
    named = (*task.command.stdin, *(entry.path for entry in task.judging.expect))
    yield from (path for path in named if b"\0" not in path)


def _matches(pattern: bytes, files: InputFileSystem) -> list[bytes]:
    if not has_wildcard(pattern):
        return [pattern] if files.leads_somewhere(pattern) else []
    matches = glob(pattern, files=files)
    if matches.paths:
        for path, first in matches.aliases.items():
            alias = FolderAlias(path)
            alias.first = first
            matches.paths.append(alias)
    return matches.paths


def _exists(get_status: Callable[[bytes], object], path: bytes) -> bool:
    try:
        get_status(path)
    except OSError as error:
        if error.errno not in NOT_THERE:
            raise
        return False
    return True


class DigestCache:
    """The digests of files and folders. A file is read again only if it has changed, or was too fresh to tell."""

    def __init__(self, is_interrupted: Callable[[], object], files: InputFileSystem) -> None:
        self._is_interrupted = is_interrupted
        self._files = files
        self._known: dict[bytes, tuple[FileStamp, bytes]] = {}

    def digest(self, path: bytes, stamps: dict[bytes, FileStamp]) -> bytes:
        """Returns the digest of a file or folder, and adds each file that it covers to `stamps`."""
        if type(path) is FolderAlias:
            return hashlib.sha256(path.first).digest()
        try:
            status = self._files.stat(path)
            if stat.S_ISDIR(status.st_mode):
                return self._folder_digest(path, stamps)
            if not stat.S_ISREG(status.st_mode):
                if path == os.devnull.encode():
                    return b"empty"
                raise Uncacheable(f"{to_text(path)} is no plain file")
            stamps[path] = _stamp(status)
            return (b"x" if status.st_mode & stat.S_IXUSR else b"-") + self.file_digest(path, status)
        except (FileNotFoundError, NotADirectoryError):
            return ABSENT
        except OSError as error:
            raise Uncacheable(f"cannot read {describe_error(error) if error.filename else to_text(path)}") from None

    def file_digest(self, path: bytes, status: os.stat_result) -> bytes:
        """Returns the SHA-256 of a plain file."""
        if uploaded := self._files.known_digest(path):
            return uploaded
        stamp = _stamp(status)
        known = self._known.get(path)
        if known and known[0] == stamp:
            return known[1]
        is_settled = time.time_ns() - stamp[0] > (_TICK_NS if stamp[0] % 1_000_000_000 else _COARSE_TICK_NS)
        digest = self._read(path, status.st_size)
        if is_settled:
            if len(self._known) == _MAX_REMEMBERED:
                self._known.clear()
            self._known[path] = stamp, digest
        return digest

    def _folder_digest(self, top: bytes, stamps: dict[bytes, FileStamp]) -> bytes:
        digest = hashlib.sha256(b"d")
        start = len(os.path.join(top, b""))
        for folder in self._files.input_folders(top):
            if folder.same_as:
                digest.update(b"%s\0=%s\0" % (folder.path[start:], folder.same_as[start:]))
            for entry in folder.entries:
                check_not_stopped()
                path = folder.path + entry.name
                is_folder = entry.is_folder or (entry.is_link and stat.S_ISDIR(self._files.mode(path)))
                inner = b"d" if is_folder else self.digest(path, stamps)
                digest.update(b"%s\0%s\0" % (path[start:], inner.hex().encode()))
        return digest.digest()

    def _read(self, path: bytes, size: int) -> bytes:
        digest = hashlib.sha256()
        fd = os.open(path, os.O_RDONLY)
        try:
            while chunk := os.read(fd, _CHUNK):
                digest.update(chunk)
                size -= len(chunk)
                if size == 0:
                    break
                check_not_stopped()
                if self._is_interrupted():
                    raise Uncacheable("reading its files was interrupted")
        finally:
            os.close(fd)
        return digest.digest()


def _stamp(status: os.stat_result) -> FileStamp:
    return status.st_ctime_ns, status.st_mtime_ns, status.st_ino, status.st_size
