"""Runs and lists suites."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from covey.api.arguments import Path, Words, limit_of_cache, limit_of_runs, selection_of, server_at, state_folder
from covey.api.asking import asked, limit_of_failures, placement_words
from covey.api.sites import Sites, labels_wanted, offer_of
from covey.backends.backend import ClusterLost
from covey.backends.spec import BackendSpec
from covey.coordinator.control import Control, controlled_by_signals
from covey.coordinator.events import Listener
from covey.coordinator.run import RunSetup, execute
from covey.model.errors import RunError
from covey.model.text import escape_surrogates
from covey.store.database import Database
from covey.store.maintenance import after_run
from covey.store.run import Run
from covey.suite.plan import Plan
from covey.suite.suite import Suite, load
from covey.system.extras import require_extra
from covey.system.walk import WalkStopped

if TYPE_CHECKING:
    from distributed import Client

    from covey.client.runs import ServerClient as ServersClient

On: TypeAlias = "Path | Client | ServersClient"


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
    if server := server_at(on):
        from covey.api import submitting

        submitting.refuse_local_options(memory=memory, gpus=gpus, state=state, scratch=scratch)
        chosen = {"select": select, "tasks": tasks, "match": match, "shard": shard, "repeat": repeat, "only": only}
        limits = {"jobs": jobs, "max_failures": max_failures, "timeout": timeout, "retries": retries, "wait": wait}
        others: dict[str, Any] = {"resume": resume, "failed": failed, "cache": cache, "interface": interface}
        return submitting.run(server, suite, on_event, control, chosen | limits | others)
    where = BackendSpec(on)
    selection = selection_of(select, tasks, match, shard, repeat)
    offer = offer_of(jobs, memory, gpus, scratch)
    if interface:
        require_extra("gang", "psutil")
        offer.reports_interfaces = True
    sites = Sites(where, offer, ship, only, wait)
    max_failures = limit_of_failures(max_failures)
    keep = limit_of_runs()
    cache_size = limit_of_cache()
    work = asked(suite, selection, resume, failed, timeout, retries, state)
    control = control or Control()
    work.request.launcher = where.launcher
    work.request.placement = [
        *map(escape_surrogates, where.option()),
        *placement_words(labels_wanted(only), jobs=jobs, memory=memory, gpus=gpus, ship=ship, interface=interface),
    ]
    with where.environment():
        plan = Plan(work.suite, work.request.selection, work.request.forced, work.ids)
        with sites.open(plan, folder := state_folder(work.store)) as site:
            setup = RunSetup(site, max_failures, cache, control, on_event, interface or "")
            database = Database(folder, create=True)
            with controlled_by_signals(control):
                try:
                    finished = execute(plan, work.request, database, setup, work.resumed)
                except ClusterLost as error:
                    raise RunError(f"{error}; the same command with --resume goes on") from None
                except WalkStopped:  # amid the files of the results to keep, so the run is as it was
                    assert work.resumed
                    finished = work.resumed
    after_run(database, finished.number, keep, cache_size, plan.may_cache)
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
