"""A slot's private copies of stored files: those that were shipped for its task, and the {out} of needed tasks."""

import contextlib
import fcntl
import os
import stat
import time
import zlib
from collections.abc import Collection

from msgspec import DecodeError, msgpack
from msgspec.structs import replace

from covey.files.blobs import DamagedStore, read_blob, restore_entry
from covey.model.attempt import FileEntry
from covey.protocol.slot import SlotConfig, StartTask
from covey.system.fs import make_folder, remove_tree
from covey.system.walk import walk

_MAX_IDLE_FOLDERS = 4

_Stamp = tuple[int, ...]
_Index = dict[bytes, tuple[FileEntry, _Stamp, dict[str, bytes]]]
"""The files of a lasting copy by path, each with the tasks that it was shipped for and their latest runs."""
_Fingerprint = list[tuple[bytes, int, int, int]]


def read_tree(store: bytes, digest: str) -> list[FileEntry]:
    """Returns the files that a StartTask's `tree` lists. Raises DamagedStore."""
    return msgpack.decode(zlib.decompress(read_blob(store, digest)), type=list[FileEntry])


class ShippedFiles:
    """A folder with one task's shipped files and no others. A file that is still untouched is not copied again."""

    def __init__(self, config: SlotConfig) -> None:
        self._config = config
        self._folder = b""
        self._copies: dict[bytes, tuple[FileEntry, _Stamp]] = {}
        self._tree_key: tuple[str, bool] = "", False
        self._tree: dict[bytes, FileEntry] = {}
        self._own: dict[bytes, FileEntry] = {}  # the last task's files beyond the tree
        self.is_untouched = False  # set once the last task is known to have written nothing there

    def all_files(self, start: StartTask) -> list[FileEntry]:
        """Returns a task's files for a lasting copy. Unobserved tasks share that, so the tree's stand-ins stay out."""
        self._load_tree(start.tree, with_stand_ins=False)
        return [*(self._tree | {file.path: file for file in start.files or ()}).values()]

    def folder(self, files: list[FileEntry], tree: FileEntry | None, with_stand_ins: bool = False) -> bytes:
        """Lays out a task's files, and returns the folder. Each of their folders comes before what is in it."""
        self._load_tree(tree, with_stand_ins)
        own = {file.path: file for file in files if self._tree.get(file.path) != file}
        is_untouched = self.is_untouched
        self.is_untouched = False
        try:
            wanted = self._keep_common(own) if is_untouched else self._keep_only(self._tree | own)
        except OSError:
            self.close()
            self._folder = make_folder(self._config.scratch_prefix, "root")
            self._copies = {}
            wanted = self._tree | own
        self._own = own
        for path, file in wanted.items():
            if path not in self._copies:
                restore_entry(file, self._folder + path, self._config.store)
                self._copies[path] = file, _stamp(os.lstat(self._folder + path))
        return self._folder

    def _load_tree(self, tree: FileEntry | None, with_stand_ins: bool) -> None:
        key = (tree.digest, with_stand_ins) if tree else ("", False)
        if key != self._tree_key:
            files = read_tree(self._config.store, key[0]) if tree else []
            self._tree = {file.path: file for file in files if with_stand_ins or not file.is_stand_in}
            self._tree_key = key
            self.is_untouched = False

    def _keep_common(self, own: dict[bytes, FileEntry]) -> dict[bytes, FileEntry]:
        """Does what `_keep_only` does, for an untouched folder, in which the tree's files need no check."""
        gone = [path for path, file in self._own.items() if own.get(path) != file]
        for path in reversed([*gone, *(path for path in own if path not in self._own)]):
            if self._copies.pop(path, None):
                remove_tree(self._folder + path)
        return {path: self._tree[path] for path in gone if path in self._tree} | own

    def close(self) -> None:
        _discard(self._folder)

    def _keep_only(self, wanted: dict[bytes, FileEntry]) -> dict[bytes, FileEntry]:
        """Removes all but the wanted files that are as they were made, and returns those that may have to be made."""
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
        return wanted


