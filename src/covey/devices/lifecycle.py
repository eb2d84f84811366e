"""A device between its lease's start and end: up, healthy, and afterwards as it was found."""

import contextlib
import os
import sys
import time

from covey.devices.driver import Driver, ShellDriver
from covey.devices.drivers import driver_of
from covey.devices.locks import DeviceLock, UndoLog, read_traces
from covey.devices.programs import call, end_started, pause, private_folder
from covey.devices.shell import DeviceShell
from covey.model.command import fill_late, map_words
from covey.model.device import DEVICE_PREFIX, Device
from covey.model.errors import CoveyError, RunError
from covey.model.text import to_bytes
from covey.system.fs import remove_tree
from covey.system.host import command_argv, device_undo_logs
from covey.system.processes import new_mark

GRACE = 2.0
_HEALTH_WITHIN = 30.0


def _complain(text: str) -> None:
    """Its owner may be gone."""
    with contextlib.suppress(OSError):
        print(f"covey: {text}", file=sys.stderr, flush=True)


class DeviceLifecycle:
    """The lock must be held. Each change to the device is noted before it is made, for whoever follows a crash."""

    def __init__(self, device: Device, lock: DeviceLock, mark: str) -> None:
        self.device = device
        self.lock = lock
        self.mark = mark
        self.driver = driver = driver_of(device.kind)(device.name, device.settings, private_folder(mark), mark)
        self.remote = DeviceShell(driver, mark) if isinstance(driver, ShellDriver) else None
        self._boot_timeout: float = device.settings.get("boot_timeout", driver.BOOT_TIMEOUT)
        self.traces = lock.traces() or UndoLog(device)
        fields = {**device.settings, "name": device.name, "key": device.key, "kind": device.kind}
        self.values = {DEVICE_PREFIX + name: to_bytes(str(v)) for name, v in fields.items() if isinstance(v, str | int)}

    def begin(self) -> None:
        self._end_earlier_processes()
        has_health = "health" in self.device.hooks or type(self.driver).health is not Driver.health
        if (is_up := self.driver.is_up()) is None:
            is_up = not self.complaint() if has_health else self.traces.booted
        if not is_up and ("boot" in self.device.hooks or type(self.driver).boot is not Driver.boot):
            self.traces.booted = True
        self.traces.device = self.device
        self.traces.mark = self.mark
        self.note()
        try:
            self.driver.boot() if is_up else self._boot()
        except RunError as error:
            self.recover(str(error))
        self._undo()
        self.traces.folder = self.remote.base if self.remote else ""
        self.note()

    def note(self) -> None:
        self.lock.write_traces(self.traces)

    def complaint(self) -> str:
        """Empty if it is healthy."""
        try:
            self.driver.health()
            self._hook("health", min(_HEALTH_WITHIN, self._boot_timeout))
        except RunError as error:
            return str(error)
        return ""

    def recover(self, cause: str) -> None:
        """Its one reboot. Raises RunError if that does not help."""
        if self.remote:
            self.remote.forget()
        try:
            if "boot" in self.device.hooks:
                with contextlib.suppress(RunError):
                    self._shutdown()
                self._boot()
            else:
                self._await_health(self._boot_timeout if self.driver.restart() else 0)
        except RunError as error:
            raise RunError(cause if cause.startswith(str(error)) else f"{cause}; after a reboot: {error}") from None

    def end(self, is_reachable: bool = True) -> None:
        """What this user booted stays up for their next holder, if one waits."""
        try:
            if is_reachable:
                self._undo()
        except RunError as error:
            _complain(f"could not clean {self.device.name}: {error}")
        self._end_earlier_processes()
        traces = self.traces
        if traces.booted and not (is_reachable and any(user == os.geteuid() for _, user in self.lock.waiters())):
            try:
                self._shutdown()
            except RunError as error:
                _complain(f"could not shut {self.device.name} down: {error}")
            traces.booted = False
        end_started(self.mark, GRACE)
        traces.mark = ""
        self.lock.write_traces(traces if traces.booted or traces.folder or traces.apps else None)

    def _end_earlier_processes(self) -> None:
        if (mark := self.traces.mark) and mark != self.mark:
            end_started(mark, 0)
            remove_tree(os.fsencode(private_folder(mark)))

    def _undo(self) -> None:
        while self.traces.apps:
            self.driver.uninstall(self.traces.apps.pop())
        if self.traces.folder and self.remote:
            self.remote.remove(self.traces.folder)
        self.traces.folder = ""

    def _boot(self) -> None:
        self._hook("boot", self._boot_timeout)
        self.driver.boot()
        self._await_health(self._boot_timeout if self.traces.booted or "boot" in self.device.hooks else 0)

    def _shutdown(self) -> None:
        self.driver.shutdown()
        self._hook("shutdown", 120)

    def _await_health(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while complaint := self.complaint():
            if time.monotonic() >= deadline:
                raise RunError(complaint)
            pause(0.25)

    def _hook(self, name: str, timeout: float) -> None:
        if not (command := self.device.hooks.get(name)):
            return
        try:
            command = map_words(command, lambda text: fill_late(text, self.values))
            argv = command_argv(command, os.environb)
            call(argv, timeout, cwd=command.cwd if os.path.isdir(command.cwd) else None)
        except KeyError as error:
            raise RunError(f"its `{name}` names {{{error.args[0]}}}, which it does not have") from None
        except RunError as error:
            raise RunError(f"its `{name}` failed: {error}") from None


def clear_up_after_crashes(also_unreachable: bool = False) -> list[str]:
    """Returns the names of the devices that it has put back. One that nobody could reach waits for `covey clean`."""
    names = []
    for traces in filter(None, map(read_traces, device_undo_logs())):
        if not (traces.mark or traces.booted or also_unreachable):
            continue
        with contextlib.suppress(CoveyError), contextlib.closing(DeviceLock(traces.device.identity)) as lock:
            if lock.take() and lock.traces():
                os.mkdir(folder := private_folder(mark := new_mark()), 0o700)
                try:
                    tenure = DeviceLifecycle(traces.device, lock, mark)
                    tenure.end(is_reachable=not tenure.complaint())
                    if also_unreachable:
                        lock.write_traces(None)
                finally:
                    remove_tree(os.fsencode(folder))
                names.append(traces.device.name)
    return names
