"""The interface of a driver, which has all that covey needs to know of one kind of device."""

from __future__ import annotations

import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from typing import IO, Any, ClassVar

from covey.devices import programs
from covey.model.errors import RunError
from covey.system.host import task_environment
from covey.system.limits import start_failure_cause

Settings = dict[str, Any]
Words = list[str]


class Driver:
    """The driver of a device whose programs see the host's files. A method raises RunError if the device fails it."""

    SETTINGS: ClassVar[Mapping[str, type]] = {}
    """The keys of its declaration: each a str, int, bool or list (of words)."""
    REQUIRED: ClassVar[Sequence[str]] = ()
    ADDRESS: ClassVar[Sequence[str]] = ()
    """The settings that say which device is meant. If any is given, a `count` needs {device.index}."""
    BOOT_TIMEOUT: ClassVar[float] = 60

    done = ""
    """A regex for what a command's output must end with; its group `status` is the exit status."""
    has_shell = False
    """Whether `launch` can start /bin/sh."""

    def __init__(self, name: str, settings: Settings, folder: str = "", mark: str = "") -> None:
        """Stores the settings, and must not touch the device yet. `folder` is the lease's own; its path is short."""
        self.name = name
        self.settings = settings
        self.folder = folder
        self._mark = mark

    def find(self) -> dict[str, Settings]:
        """Returns the devices that the declaration stands for, by name, each with the settings that it adds."""
        return {self.name: {}}

    def identity(self) -> str:
        """Returns a text that is equal for all declarations of one device. With `://`, it holds on every host."""
        return self.name

    def is_up(self) -> bool | None:
        """Says whether it is switched on, or returns None if only its health can tell."""
        return None

    def boot(self) -> None:
        """Switches it on. It is also called for one that is up."""

    def health(self) -> None:
        """Raises RunError unless it works."""

    def restart(self) -> bool:
        """Restarts a device that has no `boot` command, and says whether it is on its way up again."""
        return False

    def shutdown(self) -> None:
        """Switches it off, if covey has booted it."""

    def launch(self, argv: Words, env: dict[str, str]) -> tuple[Words, dict[str, str]]:
        """Returns the host's command, and its added variables, that run this one on the device."""
        raise NotImplementedError

    def app_id(self, bundle: str) -> str:
        raise RunError(f"{self.name} cannot install a bundle; give the service `run` instead")

    def install(self, bundle: str) -> None:
        raise RunError(f"{self.name} cannot install a bundle; give the service `run` instead")

    def launch_app(self, id: str, arguments: Words, env: dict[str, str]) -> tuple[Words, dict[str, str]]:
        """Does for an app what `launch` does. The command's output is the app's console."""
        raise NotImplementedError

    def uninstall(self, id: str) -> None:
        """Ends an app and removes it. It may have ended, or never have been installed."""

    def call(
        self, argv: Words, timeout: float = 60, stdin: IO[bytes] | None = None, stdout: IO[bytes] | None = None
    ) -> str:
        """Runs a program on the host, and returns its output. Raises RunError if it fails."""
        return programs.run_program(argv, timeout, stdin=stdin, stdout=stdout)

    def start(self, argv: Words) -> tuple[subprocess.Popen[bytes], IO[bytes]]:
        """Starts a program that is ended with the lease. Returns it, and the file of its output."""
        log = tempfile.TemporaryFile()  # noqa: SIM115 (the caller closes it)
        env = task_environment() | {self._mark.encode(): b"1"}
        try:
            process = subprocess.Popen(
                argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env, start_new_session=True
            )
        except OSError as error:
            raise RunError(f"cannot start {argv[0]}: {start_failure_cause(error)}") from None
        programs.record_process(self._mark, process.pid)
        return process, log


class ShellDriver(Driver):
    """The driver of a device with files of its own, a POSIX shell and tar. covey writes below its setting `dir`."""

    DIR: ClassVar[str] = "/tmp"
    has_shell = True

    def shell(self, script: str) -> Words:
        """Returns the host's command that has the device's `sh` run the script, with the three standard streams."""
        raise NotImplementedError

    def push(self, local: str, remote: str) -> None:
        raise NotImplementedError

    def pull(self, remote: str, local: str) -> None:
        raise NotImplementedError
