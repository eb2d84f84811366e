"""A host's slots, with the stewards of its devices and services, and its gangs' ports."""

import select
from collections.abc import Sequence

from covey.devices.handle import DeviceDaemonHandle
from covey.model.device import Device, DeviceState
from covey.model.errors import RunError
from covey.protocol.slot import AttemptFinished, DaemonAddresses, SlotConfig, SlotOrder, StartTask, TasksReturned
from covey.protocol.worker import DeviceUpdate, Lend, PortsReserved, ReservePorts, WorkerOrder, WorkerUpdate
from covey.system.gpus import VisibleGpus
from covey.worker.ports import GangPorts
from covey.worker.slots import SlotPool


class WorkerRuntime(SlotPool):
    def __init__(
        self, settings: SlotConfig, gpus: VisibleGpus | None, devices: list[Device], root: bytes, purpose: str
    ) -> None:
        self._purpose = purpose
        super().__init__(settings, gpus)
        self._devices = {device.name: device for device in devices}
        self._root = root
        self._stewards: dict[str, DeviceDaemonHandle] = {}
        """By device; the host's has the empty name."""
        self._heard: dict[int, tuple[DeviceDaemonHandle, DeviceUpdate]] = {}
        """By descriptor, with the last word of each."""
        self._meetings: dict[int, ReservePorts] = {}
        """Those that wait for their ports."""
        self._ports: dict[int, GangPorts] = {}
        self._watcher = select.poll()

    def send(self, slot: int, order: SlotOrder | WorkerOrder) -> None:
        if isinstance(order, ReservePorts):
            self._meetings.pop(slot, None)
            self._ports.pop(slot, GangPorts()).close()
            self._meetings |= {slot: order} if order.host else {}
            return
        if isinstance(order, Lend):
            if order.is_wanted:
                self._hire(slot, order.device)
            elif steward := self._stewards.pop(order.device, None):
                steward.dismiss()
            return
        if isinstance(order, StartTask) and (order.device or order.task.services):
            host = b""
            if not all(service.per_device for service in order.task.services):
                host = (self._stewards.get("") or self._hire(slot, "")).address
            device = self._stewards[order.device].address if order.device in self._stewards else b"/gone"
            order.stewards = DaemonAddresses(device if order.device else b"", host, self._root)
        super().send(slot, order)

    def wait(self, seconds: float) -> Sequence[AttemptFinished | TasksReturned | WorkerUpdate]:
        news: list[WorkerUpdate] = [*filter(None, map(self._meet, list(self._meetings.values())))]
        answers = super().wait(0 if news else seconds)
        for fd, _ in self._watcher.poll(0):  # after the slots, so that a device's failure comes before its task's
            steward, last = self._heard[fd]
            is_current = self._stewards.get(last.device) is steward
            for report in steward.channel.receive():
                last = DeviceUpdate(last.slot, last.device, report.state, report.note, report.values)
                news += [last] if is_current and last.device else []
            self._heard[fd] = steward, last
            if steward.channel.closed:
                self._bury(fd, is_current)
                if is_current and last.device and not last.state.is_released:
                    news.append(
                        DeviceUpdate(last.slot, last.device, DeviceState.FAILED, "the process that held it was killed")
                    )
        return [*news, *answers]

    def close(self) -> None:
        super().close()
        for ports in self._ports.values():
            ports.close()
        stewards = [steward for steward, _ in self._heard.values()]
        for steward in stewards:
            if steward is not self._stewards.get(""):
                steward.dismiss()
        for steward in sorted(stewards, key=lambda steward: steward is self._stewards.get("")):
            steward.close()

    def _wake_helpers(self) -> None:
        super()._wake_helpers()
        for steward, _ in self._heard.values():
            steward.wake()

    def _meet(self, meeting: ReservePorts) -> PortsReserved | None:
        ports = GangPorts()
        try:
            if not (ports.take(meeting.host, meeting.port) and ports.take(meeting.host, 0)):
                ports.close()
                return None
            met = PortsReserved(meeting.slot, meeting.gang, ports.numbers)
        except RunError as error:
            met = PortsReserved(meeting.slot, meeting.gang, [], str(error))
        self._ports[self._meetings.pop(meeting.slot).slot] = ports
        return met

    def _hire(self, slot: int, device: str) -> DeviceDaemonHandle:
        steward = self._stewards[device] = DeviceDaemonHandle(
            [self._devices[device]] if device else [], self._settings, self._purpose
        )
        if not device and not steward.channel.receive():  # its door is open once it has spoken
            raise RunError("cannot start the process that keeps services")
        self._heard[steward.channel.fd] = steward, DeviceUpdate(slot, device, DeviceState.BOOTING)
        for poller in (self.poller, self._watcher):
            poller.register(steward.channel.fd, select.POLLIN)
        return steward

    def _bury(self, fd: int, is_current: bool) -> None:
        steward, last = self._heard.pop(fd)
        for poller in (self.poller, self._watcher):
            poller.unregister(fd)
        if is_current:
            del self._stewards[last.device]
        steward.close()
