"""The key under which a task's result is cached."""

import functools
import hashlib
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping

from msgspec import Struct, msgpack
from msgspec.structs import replace

from covey.files.inputs import ABSENT, THIS_HOST, DigestCache, FileStamp, InputFileSystem, Uncacheable, task_files
from covey.model.attempt import FileEntry, KeyParts
from covey.model.command import SHELL
from covey.model.task import HostDependencies, Task
from covey.model.text import escape_surrogates, join_truncated, to_bytes, to_text
from covey.system.host import find_program, libc_version

_DEFINITION = "its definition"
_PLATFORM = "the platform"
_JUDGING_REVISION = b"2"
"""Raised whenever something that was green no longer is, so that the cache does not serve it."""
_TELLING_VARIABLE = re.compile(rb"LD_\w+|DYLD_\w+|LANG|LC_\w+|TZ|PYTHONPATH")
"""Inherited variables that change what almost any program does. Others count if the command names them."""
_NAMED_VARIABLE = re.compile(rb"\$\{?#?([A-Za-z_]\w*)")


class CacheKey(Struct):
    digest: str
    parts: KeyParts
    stamps: dict[bytes, FileStamp]
    unmatched: list[str]


def host_dependencies(task: Task) -> HostDependencies:
    command = task.command
    text = b" ".join(command.script.texts if command.script else command.argv)
    variables = (*_NAMED_VARIABLE.findall(text), *_in_arithmetic(text)) if b"$" in text else ()
    programs = (command.argv[0] if command.argv else SHELL, *task.tools)
    programs += tuple(each.command.argv[0] for each in task.services if each.command.argv)
    return HostDependencies(programs, command.cwd, command.env.get(b"PATH"), variables)


class CacheKeyBuilder:
    def __init__(
        self, environment: dict[bytes, bytes], is_interrupted: Callable[[], object], disk: InputFileSystem = THIS_HOST
    ) -> None:
        self._environment = environment
        self._disk = disk
        self._digests = DigestCache(is_interrupted, disk)
        self._common = {_PLATFORM: f"{sys.platform} {os.uname().machine} {libc_version()}".encode()}
        self._common["covey's way of judging"] = _JUDGING_REVISION
        self._common |= self._variables(filter(_TELLING_VARIABLE.fullmatch, sorted(environment)))
        self._here = os.path.join(os.getcwdb(), b"")
        self._encode = msgpack.Encoder().encode

    def of(
        self, task: Task, cpus: int, needed: Mapping[str, list[FileEntry]], remote: tuple[bytes, KeyParts] | None = None
    ) -> CacheKey:
        """`remote` has the suite's folder, and what a worker made of `calls_beyond` it. Raises Unknowable."""
        unmatched: list[bytes] = []
        stamps: dict[bytes, FileStamp] = {}
        parts = {_DEFINITION: hashlib.sha256(self._encode((task, cpus))).digest()}
        for path in task_files(task, unmatched, self._disk):
            parts[escape_surrogates(to_text(path))] = self._digests.of(path, stamps)
        for name, files in needed.items():
            parts[f"{{needs.{name}}}"] = hashlib.sha256(self._encode(files)).digest()
        if remote:
            for path in programs_within(host_dependencies(task), remote[0]).values():
                parts[escape_surrogates(to_text(path))] = self._digests.of(path, stamps)
        parts |= remote[1] if remote else self.of_host(host_dependencies(task), stamps)
        digest = hashlib.sha256(self._encode(parts)).hexdigest()[:40]
        return CacheKey(
            digest, parts, stamps, [self._short(escape_surrogates(to_text(pattern))) for pattern in unmatched]
        )

    def has_same_files(self, task: Task, earlier: KeyParts) -> bool:
        now = {escape_surrogates(to_text(path)): path for path in task_files(task, [], self._disk)}
        paths = {name: to_bytes(name) for name in earlier if name.startswith("/")} | now
        try:
            return all(self._digests.of(path, {}) == earlier.get(name) for name, path in paths.items())
        except Uncacheable:
            return False

    def of_host(self, calls: HostDependencies, stamps: dict[bytes, FileStamp]) -> KeyParts:
        """What depends on the host that runs the task. Raises Unknowable."""
        parts = dict(self._common)
        for program in calls.programs:
            parts[escape_surrogates(f"the program {to_text(program)}")] = self._program(program, calls, stamps)
        return parts | self._variables(calls.variables) if calls.variables else parts

    def calls_beyond(self, task: Task, root: bytes) -> HostDependencies:
        """A worker may not have the suite's own programs yet, so it is asked about their interpreters instead."""
        calls = host_dependencies(task)
        own = programs_within(calls, root)
        digests = {path: self._digests.of(path, {}) for path in own.values()}
        interpreters = [name for path in digests for name in _interpreters(self._disk.source(path), digests[path])]
        return replace(calls, programs=(*(name for name in calls.programs if name not in own), *interpreters))

    def differences(self, old: Mapping[str, bytes], new: Mapping[str, bytes]) -> list[str]:
        return [self._short(name) for name in {**new, **old} if old.get(name) != new.get(name)]

    def changes(self, before: CacheKey, after: CacheKey) -> str:
        """What was touched between two keys of one task."""
        touched = [
            path for path in {**before.stamps, **after.stamps} if before.stamps.get(path) != after.stamps.get(path)
        ]
        names = self.differences(before.parts, after.parts) or [
            self._short(escape_surrogates(to_text(path))) for path in touched
        ]
        return join_truncated(names, 5)

    def _short(self, name: str) -> str:
        return name.removeprefix(escape_surrogates(to_text(self._here)))

    def _variables(self, names: Iterable[bytes]) -> KeyParts:
        values = {name: self._environment.get(name) for name in names}
        # As digests, since a value may be a secret.
        return {f"${name.decode()}": hashlib.sha256(repr(value).encode()).digest() for name, value in values.items()}

    def _program(self, name: bytes, calls: HostDependencies, stamps: dict[bytes, FileStamp], depth: int = 0) -> bytes:
        """Covers a script's interpreter too."""
        if b"\0" in name or (b"\0" in calls.cwd and b"/" in name and not name.startswith(b"/")):
            return b"late"  # it is in a folder of covey's, such as a needed {out}
        environment = self._environment if calls.path is None else {b"PATH": calls.path}
        try:
            path = os.path.join(calls.cwd, name) if b"/" in name else find_program(name, environment, calls.cwd)
        except (OSError, ValueError):
            path = b""
        if (digest := self._digests.of(path, stamps)) == ABSENT:
            raise Uncacheable(f"the program {to_text(name)} is not found")
        for interpreter in _interpreters(path, digest) if depth < 4 else ():
            digest += self._program(interpreter, calls, stamps, depth + 1)
        return digest


def programs_within(calls: HostDependencies, root: bytes) -> dict[bytes, bytes]:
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
