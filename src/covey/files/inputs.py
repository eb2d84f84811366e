"""Finds the files that a task has declared."""

import itertools
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator

from covey.model.command import Command, fill_late
from covey.model.gang import GANG_NUMBER_FIELDS, GANG_PREFIX
from covey.model.task import Task
from covey.model.text import to_bytes
from covey.system.walk import (
    NOT_THERE,
    FileSystem,
    VisitedFolder,
    describe_error,
    glob,
    glob_escape,
    has_wildcard,
    ignore_error,
    walk,
)

NEVER_INPUTS = (b".git", b".covey")
_NO_FILES = (b"/proc/", b"/sys/", b"/dev/")


class Uncacheable(Exception):
    """Raised when no cache key can be made, so that the task must run."""


class FolderAlias(bytes):
    """The path of a folder that a glob has already entered by another path, `first`."""

    first: bytes


class InputFileSystem(FileSystem):
    """The files in which tasks' inputs are looked up: this host's, or on a server what a client uploaded."""

    def glob(self, pattern: bytes) -> list[bytes]:
        """Returns the matches that can be read, which is enough for a hint."""
        return glob(pattern, on_error=ignore_error, files=self).paths

    def has_entry(self, path: bytes) -> bool:
        """Says whether the path exists, also as a dangling link. Raises OSError if it cannot tell."""
        return _exists(self.lstat, path)

    def leads_somewhere(self, path: bytes) -> bool:
        """Says whether the path exists after following links. Raises OSError if it cannot tell."""
        return _exists(self.stat, path)

    def input_folders(self, top: bytes) -> Iterator[VisitedFolder]:
        """Walks a folder that is an input. Links are followed, since what they lead to may be no other input."""
        for folder in walk([top], follow_links=True, files=self):
            folder.entries = [
                entry
                for entry in folder.entries
                if entry.name not in NEVER_INPUTS and not entry.name.startswith(b".covey-probe-")
            ]
            yield folder

    def known_digest(self, path: bytes) -> bytes | None:
        """Returns a file's digest if that is known without reading it."""
        return None

    def source(self, path: bytes) -> bytes:
        """Returns the path at which this host has the file's content."""
        return path

    def mode(self, path: bytes) -> int:
        """Returns the file's mode, or 0 if there is nothing."""
        try:
            return self.stat(path).st_mode
        except OSError:
            return 0

    def is_plain_file(self, path: bytes) -> bool:
        may_exist = self is not THIS_HOST or os.access(path, os.F_OK)  # which is quicker than an exception
        return may_exist and stat.S_ISREG(self.mode(path))


THIS_HOST = InputFileSystem()


def task_files(task: Task, unmatched: list[bytes], files: InputFileSystem) -> Iterator[bytes]:
    """Yields its inputs and glob values, stdin and expected files. Raises Uncacheable for what cannot be searched.

    Some may not exist, and a folder stands for all in it.
    """
    for pattern in task.inputs:
        try:
            paths = matches_of(pattern, files)
        except OSError as error:
            raise Uncacheable(f"cannot read {describe_error(error)}") from None
        yield from paths
        if not paths:
            unmatched.append(pattern)
    yield from judged_files(task)
    yield from files_in_words(task, files)


def files_in_words(task: Task, files: InputFileSystem) -> list[bytes]:
    """Returns the plain files in its folder that the command of such a task names, other than after a >."""
    return _in_words(task.command, files) if task.reads_its_words else []


def _in_words(command: Command, files: InputFileSystem) -> list[bytes]:
    text = re.sub(rb">\s*\S+", b"", b" ".join(command.script.texts if command.script else command.argv))
    paths = (os.path.join(command.cwd, word.lstrip(b"/")) for word in re.findall(rb"[^\s\0'\"=;|&()<]+", text))
    absolute = re.findall(re.escape(command.cwd) + rb"/[^\s\0'\";|&()]+", text)
    return sorted({os.path.normpath(path) for path in (*paths, *absolute) if files.is_plain_file(path)})


def judged_files(task: Task) -> list[bytes]:
    """Returns the paths that may hold its stdin and its expected output."""
    if not (task.command.stdin or task.judging.expect):
        return []
    named = (*task.command.stdin, *(entry.path for entry in task.judging.expect))
    return [path for path in named if b"\0" not in path]


