"""Finds, freezes and ends groups of processes: a subreaper's descendants, or those that carry a mark."""

import contextlib
import os
import resource
import signal
import time
from collections.abc import Callable, Collection
from typing import Protocol

from covey.system.host import native

_KILL_WAIT = 5.0
_FREEZE_WAIT = 0.1
_MEMORY_NOISE = 2 << 20

_own_peak = 0
"""This process's peak memory when it last looked. It only grows, so a small task needs no further look."""
_unkillable: set[int] = set()
"""Processes that earlier tasks of this slot have left, and that must not be blamed on later ones."""
_spared: dict[str, dict[int, str]] = {}
"""By their mark, the processes that earlier tasks of this slot were allowed to leave, each with its start time."""


class ProcessSet(Protocol):
    """Processes that can be found again and killed."""

    def kill(self) -> None: ...

    def is_gone(self) -> bool: ...


class ProcessTree:
    """A process and all that descend from it. The caller runs one at a time, so all its descendants count."""

    __slots__ = ("_childless", "_frozen", "_helpers", "_max_rss", "cpu_seconds", "pid", "wait_status")

    def __init__(self, pid: int, helpers: Callable[[int], Collection[int]] | None = None) -> None:
        """Given the first process, `helpers` returns those that only wait for the command, as a sandbox's do."""
        native.note_session(pid)
        self._helpers = helpers
        self.pid = pid
        self.wait_status: int | None = None
        self.cpu_seconds = 0.0
        self._max_rss = 0
        self._childless = False
        self._frozen: list[int] = []

    def reap(self) -> None:
        """Collects the children that have ended, with their use of CPU and memory."""
        try:
            while (child := os.wait4(-1, os.WNOHANG))[0]:
                pid, status, usage = child
                if pid in _unkillable:
                    _unkillable.remove(pid)
                    continue
                self.cpu_seconds += usage.ru_utime + usage.ru_stime
                self._max_rss = max(self._max_rss, usage.ru_maxrss)
                if pid == self.pid and self.wait_status is None:
                    self.wait_status = status
        except ChildProcessError:
            self._childless = True
            if native.ADOPTS_ORPHANS:
                _spared.clear()

    def members(self) -> list[int]:
        if self._childless and native.ADOPTS_ORPHANS:
            return []
        found = native.descendants(self.pid)
        spared = _find_spared()  # second, so that it has whatever they have started meanwhile
        return [pid for pid in found if pid not in _unkillable and pid not in spared]

    def own_members(self) -> list[int]:
        """Returns the members other than the helpers, parents first."""
        members = self.members()
        helpers = self._helpers(self.pid) if self._helpers else ()
        return [pid for pid in members if pid not in helpers]

    def signal_command(self, number: int) -> None:
        """Signals the command's first process."""
        send_signal(self.own_members()[:1] if self._helpers else [self.pid], number)

    def is_gone(self) -> bool:
        if not self._childless:
            self.reap()
        # A scan can miss a process that forks and leaves meanwhile; having no child at all is proof.
        if native.ADOPTS_ORPHANS and (self._childless or not (_unkillable or _spared)):
            return self._childless
        return (self.wait_status is not None or self.pid in _unkillable) and not self.members()

    def terminate(self) -> None:
        members = self.members()
        send_signal(self.own_members() if self._helpers else members, signal.SIGTERM)
        send_signal(members[::-1], signal.SIGCONT)
        self._frozen = []

    def kill(self) -> None:
        if self.wait_status is None:  # until then the group's number cannot be another's
            send_signal([-self.pid], signal.SIGKILL)
        send_signal(self.members(), signal.SIGKILL)

    def abandon(self) -> list[int]:
        """Gives up on the processes that cannot be killed, and returns them."""
        members = self.members()
        _unkillable.update(members)
        return members

    def freeze(self) -> None:
        """Stops every process, parents first, so that a shell with job control never sees its job stop."""
        seen: set[int] = set()
        deadline = time.monotonic() + _FREEZE_WAIT
        while fresh := [pid for pid in self.members() if pid not in seen]:
            seen.update(fresh)
            for pid in fresh:
                if not native.is_stopped(pid) and send_signal([pid], signal.SIGSTOP):
                    self._frozen.append(pid)
                    while not native.is_stopped(pid) and time.monotonic() < deadline:
                        time.sleep(0.0005)

    def thaw(self) -> None:
        alive = set(self.members())
        send_signal([pid for pid in reversed(self._frozen) if pid in alive], signal.SIGCONT)
        self._frozen = []

    def peak_memory(self) -> int | None:
        """Returns the largest process's peak, if it is clearly above ours, with which a child starts."""
        global _own_peak
        largest = self._max_rss * native.MAXRSS_UNIT
        if largest > _own_peak + _MEMORY_NOISE:
            _own_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * native.MAXRSS_UNIT
        return largest if largest > _own_peak + _MEMORY_NOISE else None


