"""Finds the earlier run that --resume or --failed means, and what to ask for now."""

import os
from collections.abc import Iterable

from covey.api.arguments import Store, from_here, server_of, state_folder
from covey.model.errors import InputError
from covey.model.request import SuiteSource
from covey.store.database import FILE_NAME, Database
from covey.store.run import Run, request_of, run_numbers
from covey.suite.ad_hoc import from_recipe
from covey.suite.suite import Suite, load


def last_run(state: Store, recipe: SuiteSource | None, root: str) -> Run | None:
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


def _place_of(recipe: SuiteSource) -> tuple[str, bytes]:
    return recipe.kind, b"" if recipe.kind == "python" else os.path.realpath(recipe.path)


def suite_of(run: Run) -> Suite:
    recipe = request_of(run).recipe
    if recipe.kind == "python":
        raise InputError(f"the suite of run {run.number} was built in Python; pass it to the same call there")
    if recipe.kind == "command":
        return from_recipe(recipe)
    return load(from_here(os.fsdecode(recipe.path)))
