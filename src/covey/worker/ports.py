"""Ports for gangs. Each is locked while it is in use, so that no other covey on this host takes it."""

import contextlib
import errno
import os
import random
import socket
from collections.abc import Iterator

from covey.devices.locks import open_lock_file
from covey.model.errors import RunError
from covey.protocol.worker import PortsReserved, ReleasePorts, ReservePorts
from covey.system.fs import try_lock

_RANGE = range(20000, 32000)
"""These lie below the ephemeral ports, which an outgoing connection could take before the gang binds them."""


class PortReservations:
    """The ports of a worker's gangs, by the slot of each gang's first member."""

    def __init__(self) -> None:
        self._pending: dict[int, ReservePorts] = {}
        self._locks: dict[int, contextlib.ExitStack] = {}

    def handle(self, slot: int, order: ReservePorts | ReleasePorts) -> None:
        self._pending.pop(slot, None)
        if locks := self._locks.pop(slot, None):
            locks.close()
        if isinstance(order, ReservePorts):
            self._pending[slot] = order

    def try_pending(self) -> Iterator[PortsReserved]:
        """Yields the replies that are due. An order waits while another gang has the port that it names."""
        for slot, order in list(self._pending.items()):
            with contextlib.ExitStack() as locks:
                try:
                    first = _lock_port(order.host, order.port, locks)
                    second = first and _lock_port(order.host, 0, locks)
                    reply = PortsReserved(slot, order.gang, [first, second]) if second else None
                except RunError as error:
                    reply = PortsReserved(slot, order.gang, [], str(error))
                if reply:
                    del self._pending[slot]
                    self._locks[slot] = locks.pop_all()
                    yield reply

    def close(self) -> None:
        for locks in self._locks.values():
            locks.close()


def _lock_port(host: str, port: int, locks: contextlib.ExitStack) -> int:
    """Locks this port, or any free one for 0, and returns its number. It returns 0 if another gang has it."""
    candidates = [port] if port else random.sample(_RANGE, 200)
    for number in candidates:
        path, fd = open_lock_file(f"port-{number}")
        try:
            if try_lock(fd) and os.fstat(fd).st_nlink:  # its last holder may just have removed the file
                _try_to_bind(host, number, may_reuse=bool(port))
                locks.callback(_unlock, path, fd)
                return number
        except OSError as error:
            if port or error.errno != errno.EADDRINUSE:
                os.close(fd)
                raise RunError(f"cannot use port {number} of {host}: {error.strerror}") from None
        os.close(fd)
    return 0


def _unlock(path: str, fd: int) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
    os.close(fd)


def _try_to_bind(host: str, port: int, may_reuse: bool) -> None:
    for address in (host, ""):  # a program may bind either
        with socket.socket() as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, may_reuse)
            probe.bind((address, port))
