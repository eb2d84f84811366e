"""Removes old runs and cache entries from a store, and frees their space."""

import contextlib
import os
import sqlite3
import time
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from covey.files.blobs import list_blobs
from covey.model.errors import CoveyError, InputError, RunError
from covey.store.cache import SUBSETS_OF, forget_keys
from covey.store.database import CHECKPOINTS_FOLDER, LOGS_FOLDER, Database
from covey.store.liveness import clean_dead_runs, is_in_use, store_lock
from covey.store.run import Run, run_numbers
from covey.system.fs import remove_tree
from covey.system.walk import describe_error, disk_use

_RUNS_PER_SWEEP = 10  # old runs are removed in groups, since a sweep reads the whole index
_MIN_TASKS_TO_ADD_AT_ONCE = 200
_ROWS_PER_DELETE = 20_000  # so that readers get their turn, and a nearly full disk has space for the journal
_IS_LINK = f"(owner >= '{SUBSETS_OF}' AND owner < '{SUBSETS_OF}g')"
_LINKS_OF_UNUSED_SETS = f"""uses WHERE {_IS_LINK} AND substr(owner, 2) NOT IN (
    WITH RECURSIVE used (digest) AS (
        SELECT digest FROM uses WHERE NOT {_IS_LINK}
        UNION SELECT uses.digest FROM used JOIN uses ON owner = '{SUBSETS_OF}' || used.digest
    ) SELECT digest FROM used
)"""
_CHECKPOINT_LIFETIME = 30 * 86400
_NEXT_RUN = "SELECT min(run) FROM results WHERE run > ?"


class Cleaned(Struct, frozen=True):
    """What `clean` or `remove_runs` has removed."""

    runs: list[int]
    cache_entries: int
    scratch_folders: int
    freed_bytes: int
    deferred: bool  # a run was going on, so the space comes back with a later `clean`
    workers: dict[str, int] = {}  # the bytes freed on each worker, if workers were cleaned
    devices: list[str] = []  # those that a killed covey had left booted or in use
    left: list[str] = []  # what could not be removed, each with the reason


class StoreLimits(Struct):
    """How much a store keeps. The sizes are in bytes, and None leaves that part as it is."""

    cache_size: int | None = None
    history_size: int | None = None


