"""Checks what callers pass. Messages name the command line's options, which the docs pair with the arguments."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, TypeAlias, cast

from covey.model.errors import InputError, suggest
from covey.model.request import Selection
from covey.model.text import escape_surrogates
from covey.store.database import Database
from covey.store.maintenance import StoreLimits
from covey.store.run import Run, run_numbers
from covey.suite import scalars
from covey.suite.place import Place
from covey.system.git import GitError, commit_of

if TYPE_CHECKING:
    from distributed import Client as DaskClient

    from covey.client.runs import ServerClient

Path = str | os.PathLike[str]
Store: TypeAlias = "Path | ServerClient | None"
"""Where runs are: a folder, or the client of a server."""
On: TypeAlias = "Path | DaskClient | ServerClient"
Words = str | Iterable[str]
RunName = Run | int | str
"""A run, or its number, name or commit."""
STATE_FOLDER = ".covey"
_MIN_DIGITS_OF_COMMIT = 7
_MAX_NAME = 200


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
    """Returns the store's folder: `state` if it is given, else $COVEY_STATE, else .covey in `root`."""
    if state:
        return scalars.string(state, Place("--state"), "a path")
    beside_suite = os.path.abspath(os.path.join(root, STATE_FOLDER))
    return os.environ.get("COVEY_STATE") or from_here(beside_suite)


def from_here(path: str) -> str:
    """Returns an absolute path as messages give it: relative if it is below the current folder."""
    return path.removeprefix(os.path.join(os.getcwd(), ""))


def stored_run(run: RunName | None, state: Store) -> Run:
    """Returns the run with this number, or the latest with this name or commit, or by default the latest of all."""
    if isinstance(run, Run):
        return run
    if isinstance(run, str):
        return _named_run(escape_surrogates(run), state)
    number = None if run is None else scalars.integer(run, Place("the run's number"))
    if server := server_of(state):
        return server.run(number)
    database = Database(state_folder(state))
    if number is not None:
        return Run(database, number)
    if not (numbers := run_numbers(database)):
        raise InputError(f"there is no run in {database.label}; start one with `covey run`")
    return Run(database, numbers[-1])


def _named_run(text: str, state: Store, is_baseline: bool = False, judged: Run | None = None) -> Run:
    """Returns the latest run that `text` names: by its name, else its commit, else its branch, else its number."""
    is_number = bool(re.fullmatch("-?[0-9]{1,30}", text))
    if is_number and len(text) < _MIN_DIGITS_OF_COMMIT:
        return stored_run(int(text), state)
    runs: list[Run]
    if server := server_of(state):
        runs = [*server.default_runs(), *server.runs()]
    else:
        database = Database(state_folder(state))
        runs = [Run(database, number) for number in reversed(run_numbers(database))]
    runs = [run for run in runs if not (judged and run.number == judged.number)]
    if named := next((run for run in runs if text and run.name == text), None):
        return named
    commit = ""
    with contextlib.suppress(GitError, ValueError):
        commit = commit_of(".", text)
    prefix = commit or (text.lower() if re.fullmatch("[0-9a-fA-F]{4,}", text) else "-")
    found = [run for run in runs if run.commit.startswith(prefix)]
    found = found or [run for run in runs if text and run.branch == text]
    clean = [run for run in found if not run.dirty]
    if found and is_baseline and not clean:
        advice = f"run it without changes, or name run {found[0].number} by its number"
        raise InputError(f"each run of {text} had changes that were not committed; {advice}")
    if found:
        return (clean or found)[0]
    if is_number:
        return stored_run(int(text), state)
    names = {name: None for run in runs for name in (run.name, run.branch) if name}
    advice = suggest(text, names) if names and not commit else "`covey runs` lists them"
    which = f"of the commit {commit[:10]}" if commit else f"called {text!r}"
    raise InputError(f"there is no run {which}{f' other than run {judged.number}' if judged else ''}; {advice}")


def selection_of(
    select: Mapping[str, object] | None,
    tasks: Words,
    match: Words,
    shard: tuple[int, int] | None,
    repeat: int | None = None,
    timings: RunName | Path | None = None,
    state: Store = None,
    sample: int | None = None,
    seed: int | None = None,
) -> Selection:
    values = {axis: words(given, f"-s {axis}") for axis, given in Place("-s").table(select or {}).items()}
    if shard is not None:
        if not isinstance(shard, tuple | list) or len(shard) != 2:
            raise Place("--shard").wrong(shard, "a pair such as (1, 4)")
        shard = scalars.integer(shard[0], Place("--shard")), scalars.integer(shard[1], Place("--shard"))
    repeat = None if repeat is None else scalars.integer(repeat, Place("--repeat"), 1)
    selection = Selection(values, words(tasks, "-t"), words(match, "-k"), shard, repeat)
    if sample is not None:
        selection.sample = scalars.integer(sample, Place("--sample"), 1, 1 << 62)
        selection.seed = scalars.integer(seed or 0, Place("--seed"), 0, 1 << 62)
    elif seed is not None:
        raise InputError("--seed chooses the draws of --sample; add --sample N, or make the tasks' seeds an axis")
    if timings is not None:
        from covey.reports.diff_sides import seconds_by_id

        if not shard:
            raise InputError("--timings balances shards; add --shard I/N")
        selection.timings = seconds_by_id(run_or_file(timings, state))
    return selection


def run_or_file(
    source: RunName | Path, state: Store, is_baseline: bool = False, judged: Run | None = None
) -> Run | str:
    """Returns the stored run that is meant, or else the path of a file that --json wrote.

    For a baseline, a name never means the `judged` run itself, and a commit or a branch never means a dirty run.
    """
    if isinstance(source, os.PathLike):
        return os.fspath(source)
    if not isinstance(source, str) or source.isdecimal():
        return stored_run(source, state)
    if os.path.lexists(source) and not os.path.isdir(source):
        return source
    try:
        return _named_run(escape_surrogates(source), state, is_baseline, judged)
    except InputError as error:
        hint = "give a file that --json wrote, or a run's number, name or commit"
        cause = "" if "." in source or "/" in source else f" ({error})"
        raise InputError(f"cannot read {source}: it is no file, and no run{cause}; {hint}") from None


def words(given: object, option: str) -> list[str]:
    """Returns one value, or an iterable of them, as a list of strings. `option` names it in errors."""
    items = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    return [escape_surrogates(scalars.text(item, Place(option))) for item in items]


def checked_name(name: object) -> str:
    text = escape_surrogates(scalars.string(name or "", Place("--name")))
    if len(text) > _MAX_NAME:
        raise InputError(f"--name: expected text of up to {_MAX_NAME} characters")
    return text


def limit_of_runs() -> int:
    given = os.environ.get("COVEY_KEEP_RUNS") or "50"
    return scalars.integer(int(given) if given.isdecimal() else given, Place("COVEY_KEEP_RUNS"), 1)


def store_limits() -> StoreLimits:
    return StoreLimits(
        cache_size=scalars.size(os.environ.get("COVEY_CACHE_SIZE") or "5G", Place("COVEY_CACHE_SIZE")),
        history_size=scalars.size(os.environ.get("COVEY_HISTORY_SIZE") or "200M", Place("COVEY_HISTORY_SIZE")),
    )
