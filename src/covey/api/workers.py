"""Checks this host and the workers."""

import os
from collections.abc import Mapping

from covey.api.arguments import On, Path, Words, selection_of, server_at
from covey.api.options import run_options, worker_config
from covey.backends.spec import backend_spec
from covey.coordinator.inspection import inspect_workers
from covey.model.request import RunOptions, RunRequest
from covey.model.worker import Inspection, WorkerConfig
from covey.suite.plan import Plan
from covey.suite.suite import SUITE_FILE, Suite, load, source_of


def check(
    suite: Suite | Path | None = None,
    *,
    on: On = "local",
    only: Words | Mapping[str, object] = (),
    select: Mapping[str, object] | None = None,
    tasks: Words = (),
    jobs: int | None = None,
    ship: bool = False,
    wait: float | str = 0,
) -> list[Inspection]:
    """Looks at this host, and then at every worker. Without a suite it takes the covey.toml here, if there is one."""
    server = server_at(on)
    spec = backend_spec("local" if server else on)
    with spec.environment():
        if suite is None and not os.path.exists(SUITE_FILE):
            suite = Suite().task("none", run="true")
        loaded = suite if isinstance(suite, Suite) else load(suite or SUITE_FILE)
        selection = selection_of(select, tasks, match=(), shard=None)
        options = run_options({"only": only, "wait": wait})
        config = worker_config(jobs)
        if server:
            from covey.client.bundle import make_bundle
            from covey.client.submit import check_workers

            bundle, plan = make_bundle(loaded, RunRequest(source_of(loaded), selection), ids=None, options=options)
        else:
            plan = Plan(loaded, selection, {})
        plan.used_fields |= {"cpus", "memory", "gpus"}  # so that all are counted
        if spec.is_local and not (ship or server):
            return inspect_workers(spec, config, plan, options)
        here = inspect_workers(backend_spec("local"), WorkerConfig(), plan, RunOptions())
        if server:
            return here + check_workers(server, bundle, plan)
        return here + inspect_workers(spec, config, plan, options, ship)
