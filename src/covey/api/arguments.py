"""Checks what callers pass. Messages name the command line's options, which the docs pair with the arguments."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, TypeAlias, cast

from covey.model.errors import InputError
from covey.model.request import Selection
from covey.model.text import escape_surrogates
from covey.store.database import Database
from covey.store.run import Run, run_numbers
from covey.suite import scalars
from covey.suite.place import Place

if TYPE_CHECKING:
    from distributed import Client as DaskClient

    from covey.client.runs import ServerClient

Path = str | os.PathLike[str]
Store: TypeAlias = "Path | ServerClient | None"
"""Where runs are: a folder, or the client of a server."""
On: TypeAlias = "Path | DaskClient | ServerClient"
Words = str | Iterable[str]
STATE_FOLDER = ".covey"


def server_at(on: object) -> ServerClient | None:
    """Returns a client if `on` is a server's URL or is a client already."""
    if isinstance(on, str) and on.lower().startswith(("http://", "https://")):
        from covey.client.runs import ServerClient

        return ServerClient(on)
    return server_of(on)


def server_of(state: object) -> ServerClient | None:
    """Returns `state` if it is a server's client."""
    runs = sys.modules.get("covey.client.runs")  # loading it would cost a local command a third of its time
    return cast("ServerClient", state) if runs and isinstance(state, runs.ServerClient) else None


def state_folder(state: Store, root: str = ".") -> str:
    if state:
        return scalars.string(state, Place("--state"), "a path")
    beside_suite = os.path.abspath(os.path.join(root, STATE_FOLDER))
    return os.environ.get("COVEY_STATE") or from_here(beside_suite)


def from_here(path: str) -> str:
    """Returns an absolute path as messages give it: relative if it is below the current folder."""
    return path.removeprefix(os.path.join(os.getcwd(), ""))


def stored_run(run: Run | int | None, state: Store) -> Run:
    """Returns the run with this number, or by default the latest."""
    if isinstance(run, Run):
        return run
    number = None if run is None else scalars.integer(run, Place("the run's number"))
    if server := server_of(state):
        return server.run(number)
    database = Database(state_folder(state))
    if number is not None:
        return Run(database, number)
    if not (numbers := run_numbers(database)):
        raise InputError(f"there is no run in {database.label}; start one with `covey run`")
    return Run(database, numbers[-1])


def selection_of(
    select: Mapping[str, object] | None,
    tasks: Words,
    match: Words,
    shard: tuple[int, int] | None,
    repeat: int | None = None,
) -> Selection:
    values = {axis: words(given, f"-s {axis}") for axis, given in Place("-s").table(select or {}).items()}
    if shard is not None:
        if not isinstance(shard, tuple | list) or len(shard) != 2:
            raise Place("--shard").wrong(shard, "a pair such as (1, 4)")
        shard = scalars.integer(shard[0], Place("--shard")), scalars.integer(shard[1], Place("--shard"))
    repeat = None if repeat is None else scalars.integer(repeat, Place("--repeat"), 1)
    return Selection(values, words(tasks, "-t"), words(match, "-k"), shard, repeat)


def words(given: object, option: str) -> list[str]:
    items = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    return [escape_surrogates(scalars.text(item, Place(option))) for item in items]


def limit_of_runs() -> int:
    given = os.environ.get("COVEY_KEEP_RUNS") or "50"
    return scalars.integer(int(given) if given.isdecimal() else given, Place("COVEY_KEEP_RUNS"), 1)


def limit_of_cache() -> int:
    return scalars.size(os.environ.get("COVEY_CACHE_SIZE") or "5G", Place("COVEY_CACHE_SIZE"))
