"""Serves tasks from the cache, and decides which results go into it."""

from msgspec import Struct
from msgspec.structs import replace

from covey.files.blobs import DamagedStore, is_blob_intact
from covey.files.cache_key import CacheKey, CacheKeyBuilder
from covey.files.inputs import Uncacheable
from covey.model.attempt import Attempt, KeyParts
from covey.model.ids import without_repeat
from covey.model.result import TaskRecord
from covey.model.task import HostDependencies
from covey.model.text import escape_surrogates, join_truncated, to_bytes
from covey.model.verdict import Verdict
from covey.model.worker import Worker
from covey.protocol.slot import AttemptFinished, StartTask
from covey.protocol.worker import HostProbed, ProbeHost
from covey.store.cache import CacheChange, CacheReader, latest_parts
from covey.store.database import Database
from covey.store.run import read_content
from covey.system.walk import WalkStopped

_KEPT = (Verdict.PASS, Verdict.XFAIL)
_SHIPPED = {"whether its files are shipped": b"yes"}
"""A task that sees only its own files may end otherwise than one that sees all."""


class _Miss(Struct):
    start: StartTask
    why: str
    key: CacheKey | None = None
    worker: str = ""
    remote: tuple[bytes, KeyParts] | None = None


class ResultCache:
    def __init__(self, database: Database, root: bytes, may_read: bool, repeats: bool, keys: CacheKeyBuilder) -> None:
        self._database = database
        self._root = root
        self._may_read = may_read
        self._repeats = repeats
        self._reader = CacheReader(database)
        self._keys = keys
        self._misses: dict[int, _Miss] = {}
        self._changes: dict[int, CacheChange] = {}
        self._probed: dict[tuple[str, HostDependencies], HostProbed] = {}

    def learn(self, worker: Worker, probed: HostProbed) -> None:
        self._probed[worker.name, probed.calls] = probed

    def is_outdated(self, record: TaskRecord) -> bool:
        """Whether one of its files has changed since the cache kept it."""
        if not (record.task and record.task.cache and record.verdict in _KEPT and not self._repeats):
            return False
        earlier = latest_parts(self._database, record.id)
        try:
            return earlier is not None and not self._keys.has_same_files(record.task, earlier)
        except Uncacheable:
            return True

    def look_up(self, position: int, start: StartTask, worker: Worker, slot: int) -> Attempt | ProbeHost | None:
        """Before a task's first attempt. A Probe is what the worker must be asked first."""
        if self._repeats or start.device or start.task.gang:
            why = "covey cannot see what has changed on a device" if start.device else "--repeat"
            why = "a gang's result depends on its hosts and their network" if start.task.gang else why
            self._misses[position] = _Miss(start, f"not used: {why}")
            return None
        try:
            remote = None
            if worker.is_remote:
                calls = self._keys.calls_beyond(start.task, self._root)
                if not (probed := self._probed.get((worker.name, calls))):
                    return ProbeHost(slot, calls)
                if probed.problem:
                    raise Uncacheable(probed.problem)
                start.calls = calls
                remote = (self._root, probed.parts | (_SHIPPED if worker.gets_files else {}))
            key = self._keys.of(start.task, start.cpus, start.needed, remote)
        except Uncacheable as error:
            self._misses[position] = _Miss(start, f"not used: {escape_surrogates(str(error))}")
            return None
        if not self._may_read:
            why = "not read: --no-cache"
        elif (attempt := self._reader.attempt(key.digest)) is None:
            earlier = latest_parts(self._database, start.task.id)
            changed = earlier and join_truncated(self._keys.differences(earlier, key.parts), 5)
            why = f"missed: {changed} changed" if changed else "missed: it has no green result of this task"
        elif self._is_whole(attempt):
            attempt.cached = True
            attempt.cache_note = ""
            attempt.notes = list(dict.fromkeys([*attempt.notes, *_notes(key)]))
            attempt.slot = slot
            self._changes[position] = CacheChange(key.digest)
            return attempt
        else:
            why = "missed: its output or a file of its {out} is damaged, or gone from the store"
        self._misses[position] = _Miss(start, why, key, worker.name, remote)
        return None

    def _is_whole(self, attempt: Attempt) -> bool:
        """Says whether all that a cached attempt has left still matches its hash. A miss then stores it anew."""
        if not (digests := attempt.digests()):
            return True
        state = to_bytes(self._database.folder)
        if not all(is_blob_intact(state, digest) for digest in {file.digest for file in attempt.files} if digest):
            return False
        outputs = replace(attempt, files=[]).digests() if attempt.files else digests
        try:
            for digest in outputs:
                read_content(self._database, digest)
        except DamagedStore:
            return False
        return True

    def after_attempt(self, position: int, ended: AttemptFinished) -> None:
        """At once, while the files are as the task left them."""
        if not (miss := self._misses.get(position)):
            return
        attempt = ended.attempt
        attempt.cache_note = miss.why
        if not miss.key or attempt.verdict is Verdict.CANCELLED or attempt.lost or attempt.number > 1:
            return
        attempt.notes += _notes(miss.key)
        if attempt.verdict not in _KEPT:  # an older green result under this key has just been disproved
            self._changes[position] = CacheChange(miss.key.digest, forget=True)
            return
        start = miss.start
        try:
            if attempt.may_lack_files:
                raise Uncacheable("it may have missed a file")
            if ended.lacked == "service":
                raise Uncacheable("one of its services ended during it")
            if miss.remote and start.calls and (ended.host_parts or {}) | _SHIPPED != miss.remote[1] | _SHIPPED:
                self._probed.pop((miss.worker, start.calls), None)
                raise Uncacheable(f"its programs changed on {miss.worker}")
            changes = self._keys.changes(miss.key, self._keys.of(start.task, start.cpus, start.needed, miss.remote))
            obstacle = changes and f"{changes} changed while it ran"
        except Uncacheable as error:
            obstacle = escape_surrogates(str(error))
        except WalkStopped:
            obstacle = "the run was stopped"
        if obstacle:
            attempt.cache_note += f"; not kept: {obstacle}"
        else:
            self._changes[position] = CacheChange(miss.key.digest, miss.start.task.id, attempt, miss.key.parts)

    def change_for(self, record: TaskRecord) -> CacheChange | None:
        miss = self._misses.pop(record.position, None)
        # A run that checks the cache's word takes back all that the cache has of a task that it finds wanting.
        if miss and (self._repeats or not self._may_read) and record.verdict not in (*_KEPT, Verdict.CANCELLED):
            self._changes[record.position] = CacheChange("", without_repeat(record.id), forget=True)
        return self._changes.pop(record.position, None)


def _notes(key: CacheKey) -> list[str]:
    return [f"no file matches {pattern} of its `inputs`" for pattern in key.unmatched]
