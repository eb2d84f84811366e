"""Starts a steward, and hears from it."""

import contextlib
import os
import pwd
import signal
import socket
import subprocess

from msgspec import Struct, msgpack

from covey.devices import processes
from covey.devices.processes import private_folder
from covey.model.device import Device, Standing
from covey.runner.folders import remove_tree
from covey.runner.messages import Channel, Settings
from covey.runner.process_limit import starting
from covey.runner.python import python_command
from covey.runner.system import task_environment

_START = "from covey.devices.steward import serve; serve(int(sys.argv[1]))"


class Charge(Struct):
    devices: list[Device]
    """It leases the first that is free and works. Without any, it keeps a host's services."""
    settings: Settings
    mark: str
    holder: str
    holder_uses_it: bool
    """The owner itself, and not only processes with the mark. If the lease is revoked, it must let go or die."""


class Report(Struct):
    standing: Standing
    device: str = ""
    values: dict[str, bytes] = {}
    note: str = ""


class Steward:
    def __init__(self, devices: list[Device], settings: Settings | None, purpose: str) -> None:
        """Without a run's settings, the owner itself is what uses the device."""
        self.mark, holder_uses_it = processes.new_mark(), settings is None
        own = os.fsencode(os.path.realpath(private_folder(self.mark)))
        self.address = own + b"/door"
        settings = settings or Settings(
            "", task_environment(), b"", b"", own + b"/", own, own, own + b"/shared", own, 0
        )
        ours, theirs = socket.socketpair()
        with theirs, starting("the process that holds devices and services"):
            self._process = subprocess.Popen(
                python_command(_START, str(theirs.fileno())),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                cwd="/",
                env=settings.environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.channel: Channel[Report] = Channel(ours, msgpack.Decoder(Report))
        self.channel.send(
            Charge(devices, settings, self.mark, f"{_user()}: {purpose} (pid {os.getpid()})", holder_uses_it)
        )

    def wake(self) -> None:
        """Continues it if somebody has stopped it."""
        self._process.send_signal(signal.SIGCONT)

    def dismiss(self) -> None:
        self.wake()
        with contextlib.suppress(OSError):
            self.channel.connection.shutdown(socket.SHUT_WR)

    def was_killed(self) -> bool:
        """Waits for its end. Where SIGCHLD is ignored its status reads 0, but it has left its folder behind."""
        return bool(self._process.wait()) or os.path.exists(private_folder(self.mark))

    def close(self) -> None:
        """Returns once the device is as it was found."""
        self.dismiss()
        if self.was_killed():
            processes.end_started(self.mark, 0)
            remove_tree(os.fsencode(private_folder(self.mark)))
        self.channel.connection.close()


def _user() -> str:
    with contextlib.suppress(KeyError):
        return pwd.getpwuid(os.geteuid()).pw_name
    return str(os.geteuid())
