"""Computes the digests of files and folders, and remembers them by each file's status, also from run to run."""

import contextlib
import hashlib
import os
import stat
import struct
import time
import zlib
from collections.abc import Callable

from covey.files.inputs import THIS_HOST, FolderAlias, InputFileSystem, Uncacheable
from covey.model.reads import ABSENT
from covey.model.text import to_text
from covey.system.fs import stream_contains, write_atomically
from covey.system.walk import check_not_stopped, describe_error

FileStamp = tuple[int, int, int, int]
"""A file's times, inode and size, which change whenever it does, even if it is changed back."""

LOG_NAME = b"digests"
_KEY = struct.Struct("<qqQQI")  # a stamp, and the path's CRC
_DIGEST_BYTES = 32
_RECORD_BYTES = _KEY.size + _DIGEST_BYTES + 4
_MAX_RECORDS = 200_000
_CHUNK = 1 << 20
_LARGE_FILE = 1 << 16
_TICK_NS = 50_000_000
_COARSE_TICK_NS = 2_000_000_000


def stamp_of(status: os.stat_result) -> FileStamp:
    return status.st_ctime_ns, status.st_mtime_ns, status.st_ino, status.st_size


def seconds_until_settled(status: os.stat_result) -> float:
    """Returns for how long a write could still leave a file's times unchanged, since they advance in ticks."""
    changed = status.st_ctime_ns
    tick = _TICK_NS if changed % 1_000_000_000 else _COARSE_TICK_NS
    return max(0, min(tick, changed + tick - time.time_ns())) / 1e9


class DigestLog:
    """The remembered digests, in a file to which all of a store's processes append. Damage only costs time."""

    def __init__(self, path: bytes) -> None:
        self._path = path
        self._records: dict[bytes, bytes] = {}
        self._offset = -1
        self._unwritten: list[bytes] = []

    def get(self, key: bytes, reload_on_miss: bool) -> bytes | None:
        """Returns a digest. With `reload_on_miss`, it also finds one that another process has just added."""
        if self._offset < 0 or (reload_on_miss and key not in self._records):
            self._load()
        record = self._records.get(key)
        if record and zlib.crc32(record[:-4]).to_bytes(4) == record[-4:]:
            return record[_KEY.size : -4]
        return None

    def add(self, key: bytes, digest: bytes) -> None:
        if len(self._records) > 2 * _MAX_RECORDS:
            self._records.clear()
        record = self._records[key] = key + digest + zlib.crc32(key + digest).to_bytes(4)
        if self._path:
            self._unwritten.append(record)

    def flush(self) -> None:
        unwritten, self._unwritten = self._unwritten, []
        with contextlib.suppress(OSError):
            if unwritten:
                with open(self._path, "ab", buffering=0) as file:
                    file.write(bytes(-file.tell() % _RECORD_BYTES) + b"".join(unwritten))

    def _load(self) -> None:
        self._offset = max(0, self._offset)
        with contextlib.suppress(OSError), open(self._path, "rb") as file:
            file.seek(self._offset)
            data = file.read()
            end = len(data) - len(data) % _RECORD_BYTES
            self._offset += end
            self._records |= {
                data[at : at + _KEY.size]: data[at : at + _RECORD_BYTES] for at in range(0, end, _RECORD_BYTES)
            }
            if end > _MAX_RECORDS * _RECORD_BYTES:
                self._offset = _MAX_RECORDS // 2 * _RECORD_BYTES
                write_atomically(self._path, data[end - self._offset : end])


