"""`covey fetch`, `rm` and `clean`."""

from collections.abc import Sequence

import click

from covey.api.arguments import Store
from covey.api.stored import RUNS_AFTER_CLEAN, clean, remove_runs
from covey.cli import options
from covey.model.errors import InputError, RunError
from covey.model.text import count, size
from covey.reports.text import printable
from covey.store.maintenance import Cleaned


@click.command("fetch")
@click.argument("run", type=int)
@click.argument("folder", metavar="DIR")
@options.match
@options.store
def fetch_command(run: int, folder: str, match: Sequence[str], state: Store) -> None:
    """Copy a run's verdicts, outputs and kept files into a tree of folders. It overwrites nothing.

    \b
    Example:
      covey fetch 12 results -k 'build*'
    """
    from covey.api.reading import fetch

    print(f"Wrote {count(len(fetch(run, folder, match=match, state=state)), 'task')} below {printable(folder)}")


@click.command("rm")
@click.argument("runs", metavar="RUN...", type=int, nargs=-1, required=True)
@options.store
def rm_command(runs: Sequence[int], state: Store) -> None:
    """Remove runs, and the output and files that only they had.

    \b
    Example:
      covey rm 3 4
    """
    _tell(remove_runs(*runs, state=state))


@click.command("clean")
@click.option("--keep", type=int, default=RUNS_AFTER_CLEAN, show_default=True, metavar="N", help="Runs to keep.")
@click.option("--cache-size", metavar="SIZE", help="Shrink the cache to this, such as 500M; 0 empties it.")
@click.option("--shared", is_flag=True, help="Empty {shared} too.")
@options.on
@options.state
def clean_command(keep: int, cache_size: str | None, shared: bool, state: str | None, on: str) -> None:
    """Remove old runs, unused files, and scratch folders that a crash left. With --on, clean every worker instead.

    \b
    Example:
      covey clean --keep 2 --cache-size 0
    """
    if on != "local" and (keep != RUNS_AFTER_CLEAN or cache_size is not None):
        raise InputError("--keep and --cache-size are about the store, which --on leaves alone; clean it without --on")
    _tell(clean(keep=keep, cache_size=cache_size, shared=shared, state=state, on=on))


def _tell(cleaned: Cleaned) -> None:
    for name in cleaned.devices:
        print(f"Put the device {printable(name)} back as it was found")
    for name, freed in cleaned.workers.items():
        print(f"{printable(name)}: {size(freed)} freed")
    parts = [
        f"shipped files from {count(len(cleaned.workers), 'worker')}"
        if cleaned.workers
        else count(len(cleaned.runs), "run")
    ]
    if cleaned.cache_entries:
        parts.append(count(cleaned.cache_entries, "cached result"))
    if cleaned.scratch_folders:
        parts.append(count(cleaned.scratch_folders, "scratch folder"))
    if cleaned.workers and cleaned.deferred:
        print("A run is going on, so its workers keep their files; clean again when it has ended")
        return
    later = "a run is going on, so the space comes back with a later `covey clean`"
    print(f"Removed {', '.join(parts)}; {later if cleaned.deferred else f'{size(cleaned.freed_bytes)} freed'}")
    if cleaned.left:
        raise RunError(f"cannot remove {'; '.join(cleaned.left)}")
