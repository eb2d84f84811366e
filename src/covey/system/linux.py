"""Process tracking and resource limits on Linux. `portable.py` has the same functions for every other system."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence

_MEMBERSHIP = "/proc/self/cgroup"
_MOUNT = "/sys/fs/cgroup"
_SESSION = 3
_START_TIME = 19
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36

MAXRSS_UNIT = 1024
ADOPTS_ORPHANS = True
"""Whether orphans become this process's children, so that having no child proves that none is left."""
SENT_SOCKETS_SURVIVE = True
"""Whether a socket may be closed while a copy of it is on its way to another process."""


def claim_descendants(name: str) -> dict[bytes, bytes]:
    """Makes every process that this one starts findable for good. Returns variables that they need."""
    import ctypes

    prctl = ctypes.CDLL(None, use_errno=True).prctl
    if prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot become a subreaper")
    prctl(_PR_SET_NAME, name.encode(), 0, 0, 0)
    return {}


def note_session(session: int) -> None:
    """Records the session of the task that has just started, for `orphans`. A subreaper needs no record."""


def descendants(session: int | None) -> list[int]:
    """Returns this process's living descendants, parents before their children."""
    children: dict[int, list[int]] = {}
    zombies = set()
    for pid, state, parent in _all_processes():
        children.setdefault(parent, []).append(pid)
        if state == b"Z" and not _has_other_threads(pid):
            zombies.add(pid)
    found = children.pop(os.getpid(), [])
    for pid in found:
        found += children.pop(pid, [])
    return [pid for pid in found if pid not in zombies]


def orphans(dead_slot: int, living_slots: set[int]) -> list[int]:
    """Returns the topmost processes that a killed slot has left. The slot's parent calls it."""
    me = os.getpid()
    return [pid for pid, _, parent in _all_processes() if parent == me and pid not in living_slots]


def marked(variable: str, known: dict[int, str], session: int | None = None) -> dict[int, str]:
    """Finds the living processes that have the variable, are `known` or are in the session, and their descendants.

    Each comes with its `start_time`.
    """
    entry = b"\0%s=" % variable.encode()
    found: dict[int, str] = {}
    others = []
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        fields = _all_of_stat(pid)
        if not fields or fields[0] == b"Z" or pid == os.getpid():
            continue
        started = fields[_START_TIME].decode()
        is_known = known.get(pid) == started or int(fields[_SESSION]) == session
        if is_known or entry in b"\0" + read_kernel_file(f"/proc/{pid}/environ"):
            found[pid] = started
        else:
            others.append((int(started), pid, int(fields[1])))
    for ticks, pid, parent in sorted(others):
        if parent in found:
            found[pid] = str(ticks)
    return found


def start_time(pid: int) -> str:
    """Returns a text that tells a process from a later one with the same id. It is empty if there is none."""
    fields = _all_of_stat(pid)
    return fields[_START_TIME].decode() if fields else ""


def has_one_thread() -> bool:
    """Says whether this process is known to have no other thread, not even a native library's."""
    return not _has_other_threads(os.getpid())


def variables_lost_by_shell(environment: Mapping[bytes, bytes]) -> Sequence[bytes]:
    """Lists as NAME=VALUE those that the system removes when it starts /bin/sh."""
    return ()


def is_stopped(pid: int) -> bool:
    fields = _stat(pid)
    return bool(fields) and fields[0] in (b"T", b"t")


def name_of(pid: int) -> str:
    return read_kernel_file(f"/proc/{pid}/comm").strip().decode(errors="replace")


def starting_environment() -> dict[bytes, bytes]:
    """Returns the variables that this process had before Python ran."""
    return dict(entry.partition(b"=")[::2] for entry in read_kernel_file("/proc/self/environ").split(b"\0"))


def usable_cpus() -> int:
    return min([len(os.sched_getaffinity(0)), *cpu_quotas()])


def usable_memory() -> int:
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *memory_limits()])


def cpu_quotas(membership: str = _MEMBERSHIP, mount: str = _MOUNT) -> Iterator[int]:
    """Yields the limits, in whole cores, of this process's control group and those above it."""
    for limit in _limits("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"], membership, mount):
        if len(limit) == 2:
            yield max(1, -(-int(limit[0]) // int(limit[1])))


def memory_limits(membership: str = _MEMBERSHIP, mount: str = _MOUNT) -> Iterator[int]:
    return (int(limit[0]) for limit in _limits("memory", ["memory.limit_in_bytes"], membership, mount))


def _limits(controller: str, files_of_v1: list[str], membership: str, mount: str) -> Iterator[list[bytes]]:
    """Yields the words of a controller's limit, for each control group above this process that has one."""
    for line in os.fsdecode(read_kernel_file(membership)).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        # A container sees only the lower end of the path, at the mount point; so try every level.
        parts = [part for part in group.split("/") if part]
        for depth in range(len(parts) + 1):
            folder = os.path.join(mount, controllers and controller, *parts[:depth])
            files = files_of_v1 if controllers else [f"{controller}.max"]
            limit = [word for file in files for word in read_kernel_file(f"{folder}/{file}").split()]
            if limit and limit[0].isdigit():
                yield limit


def _all_processes() -> Iterator[tuple[int, bytes, int]]:
    for name in os.listdir("/proc"):
        if name.isdigit() and (fields := _stat(int(name))):
            yield int(name), fields[0], int(fields[1])


def _stat(pid: int) -> list[bytes]:
    return read_kernel_file(f"/proc/{pid}/stat").rpartition(b")")[2].split(None, 2)


def _all_of_stat(pid: int) -> list[bytes]:
    return read_kernel_file(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def _has_other_threads(pid: int) -> bool:
    """Says whether a process has several threads. It shows as a zombie once its main thread has left."""
    with contextlib.suppress(OSError):
        return len(os.listdir(f"/proc/{pid}/task")) > 1
    return False


def read_kernel_file(path: str) -> bytes:
    """Returns a file of /proc or /sys, or nothing if it has gone or may not be read."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""
