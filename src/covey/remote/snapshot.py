"""A client's files: those that it uploads, and how a server's run looks them up in place of its own disk."""

import errno
import fnmatch
import glob
import heapq
import itertools
import os
import stat
from collections.abc import Iterable, Iterator

from covey.cache.files import NEVER_INPUTS, Disk
from covey.cache.key import calls_of
from covey.cache.manifest import CannotShip, Manifests, place_of
from covey.model.attempt import KeptFile
from covey.model.errors import InputError
from covey.runner.files import path_of
from covey.suite.plan import Plan

MOST_NAMES = 50_000
_FOLDER, _FILE = stat.S_IFDIR | 0o755, stat.S_IFREG | 0o644


def files_of(plan: Plan, sources: dict[str, bytes], with_tasks: bool) -> list[KeptFile]:
    """Those of its checks and tasks. It notes in `sources` where each content is."""
    manifests, files, seen = Manifests(sources), dict[bytes, KeptFile](), set[object]()
    for task in itertools.chain(plan.checks, map(plan.task, plan.matrix.positions() if with_tasks else ())):
        command, check = task.command, task.check
        named = (*task.inputs, b"", *command.stdin, *(entry.path for entry in check.expect))
        deciding = named, command.cwd, calls_of(task).programs, check.results and check.results.file
        if not task.skip and deciding not in seen:
            seen.add(deciding)
            try:
                files |= {file.path: file for file in manifests.of(task, [plan.root])[0]}
            except CannotShip as error:
                raise InputError(f"{task.id}: {error}") from None
    return sorted(files.values(), key=lambda file: file.path)


def other_names(root: bytes, files: Iterable[KeptFile]) -> list[KeptFile]:
    """The names alone of the suite's other files, the shallowest first, so that a task that misses one is told so."""
    known, found, folders = {file.path for file in files}, list[KeptFile](), [(False, 0, root)]
    while folders:
        is_hidden, depth, folder = heapq.heappop(folders)  # a .venv must not crowd the sources out
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError:
            continue
        for entry in [entry for entry in entries if entry.name not in NEVER_INPUTS]:
            if len(found) == MOST_NAMES:
                return found
            if (is_folder := os.path.isdir(entry)) and not entry.is_symlink():
                heapq.heappush(folders, (is_hidden or entry.name.startswith(b"."), depth + 1, entry.path))
            if entry.path not in known and (is_folder or os.path.isfile(entry)):
                found.append(KeptFile(entry.path, _FOLDER if is_folder else _FILE))
    return found


class Snapshot(Disk):
    def __init__(self, state: bytes, files: Iterable[KeptFile]) -> None:
        """`state` has the contents."""
        self._state = state
        self._files = {b"/": (0, KeptFile(b"/", _FOLDER))}
        self._files |= {place_of(file.path): (number, file) for number, file in enumerate(files, 1)}
        self._names: dict[bytes, list[bytes]] = {}
        for path in sorted(self._files)[1:]:
            self._names.setdefault(os.path.dirname(path), []).append(os.path.basename(path))

    def glob(self, pattern: bytes) -> list[bytes]:
        return sorted(self._matches(b"/", pattern.lstrip(b"/").split(b"/")))

    def stat(self, path: bytes) -> os.stat_result:
        number, file = self._files.get(place_of(path), (0, None))
        if not file or stat.S_ISLNK(file.mode) or (path.endswith(b"/") and not stat.S_ISDIR(file.mode)):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        return os.stat_result((file.mode, number, 0, 1, 0, 0, file.size, 0, 0, 0))

    def has_entry(self, path: bytes) -> bool:
        return place_of(path) in self._files

    def names(self, folder: bytes) -> list[bytes]:
        return self._names.get(place_of(folder), [])

    def known_digest(self, path: bytes) -> bytes:
        if not (digest := self._files[place_of(path)][1].digest):
            raise OSError(0, "it was not uploaded; name it in the `inputs` of a task of the suite", path)
        return bytes.fromhex(digest)

    def source(self, path: bytes) -> bytes:
        _, file = self._files.get(place_of(path), (0, None))
        return path_of(self._state, file.digest) if file and file.digest else b""

    def _matches(self, path: bytes, parts: list[bytes]) -> Iterator[bytes]:
        """`path` ends with a slash."""
        if not stat.S_ISDIR(self.mode(path)):
            return
        part, rest = parts[0], parts[1:]
        if part == b"**":
            yield from self._matches(path, rest) if rest else [path]
            for below in self._below(path):
                yield from self._matches(below + b"/", rest) if rest else [below]
            return
        names = [part] if self.has_entry(path + part) and not glob.has_magic(part) else []
        if glob.has_magic(part):
            names = fnmatch.filter(self.names(path), part)
            names = [name for name in names if part.startswith(b".") or not name.startswith(b".")]
        for name in names:
            yield from self._matches(path + name + b"/", rest) if rest else [path + name]

    def _below(self, folder: bytes) -> Iterator[bytes]:
        for name in [name for name in self.names(folder) if not name.startswith(b".")]:
            yield folder + name
            yield from self._below(folder + name + b"/")