class DigestCache:
    """The digests of files and folders. A file is read again only if it has changed, or was too fresh to tell."""

    def __init__(
        self, is_interrupted: Callable[[], object], files: InputFileSystem = THIS_HOST, folder: bytes = b""
    ) -> None:
        """With a `folder`, the digests last beyond this process."""
        self._is_interrupted = is_interrupted
        self.files = files
        self.log = DigestLog(folder and os.path.join(folder, LOG_NAME))

    def digest(self, path: bytes, stamps: dict[bytes, FileStamp]) -> bytes:
        """Returns the digest of a file or folder, and adds each file that it covers to `stamps`."""
        if type(path) is FolderAlias:
            return hashlib.sha256(os.path.relpath(path.first, path)).digest()
        try:
            status = self.files.stat(path)
            if stat.S_ISDIR(status.st_mode):
                return self._folder_digest(path, stamps)
            if stat.S_ISREG(status.st_mode):
                stamps[path] = stamp_of(status)
            return self.digest_with(path, status)
        except (FileNotFoundError, NotADirectoryError):
            return ABSENT
        except OSError as error:
            raise Uncacheable(f"cannot read {describe_error(error) if error.filename else to_text(path)}") from None

    def digest_with(self, path: bytes, status: os.stat_result) -> bytes:
        """Returns the digest of a path that is not a folder, given its status."""
        if stat.S_ISREG(status.st_mode):
            return (b"x" if status.st_mode & stat.S_IXUSR else b"-") + self.file_digest(path, status)
        if path == os.devnull.encode():
            return b"empty"
        raise Uncacheable(f"{to_text(path)} is no plain file")

    def begin_input(self) -> None:
        """Is called before each entry of a task's `inputs`, for a subclass that limits its work on one."""

    def file_digest(self, path: bytes, status: os.stat_result) -> bytes:
        """Returns the SHA-256 of a plain file."""
        return self.known_digest(path, status) or self.read_digest(path, status)

    def known_digest(self, path: bytes, status: os.stat_result) -> bytes | None:
        if self.files is not THIS_HOST:
            return self.files.known_digest(path)
        return self.log.get(_key(path, status), reload_on_miss=status.st_size > _LARGE_FILE)

    def read_digest(self, path: bytes, status: os.stat_result) -> bytes:
        is_settled = not seconds_until_settled(status)
        digest = hashlib.sha256()
        left = status.st_size
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            while chunk := os.read(fd, min(_CHUNK, left) if left > 0 else _LARGE_FILE):
                digest.update(chunk)
                left -= len(chunk)
                if left == 0:
                    break
                check_not_stopped()
                if self._is_interrupted():
                    raise Uncacheable("reading its files was interrupted")
        finally:
            os.close(fd)
        if is_settled:
            self.log.add(_key(path, status), digest.digest())
            if status.st_size > _LARGE_FILE:
                self.log.flush()
        return digest.digest()

    def contains(self, path: bytes, text: bytes) -> bool:
        """Says whether a file has a text in it. The answer is remembered as a digest is."""
        status = os.stat(path)
        key = _key(path + b"\0" + text, status)
        if known := self.log.get(key, reload_on_miss=False):
            return any(known)
        is_settled = not seconds_until_settled(status)
        with open(path, "rb") as file:
            is_found = stream_contains(file, text)
        if is_settled:
            self.log.add(key, is_found.to_bytes(_DIGEST_BYTES))
        return is_found

    def _folder_digest(self, top: bytes, stamps: dict[bytes, FileStamp]) -> bytes:
        digest = hashlib.sha256(b"d")
        start = len(os.path.join(top, b""))
        for folder in self.files.input_folders(top):
            if folder.same_as:
                digest.update(b"%s\0=%s\0" % (folder.path[start:], folder.same_as[start:]))
            for entry in folder.entries:
                check_not_stopped()
                path = folder.path + entry.name
                is_folder = entry.is_folder or (entry.is_link and stat.S_ISDIR(self.files.mode(path)))
                inner = b"d" if is_folder else self.digest(path, stamps)
                digest.update(b"%s\0%s\0" % (path[start:], inner.hex().encode()))
        return digest.digest()


def _key(path: bytes, status: os.stat_result) -> bytes:
    modified = status.st_mtime_ns % (1 << 63)  # a program may have set any time
    return _KEY.pack(status.st_ctime_ns, modified, status.st_ino, status.st_size, zlib.crc32(path))