def after_run(database: Database, run: Run, cache_grew: bool, keep: int, limits: StoreLimits) -> None:
    """Adds a run to the history, and removes old runs, cache entries and history if there is too much of one."""
    with contextlib.suppress(CoveyError):  # another process was first, or a later run will try again
        has_grown = add_to_history_if_large(database, run)
        too_many = len(run_numbers(database)) >= keep + min(keep, _RUNS_PER_SWEEP)
        cache_is_full = (cache_grew or too_many) and _exceeds(_cache_size(database), limits.cache_size)
        if too_many or cache_is_full or (has_grown and _exceeds(_history_size(database), limits.history_size)):
            if cache_is_full and limits.cache_size:  # well below the cap, or every later run would sweep again
                limits = replace(limits, cache_size=limits.cache_size * 4 // 5)
            old = [other for other in old_runs(database, keep) if other != run.number] if too_many else []
            clean(database, [other for other in old if not _has_recent_checkpoint(database, other)], limits)


def _has_recent_checkpoint(database: Database, number: int) -> bool:
    """Says whether a run has the state of a long task, which somebody may yet resume."""
    if not os.path.isdir(f"{database.folder}/{CHECKPOINTS_FOLDER}/{number}"):
        return False
    run = Run(database, number)
    return run.started + (run.seconds or 0) > time.time() - _CHECKPOINT_LIFETIME


def add_to_history_if_large(database: Database, run: Run) -> bool:
    """Adds a run now if that would take long enough to hold up a later question."""
    if run.tasks < _MIN_TASKS_TO_ADD_AT_ONCE:
        return False
    from covey.store.history_writer import update_history

    update_history(database, [run.number])
    return True


def _exceeds(size: int, limit: int | None) -> bool:
    return limit is not None and size > limit


def _history_size(database: Database) -> int:
    from covey.store.history_writer import history_size

    return history_size(database)


def old_runs(database: Database, keep: int) -> list[int]:
    """Returns the runs that are neither among the latest `keep` nor in use."""
    numbers = run_numbers(database)
    old = numbers[: max(0, len(numbers) - keep)]
    # A bisect removes its own probes, unless it is killed.
    old += [
        probe for probe in sorted({*run_numbers(database, with_probes=True)} - {*numbers}) if old and probe < old[-1]
    ]
    return [number for number in old if not is_in_use(database.folder, number)]


def clean(
    database: Database, runs: list[int], limits: StoreLimits, lasting: Sequence[str] = (), forgets: bool = False
) -> Cleaned:
    """Removes these runs, what is beyond the limits, dead runs' leftovers, and the `lasting` folders.

    The runs stay in the history, unless it `forgets` them.
    """
    from covey.store.history_writer import forget_runs, forget_unused_ids, trim_history, update_history

    folder = database.folder
    for number in runs:
        if Run(database, number).state == "running":
            raise InputError(f"run {number} is still running; end it with `covey stop {number}` first")
        if is_in_use(folder, number):
            raise InputError(f"run {number} is still writing its reports; try again when it has ended")
    if not forgets:
        with contextlib.suppress(RunError):  # removing runs is the way out of a full disk, and of some damage
            update_history(database, runs)
    with database.explained(), store_lock(folder, exclusive=True) as exclusive:
        if lasting and not exclusive:
            raise InputError(f"a run is going on and may use {{{lasting[0]}}}; try again when it has ended")
        freed = os.path.getsize(database.path)
        numbers = [(number,) for number in runs]
        database.delete(lambda connection: connection.executemany("DELETE FROM runs WHERE number = ?", numbers))
        if forgets:
            database.delete(lambda connection: forget_runs(connection, runs))
        if forgets and exclusive:
            database.delete(forget_unused_ids)
        for number in runs:
            with contextlib.suppress(OSError):
                os.unlink(f"{folder}/{LOGS_FOLDER}/{number}.log")
        cache_size = limits.cache_size
        evicted = 0 if cache_size is None else database.delete(lambda connection: _evict(connection, cache_size))
        if exclusive and limits.history_size is not None:
            trim_history(database, limits.history_size)
        if exclusive:
            freed += _sweep(database)
        failures: list[OSError] = []
        for name in [*lasting, *(f"{CHECKPOINTS_FOLDER}/{number}" for number in runs)]:
            try:
                freed += disk_use(os.path.join(folder, name))
                remove_tree(os.fsencode(os.path.join(folder, name)))
            except OSError as error:
                failures.append(error)
        scratch_folders = clean_dead_runs(folder, failures.append)
        freed = max(0, freed - os.path.getsize(database.path))
        return Cleaned(
            runs, evicted, scratch_folders, freed, deferred=not exclusive, left=[*map(describe_error, failures)]
        )


def _cache_size(database: Database) -> int:
    return int(database.query("SELECT min(max(total(size), 0), 1e18) FROM cache")[0][0])


def _evict(connection: sqlite3.Connection, max_bytes: int) -> int:
    """Removes the least recently used cache entries until the rest fit, and returns their number."""
    query = "SELECT key FROM (SELECT key, sum(size) OVER (ORDER BY used DESC, key) AS total FROM cache) WHERE total > ?"
    keys = connection.execute(query, [max_bytes]).fetchall()
    forget_keys(connection, keys)
    return len(keys)


def _sweep(database: Database) -> int:
    """Removes what no run or cache entry owns, also after a crash midway. Returns the bytes of the files."""

    def delete(rows: str) -> int:
        return database.delete(lambda connection: connection.execute(f"DELETE FROM {rows}").rowcount)

    kept = set(run_numbers(database, with_probes=True))
    delete("uses WHERE owner < '' AND owner NOT IN (SELECT number FROM runs)")  # numbers sort before cache keys
    freed = _sweep_files(database)  # early, since a full disk then has space for the journal
    run = 0
    while next_run := database.rows(list[tuple[int | None]], _NEXT_RUN, [run])[0][0]:
        if next_run <= run:
            raise database.damaged()
        run = next_run
        some_results = f"results WHERE rowid IN (SELECT rowid FROM results WHERE run = {run} LIMIT {_ROWS_PER_DELETE})"
        while run not in kept and delete(some_results):
            pass
    delete("results WHERE run < 0 AND -run NOT IN (SELECT number FROM runs)")  # see RunWriter.add_fallback
    delete("history WHERE run NOT IN (SELECT number FROM runs)")
    delete(_LINKS_OF_UNUSED_SETS)
    delete("contents WHERE digest NOT IN (SELECT digest FROM uses)")
    database.vacuum()
    return freed


def _sweep_files(database: Database) -> int:
    if paths := list_blobs(database.folder):
        with database.transaction() as connection:
            for (digest,) in connection.execute("SELECT digest FROM uses"):
                paths.pop(digest, None)
    freed = 0
    for path in paths.values():
        status = os.lstat(path)
        freed += min(status.st_size, status.st_blocks * 512)
        os.unlink(path)
        with contextlib.suppress(OSError):
            os.rmdir(os.path.dirname(path))
    return freed
