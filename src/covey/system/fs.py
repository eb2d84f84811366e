"""Operations on files and folders that take more care than the standard library's: removing, writing and locking."""

import contextlib
import errno
import fcntl
import os
import stat
from collections.abc import Iterator
from typing import IO

from msgspec import Struct

_FOLDER_ONLY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_MOUNTED = "something is mounted there, so it is left as it is; unmount it"
_BLOCK = 1 << 16
_ZEROS = bytes(_BLOCK)


def make_folder(prefix: bytes, kind: str) -> bytes:
    """Makes a private folder whose path is the prefix, the kind and a random ending."""
    folder = b"%s%s-%s" % (prefix, kind.encode(), os.urandom(4).hex().encode())
    os.mkdir(folder, 0o700)
    return folder


@contextlib.contextmanager
def temporary_folder(prefix: str) -> Iterator[str]:
    """Yields a folder that tasks may write in. tempfile's own removal would enter what they have mounted."""
    import tempfile

    folder = tempfile.mkdtemp(prefix=prefix)
    try:
        yield folder
    finally:
        remove_tree(os.fsencode(folder))


def remove_tree(folder: bytes) -> None:
    """Removes a folder or file, also one that a task made read-only. It never follows a link or enters a mount.

    It removes all that it can, and then raises an OSError for the first thing that stayed.
    """
    try:
        os.rmdir(folder)
    except FileNotFoundError:
        pass
    except OSError:
        if os.path.lexists(folder):
            _TreeRemoval(os.fsencode(folder)).run()


class _OpenFolder(Struct):
    """A folder that is being emptied."""

    name: bytes
    identity: tuple[int, int]
    remaining: list[bytes]


class _TreeRemoval:
    """The removal of one tree. It holds only the current folder open, so no tree is too deep for it.

    Unlike `walk` it uses no paths, since a folder that became a link meanwhile would lead those out of the tree.
    """

    def __init__(self, top: bytes) -> None:
        self._parent, self._name = os.path.split(top.rstrip(b"/"))
        self._levels: list[_OpenFolder] = []
        self._failure: OSError | None = None
        self._fd = -1

    def run(self) -> None:
        # On Linux this opens a folder that may be entered but not listed, as some systems' /tmp is.
        self._fd = os.open(self._parent or b".", getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY)
        outside = os.dup(self._fd)
        try:
            self._remove_entry(self._name)
            while self._levels:
                if self._levels[-1].remaining:
                    self._remove_entry(self._levels[-1].remaining.pop())
                else:
                    self._leave(outside)
        finally:
            os.close(self._fd)
            os.close(outside)
        if self._failure:
            raise self._failure

    def _remove_entry(self, name: bytes) -> None:
        """Removes the entry, or enters it if it is a folder with something in it."""
        try:
            if stat.S_ISDIR(os.lstat(name, dir_fd=self._fd).st_mode):
                self._remove_folder(name)
            else:
                os.unlink(name, dir_fd=self._fd)
        except OSError as error:
            self._record_error(name, error)

    def _remove_folder(self, name: bytes) -> None:
        try:
            os.rmdir(name, dir_fd=self._fd)
        except OSError as error:
            if error.errno == errno.EBUSY:
                raise
            self._enter(name, may_change_mode=error.errno in (errno.ENOTEMPTY, errno.EEXIST))

    def _enter(self, name: bytes, may_change_mode: bool) -> None:
        if may_change_mode and not os.access(name, os.R_OK | os.X_OK, dir_fd=self._fd):
            os.chmod(name, stat.S_IRWXU, dir_fd=self._fd)
        inner = os.open(name, _FOLDER_ONLY, dir_fd=self._fd)
        try:
            if _is_another_mount(inner, self._fd):
                raise OSError(errno.EBUSY, _MOUNTED)
            status = os.fstat(inner)
            if status.st_mode & stat.S_IRWXU != stat.S_IRWXU:
                with contextlib.suppress(PermissionError):  # another user's may be writable all the same
                    os.fchmod(inner, stat.S_IRWXU)
            names = [os.fsencode(each) for each in os.listdir(inner)]
        except BaseException:
            os.close(inner)
            raise
        self._levels.append(_OpenFolder(name, (status.st_dev, status.st_ino), names))
        self._move_to(inner)

    def _leave(self, outside: int) -> None:
        name = self._levels.pop().name
        if self._levels:
            self._move_to(os.open(b"..", _FOLDER_ONLY, dir_fd=self._fd))
            status = os.fstat(self._fd)
            if (status.st_dev, status.st_ino) != self._levels[-1].identity:
                raise OSError(errno.ESTALE, "it was moved while it was being removed", self._path(name))
        else:
            self._move_to(os.dup(outside))
        try:
            os.rmdir(name, dir_fd=self._fd)
        except OSError as error:
            self._record_error(name, error)

    def _move_to(self, fd: int) -> None:
        before = self._fd
        self._fd = fd
        os.close(before)

    def _record_error(self, name: bytes, error: OSError) -> None:
        """Remembers the first error, to be raised at the end."""
        if not self._failure and error.errno != errno.ENOENT:
            is_mounted = error.errno == errno.EBUSY and not name.startswith(b".nfs")
            self._failure = OSError(error.errno, _MOUNTED if is_mounted else error.strerror, self._path(name))

    def _path(self, name: bytes) -> str:
        return os.fsdecode(os.path.join(self._parent, *(level.name for level in self._levels), name))


