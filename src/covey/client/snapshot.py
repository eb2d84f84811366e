"""Lists the files that a client uploads, and gives a server's run a file system that consists of them."""

import contextlib
import errno
import itertools
import os
import stat
from collections.abc import Iterable, Iterator

from covey.files.blobs import blob_path
from covey.files.host_parts import host_dependencies
from covey.files.inputs import NEVER_INPUTS, THIS_HOST, InputFileSystem, checkout_of
from covey.files.manifest import CannotShip, Manifest, ManifestBuilder, place_of
from covey.model.attempt import FileEntry, plain_file_entry
from covey.model.errors import InputError
from covey.suite.plan import Plan
from covey.system.walk import FolderEntry, ignore_error, walk

_MAX_NAMES = 50_000
_MAX_LINKS = 40
_FOLDER = stat.S_IFDIR | 0o755


def needed_files(plan: Plan, sources: dict[str, bytes], with_tasks: bool) -> list[FileEntry]:
    """Returns the files that the plan's checks and tasks need, and notes in `sources` the path of each digest."""
    manifests = ManifestBuilder(sources)
    combined = Manifest()
    seen = set[object]()
    tasks = map(plan.task, plan.matrix.positions()) if with_tasks else ()
    for task in itertools.chain(plan.checks, plan.setups, tasks):
        command = task.command
        judging = task.judging
        named = (*task.inputs, b"", *command.stdin, *(entry.path for entry in judging.expect))
        key = named, command.cwd, host_dependencies(task).programs, judging.results and judging.results.file
        if not task.skip and (key not in seen or task.reads_its_words):
            seen.add(key)
            own = Manifest()
            try:
                manifests.add(task, [plan.root], (), own)
            except CannotShip as error:
                raise InputError(f"{task.id}: {error}") from None
            combined.files |= own.files
            combined.aliases |= own.aliases
    return sorted(combined.with_links(), key=lambda file: file.path)


def other_names(root: bytes, files: Iterable[FileEntry]) -> list[FileEntry]:
    """Lists the suite's other files without their contents, the shallowest first.

    With these, the server can name a file that a task has missed because it was not uploaded.
    """
    known = {file.path for file in files}
    others = (file for file in _names_below(root) if file.path not in known)
    return list(itertools.islice(others, _MAX_NAMES))


def _names_below(root: bytes) -> Iterator[FileEntry]:
    if os.path.exists(repository := checkout_of(root, THIS_HOST) + b"/.git"):
        yield FileEntry(repository, _FOLDER)
    hidden: list[bytes] = []  # they come last, so that a .venv does not crowd the sources out
    for tops in ([root], hidden):
        for folder in walk(tops, on_error=ignore_error):
            entered = []
            for entry in folder.entries:
                if entry.name in NEVER_INPUTS:
                    continue
                path = folder.path + entry.name
                if entry.is_folder and entry.name.startswith(b".") and tops is not hidden:
                    hidden.append(path)
                else:
                    entered.append(entry)
                with contextlib.suppress(OSError):
                    status = os.stat(path)
                    if stat.S_ISDIR(status.st_mode):
                        yield FileEntry(path, _FOLDER)
                    elif stat.S_ISREG(status.st_mode):
                        yield plain_file_entry(path, status)
            folder.entries = entered


class UploadedFileSystem(InputFileSystem):
    """A read-only filesystem that consists of the files of one upload."""

    def __init__(self, state: bytes, files: Iterable[FileEntry]) -> None:
        """`state` is the folder of the store that has the contents."""
        self._state = state
        self._files = {b"/": (0, FileEntry(b"/", _FOLDER))}  # each with the number that serves as its inode
        self._files |= {place_of(file.path): (number, file) for number, file in enumerate(files, 1)}
        self._entries: dict[bytes, list[FolderEntry]] = {}
        for path in sorted(self._files)[1:]:
            mode = self._files[path][1].mode
            entry = FolderEntry(os.path.basename(path), stat.S_ISDIR(mode), stat.S_ISLNK(mode))
            self._entries.setdefault(os.path.dirname(path), []).append(entry)

    def entries(self, folder: bytes) -> list[FolderEntry]:
        return list(self._entries.get(self.real_path(folder), ()))

    def stat(self, path: bytes) -> os.stat_result:
        status = self._status(self.real_path(path), path)
        if stat.S_ISLNK(status.st_mode):
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
        return status

    def lstat(self, path: bytes) -> os.stat_result:
        if path.endswith(b"/"):
            return self.stat(path)
        folder, name = os.path.split(place_of(path))
        return self._status(os.path.join(self.real_path(folder), name), path)

    def real_path(self, path: bytes) -> bytes:
        """Follows links within the snapshot, and never looks at this host's disk."""
        place = place_of(path)
        if place in self._files and not self._link_at(place):
            return place
        real = b"/"
        remaining = place.split(b"/")[::-1]
        links_left = _MAX_LINKS + len(remaining)
        while remaining:
            step = place_of(os.path.join(real, remaining.pop()))
            link = self._link_at(step)
            if link and links_left:
                links_left -= 1
                remaining += link.split(b"/")[::-1]
            else:
                real = step
        return real

    def known_digest(self, path: bytes) -> bytes:
        if digest := self._files[self.real_path(path)][1].digest:
            return bytes.fromhex(digest)
        raise OSError(0, "it was not uploaded; name it in the `inputs` of a task of the suite", path)

    def source(self, path: bytes) -> bytes:
        _, file = self._files.get(self.real_path(path), (0, None))
        return blob_path(self._state, file.digest) if file and file.digest else b""

    def _link_at(self, place: bytes) -> bytes:
        _, file = self._files.get(place, (0, None))
        return file.link if file and stat.S_ISLNK(file.mode) else b""

    def _status(self, place: bytes, path: bytes) -> os.stat_result:
        number, file = self._files.get(place, (0, None))
        if not file or (path.endswith(b"/") and not stat.S_ISDIR(file.mode)):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        times = {"st_mtime_ns": file.modified_ms * 1_000_000}
        return os.stat_result((file.mode, number, 0, 1, 0, 0, file.size, 0, 0, 0), times)
