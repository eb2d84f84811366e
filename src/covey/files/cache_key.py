"""Computes the key under which a task's result is cached."""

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

DEFINITION_PART = "its definition"
PLATFORM_PART = "the platform"
JUDGING_PART = "covey's way of judging"
"""The names of a key's parts are hashed and stored, so they never change."""
_JUDGING_REVISION = b"3"
"""Raised whenever something that was green no longer is, so that the cache does not serve it."""
_INFLUENTIAL_VARIABLE = re.compile(rb"LD_\w+|DYLD_\w+|LANG|LC_\w+|TZ|PYTHONPATH")
"""Inherited variables that change what almost any program does. Others count if the command names them."""
_MAX_INTERPRETER_DEPTH = 4
_NAMED_VARIABLE = re.compile(rb"\$\{?#?([A-Za-z_]\w*)")


class CacheKey(Struct):
    """A task's key, with the parts that it is made of."""

    digest: str
    parts: KeyParts
    stamps: dict[bytes, FileStamp]
    """The stamp of each file that was read for it."""
    unmatched: list[str]
    """The patterns of `inputs` that matched nothing."""


def host_dependencies(task: Task) -> HostDependencies:
    command = task.command
    text = b" ".join(command.script.texts if command.script else command.argv)
    variables = (*_NAMED_VARIABLE.findall(text), *_in_arithmetic(text)) if b"$" in text else ()
    programs = (command.argv[0] if command.argv else SHELL, *task.tools)
    programs += tuple(each.command.argv[0] for each in task.services if each.command.argv)
    return HostDependencies(programs, command.cwd, command.env.get(b"PATH"), variables)


