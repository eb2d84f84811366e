"""Ports for gangs. Each is locked while it is in use, so that no other covey on this host takes it."""

import contextlib
import errno
import fcntl
import os
import random
import socket

from covey.devices.locks import open_common
from covey.model.errors import RunError

_RANGE = range(20000, 32000)
"""Below the ports that systems give to outgoing connections, one of which could take it before the gang does."""


class GangPorts:
    """Those of one gang."""

    def __init__(self) -> None:
        self.numbers: list[int] = []
        self._files: list[tuple[str, int]] = []

    def take(self, host: str, port: int) -> bool:
        """Any free one for 0. False if another gang has this one."""
        for number in [port] if port else random.sample(_RANGE, 200):
            path, fd = open_common(f"port-{number}")
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if not os.fstat(fd).st_nlink:  # its last holder has just removed it
                    raise BlockingIOError
                _try_to_bind(host, number, bool(port))
            except OSError as error:
                os.close(fd)
                if not isinstance(error, BlockingIOError) and (port or error.errno != errno.EADDRINUSE):
                    raise RunError(f"cannot use port {number} of {host}: {error.strerror}") from None
            else:
                self.numbers.append(number)
                self._files.append((path, fd))
                return True
        return False

    def close(self) -> None:
        for path, fd in self._files:
            with contextlib.suppress(OSError):
                os.unlink(path)
            os.close(fd)


def _try_to_bind(host: str, port: int, may_reuse: bool) -> None:
    for address in (host, ""):  # a program may bind either
        with socket.socket() as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, may_reuse)
            probe.bind((address, port))
