"""Works out whether a signal can make an observed call fail, and prevents that in the shells where it is common.

A signal interrupts a call that waits for the observer. The kernel makes the call again if the signal's handler has
SA_RESTART. Otherwise the call fails with EINTR, which a program does not expect of `stat` or `open`.
"""

import contextlib
import os
import re
import signal
import struct

from covey.observing.programs import program_of
from covey.system.seccomp import ADDRESS_MASK

ACTION = struct.Struct("=QQ")
"""The start of the kernel's `struct sigaction`: the handler and the flags."""
_SA_RESTART = 0x10000000
_SIG_IGN = 1
_SHELL = re.compile(rb"(?:a|ba|da|k|mk|z)?sh")


def may_fail_calls(pid: int, number: int, address: int, action: bytes) -> bool:
    """Says whether the action that a process is about to set for a signal can make its calls fail.

    dash and BusyBox's ash catch SIGCHLD without SA_RESTART, so every pipeline would put a call at risk. They wait for
    that signal with sigsuspend, which is never restarted, so this adds the flag to the C library's copy of the action.
    """
    if len(action) < ACTION.size:  # the call fails
        return False
    handler, flags = ACTION.unpack(action)
    if handler <= _SIG_IGN or flags & _SA_RESTART:
        return False
    name = program_of(pid)
    if name == b"busybox":
        with open(b"/proc/%d/cmdline" % pid, "rb") as file:
            first, second, *_ = [*file.read(4096).split(b"\0"), b""]
        applet = second if os.path.basename(first) == name else os.path.basename(first)
        name = b"ash" if applet in (b"sh", b"ash") else name
    if number != signal.SIGCHLD:
        return not _SHELL.fullmatch(name)  # bash catches them all, only to run its EXIT trap
    if name in (b"dash", b"ash"):
        with contextlib.suppress(OSError), open(b"/proc/%d/mem" % pid, "r+b", buffering=0) as memory:
            os.pwrite(memory.fileno(), ACTION.pack(handler, flags | _SA_RESTART), address & ADDRESS_MASK)
            return False
    return True
