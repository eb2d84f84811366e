"""A board behind ssh. All commands of a lease share one connection."""

import os
import shlex
import subprocess
from collections.abc import Sequence

from covey.devices.driver import ShellDriver, Words
from covey.devices.programs import TRANSFER_TIMEOUT, sleep
from covey.model.errors import RunError

_OPTIONS = ("BatchMode=yes", "ConnectTimeout=10", "ServerAliveInterval=5", "ServerAliveCountMax=3", "LogLevel=ERROR")
_FOR_COMMANDS = {
    "remotecommand": "none",
    "sessiontype": "default",
    "stdinnull": "no",
    "forkafterauthentication": "no",
    "permitlocalcommand": "no",
}
"""What must hold whatever the user has configured for logging in. Each is given only if this ssh lists it."""
_THIS_HOST = ("localhost", "127.0.0.1", "::1")


class SshDriver(ShellDriver):
    """The driver of the kind `ssh`."""

    SETTINGS = {"host": str, "port": int, "user": str, "identity_file": str, "options": list, "dir": str}
    REQUIRED = ("host",)
    ADDRESS = ("host",)

    _master: "subprocess.Popen[bytes] | None" = None
    _overrides: Sequence[str] = ()

    def identity(self) -> str:
        """Names the host and port without DNS: a board's name may resolve only while it is on."""
        known = self._configuration()
        host = known["hostname"].lower().removesuffix(".")
        port = known["port"]
        if host in _THIS_HOST:
            return f"ssh localhost:{port} {known.get('proxyjump', '')}"
        return f"ssh://{host}:{port}"

    def health(self) -> None:
        if not self._master or self._master.poll() is not None:
            self._connect()
        self.call(self.shell("true"), timeout=20)

    def restart(self) -> bool:
        if self._master:
            self._master.kill()
            self._master.wait()
        return False

    def shell(self, script: str) -> Words:
        return self._ssh("-o", "ControlMaster=no", "-T", command=[f"sh -c {shlex.quote(script)}"])

    def push(self, local: str, remote: str) -> None:
        with open(local, "rb") as file:
            self.call(self.shell(f"cat >{shlex.quote(remote)}"), TRANSFER_TIMEOUT, stdin=file)

    def pull(self, remote: str, local: str) -> None:
        with open(local, "wb") as file:
            self.call(self.shell(f"cat {shlex.quote(remote)}"), TRANSFER_TIMEOUT, stdout=file)

    def _configuration(self) -> dict[str, str]:
        return dict(line.partition(" ")[::2] for line in self.call(self._ssh("-G", "-N", command=[])).splitlines())

    def _connect(self) -> None:
        if not self._master:
            known = self._configuration()
            self._overrides = [f"-o{name}={own}" for name, own in _FOR_COMMANDS.items() if name in known]
        socket = f"{self.folder}/ssh"
        if os.path.exists(socket):
            os.unlink(socket)
        self._master, log = self.start(self._ssh("-M", "-N", "-o", "ControlPersist=no", command=[]))
        with log:
            while not os.path.exists(socket):
                if self._master.poll() is not None:
                    words = os.pread(log.fileno(), 4096, 0).decode(errors="replace").strip().splitlines()
                    raise RunError(" ".join(words[-2:]) or "ssh could not connect")
                sleep(0.01)

    def _ssh(self, *own: str, command: Words) -> Words:
        """Returns an ssh command. The first value of an option holds, so the user's come before covey's defaults."""
        settings = self.settings
        named = {"-p": settings.get("port"), "-l": settings.get("user"), "-i": settings.get("identity_file")}
        return [
            *("ssh", "-S", f"{self.folder}/ssh", *own, *self._overrides),
            *(word for flag, value in named.items() if value for word in (flag, str(value))),
            *settings.get("options", ()),
            *(word for option in _OPTIONS for word in ("-o", option)),
            *("--", settings["host"], *command),
        ]
