"""Finds the paths that match a glob."""

import fnmatch
import os
import re
from collections.abc import Iterator

from msgspec import Struct

from covey.runner.walking import (
    LOCAL_FILES,
    NOT_THERE,
    Entry,
    FileSystem,
    OnError,
    check_not_stopped,
    fail,
    is_folder,
    read_folder,
    walk,
)

_WILDCARD = re.compile(rb"[*?[]")


class Matches(Struct):
    """What a glob has found."""

    paths: list[bytes]
    """They are sorted, and relative if the pattern is."""
    aliases: dict[bytes, bytes] = {}
    """The folders that `**` did not enter a second time, each with the path by which it did enter."""


def has_wildcard(pattern: bytes) -> bool:
    return bool(_WILDCARD.search(pattern))


def glob(pattern: bytes, root: bytes = b".", *, on_error: OnError = fail, files: FileSystem = LOCAL_FILES) -> Matches:
    """Matches as a shell does, but `**` enters a folder once, however many links lead to it.

    A relative pattern begins in `root`. What might hold a match and cannot be read goes to `on_error`, and by default
    is raised as an OSError.
    """
    base = b"" if pattern.startswith(b"/") else os.path.join(root, b"")
    search = _Search(on_error, files)
    if wildcard := _WILDCARD.search(pattern):
        start, name = os.path.split(pattern[: wildcard.start()])
        found = search.matches(base + os.path.join(start, b""), name + pattern[wildcard.start() :])
    else:
        found = [base + pattern] if pattern and search.exists(base + pattern) else []
    paths = sorted({path[len(base) :] for path in found} - {b""})
    aliases = {alias[len(base) :]: first[len(base) :] for alias, first in search.aliases.items()}
    return Matches(paths, aliases)


class _Search:
    """One glob's way through the folders, a part of its pattern at a time. A folder's path ends with a slash."""

    def __init__(self, on_error: OnError, files: FileSystem) -> None:
        self._on_error = on_error
        self._files = files
        self._entries: dict[bytes, list[Entry]] = {}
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

    def _named(self, part: bytes, folders: list[bytes]) -> Iterator[tuple[bytes, Entry]]:
        # As text, so that ? stands for a character and not for a byte.
        matches = re.compile(fnmatch.translate(os.fsdecode(part))).match
        takes_hidden = part.startswith(b".")
        for folder in folders:
            check_not_stopped()
            entries = self._entries.get(folder)
            if entries is None:
                entries = read_folder(folder, self._on_error, self._files)
            for entry in entries:
                if (takes_hidden or not entry.name.startswith(b".")) and matches(os.fsdecode(entry.name)):
                    yield folder + entry.name, entry
