"""Chooses between the local and the cluster backend, and checks all that can be checked before there is a run."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from covey.backends.backend import Backend, JobQueue
from covey.backends.local import LocalBackend
from covey.backends.spec import BackendSpec
from covey.model.text import to_bytes
from covey.model.worker import SPARE_SLOTS, WorkerConfig
from covey.protocol.worker import HEARTBEAT_TIMEOUT, CleanUp
from covey.store.database import LOGS_FOLDER
from covey.suite import scalars
from covey.suite.place import Place
from covey.suite.plan import Plan
from covey.system.limits import explain_thread_failure
from covey.worker import host
from covey.worker.runtime import WorkerRuntime

if TYPE_CHECKING:
    from covey.backends.cluster import ClusterBackend
    from covey.backends.connections import ClusterRunConfig
    from covey.backends.transport import Transport
    from covey.files.inputs import InputFileSystem

_RESTART_TIMEOUT = 3.0  # where no worker can join, a lost one may still come back


class BackendFactory(Struct, kw_only=True):
    """A backend that is ready to be opened once the run has its folders."""

    open: Callable[[bytes, bytes, bytes], Backend]  # takes the store's folder, the run's, and its scratch prefix
    scratch_root: str
    slots: int = 0  # on a cluster they are unknown until the workers connect
    is_cluster: bool = False
    worker_timeout: float = 0.0  # how long a task that no worker can take waits for one to join
    startup_timeout: float = math.inf  # how long the start waits for workers that are there, but not ready
    files: InputFileSystem | None = None  # the tasks' files, if they are not this host's
    linger: float | None = None  # how long tasks go on without their coordinator; None where they cannot
    return_timeout: float = 0.0
    silence: float = HEARTBEAT_TIMEOUT
    job_queue: JobQueue | None = None


def heartbeat_timeout() -> float:
    return scalars.seconds(os.environ.get("COVEY_SILENCE") or HEARTBEAT_TIMEOUT, Place("COVEY_SILENCE"))


@contextlib.contextmanager
def backend_factory(
    spec: BackendSpec,
    config: WorkerConfig,
    plan: Plan | None,
    store: str,
    *,
    wait: float | None = None,
    ship: bool = False,
    clean: CleanUp | None = None,
) -> Iterator[BackendFactory]:
    """Yields the factory for a plan, with its transport connected. Without a plan, it takes all that workers have."""
    if plan and plan.has_devices_or_gangs:
        config = replace(config, devices=plan.devices, device_keys=plan.device_keys())
    if plan and plan.isolates:
        config = replace(config, isolates=True)
    if plan and spec.is_local and not ship:
        with explain_thread_failure():
            yield _local_factory(config, plan)
        return
    from covey.backends.connections import ClusterRunConfig

    if plan and plan.has_gangs and not spec.is_local:
        config = replace(config, reports_interfaces=True)
    if spec.is_on_this_host:
        config = replace(config, folder=to_bytes(os.path.abspath(os.path.join(store, "worker"))))
        WorkerRuntime(config, wants_gpus=False)  # raises now what the agent would raise later
    run_config = ClusterRunConfig(
        root=plan.root if plan else to_bytes(os.path.abspath(store)),
        users_folder=os.getcwdb(),
        defaults=config,
        wants_gpus=not plan or "gpus" in plan.used_fields,
        ship=ship,
        heartbeat_timeout=heartbeat_timeout(),
        clean=clean,
        spare_slots=SPARE_SLOTS if plan and plan.oversubscribes else 0,
        largest_cpus=plan.largest_cpus() if plan and "max_workers" in spec.takes else 1,
        job_logs=os.path.join(plan.root if plan else os.getcwdb(), b".covey", LOGS_FOLDER.encode()),
        linger=spec.options.linger,
        ships_checkout=bool(plan) and (ship or spec.ships_checkout),
    )
    if plan and plan.has_tests and not spec.is_on_this_host:
        from covey.files.build_trees import mirrored_folders

        run_config.mirrored = mirrored_folders(plan.root, plan.runner_tasks())
    with explain_thread_failure(), spec.transport(run_config) as transport:
        factory = cluster_factory(spec, transport, run_config, wait)
        if plan and "gang" in plan.used_fields and not factory.startup_timeout:  # one may want all workers
            factory.startup_timeout = run_config.heartbeat_timeout
        yield factory


def cluster_factory(
    spec: BackendSpec,
    transport: Transport,
    config: ClusterRunConfig,
    wait: float | None,
    on_open: Callable[[ClusterBackend], object] | None = None,
) -> BackendFactory:
    from covey.backends.cluster import ClusterBackend

    def open_backend(store: bytes, run_folder: bytes, _scratch_prefix: bytes) -> Backend:
        backend = ClusterBackend(transport, replace(config, store=store, run_folder=run_folder))
        if on_open:
            on_open(backend)
        return backend

    if wait is None:
        wait = spec.worker_timeout if spec.is_elastic else _RESTART_TIMEOUT
    return BackendFactory(
        open=open_backend,
        scratch_root=host.scratch_of(WorkerConfig()),
        is_cluster=True,
        worker_timeout=wait,
        startup_timeout=spec.startup_timeout if spec.is_elastic else math.inf,
        files=config.files,
        linger=config.linger if "linger" in spec.takes else None,
        return_timeout=spec.return_timeout,
        silence=config.heartbeat_timeout,
        job_queue=transport if isinstance(transport, JobQueue) else None,
    )


def _local_factory(config: WorkerConfig, plan: Plan) -> BackendFactory:
    """Returns the factory of a local run, whose worker detects only what the plan can use."""
    slots = host.slots_of(config)
    if not (plan.has_gangs or plan.has_tests or "cpus" in plan.used_fields):
        slots = min(slots, len(plan.matrix.positions()) or 1)
    memory = config.memory if plan.adds_children or "memory" in plan.used_fields else 0
    runtime = WorkerRuntime(replace(config, slots=slots, memory=memory), wants_gpus="gpus" in plan.used_fields)
    if plan.has_devices_or_gangs:
        host.declared_devices(config)  # to refuse a mistake in COVEY_DEVICES before there is a run
    host.restore_devices()
    open_backend = functools.partial(LocalBackend, runtime, plan.root)
    return BackendFactory(open=open_backend, scratch_root=runtime.scratch_root, slots=slots)
