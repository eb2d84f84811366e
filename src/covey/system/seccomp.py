"""Linux's seccomp user notification: a process waits at certain system calls until another has looked at them."""

import contextlib
import ctypes
import errno
import fcntl
import functools
import os
import re
import signal
import socket
import struct
import threading
from collections.abc import Callable, Iterable

from covey.system.host import native
from covey.system.syscalls import ARCHITECTURES, NEWEST_KNOWN, number_of

_PR_SET_NO_NEW_PRIVS = 38
_SET_MODE_FILTER = 1
_SPEC_ALLOW = 1 << 2  # or the process would also be slowed by a mitigation of Spectre
NEW_LISTENER = 1 << 3
_WAIT_KILLABLE_RECV = 1 << 5  # Linux 5.19
_RECV = 0xC0502100
_SEND = 0xC0182101
_SET_FLAGS = 0x40082104
_SYNC_WAKE_UP = 1  # Linux 6.6: both sides stay on one core
_CONTINUE = 1
_NOTIFICATION = struct.Struct("=QIIiIQ6Q")
_RESPONSE = struct.Struct("=QqiI")
_OLDEST_KERNEL = (5, 5)
_PAGE = 4096
_PATH_MAX = 4096
_FIRST_READ = 256

_LOAD = 0x20
_JUMP_IF_EQUAL = 0x15
_JUMP_IF_GREATER = 0x25
_RETURN = 0x06
_ALLOW = (_RETURN, 0, 0, 0x7FFF0000)
_NOTIFY = (_RETURN, 0, 0, 0x7FC00000)
_Instruction = tuple[int, int, int, int]

_AT_EMPTY_PATH = 0x1000
_OWN_SEND_FLAGS = 0x4084  # MSG_NOSIGNAL, MSG_EOR and MSG_DONTROUTE, by which the listener is sent before it is served
_OWN_PROBE = 0x636F7679  # in an unused argument, so that a covey within another gets EBUSY and disturbs nothing
_EXEMPT = {
    "newfstatat": (3, _AT_EMPTY_PATH),  # glibc's fstat
    "statx": (2, _AT_EMPTY_PATH),
    "sendmsg": (2, _OWN_SEND_FLAGS),
    "seccomp": (3, _OWN_PROBE),
}
"""For some calls, an argument and the value with which they are of no interest."""

FOREIGN_CALL = -1
"""The number of any call by another architecture's convention, such as a 32-bit program's."""

_libc = ctypes.CDLL(None, use_errno=True)
_MACHINE = os.uname().machine


@functools.cache
def why_unavailable() -> str:
    """Says why this process cannot observe its children. It is empty if it can."""
    if not native.ADOPTS_ORPHANS:
        return "that needs Linux"
    if _MACHINE not in ARCHITECTURES or struct.calcsize("P") != 8:
        return "that needs a 64-bit Python on x86-64 or aarch64"
    if tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) < _OLDEST_KERNEL:
        return "that needs Linux 5.5 or later"
    with contextlib.suppress(OSError), open("/proc/sys/kernel/yama/ptrace_scope") as file:
        if int(file.read()) > (2 if os.geteuid() == 0 else 1):
            return "kernel.yama.ptrace_scope forbids it"
    found = ["it cannot start a thread"]

    def probe() -> None:
        try:
            os.close(Filter([], with_unknown=False).install(_OWN_PROBE))
            MemoryReader().read(os.getpid(), id(found), 1)
            os.readlink(f"/proc/{os.getpid()}/cwd")
            found.append("")
        except OSError as error:
            is_nested = error.errno == errno.EBUSY
            found.append(
                "another program observes this covey" if is_nested else f"the system forbids it ({error.strerror})"
            )

    with contextlib.suppress(RuntimeError):
        thread = threading.Thread(target=probe)  # a filter stays for good, but on its thread alone
        thread.start()
        thread.join()
    return found[-1]


