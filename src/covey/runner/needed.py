"""The folders behind {needs.NAME}: copies of needed tasks' {out}."""

import contextlib
import os
from collections.abc import Collection

from msgspec import msgpack

from covey.model.attempt import KeptFile
from covey.runner.files import Damaged, restore
from covey.runner.folders import make_folder, remove_tree
from covey.runner.messages import Settings
from covey.runner.walking import walk

_KEPT = 4

_Fingerprint = list[tuple[bytes, int, int, int]]


class NeededFolders:
    """Each slot has its own copies, and lends one again only if the last task left it as it was."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._folders: dict[bytes, tuple[bytes, _Fingerprint]] = {}

    def folder(self, files: list[KeptFile], in_use: Collection[bytes]) -> bytes:
        key = msgpack.encode(files)
        while key in self._folders and self._folders[key][0] in in_use:
            key += b"+"  # two needs with the same files still get a folder each
        folder, fingerprint = self._folders.pop(key, (b"", []))
        if not fingerprint or _fingerprint(folder) != fingerprint:
            self._discard(folder)
            idle = [other for other, (path, _) in self._folders.items() if path not in in_use]
            for other in idle[: max(0, len(idle) + 1 - _KEPT)]:
                self._discard(self._folders.pop(other)[0])
            folder = self._copy(files)
            fingerprint = _fingerprint(folder)
        self._folders[key] = folder, fingerprint
        return folder

    def close(self) -> None:
        for folder, _ in self._folders.values():
            self._discard(folder)

    def _copy(self, files: list[KeptFile]) -> bytes:
        folder = make_folder(self._settings.scratch_prefix, "needs")
        try:
            for file in files:
                restore(file, folder + b"/" + file.path, self._settings.state)
        except (OSError, Damaged):
            self._discard(folder)
            raise
        return folder

    def _discard(self, folder: bytes) -> None:
        with contextlib.suppress(OSError):
            if folder:
                remove_tree(folder)


def _fingerprint(folder: bytes) -> _Fingerprint:
    """It is empty if the folder cannot be read."""
    found = []
    try:
        for path in [folder, *(each.path + entry.name for each in walk([folder]) for entry in each.entries)]:
            status = os.lstat(path)
            found.append((path, status.st_mode, status.st_mtime_ns, status.st_ctime_ns))
    except OSError:
        return []
    return found
