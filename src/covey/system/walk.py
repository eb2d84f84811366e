"""The one way to traverse a tree of folders, and the globs that are built on it."""

import contextlib
import errno
import fnmatch
import os
import re
import stat
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar

from msgspec import Struct

MAX_DEPTH = 200
NOT_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
"""The errors that mean that a path leads to nothing, and not that it cannot be read."""

OnError = Callable[[OSError], object]

_must_stop: ContextVar[Callable[[], object]] = ContextVar("must_stop", default=lambda: False)


class WalkStopped(Exception):
    """Raised by a walk when its run has been asked to stop."""


class FolderEntry(Struct, order=True, gc=False):
    """A name in a folder. A link never counts as a folder."""

    name: bytes
    is_folder: bool
    is_link: bool


class VisitedFolder(Struct):
    """A folder that a walk has come to."""

    path: bytes
    """Its path, which ends with a slash."""
    entries: list[FolderEntry]
    """Its entries, sorted. The walk does not enter those that the caller takes out of the list."""
    same_as: bytes = b""
    """The path by which the walk came here before, if it did. Then there are no entries."""


class FileSystem:
    """The files of this host, as a walk sees them. A subclass may stand for other files."""

    def entries(self, folder: bytes) -> list[FolderEntry]:
        with os.scandir(folder) as found:
            return sorted(
                FolderEntry(each.name, each.is_dir(follow_symlinks=False), each.is_symlink()) for each in found
            )

    def stat(self, path: bytes) -> os.stat_result:
        return os.stat(path)

    def lstat(self, path: bytes) -> os.stat_result:
        return os.lstat(path)

    def real_path(self, path: bytes) -> bytes:
        return os.path.realpath(path)


LOCAL_FILES = FileSystem()


def raise_error(error: OSError) -> None:
    raise error


def ignore_error(error: OSError) -> None:
    """Ignores an error, for a walk that only guesses, so that nothing depends on its being complete."""


class StoppableWalks:
    """A context in which this thread's walks raise WalkStopped once `must_stop` returns true.

    It is for code whose signal handlers only set a flag, and so would not interrupt a long walk.
    """

    def __init__(self, must_stop: Callable[[], object]) -> None:
        self._must_stop = must_stop

    def __enter__(self) -> None:
        self._token = _must_stop.set(self._must_stop)

    def __exit__(self, *_: object) -> None:
        _must_stop.reset(self._token)


def check_not_stopped() -> None:
    if _must_stop.get()():
        raise WalkStopped


def walk(
    tops: Sequence[bytes],
    *,
    follow_links: bool = False,
    on_error: OnError = raise_error,
    files: FileSystem = LOCAL_FILES,
) -> Iterator[VisitedFolder]:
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
                yield VisitedFolder(path, [], first_paths[real])
                continue
            first_paths[real] = path
        if depth > MAX_DEPTH:
            on_error(OSError(errno.ENAMETOOLONG, f"it is more than {MAX_DEPTH} folders deep, which is the limit", path))
            continue
        folder = VisitedFolder(path, _read_folder(path, on_error, files))
        yield folder
        for entry in folder.entries:
            if entry.is_folder:
                plain.append((path + entry.name + b"/", real + entry.name + b"/", depth + 1))
            elif follow_links and entry.is_link and is_folder(path + entry.name, on_error, files):
                linked.append((path + entry.name + b"/", depth + 1))


def disk_use(folder: str) -> int:
    """Returns the bytes that a tree takes on the disk, without SQLite's logs, which mostly repeat their databases."""
    total = 0
    for each in walk([os.fsencode(folder)], on_error=ignore_error):
        for entry in (entry for entry in each.entries if not entry.name.endswith(b".sqlite-wal")):
            with contextlib.suppress(OSError):
                total += os.lstat(each.path + entry.name).st_blocks * 512
    return total


def _read_folder(path: bytes, on_error: OnError, files: FileSystem) -> list[FolderEntry]:
    """Returns a folder's entries, which are none if it has gone."""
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


def describe_error(error: OSError, below: bytes = b"") -> str:
    """Returns `PATH: WHY` for what a walk could not read. The path is relative to `below`, and cut if it is long."""
    path = os.fsencode(error.filename or b"")
    if below:
        path = path.removeprefix(os.path.join(below, b""))
    text = os.fsdecode(path.rstrip(b"/") or path or b".")
    if len(text) > 200:
        text = f"{text[:120]}...{text[-40:]}"
    return f"{text}: {error.strerror}"


