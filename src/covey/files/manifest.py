"""Lists a task's files for a place that does not see them: a worker's workspace, or a device.

They are laid out below some folder there, each at its full path here. So a path is translated by putting that folder
before it, and `..` between the files keeps its meaning.
"""

import os
import re
import stat
from collections.abc import Callable, Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from covey.files.digests import DigestCache
from covey.files.host_parts import host_dependencies, programs_within
from covey.files.inputs import THIS_HOST, FolderAlias, InputFileSystem, Uncacheable, is_within, task_files
from covey.model.attempt import FileEntry, plain_file_entry
from covey.model.task import Task
from covey.model.text import escape_surrogates, to_text
from covey.system.walk import check_not_stopped, describe_error

MAX_FILES = 100_000
_FOLDER = stat.S_IFDIR | 0o755


class CannotShip(Exception):
    """Raised when a task's files cannot be sent to a worker or a device."""


class ExtraFiles(Struct):
    """The paths that a task gets besides its declared ones: whole, or as a stand-in without content."""

    whole: set[bytes] = set()
    names: set[bytes] = set()


class Manifest:
    """The files to ship, by their normalised paths. A folder that has two paths is shipped once, and linked to."""

    def __init__(self) -> None:
        self.files: dict[bytes, FileEntry] = {}
        self.aliases: set[tuple[bytes, bytes]] = set()
        """Pairs of a further path of a folder, and the path under which it is shipped."""

    def add_alias(self, path: bytes, first: bytes) -> None:
        self.aliases.add((place_of(path), place_of(first)))

    def with_links(self) -> list[FileEntry]:
        """Returns the files, each folder before what is in it, and the links last."""
        if not self.aliases:
            return list(self.files.values())
        files = dict(self.files)
        pending = [(place, first) for place, first in sorted(self.aliases) if first in files and place != first]
        links: dict[bytes, FileEntry] = {}
        for place, _ in pending:
            add_folders(place, files)
        names: dict[bytes, set[bytes]] = {}
        for place in (*files, *(place for place, _ in pending)):
            names.setdefault(os.path.dirname(place), set()).add(os.path.basename(place))
        for place, first in pending:
            if place not in files:
                link = os.path.relpath(first, os.path.dirname(place))
                links.setdefault(place, FileEntry(place, stat.S_IFLNK, link=link))
            else:  # another input went through the link and made it a folder, so what it lacks is linked
                pending += [(place + b"/" + name, first + b"/" + name) for name in sorted(names.get(first, ()))]
        return [*files.values(), *links.values()]


