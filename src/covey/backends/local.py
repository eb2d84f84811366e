"""One worker: the slots of this very process."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from covey.backends.backend import BackendEvent, WorkerConnected
from covey.model.task import Resources
from covey.model.text import to_bytes
from covey.model.worker import LOCAL_PREFETCH, SPARE_SLOTS, Worker, WorkerConfig
from covey.protocol.slot import SlotConfig, SlotOrder
from covey.protocol.worker import ProbeHost, WorkerOrder
from covey.system.host import task_environment
from covey.worker.host import devices_of, facts_of, host_name, interfaces_of, labels_of
from covey.worker.slots import SlotPool

if TYPE_CHECKING:
    from covey.system.gpus import VisibleGpus


class LocalBackend:
    def __init__(
        self,
        capacity: Resources,
        gpus: VisibleGpus | None,
        equipment: tuple[WorkerConfig, bytes] | None,
        state: str,
        run_folder: str,
        scratch_prefix: bytes,
        scratch_root: str,
    ) -> None:
        """A run with devices or services has `equipment`: the offer that names them, and the suite's folder."""
        worker = Worker(host_name(), capacity, labels_of(WorkerConfig()))
        self._news = [WorkerConnected(worker, facts_of(capacity, scratch_root))]
        here = os.getcwdb()
        own = to_bytes(state)
        folders = here, here, scratch_prefix, own, own, own + b"/shared", to_bytes(run_folder)
        settings = SlotConfig(worker.name, task_environment(), *folders, LOCAL_PREFETCH.patience)
        if equipment:
            from covey.worker.runtime import WorkerRuntime

            devices, worker.devices = devices_of(equipment[0])
            worker.interfaces = interfaces_of(equipment[0])
            worker.spare_slots = SPARE_SLOTS
        self._slots = (
            WorkerRuntime(settings, gpus, devices, equipment[1], equipment[0].purpose)
            if equipment
            else SlotPool(settings, gpus)
        )

    def awaited(self) -> int:
        return len(self._news)

    def send(self, slot: int, order: SlotOrder | ProbeHost | WorkerOrder) -> None:
        assert not isinstance(order, ProbeHost), "the coordinator knows its own host"
        self._slots.send(slot, order)

    def wait(self, seconds: float) -> Sequence[BackendEvent]:
        return [self._news.pop()] if self._news else self._slots.wait(seconds)

    def rest(self, resting: bool) -> None:
        self._slots.flush()

    def close(self) -> None:
        self._slots.close()
