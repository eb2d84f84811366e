"""`--on ssh:HOST,...` and `--on ssh:@FILE`."""

import contextlib
import os
import re
import shlex
import shutil

from covey.backends.connections import ClusterRunConfig
from covey.backends.spec import BackendOptions, BackendSpec
from covey.backends.ssh.transport import SshTransport
from covey.backends.transport import Transport
from covey.model.errors import InputError
from covey.model.text import escape_surrogates
from covey.suite.files import read_list

_PREFIX = "ssh:"
_MAX_HOSTS = 1000
_DESTINATION = re.compile(r"(?!-)[\w.@:%/+\[\]-]+")


class SshSpec(BackendSpec):
    """The hosts that ssh reaches under these names."""

    is_local = False
    is_on_this_host = False
    is_elastic = True
    startup_timeout = 0.0
    worker_timeout = 3.0
    return_timeout = 60.0
    ships_checkout = True
    takes = ("linger",)

    def __init__(self, on: object, options: BackendOptions) -> None:
        super().__init__(on, options)
        self._given = str(on) if str(on).startswith("ssh://") else str(on)[len(_PREFIX) :]
        self.hosts = list(dict.fromkeys(self._read_hosts()))
        if not 0 < len(self.hosts) <= _MAX_HOSTS:
            raise self._error(f"name 1 to {_MAX_HOSTS:,} hosts, as in ssh:lab1,me@lab2 or ssh:@hosts.txt")
        for host in self.hosts:
            if not _DESTINATION.fullmatch(host):
                raise self._error(f"{host!r} is no host's name; options go in ~/.ssh/config, or in COVEY_SSH")
            if re.fullmatch(r"[\w.@-]+:[0-9]+", host):
                raise self._error(f"for a port, write ssh://{host}")
        try:
            self._command = shlex.split(os.environ.get("COVEY_SSH", "")) or ["ssh"]
        except ValueError as error:
            raise InputError(f"COVEY_SSH: {error}; write it as for a shell") from None
        if not shutil.which(self._command[0]):
            raise self._error(f"there is no program {self._command[0]}; install OpenSSH, or name another in COVEY_SSH")

    def option(self) -> list[str]:
        is_file = self._given.startswith("@")
        return ["--on", _PREFIX + ("@" + os.path.abspath(self._given[1:]) if is_file else self._given)]

    def transport(self, config: ClusterRunConfig) -> contextlib.AbstractContextManager[Transport]:
        return contextlib.closing(SshTransport(self._command, list(self.hosts)))

    def _read_hosts(self) -> list[str]:
        lines = [self._given]
        if self._given.startswith("@"):
            path = os.path.expanduser(self._given[1:])
            self._given = "@" + path
            listed = read_list(path, path, self._error)
            if listed is None:
                raise self._error("there is no such file")
            lines = [line.partition("#")[0] for line in listed]
        return [name.strip() for line in lines for name in line.split(",") if name.strip()]

    def _error(self, problem: str) -> InputError:
        return InputError(escape_surrogates(f"--on {self.on}: {problem}"))
