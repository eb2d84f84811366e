"""The device daemon: a process that holds one lease, or a host's services, for its owner.

It is outside every slot, since a slot kills all that a task leaves. It outlives its owner to put things back.
"""

import os
import select
import signal
import socket
import threading
import time
from typing import NoReturn

from msgspec import msgpack

from covey.devices import programs
from covey.devices.lifecycle import GRACE, DeviceLifecycle, restore_after_crashes
from covey.devices.locks import DeviceLock, LockInfo
from covey.devices.requests import RequestHandler
from covey.model.device import Device, DeviceState
from covey.model.errors import CoveyError, RunError
from covey.protocol.device import DaemonConfig, DaemonStatus
from covey.system.fs import remove_tree
from covey.system.ipc import Channel
from covey.system.processes import end_marked
from covey.system.signals import catch_stop_signals

_POLL_INTERVAL = 0.05
_MIN_HOLD_SECONDS = 1.0  # how long it holds a device before it tells its owner that another process waits
_OWNER_GRACE = 5.0


def serve(fd: int) -> NoReturn:
    catch_stop_signals(lambda _: None)  # it ends when its owner does
    os.set_inheritable(fd, False)
    channel: Channel[DaemonConfig] = Channel(socket.socket(fileno=fd), msgpack.Decoder(DaemonConfig))
    configs: list[DaemonConfig] = []
    while not (configs or channel.closed):
        configs = channel.receive()
    if configs:
        DeviceDaemon(channel, configs[0]).run()
    os._exit(0)


class DeviceDaemon:
    """The main thread of a daemon, which gets a device, keeps it healthy, and reports its state to the owner."""

    def __init__(self, channel: Channel[DaemonConfig], config: DaemonConfig) -> None:
        self._channel = channel
        self._config = config
        self._mark = config.mark
        self._owner = os.getppid()
        self._lock: DeviceLock | None = None
        self._send_lock = threading.Lock()

    def run(self) -> None:
        folder = programs.daemon_folder(self._mark)
        os.makedirs(folder, 0o700, exist_ok=True)
        programs.abort_waits_when(lambda: self._is_released() or self._is_revoked())
        try:
            with socket.socket(socket.AF_UNIX) as self._listener:
                self._listener.bind(f"{folder}/socket")
                self._listener.listen(1024)
                if not self._config.devices:
                    self._hold(None)
                while self._config.devices and not self._lease():
                    pass
        except programs.WaitAborted:
            pass
        except (CoveyError, OSError) as error:
            self._send(DaemonStatus(DeviceState.FAILED, note=str(error)))
        finally:
            remove_tree(os.fsencode(folder))
        if self._config.devices and not self._lock:  # the last holder may have left it booted for us; shut it down
            with programs.uninterrupted():
                restore_after_crashes()

    def _send(self, status: DaemonStatus) -> None:
        with self._send_lock:
            self._channel.send(status)

    def _is_released(self, within: float = 0) -> bool:
        """Says whether the owner has closed its connection, or does so within some seconds."""
        return bool(select.select([self._channel.fd], [], [], within)[0])

    def _is_revoked(self) -> bool:
        return bool(self._lock and self._lock.is_revoked(self._mark))

    def _lease(self) -> bool:
        """Holds the first device that comes free. Returns False if the device has failed, so another is tried."""
        device, lock = self._wait_for_lock()
        self._lock = lock
        info = LockInfo(holder=self._config.holder, since=time.time(), state="booting", mark=self._mark)
        lock.write_info(info)
        self._send(DaemonStatus(DeviceState.BOOTING, device.name))
        lifecycle = DeviceLifecycle(device, lock, self._mark)
        has_failed = False
        try:
            lifecycle.begin()
            info.state = "leased"
            lock.write_info(info)
            self._hold(lifecycle)
        except RunError as error:
            has_failed = True
            info.note = f"set aside: {error}"[:1000]
            self._config.devices.remove(device)
            if not self._config.devices:
                self._send(DaemonStatus(DeviceState.FAILED, device.name, note=str(error)))
        finally:
            with programs.uninterrupted():
                lifecycle.end(is_reachable=not has_failed)
            lock.write_info(LockInfo(note=info.note))
            lock.close()
        return not has_failed

    def _wait_for_lock(self) -> tuple[Device, DeviceLock]:
        """Queues for all the devices, and returns the first whose lock it gets."""
        locks = [(device, DeviceLock(device.identity)) for device in self._config.devices]
        self._lock = None
        acquired = None
        has_waited = False
        try:
            for _, lock in locks:
                lock.join_queue(self._config.holder)
            while True:
                for device, lock in locks:
                    if lock.acquire():
                        acquired = lock
                        return device, lock
                if not has_waited:
                    has_waited = True
                    device, lock = locks[0]
                    self._send(DaemonStatus(DeviceState.QUEUED, device.name, note=lock.read_info().holder))
                programs.sleep(0.01)
        finally:
            for _, lock in locks:
                lock.leave_queue()
                if lock is not acquired:
                    lock.close()

    def _hold(self, lifecycle: DeviceLifecycle | None) -> None:
        """Accepts connections, and watches the device and the services, until the owner lets go."""
        name = lifecycle.device.name if lifecycle else ""
        since = time.monotonic()
        is_contended = False
        ready = DaemonStatus(DeviceState.READY, name, lifecycle.values if lifecycle else {})
        booting = DaemonStatus(DeviceState.BOOTING, name)
        handler = RequestHandler(
            self._config.slot_config, self._mark, lifecycle, on_unhealthy=lambda: self._send(booting)
        )
        self._send(ready)
        try:
            while not self._is_released():
                readable, _, _ = select.select([self._listener.fileno(), self._channel.fd], [], [], _POLL_INTERVAL)
                for warning in handler.services.warnings_on_late_exits():
                    self._send(DaemonStatus(DeviceState.READY, warning=warning))
                if self._listener.fileno() in readable:
                    handler.accept(self._listener.accept()[0])
                if not lifecycle:
                    continue
                if self._is_revoked():
                    handler.unavailable = f"the lease of {name} was revoked"
                    self._stop_owner(name)
                    return
                if handler.unavailable:
                    with handler.device_lock:
                        handler.services.stop()
                        lifecycle.recover(handler.health_problem)
                        handler.unavailable = ""
                        is_contended = False
                    self._send(ready)
                if not is_contended and time.monotonic() - since > _MIN_HOLD_SECONDS and any(lifecycle.lock.waiters()):
                    is_contended = True
                    self._send(DaemonStatus(DeviceState.CONTENDED, name))
        finally:
            handler.is_closing = True
            handler.unavailable = handler.unavailable or "its lease has ended"
            with handler.device_lock:
                handler.services.stop()
            end_marked(f"{self._mark}_user", GRACE)  # a driver's own processes stay until the device is cleaned
            if not lifecycle:
                programs.end_recorded(self._mark, GRACE)

    def _stop_owner(self, name: str) -> None:
        """Tells the owner that its lease is revoked, and kills one that uses the device and does not let go."""
        self._send(DaemonStatus(DeviceState.IDLE, name, note="revoked"))
        if self._config.owner_uses_device and not self._is_released(_OWNER_GRACE) and os.getppid() == self._owner:
            os.kill(self._owner, signal.SIGKILL)
            self._is_released(_OWNER_GRACE)
