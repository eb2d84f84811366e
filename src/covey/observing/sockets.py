"""Tells the sockets that a task's processes use among themselves from those that lead to others."""

import contextlib
import ipaddress
import os
import re
import socket
from collections.abc import Callable

from covey.model.text import to_text
from covey.observing.paths import Look, PathTracker

_OF_THE_C_LIBRARY = re.compile(
    rb"/(?:var/)?run/(?:nscd/|systemd/(?:userdb|journal)/).*|/var/lib/sss/pipes/nss|/dev/log"
)
"""The daemons that nearly any program asks for users' names, or logs to."""
_TABLES = (b"tcp", b"tcp6", b"udp", b"udp6")
_INODE_COLUMN = 9
_INTERNET = (socket.AF_INET, socket.AF_INET6)


class SocketTracker:
    """The sockets of one observer's processes. `absolute` completes a path that a process has named."""

    def __init__(self, paths: PathTracker, absolute: Callable[[int, bytes], bytes]) -> None:
        self._paths = paths
        self._absolute = absolute
        self._own_inodes: set[bytes] = set()
        self._own_addresses: set[bytes | int] = set()  # Unix sockets' names, and ports
        self._known_addresses: dict[bytes, str] = {}  # by inode, for sockets at an address that others can know
        self._listens_at = ""
        self._has_connected = False

    @property
    def obstacle(self) -> str:
        """Why the result cannot be cached: the task listens at a known address, and has not connected to itself."""
        return f"it listened for others at {self._listens_at}" if self._listens_at and not self._has_connected else ""

    def on_listen(self, pid: int, fd: int) -> None:
        self._listens_at = self._known_addresses.get(self._note_own(pid, fd), self._listens_at)

    def on_bind(self, pid: int, fd: int, address: bytes) -> None:
        inode = self._note_own(pid, fd)
        if _family(address) in _INTERNET:
            host, port = _host_and_port(address)
            if port or not host.is_loopback:
                self._known_addresses[inode] = f"{host} port {port}"
        elif _family(address) == socket.AF_UNIX and (name := self._unix_name(pid, address)):
            self._own_addresses.add(name)
            self._known_addresses[inode] = _unix_label(name)
            if name.startswith(b"/"):
                self._paths.open_to_write(pid, name, os.O_WRONLY | os.O_CREAT | os.O_EXCL)

    def on_connect(self, pid: int, fd: int, address: bytes) -> None:
        """Notes a connection, or a datagram, to this sockaddr."""
        family = _family(address)
        if family == socket.AF_UNIX:
            self._on_unix(pid, self._unix_name(pid, address))
        elif family in _INTERNET:
            self._note_own(pid, fd)
            host, port = _host_and_port(address)
            is_local = host.is_loopback or host.is_unspecified
            if is_local and self._is_own_port(pid, port):
                self._has_connected = True
            elif port:  # getaddrinfo connects to port 0 only to learn the route
                self._paths.mark_uncacheable(
                    f"it reached {'a daemon' if is_local else 'the network'} ({host} port {port})"
                )
        elif family not in (socket.AF_UNSPEC, socket.AF_NETLINK):
            self._paths.mark_uncacheable(f"it reached the network (address family {family})")

    def _on_unix(self, pid: int, name: bytes) -> None:
        if name in self._own_addresses:
            self._has_connected = True
        elif name.startswith(b"/") and not os.path.lexists(name):
            self._paths.look(pid, name, Look.PRESENCE)
        elif name and not _OF_THE_C_LIBRARY.fullmatch(name):
            self._paths.mark_uncacheable(f"it reached a daemon ({_unix_label(name)})")

    def _unix_name(self, pid: int, address: bytes) -> bytes:
        """Returns a socket's real path, or its abstract name, which begins with a NUL."""
        name = address[2:]
        if not name or name.startswith(b"\0"):
            return name
        return self._paths.resolve(pid, self._absolute(pid, name.partition(b"\0")[0]), follows=True)[0]

    def _note_own(self, pid: int, fd: int) -> bytes:
        """Notes a socket as the task's, and returns its inode."""
        inode = os.readlink(b"/proc/%d/fd/%d" % (pid, fd)).strip(b"socket:[]")
        self._own_inodes.add(inode)
        return inode

    def _is_own_port(self, pid: int, port: int) -> bool:
        if port in self._own_addresses:
            return True
        if not port:
            return False
        ending = b":%04X" % port
        for table in _TABLES:
            with contextlib.suppress(FileNotFoundError), open(b"/proc/%d/net/%s" % (pid, table), "rb") as file:
                rows = (line.split() for line in file)
                if any(row[1].endswith(ending) and row[_INODE_COLUMN] in self._own_inodes for row in rows):
                    self._own_addresses.add(port)
                    return True
        return False


def _family(address: bytes) -> int:
    return int.from_bytes(address[:2], "little")


def _host_and_port(address: bytes) -> tuple[ipaddress.IPv4Address | ipaddress.IPv6Address, int]:
    host = ipaddress.ip_address(address[4:8] if _family(address) == socket.AF_INET else address[8:24])
    return getattr(host, "ipv4_mapped", None) or host, int.from_bytes(address[2:4])


def _unix_label(name: bytes) -> str:
    return to_text(name.replace(b"\0", b"@"))
