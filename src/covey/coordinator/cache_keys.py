"""Makes the key under which a task's results are cached: a digest of all that is known before it runs."""

import fnmatch
import hashlib
import re
from collections.abc import Mapping
from functools import cached_property

from msgspec import Struct, msgpack
from msgspec.structs import replace

from covey.coordinator.task_files import TaskFiles
from covey.files.blobs import DamagedStore
from covey.files.declared import Declared
from covey.files.host_parts import (
    JUDGING_PART,
    JUDGING_REVISION,
    PLATFORM_PART,
    HostParts,
    for_remote_host,
    host_dependencies,
    host_identity,
    named_variables,
    programs_within,
)
from covey.files.inputs import Uncacheable, files_of_services, named_files
from covey.model.attempt import Attempt, KeyParts
from covey.model.ids import without_repeat
from covey.model.reads import Aspect, Read, ReadSet, add_read_set, unpack_read_set
from covey.model.task import HostDependencies, Resources, Task
from covey.model.text import escape_surrogates, to_bytes, to_text
from covey.model.worker import HostIdentity, Worker
from covey.protocol.worker import HostProbed
from covey.system.host import VOLATILE_VARIABLES, task_environment

DEFINITION_PART = "its definition"
ENVIRONMENT_PART = "the environment"
SHIPPED_PART = {"whether its files are shipped": b"yes"}
_SET_DIGEST_BYTES = 64  # a part of this length is the hex digest of a ReadSet with its members


class NotProbed(Exception):
    """Raised when a remote worker must first be asked about a task's programs."""

    def __init__(self, dependencies: HostDependencies) -> None:
        self.dependencies = dependencies


class CacheKey(Struct):
    """A task's key, with the parts that it is made of."""

    digest: str
    parts: KeyParts
    declared: Declared
    remote: HostProbed | None = None
    of_host: KeyParts = {}  # those of the parts that are variables and programs

    def read_sets(self) -> list[str]:
        return [part.decode() for part in self.parts.values() if len(part) == _SET_DIGEST_BYTES and part.isalnum()]


