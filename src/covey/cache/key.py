"""The key under which a task's result is cached."""

import functools
import hashlib
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping

from msgspec import Struct, msgpack
from msgspec.structs import replace

from covey.cache.files import ABSENT, THIS_HOST, Digests, Disk, Stamp, Unknowable, task_files
from covey.model.attempt import KeptFile, Parts
from covey.model.errors import listing
from covey.model.ids import to_bytes, to_text, unicode
from covey.model.script import SHELL
from covey.model.task import Calls, Task
from covey.runner.spawn import find_program
from covey.runner.system import libc_version

_DEFINITION, _PLATFORM = "its definition", "the platform"
_JUDGING_REVISION = b"2"
"""Raised whenever something that was green no longer is, so that the cache does not serve it."""
_TELLING_VARIABLE = re.compile(rb"LD_\w+|DYLD_\w+|LANG|LC_\w+|TZ|PYTHONPATH")
"""Inherited variables that change what almost any program does. Others count if the command names them."""
_NAMED_VARIABLE = re.compile(rb"\$\{?#?([A-Za-z_]\w*)")


class Key(Struct):
    digest: str
    parts: Parts
    stamps: dict[bytes, Stamp]
    unmatched: list[str]


def calls_of(task: Task) -> Calls:
    command = task.command
    text = b" ".join(command.script.texts if command.script else command.argv)
    variables = (*_NAMED_VARIABLE.findall(text), *_in_arithmetic(text)) if b"$" in text else ()
    programs = (command.argv[0] if command.argv else SHELL, *task.tools)
    programs += tuple(each.command.argv[0] for each in task.services if each.command.argv)
    return Calls(programs, command.cwd, command.env.get(b"PATH"), variables)


class Keys:
    def __init__(
        self, environment: dict[bytes, bytes], is_interrupted: Callable[[], object], disk: Disk = THIS_HOST
    ) -> None:
        self._environment, self._disk = environment, disk
        self._digests = Digests(is_interrupted, disk)
        self._common = {_PLATFORM: f"{sys.platform} {os.uname().machine} {libc_version()}".encode()}
        self._common["covey's way of judging"] = _JUDGING_REVISION
        self._common |= self._variables(filter(_TELLING_VARIABLE.fullmatch, sorted(environment)))
        self._here = os.path.join(os.getcwdb(), b"")
        self._encode = msgpack.Encoder().encode

    def of(
        self, task: Task, cpus: int, needed: Mapping[str, list[KeptFile]], remote: tuple[bytes, Parts] | None = None
    ) -> Key:
        """`remote` has the suite's folder, and what a worker made of `calls_beyond` it. Raises Unknowable."""
        unmatched: list[bytes] = []
        stamps: dict[bytes, Stamp] = {}
        parts = {_DEFINITION: hashlib.sha256(self._encode((task, cpus))).digest()}
        for path in task_files(task, unmatched, self._disk):
            parts[unicode(to_text(path))] = self._digests.of(path, stamps)
        for name, files in needed.items():
            parts[f"{{needs.{name}}}"] = hashlib.sha256(self._encode(files)).digest()
        if remote:
            for path in programs_within(calls_of(task), remote[0]).values():
                parts[unicode(to_text(path))] = self._digests.of(path, stamps)
        parts |= remote[1] if remote else self.of_host(calls_of(task), stamps)
        digest = hashlib.sha256(self._encode(parts)).hexdigest()[:40]
        return Key(digest, parts, stamps, [self._short(unicode(to_text(pattern))) for pattern in unmatched])

    def has_same_files(self, task: Task, earlier: Parts) -> bool:
        now = {unicode(to_text(path)): path for path in task_files(task, [], self._disk)}
        paths = {name: to_bytes(name) for name in earlier if name.startswith("/")} | now
        try:
            return all(self._digests.of(path, {}) == earlier.get(name) for name, path in paths.items())
        except Unknowable:
            return False

    def of_host(self, calls: Calls, stamps: dict[bytes, Stamp]) -> Parts:
        """What depends on the host that runs the task. Raises Unknowable."""
        parts = dict(self._common)
        for program in calls.programs:
            parts[unicode(f"the program {to_text(program)}")] = self._program(program, calls, stamps)
        return parts | self._variables(calls.variables) if calls.variables else parts

    def calls_beyond(self, task: Task, root: bytes) -> Calls:
        """A worker may not have the suite's own programs yet, so it is asked about their interpreters instead."""
        calls = calls_of(task)
        own = programs_within(calls, root)
        digests = {path: self._digests.of(path, {}) for path in own.values()}
        interpreters = [name for path in digests for name in _interpreters(self._disk.source(path), digests[path])]
        return replace(calls, programs=(*(name for name in calls.programs if name not in own), *interpreters))

    def differences(self, old: Mapping[str, bytes], new: Mapping[str, bytes]) -> list[str]:
        return [self._short(name) for name in {**new, **old} if old.get(name) != new.get(name)]

    def changes(self, before: Key, after: Key) -> str:
        """What was touched between two keys of one task."""
        touched = [
            path for path in {**before.stamps, **after.stamps} if before.stamps.get(path) != after.stamps.get(path)
        ]
        names = self.differences(before.parts, after.parts) or [self._short(unicode(to_text(path))) for path in touched]
        return listing(names, 5)

    def _short(self, name: str) -> str:
        return name.removeprefix(unicode(to_text(self._here)))

    def _variables(self, names: Iterable[bytes]) -> Parts:
        values = {name: self._environment.get(name) for name in names}
        # As digests, since a value may be a secret.
        return {f"${name.decode()}": hashlib.sha256(repr(value).encode()).digest() for name, value in values.items()}

    def _program(self, name: bytes, calls: Calls, stamps: dict[bytes, Stamp], depth: int = 0) -> bytes:
        """Covers a script's interpreter too."""
        if b"\0" in name or (b"\0" in calls.cwd and b"/" in name and not name.startswith(b"/")):
            return b"late"  # it is in a folder of covey's, such as a needed {out}
        environment = self._environment if calls.path is None else {b"PATH": calls.path}
        try:
            path = os.path.join(calls.cwd, name) if b"/" in name else find_program(name, environment, calls.cwd)
        except (OSError, ValueError):
            path = b""
        if (digest := self._digests.of(path, stamps)) == ABSENT:
            raise Unknowable(f"the program {to_text(name)} is not found")
        for interpreter in _interpreters(path, digest) if depth < 4 else ():
            digest += self._program(interpreter, calls, stamps, depth + 1)
        return digest


def programs_within(calls: Calls, root: bytes) -> dict[bytes, bytes]:
    """The paths of those that are named by a path that begins in the suite's folder."""
    paths = {name: os.path.join(calls.cwd, name) for name in calls.programs if b"/" in name}
    return {name: path for name, path in paths.items() if path.startswith(root + b"/") and b"\0" not in path}


def _in_arithmetic(text: bytes) -> list[bytes]:
    """There a variable needs no $ of its own."""
    return re.findall(rb"\b[A-Za-z_]\w*", b" ".join(re.findall(rb"\$\(\(.*\)\)", text)))


@functools.lru_cache(maxsize=1024)
def _interpreters(path: bytes, _digest: bytes) -> list[bytes]:
    try:
        with open(path, "rb") as file:
            line = file.readline(256)
    except OSError:
        return []
    words = line[2:].split() if line.startswith(b"#!") else []
    if words and words[0].endswith(b"/env"):
        return [word for word in words[1:] if not word.startswith(b"-") and b"=" not in word][:1]
    return words[:1]