class Filter:
    """A filter that has the named calls wait for a listener, and with `with_unknown` those that covey cannot know."""

    def __init__(self, names: Iterable[str], with_unknown: bool = True) -> None:
        program: list[_Instruction] = []
        if with_unknown:
            program += [(_LOAD, 0, 0, 4), (_JUMP_IF_EQUAL, 1, 0, ARCHITECTURES[_MACHINE]), _NOTIFY]
            program += [(_LOAD, 0, 0, 0), (_JUMP_IF_GREATER, 0, 1, NEWEST_KNOWN), _NOTIFY]
        for name in names:
            if (number := number_of(name, _MACHINE)) is not None:
                body = _decision(name)
                program += [(_JUMP_IF_EQUAL, 0, len(body), number), *body]
        code = b"".join(struct.pack("=HBBI", *instruction) for instruction in [*program, _ALLOW])
        self._code = ctypes.create_string_buffer(code)
        self._header = struct.pack("HP", len(program) + 1, ctypes.addressof(self._code))
        self._call = ctypes.c_long(number_of("seccomp", _MACHINE) or 0)
        self._prctl = _libc.prctl
        self._syscall = _libc.syscall

    def install(self, mark: int = 0) -> int:
        """Puts it on this thread and all that descend from it, and returns the listener. Raises OSError."""
        word = ctypes.c_ulong
        self._prctl(_PR_SET_NO_NEW_PRIVS, word(1), word(0), word(0), word(0))
        for flags in (NEW_LISTENER | _SPEC_ALLOW | _WAIT_KILLABLE_RECV, NEW_LISTENER | _SPEC_ALLOW):
            fd: int = self._syscall(self._call, word(_SET_MODE_FILTER), word(flags), self._header, word(mark))
            if fd >= 0:
                return fd
            if ctypes.get_errno() != errno.EINVAL:
                break
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def fork(self, execute: Callable[[], object]) -> tuple[int, int | None, socket.socket]:
        """Starts a process that calls `execute` under the filter, or without it if it cannot be installed.

        Returns its id, the listener, and a socket that ends when it has called exec, or else gives the errno.
        """
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                pid = os.fork()
            except OSError:
                ours.close()
                raise
            if not pid:
                try:
                    rights = []
                    with contextlib.suppress(OSError):
                        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", self.install()))]
                    theirs.sendmsg([b"+"], rights, _OWN_SEND_FLAGS)
                    execute()
                except OSError as error:
                    os.write(theirs.fileno(), b"%d" % (error.errno or errno.EINVAL))
                finally:
                    os._exit(127)
        _, rights, _, _ = ours.recvmsg(1, socket.CMSG_LEN(4), socket.MSG_CMSG_CLOEXEC)
        return pid, struct.unpack("i", rights[0][2])[0] if rights else None, ours


def _decision(name: str) -> list[_Instruction]:
    """Returns the instructions that decide on one call."""

    def load(argument: int, half: int = 0) -> _Instruction:
        return _LOAD, 0, 0, 16 + 8 * argument + 4 * half

    if name in _EXEMPT:
        argument, value = _EXEMPT[name]
        return [load(argument), (_JUMP_IF_EQUAL, 0, 1, value), _ALLOW, _NOTIFY]
    if name == "sendto":  # only with an address
        return [load(4), (_JUMP_IF_EQUAL, 0, 3, 0), load(4, 1), (_JUMP_IF_EQUAL, 0, 1, 0), _ALLOW, _NOTIFY]
    if name == "tgkill":  # only abort's
        return [load(2), (_JUMP_IF_EQUAL, 1, 0, signal.SIGABRT), _ALLOW, _NOTIFY]
    return [_NOTIFY]


class Listener:
    """The supervisor's end of one filter."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.has_missed_a_call = False
        """Whether a signal has interrupted a call before it was received. That may have failed with EINTR."""
        self._next_id: int | None = None
        self._architecture = ARCHITECTURES[_MACHINE]
        with contextlib.suppress(OSError):
            fcntl.ioctl(fd, _SET_FLAGS, _SYNC_WAKE_UP)

    def serve(self, on_call: Callable[[int, int, tuple[int, ...]], object]) -> None:
        """Passes a waiting call's thread, number and arguments on, and then lets it go on. `fd` must be readable."""
        buffer = bytearray(_NOTIFICATION.size)
        try:
            fcntl.ioctl(self.fd, _RECV, buffer)
        except (FileNotFoundError, InterruptedError):
            return
        fields = _NOTIFICATION.unpack(buffer)
        id = fields[0]
        if id != self._next_id and self._next_id is not None:  # the kernel numbers them in sequence
            self.has_missed_a_call = True
        self._next_id = id + 1
        on_call(fields[1], fields[3] if fields[4] == self._architecture else FOREIGN_CALL, fields[6:])
        try:
            fcntl.ioctl(self.fd, _SEND, _RESPONSE.pack(id, 0, 0, _CONTINUE))
        except OSError:  # it was killed or, before Linux 5.19, interrupted
            self.has_missed_a_call = True


class MemoryReader:
    """A reader of other processes' memory. Its methods raise OSError."""

    def __init__(self) -> None:
        self._buffer = ctypes.create_string_buffer(_PAGE)
        self._view = memoryview(self._buffer).cast("B")
        self._local = (ctypes.c_uint64 * 2)(ctypes.addressof(self._buffer), _PAGE)
        self._remote = (ctypes.c_uint64 * 2)()
        self._read = _libc.process_vm_readv
        self._one = ctypes.c_ulong(1)
        self._zero = ctypes.c_ulong(0)

    def read(self, pid: int, address: int, size: int) -> bytes:
        """Returns so many bytes, up to a page's."""
        remote = self._remote
        remote[0] = address
        remote[1] = size
        count = self._read(pid, self._local, self._one, remote, self._one, self._zero)
        if count < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return self._view[:count].tobytes()

    def string(self, pid: int, address: int) -> bytes:
        """Returns a path that ends with a NUL. The page after it may not be mapped."""
        found = b""
        while address and len(found) < _PATH_MAX:
            rest_of_page = _PAGE - address % _PAGE
            chunk = self.read(pid, address, _FIRST_READ if rest_of_page > _FIRST_READ else rest_of_page)
            end = chunk.find(0)
            if end >= 0:
                return found + chunk[:end]
            found += chunk
            address += len(chunk)
        return found
