"""The blob store: files by their SHA-256, below a store's folder. Slots and transfers write them."""

import contextlib
import os
import re
import stat
import time
from collections.abc import Iterator
from typing import IO

from covey.model.attempt import FileEntry
from covey.model.errors import RunError
from covey.model.text import escape_surrogates, to_text
from covey.system.fs import stream_contains, write_sparsely
from covey.system.walk import check_not_stopped, ignore_error, walk

_MILLISECOND_NS = 1_000_000
_STAND_IN_MARK_NS = 577_000  # how the time of a stand-in ends; other shipped files have whole milliseconds
_COARSE_STAND_IN_TIME_NS = 400_000_002 * 10**9  # its time on a filesystem that drops that mark
_CHUNK = 1 << 20


class DamagedStore(RunError):
    """Raised when something in a store is not what was put there."""


def damaged_content(place: str, digest: str, problem: str) -> DamagedStore:
    fix = "a new run of the task that made it mends that"
    return DamagedStore(
        escape_surrogates(f"the store in {place} is damaged: the output or file {digest[:12]} {problem}; {fix}")
    )


def verify_content(data: bytes, digest: str, place: str) -> bytes:
    """Returns the data if it has this hash, and raises DamagedStore if not."""
    import hashlib

    if hashlib.sha256(data).hexdigest() != digest:
        raise damaged_content(place, digest, "does not match its hash")
    return data


def is_digest(text: str) -> bool:
    return bool(re.fullmatch("[0-9a-f]{64}", text))


def blob_path(store: bytes, digest: str) -> bytes:
    return b"%s/files/%s/%s" % (store, digest[:2].encode(), digest[2:].encode())


def store_folder(folder: bytes, store: bytes, notes: list[str]) -> list[FileEntry]:
    """Stores what is below the folder, and returns its entries. Links are recorded and never followed."""
    kept: list[FileEntry] = []
    if os.path.islink(folder) or not os.path.isdir(folder):
        return kept
    _make_readable(folder, os.R_OK | os.X_OK)
    for each in walk([folder]):
        for entry in each.entries:
            source = each.path + entry.name
            path = source[len(folder) + 1 :]
            mode = os.lstat(source).st_mode
            if stat.S_ISDIR(mode):
                _make_readable(source, os.R_OK | os.X_OK)
                kept.append(FileEntry(path, mode))
            elif stat.S_ISLNK(mode):
                kept.append(FileEntry(path, mode, link=os.readlink(source)))
            elif stat.S_ISREG(mode):
                _make_readable(source, os.R_OK)
                size, digest = _store_file(source, store)
                kept.append(FileEntry(path, mode, size, digest))
            else:
                notes.append(escape_surrogates(f"did not keep {{out}}/{to_text(path)}, which is no plain file"))
    return kept


def _make_readable(path: bytes, rights: int) -> None:
    if not os.access(path, rights):
        os.chmod(path, os.stat(path).st_mode | rights << 6)  # the owner's bits


def _store_file(source: bytes, store: bytes) -> tuple[int, str]:
    """Returns the size and digest of a stored copy. A link would not do, since the file may change later."""
    with open(source, "rb") as reader, contextlib.closing(BlobWriter(store)) as copy:
        while chunk := reader.read(_CHUNK):
            copy.write(chunk)
        copy.commit()
        return copy.size, copy.digest()


class BlobWriter:
    """A blob that is being written. It gets its name only at `commit`, when it is whole and on the disk."""

    def __init__(self, store: bytes) -> None:
        import hashlib

        os.makedirs(store + b"/files", exist_ok=True)
        self._store = store
        self._hash = hashlib.sha256()
        self.size = 0
        self._path = b"%s/files/partial-%s" % (store, os.urandom(8).hex().encode())
        self._file = open(self._path, "xb")  # noqa: SIM115

    def write(self, data: bytes) -> None:
        self._hash.update(data)
        write_sparsely(self._file, data)
        self.size += len(data)

    def digest(self) -> str:
        return self._hash.hexdigest()

    def commit(self) -> None:
        self._file.flush()
        if not is_blob_intact(self._store, self.digest()):
            target = blob_path(self._store, self.digest())
            fd = self._file.fileno()
            os.fchmod(fd, 0o444 & os.fstat(fd).st_mode)
            os.fsync(fd)
            os.makedirs(os.path.dirname(target), exist_ok=True)
            os.rename(self._path, target)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._path)


def has_blob(store: bytes, digest: str, size: int) -> bool:
    """Says whether a blob of this size is there, without reading it."""
    try:
        return os.stat(blob_path(store, digest)).st_size == size
    except OSError:
        return False


def remove_blob(store: bytes, digest: str) -> None:
    """Removes a blob. Use it only for one that has a single user, such as a packed checkpoint."""
    if is_digest(digest):
        with contextlib.suppress(OSError):
            os.unlink(blob_path(store, digest))


