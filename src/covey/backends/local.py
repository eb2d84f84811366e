"""One worker: the slots of this very process."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from covey.backends.backend import Arrived, News
from covey.model.ids import to_bytes
from covey.model.task import Demand
from covey.model.worker import MOST_CROWDED, NEAR, Worker
from covey.runner.messages import HostOrder, Order, Probe, Settings
from covey.runner.slots import Slots
from covey.runner.system import task_environment
from covey.worker import host

if TYPE_CHECKING:
    from covey.runner.gpus import Gpus


class LocalBackend:
    def __init__(
        self,
        capacity: Demand,
        gpus: Gpus | None,
        equipment: tuple[host.Offer, bytes] | None,
        state: str,
        run_folder: str,
        scratch_prefix: bytes,
        scratch_root: str,
    ) -> None:
        """A run with devices or services has `equipment`: the offer that names them, and the suite's folder."""
        worker = Worker(host.host_name(), capacity, host.labels_of(host.Offer()))
        self._news = [Arrived(worker, host.facts_of(capacity, scratch_root))]
        here, own = os.getcwdb(), to_bytes(state)
        folders = here, here, scratch_prefix, own, own, own + b"/shared", to_bytes(run_folder)
        settings = Settings(worker.name, task_environment(), *folders, NEAR.patience)
        if equipment:
            from covey.devices.rack import Rack

            devices, worker.devices = host.devices_of(equipment[0])
            worker.interfaces, worker.spare_slots = host.interfaces_of(equipment[0]), MOST_CROWDED
        self._slots = (
            Rack(settings, gpus, devices, equipment[1], equipment[0].purpose) if equipment else Slots(settings, gpus)
        )

    def awaited(self) -> int:
        return len(self._news)

    def send(self, slot: int, order: Order | Probe | HostOrder) -> None:
        assert not isinstance(order, Probe), "the coordinator knows its own host"
        self._slots.send(slot, order)

    def wait(self, seconds: float) -> Sequence[News]:
        return [self._news.pop()] if self._news else self._slots.wait(seconds)

    def rest(self, resting: bool) -> None:
        self._slots.flush()

    def close(self) -> None:
        self._slots.close()
