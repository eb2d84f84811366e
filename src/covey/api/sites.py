"""Where the work is to run, from the arguments that `run`, `check` and `clean` share."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from covey.api.arguments import Path, Words, words
from covey.backends.backend import BackendConfig
from covey.backends.local import LocalBackend
from covey.backends.spec import BackendSpec
from covey.model.task import Labels, Resources
from covey.model.text import to_bytes
from covey.model.worker import SPARE_SLOTS, WorkerConfig, parse_labels, wanted_labels
from covey.suite import scalars
from covey.suite.place import Place
from covey.suite.plan import Plan
from covey.system.limits import explain_thread_failure
from covey.worker.host import check_config, declared_devices, gpus_of, memory_of, restore_devices, scratch_of, slots_of
from covey.worker.slots import check_open_file_limit

if TYPE_CHECKING:
    from covey.backends.backend import Backend
    from covey.backends.cluster import ClusterBackend
    from covey.backends.connections import ClusterRunConfig
    from covey.backends.transport import Transport
    from covey.protocol.worker import CleanUp

_PATIENCE = 60.0
_PATIENCE_FOR_A_RESTART = 3.0
_MUSTER = 3.0


def offer_of(
    jobs: int | None, memory: int | str | None, gpus: int | Sequence[str] | None, scratch: Path | None
) -> WorkerConfig:
    return WorkerConfig(
        slots=None if jobs is None else scalars.integer(jobs, Place("-j"), 1, 1 << 20),
        memory=None if memory is None else scalars.size(memory, Place("--memory")),
        gpus=gpus if isinstance(gpus, int | None) else list(gpus),
        scratch=None if scratch is None else to_bytes(os.path.abspath(scratch)),
    )


def labels_wanted(only: Words | Mapping[str, object]) -> Labels:
    if isinstance(only, Mapping):
        return wanted_labels({name: words(values, "--only") for name, values in only.items()})
    return wanted_labels(parse_labels(words(only, "--only"), "--only"))


def patience_of(wait: float | str) -> float:
    return scalars.seconds(wait, Place("--wait"), zero=True)


def silence() -> float:
    from covey.protocol.worker import HEARTBEAT_TIMEOUT

    return scalars.seconds(os.environ.get("COVEY_SILENCE") or HEARTBEAT_TIMEOUT, Place("COVEY_SILENCE"))


def cluster_site(
    where: BackendSpec,
    carrier: Transport,
    terms: ClusterRunConfig,
    only: Labels,
    wait: float | None,
    on_open: Callable[[ClusterBackend], object] = bool,
) -> BackendConfig:
    from covey.backends.cluster import ClusterBackend

    def backend(state: str, run_folder: str, _scratch_prefix: bytes) -> Backend:
        on_open(made := ClusterBackend(carrier, replace(terms, state=to_bytes(state), run_folder=to_bytes(run_folder))))
        return made

    is_open_to_all = where.kind == "cluster"
    patience = (_PATIENCE if is_open_to_all else _PATIENCE_FOR_A_RESTART) if wait is None else wait
    muster = _MUSTER if is_open_to_all else math.inf
    return BackendConfig(backend, 0, scratch_of(WorkerConfig()), True, only, patience, muster, terms.disk)


class Sites:
    def __init__(
        self,
        where: BackendSpec,
        offer: WorkerConfig,
        ship: bool = False,
        only: Words | Mapping[str, object] = (),
        wait: float | str | None = None,
    ) -> None:
        self._where = where
        self._offer = offer
        self._ship = ship
        self._only = labels_wanted(only)
        self._wait = None if wait is None else patience_of(wait)

    @contextlib.contextmanager
    def open(self, plan: Plan | None, state: str, clean: CleanUp | None = None) -> Iterator[BackendConfig]:
        """Without a plan, it takes all that the workers have."""
        if plan and plan.is_equipped:
            self._offer.devices = plan.devices
            self._offer.device_keys = plan.device_keys()
        if self._where.is_alone and not (self._ship or clean):
            with explain_thread_failure():
                yield self._local(plan)
            return
        from covey.backends.connections import ClusterRunConfig

        offer = self._offer
        where = self._where
        offer.reports_interfaces |= bool(plan and plan.has_gangs and not where.is_alone)
        seconds = silence()
        if where.is_alone or where.kind == "dask":
            offer.folder = to_bytes(os.path.abspath(os.path.join(state, "worker")))
            check_config(offer)
        root = plan.root if plan else to_bytes(os.path.abspath(state))
        wants_gpus = not plan or "gpus" in plan.used
        spare = SPARE_SLOTS if plan and plan.oversubscribes else 0
        terms = ClusterRunConfig(root, os.getcwdb(), offer, wants_gpus, self._ship, seconds, clean, spare)
        with explain_thread_failure(), where.carrier(seconds) as carrier:
            yield cluster_site(where, carrier, terms, self._only, self._wait)

    def _local(self, plan: Plan | None) -> BackendConfig:
        offer = self._offer
        cpus = slots_of(self._offer)
        if plan and not (plan.has_gangs or "cpus" in plan.used):
            cpus = min(cpus, len(plan.matrix.positions()))
        check_open_file_limit(cpus)
        equipment = (offer, plan.root) if plan and plan.is_equipped else None
        if equipment:
            declared_devices(offer)  # to refuse a mistake in COVEY_DEVICES before there is a run
        restore_devices()
        counts_memory = not plan or plan.adds_children or "memory" in plan.used
        gpus = gpus_of(offer, not plan or "gpus" in plan.used)
        capacity = Resources(cpus, memory_of(offer) if counts_memory else 0, len(gpus.entries) if gpus else 0)
        scratch_root = scratch_of(offer)

        def backend(state: str, run_folder: str, scratch_prefix: bytes) -> Backend:
            return LocalBackend(capacity, gpus, equipment, state, run_folder, scratch_prefix, scratch_root)

        return BackendConfig(backend, cpus, scratch_root, False, self._only, 0.0, math.inf)
