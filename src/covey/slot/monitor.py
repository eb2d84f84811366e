"""Follows a task's processes from their start until the last is gone, reading their output meanwhile."""

import contextlib
import math
import os
import select
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Protocol

from msgspec import Struct

from covey.judge.evidence import CheckFinding
from covey.model.failure import EXCEEDED_MEMORY
from covey.model.task import Task
from covey.model.text import count, duration, size
from covey.model.verdict import Verdict
from covey.slot.inbox import SlotInbox
from covey.slot.spawn import CannotStart
from covey.system.host import native
from covey.system.processes import ProcessTree, kill_until_gone
from covey.system.signals import STOP_SIGNALS

if TYPE_CHECKING:
    from covey.slot.sandboxed import SandboxedProcess

_LINGER = 0.1
"""How long a process that outlives the task's first may take to end by itself, as a filter does."""
_AFTER_DONE_SECONDS = 0.3
_STOP_FOLLOWS_WITHIN = 0.5
_ROUND_TRIP = 1.0
_POLL_INTERVAL = 0.02
_MEMORY_INTERVAL = 0.05
_MAX_POLL_SECONDS = 3600.0
_COMPLAINT_BYTES = 8192
_CHUNK = 65536
_MAX_PIPE_BYTES = 1 << 20


class OutputSink(Protocol):
    """What takes the output of a pipe, such as an OutputCapture."""

    problem: str

    def add(self, chunk: bytes, /) -> None: ...


class ProxyControl(Struct):
    """How to deal with a process on the host that stands for one on a device."""

    is_done: Callable[[], bool]
    """Says from the output whether it has done its work, since it may never end by itself."""
    ask_to_end: Callable[[], None] | None
    """Is called in place of TERM, which would cut off what the device's process prints in its grace."""