def send_signal(pids: Collection[int], number: int) -> bool:
    """Sends a signal to each process, and says whether all got it."""
    reached = 0
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)
            reached += 1
    return reached == len(pids)


def kill_until_gone(
    processes: ProcessSet, wait: Callable[[float], object] = time.sleep, clock: Callable[[], float] = time.monotonic
) -> bool:
    """Sends KILL again and again, since the processes may be forking. Returns False if some will not go."""
    deadline = clock() + _KILL_WAIT
    while not processes.is_gone():
        if clock() > deadline:
            return False
        processes.kill()
        wait(0.005)
    return True


def new_mark() -> str:
    """Returns the name of a variable that marks processes. With names that differ, a process can have several."""
    return f"COVEY_MARK_{os.urandom(8).hex()}"


def spare(tree: ProcessTree, mark: str) -> None:
    """Takes a tree's processes, and all with their mark, out of every ProcessTree until `end_spared`."""
    _spared[mark] = {pid: native.start_time(pid) for pid in tree.members()}


def reap_spared() -> None:
    """Collects the spared processes that have ended, so that whoever has stopped one sees it go."""
    for known in list(_spared.values()):
        for pid in list(known):
            with contextlib.suppress(ChildProcessError):
                if os.waitpid(pid, os.WNOHANG)[0]:
                    known.pop(pid, None)


def end_spared(grace: float) -> None:
    while _spared:
        mark, known = _spared.popitem()
        end_marked(mark, grace, known=known)


def _find_spared() -> set[int]:
    for mark, known in list(_spared.items()):
        _spared[mark] = native.marked(mark, known)
        if not _spared[mark]:
            del _spared[mark]
    return {pid for known in _spared.values() for pid in known}


def end_marked(mark: str, grace: float, leader: int | None = None, known: dict[int, str] | None = None) -> None:
    """Ends the processes that have the variable or are `known`, the session of a `leader`, and their descendants."""
    processes = _MarkedProcesses(mark, leader, known or {})
    if grace:
        processes.terminate()
        deadline = time.monotonic() + grace
        while not processes.is_gone() and time.monotonic() < deadline:
            time.sleep(0.01)
    if kill_until_gone(processes) and leader:
        send_signal([-leader], signal.SIGKILL)


class _MarkedProcesses:
    """Processes that are found by a variable, for a caller that is not their subreaper."""

    def __init__(self, mark: str, leader: int | None, known: dict[int, str]) -> None:
        self._mark = mark
        self._leader = leader
        self._known = known

    def terminate(self) -> None:
        self._scan()
        targets = [-self._leader] if self._leader else []
        targets += [pid for pid in self._known if _group_of(pid) != self._leader]
        send_signal(targets, signal.SIGTERM)
        send_signal(targets, signal.SIGCONT)

    def kill(self) -> None:
        send_signal(self._known, signal.SIGKILL)

    def is_gone(self) -> bool:
        self._scan()
        if not self._known:
            time.sleep(0.005)  # one that is just calling exec shows no variables
            self._scan()
        return not self._known

    def _scan(self) -> None:
        self._known = native.marked(self._mark, self._known, self._leader)


def _group_of(pid: int) -> int:
    with contextlib.suppress(OSError):
        return os.getpgid(pid)
    return 0
