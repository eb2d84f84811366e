"""The one way through a tree of folders, for globs, inputs, {out} and copies."""

import contextlib
import errno
import os
import stat
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar

from msgspec import Struct

MOST_DEPTH = 200
NOT_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
"""The errors that mean that a path leads to nothing, and not that it cannot be read."""

OnError = Callable[[OSError], object]

_must_stop: ContextVar[Callable[[], object]] = ContextVar("must_stop", default=bool)


class WalkStopped(Exception):
    """A walk was given up, since its run has been asked to stop."""


class Entry(Struct, order=True, gc=False):
    """A name in a folder. A link never counts as a folder."""

    name: bytes
    is_folder: bool
    is_link: bool


class Folder(Struct):
    """A folder that a walk has come to."""

    path: bytes
    """It ends with a slash."""
    entries: list[Entry]
    """They are sorted. The walk does not enter those that are taken out of the list."""
    same_as: bytes = b""
    """The path by which the walk came here before, if it did. Then there are no entries."""


class FileSystem:
    """The files of this host, as a walk sees them. A subclass may stand for other files."""

    def entries(self, folder: bytes) -> list[Entry]:
        with os.scandir(folder) as found:
            return sorted(Entry(each.name, each.is_dir(follow_symlinks=False), each.is_symlink()) for each in found)

    def stat(self, path: bytes) -> os.stat_result:
        return os.stat(path)

    def lstat(self, path: bytes) -> os.stat_result:
        return os.lstat(path)

    def real_path(self, path: bytes) -> bytes:
        return os.path.realpath(path)


LOCAL_FILES = FileSystem()


def fail(error: OSError) -> None:
    raise error


def pass_over(error: OSError) -> None:
    """This is the `on_error` of a walk that only guesses, so that nothing depends on its being complete."""


@contextlib.contextmanager
def stopped_when(must_stop: Callable[[], object]) -> Iterator[None]:
    """Makes this thread's walks raise WalkStopped once `must_stop` holds. It is for where signals raise nothing."""
    token = _must_stop.set(must_stop)
    try:
        yield
    finally:
        _must_stop.reset(token)


def check_not_stopped() -> None:
    if _must_stop.get()():
        raise WalkStopped


def walk(
    tops: Sequence[bytes], *, follow_links: bool = False, on_error: OnError = fail, files: FileSystem = LOCAL_FILES
) -> Iterator[Folder]:
    """Yields the tops and the folders below them, each before those in it.

    A folder is read once. Links are followed only when no other folder is left, so a folder goes by a path without
    links if it has one. `on_error` gets each folder that cannot be read or is too deep, and the walk goes on if it
    returns.
    """
    # A folder is known by its real path, since some network filesystems give two folders one inode number.
    first_paths: dict[bytes, bytes] = {}
    plain: deque[tuple[bytes, bytes, int]] = deque()
    linked: deque[tuple[bytes, int]] = deque()
    paths = [os.path.join(top, b"") for top in tops]
    common = paths[0] if paths else b""
    for path in paths:
        while not path.startswith(common):
            common = common[: common.rfind(b"/", 0, -1) + 1]
    real_common = _real_folder(common, files) if follow_links else common
    for path in paths:
        real = real_common + path[len(common) :]
        if follow_links and path != common and _real_folder(path, files) != real:
            linked.append((path, 0))
        else:
            plain.append((path, real, 0))

    while plain or linked:
        check_not_stopped()
        if plain:
            path, real, depth = plain.popleft()
        else:
            path, depth = linked.popleft()
            real = _real_folder(path, files)
        if follow_links:
            if real in first_paths:
                yield Folder(path, [], first_paths[real])
                continue
            first_paths[real] = path
        if depth > MOST_DEPTH:
            on_error(
                OSError(errno.ENAMETOOLONG, f"it is more than {MOST_DEPTH} folders deep, which is the limit", path)
            )
            continue
        folder = Folder(path, read_folder(path, on_error, files))
        yield folder
        for entry in folder.entries:
            if entry.is_folder:
                plain.append((path + entry.name + b"/", real + entry.name + b"/", depth + 1))
            elif follow_links and entry.is_link and is_folder(path + entry.name, on_error, files):
                linked.append((path + entry.name + b"/", depth + 1))


def read_folder(path: bytes, on_error: OnError, files: FileSystem) -> list[Entry]:
    """Returns its entries, which are none if it has gone."""
    try:
        return files.entries(path)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR):
            on_error(error)
        return []


def is_folder(path: bytes, on_error: OnError, files: FileSystem) -> bool:
    """Says whether the path leads to a folder, also by way of a link."""
    try:
        return stat.S_ISDIR(files.stat(path).st_mode)
    except OSError as error:
        # The system follows only so many links in one path, so a long chain of them looks like a loop.
        is_cut_off = error.errno == errno.ELOOP and _is_folder_beyond_links(path, files)
        if is_cut_off or error.errno not in NOT_THERE:
            on_error(error)
        return False


def _is_folder_beyond_links(path: bytes, files: FileSystem) -> bool:
    try:
        return stat.S_ISDIR(files.stat(files.real_path(path)).st_mode)
    except OSError:
        return False


def _real_folder(path: bytes, files: FileSystem) -> bytes:
    return os.path.join(files.real_path(path), b"")


def describe(error: OSError, below: bytes = b"") -> str:
    """Returns `PATH: WHY` for what a walk could not read. The path is relative to `below`, and cut if it is long."""
    path = os.fsencode(error.filename or b"")
    if below:
        path = path.removeprefix(os.path.join(below, b""))
    text = os.fsdecode(path.rstrip(b"/") or path or b".")
    if len(text) > 200:
        text = f"{text[:120]}...{text[-40:]}"
    return f"{text}: {error.strerror}"
