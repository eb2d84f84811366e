"""The functions of `linux.py` for systems without subreapers, such as macOS.

A process counts as a task's if it is in the task's session, has the slot's variable, or descends from one that does.
"""

import contextlib
import mmap
import os
import re
import sys
from collections.abc import Mapping, Sequence

import psutil

MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024
ADOPTS_ORPHANS = False
SENT_SOCKETS_SURVIVE = False

_MAX_PIDS = 1 << 22
_LOADER_VARIABLE = re.compile(rb"DYLD_\w+|LD_LIBRARY_PATH")

_sessions = memoryview(mmap.mmap(-1, 4 * _MAX_PIDS)).cast("i")
"""The session of each slot's task, by the slot's process id. The fork server and its slots share this memory.

The slot's variable is not enough, since macOS hides the variables of its own programs, such as /bin/sleep.
"""

_unrelated: set[int] = set()
"""The processes that were there before the current task. Each is looked at once."""


def _mark(slot: int) -> str:
    # In the name, not the value, so that a nested covey adds its mark and keeps ours.
    return f"COVEY_SLOT_{slot}"


def claim_descendants(name: str) -> dict[bytes, bytes]:
    _unrelated.update(psutil.pids())
    return {_mark(os.getpid()).encode(): b"1"}


def note_session(session: int) -> None:
    _sessions[os.getpid()] = session


def descendants(session: int | None) -> list[int]:
    pids = set(psutil.pids())
    _unrelated.intersection_update(pids)
    found = _process_family(pids - _unrelated, _mark(os.getpid()), session)
    if not found:
        _unrelated.update(pids)
        note_session(0)
    return found


def orphans(dead_slot: int, living_slots: set[int]) -> list[int]:
    found = _process_family(set(psutil.pids()) - _unrelated, _mark(dead_slot), _sessions[dead_slot] or None)
    if not found:
        _sessions[dead_slot] = 0
    return found


def _process_family(pids: set[int], mark: str, session: int | None) -> list[int]:
    """Returns those of `pids` that have the variable or are in the session, and their descendants."""
    parents: dict[int, int] = {}
    members = set()
    for pid in pids:
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if process.status() != psutil.STATUS_ZOMBIE:
                parents[pid] = process.ppid()
                if os.getsid(pid) == session or mark in process.environ():
                    members.add(pid)
    found = [pid for pid in members if parents[pid] not in members]
    for pid in found:
        found += [child for child, parent in parents.items() if parent == pid and child not in found]
    return found


def marked(variable: str, known: dict[int, str], session: int | None = None) -> dict[int, str]:
    found: dict[int, str] = {}
    living = [each.info for each in psutil.process_iter(["pid", "ppid", "create_time", "status", "environ"])]
    for facts in sorted(living, key=lambda facts: (facts["create_time"] or 0, facts["pid"])):
        pid = facts["pid"]
        started = str(facts["create_time"])
        is_known = known.get(pid) == started or facts["ppid"] in found or _is_in_session(pid, session)
        is_ours = is_known or variable in (facts["environ"] or ())
        if is_ours and facts["status"] != psutil.STATUS_ZOMBIE and pid != os.getpid():
            found[pid] = started
    return found


def _is_in_session(pid: int, session: int | None) -> bool:
    with contextlib.suppress(OSError):
        return session is not None and os.getsid(pid) == session
    return False


def start_time(pid: int) -> str:
    with contextlib.suppress(psutil.Error):
        return str(psutil.Process(pid).create_time())
    return ""


def has_one_thread() -> bool:
    return False  # on macOS a fork is unsafe once a system framework is loaded


def variables_lost_by_shell(environment: Mapping[bytes, bytes]) -> Sequence[bytes]:
    return [name + b"=" + value for name, value in environment.items() if _LOADER_VARIABLE.fullmatch(name)]


def is_stopped(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    return False


def name_of(pid: int) -> str:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).name()
    return ""


def starting_environment() -> dict[bytes, bytes]:
    return {os.fsencode(name): os.fsencode(value) for name, value in psutil.Process().environ().items()}


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_memory() -> int:
    return psutil.virtual_memory().total
