"""Runs and lists suites."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import cast

from covey.api.arguments import (
    On,
    Path,
    RunName,
    Words,
    limit_of_runs,
    selection_of,
    server_at,
    state_folder,
    store_limits,
)
from covey.api.options import CheckedRun, RunArguments, backend_options, check_run, placement_words, worker_config
from covey.backends.backend import ClusterLost
from covey.backends.factory import backend_factory
from covey.backends.spec import BackendSpec, backend_spec
from covey.coordinator.control import Control, controlled_by_signals
from covey.coordinator.loop import CoordinatorConfig
from covey.coordinator.revision import revision_of
from covey.coordinator.run import execute
from covey.model.errors import CoveyError, RunError
from covey.model.events import Listener
from covey.model.text import escape_surrogates
from covey.model.worker import WorkerConfig
from covey.store.database import Database
from covey.store.maintenance import after_run
from covey.store.run import Run, request_of
from covey.store.writer import forget_code
from covey.suite.plan import Plan
from covey.suite.suite import Suite, load
from covey.system.walk import WalkStopped

_TIME_FOR_AN_EDIT = 1.0  # seconds; after a shorter run, no second `git status` looks for edits made during it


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
    cache_all: bool = False,
    verify_cache: bool = False,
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
    linger: float | str | None = None,
    max_workers: int | None = None,
    batch_option: Words = (),
    on_event: Listener | None = None,
    control: Control | None = None,
    name: str | None = None,
    timings: RunName | Path | None = None,
    sample: int | None = None,
    seed: int | None = None,
    run: RunName | None = None,
    isolate: bool = False,
) -> Run:
    """Runs the selected tasks, and returns once all have ended and none of their processes is left.

    The arguments are those of `covey run`: `select` is -s, `tasks` is -t, `match` is -k and `cache_all` is --cache.
    Without a suite it runs the covey.toml here, or with `resume` or `failed` that of the last run, or of `run`.
    """
    given = cast(RunArguments, {key: value for key, value in locals().items() if key in RunArguments.__annotations__})
    if server := server_at(on):
        from covey.api import submitting

        submitting.refuse_local_options(memory=memory, gpus=gpus, state=state, scratch=scratch)
        submitting.refuse_local_options(linger=linger, max_workers=max_workers, batch_option=batch_option)
        return submitting.run(server, suite, on_event, control, given)
    spec = backend_spec(on, backend_options(linger, max_workers, batch_option))
    config = worker_config(jobs, memory, gpus, scratch)
    if interface:
        config.reports_interfaces = True
    max_runs = limit_of_runs()
    limits = store_limits()
    checked = check_run(suite, state, given)
    request = checked.request
    request.launcher = list(spec.launcher)
    flags = placement_words(checked.options.only, jobs=jobs, memory=memory, gpus=gpus, ship=ship, interface=interface)
    flags += [escape_surrogates(f"--batch-option={option}") for option in spec.options.batch_option]
    request.placement = [*map(escape_surrogates, spec.option()), *flags]
    before = request_of(checked.resumed) if checked.resumed else request
    if linger is None and "linger" in spec.takes:
        spec.options.linger = before.linger
    if spec.options.linger:
        request.linger = spec.options.linger
        request.linger_hosts = list(dict.fromkeys([*before.linger_hosts, *spec.hosts]))

    def on_finished(database: Database, finished: Run, cache_grew: bool) -> None:
        if request.revision.code and (finished.seconds or 0) > _TIME_FOR_AN_EDIT:
            now = revision_of(checked.suite, request.forced.get("timeout"), database.folder)
            if now.code != request.revision.code:
                with contextlib.suppress(CoveyError):
                    forget_code(database, finished.number)
        after_run(database, finished, cache_grew, keep=max_runs, limits=limits)

    return run_checked(checked, spec, config, ship=ship, on_event=on_event, control=control, on_finished=on_finished)


def run_checked(
    checked: CheckedRun,
    spec: BackendSpec,
    config: WorkerConfig,
    *,
    ship: bool = False,
    on_event: Listener | None = None,
    control: Control | None = None,
    on_finished: Callable[[Database, Run, bool], None] | None = None,
) -> Run:
    """Executes a run in a local store. `on_finished` gets the store, the run, and whether the cache may have grown."""
    request = checked.request
    folder = state_folder(checked.store)
    with spec.environment():
        plan = Plan(checked.suite, request.selection, request.forced, checked.ids)
        plan.describe_in(request)
        with backend_factory(spec, config, plan, folder, wait=checked.options.wait, ship=ship) as factory:
            setup = CoordinatorConfig(factory, checked.options, control or Control(), on_event)
            database = Database(folder, create=True)
            with controlled_by_signals(setup.control):
                try:
                    finished = execute(plan, request, database, setup, checked.resumed)
                except ClusterLost as error:
                    raise RunError(f"{error}; the same command with --resume goes on") from None
                except WalkStopped:  # stopped while a resume was checking its old results, so the run is unchanged
                    assert checked.resumed
                    finished = checked.resumed
    if on_finished:
        on_finished(database, finished, plan.may_cache)
    return finished


def list_tasks(
    suite: Suite | Path = ".",
    *,
    select: Mapping[str, object] | None = None,
    tasks: Words = (),
    match: Words = (),
    shard: tuple[int, int] | None = None,
    timings: RunName | Path | None = None,
    sample: int | None = None,
    seed: int | None = None,
) -> Iterator[str]:
    """Returns the ids of the tasks that `run` would run, with the tests that their runners list."""
    suite = suite if isinstance(suite, Suite) else load(suite)
    store = state_folder(None, suite.root)
    selection = selection_of(select, tasks, match, shard, timings=timings, state=store, sample=sample, seed=seed)
    plan = Plan(suite, selection, {})
    return ids_of(plan, store, warnings.warn)


def ids_of(plan: Plan, store: str, warn: Callable[[str], object]) -> Iterator[str]:
    if not (plan.has_tests or (plan.child_selection and plan.child_selection.searched)):
        return plan.matrix.ids()
    from covey.coordinator.listing import ids_with_tests

    return ids_with_tests(plan, store, warn)
