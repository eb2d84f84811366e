"""A slot's copy of the files that were shipped for its task, laid out as on the coordinator."""

import contextlib
import os
import stat

from covey.model.attempt import KeptFile
from covey.runner.files import restore
from covey.runner.folders import make_folder, remove_tree
from covey.runner.messages import Settings
from covey.runner.walking import walk

_Stamp = tuple[int, ...]


class Mirror:
    """A task finds its own files and no others. One that the task before it left untouched is not copied again."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._folder = b""
        self._copies: dict[bytes, tuple[KeptFile, _Stamp]] = {}

    def folder(self, files: list[KeptFile]) -> bytes:
        """`files` have absolute paths, each folder before what is in it."""
        wanted = {file.path: file for file in files}
        try:
            self._keep_only(wanted)
        except OSError:
            self.close()
            self._folder, self._copies = make_folder(self._settings.scratch_prefix, "root"), {}
        for path, file in wanted.items():
            if path not in self._copies:
                restore(file, self._folder + path, self._settings.state)
                self._copies[path] = file, _stamp(os.lstat(self._folder + path))
        return self._folder

    def close(self) -> None:
        with contextlib.suppress(OSError):
            if self._folder:
                remove_tree(self._folder)

    def _keep_only(self, wanted: dict[bytes, KeptFile]) -> None:
        if not stat.S_ISDIR(os.lstat(self._folder).st_mode):
            raise NotADirectoryError
        kept = {}
        for folder in walk([self._folder]):
            untouched = []
            for entry in folder.entries:
                copy = folder.path + entry.name
                path = copy[len(self._folder) :]
                if path in wanted and self._copies.get(path) == (wanted[path], _stamp(os.lstat(copy))):
                    kept[path] = self._copies[path]
                    untouched.append(entry)
                else:
                    remove_tree(copy)
            folder.entries = untouched
        self._copies = kept


def _stamp(status: os.stat_result) -> _Stamp:
    if stat.S_ISDIR(status.st_mode):
        return (status.st_mode,)
    return status.st_mode, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
