"""The parts of a cache key that come from the host that runs a task: its platform, variables and programs."""

import functools
import hashlib
import os
import re
import resource
import sys
from collections.abc import Iterable

from msgspec.structs import replace

from covey.files.digests import DigestCache, FileStamp
from covey.files.inputs import Uncacheable
from covey.model.attempt import KeyParts
from covey.model.command import SHELL, Command
from covey.model.reads import ABSENT
from covey.model.task import HostDependencies, Task
from covey.model.text import escape_surrogates, to_text
from covey.model.worker import HostIdentity
from covey.system.host import find_program, libc_version

PLATFORM_PART = "the platform"
JUDGING_PART = "covey's way of judging"
"""The names of a key's parts are hashed and stored, so they never change."""
JUDGING_REVISION = b"4"
"""Raised whenever something that was green no longer is, so that the cache does not serve it."""
_INFLUENTIAL_VARIABLE = re.compile(rb"LD_\w+|DYLD_\w+|LANG|LC_\w+|TZ|PYTHONPATH")
"""Inherited variables that change what almost any program does. Others count if the command names them."""
_LIMITS = {b"-s": resource.RLIMIT_STACK, b"-v": resource.RLIMIT_AS, b"-f": resource.RLIMIT_FSIZE}
_MAX_INTERPRETER_DEPTH = 4
_NAMED_VARIABLE = re.compile(rb"\$\{?#?([A-Za-z_]\w*)")


def host_identity(environment: dict[bytes, bytes], checkout: bytes) -> HostIdentity:
    from covey.system.seccomp import why_unavailable

    real = os.path.realpath(checkout)
    variables = {
        name: hashlib.sha256(value.replace(checkout, b"\0").replace(real, b"\0")).digest()
        for name, value in sorted(environment.items())
    }
    # The C library's version is left out, since an observed task is seen to read the library itself.
    platform = f"{sys.platform} {os.uname().machine} {'root' if os.geteuid() == 0 else 'user'}"
    variables |= {b"(ulimit %s)" % flag: b"%d" % resource.getrlimit(limit)[0] for flag, limit in _LIMITS.items()}
    return HostIdentity(platform.encode(), variables, why_unavailable())


def named_variables(task: Task) -> tuple[bytes, ...]:
    """Returns the variables that its command, or a service's, names with $."""
    text = _text_of(task.command)
    for service in task.services:
        text += b" " + _text_of(service.command)
    return (*_NAMED_VARIABLE.findall(text), *_in_arithmetic(text)) if b"$" in text else ()


def _text_of(command: Command) -> bytes:
    return b" ".join(command.script.texts if command.script else command.argv)


def host_dependencies(task: Task) -> HostDependencies:
    command = task.command
    programs = (command.argv[0] if command.argv else SHELL, *task.tools)
    programs += tuple(each.command.argv[0] for each in task.services if each.command.argv)
    return HostDependencies(programs, command.cwd, command.env.get(b"PATH"), named_variables(task))


def for_remote_host(dependencies: HostDependencies, root: bytes, digests: DigestCache) -> HostDependencies:
    """Returns what to ask a worker about. It may lack the suite's own programs, so it gets their interpreters."""
    own = programs_within(dependencies, root)
    sources = {digests.files.source(path): digests.digest(path, {}) for path in own.values()}
    interpreters = [name for source, digest in sources.items() for name in _interpreters(source, digest)]
    return replace(dependencies, programs=(*(name for name in dependencies.programs if name not in own), *interpreters))


class HostParts:
    """Computes the parts of a task's cache key that depend on this host."""

    def __init__(self, environment: dict[bytes, bytes], digests: DigestCache) -> None:
        self._environment = environment
        self._digests = digests
        self._common = {PLATFORM_PART: f"{sys.platform} {os.uname().machine} {libc_version()}".encode()}
        self._common |= self._variables(filter(_INFLUENTIAL_VARIABLE.fullmatch, sorted(environment)))

    def of(self, dependencies: HostDependencies, stamps: dict[bytes, FileStamp]) -> KeyParts:
        """Returns the parts that depend on the host that runs the task. Raises Uncacheable."""
        parts = dict(self._common)
        for program in dependencies.programs:
            parts[escape_surrogates(f"the program {to_text(program)}")] = self._program(program, dependencies, stamps)
        return parts | self._variables(dependencies.variables) if dependencies.variables else parts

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
        cwd = dependencies.cwd
        try:
            path = os.path.join(cwd, name) if b"/" in name else find_program(name, environment, cwd)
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