class ManifestBuilder:
    """Builds manifests. It adds the path of each file whose content it lists to `sources`, by digest."""

    def __init__(self, sources: dict[str, bytes], disk: InputFileSystem = THIS_HOST, store: bytes = b"") -> None:
        """With a `store`, the files' digests are remembered there."""
        self._sources = sources
        self._disk = disk
        self._digests = DigestCache(lambda: False, disk, store)

    def build_for_device(
        self, task: Task, roots: list[bytes], more: Sequence[bytes] = ()
    ) -> tuple[list[FileEntry], list[bytes]]:
        """Returns a device's files with `more`, and the paths to translate. `roots` begins with the suite's folder."""
        manifest = Manifest()
        paths = self.add(task, roots, more, manifest)
        files = [replace(file, modified_ms=0) for file in manifest.with_links()]  # a touched file is no new one there
        return files, [*roots, *{path for path in paths if not is_within(path, roots[0])}]

    def build_checkout(self, tracked: Iterable[bytes], others: Iterable[bytes]) -> list[FileEntry]:
        """Returns entries for the `tracked` files, with links kept as links, and stand-ins for the `others`."""
        files: dict[bytes, FileEntry] = {}
        for paths, is_tracked in ((tracked, True), (others, False)):
            for path in sorted(paths):
                try:
                    self._add_from_checkout(path, is_tracked, files)
                except (FileNotFoundError, NotADirectoryError):  # it has been deleted
                    continue
                except OSError as error:
                    raise _cannot_ship(path, error) from None
        self._digests.log.flush()
        return list(files.values())

    def _add_from_checkout(self, path: bytes, is_tracked: bool, files: dict[bytes, FileEntry]) -> None:
        status = os.lstat(path)
        add_folders(path, files)
        if stat.S_ISDIR(status.st_mode):
            files.setdefault(path, FileEntry(path, _FOLDER))
        elif stat.S_ISLNK(status.st_mode) and (is_tracked or not os.path.isabs(os.readlink(path))):
            files[path] = FileEntry(path, stat.S_IFLNK, link=os.readlink(path))
        elif is_tracked:
            self._add_file(path, files)
        elif stat.S_ISREG(status.st_mode):
            files[path] = plain_file_entry(path, status)

    def build_for_worker(
        self, task: Task, root: bytes, extras: ExtraFiles, more: Sequence[bytes] = ()
    ) -> tuple[list[FileEntry], list[bytes]]:
        """Returns a worker's files for a task, with `extras` and `more`, and the paths to translate."""
        manifest = Manifest()
        paths = self.add(task, [root], more, manifest)
        declared = {file.path for file in manifest.with_links()} if extras.whole or extras.names else set()
        links = tuple(place + b"/" for place, _ in manifest.aliases if place not in manifest.files)
        for path in sorted((extras.whole | extras.names) - declared):
            mode = self._disk.mode(path)
            if path.startswith(links) or not (mode or self._disk.has_entry(path)):
                continue
            add_folders(path, manifest.files)
            if stat.S_ISDIR(mode):
                manifest.files.setdefault(path, FileEntry(path, _FOLDER))
            elif (path in extras.whole or not mode) and self._add_readable(path, manifest):
                continue
            elif stat.S_ISREG(mode):
                manifest.files[path] = plain_file_entry(path, self._disk.stat(path))
            else:
                # A stand-in needs a size, since an empty one would pass for the whole file.
                manifest.files[path] = FileEntry(path, stat.S_IFREG | stat.S_IMODE(mode), size=1)
        return manifest.with_links(), [root, *{path for path in paths if not is_within(path, root)}]

    def _add_readable(self, path: bytes, manifest: Manifest) -> bool:
        try:
            return self._add_file(path, manifest.files)
        except OSError as error:
            raise _cannot_ship(path, error) from None

    def add(self, task: Task, roots: list[bytes], more: Sequence[bytes], manifest: Manifest) -> list[bytes]:
        """Adds its files and `more` to the manifest, and returns the paths that named them."""
        try:
            paths = [
                *task_files(task, [], self._disk),
                *programs_within(host_dependencies(task), roots[0]).values(),
                *more,
            ]
        except Uncacheable as error:
            raise CannotShip(escape_surrogates(f"cannot ship its `inputs`: {error}")) from None
        paths = [path for path in paths if not re.fullmatch(rb"/dev/\w+|/(proc|sys)/.*", path)]
        results = task.judging.results
        for folder in (*roots, task.command.cwd, os.path.dirname(results.file or b"") if results else b""):
            is_ours = any(is_within(folder, root) for root in roots) and b"\0" not in folder
            if is_ours and stat.S_ISDIR(self._disk.mode(folder)):
                add_folders(folder + b"/", manifest.files)
        for path in paths:
            try:
                self._add(path, manifest)
            except OSError as error:
                error.filename = error.filename or path
                raise CannotShip(escape_surrogates(f"cannot ship {describe_error(error)}")) from None
        return [path for path in paths if type(path) is not FolderAlias]

    def _add(self, path: bytes, manifest: Manifest) -> None:
        if type(path) is FolderAlias:
            manifest.add_alias(path, path.first)
        elif stat.S_ISDIR(self._disk.mode(path)):
            self._add_folder(path, manifest)
        elif self._disk.has_entry(path):
            add_folders(path, manifest.files)
            if not self._add_file(path, manifest.files):
                raise OSError(0, "it is no plain file", path)

    def _add_folder(self, top: bytes, manifest: Manifest) -> None:
        for folder in self._disk.input_folders(top):
            if folder.same_as:
                manifest.add_alias(folder.path, folder.same_as)
                continue
            add_folders(folder.path, manifest.files)
            _check_count(manifest.files)
            for entry in folder.entries:
                if not entry.is_folder:
                    self._add_file(folder.path + entry.name, manifest.files)

    def _add_file(self, path: bytes, files: dict[bytes, FileEntry]) -> bool:
        """Adds a plain file or a dangling link. Returns False, and adds nothing, for anything else."""
        check_not_stopped()
        _check_count(files)
        place = place_of(path)
        if not self._disk.leads_somewhere(path):
            files[place] = FileEntry(place, stat.S_IFLNK, link=b"nothing/that/was/shipped")
            return True
        status = self._disk.stat(path)
        if not stat.S_ISREG(status.st_mode):
            return False
        digest = self._digests.file_digest(path, status).hex()
        files[place] = plain_file_entry(place, status, digest)
        self._sources[digest] = self._disk.source(path)
        return True


def _cannot_ship(path: bytes, error: OSError) -> CannotShip:
    return CannotShip(escape_surrogates(f"cannot ship {to_text(path)}: {error.strerror}"))


def _check_count(files: dict[bytes, FileEntry]) -> None:
    if len(files) > MAX_FILES:
        raise CannotShip(f"it has more than {MAX_FILES:,} files to ship; narrow its `inputs`")


def place_of(path: bytes) -> bytes:
    """Returns the normalised absolute path under which a file is shipped."""
    return b"/" + os.path.normpath(path).lstrip(b"/")


def add_folders(path: bytes, files: dict[bytes, FileEntry]) -> None:
    """Adds each folder that is passed on the way to the path, also one that `..` leaves again."""
    parents = []
    parent = path.rpartition(b"/")[0]
    while parent and (parent not in files or b".." in parent):
        parents.append(parent)
        parent = parent.rpartition(b"/")[0]
    for parent in reversed(parents):
        if (place := place_of(parent)) != b"/":
            files.setdefault(place, FileEntry(place, _FOLDER))


def relocation(paths: list[bytes], prefix: bytes) -> Callable[[bytes], bytes]:
    """Returns a function that puts the prefix before each of the paths in a text.

    It finds a path where one begins in a word, also after an option such as -I, but not within a longer path.
    """
    alternatives = b"|".join(map(re.escape, paths))
    pattern = re.compile(rb"((?<![\w./\0-])(?:-\w+)?|://)(?=(?:%s)(?![\w.-]))" % alternatives)
    return lambda text: pattern.sub(lambda match: match[0] + prefix, text) if b"/" in text else text
