"""Starts a steward, and hears from it."""

import contextlib
import os
import pwd
import signal
import socket
import subprocess

from msgspec import msgpack

from covey.devices.programs import end_started, private_folder
from covey.model.device import Device
from covey.protocol.device import DaemonConfig, DaemonStatus
from covey.protocol.slot import SlotConfig
from covey.system.fs import remove_tree
from covey.system.helpers import python_command
from covey.system.host import task_environment
from covey.system.ipc import Channel
from covey.system.limits import explain_start_failure
from covey.system.processes import new_mark

_START = "from covey.devices.daemon import serve; serve(int(sys.argv[1]))"


class DeviceDaemonHandle:
    def __init__(self, devices: list[Device], settings: SlotConfig | None, purpose: str) -> None:
        """Without a run's settings, the owner itself is what uses the device."""
        self.mark = new_mark()
        holder_uses_it = settings is None
        own = os.fsencode(os.path.realpath(private_folder(self.mark)))
        self.address = own + b"/door"
        settings = settings or SlotConfig(
            "", task_environment(), b"", b"", own + b"/", own, own, own + b"/shared", own, 0
        )
        ours, theirs = socket.socketpair()
        with theirs, explain_start_failure("the process that holds devices and services"):
            self._process = subprocess.Popen(
                python_command(_START, str(theirs.fileno())),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                cwd="/",
                env=settings.environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.channel: Channel[DaemonStatus] = Channel(ours, msgpack.Decoder(DaemonStatus))
        self.channel.send(
            DaemonConfig(devices, settings, self.mark, f"{_user()}: {purpose} (pid {os.getpid()})", holder_uses_it)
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
            end_started(self.mark, 0)
            remove_tree(os.fsencode(private_folder(self.mark)))
        self.channel.connection.close()


def _user() -> str:
    with contextlib.suppress(KeyError):
        return pwd.getpwuid(os.geteuid()).pw_name
    return str(os.geteuid())
