"""Holds a sandbox's processes to an amount of memory: by a control group where one can be made, or by watching."""

import contextlib
import functools
import itertools
import os
import re
from collections.abc import Sequence
from typing import Protocol

from covey.model.command import SHELL
from covey.system.linux import read_kernel_file

_MOUNT = "/sys/fs/cgroup"
_NAME = re.compile(r"covey-(\d+)-\d+")
_numbers = itertools.count()


class MemoryLimit(Protocol):
    """The limit of one sandbox."""

    def wrap(self, argv: list[bytes]) -> list[bytes]:
        """Returns the command that starts the sandbox within the limit."""

    def is_exceeded(self, pids: Sequence[int]) -> bool:
        """Says whether the processes take more than they may, or have been killed for that."""

    def close(self) -> None: ...


def memory_limit(limit: int, temporary_folders: Sequence[bytes]) -> MemoryLimit:
    """Returns a limit on a sandbox, whose `temporary_folders` count too."""
    if parent := _parent_group():
        with contextlib.suppress(OSError):
            return ControlGroup(parent, limit)
    return WatchedMemory(limit, temporary_folders)


class ControlGroup:
    """A control group of version 1 or 2, in which the kernel kills what exceeds the limit."""

    def __init__(self, parent: str, limit: int) -> None:
        """Raises OSError if the group cannot be made, or lacks the memory controller."""
        self._folder = f"{parent}/covey-{os.getpid()}-{next(_numbers)}"
        os.mkdir(self._folder)
        is_first_version = os.path.exists(f"{self._folder}/memory.limit_in_bytes")
        self._events = "memory.oom_control" if is_first_version else "memory.events"
        swap = ("memory.memsw.limit_in_bytes", limit) if is_first_version else ("memory.swap.max", 0)
        try:
            self._set("memory.limit_in_bytes" if is_first_version else "memory.max", limit)
            with contextlib.suppress(FileNotFoundError):  # the kernel may not account for swap
                self._set(*swap)
        except OSError:
            self.close()
            raise

    def wrap(self, argv: list[bytes]) -> list[bytes]:
        return [SHELL, b"-c", b'echo 0 >"$0" && exec "$@"', os.fsencode(f"{self._folder}/cgroup.procs"), *argv]

    def is_exceeded(self, pids: Sequence[int]) -> bool:
        return bool(re.search(rb"^oom_kill [1-9]", read_kernel_file(f"{self._folder}/{self._events}"), re.MULTILINE))

    def close(self) -> None:
        with contextlib.suppress(OSError):  # a fixture's daemon is still in it, so a later run removes it
            os.rmdir(self._folder)

    def _set(self, name: str, value: int) -> None:
        with open(f"{self._folder}/{name}", "r+b", buffering=0) as file:
            file.write(b"%d" % value)


@functools.cache
def _parent_group() -> str:
    """Returns the folder in which this process may make groups, if any, and removes those of dead processes there."""
    parent = os.environ.get("COVEY_CGROUP") or _own_parent_group()
    if parent == "none" or not os.access(f"{parent}/cgroup.procs", os.W_OK):
        return ""
    for name in os.listdir(parent):
        if (found := _NAME.fullmatch(name)) and not os.path.exists(f"/proc/{found[1]}"):
            with contextlib.suppress(OSError):
                os.rmdir(f"{parent}/{name}")
    return parent


def _own_parent_group() -> str:
    """Returns this process's group under version 1.

    Under version 2 a group with processes cannot limit its children, so it returns the one above, if systemd has
    delegated that. A group elsewhere would escape the limits of this process's own service or job.
    """
    groups = dict(line.split(":", 2)[1:] for line in os.fsdecode(read_kernel_file("/proc/self/cgroup")).splitlines())
    if "memory" in groups:
        return f"{_MOUNT}/memory{groups['memory']}"
    parent = _MOUNT + os.path.dirname(groups.get("", "/"))
    try:
        os.getxattr(parent, "user.delegate")
        with open(f"{parent}/cgroup.subtree_control", "r+b", buffering=0) as file:
            file.write(b"+memory")
    except OSError:
        return "none"
    return parent


class WatchedMemory:
    """A limit that is checked from time to time, against what a control group would count and could not reclaim."""

    def __init__(self, limit: int, temporary_folders: Sequence[bytes]) -> None:
        self._limit = limit
        self._temporary_folders = temporary_folders

    def wrap(self, argv: list[bytes]) -> list[bytes]:
        return argv

    def is_exceeded(self, pids: Sequence[int]) -> bool:
        in_files = self._in_files(pids[0]) if pids else 0
        # Each process's own count is quick to get, but has the pages that forks share several times.
        if in_files + _total(pids, "status", b"RssAnon|RssShmem|VmSwap") <= self._limit:
            return False
        shared = _total(pids, "smaps_rollup", b"Pss_Shmem")
        return _total(pids, "smaps_rollup", b"Pss_Anon|SwapPss") + max(shared, in_files) > self._limit

    def close(self) -> None:
        """Does nothing, since watching leaves nothing behind."""

    def _in_files(self, pid: int) -> int:
        used = 0
        root = b"/proc/%d/root" % pid
        with contextlib.suppress(OSError):
            for folder in self._temporary_folders:
                if os.lstat(root + folder).st_dev != os.lstat(folder).st_dev:  # or the sandbox is still being made
                    volume = os.statvfs(root + folder)
                    used += (volume.f_blocks - volume.f_bfree) * volume.f_frsize
        return used


def _total(pids: Sequence[int], file: str, fields: bytes) -> int:
    """Returns the sum of some fields in a file that /proc has for each process."""
    line = re.compile(rb"^(?:%s):\s*(\d+) kB" % fields, re.MULTILINE)
    return 1024 * sum(int(size) for pid in pids for size in line.findall(read_kernel_file(f"/proc/{pid}/{file}")))
