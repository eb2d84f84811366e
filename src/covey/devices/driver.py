"""What covey needs to know of one kind of device."""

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
    """A device whose programs see the host's files. A method raises RunError if the device fails it."""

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
        """It must not touch the device yet. `folder` is private to this lease, and has a short path."""
        self.name = name
        self.settings = settings
        self.folder = folder
        self._mark = mark

    def find(self) -> dict[str, Settings]:
        """The devices that the declaration stands for, by name, each with the settings that it adds."""
        return {self.name: {}}

    def identity(self) -> str:
        """Equal for all declarations of one device. With `://` in it, it is the same device on every host."""
        return self.name

    def is_up(self) -> bool | None:
        """Whether it is switched on; None if only its health can tell."""
        return None

    def boot(self) -> None:
        pass

    def health(self) -> None:
        pass

    def restart(self) -> bool:
        """For a device that has no `boot` command. Returns whether it is on its way up again."""
        return False

    def shutdown(self) -> None:
        pass

    def launch(self, argv: Words, env: dict[str, str]) -> tuple[Words, dict[str, str]]:
        """The host's command, and its added variables, that run this one on the device."""
        raise NotImplementedError

    def app_id(self, bundle: str) -> str:
        raise RunError(f"{self.name} cannot install a bundle; give the service `run` instead")

    def install(self, bundle: str) -> None:
        raise RunError(f"{self.name} cannot install a bundle; give the service `run` instead")

    def launch_app(self, id: str, arguments: Words, env: dict[str, str]) -> tuple[Words, dict[str, str]]:
        """As `launch`; the command's output is the app's console."""
        raise NotImplementedError

    def uninstall(self, id: str) -> None:
        """Ends the app first. It may have ended, or never have been installed."""

    def call(
        self, argv: Words, timeout: float = 60, stdin: IO[bytes] | None = None, stdout: IO[bytes] | None = None
    ) -> str:
        """Runs a program on the host, and returns its output. Raises RunError if it fails."""
        return programs.call(argv, timeout, stdin=stdin, stdout=stdout)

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
        programs.note_started(self._mark, process.pid)
        return process, log


class ShellDriver(Driver):
    """A device with files of its own, a POSIX shell and tar. Its setting `dir` says where covey may write."""

    DIR: ClassVar[str] = "/tmp"
    has_shell = True

    def shell(self, script: str) -> Words:
        """The host's command that has the device's `sh` run the script, with the three standard streams."""
        raise NotImplementedError

    def push(self, local: str, remote: str) -> None:
        raise NotImplementedError

    def pull(self, remote: str, local: str) -> None:
        raise NotImplementedError
