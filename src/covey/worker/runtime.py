"""One host's part in a run. It is in the coordinator's process for a local run, and in an agent for a cluster."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from covey.model.device import Device
from covey.model.task import Resources
from covey.model.worker import Worker, WorkerConfig
from covey.protocol import worker as p
from covey.protocol.slot import Question, SlotConfig, StartTask
from covey.worker import host
from covey.worker.slots import SlotPool, check_open_file_limit

if TYPE_CHECKING:
    from covey.worker.daemons import DaemonPool
    from covey.worker.gpus import GpuLocks
    from covey.worker.ports import PortReservations

_GPU_INTERVAL = 0.02
_WAKE_INTERVAL = 0.25


class WorkerRuntime:
    """A worker's slots, with the device daemons and the gang ports that few runs need."""

    def __init__(self, config: WorkerConfig, wants_gpus: bool) -> None:
        """Checks the config and detects what it leaves open, or raises InputError. No process starts before `open`."""
        self._config = config
        slots = host.slots_of(config)
        check_open_file_limit(slots)
        if config.isolates or config.is_confined:
            host.check_isolation()
        self._gpus = host.gpus_of(config, wants_gpus)
        self.capacity = Resources(slots, host.memory_of(config), len(self._gpus.entries) if self._gpus else 0)
        self.scratch_root = host.scratch_of(config)
        self._labels = host.labels_of(config)
        self._devices: list[Device] = []
        self._daemons: DaemonPool | None = None
        self._ports: PortReservations | None = None
        self._gpu_locks: GpuLocks | None = None
        self._next_wake = 0.0

    def describe(self) -> Worker:
        """Looks for the run's devices, and returns this worker as the coordinator is to know it."""
        self._devices, offered = host.find_devices(self._config)
        name = self._config.name or host.host_name()
        return Worker(name, self.capacity, self._labels, devices=offered, interfaces=host.interfaces_of(self._config))

    def open(self, slot_config: SlotConfig, root: bytes) -> None:
        """Gets ready for orders. `root` is the suite's folder."""
        slot_config.root = root
        slot_config.is_confined = self._config.is_confined
        slot_config.secrets = self._config.secrets
        self._slot_config = slot_config
        self.slots = SlotPool(slot_config, self._gpus)

    def send(self, slot: int, order: p.WorkerOrder) -> None:
        if type(order) is StartTask:
            if order.device or order.task.services:
                order.daemons = self._daemon_pool().addresses_for(slot, order)
            if order.gpus and self._gpus and not self._gpu_locks:
                from covey.worker.gpus import GpuLocks

                self._gpu_locks = GpuLocks(self._gpus.identities(), self._config.purpose, self.slots.send)
            (self._gpu_locks or self.slots).send(slot, order)
        elif isinstance(order, Question):
            self.slots.send(slot, order)
        elif isinstance(order, p.AcquireDevice):
            self._daemon_pool().start(slot, order.device)
        elif isinstance(order, p.ReleaseDevice):
            self._daemon_pool().release(order.device)
        elif isinstance(order, p.ReservePorts | p.ReleasePorts):
            from covey.worker.ports import PortReservations

            self._ports = self._ports or PortReservations()
            self._ports.handle(slot, order)
        else:
            assert not isinstance(order, p.ProbeHost | p.DropLingering), "only an agent gets these, and keeps them"
            (self._gpu_locks or self.slots).send(slot, order)

    def wait(self, seconds: float) -> Sequence[p.WorkerReply]:
        """Returns the replies that have come, after waiting at most so long for the first."""
        replies: list[p.WorkerReply] = list(self._ports.try_pending()) if self._ports else []
        if self._gpu_locks and self._gpu_locks.waiting:
            seconds = min(seconds, _GPU_INTERVAL)
        from_slots = self.slots.wait(0 if replies else seconds)
        if self._gpu_locks:
            replies += self._gpu_locks.update(lambda slot: not self.slots.queues.get(slot), self._slot_config.worker)
        if self._daemons:  # read after the slots, so that a device's failure comes before its task's
            replies += self._daemons.receive()
        if time.monotonic() > self._next_wake:
            self._next_wake = time.monotonic() + _WAKE_INTERVAL
            self.slots.wake()
            if self._daemons:
                self._daemons.wake()
        return [*replies, *from_slots] if replies else from_slots

    def close(self) -> None:
        """Returns once no process of the run is left, and the devices are as they were found."""
        self.slots.close()
        if self._gpu_locks:
            self._gpu_locks.close()
        if self._ports:
            self._ports.close()
        if self._daemons:
            self._daemons.close()

    def _daemon_pool(self) -> DaemonPool:
        if not self._daemons:
            from covey.worker.daemons import DaemonPool

            purpose = self._config.purpose
            self._daemons = DaemonPool(self._devices, self._slot_config, purpose, self.slots.poller)
        return self._daemons