_WILDCARD = re.compile(rb"[*?[]")


class GlobMatches(Struct):
    """What a glob has found."""

    paths: list[bytes]
    """The matches, sorted, and relative if the pattern is."""
    aliases: dict[bytes, bytes] = {}
    """The folders that `**` did not enter a second time, each with the path by which it did enter."""


def glob_escape(word: bytes) -> bytes:
    return word.replace(b"[", b"[[]").replace(b"*", b"[*]").replace(b"?", b"[?]")


def has_wildcard(pattern: bytes) -> bool:
    return bool(_WILDCARD.search(pattern))


def glob(
    pattern: bytes, root: bytes = b".", *, on_error: OnError = raise_error, files: FileSystem = LOCAL_FILES
) -> GlobMatches:
    """Matches as a shell does, but `**` enters a folder once, however many links lead to it.

    A relative pattern begins in `root`. What might hold a match and cannot be read goes to `on_error`, and by default
    is raised as an OSError.
    """
    base = b"" if pattern.startswith(b"/") else os.path.join(root, b"")
    search = _GlobSearch(on_error, files)
    if wildcard := _WILDCARD.search(pattern):
        start, name = os.path.split(pattern[: wildcard.start()])
        found = search.matches(base + os.path.join(start, b""), name + pattern[wildcard.start() :])
    else:
        found = [base + pattern] if pattern and search.exists(base + pattern) else []
    paths = sorted({path[len(base) :] for path in found} - {b""})
    aliases = {alias[len(base) :]: first[len(base) :] for alias, first in search.aliases.items()}
    return GlobMatches(paths, aliases)


class _GlobSearch:
    """The search for one glob, a part of its pattern at a time. A folder's path ends with a slash."""

    def __init__(self, on_error: OnError, files: FileSystem) -> None:
        self._on_error = on_error
        self._files = files
        self._entries: dict[bytes, list[FolderEntry]] = {}
        self.aliases: dict[bytes, bytes] = {}

    def matches(self, start: bytes, pattern: bytes) -> list[bytes]:
        *inner, last = pattern.split(b"/")
        folders = [start] if is_folder(start, self._on_error, self._files) else []
        for part in filter(None, inner):
            folders = self._all_below(folders) if part == b"**" else list(self._folders_named(part, folders))
        if not last:
            return folders
        if last == b"**":
            return folders + [path for path, _ in self._named(b"*", self._all_below(folders))]
        if has_wildcard(last):
            return [path for path, _ in self._named(last, folders)]
        return [folder + last for folder in folders if self.exists(folder + last)]

    def exists(self, path: bytes) -> bool:
        check_not_stopped()
        try:
            self._files.lstat(path)
        except OSError as error:
            if error.errno not in NOT_THERE:
                self._on_error(error)
            return False
        return True

    def _all_below(self, tops: list[bytes]) -> list[bytes]:
        found = []
        for folder in walk(tops, follow_links=True, on_error=self._on_error, files=self._files):
            if not folder.same_as:
                found.append(folder.path)
                self._entries[folder.path] = folder.entries
                folder.entries = [entry for entry in folder.entries if not entry.name.startswith(b".")]
            elif folder.same_as != folder.path:
                self.aliases[folder.path] = folder.same_as
        return found

    def _folders_named(self, part: bytes, folders: list[bytes]) -> Iterator[bytes]:
        if has_wildcard(part):
            for path, entry in self._named(part, folders):
                if entry.is_folder or (entry.is_link and is_folder(path, self._on_error, self._files)):
                    yield path + b"/"
        else:
            for folder in folders:
                check_not_stopped()
                if is_folder(folder + part, self._on_error, self._files):
                    yield folder + part + b"/"

    def _named(self, part: bytes, folders: list[bytes]) -> Iterator[tuple[bytes, FolderEntry]]:
        # As text, so that ? stands for a character and not for a byte.
        matches = re.compile(fnmatch.translate(os.fsdecode(part))).match
        takes_hidden = part.startswith(b".")
        for folder in folders:
            check_not_stopped()
            entries = self._entries.get(folder)
            if entries is None:
                entries = _read_folder(folder, self._on_error, self._files)
            for entry in entries:
                if (takes_hidden or not entry.name.startswith(b".")) and matches(os.fsdecode(entry.name)):
                    yield folder + entry.name, entry