def _stamp(status: os.stat_result) -> _Stamp:
    if stat.S_ISDIR(status.st_mode):
        return (status.st_mode,)
    return status.st_mode, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class NeededFolders:
    """The folders behind {needs.NAME}. One is used again only if the last task left it as it was."""

    def __init__(self, config: SlotConfig) -> None:
        self._config = config
        self._folders: dict[bytes, tuple[bytes, _Fingerprint]] = {}

    def folder(self, files: list[FileEntry], in_use: Collection[bytes]) -> bytes:
        """Returns a folder with these files that is not `in_use`."""
        key = msgpack.encode(files)
        while key in self._folders and self._folders[key][0] in in_use:
            key += b"+"  # two needs with the same files still get a folder each
        folder, fingerprint = self._folders.pop(key, (b"", []))
        if not fingerprint or _fingerprint(folder) != fingerprint:
            _discard(folder)
            idle = [other for other, (path, _) in self._folders.items() if path not in in_use]
            for other in idle[: max(0, len(idle) + 1 - _MAX_IDLE_FOLDERS)]:
                _discard(self._folders.pop(other)[0])
            folder = self._copy(files)
            fingerprint = _fingerprint(folder)
        self._folders[key] = folder, fingerprint
        return folder

    def close(self) -> None:
        for folder, _ in self._folders.values():
            _discard(folder)

    def _copy(self, files: list[FileEntry]) -> bytes:
        folder = make_folder(self._config.scratch_prefix, "needs")
        try:
            for file in files:
                restore_entry(file, folder + b"/" + file.path, self._config.store)
        except (OSError, DamagedStore):
            _discard(folder)
            raise
        return folder


def _discard(folder: bytes) -> None:
    """Removes a folder as far as it can. An empty path stands for none."""
    if folder:
        with contextlib.suppress(OSError):
            remove_tree(folder)


def _fingerprint(folder: bytes) -> _Fingerprint:
    """Returns the mode and times of all in a folder, or nothing if it cannot be read."""
    found = []
    try:
        for path in [folder, *(each.path + entry.name for each in walk([folder]) for entry in each.entries)]:
            status = os.lstat(path)
            found.append((path, status.st_mode, status.st_mtime_ns, status.st_ctime_ns))
    except OSError:
        return []
    return found


def update_lasting_copy(
    folder: bytes, files: list[FileEntry], store: bytes, task_id: str, run: bytes, is_owner: bool
) -> None:
    """Brings a task's files up to date in a folder that outlasts the run. An unchanged file keeps its time.

    `run` is any text that differs for each run. A file or folder that was shipped there before is removed if no task
    of this run has it, and either this task had it, or this task `is_owner` of the folder and so comes before the rest.
    """
    os.makedirs(folder, exist_ok=True)
    with open(folder + b".index", "a+b") as index:
        fcntl.flock(index, fcntl.LOCK_EX)
        index.seek(0)
        shipped: _Index = {}
        with contextlib.suppress(DecodeError):  # it is new, or its writer was killed
            shipped = msgpack.decode(index.read(), type=_Index)
        wanted = {file.path for file in files}
        for path, (_, _, tasks) in list(shipped.items()):
            if path not in wanted and (is_owner or task_id in tasks):
                tasks.pop(task_id, None)
                if run not in tasks.values():
                    del shipped[path]
                    remove_tree(folder + path)
        for file in files:
            copy = folder + file.path
            before, stamp, tasks = shipped.get(file.path, (None, (), {}))
            is_same = before and (replace(before, modified_ms=file.modified_ms) if file.digest else before) == file
            if stat.S_ISDIR(file.mode):
                is_in_place = os.path.isdir(copy)
            else:
                is_in_place = bool(is_same) and os.path.lexists(copy) and stamp == _stamp(os.lstat(copy))
            if not is_in_place:
                keeps_time = not before or is_same or (not before.digest and before.modified_ms == file.modified_ms)
                now = time.time_ns() // 1_000_000  # newer than the last build, whatever the coordinator's clock says
                remove_tree(copy)
                restore_entry(file if keeps_time else replace(file, modified_ms=now), copy, store)
            shipped[file.path] = file, _stamp(os.lstat(copy)), tasks | {task_id: run}
        index.truncate(0)
        index.write(msgpack.encode(shipped))
