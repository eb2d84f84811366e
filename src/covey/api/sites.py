"""Where the work is to run, from the arguments that `run`, `check` and `clean` share."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from covey.api.arguments import Path, Words, words
from covey.backends.local import LocalBackend
from covey.backends.where import Where
from covey.coordinator.execution import Site
from covey.model.ids import to_bytes
from covey.model.task import Demand, Labels
from covey.model.worker import MOST_CROWDED, parse_labels, wanted_labels
from covey.runner.process_limit import thread_failures_explained
from covey.runner.slots import check_room
from covey.suite import scalars
from covey.suite.place import Place
from covey.suite.plan import Plan
from covey.worker import host

if TYPE_CHECKING:
    from covey.backends.backend import Backend
    from covey.backends.carrier import Carrier
    from covey.backends.cluster import ClusterBackend
    from covey.backends.switchboard import Terms
    from covey.worker.protocol import Clean

_PATIENCE, _PATIENCE_FOR_A_RESTART = 60.0, 3.0
_MUSTER = 3.0


def offer_of(
    jobs: int | None, memory: int | str | None, gpus: int | Sequence[str] | None, scratch: Path | None
) -> host.Offer:
    return host.Offer(
        None if jobs is None else scalars.integer(jobs, Place("-j"), 1, 1 << 20),
        None if memory is None else scalars.size(memory, Place("--memory")),
        gpus if isinstance(gpus, int | None) else list(gpus),
        None if scratch is None else to_bytes(os.path.abspath(scratch)),
    )


def labels_wanted(only: Words | Mapping[str, object]) -> Labels:
    if isinstance(only, Mapping):
        return wanted_labels({name: words(values, "--only") for name, values in only.items()})
    return wanted_labels(parse_labels(words(only, "--only"), "--only"))


def patience_of(wait: float | str) -> float:
    return scalars.seconds(wait, Place("--wait"), zero=True)


def silence() -> float:
    from covey.worker.protocol import SILENCE

    return scalars.seconds(os.environ.get("COVEY_SILENCE") or SILENCE, Place("COVEY_SILENCE"))


def cluster_site(
    where: Where,
    carrier: Carrier,
    terms: Terms,
    only: Labels,
    wait: float | None,
    on_open: Callable[[ClusterBackend], object] = bool,
) -> Site:
    from covey.backends.cluster import ClusterBackend

    def backend(state: str, run_folder: str, _scratch_prefix: bytes) -> Backend:
        on_open(made := ClusterBackend(carrier, replace(terms, state=to_bytes(state), run_folder=to_bytes(run_folder))))
        return made

    is_open_to_all = where.kind == "cluster"
    patience = (_PATIENCE if is_open_to_all else _PATIENCE_FOR_A_RESTART) if wait is None else wait
    muster = _MUSTER if is_open_to_all else math.inf
    return Site(backend, 0, host.scratch_of(host.Offer()), True, only, patience, muster, terms.disk)


class Sites:
    def __init__(
        self,
        where: Where,
        offer: host.Offer,
        ship: bool = False,
        only: Words | Mapping[str, object] = (),
        wait: float | str | None = None,
    ) -> None:
        self._where, self._offer, self._ship = where, offer, ship
        self._only, self._wait = labels_wanted(only), None if wait is None else patience_of(wait)

    @contextlib.contextmanager
    def open(self, plan: Plan | None, state: str, clean: Clean | None = None) -> Iterator[Site]:
        """Without a plan, it takes all that the workers have."""
        if plan and plan.is_equipped:
            self._offer.devices, self._offer.device_keys = plan.devices, plan.device_keys()
        if self._where.is_alone and not (self._ship or clean):
            with thread_failures_explained():
                yield self._local(plan)
            return
        from covey.backends.switchboard import Terms

        offer, where = self._offer, self._where
        offer.tells_addresses |= bool(plan and plan.has_gangs and not where.is_alone)
        seconds = silence()
        if where.is_alone or where.kind == "dask":
            offer.folder = to_bytes(os.path.abspath(os.path.join(state, "worker")))
            host.check_offer(offer)
        root, wants_gpus = plan.root if plan else to_bytes(os.path.abspath(state)), not plan or "gpus" in plan.used
        spare = MOST_CROWDED if plan and plan.oversubscribes else 0
        terms = Terms(root, os.getcwdb(), offer, wants_gpus, self._ship, seconds, clean, spare)
        with thread_failures_explained(), where.carrier(seconds) as carrier:
            yield cluster_site(where, carrier, terms, self._only, self._wait)

    def _local(self, plan: Plan | None) -> Site:
        offer, cpus = self._offer, host.slots_of(self._offer)
        if plan and not (plan.has_gangs or "cpus" in plan.used):
            cpus = min(cpus, len(plan.matrix.positions()))
        check_room(cpus)
        equipment = (offer, plan.root) if plan and plan.is_equipped else None
        if equipment:
            host.declared_devices(offer)  # to refuse a mistake in COVEY_DEVICES before there is a run
        host.put_devices_back()
        counts_memory = not plan or plan.adds_children or "memory" in plan.used
        gpus = host.gpus_of(offer, not plan or "gpus" in plan.used)
        capacity = Demand(cpus, host.memory_of(offer) if counts_memory else 0, len(gpus.entries) if gpus else 0)
        scratch_root = host.scratch_of(offer)

        def backend(state: str, run_folder: str, scratch_prefix: bytes) -> Backend:
            return LocalBackend(capacity, gpus, equipment, state, run_folder, scratch_prefix, scratch_root)

        return Site(backend, cpus, scratch_root, False, self._only, 0.0, math.inf)
