"""A process that holds one lease, or a host's services, for its owner. It outlives the owner to put things back."""

import os
import select
import signal
import socket
import threading
import time
from typing import NoReturn

from msgspec import msgpack

from covey.devices.lifecycle import GRACE, DeviceLifecycle, clear_up_after_crashes
from covey.devices.locks import DeviceLock, LockInfo
from covey.devices.programs import Abandoned, end_started, give_up_when, patiently, pause, private_folder
from covey.devices.requests import RequestHandler
from covey.model.device import Device, DeviceState
from covey.model.errors import CoveyError, RunError
from covey.protocol.device import DaemonConfig, DaemonStatus
from covey.system.fs import remove_tree
from covey.system.ipc import Channel
from covey.system.processes import end_marked
from covey.system.signals import STOP_SIGNALS

_LOOK_EVERY = 0.05
_LEAST_HOLD = 1.0
_HOLDERS_GRACE = 5.0


def serve(fd: int) -> NoReturn:
    for number in STOP_SIGNALS:  # it ends when its owner does
        signal.signal(number, lambda *_: None)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    os.set_inheritable(fd, False)
    channel: Channel[DaemonConfig] = Channel(socket.socket(fileno=fd), msgpack.Decoder(DaemonConfig))
    while not channel.closed:
        for charge in channel.receive():
            DeviceDaemon(channel, charge).run()
            os._exit(0)
    os._exit(0)


class DeviceDaemon:
    def __init__(self, channel: Channel[DaemonConfig], charge: DaemonConfig) -> None:
        self._channel = channel
        self._charge = charge
        self._mark = charge.mark
        self._owner = os.getppid()
        self._lock: DeviceLock | None = None
        self._say_lock = threading.Lock()

    def run(self) -> None:
        folder = private_folder(self._mark)
        os.makedirs(folder, 0o700, exist_ok=True)
        give_up_when(lambda: self._is_dismissed() or self._is_revoked())
        try:
            with socket.socket(socket.AF_UNIX) as self._door:
                self._door.bind(f"{folder}/door")
                self._door.listen(1024)
                if not self._charge.devices:
                    self._hold(None)
                while self._charge.devices and not self._lease():
                    pass
        except Abandoned:
            pass
        except (CoveyError, OSError) as error:
            self._say(DaemonStatus(DeviceState.FAILED, note=str(error)))
        finally:
            remove_tree(os.fsencode(folder))
        if self._charge.devices and not self._lock:  # one that was left up for this steward has no other heir
            with patiently():
                clear_up_after_crashes()

    def _say(self, report: DaemonStatus) -> None:
        with self._say_lock:
            self._channel.send(report)

    def _is_dismissed(self) -> bool:
        return bool(select.select([self._channel.fd], [], [], 0)[0])

    def _is_revoked(self) -> bool:
        return bool(self._lock and self._lock.is_revoked(self._mark))

    def _lease(self) -> bool:
        """False if the device failed, and there is another to try."""
        device, lock = self._queue()
        self._lock = lock
        card = LockInfo(self._charge.holder, time.time(), "booting", self._mark)
        is_sound = True
        lock.write_card(card)
        self._say(DaemonStatus(DeviceState.BOOTING, device.name))
        tenure = DeviceLifecycle(device, lock, self._mark)
        try:
            tenure.begin()
            card.state = "leased"
            lock.write_card(card)
            self._hold(tenure)
        except RunError as error:
            is_sound = False
            card.note = f"set aside: {error}"[:1000]
            self._charge.devices.remove(device)
            if not self._charge.devices:
                self._say(DaemonStatus(DeviceState.FAILED, device.name, note=str(error)))
        finally:
            with patiently():
                tenure.end(is_sound)
            lock.write_card(LockInfo(note=card.note))
            lock.close()
        return is_sound

    def _queue(self) -> tuple[Device, DeviceLock]:
        locks = [(device, DeviceLock(device.identity)) for device in self._charge.devices]
        taken = None
        has_waited = False
        self._lock = None
        try:
            for _, lock in locks:
                lock.join_queue(self._charge.holder)
            while not (taken := next((pair for pair in locks if pair[1].take()), None)):
                if not has_waited:
                    has_waited = True
                    self._say(DaemonStatus(DeviceState.QUEUED, locks[0][0].name, note=locks[0][1].card().holder))
                pause(0.01)
            return taken
        finally:
            for pair in locks:
                pair[1].leave_queue() if pair is taken else pair[1].close()

    def _hold(self, tenure: DeviceLifecycle | None) -> None:
        name = tenure.device.name if tenure else ""
        since = time.monotonic()
        is_wanted = False
        ready = DaemonStatus(DeviceState.READY, name, tenure.values if tenure else {})
        desk = RequestHandler(
            self._charge.settings, self._mark, tenure, lambda: self._say(DaemonStatus(DeviceState.BOOTING, name))
        )
        self._say(ready)
        try:
            while not self._is_dismissed():
                readable, _, _ = select.select([self._door.fileno(), self._channel.fd], [], [], _LOOK_EVERY)
                if self._door.fileno() in readable:
                    desk.attend_in_thread(self._door.accept()[0])
                if not tenure:
                    continue
                if self._is_revoked():
                    desk.trouble = f"the lease of {name} was revoked"
                    self._stop_holder(name)
                    return
                if desk.trouble:
                    with desk.turn:
                        desk.services.stop()
                        tenure.recover(desk.complaint)
                        desk.trouble = ""
                        is_wanted = False
                    self._say(ready)
                if not is_wanted and time.monotonic() - since > _LEAST_HOLD and any(tenure.lock.waiters()):
                    is_wanted = True
                    self._say(DaemonStatus(DeviceState.CONTENDED, name))
        finally:
            desk.is_closing = True
            desk.trouble = desk.trouble or "its lease has ended"
            with desk.turn:
                desk.services.stop()
            self._end_users(tenure)

    def _end_users(self, tenure: DeviceLifecycle | None) -> None:
        """Before the device is cleaned. Its driver's own processes are spared until then."""
        end_marked(f"{self._mark}_user", GRACE)
        if not tenure:
            end_started(self._mark, GRACE)

    def _stop_holder(self, name: str) -> None:
        self._say(DaemonStatus(DeviceState.IDLE, name, note="revoked"))
        if self._charge.holder_uses_it:
            is_deaf = not select.select([self._channel.fd], [], [], _HOLDERS_GRACE)[0]
            if is_deaf and os.getppid() == self._owner:
                os.kill(self._owner, signal.SIGKILL)
                select.select([self._channel.fd], [], [], _HOLDERS_GRACE)
