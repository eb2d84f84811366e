"""The state of a path as a Read has it, and the check whether reads still hold."""

import contextlib
import hashlib
import os
import re
import stat
from collections.abc import Collection, Iterable

from covey.files.digests import DigestCache
from covey.files.inputs import NEVER_INPUTS, is_in_store
from covey.model.reads import ABSENT, Aspect, Read, ReadSet
from covey.system.walk import NOT_THERE, FolderEntry

UNREADABLE = b"?"
FOLDER = b"d"
MAX_CHANGES = 6
"""How many changed paths are worth finding, for a message."""
_STATE_DIGEST_BYTES = 16
_TOOL_CACHES = (
    rb"__pycache__|\.hypothesis|\.lit_test_times\.txt|\.ninja_log[.\w]*|pytest-cache-files-\w+|\.covey-probe-[^/]*"
)
_IGNORED_NAME = re.compile(_TOOL_CACHES + rb"|\.pytest_cache|\.covey")
IGNORED_PATH = re.compile(
    rb"/(?:%s|Testing/Temporary)(?:/|\Z)" % _TOOL_CACHES
    + rb"|/\.pytest_cache(?:/v(?:/cache(?:/lastfailed|/nodeids|/stepwise)?)?"
    + rb"|/README\.md|/\.gitignore|/CACHEDIR\.TAG)?\Z"
    + rb"|/\.covey\Z"
)
"""What tools keep only for their own speed or records, and so no result depends on."""


def presence_state(path: bytes, status: os.stat_result | None, checkout: bytes) -> bytes:
    """Returns the state of a path with this status, without its content. Raises OSError."""
    if status is None:
        return ABSENT
    mode = status.st_mode
    if stat.S_ISLNK(mode):
        return b"l" + os.readlink(path).replace(checkout + b"/", b"\0")
    if stat.S_ISDIR(mode):
        return FOLDER + mode.to_bytes(2)
    return (b"f" if stat.S_ISREG(mode) else b"o") + mode.to_bytes(2)


def content_state(path: bytes, status: os.stat_result, digests: DigestCache) -> bytes:
    """Returns the state of a plain file with its content."""
    try:
        digest = digests.file_digest(path, status)[:_STATE_DIGEST_BYTES]
    except OSError:
        digest = UNREADABLE + b"%d %d" % (status.st_size, status.st_mtime_ns)
    return b"f" + status.st_mode.to_bytes(2) + digest


def counted_entries(entries: Iterable[FolderEntry], own_names: Collection[bytes] = ()) -> list[FolderEntry]:
    return [each for each in entries if each.name not in own_names and not _IGNORED_NAME.fullmatch(each.name)]


def names_state(entries: Iterable[FolderEntry], own_names: Collection[bytes]) -> bytes:
    counted = counted_entries(entries, set(own_names))
    text = b"/".join([b"%d%d%s" % (entry.is_folder, entry.is_link, entry.name) for entry in counted])
    return hashlib.sha256(text).digest()[:_STATE_DIGEST_BYTES]


def as_shipped(folder: bytes, entries: Iterable[FolderEntry], digests: DigestCache) -> list[FolderEntry]:
    """Returns a folder's entries as a worker gets them: with links followed."""
    mode = digests.files.mode
    return [
        FolderEntry(
            each.name, each.is_folder or (each.is_link and stat.S_ISDIR(mode(folder + b"/" + each.name))), False
        )
        for each in entries
        if each.name not in NEVER_INPUTS
    ]


class ReadChecker:
    """Checks whether recorded reads still hold. With `is_shipped`, the task read copies of the checkout's files."""

    def __init__(self, digests: DigestCache, checkout: bytes, is_shipped: bool) -> None:
        self._digests = digests
        self._checkout = checkout
        self._is_shipped = is_shipped

    def changes(self, read_set: ReadSet) -> list[bytes]:
        """Returns the first few paths that have changed, of the set's own reads."""
        changed: list[bytes] = []
        has_moved = read_set.checkout and read_set.checkout != self._checkout
        is_absolute = read_set.is_absolute
        is_copy = self._is_shipped and not is_absolute
        for read in read_set.reads:
            path = read.path if is_absolute else self._checkout + b"/" + read.path
            if self._state(path, read, is_copy) != read.state:
                changed.append(path)
            elif has_moved and not is_copy:
                if self._mentions_checkout(path, read, read_set.checkout):  # as an rpath or a .pth file may
                    changed.append(b"the checkout that %s names" % read.path)
                elif is_absolute:
                    changed += self._changes_beside(read, read_set.checkout)
        return changed[:MAX_CHANGES]

    def _mentions_checkout(self, path: bytes, read: Read, old_checkout: bytes) -> bool:
        """Says whether the task read a file's content, and that contains the old checkout's path."""
        try:
            is_read = read.aspect is Aspect.CONTENT and read.state.startswith(b"f")
            return is_read and self._digests.contains(path, old_checkout)
        except OSError:
            return True

    def _changes_beside(self, read: Read, old_checkout: bytes) -> list[bytes]:
        """Checks a read outside a checkout that has moved, in case the task reached the path by going up from it.

        It returns the path that the task would now reach that way, if that is in another state.
        """
        common = os.path.commonpath([read.path, old_checkout])
        rest = os.path.relpath(read.path, common)
        is_file = read.state.startswith(b"f")
        if is_file and common not in (b"/", os.environb.get(b"HOME")):
            moved = os.path.normpath(os.path.join(self._checkout, os.path.relpath(read.path, old_checkout)))
            if self._state(moved, read) != read.state:
                return [moved]
        folder = self._checkout
        while folder != b"/" and (is_file or read.state == ABSENT):
            folder = os.path.dirname(folder)
            other = os.path.join(folder, rest)
            if os.access(other, os.F_OK) and self._state(other, read) != read.state:
                return [other]
        return []

    def _state(self, path: bytes, read: Read, is_copy: bool = False) -> bytes:
        files = self._digests.files
        try:
            if read.aspect is Aspect.NAMES:
                entries = []
                with contextlib.suppress(FileNotFoundError):  # the task may have made it; else another read tells
                    entries = files.entries(path)
                return names_state(as_shipped(path, entries, self._digests) if is_copy else entries, read.own_names)
            if is_copy and is_in_store(read.path):  # that is never shipped
                return ABSENT
            if is_copy and read.state.startswith(b"l"):  # the worker's link must still lead where the path does
                there = os.path.join(os.path.dirname(path), read.state[1:])
                is_same = files.real_path(path) == files.real_path(there) or not (files.mode(path) or files.mode(there))
                return read.state if is_same else UNREADABLE
            status = files.stat(path) if is_copy else os.lstat(path)
            if read.aspect is Aspect.CONTENT and stat.S_ISREG(status.st_mode):
                return content_state(path, status, self._digests)
            return FOLDER if is_copy and stat.S_ISDIR(status.st_mode) else presence_state(path, status, self._checkout)
        except OSError as error:
            return ABSENT if error.errno in NOT_THERE else UNREADABLE
