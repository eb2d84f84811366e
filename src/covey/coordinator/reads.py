"""Keeps a run's read sets, and checks whether they still hold: here, or for a worker's own files by asking it."""

import itertools
import os
import time
from collections import defaultdict

from covey.coordinator.hashing import DeferringDigests
from covey.files.blobs import DamagedStore
from covey.files.declared import FileMemo
from covey.files.states import MAX_CHANGES, ReadChecker
from covey.model.attempt import Contents
from covey.model.reads import ReadSet, unpack_read_set
from covey.model.worker import Worker
from covey.protocol.slot import ReadsChecked
from covey.store.database import Database, read_content

_MAX_HELD = 20_000
_GONE = b"the record of its reads"
_UNANSWERED = b"a file of its worker's, perhaps,"


class ReadSets:
    """The packed read sets that a run has met, of which the `unstored` ones go to the store with the next result."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._held: Contents = {}
        self.unstored: Contents = {}

    def packed(self, digest: str) -> bytes:
        """Returns a set. Raises DamagedStore."""
        return self.unstored.get(digest) or self._held.get(digest) or read_content(self._database, digest)

    def take_unstored(self) -> Contents:
        if not self.unstored:
            return {}
        taken = {digest: data for digest, data in self.unstored.items() if digest not in self._held}
        self.unstored.clear()
        if len(self._held) > _MAX_HELD:  # the older ones have been committed by now
            self._held = dict(itertools.islice(self._held.items(), _MAX_HELD // 2, None))
        self._held |= taken
        return taken


class ReadValidator:
    """A checker of whether files are as a result read them. `unasked` has the sets that only a worker can check."""

    def __init__(self, sets: ReadSets, digests: DeferringDigests, checkout: bytes, memo: FileMemo) -> None:
        self._sets = sets
        self._digests = digests
        self._memo = memo
        self._checkers = {
            False: ReadChecker(digests, os.path.realpath(checkout), is_shipped=False),
            True: ReadChecker(digests, checkout, is_shipped=True),
        }
        self.unasked: Contents = {}
        self._answers: dict[str, dict[str, list[bytes]]] = defaultdict(dict)  # by worker and set

    def on_checked(self, worker: Worker, checked: ReadsChecked) -> None:
        self._answers[worker.name] |= checked.changes

    def forget_answers(self) -> None:
        self._answers.clear()

    def changes(self, digest: str, is_shipped: bool, host: str | None, may_ask: bool) -> list[bytes]:
        """Returns the first changed paths of a set and its subsets.

        `host` is the remote worker whose own files count, or empty for this host's, or None if none are to be checked.
        """
        known: dict[str, list[bytes]] = self._memo.found.setdefault((is_shipped, host), {})
        if digest in known:
            return known[digest]
        started = time.monotonic()
        pending: list[tuple[str, ReadSet | None]] = [(digest, None)]  # not by recursion: a session's is a long chain
        while pending:
            name, read_set = pending.pop()
            if read_set:
                changes = [path for subset in read_set.subsets for path in known[subset]]
                if len(changes) < MAX_CHANGES and read_set.reads:
                    changes += self._own_changes(name, read_set, is_shipped, host, may_ask)
                known[name] = changes[:MAX_CHANGES]
            elif name not in known:
                try:
                    read_set = unpack_read_set(self._sets.packed(name))
                except DamagedStore:
                    known[name] = [_GONE]
                    continue
                pending.append((name, read_set))
                pending += [(subset, None) for subset in read_set.subsets if subset not in known]
        self._memo.seconds += time.monotonic() - started
        return known[digest]

    def _own_changes(
        self, digest: str, read_set: ReadSet, is_shipped: bool, host: str | None, may_ask: bool
    ) -> list[bytes]:
        if not read_set.is_absolute or host == "":
            deferred = len(self._digests.deferred)
            changes = self._checkers[is_shipped].changes(read_set)
            return [] if len(self._digests.deferred) > deferred else changes
        if host is None:
            return []
        if digest in self._answers[host]:
            return self._answers[host][digest]
        if may_ask:
            self.unasked[digest] = self._sets.packed(digest)
        return [] if may_ask else [_UNANSWERED]