class CacheKeyBuilder:
    """The maker of one run's cache keys, which remembers the digests of files."""

    def __init__(
        self, environment: dict[bytes, bytes], is_interrupted: Callable[[], object], files: InputFileSystem = THIS_HOST
    ) -> None:
        self._environment = environment
        self._files = files
        self._digests = DigestCache(is_interrupted, files)
        self._common = {PLATFORM_PART: f"{sys.platform} {os.uname().machine} {libc_version()}".encode()}
        self._common[JUDGING_PART] = _JUDGING_REVISION
        self._common |= self._variables(filter(_INFLUENTIAL_VARIABLE.fullmatch, sorted(environment)))
        self._here = os.path.join(os.getcwdb(), b"")
        self._encode = msgpack.Encoder().encode

    def build(
        self, task: Task, cpus: int, needed: Mapping[str, list[FileEntry]], remote: tuple[bytes, KeyParts] | None = None
    ) -> CacheKey:
        """Returns a task's key, or raises Uncacheable.

        For a remote worker, `remote` has the suite's folder and the worker's `host_parts` of the `remote_dependencies`.
        """
        unmatched: list[bytes] = []
        stamps: dict[bytes, FileStamp] = {}
        parts = {DEFINITION_PART: hashlib.sha256(self._encode((task, cpus))).digest()}
        for path in task_files(task, unmatched, self._files):
            parts[escape_surrogates(to_text(path))] = self._digests.digest(path, stamps)
        for name, entries in needed.items():
            parts[f"{{needs.{name}}}"] = hashlib.sha256(self._encode(entries)).digest()
        if remote:
            for path in programs_within(host_dependencies(task), remote[0]).values():
                parts[escape_surrogates(to_text(path))] = self._digests.digest(path, stamps)
        parts |= remote[1] if remote else self.host_parts(host_dependencies(task), stamps)
        digest = hashlib.sha256(self._encode(parts)).hexdigest()[:40]
        return CacheKey(
            digest, parts, stamps, [self._relative(escape_surrogates(to_text(pattern))) for pattern in unmatched]
        )

    def has_same_files(self, task: Task, earlier: KeyParts) -> bool:
        """Says whether the task's files are as they were when the `earlier` parts were made."""
        now = {escape_surrogates(to_text(path)): path for path in task_files(task, [], self._files)}
        paths = {name: to_bytes(name) for name in earlier if name.startswith("/")} | now
        try:
            return all(self._digests.digest(path, {}) == earlier.get(name) for name, path in paths.items())
        except Uncacheable:
            return False

    def host_parts(self, dependencies: HostDependencies, stamps: dict[bytes, FileStamp]) -> KeyParts:
        """Returns the parts that depend on the host that runs the task. Raises Uncacheable."""
        parts = dict(self._common)
        for program in dependencies.programs:
            parts[escape_surrogates(f"the program {to_text(program)}")] = self._program(program, dependencies, stamps)
        return parts | self._variables(dependencies.variables) if dependencies.variables else parts

    def remote_dependencies(self, task: Task, root: bytes) -> HostDependencies:
        """Returns what to ask a worker about. It may lack the suite's own programs, so their interpreters stand for
        them.
        """
        dependencies = host_dependencies(task)
        own = programs_within(dependencies, root)
        digests = {path: self._digests.digest(path, {}) for path in own.values()}
        interpreters = [name for path in digests for name in _interpreters(self._files.source(path), digests[path])]
        return replace(
            dependencies, programs=(*(name for name in dependencies.programs if name not in own), *interpreters)
        )

    def differences(self, old: Mapping[str, bytes], new: Mapping[str, bytes]) -> list[str]:
        """Returns the names of the parts that differ."""
        return [self._relative(name) for name in {**new, **old} if old.get(name) != new.get(name)]

    def changes(self, before: CacheKey, after: CacheKey) -> str:
        """Names what was touched between two keys of one task."""
        touched = [
            path for path in {**before.stamps, **after.stamps} if before.stamps.get(path) != after.stamps.get(path)
        ]
        names = self.differences(before.parts, after.parts) or [
            self._relative(escape_surrogates(to_text(path))) for path in touched
        ]
        return join_truncated(names, 5)

    def _relative(self, name: str) -> str:
        return name.removeprefix(escape_surrogates(to_text(self._here)))

    def _variables(self, names: Iterable[bytes]) -> KeyParts:
        values = {name: self._environment.get(name) for name in names}
        # As digests, since a value may be a secret.
        return {f"${name.decode()}": hashlib.sha256(repr(value).encode()).digest() for name, value in values.items()}

    def _program(
        self, name: bytes, dependencies: HostDependencies, stamps: dict[bytes, FileStamp], depth: int = 0
    ) -> bytes:
        """Returns the digest of a program and, if it is a script, of its interpreter."""
        if b"\0" in name or (b"\0" in dependencies.cwd and b"/" in name and not name.startswith(b"/")):
            return b"late"  # it is in a folder of covey's, such as a needed {out}
        environment = self._environment if dependencies.path is None else {b"PATH": dependencies.path}
        try:
            path = (
                os.path.join(dependencies.cwd, name)
                if b"/" in name
                else find_program(name, environment, dependencies.cwd)
            )
        except (OSError, ValueError):
            path = b""
        digest = self._digests.digest(path, stamps)
        if digest == ABSENT:
            raise Uncacheable(f"the program {to_text(name)} is not found")
        if depth < _MAX_INTERPRETER_DEPTH:
            for interpreter in _interpreters(path, digest):
                digest += self._program(interpreter, dependencies, stamps, depth + 1)
        return digest


def programs_within(dependencies: HostDependencies, root: bytes) -> dict[bytes, bytes]:
    """Returns the path of each program that is named by a path in the suite's folder."""
    paths = {name: os.path.join(dependencies.cwd, name) for name in dependencies.programs if b"/" in name}
    return {name: path for name, path in paths.items() if path.startswith(root + b"/") and b"\0" not in path}


def _in_arithmetic(text: bytes) -> list[bytes]:
    """Returns the names within $((...)), where a variable needs no $ of its own."""
    return re.findall(rb"\b[A-Za-z_]\w*", b" ".join(re.findall(rb"\$\(\(.*\)\)", text)))


@functools.lru_cache(maxsize=1024)
def _interpreters(path: bytes, _digest: bytes) -> list[bytes]:
    """Returns the interpreter that a script's first line names. The digest keeps the memo from going stale."""
    try:
        with open(path, "rb") as file:
            line = file.readline(256)
    except OSError:
        return []
    words = line[2:].split() if line.startswith(b"#!") else []
    if words and words[0].endswith(b"/env"):
        return [word for word in words[1:] if not word.startswith(b"-") and b"=" not in word][:1]
    return words[:1]
