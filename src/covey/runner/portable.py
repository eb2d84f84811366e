"""The twin of `linux.py` for systems without subreapers, such as macOS.

A process counts as a task's if it is in the task's session, carries the slot's variable, or
descends from one that does.
"""

import contextlib
import os
import sys

import psutil

MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024
ORPHANS_COME_HOME = False

_strangers: set[int] = set()
"""Processes that were there before the current task. Each is looked at once."""


def _mark(slot: int) -> str:
    # In the name, not the value, so that a nested covey adds its mark and keeps ours.
    return f"COVEY_SLOT_{slot}"


def claim_descendants(name: str) -> dict[bytes, bytes]:
    _strangers.update(psutil.pids())
    return {_mark(os.getpid()).encode(): b"1"}


def descendants(session: int | None) -> list[int]:
    pids = set(psutil.pids())
    _strangers.intersection_update(pids)
    found = _family(pids - _strangers, _mark(os.getpid()), session)
    if not found:
        _strangers.update(pids)
    return found


def orphans(dead_slot: int, living_slots: set[int]) -> list[int]:
    return _family(set(psutil.pids()) - _strangers, _mark(dead_slot), None)


def _family(pids: set[int], mark: str, session: int | None) -> list[int]:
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


def marked(variable: str, known: dict[int, object]) -> dict[int, object]:
    found: dict[int, object] = {}
    living = [each.info for each in psutil.process_iter(["pid", "ppid", "create_time", "status", "environ"])]
    for facts in sorted(living, key=lambda facts: (facts["create_time"] or 0, facts["pid"])):
        pid, started = facts["pid"], facts["create_time"]
        is_ours = known.get(pid, "") == started or variable in (facts["environ"] or ()) or facts["ppid"] in found
        if is_ours and facts["status"] != psutil.STATUS_ZOMBIE and pid != os.getpid():
            found[pid] = started
    return found


def is_stopped(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    return False


def name_of(pid: int) -> str:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).name()
    return ""


def starting_environment() -> set[bytes]:
    return set(map(os.fsencode, psutil.Process().environ()))


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_memory() -> int:
    return psutil.virtual_memory().total
