"""The digests of the files that tasks have declared. A glob or a folder is read once for all tasks that name it."""

import hashlib
import os
import stat
import time
from collections.abc import Hashable, Iterable
from typing import Any

from msgspec import Struct

from covey.files.digests import DigestCache, FileStamp, stamp_of
from covey.files.inputs import Uncacheable, judged_files, matches_of
from covey.model.attempt import Contents, KeyParts
from covey.model.reads import ABSENT, Aspect, Read, ReadSet, add_read_set
from covey.model.task import Task
from covey.model.text import escape_surrogates, to_text
from covey.system.walk import NOT_THERE, describe_error, has_wildcard

_CHEAP_SECONDS = 0.002
_AGE_PER_COST = 20
_MAX_QUICK_BYTES = 1 << 16
_MAX_QUICK_FILES = 200


class FileMemo:
    """A cache of what was found out about many files at once. It is cleared when a task may have changed them.

    It is always cleared before a task with needs, if a needed task has run. Unordered tasks cannot rely on each
    other's files, so after those it is cleared only so often that refilling it takes a twentieth of the time.
    """

    def __init__(self) -> None:
        self.found: dict[Hashable, Any] = {}
        self.seconds = 0.0  # how long filling it has taken
        self.generation = 0
        self.has_needed_task_run = False
        self.is_after_last_attempt = True  # whether all of it was found after the latest attempt had ended
        self._since = time.monotonic()

    def clear(self) -> None:
        self.found.clear()
        self.seconds = 0.0
        self.generation += 1
        self.is_after_last_attempt = True
        self._since = time.monotonic()

    def on_attempt(self, is_needed: bool) -> None:
        self.has_needed_task_run |= is_needed
        self.is_after_last_attempt = False
        if self.seconds < _CHEAP_SECONDS or time.monotonic() - self._since > _AGE_PER_COST * self.seconds:
            self.clear()

    def before_task_with_needs(self) -> bool:
        """Forgets all if a needed task has run, and says whether it did."""
        has_run, self.has_needed_task_run = self.has_needed_task_run, False
        if has_run:
            self.clear()
        return has_run


class QuickDigests(DigestCache):
    """Cheap digests for a run without the cache. Large files, and all after the first few, go by size and time."""

    files_left = _MAX_QUICK_FILES

    def begin_input(self) -> None:
        self.files_left = _MAX_QUICK_FILES

    def file_digest(self, path: bytes, status: os.stat_result) -> bytes:
        self.files_left -= 1
        is_small = status.st_size <= _MAX_QUICK_BYTES and self.files_left >= 0
        if is_small or self.files.known_digest(path):
            return super().file_digest(path, status)
        return hashlib.sha256(b"%d %d" % (status.st_size, status.st_mtime_ns)).digest()


class Declared(Struct):
    """A task's declared files as they are now."""

    parts: KeyParts = {}
    """By a file's path, which begins with ./ in the checkout. For a glob, it has the hex digest of a ReadSet."""
    stamps: dict[bytes, Any] = {}
    unmatched: list[bytes] = []
    """The patterns of `inputs` that match nothing."""
    is_from_memo: bool = False


class DeclaredFiles:
    """Computes the digests of tasks' declared files. It adds each glob's matches to `read_sets`, if given."""

    def __init__(self, digests: DigestCache, checkout: bytes, memo: FileMemo, read_sets: Contents | None) -> None:
        self._digests = digests
        self._inside = checkout.rstrip(b"/") + b"/"
        self._memo = memo
        self._read_sets = read_sets

    def of(self, task: Task, more: Iterable[bytes] = ()) -> Declared:
        """Returns its `inputs`, stdin and expected files, and `more`. Raises Uncacheable."""
        declared = Declared()
        try:
            for pattern in () if task.runner else task.inputs:  # a runner's are what to ship
                self._add_input(pattern, declared)
        except OSError as error:
            raise Uncacheable(f"cannot read {describe_error(error)}") from None
        for path in (*judged_files(task), *more):
            if (name := self.name_of(path)) not in declared.parts:
                self._digests.begin_input()
                declared.parts[name] = self._digests.digest(path, declared.stamps)
        return declared

    def name_of(self, path: bytes) -> str:
        text = to_text(b"./" + path[len(self._inside) :] if path.startswith(self._inside) else path)
        return text if text.isascii() else escape_surrogates(text)

    def _add_input(self, pattern: bytes, declared: Declared) -> None:
        self._digests.begin_input()
        found = self._memo.found.get((self, pattern))
        if not (found or has_wildcard(pattern)):
            try:
                status = self._digests.files.stat(pattern)
            except OSError as error:
                if error.errno not in NOT_THERE:
                    raise
                declared.unmatched.append(pattern)
                declared.parts[self.name_of(pattern)] = ABSENT
                return
            if not stat.S_ISDIR(status.st_mode):
                declared.parts[self.name_of(pattern)] = self._digests.digest_with(pattern, status)
                declared.stamps[pattern] = stamp_of(status)
                return
        if not found:
            started = time.monotonic()
            found = self._memo.found[self, pattern] = self._read_matches(pattern)
            self._memo.seconds += time.monotonic() - started
        declared.is_from_memo = True
        declared.parts[self.name_of(pattern)], declared.stamps[pattern], has_matches = found
        if not has_matches:
            declared.unmatched.append(pattern)

    def _read_matches(self, pattern: bytes) -> tuple[bytes, int, bool]:
        """Returns a glob's or a folder's part, a hash of its files' stamps, and whether it has any."""
        stamps: dict[bytes, FileStamp] = {}
        reads = [
            Read(path.removeprefix(self._inside), Aspect.CONTENT, self._digests.digest(path, stamps))
            for path in matches_of(pattern, self._digests.files)
        ]
        digest = add_read_set({} if self._read_sets is None else self._read_sets, ReadSet(reads))
        return digest.encode(), hash(tuple(stamps.items())), bool(reads)