def is_blob_intact(store: bytes, digest: str) -> bool:
    """Says whether the file is there and matches its hash."""
    try:
        open_blob(store, digest).close()
    except DamagedStore:
        return False
    return True


def blob_contains(store: bytes, digest: str, text: bytes) -> bool:
    with _open(store, digest) as file:
        return stream_contains(file, text)


def open_blob(store: bytes, digest: str) -> IO[bytes]:
    """Opens a blob once all of it has been found to match its hash. Raises DamagedStore."""
    file = _open(store, digest)
    try:
        for _ in _checked_chunks(file, store, digest):
            check_not_stopped()
        file.seek(0)
    except BaseException:
        file.close()
        raise
    return file


def read_blob(store: bytes, digest: str) -> bytes:
    with _open(store, digest) as file:
        return b"".join(_checked_chunks(file, store, digest))


def copy_blob(store: bytes, digest: str, path: bytes) -> None:
    """Copies a blob to a new file, which must not be used if this raises."""
    with _open(store, digest) as source, open(path, "xb") as target:
        for chunk in _checked_chunks(source, store, digest):
            write_sparsely(target, chunk)


def _open(store: bytes, digest: str) -> IO[bytes]:
    if not is_digest(digest):
        raise damaged_content(to_text(store), ascii(digest), "has a name that is no hash")
    try:
        return open(blob_path(store, digest), "rb")
    except OSError as error:
        raise damaged_content(to_text(store), digest, f"cannot be read ({error.strerror})") from None


def _checked_chunks(file: IO[bytes], store: bytes, digest: str) -> Iterator[bytes]:
    """Yields the file's chunks, and raises DamagedStore after the last if they do not match the hash."""
    import hashlib

    found = hashlib.sha256()
    try:
        while chunk := file.read(_CHUNK):
            found.update(chunk)
            yield chunk
    except OSError as error:
        raise damaged_content(to_text(store), digest, f"cannot be read ({error.strerror})") from None
    if found.hexdigest() != digest:
        raise damaged_content(to_text(store), digest, "does not match its hash")


def restore_entry(file: FileEntry, path: bytes, store: bytes) -> None:
    """Makes the file, folder or link of an entry at `path`. Raises DamagedStore."""
    if stat.S_ISDIR(file.mode):
        os.mkdir(path)
    elif file.digest:
        try:
            copy_blob(store, file.digest, path)
        except DamagedStore:
            if is_digest(file.digest):
                with contextlib.suppress(OSError):
                    remove_if_damaged(store, file.digest)
            raise
        os.chmod(path, stat.S_IMODE(file.mode) & 0o777)
        _set_time(path, file)
    elif stat.S_ISREG(file.mode):
        with open(path, "xb") as stand_in:
            stand_in.truncate(file.size)
        os.chmod(path, stat.S_IMODE(file.mode) & 0o777)
        _set_time(path, file, _STAND_IN_MARK_NS)
        if not is_stand_in(os.lstat(path)):
            os.utime(path, ns=(_COARSE_STAND_IN_TIME_NS, _COARSE_STAND_IN_TIME_NS))
    else:
        os.symlink(file.link, path)


def _set_time(path: bytes, file: FileEntry, mark: int = 0) -> None:
    """Gives a file its own time or else a past one, so that a later write shows however coarse the clock is."""
    modified = (file.modified_ms or int(time.time() - 10) * 1000) * _MILLISECOND_NS + mark
    os.utime(path, ns=(modified, modified))


def is_stand_in(status: os.stat_result) -> bool:
    """Says whether a shipped file has only the name, mode, size and time of the real one."""
    modified = status.st_mtime_ns
    is_marked = modified % _MILLISECOND_NS == _STAND_IN_MARK_NS or modified == _COARSE_STAND_IN_TIME_NS
    return is_marked and stat.S_ISREG(status.st_mode)


def remove_if_damaged(store: bytes, digest: str) -> bool:
    """Removes a blob that does not match its hash, so that it is fetched anew. Says whether it did. Raises OSError."""
    import hashlib

    path = blob_path(store, digest)
    with open(path, "rb") as file:
        is_damaged = hashlib.file_digest(file, "sha256").hexdigest() != digest
    if is_damaged:
        os.unlink(path)
    return is_damaged


def list_blobs(store: str) -> dict[str, str]:
    """Returns the blobs' paths by digest, with the partial files that a crash left, and nothing of the user's."""
    top = os.fsencode(os.path.join(store, "files", ""))
    paths = {}
    for folder in walk([top], on_error=ignore_error):
        for entry in folder.entries:
            path = folder.path + entry.name
            within = path[len(top) :]
            if not entry.is_folder and re.fullmatch(b"[0-9a-f]{2}/[0-9a-f]{62}|partial-[0-9a-f]{16}", within):
                paths[within.replace(b"/", b"").decode()] = os.fsdecode(path)
    return paths
