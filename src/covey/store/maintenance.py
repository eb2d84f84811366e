"""Keeps the store from growing for ever."""

import contextlib
import functools
import os
import sqlite3

from msgspec import Struct

from covey.files.blobs import list_blobs
from covey.model.errors import CoveyError, InputError
from covey.store.cache import forget_keys
from covey.store.database import FILE_NAME, Database
from covey.store.liveness import clean_dead_runs, is_in_use, store_lock
from covey.store.run import Run, run_numbers
from covey.store.writer import sweep_fallbacks
from covey.system.fs import remove_tree
from covey.system.walk import describe_error

_SLACK = 10
"""Runs are let go in tens, since a sweep reads the whole index."""
_ROWS_AT_ONCE = 20_000
_NEXT_RUN = "SELECT min(run) FROM results WHERE run > ?"


class Cleaned(Struct, frozen=True):
    runs: list[int]
    cache_entries: int
    scratch_folders: int
    freed_bytes: int
    deferred: bool
    """A run was going on, so the space comes back with a later `clean`."""
    workers: dict[str, int] = {}
    """The bytes freed on each worker, if workers were cleaned."""
    devices: list[str] = []
    """Those that a killed covey had left booted or in use."""
    left: list[str] = []
    """What could not be removed, each with the reason."""


def after_run(database: Database, number: int, keep: int, cache_size: int, cache_grew: bool) -> None:
    too_many = len(run_numbers(database)) >= keep + min(keep, _SLACK)
    if too_many or (cache_grew and _cache_size(database) > cache_size):
        # Well below the cap, or every later run would sweep again.
        target = cache_size * 4 // 5 if _cache_size(database) > cache_size else cache_size
        old = [other for other in old_runs(database, keep) if too_many and other != number]
        with contextlib.suppress(CoveyError):  # another process was first, or a later run will try again
            clean(database, old, target)


def old_runs(database: Database, keep: int) -> list[int]:
    numbers = run_numbers(database)
    return [number for number in numbers[: max(0, len(numbers) - keep)] if not is_in_use(database.folder, number)]


def clean(database: Database, runs: list[int], cache_size: int | None = None, shared: bool = False) -> Cleaned:
    folder = database.folder
    file = os.path.join(database.folder, FILE_NAME)
    for number in runs:
        if Run(database, number).state == "running":
            raise InputError(f"run {number} is still running; end it with `covey stop {number}` first")
        if is_in_use(folder, number):
            raise InputError(f"run {number} is still writing its reports; try again when it has ended")
    with database.explained(), store_lock(folder, alone=True) as alone:
        if shared and not alone:
            raise InputError("a run is going on and may use {shared}; try again when it has ended")
        freed = os.path.getsize(file)
        numbers = [(number,) for number in runs]
        database.remove(lambda connection: connection.executemany("DELETE FROM runs WHERE number = ?", numbers))
        evicted = 0 if cache_size is None else database.remove(lambda connection: _evict(connection, cache_size))
        if alone:
            freed += _sweep(database)
        failures: list[OSError] = []
        if shared:
            try:
                remove_tree(os.fsencode(os.path.join(folder, "shared")))
            except OSError as error:
                failures.append(error)
        scratch_folders = clean_dead_runs(folder, failures.append)
        freed = max(0, freed - os.path.getsize(file))
        return Cleaned(runs, evicted, scratch_folders, freed, not alone, left=[*map(describe_error, failures)])


def _cache_size(database: Database) -> int:
    return int(database.query("SELECT min(max(total(size), 0), 1e18) FROM cache")[0][0])


def _evict(connection: sqlite3.Connection, most: int) -> int:
    """The entries that were used longest ago go first."""
    keys = connection.execute(
        """SELECT key FROM (SELECT key, sum(size) OVER (ORDER BY used DESC, key) AS so_far FROM cache)
        WHERE so_far > ?""",
        [most],
    ).fetchall()
    forget_keys(connection, keys)
    return len(keys)


def _sweep(database: Database) -> int:
    """Removes what no run or cache entry owns, also after a crash midway. Returns the bytes of the files."""
    kept = set(run_numbers(database))
    database.remove(_delete_unowned_uses)
    freed = _sweep_files(database)  # first, since a full disk then has room for the journal
    run = 0
    while following := database.rows(list[tuple[int | None]], _NEXT_RUN, [run])[0][0]:
        if following <= run:
            raise database.damaged()
        run = following
        while run not in kept and database.remove(functools.partial(_delete_some_results, run)):
            pass
    database.remove(_delete_unowned_rest)
    database.give_space_back()
    return freed


def _delete_unowned_uses(connection: sqlite3.Connection) -> None:
    connection.execute("DELETE FROM uses WHERE owner < '' AND owner NOT IN (SELECT number FROM runs)")


def _delete_unowned_rest(connection: sqlite3.Connection) -> None:
    sweep_fallbacks(connection)
    connection.execute("DELETE FROM history WHERE run NOT IN (SELECT number FROM runs)")
    connection.execute("DELETE FROM contents WHERE digest NOT IN (SELECT digest FROM uses)")


def _delete_some_results(run: int, connection: sqlite3.Connection) -> int:
    """In steps, so that readers get their turn and a nearly full disk has room for the journal."""
    some = f"SELECT rowid FROM results WHERE run = ? LIMIT {_ROWS_AT_ONCE}"
    return connection.execute(f"DELETE FROM results WHERE rowid IN ({some})", [run]).rowcount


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
