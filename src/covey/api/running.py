"""Runs and lists suites."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

from covey.api.arguments import Path, Words, limit_of_cache, limit_of_runs, selection_of, state_folder
from covey.api.sites import Sites, offer_of
from covey.backends.extras import require_extra
from covey.backends.where import Where
from covey.coordinator.audience import Listener
from covey.coordinator.control import Control, steered_by_signals
from covey.coordinator.execution import Setup, execute
from covey.model.errors import InputError
from covey.model.request import Request
from covey.store.database import Database
from covey.store.run import Run
from covey.store.upkeep import after_run
from covey.suite import scalars
from covey.suite.fields import parse_fields
from covey.suite.place import Place
from covey.suite.plan import Plan
from covey.suite.suite import Suite, load, recipe_of
from covey.suite.template import Names

if TYPE_CHECKING:
    from distributed import Client

On: TypeAlias = "Path | Client"


def run(
    suite: Suite | Path | None = None,
    *,
    jobs: int | None = None,
    select: Mapping[str, object] | None = None,
    tasks: Words = (),
    match: Words = (),
    shard: tuple[int, int] | None = None,
    repeat: int | None = None,
    resume: bool = False,
    failed: bool = False,
    cache: bool = True,
    max_failures: int | None = None,
    timeout: float | str | None = None,
    retries: int | None = None,
    memory: int | str | None = None,
    gpus: int | Sequence[str] | None = None,
    state: Path | None = None,
    scratch: Path | None = None,
    on: On = "local",
    only: Words | Mapping[str, object] = (),
    ship: bool = False,
    wait: float | str | None = None,
    interface: str | None = None,
    on_event: Listener | None = None,
    control: Control | None = None,
) -> Run:
    """Runs the selected tasks, and returns once all have ended and none of their processes is left.

    The arguments are those of `covey run`: `select` is -s, `tasks` is -t and `match` is -k. Without a
    suite it runs the covey.toml here, or with `resume` or `failed` that of the last run.
    """
    where = Where(on)
    if resume and failed:
        raise InputError("--resume and --failed do not go together; resume first, then run what failed")
    selection = selection_of(select, tasks, match, shard, repeat)
    given = {key: value for key, value in {"timeout": timeout, "retries": retries}.items() if value is not None}
    forced = parse_fields(given, _Options(), Names(()))
    offer = offer_of(jobs, memory, gpus, scratch)
    if interface:
        require_extra("gang", "psutil")
        offer.tells_addresses = True
    sites = Sites(where, offer, ship, only, wait)
    max_failures = None if max_failures is None else scalars.integer(max_failures, Place("--max-failures"), 1)
    keep, cache_size = limit_of_runs(), limit_of_cache()

    loaded = suite if isinstance(suite, Suite | None) else load(suite)
    folder, earlier, ids = state_folder(state, loaded.root if loaded else "."), None, None
    if resume or failed:
        from covey.api import again

        if earlier := again.last_run(folder, recipe_of(loaded) if loaded else None):
            loaded = loaded or again.suite_of(earlier)
        elif failed:
            raise InputError(f"--failed needs an earlier run of the suite, and {folder} has none")
    loaded = loaded or load()
    request = Request(recipe_of(loaded), selection, forced)
    if earlier:
        request, ids = (again.to_resume if resume else again.to_rerun_red)(earlier, request)
    control = control or Control()
    with where.environment():
        plan = Plan(loaded, request.selection, request.forced, ids)
        with sites.open(plan, folder) as site:
            setup = Setup(site, max_failures, cache, control, on_event, interface or "")
            database = Database(folder, create=True)
            with steered_by_signals(control):
                number = execute(plan, request, database, setup, earlier if resume else None)
                finished = Run(database, number)
    after_run(database, number, keep, cache_size, plan.may_cache)
    return finished


def list_tasks(
    suite: Suite | Path = ".",
    *,
    select: Mapping[str, object] | None = None,
    tasks: Words = (),
    match: Words = (),
    shard: tuple[int, int] | None = None,
) -> Iterator[str]:
    """The ids of the tasks that `run` would run."""
    suite = suite if isinstance(suite, Suite) else load(suite)
    return Plan(suite, selection_of(select, tasks, match, shard), {}).matrix.ids()


class _Options(Place):
    def __str__(self) -> str:
        return f"--{self.key_path}"
