"""A process that an adapter has started, which may outlive the attempt that started it."""

import contextlib
import math
import os
import select
import signal
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from msgspec import Struct

from covey.judge.evidence import CheckFinding
from covey.model.command import Command
from covey.model.found_test import Outcome
from covey.model.task import Task
from covey.model.text import duration
from covey.model.verdict import Verdict
from covey.protocol.slot import SlotConfig
from covey.slot.capture import OutputCapture
from covey.slot.inbox import SlotInbox
from covey.slot.monitor import OutputSink, TaskMonitor
from covey.slot.spawn import CannotStart, spawn
from covey.system.fs import try_lock
from covey.system.processes import new_mark, send_signal, spare

if TYPE_CHECKING:
    from covey.observing.observer import Observer
    from covey.slot.sandboxed import SandboxedProcess

_DETACH_SECONDS = 0.1  # for a daemon to fork for the last time
_MIN_CLEANUP_SECONDS = 5.0
_CONDITION_INTERVAL = 0.5  # a condition may depend on the time


class TimeLimit(Struct):
    """When the current test's time is up, by the inbox's clock, and how much time that is."""

    deadline: float = math.inf
    seconds: float = math.inf


@contextlib.contextmanager
def pinned(number: int, run_folder: bytes, locks: contextlib.ExitStack) -> Iterator[None]:
    """Pins a process that starts within to so many cores, which are others than other slots' while `locks` is open."""
    if not (number and hasattr(os, "sched_setaffinity")):
        yield
        return
    allowed = sorted(os.sched_getaffinity(0))
    chosen: list[int] = []
    for core in allowed:
        if len(chosen) < number and try_lock(locks.enter_context(open(b"%s/core-%d" % (run_folder, core), "ab"))):  # noqa: SIM115
            chosen.append(core)
    taken = [core for core in allowed if core not in chosen]  # with more slots than cores, some must be shared
    os.sched_setaffinity(0, [*chosen, *taken][:number])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


class _CallbackSink(Struct):
    """An OutputSink that passes each chunk on."""

    on_data: Callable[[bytes], None]
    problem: str = ""

    def add(self, chunk: bytes) -> None:
        self.on_data(chunk)


class RunnerProcess(TaskMonitor):
    """The implementation of `runners.Process`."""

    def __init__(
        self,
        task: Task,
        command: Command,
        config: SlotConfig,
        inbox: SlotInbox,
        limit: TimeLimit,
        *,
        on_output: Callable[[bytes], None] | None,
        on_stdout: Callable[[bytes], None] | None,
        may_leave_processes: bool,
        linger: float,
        timeout_signal: tuple[int, float] | None,
        is_interrupted_first: bool,
        observer: "Observer | None",
        sandboxed: "SandboxedProcess | None",
    ) -> None:
        """Starts the command with only its own `env`, or raises CannotStart."""
        self._sandboxed = sandboxed
        self.has_ended = False
        self.exit_status: int | None = None
        self.signal: int | None = None
        self.stopped: Outcome | None = None
        self._limit = limit
        self._linger = linger
        self._timeout_signal = timeout_signal
        self._is_interrupted_first = is_interrupted_first
        self.capture = OutputCapture()
        self._mark = new_mark() if may_leave_processes else ""
        if self._mark:
            command.env = {**command.env, self._mark.encode(): b"1"}
        err_reader, err_writer = os.pipe()
        out_reader, out_writer = os.pipe() if on_stdout else (err_reader, err_writer)
        self._fds = {err_reader, err_writer, out_reader, out_writer}
        pipes: dict[int, OutputSink] = {err_reader: _CallbackSink(on_output or self._add_output)}
        if on_stdout:
            pipes[out_reader] = _CallbackSink(on_stdout)
        try:
            pid = spawn(command, config, out_writer, err_writer, observer, sandboxed)
        except BaseException:
            self._close()
            raise
        super().__init__(task, pid, pipes, inbox, proxy=None, sandboxed=sandboxed)
        for fd in pipes:
            inbox.poller.register(fd, select.POLLIN)

    def watch(self, fd: int, on_data: Callable[[bytes], None]) -> None:
        self._pipes[fd] = _CallbackSink(on_data)
        self._inbox.poller.register(fd, select.POLLIN)

    def take_output(self) -> bytes:
        if not self.has_ended:
            self._drain_pipes()
        output, self.capture = self.capture, OutputCapture()
        return output.kept()

    def wait(self, until: Callable[[], object] = bool) -> None:
        inbox = self._inbox
        while not self.has_ended and (inbox.paused_at or not until()):
            if self.tree.wait_status is not None:
                self._finish()
            elif inbox.cancel:
                if self._is_interrupted_first and not inbox.cancel.at_once:
                    self._follow_pause()
                    send_signal([-self.tree.pid], signal.SIGINT)
                    self._wait_until_gone(max(self._task.grace, _MIN_CLEANUP_SECONDS))
                self._interrupt(Verdict.CANCELLED, inbox.cancel.reason)
            elif inbox.clock() >= self._limit.deadline:
                if self._timeout_signal:
                    number, grace = self._timeout_signal
                    self.tree.signal_command(number)
                    self._wait_until_gone(grace)
                self._interrupt(Verdict.TIMEOUT, f"still running after {duration(self._limit.seconds)}")
            else:
                self._poll(min(self._limit.deadline, inbox.clock() + _CONDITION_INTERVAL))
        self._follow_pause()

    def kill(self) -> None:
        if not self.has_ended:
            self._interrupt(Verdict.ERROR, "covey has ended the runner")

    def _add_output(self, chunk: bytes) -> None:
        self.capture.add(chunk)

    def _interrupt(self, verdict: Verdict, reason: str) -> None:
        self.interrupted = CheckFinding(verdict, reason)
        self._stop()
        self._finish()

    def _finish(self) -> None:
        tree = self.tree
        if tree.wait_status and not self.interrupted:
            self._wait_for_stop(tree.wait_status)
        if not self.interrupted and not self._is_gone():
            if not self._mark:
                self._wait_until_gone(self._linger)
                self._stop_leftovers()
            elif not self._wait_until_gone(_DETACH_SECONDS):
                spare(tree, self._mark)
                self.notes.append("what it left running stays until its clean-up, or the end of the run")
        self._drain_pipes()
        for fd in self._pipes:
            self._inbox.poller.unregister(fd)
        self.has_ended = True
        try:
            ending = self.ending()
        except CannotStart as error:
            self.interrupted = CheckFinding(Verdict.ERROR, str(error))
        self._close()
        if self.interrupted:
            self.stopped = Outcome(self.interrupted.verdict, self.interrupted.reason)
        else:
            self.exit_status, self.signal = ending

    def _close(self) -> None:
        for fd in self._fds:
            os.close(fd)
        if self._sandboxed:
            self._sandboxed.close()