class CacheKeyBuilder:
    """A builder of cache keys, which remembers for one run what it has learnt about the hosts."""

    def __init__(self, files: TaskFiles, root: bytes) -> None:
        self._files = files
        self._root = root
        self._checkout = files.checkout.rstrip(b"/")
        self._root_in_checkout = b"\0" + root.removeprefix(self._checkout)
        self._encode = msgpack.Encoder().encode
        self.probed: dict[tuple[str, HostDependencies], HostProbed] = {}
        self._environments: dict[tuple[str, ...], KeyParts] = {}

    @cached_property
    def _own_identity(self) -> HostIdentity:
        return host_identity(task_environment(), self._files.checkout)

    @cached_property
    def _own_parts(self) -> HostParts:
        return HostParts(task_environment(), self._files.digests)

    def identity_of(self, worker: Worker) -> HostIdentity:
        return worker.identity or self._own_identity

    def build(self, task: Task, worker: Worker, is_observed: bool, further: KeyParts) -> CacheKey:
        """Returns a task's key, with `further` parts. Raises Uncacheable and NotProbed."""
        dependencies = None
        more: list[bytes] = []
        if not is_observed:
            dependencies = host_dependencies(task)
            more = named_files(task, self._files.disk)
        elif task.tools and not task.runner:
            dependencies = replace(host_dependencies(task), programs=tuple(task.tools), variables=())
        if is_observed and task.services:  # which are not observed with it
            more = files_of_services(task, self._files.disk)
        if dependencies and worker.is_remote:
            more += programs_within(dependencies, self._root).values()
        declared = self._files.declared.of(task, more)
        key = CacheKey("", {DEFINITION_PART: self._definition(task), **declared.parts, **further}, declared)
        if dependencies:
            key.of_host |= self._host_parts(key, dependencies, worker)
        if is_observed:
            key.of_host |= self._environment(task, worker)
            key.of_host.pop(PLATFORM_PART, None)
            key.parts[PLATFORM_PART] = self.identity_of(worker).platform
        key.parts |= key.of_host
        key.parts[JUDGING_PART] = JUDGING_REVISION
        if worker.gets_files:  # a task that sees only its own files may end otherwise than one that sees all
            key.parts |= SHIPPED_PART
        key.digest = hashlib.sha256(self._encode(key.parts)).hexdigest()[:40]
        return key

    def host_changes(self, task: Task, attempt: Attempt) -> list[str]:
        """Names the variables and programs that are other on this host than they were for an attempt."""
        try:
            now = self.build(task, Worker("", Resources()), ENVIRONMENT_PART in attempt.of_host, {}).of_host
        except Uncacheable:
            return ["one of its programs"]
        return self.differences(attempt.of_host, now)

    def differences(self, old: Mapping[str, bytes], new: Mapping[str, bytes]) -> list[str]:
        """Names the parts that differ, or for a glob and for the environment, their members."""
        names: list[str | bytes] = []
        for name in {**new, **old}:
            if old.get(name) != new.get(name):
                before = self._members(old.get(name, b""))
                after = self._members(new.get(name, b""))
                differing = [each for each in {**after, **before} if before.get(each) != after.get(each)]
                prefix = b"" if name == ENVIRONMENT_PART else b"./"
                names += [each if each.startswith(b"/") else prefix + each for each in differing] or [name]
        return list(dict.fromkeys(map(self._files.label, names)))

    def _members(self, part: bytes) -> dict[bytes, bytes]:
        if len(part) != _SET_DIGEST_BYTES or not part.isalnum():
            return {}
        try:
            return {
                read.path: read.state for read in unpack_read_set(self._files.read_sets.packed(part.decode())).reads
            }
        except DamagedStore:
            return {}

    def _definition(self, task: Task) -> bytes:
        """Returns a digest of the task that is the same in another checkout."""
        essence = task.essence()
        essence.id = without_repeat(task.id)
        essence.inputs = []  # each is the name of a part
        if task.command.cwd == self._root:
            essence.command = replace(task.command, cwd=self._root_in_checkout)
        data = self._encode(essence)
        if self._checkout and self._checkout in data:  # MessagePack has each text's length, which repr does without
            data = repr(essence).replace(repr(self._checkout)[2:-1], "\0").encode()
        return hashlib.sha256(data).digest()

    def _host_parts(self, key: CacheKey, dependencies: HostDependencies, worker: Worker) -> KeyParts:
        if worker.is_remote:
            dependencies = for_remote_host(dependencies, self._root, self._files.digests)
            key.remote = self.probed.get((worker.name, dependencies))
            if not key.remote:
                raise NotProbed(dependencies)
            if key.remote.problem:
                raise Uncacheable(key.remote.problem)
        parts = key.remote.parts if key.remote else self._own_parts.of(dependencies, key.declared.stamps)
        checkout = escape_surrogates(to_text(self._files.checkout)) + "/"
        return {name.replace(checkout, ""): part for name, part in parts.items()}

    def _environment(self, task: Task, worker: Worker) -> KeyParts:
        identity = self.identity_of(worker)
        memo_key = worker.name, *task.volatile_env
        parts = self._environments.get(memo_key)
        if parts is None:
            patterns = "|".join(map(fnmatch.translate, [*VOLATILE_VARIABLES, *task.volatile_env]))
            is_volatile = re.compile(to_bytes(patterns)).match
            counted = {name: digest for name, digest in identity.variables.items() if not is_volatile(name)}
            read_set = ReadSet([Read(b"$" + name, Aspect.CONTENT, digest) for name, digest in counted.items()])
            digest = add_read_set(self._files.read_sets.unstored, read_set)
            parts = self._environments[memo_key] = {ENVIRONMENT_PART: digest.encode()}
        if named := named_variables(task):  # even a volatile one counts, unless the suite itself has called it so
            names = (name.decode() for name in named)
            kept = [name for name in names if not any(fnmatch.fnmatchcase(name, each) for each in task.volatile_env)]
            return parts | {f"${name}": identity.variables.get(name.encode(), b"") for name in kept}
        return parts