class TaskMonitor:
    """The event loop of one attempt, which applies its timeout, pauses and cancels."""

    __slots__ = (
        *("_frozen", "_inbox", "_output_end", "_pipes", "_proxy", "_recording", "_sandboxed", "_task"),
        *("interrupted", "notes", "tree"),
    )

    def __init__(
        self,
        task: Task,
        pid: int,
        pipes: dict[int, OutputSink],
        inbox: SlotInbox,
        proxy: ProxyControl | None,
        sandboxed: "SandboxedProcess | None",
    ) -> None:
        self._proxy = proxy
        self._sandboxed = sandboxed
        self._output_end = b""
        self.tree = ProcessTree(pid, sandboxed.helpers if sandboxed else None)
        self.interrupted: CheckFinding | None = None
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
            if inbox.prefetched and inbox.clock() >= started + inbox.prefetch_timeout:
                inbox.return_prefetched()
            if not inbox.cancel:
                self._poll(min(deadline, started + inbox.prefetch_timeout) if inbox.prefetched else deadline)
            if inbox.cancel and min_seconds and self._ends_by_itself(started + min_seconds):
                break
            if inbox.cancel:
                self.interrupted = CheckFinding(Verdict.CANCELLED, inbox.cancel.reason)
            elif self._proxy and self._proxy.is_done():
                if not self._wait_until_gone(_AFTER_DONE_SECONDS):
                    self._drain_pipes()
                    self._recording = False
                    self._stop()
                    tree.wait_status = 0
            elif tree.wait_status is None and inbox.clock() >= deadline:
                self.interrupted = CheckFinding(Verdict.TIMEOUT, f"still running after {duration(deadline - started)}")
        if self.interrupted:
            self._stop()
        seconds = inbox.clock() - started
        if tree.wait_status and not self.interrupted:
            self._wait_for_stop(tree.wait_status)
        if not self.interrupted and not self._is_gone():
            self._stop_leftovers()
        self._drain_pipes()  # and no more: an unrelated process may hold a pipe and write for ever
        for fd in self._pipes:
            inbox.poller.unregister(fd)
        return seconds

    def ending(self) -> tuple[int | None, int | None]:
        """Returns the exit status or the signal, once all has ended. Raises CannotStart if a sandbox ran nothing."""
        status = self.tree.wait_status
        code = None if status is None else os.waitstatus_to_exitcode(status)
        if sandboxed := self._sandboxed:
            self._check_memory(has_ended=True)
            if code and code > 0 and not self.interrupted:
                if failure := sandboxed.start_failure(self._output_end):
                    raise CannotStart(*failure)
                is_script = self._task.command.is_shell and not self._task.runner  # the judge knows a shell's ways
                if not is_script and (number := sandboxed.signal_in(code)):
                    return None, number
        return (None, -code) if code and code < 0 else (code, None)

    def _is_gone(self) -> bool:
        """Says whether all processes have ended. A sandbox's process 1 takes a moment longer than its last child."""
        deadline = self._inbox.clock() + _LINGER if self._sandboxed else 0
        while not self.tree.is_gone():
            if self._inbox.clock() >= deadline:
                return False
            self._poll(deadline)
        return True

    def _check_memory(self, has_ended: bool = False) -> None:
        if self._sandboxed and self._sandboxed.is_over_limit(self.tree, has_ended):
            reason = f"exceeded its `memory` of {size(self._sandboxed.memory)}"
            self.interrupted = self.interrupted or CheckFinding(Verdict.FAIL, reason, kind=EXCEEDED_MEMORY)
            kill_until_gone(self.tree)

    @contextlib.contextmanager
    def holding_still(self) -> Iterator[None]:
        """Freezes the task's processes for a moment."""
        self.tree.freeze()
        try:
            yield
        finally:
            if not self._frozen:
                self.tree.thaw()

    def _ends_by_itself(self, deadline: float) -> bool:
        inbox = self._inbox
        while self.tree.wait_status is None and inbox.clock() < deadline:
            if inbox.cancel and inbox.cancel.at_once:
                break
            self._poll(deadline)
        return self.tree.wait_status is not None

    def _wait_for_stop(self, wait_status: int) -> None:
        """Waits a moment for a cancel if a stop signal killed the task, since it may reach covey later."""
        code = os.waitstatus_to_exitcode(wait_status)
        if (-code if code < 0 else code - 128) not in STOP_SIGNALS:
            return
        inbox = self._inbox
        inbox.return_prefetched()
        deadline = inbox.clock() + _STOP_FOLLOWS_WITHIN
        while not inbox.cancel and inbox.clock() < deadline:
            self._poll(deadline)
        # A member's cancel may come of its own death, through the others. Its gang can tell.
        if inbox.cancel and not self._task.is_member:
            self.interrupted = CheckFinding(Verdict.CANCELLED, inbox.cancel.reason)
            self._stop()

    def _follow_pause(self) -> None:
        if self._frozen != (self._inbox.paused_at is not None):
            self._frozen = not self._frozen
            if self._frozen:
                self.tree.freeze()
            else:
                self.tree.thaw()

    def _poll(self, deadline: float) -> None:
        """Freezes or thaws the task as ordered, and handles what comes in until the first event or the deadline."""
        inbox = self._inbox
        self._follow_pause()
        wait = None
        is_limited = self._sandboxed and self._sandboxed.memory
        if is_limited:
            deadline = min(deadline, inbox.clock() + _MEMORY_INTERVAL)
        if deadline != math.inf and not self._frozen:
            wait = min(max(deadline - inbox.clock(), 0), _MAX_POLL_SECONDS) * 1000
        for fd, _ in inbox.poller.poll(wait):
            if fd in self._pipes:
                self._read(fd)
            else:
                inbox.handle_ready(fd)
                self.tree.reap()
        if is_limited:
            self._check_memory()

    def _read(self, fd: int) -> None:
        chunk = os.read(fd, _CHUNK)
        if self._sandboxed:  # bubblewrap writes its one line of complaint in pieces
            self._output_end = (self._output_end + chunk[-_COMPLAINT_BYTES:])[-_COMPLAINT_BYTES:]
        capture = self._pipes[fd]
        if self._recording:
            capture.add(chunk)
            if capture.problem and not self.interrupted:
                self.interrupted = CheckFinding(Verdict.ERROR, capture.problem)

    def _drain_pipes(self) -> None:
        for _ in range(_MAX_PIPE_BYTES // _CHUNK + 1):
            ready = [fd for fd, _ in self._inbox.poller.poll(0) if fd in self._pipes]
            if not ready:
                return
            for fd in ready:
                self._read(fd)

    def _wait_until_gone(self, seconds: float) -> bool:
        inbox = self._inbox
        inbox.return_prefetched()
        deadline = inbox.clock() + seconds
        while not self.tree.is_gone():
            if inbox.clock() >= deadline or (inbox.cancel and inbox.cancel.at_once):
                return False
            self._poll(min(deadline, inbox.clock() + _POLL_INTERVAL))
        return True

    def _stop(self) -> None:
        """Sends TERM to all processes, waits for the grace, and then sends KILL until none is left."""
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
        if not kill_until_gone(self.tree, lambda seconds: self._poll(inbox.clock() + seconds), inbox.clock):
            self.notes.append(f"could not kill {_describe(self.tree.abandon())}")

    def _stop_leftovers(self) -> None:
        if self._wait_until_gone(_LINGER):
            return
        if leftovers := self.tree.own_members():
            self.notes.append(f"killed {_describe(leftovers)} that it left running")
        self._drain_pipes()
        self._recording = False  # what they say about being killed is not the task's output
        self._stop()


def _describe(pids: list[int]) -> str:
    names = sorted({native.name_of(pid) or "?" for pid in pids})
    return f"{count(len(pids), 'process', 'processes')} ({', '.join(names[:5])})"
