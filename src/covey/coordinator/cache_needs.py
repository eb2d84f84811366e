"""Adds to a task's cache key the tasks that it needs, and whether other tasks wait for it."""

import hashlib
from collections.abc import Sequence

from msgspec import msgpack

from covey.coordinator.cache_keys import CacheKey
from covey.coordinator.children import ChildTasks, NeededOutputs
from covey.files.inputs import Uncacheable
from covey.model.attempt import Attempt, KeyParts
from covey.model.ids import readable_id, task_name
from covey.model.matrix import GroupMemo, NeedGroup, groups_of
from covey.model.reads import Effects
from covey.model.task import CHECKPOINT, Task
from covey.model.text import to_bytes
from covey.model.worker import Worker
from covey.scheduler.tasks import TaskTable

_EFFECTS_PART = "whether another task waits for it"


class TaskDependencies:
    """A builder of the parts of a cache key that come from other tasks, and from a task's place in the run."""

    def __init__(self, table: TaskTable, outputs: NeededOutputs, children: ChildTasks, store: str) -> None:
        self._table = table
        self._outputs = outputs
        self._children = children
        self._store = to_bytes(store)
        self._identities: dict[str, bytes] = {}  # by id, of the needed results that the cache has served or kept
        self._of_group = GroupMemo(self._identity_of_group)

    def effects_of(self, task: Task) -> Effects:
        if task.runner and not task.test:  # its tests find for themselves what they need
            return Effects.LASTING
        if self._children.is_awaited(task):
            return Effects.ALL if self._children.is_plainly_needed(task) else Effects.ALL_BUT_LOGS
        return Effects.NONE if task.test else Effects.LASTING

    def on_cached(self, task: Task, key: CacheKey, attempt: Attempt) -> None:
        if self._children.is_awaited(task):
            self._identities[task.id] = (key.digest + attempt.reads).encode()

    def forget(self, task: Task) -> None:
        self._identities.pop(task.id, None)

    def parts_of(self, task: Task, position: int | None, cpus: int, worker: Worker, is_observed: bool) -> KeyParts:
        """Returns the parts of a task's key that are not in the task or its files. Raises Uncacheable."""
        parts = {_EFFECTS_PART: b"%d" % self.effects_of(task)} if is_observed else {}
        command = task.command
        if CHECKPOINT in command.late:
            raise Uncacheable("it has a {checkpoint}, through which it may depend on earlier attempts")
        if command.late or task.services:
            for name, files in self._outputs.needed_by(task).items():
                parts[f"{{needs.{name}}}" if name in command.needs else name] = hashlib.sha256(
                    msgpack.encode(files)
                ).digest()
            versions = self._outputs.work.setup_versions
            named = [*command.late, *(name for service in task.services for name in service.command.late)]
            parts |= {f"[{name}]": versions[name] for name in named if name in versions}
            if "cpus" in command.late and not task.test:
                parts["{cpus}"] = b"%d" % cpus
            has_lasting_folder = command.work or "shared" in command.late or versions.keys() & set(command.late)
            if has_lasting_folder:  # what it read there was in one store, or on one worker
                place = self._store, worker.is_remote and worker.name, self._outputs.work.paths(task, worker)
                parts["the place of its {work} or {shared}"] = hashlib.sha256(msgpack.encode(place)).digest()
        if not is_observed and position is not None and (needs := self._table.needs(position)):
            parts |= self._plain_needs(needs, task)
        return parts

    def _plain_needs(self, needs: Sequence[int], task: Task) -> KeyParts:
        """Returns a part for the needs whose {out} it does not name, since it may use whatever else they have made."""
        named = set(task.command.needs.values())
        if task.command.gathers:
            named.update(id for id in map(self._table.id, needs) if task_name(id) in task.command.gathers)
        identities = [self._without(group, named) if named else self._of_group(group) for group in groups_of(needs)]
        return {"a task that it needs": hashlib.sha256(b"".join(identities)).digest()} if any(identities) else {}

    def _without(self, group: NeedGroup, named: set[str]) -> bytes:
        plain = [position for position in group if self._table.id(position) not in named]
        return self._identity_of_group(plain) if plain else b""

    def _identity_of_group(self, group: NeedGroup) -> bytes:
        digest = hashlib.sha256()
        for position in group:
            id = self._table.id(position)
            if id in self._identities:
                digest.update(self._identities[id])
            elif position not in self._table.children and self._table.config.source.task(position).is_group:
                digest.update(b"".join(map(self._of_group, groups_of(self._table.needs(position)))))
            else:
                raise Uncacheable(f"it needs {readable_id(id)}, which is not cached and may have made anything")
        return digest.digest()
