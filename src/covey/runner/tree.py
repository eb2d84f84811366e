"""The processes of one attempt: the first, and all that come of it wherever they go."""

import os
import resource
import signal
import time
from collections.abc import Collection

from covey.runner.system import system

_FREEZE_WAIT = 0.1
_MEMORY_NOISE = 2 << 20

_unkillable: set[int] = set()
"""Left by earlier tasks of this slot, and not to be blamed on later ones."""


class Tree:
    """Valid in a slot, which runs one task at a time: so every descendant of ours is the task's."""

    __slots__ = ("_childless", "_frozen", "_largest", "cpu_seconds", "pid", "wait_status")

    def __init__(self, pid: int) -> None:
        system.note_session(pid)
        self.pid = pid
        self.wait_status: int | None = None
        self.cpu_seconds = 0.0
        self._largest = 0
        self._childless = False
        self._frozen: list[int] = []

    def reap(self) -> None:
        try:
            while (child := os.wait4(-1, os.WNOHANG))[0]:
                pid, status, usage = child
                if pid in _unkillable:
                    _unkillable.remove(pid)
                    continue
                self.cpu_seconds += usage.ru_utime + usage.ru_stime
                self._largest = max(self._largest, usage.ru_maxrss)
                if pid == self.pid and self.wait_status is None:
                    self.wait_status = status
        except ChildProcessError:
            self._childless = True

    def members(self) -> list[int]:
        if self._childless and system.ORPHANS_COME_HOME:
            return []
        return [pid for pid in system.descendants(self.pid) if pid not in _unkillable]

    def is_gone(self) -> bool:
        self.reap()
        # A scan can miss a process that forks and leaves meanwhile; having no child at all is proof.
        if system.ORPHANS_COME_HOME and not _unkillable:
            return self._childless
        return (self.wait_status is not None or self.pid in _unkillable) and not self.members()

    def terminate(self) -> None:
        members = self.members()
        send(members, signal.SIGTERM)
        send(members[::-1], signal.SIGCONT)
        self._frozen = []

    def kill(self) -> None:
        if self.wait_status is None:  # until then the group's number cannot be another's
            send([-self.pid], signal.SIGKILL)
        send(self.members(), signal.SIGKILL)

    def abandon(self) -> list[int]:
        members = self.members()
        _unkillable.update(members)
        return members

    def freeze(self) -> None:
        """Parents first, so that a shell with job control never sees its job stop."""
        seen: set[int] = set()
        deadline = time.monotonic() + _FREEZE_WAIT
        while fresh := [pid for pid in self.members() if pid not in seen]:
            seen.update(fresh)
            for pid in fresh:
                if not system.is_stopped(pid) and send([pid], signal.SIGSTOP):
                    self._frozen.append(pid)
                    while not system.is_stopped(pid) and time.monotonic() < deadline:
                        time.sleep(0.0005)

    def thaw(self) -> None:
        alive = set(self.members())
        send([pid for pid in reversed(self._frozen) if pid in alive], signal.SIGCONT)
        self._frozen = []

    def peak_memory(self) -> int | None:
        """A child starts with its parent's figure, so one that is not clearly above ours is unknown."""
        own = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * system.MAXRSS_UNIT
        largest = self._largest * system.MAXRSS_UNIT
        return largest if largest > own + _MEMORY_NOISE else None


def send(pids: Collection[int], number: int) -> bool:
    """Whether all got the signal."""
    reached = 0
    for pid in pids:
        try:
            os.kill(pid, number)
            reached += 1
        except (ProcessLookupError, PermissionError):
            continue
    return reached == len(pids)
