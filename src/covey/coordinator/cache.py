"""Serves tasks from the cache, and decides which results go into it."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

from msgspec import Struct
from msgspec.structs import replace

from covey.coordinator.cache_keys import CacheKey, CacheKeyBuilder, NotProbed
from covey.coordinator.cache_needs import TaskDependencies
from covey.coordinator.task_files import TaskFiles
from covey.files.blobs import DamagedStore, blob_contains, is_blob_intact
from covey.files.inputs import Uncacheable
from covey.model.attempt import NOT_KEPT, Attempt, KeyParts
from covey.model.failure import SHARED_FAILURE
from covey.model.ids import task_name, without_repeat
from covey.model.reads import Observation, Observed
from covey.model.request import RunOptions
from covey.model.result import TaskRecord
from covey.model.task import Task
from covey.model.text import escape_surrogates, join_truncated, to_bytes
from covey.model.verdict import Verdict
from covey.model.worker import Worker
from covey.protocol.slot import AttemptFinished, CheckReads, ReadsChecked, StartTask
from covey.protocol.worker import HostProbed, ProbeHost
from covey.scheduler import messages as m
from covey.store.cache import CacheChange, CachedResult, CacheEntry, CacheReader, latest_parts
from covey.store.database import Database, read_content
from covey.system.walk import WalkStopped

VERIFIED = "verified"
_KEPT_VERDICTS = (Verdict.PASS, Verdict.XFAIL)
_SIGNS_OF_FLAKINESS = (Verdict.FAIL, Verdict.FLAKY, Verdict.XPASS)
_NO_RESULT = "missed: no result of this task has been kept"
_MAX_RESULTS_PER_KEY = 10
_MAX_WAITS = 4  # of one look-up, after which it reads files itself, and takes what it does not know for changed


class Undecided(Exception):
    """Raised by a look-up that must be made again: after the reply to an order, or else once `is_ready` says so."""

    def __init__(self, order: ProbeHost | CheckReads | None, is_ready: Callable[[], bool] | None = None) -> None:
        self.order = order
        self.is_ready = is_ready


class _Miss(Struct):
    """Why the cache did not serve a task, with the key that the task had before it started."""

    why: str
    key: CacheKey | None = None
    entry: CacheEntry | None = None
    is_observed: bool = False
    further: KeyParts = {}
    obstacle: str = ""
    has_failed: bool = False  # on the files as they are now
    to_verify: Attempt | None = None


class ResultCache:
    """One run's use of the cache. It makes a key just before a task starts, and again when it ends."""

    def __init__(
        self,
        database: Database,
        files: TaskFiles,
        keys: CacheKeyBuilder,
        dependencies: TaskDependencies,
        options: RunOptions,
        repeated: Collection[str],
        warn: Callable[[str], object],
    ) -> None:
        self._database = database
        self._files = files
        self._keys = keys
        self.dependencies = dependencies
        self._options = options
        self._repeated = repeated  # the names of the tasks that --repeat is for
        self._warn = warn
        self._reader = CacheReader(database)
        self._misses: dict[str, _Miss] = {}  # by id, as are the next
        self._changes: dict[str, CacheChange] = {}
        self._kept_of_batch: dict[int, list[str]] = defaultdict(list)  # the keys of each batch's tests
        self._unconfirmed: list[tuple[int, Callable[[], str], CacheChange]] = []
        self._further_changes: list[CacheChange] = []

    def on_reply(self, worker: Worker, reply: HostProbed | ReadsChecked) -> None:
        if isinstance(reply, HostProbed):
            self._keys.probed[worker.name, reply.dependencies] = reply
        else:
            self._files.validator.on_checked(worker, reply)

    def look_up(self, start: m.StartAttempt, order: StartTask, worker: Worker, waits: int) -> Attempt | None:
        """Returns a cached attempt, or for a miss completes the order. Raises Undecided, but not for one of a batch."""
        task = start.task
        earlier = self._misses.get(task.id)
        self._files.digests.begin(may_defer=waits < _MAX_WAITS and not start.batch)
        found = self._find(task, start.position, start.cpus, worker, waits, may_serve=not start.batch)
        self._raise_if_undecided(worker)
        if isinstance(found, Attempt):
            found.slot = start.slot
            return found
        if start.batch and earlier:  # it was looked up with its siblings
            found = replace(found, why=earlier.why, has_failed=earlier.has_failed, to_verify=earlier.to_verify)
        self._misses[task.id] = found
        if found.key and found.key.remote:
            order.dependencies = found.key.remote.dependencies
        if found.key and found.is_observed and not found.obstacle:
            checkout = self._files.checkout if worker.gets_files else self._files.real_checkout
            order.observation = Observation(checkout, is_for_cache=True, effects=self.dependencies.effects_of(task))
        return None

    def serve_tests(self, event: m.AttemptEnded, worker: Worker, waits: int) -> None:
        """Gives those of a listing's tests their results that the cache has, before any process starts for them."""
        self._files.before_task_with_needs()
        self._files.digests.begin(may_defer=waits < _MAX_WAITS)
        assert event.reusable is not None
        tasks = (child.task for child in event.children if not (child.needs or child.after))
        wanted = [task for task in tasks if task.cache and not task.skip and task.id not in event.reusable]
        found = [self._find(task, None, 0, worker, waits, may_serve=True) for task in wanted]
        self._raise_if_undecided(worker)
        for task, each in zip(wanted, found, strict=True):
            if isinstance(each, Attempt):
                event.reusable[task.id] = TaskRecord(0, task.id, each.verdict, each.reason, task, attempts=[each])
            else:
                self._misses[task.id] = each

    def _raise_if_undecided(self, worker: Worker) -> None:
        files = self._files
        files.digests.begin(may_defer=False)
        if not (files.digests.deferred or files.validator.unasked):
            return
        files.memo.clear()
        unasked, files.validator.unasked = files.validator.unasked, {}
        if files.digests.deferred:
            raise Undecided(None, files.digests.read_deferred())
        raise Undecided(CheckReads(files.checkout if worker.gets_files else files.real_checkout, unasked))

    def _why_never(self, task: Task, worker: Worker) -> str:
        if task.gang:
            return "a gang's result depends on its hosts and their network"
        if task.demand.device:
            return "covey cannot see what has changed on a device"
        if worker.gets_files and task.command.work and not task.test:
            return "it uses {work} on a worker that gets its files shipped, so it must run to update them there"
        if task.test and task.test.outcome:
            return "its listing has decided it"
        if task.test and task.test.is_stateful:
            return "it shares a fixture or a process's state with other tests"
        if task.services and not task.is_declared:
            return "covey cannot see what its services read, and it has not declared that"
        if task.is_observed and (why := self._keys.identity_of(worker).why_unobserved):
            where = f" on {worker.name}" if worker.is_remote else ""
            self._warn(f"covey cannot see what tasks read{where}: {why}. It caches only those that declare it")
            return "" if task.is_declared else "covey cannot see what it reads, and it has not declared that"
        return "" if task.is_observed or task.is_declared else "it is not observed, and has not declared what it reads"

    def _find(
        self, task: Task, position: int | None, cpus: int, worker: Worker, waits: int, may_serve: bool
    ) -> Attempt | _Miss:
        if waits:  # an earlier look-up may have taken it for a hit
            self._changes.pop(task.id, None)
            self.dependencies.forget(task)
        if why := self._why_never(task, worker):
            return _Miss(f"not used: {why}")
        is_observed = task.is_observed and not self._keys.identity_of(worker).why_unobserved
        try:
            further = self.dependencies.parts_of(task, position, cpus, worker, is_observed)
            key = self._keys.build(task, worker, is_observed, further)
        except NotProbed as missing:
            self._files.digests.deferred.clear()
            self._files.memo.clear()
            raise Undecided(ProbeHost(missing.dependencies)) from None
        except Uncacheable as error:
            return _Miss(f"not used: {escape_surrogates(str(error))}")
        entry = self._reader.entry(key.digest)
        miss = _Miss("", key, entry, is_observed, further)
        if self._is_repeated(task.id) or not self._options.cache:
            miss.why = "not used: --repeat" if self._is_repeated(task.id) else "not read: --no-cache"
        elif entry and entry.why_unobserved:
            miss.why = "missed"
            miss.obstacle = entry.why_unobserved
        elif may_serve:
            try:
                return self._serve(task, miss, worker, may_ask=waits < _MAX_WAITS) or miss
            except Uncacheable as error:
                return _Miss(f"not used: {escape_surrogates(str(error))}")
        return miss

    def _serve(self, task: Task, miss: _Miss, worker: Worker, may_ask: bool) -> Attempt | None:
        """Returns the result whose reads still hold, or says in `miss` why there is none."""
        key = miss.key
        entry = miss.entry
        assert key
        if not entry:
            earlier = latest_parts(self._database, task.id)
            changed = earlier and join_truncated(self._keys.differences(earlier, key.parts), 5)
            miss.why = f"missed: {changed} changed" if changed else _NO_RESULT
            return None
        found = self._matching(entry, miss, worker, may_ask)
        if not found:
            return None
        attempt = found.attempt
        if why := self._why_unfit(found, task):
            miss.why = f"missed: {why}"
            return None
        if self._options.verify_cache:
            miss.why = VERIFIED
            miss.to_verify = attempt
            return None
        change = CacheChange(key.digest)
        if found is not entry.results[0]:
            change = _storing(key, task, [found, *(other for other in entry.results if other is not found)])
        self._changes[task.id] = change
        self.dependencies.on_cached(task, key, attempt)
        notes = [*attempt.notes, *self._notes(key)] if key.declared.unmatched else attempt.notes
        return replace(attempt, cached=True, cache_note="", notes=list(dict.fromkeys(notes)))

    def _matching(self, entry: CacheEntry, miss: _Miss, worker: Worker, may_ask: bool) -> CachedResult | None:
        """Returns the first green result whose reads hold, unless those of a failure do too."""
        host = worker.name if worker.is_remote else ""
        found = None
        first_changes: list[bytes] = []
        for result in entry.results:
            attempt = result.attempt
            is_failure = attempt.verdict in _SIGNS_OF_FLAKINESS
            if found and not is_failure:
                continue
            changes = attempt.reads and self._files.validator.changes(attempt.reads, worker.gets_files, host, may_ask)
            if changes:
                first_changes = first_changes or changes
            elif is_failure:
                miss.has_failed = True
            else:
                found = result
        if miss.has_failed:
            miss.why = "missed: it has failed on the same files"
        elif not found:
            changed = list(dict.fromkeys(map(self._files.label, first_changes)))
            shown = ", ".join(changed[:3]) + (" and more" if changed[3:] else "")
            miss.why = f"missed: {shown} changed" if changed else _NO_RESULT
        return None if miss.has_failed else found

    def _why_unfit(self, result: CachedResult, task: Task) -> str:
        """Says why a result whose reads hold is of no use. A miss then stores it anew."""
        attempt = result.attempt
        if not task.allows(attempt):
            return "its result does not fit its present limits"
        digests = set(attempt.digests()) - {attempt.reads}
        if not digests:
            return ""
        store = to_bytes(self._database.folder)
        blobs = {file.digest for file in attempt.files if file.digest}
        try:
            if not all(is_blob_intact(store, digest) for digest in blobs):
                raise DamagedStore
            for digest in digests - blobs:
                read_content(self._database, digest)
        except DamagedStore:
            return "its output or a file of its {out} is damaged, or gone from the store"
        old = result.checkout
        if old and old != self._files.checkout:
            has_path = any(old in file.link for file in attempt.files) or attempt.children
            if has_path or any(blob_contains(store, digest, old) for digest in blobs):
                return "what it has left may name another checkout"
        return ""

    def on_disturbed(self, task: Task, observed: Observed) -> None:
        """Notes that a task starts again without an observer."""
        if miss := self._misses.get(task.id):
            miss.obstacle = observed.disturbance
            if miss.key and observed.is_always_disturbed and not task.test:  # a test may have had another's process
                self._changes[task.id] = _storing(miss.key, task, [], observed.disturbance)

    def on_attempt(self, start: m.StartAttempt, finished: AttemptFinished, worker: Worker) -> None:
        """Decides whether an attempt is kept. It is called at once, while the files are as the task left them."""
        task = start.task
        attempt = finished.attempt
        if attempt.failure == SHARED_FAILURE:  # it would not come again if the others were reused
            self._further_changes += [CacheChange(key, forget=True) for key in self._kept_of_batch.pop(start.batch, ())]
        miss = self._misses.get(task.id)
        if not miss or attempt.cached:
            return
        attempt.cache_note = miss.why
        key = miss.key
        if key and not worker.is_remote:
            attempt.of_host = key.of_host
        if not key or attempt.verdict is Verdict.CANCELLED or attempt.lost or attempt.number > 1:
            return
        attempt.notes += self._notes(key)
        if miss.to_verify:
            _verify(attempt, miss.to_verify, task)
        is_green = attempt.verdict in _KEPT_VERDICTS or (attempt.verdict is Verdict.SKIP and bool(task.test))
        if is_green and miss.has_failed:
            attempt.notes.append("it is flaky: it has failed on the same files before, so it is not reused")
        if is_green and (miss.has_failed or self._is_repeated(task.id)):
            return
        if not is_green and not miss.is_observed:  # an older green result under this key has just been disproved
            self._changes[task.id] = CacheChange(key.digest, forget=True)
        elif obstacle := self._obstacle(task, miss, finished, worker):
            attempt.cache_note += NOT_KEPT + obstacle if is_green else ""
        elif is_green or attempt.verdict in _SIGNS_OF_FLAKINESS or miss.to_verify:
            self._keep(start, miss, finished, worker, is_green)

    def _obstacle(self, task: Task, miss: _Miss, finished: AttemptFinished, worker: Worker) -> str:
        """Says why an attempt's key and reads are not all that its verdict depends on."""
        attempt = finished.attempt
        assert miss.key
        if finished.is_adopted:
            return "it ran on while the coordinator was away"
        if miss.is_observed and not (finished.observed and attempt.reads and not finished.observed.obstacle):
            return (finished.observed and finished.observed.obstacle) or miss.obstacle or "it ran unobserved"
        if Verdict.QUARANTINED in attempt.case_counts:
            return "a quarantined case has failed"
        if attempt.may_lack_files:
            return "it may have missed a file"
        if finished.lacked == "service" or attempt.interference:
            return attempt.interference if finished.lacked != "service" else "one of its services ended during it"
        if task.services and (attempt.verdict is Verdict.XFAIL or Verdict.XFAIL in attempt.case_counts):
            return "its known failure may be due to a service that has yet to end"
        if miss.key.remote and finished.host_parts != miss.key.remote.parts:
            self._keys.probed.pop((worker.name, miss.key.remote.dependencies), None)
            return f"its programs changed on {worker.name}"
        return self._changed_meanwhile(task, miss, worker)

    def _changed_meanwhile(self, task: Task, miss: _Miss, worker: Worker) -> str:
        before = miss.key
        assert before
        if task.test:  # it has declared no file
            return ""
        try:
            after = self._keys.build(task, worker, miss.is_observed, miss.further)
        except Uncacheable as error:
            return escape_surrogates(str(error))
        except NotProbed:
            return f"its programs changed on {worker.name}"
        except WalkStopped:
            return "the run was stopped"
        old = before.declared.stamps
        new = after.declared.stamps
        touched = [self._files.label(path) for path in {**old, **new} if old.get(path) != new.get(path)]
        names = self._keys.differences(before.parts, after.parts) or touched
        return f"{join_truncated(names, 5)} changed while it ran" if names else ""

    def _keep(
        self, start: m.StartAttempt, miss: _Miss, finished: AttemptFinished, worker: Worker, is_green: bool
    ) -> None:
        task = start.task
        attempt = finished.attempt
        key = miss.key
        assert key
        result = CachedResult(attempt if is_green else Attempt(1, Verdict.FAIL, reads=attempt.reads))
        if finished.observed:
            result.read_bytes = sum(map(len, finished.observed.read_sets.values()))
        if attempt.files or attempt.children:
            result.checkout = self._files.checkout
        others = [each for each in miss.entry.results if _stays(each, result)] if miss.entry else []
        if not (is_green or self._is_serving(task.id)):  # which of the green ones it disproves has not been checked
            others = [each for each in others if each.attempt.verdict in _SIGNS_OF_FLAKINESS]
        change = _storing(key, task, [result, *others])
        if is_green:
            self.dependencies.on_cached(task, key, attempt)
            if start.batch:
                self._kept_of_batch[start.batch].append(key.digest)
        memo = self._files.memo
        if is_green and key.declared.is_from_memo and not memo.is_after_last_attempt:  # its globs are looked at later
            self._unconfirmed.append((memo.generation, lambda: self._changed_meanwhile(task, miss, worker), change))
        else:
            self._changes[task.id] = change

    def _is_repeated(self, id: str) -> bool:
        return bool(self._repeated) and task_name(id) in self._repeated

    def _is_serving(self, id: str) -> bool:
        return self._options.cache and not (self._is_repeated(id) or self._options.verify_cache)

    def changes_with(self, record: TaskRecord) -> list[CacheChange]:
        """Returns what the store is to change in the cache along with this result."""
        miss = self._misses.pop(record.id, None)
        changes, self._further_changes = self._further_changes, []
        is_disproved = record.verdict.red and record.verdict not in (Verdict.CANCELLED, Verdict.BLOCKED)
        if miss and (is_disproved or record.verdict is Verdict.FLAKY) and not self._is_serving(record.id):
            changes.append(CacheChange("", without_repeat(record.id), forget=True))
        if change := self._changes.pop(record.id, None):
            changes.append(change)
        if miss and miss.key and record.task and record.verdict is Verdict.FLAKY and not miss.is_observed:
            changes.append(_storing(miss.key, record.task, [CachedResult(Attempt(1, Verdict.FLAKY))]))
        if self._unconfirmed and self._unconfirmed[0][0] != self._files.memo.generation:
            changes += self.confirmed()
        return changes

    def confirmed(self) -> list[CacheChange]:
        """Looks at the globs anew, and returns the held results whose files have not been touched since their start."""
        unconfirmed, self._unconfirmed = self._unconfirmed, []
        if unconfirmed and unconfirmed[-1][0] == self._files.memo.generation:
            self._files.memo.clear()
        with contextlib.suppress(WalkStopped):
            return [change for _, has_changed, change in unconfirmed if not has_changed()]
        return []

    def _notes(self, key: CacheKey) -> list[str]:
        return [f"no file matches {self._files.label(each)} of its `inputs`" for each in key.declared.unmatched]


