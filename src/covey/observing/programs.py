"""What the kernel opens, and which rights it grants, when it runs a program."""

import contextlib
import functools
import glob
import os
import re
import stat
import struct

from covey.files.digests import FileStamp

_PT_INTERP = 3
_ELF_HEADER = struct.Struct("<32xQ14xHH")  # where a 64-bit file's program headers are, their size and their number
_PROGRAM_HEADER = struct.Struct("<I4xQ16xQ")  # its type, and the offset and size of its content
_NATIVE_ELF = {"x86_64": b"\x3e\0", "aarch64": b"\xb7\0"}.get(os.uname().machine)

SHELLS = rb"(?:a|ba|da|k|mk|z)?sh"
"""The pattern of the shells' file names."""


def is_privileged(pid: int, path: bytes, status: os.stat_result) -> bool:
    """Says whether running a file would change the process's rights, which a seccomp filter forbids."""
    mode = status.st_mode
    if mode & (stat.S_ISUID | stat.S_ISGID):
        process = os.stat(b"/proc/%d" % pid)
        if mode & stat.S_ISUID and status.st_uid != process.st_uid:
            return True
        if mode & stat.S_ISGID and mode & stat.S_IXGRP and status.st_gid != process.st_gid:
            return True
    with contextlib.suppress(OSError):
        return os.geteuid() != 0 and bool(os.getxattr(path, "security.capability"))
    return False


@functools.lru_cache(1024)
def interpreters_of(path: bytes, _stamp: FileStamp) -> list[bytes]:
    """Returns the programs that the kernel may load for a file. The stamp keeps the memo from going stale."""
    with open(path, "rb") as file:
        head = file.read(256)
        if script := re.match(rb"#![ \t]*([^ \t\n\0]+)", head):
            return [script[1]]
        if not (head.startswith(b"\x7fELF\x02") and head[18:20] == _NATIVE_ELF and len(head) >= _ELF_HEADER.size):
            return _registered_interpreters()
        offset, size, number = _ELF_HEADER.unpack_from(head)
        with contextlib.suppress(struct.error, OverflowError, ValueError):
            for index in range(number):
                file.seek(offset + index * size)
                kind, start, length = _PROGRAM_HEADER.unpack(file.read(_PROGRAM_HEADER.size))
                if kind == _PT_INTERP:
                    file.seek(start)
                    return [file.read(min(length, 4096)).partition(b"\0")[0]]
    return []


def _registered_interpreters() -> list[bytes]:
    """Returns those of binfmt_misc, such as QEMU, of which one may be for a file that is not native."""
    found = []
    for path in glob.glob(b"/proc/sys/fs/binfmt_misc/*"):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            found += re.findall(rb"(?m)^interpreter (.*)", file.read())
    return found


def program_of(pid: int) -> bytes:
    """Returns the file name of the program that a process runs, or nothing if the process has been killed."""
    try:
        return os.path.basename(os.readlink(b"/proc/%d/exe" % pid))
    except OSError:
        return b""


def argv_of(pid: int) -> list[bytes]:
    """Returns the first words of a process's command line. Raises OSError."""
    with open(b"/proc/%d/cmdline" % pid, "rb", buffering=0) as file:
        return file.read(4096).split(b"\0")