def matches_of(pattern: bytes, files: InputFileSystem) -> list[bytes]:
    if not has_wildcard(pattern):
        return [pattern] if files.leads_somewhere(pattern) else []
    matches = glob(pattern, files=files)
    if matches.paths:
        for path, first in matches.aliases.items():
            alias = FolderAlias(path)
            alias.first = first
            matches.paths.append(alias)
    return matches.paths


def _exists(get_status: Callable[[bytes], object], path: bytes) -> bool:
    try:
        get_status(path)
    except OSError as error:
        if error.errno not in NOT_THERE:
            raise
        return False
    return True


def is_within(path: bytes, folder: bytes) -> bool:
    """Says whether the path is the folder, or below it."""
    return (path + b"/").startswith(folder.rstrip(b"/") + b"/")


def is_in_store(path: bytes) -> bool:
    return b".covey" in path.split(b"/")


def checkout_of(root: bytes, files: InputFileSystem) -> bytes:
    """Returns the top of the git checkout that a suite's folder is in, or else that folder."""
    folder = root
    while folder != b"/" and folder != os.environb.get(b"HOME"):  # that may be a checkout of settings
        if files.mode(folder + b"/.git"):
            return folder
        folder = os.path.dirname(folder)
    return root


def named_files(task: Task, files: InputFileSystem, within: bytes = b"") -> list[bytes]:
    """Returns the plain files below a folder that words of its argv name, also as in --option=FILE or FILE::TEST.

    The commands of its services count too, and for a gang the argv of each member.
    """
    command = (task.test and task.test.process) or task.command
    found = _named_by(command, files, within)
    if task.services:
        found += files_of_services(task, files, within)
    if task.gang:
        words = (word.rpartition(b"=")[2] if word.startswith(b"-") else word for word in command.argv)
        paths = (path for pattern in member_globs(task, words) for path in files.glob(pattern))
        found += [path for path in paths if path.startswith(within) and files.is_plain_file(path)]
    return found


def files_of_services(task: Task, files: InputFileSystem, within: bytes = b"") -> list[bytes]:
    """Returns the plain files below a folder that the commands of a task's services name."""
    commands = [service.command for service in task.services if b"\0" not in service.command.cwd]
    in_scripts = (path for command in commands if command.script for path in _in_words(command, files))
    in_argvs = (path for command in commands for path in _named_by(command, files, within))
    return [*(path for path in in_scripts if path.startswith(within)), *in_argvs]


def member_globs(task: Task, paths: Iterable[bytes]) -> list[bytes]:
    """Returns globs for what these paths come to for a gang's members, if they name a rank, a role or the like."""
    assert task.gang
    number = [b"[0-9]*"]
    choices = {GANG_PREFIX + field: number for field in GANG_NUMBER_FIELDS}
    choices |= {f"{GANG_PREFIX}sizes.{role}": number for role in task.gang.roles}
    choices[f"{GANG_PREFIX}role"] = [glob_escape(to_bytes(role)) for role in task.gang.roles]
    globs = []
    for path in paths:
        pieces = os.path.join(task.command.cwd, path).split(b"\0")
        names = sorted({name.decode() for name in pieces[1::2]})
        if names and choices.keys() >= set(names):
            pieces[::2] = map(glob_escape, pieces[::2])
            for values in itertools.product(*(choices[name] for name in names)):
                globs.append(fill_late(b"\0".join(pieces), dict(zip(names, values, strict=True))))
    return globs


def _named_by(command: Command, files: InputFileSystem, within: bytes) -> list[bytes]:
    if not command.argv or b"\0" in command.cwd:
        return []
    return [path for word in possible_paths(command.argv) if (path := named_file(word, command.cwd, files, within))]


def named_file(word: bytes, cwd: bytes, files: InputFileSystem, within: bytes) -> bytes | None:
    name = word.rpartition(b"=")[2] if word[:1] == b"-" else word.partition(b"::")[0]
    path = name if name[:1] == b"/" else cwd + b"/" + name
    is_wanted = path.startswith(within) and b"\0" not in name and not path.startswith(_NO_FILES)
    return path if is_wanted and files.is_plain_file(path) else None


def possible_paths(argv: list[bytes]) -> list[bytes]:
    """Returns the words of an argv, less a program that is looked for on PATH."""
    return argv if b"/" in argv[0] else argv[1:]
