"""A worker's device daemons: one for each device that it holds, and one for its host's services."""

import select
from collections.abc import Iterator

from covey.devices.handle import DeviceDaemonHandle
from covey.model.device import Device, DeviceState
from covey.model.errors import RunError
from covey.protocol.slot import DaemonAddresses, SlotConfig, StartTask
from covey.protocol.worker import DeviceUpdate, WorkerWarning

_HOST = ""  # in place of a device's name, for the daemon of the host's services


class DaemonPool:
    """The daemons of one worker. It adds their descriptors to `poller`, so that a report wakes the worker."""

    def __init__(self, devices: list[Device], config: SlotConfig, purpose: str, poller: "select.poll") -> None:
        self._devices = {device.name: device for device in devices}
        self._config = config
        self._purpose = purpose
        self._own_poller = select.poll()
        self._pollers = (poller, self._own_poller)
        self._current: dict[str, DeviceDaemonHandle] = {}  # by device; a released one is no longer here
        self._living: dict[int, tuple[DeviceDaemonHandle, DeviceUpdate]] = {}  # by descriptor, with its last update

    def start(self, slot: int, device: str) -> DeviceDaemonHandle:
        devices = [] if device == _HOST else [self._devices[device]]
        daemon = self._current[device] = DeviceDaemonHandle(devices, self._config, self._purpose)
        if device == _HOST and not daemon.channel.receive():  # it listens once it has reported
            raise RunError("cannot start the process that keeps services")
        self._living[daemon.channel.fd] = daemon, DeviceUpdate(slot, device, DeviceState.BOOTING)
        for poller in self._pollers:
            poller.register(daemon.channel.fd, select.POLLIN)
        return daemon

    def release(self, device: str) -> None:
        if daemon := self._current.pop(device, None):
            daemon.release()

    def addresses_for(self, slot: int, start: StartTask) -> DaemonAddresses:
        """Returns where a task finds its daemons, after starting the host's if that is needed."""
        addresses = DaemonAddresses(device=b"", host=b"", root=self._config.root)
        if not all(service.per_device for service in start.task.services):
            addresses.host = (self._current.get(_HOST) or self.start(slot, _HOST)).address
        if start.device:
            addresses.device = self._current[start.device].address if start.device in self._current else b"/gone"
        return addresses

    def receive(self) -> Iterator[DeviceUpdate | WorkerWarning]:
        """Yields what the daemons have reported, without waiting."""
        for fd, _ in self._own_poller.poll(0):
            daemon, last = self._living[fd]
            is_current = self._current.get(last.device) is daemon
            is_of_interest = is_current and last.device != _HOST
            for status in daemon.channel.receive():
                if status.warning:
                    yield WorkerWarning(status.warning)
                    continue
                last = DeviceUpdate(last.slot, last.device, status.state, status.note, status.values)
                self._living[fd] = daemon, last
                if is_of_interest:
                    yield last
            if daemon.channel.closed:
                del self._living[fd]
                for poller in self._pollers:
                    poller.unregister(fd)
                if is_current:
                    del self._current[last.device]
                daemon.close()
                if is_of_interest and not last.state.is_released:
                    yield DeviceUpdate(
                        last.slot, last.device, DeviceState.FAILED, "the process that held it was killed"
                    )

    def wake(self) -> None:
        for daemon, _ in self._living.values():
            daemon.wake()

    def close(self) -> None:
        """Ends the devices' daemons together, and then the host's, whose services theirs may use."""
        host = self._current.get(_HOST)
        others = [daemon for daemon, _ in self._living.values() if daemon is not host]
        for daemon in others:
            daemon.release()
        for daemon in others:
            daemon.close()
        if host:
            host.close()
