"""Follows a task's processes from their start until the last is gone."""

import math
import os
import select
from collections.abc import Callable

from msgspec import Struct

from covey.judge.evidence import Finding
from covey.model.task import Task
from covey.model.text import count, duration
from covey.model.verdict import Verdict
from covey.slot.capture import OutputCapture
from covey.slot.inbox import Inbox
from covey.system.host import native
from covey.system.processes import ProcessTree
from covey.system.signals import STOP_SIGNALS

LINGER = 0.1
"""How long a process that outlives the task's first may take to end by itself, as a filter does."""
KILL_WAIT = 5.0
_AFTER_DONE = 0.3
_STOP_FOLLOWS_WITHIN = 0.5
_ROUND_TRIP = 1.0
_STEP = 0.02
_LONGEST_POLL = 3600.0
_CHUNK = 65536
_MAX_IN_A_PIPE = 1 << 20


class ProxyControl(Struct):
    """For a process that stands for one on a device."""

    is_done: Callable[[], bool]
    """Tells from the output that it has done its work, though it may never end."""
    ask_to_end: Callable[[], None] | None
    """In place of TERM, which would cut off what the device's process says in its grace."""


class TaskMonitor:
    __slots__ = ("_frozen", "_inbox", "_pipes", "_proxy", "_recording", "_task", "interrupted", "notes", "tree")

    def __init__(
        self, task: Task, pid: int, pipes: dict[int, OutputCapture], inbox: Inbox, proxy: ProxyControl | None
    ) -> None:
        self._proxy = proxy
        self.tree = ProcessTree(pid)
        self.interrupted: Finding | None = None
        self.notes: list[str] = []
        self._task = task
        self._pipes = pipes
        self._inbox = inbox
        self._frozen = False
        self._recording = True

    def run(self, started: float, min_seconds: float) -> float:
        """Returns the seconds until the first process ended or, if it was stopped, until all had.

        For its first `min_seconds`, only a cancel that is `at_once` stops it.
        """
        inbox = self._inbox
        tree = self.tree
        for fd in self._pipes:
            inbox.poller.register(fd, select.POLLIN)
        deadline = started + (self._task.timeout or math.inf)
        while tree.wait_status is None and not self.interrupted:
            if inbox.lined_up and inbox.clock() >= started + inbox.patience:
                inbox.give_back()
            if not inbox.cancel:
                self._listen(min(deadline, started + inbox.patience) if inbox.lined_up else deadline)
            if inbox.cancel and min_seconds and self._ends_by_itself(started + min_seconds):
                break
            if inbox.cancel:
                self.interrupted = Finding(Verdict.CANCELLED, inbox.cancel.reason)
            elif self._proxy and self._proxy.is_done():
                if not self._wait_until_gone(_AFTER_DONE):
                    self._read_what_is_there()
                    self._recording = False
                    self._stop()
                    tree.wait_status = 0
            elif tree.wait_status is None and inbox.clock() >= deadline:
                self.interrupted = Finding(Verdict.TIMEOUT, f"still running after {duration(deadline - started)}")
        if self.interrupted:
            self._stop()
        seconds = inbox.clock() - started
        if tree.wait_status and not self.interrupted:
            self._wait_for_stop(tree.wait_status)
        if not self.interrupted and not tree.is_gone():
            self._stop_leftovers()
        self._read_what_is_there()  # and no more: a stranger may hold a pipe and write for ever
        for fd in self._pipes:
            inbox.poller.unregister(fd)
        return seconds

    def _ends_by_itself(self, deadline: float) -> bool:
        inbox = self._inbox
        while self.tree.wait_status is None and inbox.clock() < deadline:
            if inbox.cancel and inbox.cancel.at_once:
                break
            self._listen(deadline)
        return self.tree.wait_status is not None

    def _wait_for_stop(self, wait_status: int) -> None:
        """A signal to a whole job may reach a task before it reaches covey. What came of it is no result."""
        code = os.waitstatus_to_exitcode(wait_status)
        if (-code if code < 0 else code - 128) not in STOP_SIGNALS:
            return
        inbox = self._inbox
        inbox.give_back()
        deadline = inbox.clock() + _STOP_FOLLOWS_WITHIN
        while not inbox.cancel and inbox.clock() < deadline:
            self._listen(deadline)
        # A member's cancel may come of its own death, through the others. Its gang can tell.
        if inbox.cancel and not self._task.is_member:
            self.interrupted = Finding(Verdict.CANCELLED, inbox.cancel.reason)
            self._stop()

    def _listen(self, deadline: float) -> None:
        inbox = self._inbox
        if self._frozen != (inbox.paused_at is not None):
            self._frozen = not self._frozen
            self.tree.freeze() if self._frozen else self.tree.thaw()
        wait = None
        if deadline != math.inf and not self._frozen:
            wait = min(max(deadline - inbox.clock(), 0), _LONGEST_POLL) * 1000
        for fd, _ in inbox.poller.poll(wait):
            if fd in self._pipes:
                self._read(fd)
            else:
                inbox.attend(fd)
                self.tree.reap()

    def _read(self, fd: int) -> None:
        chunk = os.read(fd, _CHUNK)
        capture = self._pipes[fd]
        if self._recording:
            capture.add(chunk)
            if capture.problem and not self.interrupted:
                self.interrupted = Finding(Verdict.ERROR, capture.problem)

    def _read_what_is_there(self) -> None:
        for _ in range(_MAX_IN_A_PIPE // _CHUNK + 1):
            ready = [fd for fd, _ in self._inbox.poller.poll(0) if fd in self._pipes]
            if not ready:
                return
            for fd in ready:
                self._read(fd)

    def _wait_until_gone(self, seconds: float) -> bool:
        inbox = self._inbox
        inbox.give_back()
        deadline = inbox.clock() + seconds
        while not self.tree.is_gone():
            if inbox.clock() >= deadline or (inbox.cancel and inbox.cancel.at_once):
                return False
            self._listen(min(deadline, inbox.clock() + _STEP))
        return True

    def _stop(self) -> None:
        """TERM to all, the grace for all, then KILL until none is left."""
        inbox = self._inbox
        if not (inbox.cancel and inbox.cancel.at_once):
            grace = self._task.grace
            if self.interrupted and self._proxy and self._proxy.ask_to_end:
                self._proxy.ask_to_end()
                grace += _ROUND_TRIP
            else:
                self.tree.terminate()
                self._frozen = False
            if self._wait_until_gone(grace):
                return
        deadline = inbox.clock() + KILL_WAIT
        while not self.tree.is_gone():
            if inbox.clock() > deadline:
                self.notes.append(f"could not kill {_describe(self.tree.abandon())}")
                return
            self.tree.kill()
            self._listen(inbox.clock() + _STEP)

    def _stop_leftovers(self) -> None:
        if self._wait_until_gone(LINGER):
            return
        if leftovers := self.tree.members():
            self.notes.append(f"killed {_describe(leftovers)} that it left running")
        self._read_what_is_there()
        self._recording = False  # what they say about being killed is not the task's output
        self._stop()


def _describe(pids: list[int]) -> str:
    names = sorted({native.name_of(pid) or "?" for pid in pids})
    return f"{count(len(pids), 'process', 'processes')} ({', '.join(names[:5])})"
