"""A task's files, for a place that does not see them: a worker's workspace, or a device.

They are laid out below some folder there, each at its full path here. So a path is translated by putting that folder
before it, and `..` between the files keeps its meaning.
"""

import os
import re
import stat
from collections.abc import Callable, Sequence

from covey.cache.files import NEVER_INPUTS, THIS_HOST, Digests, Disk, task_files
from covey.cache.key import calls_of, programs_within
from covey.model.attempt import KeptFile
from covey.model.ids import to_text, unicode
from covey.model.task import Task

MOST_FILES = 100_000
_FOLDER = stat.S_IFDIR | 0o755


class CannotShip(Exception):
    pass


class Manifests:
    def __init__(self, sources: dict[str, bytes], disk: Disk = THIS_HOST) -> None:
        """It notes in `sources` where each content is."""
        self._sources, self._disk, self._digests = sources, disk, Digests(bool, disk)

    def of(self, task: Task, roots: list[bytes], more: Sequence[bytes] = ()) -> tuple[list[KeptFile], list[bytes]]:
        """Its files and `more`, and the paths to translate. The first of `roots` is the suite's folder."""
        files, results = dict[bytes, KeptFile](), task.check.results
        paths = [*task_files(task, [], self._disk), *programs_within(calls_of(task), roots[0]).values(), *more]
        paths = [path for path in paths if not re.fullmatch(rb"/dev/\w+|/(proc|sys)/.*", path)]
        for folder in (*roots, task.command.cwd, os.path.dirname(results.file or b"") if results else b""):
            is_ours = any(_is_within(folder, root) for root in roots) and b"\0" not in folder
            if is_ours and stat.S_ISDIR(self._disk.mode(folder)):
                add_folders(folder + b"/", files)
        for path in paths:
            try:
                self._add(path, files, ())
            except OSError as error:
                name = to_text(os.fsencode(error.filename or path))
                raise CannotShip(unicode(f"cannot ship {name}: {error.strerror}")) from None
        return list(files.values()), [*roots, *{path for path in paths if not _is_within(path, roots[0])}]

    def _add(self, path: bytes, files: dict[bytes, KeptFile], above: tuple[int, ...]) -> None:
        """Links are followed, since what they lead to may be no file of the task's."""
        disk = self._disk
        if not disk.has_entry(path):
            return
        if len(files) > MOST_FILES:
            raise CannotShip(f"it has more than {MOST_FILES:,} files to ship; narrow its `inputs`")
        place = place_of(path)
        add_folders(path, files)
        if not disk.mode(path):
            files[place] = KeptFile(place, stat.S_IFLNK, link=b"nothing/that/was/shipped")
        elif stat.S_ISDIR((status := disk.stat(path)).st_mode):
            add_folders(path + b"/", files)
            for name in disk.names(path) if status.st_ino not in above else ():
                if name not in NEVER_INPUTS and not name.startswith(b".covey-probe-"):
                    self._add(os.path.join(path, name), files, (*above, status.st_ino))
        elif stat.S_ISREG(status.st_mode):
            digest = self._digests.of_file(path, status).hex()
            files[place] = KeptFile(place, status.st_mode, status.st_size, digest)
            self._sources[digest] = disk.source(path)
        elif not above:
            raise OSError(0, "it is no plain file", path)


def place_of(path: bytes) -> bytes:
    return b"/" + os.path.normpath(path).lstrip(b"/")


def _is_within(path: bytes, root: bytes) -> bool:
    return (path + b"/").startswith(root.rstrip(b"/") + b"/")


def add_folders(path: bytes, files: dict[bytes, KeptFile]) -> None:
    """Each that is passed on the way to it, so also one that `..` leaves again."""
    parent = path.rpartition(b"/")[0]
    if parent and (parent not in files or b".." in parent):
        add_folders(parent, files)
        if (place := place_of(parent)) != b"/":
            files.setdefault(place, KeptFile(place, _FOLDER))


def relocation(paths: list[bytes], prefix: bytes) -> Callable[[bytes], bytes]:
    """Finds the paths where one begins in a word, also after an option such as -I, but not within a longer one."""
    alternatives = b"|".join(map(re.escape, paths))
    pattern = re.compile(rb"((?<![\w./\0-])(?:-\w+)?|://)(?=(?:%s)(?![\w.-]))" % alternatives)
    return lambda text: pattern.sub(lambda match: match[0] + prefix, text) if b"/" in text else text
