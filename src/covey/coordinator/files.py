"""Decides which attempts have files for the coordinator to keep track of, so that the others cost it nothing."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec.structs import replace

from covey.files.inputs import InputFileSystem, checkout_of, named_file, named_files, possible_paths
from covey.model.attempt import Attempt, KeyParts
from covey.model.result import TaskRecord
from covey.model.task import JudgeSpec, Task
from covey.store.database import Database
from covey.system.walk import WalkStopped

if TYPE_CHECKING:
    from covey.coordinator.cache_keys import CacheKeyBuilder
    from covey.coordinator.task_files import TaskFiles

_ABSENCE_SECONDS = 1.0  # about as long as a prefetched task may wait between this look and its start


class FileTracker:
    """The record of each attempt's declared files, by which a resume tells whether its result still stands."""

    def __init__(
        self, database: Database, root: bytes, disk: InputFileSystem, is_interrupted: Callable[[], object]
    ) -> None:
        self._arguments = database, root, disk, is_interrupted
        self._root = root
        self._disk = disk
        self.checkout = checkout_of(root, disk)
        self._inside = self.checkout.rstrip(b"/") + b"/"
        self.is_in_use = False
        self.remembers_absence = False
        """Whether a word that has just named no file is not looked up again. No task may then wait for another."""
        self._absent: set[bytes] = set()  # such words, in the suite's folder
        self._absent_until = 0.0
        self._started: dict[int, tuple[KeyParts, list[bytes]]] = {}  # by position, with the files that its argv names

    @cached_property
    def files(self) -> TaskFiles:
        from covey.coordinator.task_files import TaskFiles

        self.is_in_use = True
        return TaskFiles(*self._arguments)

    @cached_property
    def keys(self) -> CacheKeyBuilder:
        from covey.coordinator.cache_keys import CacheKeyBuilder

        return CacheKeyBuilder(self.files, self._root)

    def before_attempt(self, position: int, task: Task) -> KeyParts:
        """Records a task's declared files as they are now, and returns that."""
        named = self._named_lately(task) if self.remembers_absence else self._named(task)
        if not (named or task.command.stdin or task.judging.expect or (task.inputs and not task.runner)):
            return {}
        self._started[position] = self.files.state(task, named), named
        return self._started[position][0]

    def state_of_inputs(self, task: Task) -> KeyParts:
        """Returns the present state of just a task's `inputs` and its standard input."""
        return self.files.state(replace(task, judging=JudgeSpec()), []) if task.inputs or task.command.stdin else {}

    def after_attempt(self, position: int, task: Task, attempt: Attempt, is_awaited: bool) -> None:
        """Gives an attempt that has run its declared files. It need not be called unless the tracker `is_in_use`."""
        self.files.memo.on_attempt(is_awaited)
        if started := self._started.pop(position, None):
            attempt.declared, named = started
            if named:
                with contextlib.suppress(WalkStopped):
                    self.files.drop_outputs(attempt.declared, task, named)

    def changes_since(self, record: TaskRecord, is_local: bool) -> list[str]:
        """Names the files that have changed since a stored result's first attempt."""
        if not (record.task and record.attempts):
            return []
        first = record.attempts[0]
        if first.declared or first.reads or first.of_host:
            changed = self.files.changes_since(record, self._named(record.task), is_local)
            return changed or (self.keys.host_changes(record.task, first) if first.of_host and is_local else [])
        is_of_first_release = record.task.cache and not (record.task.is_observed or record.task.is_declared)
        return ["a file, perhaps,"] if is_of_first_release and record.task.inputs else []

    def close(self) -> None:
        if self.is_in_use:
            self.files.digests.close()

    def _named(self, task: Task) -> list[bytes]:
        return [] if task.runner and not task.test else named_files(task, self._disk, self._inside)

    def _named_lately(self, task: Task) -> list[bytes]:
        """Does what `_named` does with fewer system calls, since the tasks of a matrix repeat the same words."""
        command = task.command
        if not command.argv or command.cwd != self._root or task.services or task.gang:
            return self._named(task)
        if (now := time.monotonic()) > self._absent_until:
            self._absent.clear()
            self._absent_until = now + _ABSENCE_SECONDS
        named = []
        for word in possible_paths(command.argv):
            if word not in self._absent:
                if path := named_file(word, self._root, self._disk, self._inside):
                    named.append(path)
                else:
                    self._absent.add(word)
        return named
