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

_CACHED_VERDICTS = (Verdict.PASS, Verdict.XFAIL)
SHIPPED_PART = {"whether its files are shipped": b"yes"}
"""A part of the key, since a task that sees only its own files may end otherwise than one that sees all."""


class _CacheMiss(Struct):
    """Why the cache did not serve a task, with the key that the task had before it started."""

    start: StartTask
    why: str
    key: CacheKey | None = None
    worker: str = ""
    remote: tuple[bytes, KeyParts] | None = None


class ResultCache:
    """One run's use of the cache. It makes a key just before a task starts, and again when it ends."""

    def __init__(self, database: Database, root: bytes, may_read: bool, repeats: bool, keys: CacheKeyBuilder) -> None:
        self._database = database
        self._root = root
        self._may_read = may_read
        self._repeats = repeats
        self._reader = CacheReader(database)
        self._keys = keys
        self._misses: dict[int, _CacheMiss] = {}
        self._changes: dict[int, CacheChange] = {}
        self._probed: dict[tuple[str, HostDependencies], HostProbed] = {}

    def on_probed(self, worker: Worker, probed: HostProbed) -> None:
        self._probed[worker.name, probed.dependencies] = probed

    def is_outdated(self, record: TaskRecord) -> bool:
        """Says whether one of a task's files has changed since the cache kept its result."""
        if not (record.task and record.task.cache and record.verdict in _CACHED_VERDICTS and not self._repeats):
            return False
        earlier = latest_parts(self._database, record.id)
        try:
            return earlier is not None and not self._keys.has_same_files(record.task, earlier)
        except Uncacheable:
            return True

    def look_up(self, position: int, start: StartTask, worker: Worker, slot: int) -> Attempt | ProbeHost | None:
        """Returns the cached attempt, or what the worker must be asked first, or None for a miss."""
        if self._repeats or start.device or start.task.gang:
            why = "covey cannot see what has changed on a device" if start.device else "--repeat"
            if start.task.gang:
                why = "a gang's result depends on its hosts and their network"
            self._misses[position] = _CacheMiss(start, f"not used: {why}")
            return None
        try:
            remote = None
            if worker.is_remote:
                dependencies = self._keys.remote_dependencies(start.task, self._root)
                probed = self._probed.get((worker.name, dependencies))
                if not probed:
                    return ProbeHost(dependencies)
                if probed.problem:
                    raise Uncacheable(probed.problem)
                start.dependencies = dependencies
                remote = (self._root, probed.parts | (SHIPPED_PART if worker.gets_files else {}))
            key = self._keys.build(start.task, start.cpus, start.needed, remote)
        except Uncacheable as error:
            self._misses[position] = _CacheMiss(start, f"not used: {escape_surrogates(str(error))}")
            return None
        if not self._may_read:
            why = "not read: --no-cache"
        elif (attempt := self._reader.attempt(key.digest)) is None:
            earlier = latest_parts(self._database, start.task.id)
            changed = earlier and join_truncated(self._keys.differences(earlier, key.parts), 5)
            why = f"missed: {changed} changed" if changed else "missed: it has no green result of this task"
        elif self._is_intact(attempt):
            attempt.cached = True
            attempt.cache_note = ""
            attempt.notes = list(dict.fromkeys([*attempt.notes, *_notes(key)]))
            attempt.slot = slot
            self._changes[position] = CacheChange(key.digest)
            return attempt
        else:
            why = "missed: its output or a file of its {out} is damaged, or gone from the store"
        self._misses[position] = _CacheMiss(start, why, key, worker.name, remote)
        return None

    def _is_intact(self, attempt: Attempt) -> bool:
        """Says whether all that a cached attempt has left still matches its hash. A miss then stores it anew."""
        digests = attempt.digests()
        if not digests:
            return True
        store = to_bytes(self._database.folder)
        if not all(is_blob_intact(store, digest) for digest in {file.digest for file in attempt.files} if digest):
            return False
        outputs = replace(attempt, files=[]).digests() if attempt.files else digests
        try:
            for digest in outputs:
                read_content(self._database, digest)
        except DamagedStore:
            return False
        return True

    def on_attempt(self, position: int, finished: AttemptFinished) -> None:
        """Decides whether an attempt is kept. It is called at once, while the files are as the task left them."""
        miss = self._misses.get(position)
        if not miss:
            return
        attempt = finished.attempt
        attempt.cache_note = miss.why
        if not miss.key or attempt.verdict is Verdict.CANCELLED or attempt.lost or attempt.number > 1:
            return
        attempt.notes += _notes(miss.key)
        if attempt.verdict not in _CACHED_VERDICTS:  # an older green result under this key has just been disproved
            self._changes[position] = CacheChange(miss.key.digest, forget=True)
            return
        start = miss.start
        try:
            if attempt.may_lack_files:
                raise Uncacheable("it may have missed a file")
            if finished.lacked == "service":
                raise Uncacheable("one of its services ended during it")
            if start.task.services and (attempt.verdict is Verdict.XFAIL or Verdict.XFAIL in attempt.case_counts):
                raise Uncacheable("its known failure may be due to a service that has yet to end")
            if (
                miss.remote
                and start.dependencies
                and (finished.host_parts or {}) | SHIPPED_PART != miss.remote[1] | SHIPPED_PART
            ):
                self._probed.pop((miss.worker, start.dependencies), None)
                raise Uncacheable(f"its programs changed on {miss.worker}")
            changes = self._keys.changes(miss.key, self._keys.build(start.task, start.cpus, start.needed, miss.remote))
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
        """Returns what the store is to change in the cache along with this result."""
        miss = self._misses.pop(record.position, None)
        # Under --no-cache or --repeat, any result but pass, xfail or cancelled evicts all of that task's entries.
        if (
            miss
            and (self._repeats or not self._may_read)
            and record.verdict not in (*_CACHED_VERDICTS, Verdict.CANCELLED)
        ):
            self._changes[record.position] = CacheChange("", without_repeat(record.id), forget=True)
        return self._changes.pop(record.position, None)


def _notes(key: CacheKey) -> list[str]:
    return [f"no file matches {pattern} of its `inputs`" for pattern in key.unmatched]
