"""Takes a leased device from the lease's start to its end: up, healthy, and afterwards as it was found."""

import contextlib
import os
import sys
import time

from covey.devices.driver import Driver, ShellDriver
from covey.devices.drivers import driver_of
from covey.devices.locks import DeviceLock, UndoLog, read_undo_log
from covey.devices.programs import daemon_folder, end_recorded, run_program, sleep
from covey.devices.shell import DeviceShell
from covey.model.command import fill_late, map_words
from covey.model.device import DEVICE_PREFIX, Device
from covey.model.errors import CoveyError, RunError
from covey.model.text import to_bytes
from covey.system.fs import remove_tree
from covey.system.host import command_argv, device_undo_logs
from covey.system.processes import new_mark

GRACE = 2.0
_HEALTH_TIMEOUT = 30.0


def _warn(text: str) -> None:
    """Prints a warning, unless the process that would read it is gone."""
    with contextlib.suppress(OSError):
        print(f"covey: {text}", file=sys.stderr, flush=True)


class DeviceLifecycle:
    """A device whose lock is held. Each change to it is logged before it is made, for the holder after a crash."""

    def __init__(self, device: Device, lock: DeviceLock, mark: str) -> None:
        self.device = device
        self.lock = lock
        self.mark = mark
        driver = driver_of(device.kind)(device.name, device.settings, daemon_folder(mark), mark)
        self.driver = driver
        self.shell = DeviceShell(driver, mark) if isinstance(driver, ShellDriver) else None
        self._boot_timeout: float = device.settings.get("boot_timeout", driver.BOOT_TIMEOUT)
        self.undo_log = lock.read_undo_log() or UndoLog(device)
        fields = {**device.settings, "name": device.name, "key": device.key, "kind": device.kind}
        self.values = {DEVICE_PREFIX + name: to_bytes(str(v)) for name, v in fields.items() if isinstance(v, str | int)}

    def begin(self) -> None:
        """Brings the device up, and undoes what an earlier holder has left. Raises RunError."""
        self._end_earlier_processes()
        has_health = "health" in self.device.hooks or type(self.driver).health is not Driver.health
        is_up = self.driver.is_up()
        if is_up is None:
            is_up = not self.health_problem() if has_health else self.undo_log.booted
        if not is_up and ("boot" in self.device.hooks or type(self.driver).boot is not Driver.boot):
            self.undo_log.booted = True
        self.undo_log.device = self.device
        self.undo_log.mark = self.mark
        self.save_undo_log()
        try:
            if is_up:
                self.driver.boot()
            else:
                self._boot()
        except RunError as error:
            self.recover(str(error))
        self._undo()
        self.undo_log.folder = self.shell.base if self.shell else ""
        self.save_undo_log()

    def save_undo_log(self) -> None:
        self.lock.write_undo_log(self.undo_log)

    def health_problem(self) -> str:
        """Says what is wrong with the device. It is empty if nothing is."""
        try:
            self.driver.health()
            self._run_hook("health", min(_HEALTH_TIMEOUT, self._boot_timeout))
        except RunError as error:
            return str(error)
        return ""

    def recover(self, cause: str) -> None:
        """Reboots the device once. Raises RunError if that does not help."""
        if self.shell:
            self.shell.forget_pushed()
        try:
            if "boot" in self.device.hooks:
                with contextlib.suppress(RunError):
                    self._shutdown()
                self._boot()
            else:
                self._wait_until_healthy(self._boot_timeout if self.driver.restart() else 0)
        except RunError as error:
            raise RunError(cause if cause.startswith(str(error)) else f"{cause}; after a reboot: {error}") from None

    def end(self, is_reachable: bool = True) -> None:
        """Puts the device back as it was. One that this user booted stays up if they have a waiter for it."""
        try:
            if is_reachable:
                self._undo()
        except RunError as error:
            _warn(f"could not clean {self.device.name}: {error}")
        self._end_earlier_processes()
        undo_log = self.undo_log
        if undo_log.booted and not (is_reachable and any(user == os.geteuid() for _, user in self.lock.waiters())):
            try:
                self._shutdown()
            except RunError as error:
                _warn(f"could not shut {self.device.name} down: {error}")
            undo_log.booted = False
        end_recorded(self.mark, GRACE)
        undo_log.mark = ""
        self.lock.write_undo_log(undo_log if undo_log.booted or undo_log.folder or undo_log.apps else None)

    def _end_earlier_processes(self) -> None:
        mark = self.undo_log.mark
        if mark and mark != self.mark:
            end_recorded(mark, 0)
            remove_tree(os.fsencode(daemon_folder(mark)))

    def _undo(self) -> None:
        """Removes the apps and the folder that the undo log lists. Raises RunError."""
        while self.undo_log.apps:
            self.driver.uninstall(self.undo_log.apps.pop())
        if self.undo_log.folder and self.shell:
            self.shell.remove(self.undo_log.folder)
        self.undo_log.folder = ""

    def _boot(self) -> None:
        self._run_hook("boot", self._boot_timeout)
        self.driver.boot()
        self._wait_until_healthy(self._boot_timeout if self.undo_log.booted or "boot" in self.device.hooks else 0)

    def _shutdown(self) -> None:
        self.driver.shutdown()
        self._run_hook("shutdown", timeout=120)

    def _wait_until_healthy(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while problem := self.health_problem():
            if time.monotonic() >= deadline:
                raise RunError(problem)
            sleep(0.25)

    def _run_hook(self, name: str, timeout: float) -> None:
        if not (command := self.device.hooks.get(name)):
            return
        try:
            command = map_words(command, lambda text: fill_late(text, self.values))
            argv = command_argv(command, os.environb)
            run_program(argv, timeout, cwd=command.cwd if os.path.isdir(command.cwd) else None)
        except KeyError as error:
            raise RunError(f"its `{name}` names {{{error.args[0]}}}, which it does not have") from None
        except RunError as error:
            raise RunError(f"its `{name}` failed: {error}") from None


def restore_after_crashes(also_unreachable: bool = False) -> list[str]:
    """Puts back the devices of dead holders, and returns their names. Unreachable ones wait for `covey clean`."""
    names = []
    for undo_log in filter(None, map(read_undo_log, device_undo_logs())):
        if not (undo_log.mark or undo_log.booted or also_unreachable):
            continue
        with contextlib.suppress(CoveyError), contextlib.closing(DeviceLock(undo_log.device.identity)) as lock:
            if lock.acquire() and lock.read_undo_log():
                mark = new_mark()
                folder = daemon_folder(mark)
                os.mkdir(folder, 0o700)
                try:
                    lifecycle = DeviceLifecycle(undo_log.device, lock, mark)
                    lifecycle.end(is_reachable=not lifecycle.health_problem())
                    if also_unreachable:
                        lock.write_undo_log(None)
                finally:
                    remove_tree(os.fsencode(folder))
                names.append(undo_log.device.name)
    return names
