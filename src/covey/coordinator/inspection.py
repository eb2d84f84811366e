"""Connects to workers outside a run: to check them, to list their devices, or to clean them."""

import contextlib
from collections.abc import Iterator

from msgspec.structs import replace

from covey.backends.backend import Backend, WorkerConnected, WorkerLost
from covey.backends.cluster import ClusterBackend
from covey.backends.factory import BackendFactory, backend_factory
from covey.backends.spec import BackendSpec
from covey.coordinator.workers import POLL_INTERVAL, WorkerRegistry
from covey.model.device import DeviceStatus
from covey.model.errors import RunError
from covey.model.request import RunOptions
from covey.model.text import join_truncated, to_bytes
from covey.model.worker import Inspection, WorkerConfig
from covey.protocol.worker import CleanUp
from covey.store.maintenance import Cleaned
from covey.suite.plan import Plan
from covey.system.fs import make_folder, temporary_folder


@contextlib.contextmanager
def checked_workers(factory: BackendFactory, plan: Plan, options: RunOptions) -> Iterator[WorkerRegistry]:
    """Yields the registry of an open backend, once every worker that is there has been through its preflight."""
    with open_backend(factory) as backend:
        registry = WorkerRegistry(backend, plan.checks, plan.tools(), options.only)
        registry.wait_for_preflights(options.wait or 0)
        yield registry


def inspect_workers(
    spec: BackendSpec, config: WorkerConfig, plan: Plan, options: RunOptions, ship: bool = False
) -> list[Inspection]:
    with (
        temporary_folder("covey-check-") as store,
        backend_factory(spec, config, plan, store, ship=ship) as factory,
        checked_workers(factory, plan, replace(options, wait=options.wait if factory.is_cluster else 0)) as registry,
    ):
        if not registry.inspections:
            raise RunError(
                "no worker matches --only" if registry.changes else "no worker has joined; --wait gives them time"
            )
        return sorted(registry.inspections.values(), key=lambda inspection: inspection.name)


def devices_of_workers(spec: BackendSpec, config: WorkerConfig) -> list[DeviceStatus]:
    found: list[DeviceStatus] = []
    with (
        spec.environment(),
        temporary_folder("covey-devices-") as store,
        backend_factory(spec, config, None, store, ship=True) as factory,
        open_backend(factory) as backend,
    ):
        while backend.pending_workers():
            for event in backend.wait(POLL_INTERVAL):
                if isinstance(event, WorkerConnected):
                    found += [replace(device.status, worker=event.worker.name) for device in event.worker.devices]
    return sorted(found, key=lambda status: status.worker)


def clean_workers(spec: BackendSpec, store: str, shared: bool, work: bool) -> Cleaned:
    connected: set[str] = set()
    failed = []
    with (
        spec.environment(),
        backend_factory(spec, WorkerConfig(), None, store, clean=CleanUp(shared, work)) as factory,
        open_backend(factory) as backend,
    ):
        assert isinstance(backend, ClusterBackend)
        results = backend.cleaned
        while backend.pending_workers() or connected - results.keys():
            for event in backend.wait(POLL_INTERVAL):
                if isinstance(event, WorkerConnected):
                    connected.add(event.worker.name)
                elif isinstance(event, WorkerLost) and event.name not in results:
                    connected.discard(event.name)
                    failed.append(f"{event.name} {event.reason}")
    if failed or not results:
        raise RunError(f"could not clean every worker: {join_truncated(failed, 5) or 'none has joined'}")
    freed = {name: results[name].freed_bytes for name in sorted(results)}
    return Cleaned(
        runs=[],
        cache_entries=0,
        scratch_folders=sum(result.scratch_folders for result in results.values()),
        freed_bytes=sum(freed.values()),
        deferred=any(result.deferred for result in results.values()),
        workers=freed,
        devices=[name for result in results.values() for name in result.devices],
    )


@contextlib.contextmanager
def open_backend(factory: BackendFactory) -> Iterator[Backend]:
    """Yields a backend whose store is a temporary folder."""
    with temporary_folder("covey-workers-") as folder:
        store = to_bytes(folder)
        run_folder = make_folder(store + b"/", "run")
        with contextlib.closing(factory.open(store, run_folder, run_folder + b"/")) as backend:
            yield backend