def _storing(key: CacheKey, task: Task, results: Sequence[CachedResult], why_unobserved: str = "") -> CacheChange:
    entry = CacheEntry(list(results[:_MAX_RESULTS_PER_KEY]), why_unobserved)
    return CacheChange(key.digest, without_repeat(task.id), entry, key.parts, key.read_sets())


def _stays(old: CachedResult, new: CachedResult) -> bool:
    """Says whether an entry keeps a result beside a new one. No pass takes out a failure on the same files."""
    is_failure = old.attempt.verdict in _SIGNS_OF_FLAKINESS
    return old.attempt.reads != new.attempt.reads or (is_failure and new.attempt.verdict not in _SIGNS_OF_FLAKINESS)


def _verify(attempt: Attempt, cached: Attempt, task: Task) -> None:
    """Makes an attempt red for good if it differs from the hit that would have stood for it."""
    if attempt.verdict is not cached.verdict:
        difference = f"the cache has {cached.verdict}, but it is {attempt.verdict}"
    elif attempt.case_counts != cached.case_counts:
        difference = "the cache has other cases"
    elif attempt.files != cached.files:
        difference = "the cache has other files in its {out}"
    else:
        return
    attempt.reason = ": ".join(filter(None, [difference, attempt.reason]))
    if not attempt.verdict.red or task.is_retried_after(attempt):
        attempt.verdict = Verdict.ERROR
