"""The owner's end of a device daemon. The owner is a worker, or a program that holds a lease."""

import contextlib
import os
import pwd
import signal
import socket

from msgspec import msgpack

from covey.devices.programs import daemon_folder, end_recorded
from covey.model.device import Device
from covey.protocol.device import DaemonConfig, DaemonStatus
from covey.protocol.slot import SlotConfig
from covey.system.fs import remove_tree
from covey.system.helpers import start_helper
from covey.system.host import task_environment
from covey.system.ipc import Channel
from covey.system.limits import explain_start_failure
from covey.system.processes import new_mark

_START = "from covey.devices.daemon import serve; serve(int(sys.argv[1]))"


class DeviceDaemonHandle:
    """A daemon that this process has started. Its status comes in on `channel`, and it takes requests at `address`."""

    def __init__(self, devices: list[Device], config: SlotConfig | None, purpose: str) -> None:
        """Starts the daemon. Without a run's `config`, the owner itself is what uses the device."""
        self.mark = new_mark()
        folder = os.fsencode(os.path.realpath(daemon_folder(self.mark)))
        self.address = folder + b"/socket"
        slot_config = config or SlotConfig(
            environment=task_environment(),
            scratch_prefix=folder + b"/",
            store=folder,
            spool=folder,
            shared=folder + b"/shared",
            run_folder=folder,
        )
        with explain_start_failure("the process that holds devices and services"):
            connection, self._process = start_helper(_START, env=slot_config.environment, cwd="/")
        self.channel: Channel[DaemonStatus] = Channel(connection, msgpack.Decoder(DaemonStatus))
        holder = f"{_user_name()}: {purpose} (pid {os.getpid()})"
        self.channel.send(DaemonConfig(devices, slot_config, self.mark, holder, owner_uses_device=config is None))

    def wake(self) -> None:
        """Continues it if somebody has stopped it."""
        self._process.send_signal(signal.SIGCONT)

    def release(self) -> None:
        """Tells it to let go of all that it holds, and to end."""
        self.wake()
        with contextlib.suppress(OSError):
            self.channel.connection.shutdown(socket.SHUT_WR)

    def was_killed(self) -> bool:
        """Waits for its end, and says whether it died. If SIGCHLD is ignored, only a leftover folder shows that."""
        return bool(self._process.wait()) or os.path.exists(daemon_folder(self.mark))

    def close(self) -> None:
        """Releases it, and returns once the device is as it was found."""
        self.release()
        if self.was_killed():
            end_recorded(self.mark, 0)
            remove_tree(os.fsencode(daemon_folder(self.mark)))
        self.channel.connection.close()


def _user_name() -> str:
    with contextlib.suppress(KeyError):
        return pwd.getpwuid(os.geteuid()).pw_name
    return str(os.geteuid())
