"""Opens and removes stored runs."""

import os

from msgspec.structs import replace

from covey.api.arguments import On, Path, Store, limit_of_cache, server_of, state_folder, stored_run
from covey.store import maintenance
from covey.store.database import Database, lasting_folders
from covey.store.maintenance import Cleaned
from covey.store.run import Run, run_numbers
from covey.suite import scalars
from covey.suite.place import Place
from covey.worker.host import restore_devices

RUNS_AFTER_CLEAN = 10


def open_run(number: int | None = None, *, state: Store = None) -> Run:
    """Returns a stored run, by default the latest."""
    return stored_run(number, state)


def list_runs(*, state: Store = None) -> list[Run]:
    """Returns the stored runs, oldest first."""
    if server := server_of(state):
        return list[Run](server.runs())[::-1]
    database = Database(state_folder(state))
    return [Run(database, number) for number in run_numbers(database)]


def remove_runs(*numbers: int, state: Store = None) -> Cleaned:
    """Removes the runs, and the output and files that only they had."""
    if server := server_of(state):
        return server.remove(list(dict.fromkeys(numbers)))
    return maintenance.clean(Database(state_folder(state)), list(dict.fromkeys(numbers)))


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
    most = limit_of_cache() if cache_size is None else scalars.size(cache_size, Place("--cache-size"))
    keep = scalars.integer(keep, Place("--keep"), 0)
    folder = state_folder(state)
    devices = restore_devices(thoroughly=True)
    if devices and not os.path.exists(folder):
        return Cleaned(runs=[], cache_entries=0, scratch_folders=0, freed_bytes=0, deferred=False, devices=devices)
    database = Database(folder)
    lasting = lasting_folders(shared, work)
    return replace(maintenance.clean(database, maintenance.old_runs(database, keep), most, lasting), devices=devices)