def _is_another_mount(inner: int, outer: int) -> bool:
    """Says whether two open folders are on different mounts, also where both show one filesystem."""
    if os.fstat(inner).st_dev != os.fstat(outer).st_dev:
        return True
    # Linux refuses a rename between two mounts before it looks for the name, and this name is nowhere.
    absent = b"covey-" + os.urandom(16).hex().encode()
    try:
        os.rename(absent, absent, src_dir_fd=inner, dst_dir_fd=outer)
    except OSError as error:
        return error.errno == errno.EXDEV
    return False


def write_sparsely(file: IO[bytes], data: bytes) -> None:
    """Appends the data, leaving holes for long runs of zeros, such as a disk image has."""
    view = memoryview(data)
    ends_in_hole = False
    for start in range(0, len(data), _BLOCK):
        ends_in_hole = data.startswith(_ZEROS, start)
        if ends_in_hole:
            file.seek(_BLOCK, os.SEEK_CUR)
        else:
            file.write(view[start : start + _BLOCK])
    if ends_in_hole:
        file.truncate()


def copy_sparsely(source: IO[bytes], target: IO[bytes]) -> None:
    while chunk := source.read(16 * _BLOCK):
        write_sparsely(target, chunk)


def write_atomically(path: str | bytes, data: bytes, mode: int = 0o666, *, keep_mode: bool = False) -> None:
    """Replaces the file with one that has the data, so that a reader sees all of it or none. Raises OSError.

    The umask applies to `mode`. With `keep_mode`, a file that exists keeps the mode that it has.
    """
    partial = os.path.join(os.path.dirname(os.fsencode(path)), b".covey-partial-" + os.urandom(8).hex().encode())
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(data)
            if keep_mode and os.path.exists(path):
                os.fchmod(file.fileno(), os.stat(path).st_mode & 0o777)
        os.rename(partial, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(partial)
        raise


def try_lock(file: int | IO[bytes], *, shared: bool = False) -> bool:
    """Takes the file's lock if that needs no waiting, and says whether it did. The lock ends with the descriptor."""
    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def stream_contains(file: IO[bytes], text: bytes) -> bool:
    tail = b""
    while chunk := file.read(1 << 20):
        if text in tail + chunk:
            return True
        tail = chunk[-len(text) :]
    return False
