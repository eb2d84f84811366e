"""Finds the earlier run that --resume or --failed means, and what to ask for now."""

import itertools
import os
from collections.abc import Iterable

from msgspec.structs import replace

from covey.api.arguments import Store, from_here, server_of, state_folder
from covey.model.errors import InputError
from covey.model.ids import root_id, without_repeat
from covey.model.request import Recipe, Request, Selection
from covey.store.database import FILE_NAME, Database
from covey.store.run import Run, earlier_runs, matrix_of, request_of, run_numbers
from covey.suite.ad_hoc import from_recipe
from covey.suite.suite import Suite, load


def last_run(state: Store, recipe: Recipe | None, root: str) -> Run | None:
    """The latest of the suite's runs, or of all. On a server, only one's own from the folder `root` count."""
    runs: Iterable[Run] = ()
    if server := server_of(state):
        runs = server.own_runs(root)
    elif os.path.exists(os.path.join(folder := state_folder(state), FILE_NAME)):
        database = Database(folder)
        runs = (Run(database, number) for number in reversed(run_numbers(database)))
    for run in runs:
        theirs = request_of(run).recipe
        if recipe is None or _place_of(theirs) == _place_of(recipe):
            return run
    return None


def _place_of(recipe: Recipe) -> tuple[str, bytes]:
    return recipe.kind, b"" if recipe.kind == "python" else os.path.realpath(recipe.path)


def suite_of(run: Run) -> Suite:
    recipe = request_of(run).recipe
    if recipe.kind == "python":
        raise InputError(f"the suite of run {run.number} was built in Python; pass it to the same call there")
    if recipe.kind == "command":
        return from_recipe(recipe)
    return load(from_here(os.fsdecode(recipe.path)))


def to_resume(run: Run, asked: Request) -> tuple[Request, Iterable[str] | None]:
    """The request, and the ids that it is narrowed to."""
    before = request_of(run)
    if run.state == "running":
        raise InputError(f"run {run.number} is still running; see `covey status`, or end it with `covey stop`")
    if asked.selection not in (Selection(), before.selection):
        scope = replace(before, recipe=Recipe("python")).scope() or "the whole suite"
        raise InputError(f"--resume goes on with the selection of run {run.number} ({scope}); give no other")
    request = Request(asked.recipe, before.selection, before.forced | asked.forced, before.failed_in)
    return request, matrix_of(run).ids() if before.failed_in else None


def to_rerun_red(run: Run, asked: Request) -> tuple[Request, Iterable[str]]:
    """What an earlier --failed left out is still red."""
    red, retried = set[str](), set[str]()
    first = before = request_of(run)
    for each in itertools.chain([run], earlier_runs(run)):
        if each is not run and each.number != first.failed_in:
            continue
        first = request_of(each)
        red |= {without_repeat(root_id(result.id)) for result in each.results() if result.verdict.red} - retried
        if not first.failed_in:
            break
        retried.update(map(without_repeat, matrix_of(each).ids()))
    if not red:
        raise InputError(f"--failed selects nothing: run {run.number} has no red task")
    selection = replace(asked.selection, values=first.selection.values | asked.selection.values)
    return Request(asked.recipe, selection, before.forced | asked.forced, run.number), red
