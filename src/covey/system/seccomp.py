"""Linux's seccomp user notification: a process waits at certain system calls until another has looked at them."""

import contextlib
import ctypes
import errno
import fcntl
import functools
import os
import re
import select
import signal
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
_NOTIFICATION = struct.Struct("=QI4xQ8x6Q")
_NOTIFICATION_BYTES = _NOTIFICATION.size
_RESPONSE = struct.Struct("=QqiI")
_OLDEST_KERNEL = (5, 5)
_WAIT_FOR_NEXT_CALL_MS = 2
_PATH_MAX = 4096
SHORT_PATH = 256
ADDRESS_MASK = (1 << 56) - 1  # aarch64 ignores a pointer's highest byte

_LOAD = 0x20
_JUMP_IF_EQUAL = 0x15
_JUMP_IF_GREATER = 0x25
_RETURN = 0x06
_ALLOW = (_RETURN, 0, 0, 0x7FFF0000)
_NOTIFY = (_RETURN, 0, 0, 0x7FC00000)
_Instruction = tuple[int, int, int, int]

_AT_EMPTY_PATH = 0x1000
_OWN_PROBE = 0x636F7679  # in an unused argument, so that a covey within another gets EBUSY and disturbs nothing
_EXEMPT = {
    "newfstatat": (3, _AT_EMPTY_PATH),  # glibc's fstat
    "statx": (2, _AT_EMPTY_PATH),
    "seccomp": (3, _OWN_PROBE),
}
"""For some calls, an argument and the value with which they are of no interest."""
_WATCHED_SIGNALS = (int(signal.SIGCHLD), int(signal.SIGALRM))  # few, since posix_spawn sets the action of every signal

Call = tuple[int, ...]
"""A waiting system call: its id, its thread, its `code_of`, and its six arguments."""
FIRST_ARGUMENT = 3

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
            with contextlib.closing(MemoryReader()) as memory:
                memory.read(os.getpid(), id(found), 1)
            os.readlink(f"/proc/{os.getpid()}/cwd")
            found.append("")
        except OSError as error:
            if error.errno == errno.EBUSY:
                found.append("another program observes this covey")
            else:
                found.append(f"the system forbids it ({error.strerror})")

    with contextlib.suppress(RuntimeError):
        thread = threading.Thread(target=probe)  # a filter stays for good, but on its thread alone
        thread.start()
        thread.join()
    return found[-1]


def code_of(name: str) -> int:
    """Returns a call's number, with this machine's architecture in the upper half. It is 0 if there is no such call."""
    number = number_of(name, _MACHINE) if _MACHINE in ARCHITECTURES else None
    return 0 if number is None else ARCHITECTURES[_MACHINE] << 32 | number


class Filter:
    """A seccomp filter that makes the named calls wait for a listener.

    With `with_unknown`, so do the calls of another architecture, and those that are newer than covey's table.
    """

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

    def install(self, mark: int = 0) -> int:
        """Puts it on this thread and all that descend from it, and returns the listener. Raises OSError."""
        word = ctypes.c_ulong
        _libc.prctl(_PR_SET_NO_NEW_PRIVS, word(1), word(0), word(0), word(0))
        for flags in (NEW_LISTENER | _SPEC_ALLOW | _WAIT_KILLABLE_RECV, NEW_LISTENER | _SPEC_ALLOW):
            fd: int = _libc.syscall(self._call, word(_SET_MODE_FILTER), word(flags), self._header, word(mark))
            if fd >= 0:
                return fd
            if ctypes.get_errno() != errno.EINVAL:
                break
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _decision(name: str) -> list[_Instruction]:
    """Returns the instructions that decide on one call."""

    def load(argument: int, half: int = 0) -> _Instruction:
        return _LOAD, 0, 0, 16 + 8 * argument + 4 * half

    def unless_null(argument: int) -> list[_Instruction]:
        return [
            load(argument),
            (_JUMP_IF_EQUAL, 0, 3, 0),
            load(argument, 1),
            (_JUMP_IF_EQUAL, 0, 1, 0),
            _ALLOW,
            _NOTIFY,
        ]

    if name in _EXEMPT:
        argument, value = _EXEMPT[name]
        return [load(argument), (_JUMP_IF_EQUAL, 0, 1, value), _ALLOW, _NOTIFY]
    if name == "sendto":  # only with an address
        return unless_null(4)
    if name == "rt_sigaction":  # only one that sets an action, for a watched signal
        first, second = _WATCHED_SIGNALS
        return [load(0), (_JUMP_IF_EQUAL, 1, 0, first), (_JUMP_IF_EQUAL, 0, 4, second), *unless_null(1)]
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
        with contextlib.suppress(OSError):
            fcntl.ioctl(fd, _SET_FLAGS, _SYNC_WAKE_UP)

    def restart(self) -> None:
        """Forgets the calls of earlier processes, which may have been killed amid one."""
        self.has_missed_a_call = False
        self._next_id = None

    def serve(self, on_call: Callable[[Call], object], poller: "select.poll", most: int) -> None:
        """Gives each waiting call to `on_call` and then lets it continue, until the poller finds anything else ready.

        A call must be waiting at first. This loop is most of what observing costs, so it calls no helper functions.
        """
        fd = self.fd
        only_a_call = [(fd, select.POLLIN)]
        ioctl = fcntl.ioctl
        unpack = _NOTIFICATION.unpack
        pack = _RESPONSE.pack
        poll = poller.poll
        for _ in range(most):
            buffer = bytearray(_NOTIFICATION_BYTES)
            try:
                ioctl(fd, _RECV, buffer)
            except (FileNotFoundError, InterruptedError):
                return
            call = unpack(buffer)
            id = call[0]
            if id != self._next_id and self._next_id is not None:  # the kernel numbers them in sequence
                self.has_missed_a_call = True
            self._next_id = id + 1
            on_call(call)
            try:
                ioctl(fd, _SEND, pack(id, 0, 0, _CONTINUE))
            except OSError:  # it was killed or, before Linux 5.19, interrupted
                self.has_missed_a_call = True
            if poll(_WAIT_FOR_NEXT_CALL_MS) != only_a_call:
                return


class MemoryReader:
    """A reader of other processes' memory. Its methods raise OSError.

    It keeps each thread's memory open until `close`, which must be called when one runs another program, and before
    its id can have gone to another.
    """

    def __init__(self) -> None:
        self.fds: dict[int, int] = {}

    def read(self, pid: int, address: int, size: int) -> bytes:
        """Returns so many bytes, or those before a page that is not mapped."""
        if pid in self.fds:
            if data := os.pread(self.fds[pid], size, address & ADDRESS_MASK):
                return data
            os.close(self.fds.pop(pid))  # that memory is gone, since another thread has called exec
        self.fds[pid] = os.open(b"/proc/%d/mem" % pid, os.O_RDONLY)
        return os.pread(self.fds[pid], size, address & ADDRESS_MASK)

    def string(self, pid: int, address: int) -> bytes:
        """Returns a path that ends with a NUL."""
        for size in (SHORT_PATH, _PATH_MAX) if address else ():
            path, end, _ = self.read(pid, address, size).partition(b"\0")
            if end:
                return path
        return b""

    def close(self) -> None:
        while self.fds:
            os.close(self.fds.popitem()[1])
