"""Looks at workers, and cleans them."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from msgspec.structs import replace

from covey.api.arguments import Path, Words, selection_of, server_at, state_folder
from covey.api.sites import Sites, labels_wanted, offer_of, patience_of
from covey.backends.backend import Backend, BackendConfig, WorkerConnected, WorkerLost
from covey.backends.cluster import ClusterBackend
from covey.backends.spec import BackendSpec
from covey.coordinator.workers import mustered
from covey.model.device import DeviceStatus
from covey.model.errors import RunError
from covey.model.request import RunRequest
from covey.model.text import join_truncated, to_bytes
from covey.model.worker import Inspection, WorkerConfig
from covey.protocol.worker import CleanUp
from covey.store.maintenance import Cleaned
from covey.suite.plan import Plan
from covey.suite.suite import SUITE_FILE, Suite, load, recipe_of
from covey.system.fs import temporary_folder

if TYPE_CHECKING:
    from covey.api.running import On


_GLANCE = 0.05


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
    where = BackendSpec("local" if server else on)
    with where.environment(), temporary_folder("covey-check-") as state:
        if suite is None and not os.path.exists(SUITE_FILE):
            suite = Suite().task("none", run="true")
        loaded = suite if isinstance(suite, Suite) else load(suite or SUITE_FILE)
        selection = selection_of(select, tasks, (), None)
        if server:
            from covey.api.submitting import check_on
            from covey.client.bundle import make_bundle
            from covey.model.request import RunOptions

            options = RunOptions(only=labels_wanted(only), wait=patience_of(wait))
            bundle, plan = make_bundle(loaded, RunRequest(recipe_of(loaded), selection), None, options)
        else:
            plan = Plan(loaded, selection, {})
        plan.used |= {"cpus", "memory", "gpus"}  # so that all are counted
        is_alone = where.is_alone and not (ship or server)
        offer = offer_of(jobs, None, None, None)
        own = Sites(BackendSpec("local"), offer if is_alone else WorkerConfig(), only=only if is_alone else ())
        found = _inspect(own, plan, state)
        if server:
            return found + check_on(server, bundle, plan)
        return found if is_alone else found + _inspect(Sites(where, offer, ship, only, wait), plan, state)


def _inspect(sites: Sites, plan: Plan, state: str) -> list[Inspection]:
    with sites.open(plan, state) as site, opened_backend(site, state) as backend:
        roster = mustered(backend, plan, site.only, site.patience)
    if not roster.inspections:
        raise RunError("no worker matches --only" if roster.ready else "no worker has joined; --wait gives them time")
    return sorted(roster.inspections.values(), key=lambda inspection: inspection.name)


def devices_of_workers(on: On, offer: WorkerConfig) -> list[DeviceStatus]:
    where = BackendSpec(on)
    found = list[DeviceStatus]()
    with (
        where.environment(),
        temporary_folder("covey-devices-") as state,
        Sites(where, offer, ship=True).open(None, state) as site,
        opened_backend(site, state) as backend,
    ):
        while backend.awaited():
            for news in backend.wait(_GLANCE):
                if isinstance(news, WorkerConnected):
                    found += [replace(each.status, worker=news.worker.name) for each in news.worker.devices]
    return sorted(found, key=lambda status: status.worker)


def clean_workers(where: BackendSpec, shared: bool, state: Path | None) -> Cleaned:
    waiting = set[str]()
    failed = list[str]()
    with (
        where.environment(),
        Sites(where, WorkerConfig()).open(None, state_folder(state), CleanUp(shared)) as site,
        temporary_folder("covey-clean-") as folder,
        opened_backend(site, folder) as backend,
    ):
        assert isinstance(backend, ClusterBackend)
        while backend.awaited() or waiting - backend.swept.keys():
            for news in backend.wait(_GLANCE):
                if isinstance(news, WorkerConnected):
                    waiting.add(news.worker.name)
                elif isinstance(news, WorkerLost) and news.name not in backend.swept:
                    waiting.discard(news.name)
                    failed.append(f"{news.name} {news.reason}")
    if failed or not backend.swept:
        raise RunError(f"could not clean every worker: {join_truncated(failed, 5) or 'none has joined'}")
    freed = {name: swept.freed_bytes for name, swept in sorted(backend.swept.items())}
    each = backend.swept.values()
    folders = sum(swept.scratch_folders for swept in each)
    deferred = any(swept.deferred for swept in each)
    return Cleaned(
        [], 0, folders, sum(freed.values()), deferred, freed, [name for swept in each for name in swept.devices]
    )


@contextlib.contextmanager
def opened_backend(site: BackendConfig, state: str) -> Iterator[Backend]:
    folder = tempfile.mkdtemp(dir=state)
    with contextlib.closing(site.backend(state, folder, to_bytes(os.path.join(folder, "")))) as backend:
        yield backend
