"""Works out whether a signal can make an observed call fail, and prevents that in the shells where it is common.

A signal interrupts a call that waits for the observer. The kernel makes the call again if the signal's handler has
SA_RESTART. Otherwise the call fails with EINTR, which a program does not expect of `stat` or `open`.
"""

import contextlib
import os
import re
import signal
import struct

from covey.observing.programs import SHELLS, argv_of, program_of
from covey.system.seccomp import ADDRESS_MASK

ACTION = struct.Struct("=QQ")
"""The start of the kernel's `struct sigaction`: the handler and the flags."""
_SA_RESTART = 0x10000000
_SIG_IGN = 1
_SHELL = re.compile(SHELLS)


class SignalHandlers:
    """The handlers that one observer's processes have set for SIGCHLD and SIGALRM, the two that routinely come."""

    def __init__(self) -> None:
        self._restarts_after_child = False
        self._fails_calls = False

    @property
    def are_harmless(self) -> bool:
        """Whether an interrupted call is explained by a SIGCHLD after which the kernel has made it again."""
        return self._restarts_after_child and not self._fails_calls

    def on_action(self, pid: int, number: int, address: int, action: bytes) -> None:
        """Notes the action that a process is about to set for a signal. `action` is the memory at `address`."""
        if len(action) < ACTION.size:  # the call fails
            return
        handler, flags = ACTION.unpack(action)
        if handler <= _SIG_IGN:
            return
        if number != signal.SIGCHLD:  # bash catches every signal, only to run its EXIT trap
            self._fails_calls |= not (flags & _SA_RESTART or _SHELL.fullmatch(_command_of(pid)))
        elif flags & _SA_RESTART or _add_restart(pid, address, handler, flags):
            self._restarts_after_child = True
        else:
            self._fails_calls = True


def _add_restart(pid: int, address: int, handler: int, flags: int) -> bool:
    """Adds SA_RESTART to the C library's copy of a SIGCHLD action, if the process is dash or ash. Says whether it has.

    Without the flag, every pipeline puts one of their calls at risk. They do not need the interruption, since they wait
    for the signal with sigsuspend, which is never restarted.
    """
    if _command_of(pid) in (b"dash", b"ash"):
        with contextlib.suppress(OSError), open(b"/proc/%d/mem" % pid, "r+b", buffering=0) as memory:
            os.pwrite(memory.fileno(), ACTION.pack(handler, flags | _SA_RESTART), address & ADDRESS_MASK)
            return True
    return False


def _command_of(pid: int) -> bytes:
    """Returns the name of a process's program, which for BusyBox's shell is `ash`."""
    name = program_of(pid)
    if name != b"busybox":
        return name
    first, second, *_ = [*argv_of(pid), b""]
    applet = second if os.path.basename(first) == name else os.path.basename(first)
    return b"ash" if applet in (b"sh", b"ash") else name
