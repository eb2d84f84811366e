"""Opens, merges and removes stored runs."""

import os

from msgspec.structs import replace

from covey.api.arguments import (
    On,
    Path,
    RunName,
    Store,
    checked_name,
    limit_of_runs,
    server_of,
    state_folder,
    store_limits,
    stored_run,
)
from covey.model.errors import InputError
from covey.store import maintenance
from covey.store.database import Database, lasting_folders
from covey.store.liveness import store_lock
from covey.store.maintenance import Cleaned
from covey.store.run import Run, run_numbers
from covey.store.writer import open_new
from covey.suite import scalars
from covey.suite.place import Place
from covey.worker.host import restore_devices

RUNS_AFTER_CLEAN = 10


def open_run(number: RunName | None = None, *, state: Store = None) -> Run:
    """Returns a stored run by its number, name or commit; by default the latest."""
    return stored_run(number, state)


def list_runs(*, state: Store = None) -> list[Run]:
    """Returns the stored runs, oldest first."""
    if server := server_of(state):
        return list[Run](server.runs())[::-1]
    database = Database(state_folder(state))
    return [Run(database, number) for number in run_numbers(database)]


def remove_runs(*numbers: int | str, state: Store = None) -> Cleaned:
    """Removes the runs, also from the history, and the output and files that only they had."""
    runs = list({stored_run(each, state).number if isinstance(each, str) else each: None for each in numbers})
    if server := server_of(state):
        return server.remove(runs)
    return maintenance.clean(Database(state_folder(state)), runs, maintenance.StoreLimits(), forgets=True)


def merge(*files: Path, name: str | None = None, state: Store = None) -> Run:
    """Stores the files that --json wrote for a run's shards as one run. It is red if a shard is missing."""
    from covey.reports.merging import MergedRun

    if not files:
        raise InputError("name the files that --json wrote for the shards")
    paths = {os.fspath(file): os.fspath(file) for file in files}
    merged = MergedRun(paths, checked_name(name))
    if server := server_of(state):
        from covey.client.submit import submit_run
        from covey.client.upload import upload_of_shards
        from covey.protocol.http import RunEdit

        upload = upload_of_shards(server, merged.request, paths)
        run = submit_run(server, upload, RunEdit(name=merged.request.name), resume=None)
        server.await_end(run.number)
        return server.run(run.number)
    keep = limit_of_runs()
    limits = store_limits()
    database = Database(state_folder(state), create=True)
    with database.explained(), store_lock(database.folder):
        started = merged.start_time()
        number, lock = open_new(database, merged.request, merged.matrix, merged.slots, "", started)
        try:
            merged.store(database, number, started)
        finally:
            lock.release()
        stored = Run(database, number)
    maintenance.after_run(database, stored, cache_grew=False, keep=keep, limits=limits)
    return stored


def clean(
    *,
    keep: int = RUNS_AFTER_CLEAN,
    cache_size: int | str | None = None,
    shared: bool = False,
    state: Path | None = None,
    on: On = "local",
    work: bool = False,
) -> Cleaned:
    """Removes all but the latest runs, unused files, and the scratch folders that killed runs left.

    With `on`, it leaves the store alone, and removes shipped files and such folders from every worker.
    """
    if on != "local":
        from covey.backends.spec import backend_spec
        from covey.coordinator.inspection import clean_workers

        return clean_workers(backend_spec(on), state_folder(state), shared, work)
    limits = store_limits()
    if cache_size is not None:
        limits.cache_size = scalars.size(cache_size, Place("--cache-size"))
    keep = scalars.integer(keep, Place("--keep"), 0)
    folder = state_folder(state)
    devices = restore_devices(thoroughly=True)
    if devices and not os.path.exists(folder):
        return Cleaned(runs=[], cache_entries=0, scratch_folders=0, freed_bytes=0, deferred=False, devices=devices)
    database = Database(folder)
    lasting = lasting_folders(shared, work)
    return replace(maintenance.clean(database, maintenance.old_runs(database, keep), limits, lasting), devices=devices)
