"""What a coordinator knows of its tasks' files, for the cache and for --resume."""

import os
from collections.abc import Callable
from functools import cached_property

from covey.coordinator.hashing import DeferringDigests
from covey.coordinator.reads import ReadSets, ReadValidator
from covey.files.declared import DeclaredFiles, FileMemo, QuickDigests
from covey.files.inputs import THIS_HOST, InputFileSystem, Uncacheable, checkout_of
from covey.model.attempt import WORKSPACE, KeyParts
from covey.model.result import TaskRecord
from covey.model.task import Task
from covey.model.text import escape_surrogates, to_bytes, to_text
from covey.store.database import Database

_STATE_BYTES = 8
_UNKNOWN = b"?"


class TaskFiles:
    """The files of one run's tasks: the declared ones, and those that earlier results were seen to read."""

    def __init__(
        self, database: Database, root: bytes, disk: InputFileSystem, is_interrupted: Callable[[], object]
    ) -> None:
        self.disk = disk
        self.checkout = checkout_of(root, disk)
        self.real_checkout = os.path.realpath(self.checkout) if disk is THIS_HOST else self.checkout
        self.memo = FileMemo()
        self.read_sets = ReadSets(database)
        folder = to_bytes(database.folder) if disk is THIS_HOST else b""
        self.digests = DeferringDigests(is_interrupted, disk, folder)
        self.declared = DeclaredFiles(self.digests, self.checkout, self.memo, self.read_sets.unstored)
        self._quick = DeclaredFiles(QuickDigests(is_interrupted, disk), self.checkout, self.memo, None)
        self._here = os.getcwdb() if disk is THIS_HOST else root

    @cached_property
    def validator(self) -> ReadValidator:
        return ReadValidator(self.read_sets, self.digests, self.checkout, self.memo)

    def before_task_with_needs(self) -> None:
        if self.memo.before_task_with_needs():
            self.validator.forget_answers()

    def state(self, task: Task, named: list[bytes]) -> KeyParts:
        """Returns what an attempt records of the task's declared files, and of those that its argv has `named`."""
        try:
            return {name: part[-_STATE_BYTES * 2 :] for name, part in self._quick.of(task, named).parts.items()}
        except Uncacheable:
            return {"what it reads": _UNKNOWN}

    def drop_outputs(self, state: KeyParts, task: Task, named: list[bytes]) -> None:
        """Takes the named files out of an ended task's state that it has written, unless it has also declared them."""
        if differing := [name for name, part in self.state(task, named).items() if state.get(name, part) != part]:
            for name in set(differing) - self.state(task, []).keys():
                del state[name]

    def changes_since(self, record: TaskRecord, named: list[bytes], is_local: bool) -> list[str]:
        """Names a result's files that have changed. Those outside the checkout count only if `is_local`."""
        changed = []
        attempt = record.attempts[0]
        if record.task and attempt.declared:
            now = self.state(record.task, named)
            paths = (name for name in attempt.declared if name.startswith(("./", "/")))
            changed = [self.label(name) for name in paths if now.get(name) != attempt.declared[name]]
            if _UNKNOWN in attempt.declared.values():
                changed.append("a file that covey could not read")
        if attempt.reads:
            is_shipped = WORKSPACE in attempt.late
            paths_read = self.validator.changes(attempt.reads, is_shipped, "" if is_local else None, may_ask=False)
            changed += map(self.label, paths_read)
        return list(dict.fromkeys(changed))

    def label(self, name: str | bytes) -> str:
        """Returns a path, or the name of a key's part, as messages have it."""
        path = to_bytes(name) if isinstance(name, str) else name
        if path.startswith(b"./"):
            path = self.checkout + path[1:]
        if path.startswith(b"/"):
            path = os.path.normpath(path)
            path = b"." if path == self._here else path.removeprefix(self._here + b"/")
        return escape_surrogates(to_text(path))
