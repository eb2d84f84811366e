"""Receives a slot's orders and signals, also while the slot is busy with a task."""

import contextlib
import os
import select
import signal
import socket
import time
from collections import deque
from collections.abc import Callable, Iterator

from msgspec import msgpack

from covey.model.text import signal_name
from covey.protocol.slot import (
    Answer,
    CancelTask,
    CheckpointCopied,
    ConfigureSlot,
    EndBatch,
    PauseTask,
    PeekTask,
    Question,
    QueuedOrder,
    SlotOrder,
    StartTask,
    TaskPeeked,
    TasksReturned,
)
from covey.system.ipc import Channel
from covey.system.processes import reap_spared
from covey.system.signals import STOP_SIGNALS, wakeup_pipe

_ALARM_INTERVAL = 0.05
_DECODER: msgpack.Decoder[SlotOrder] = msgpack.Decoder(SlotOrder)  # made by the fork server, once for all slots


class SlotInterrupted(BaseException):
    """Raised where a slot waits or judges, if the attempt is cancelled or its time for that is up."""


class SlotInbox:
    """A slot's connection and queue, and what has been ordered for its current task."""

    def __init__(self, connection: socket.socket) -> None:
        self.channel: Channel[SlotOrder] = Channel(connection, _DECODER)
        self.poller = select.poll()  # whoever adds descriptors passes the inbox's own to `handle_ready`
        self.cancel: CancelTask | None = None
        self.paused_at: float | None = None
        self.paused_seconds = 0.0
        self.prefetched: deque[QueuedOrder] = deque()
        self.prefetch_timeout = 0.0
        self.kept = 0  # how many of the first prefetched tasks cannot be returned, since a runner has them
        self.ended_batch = 0
        self.answer: Callable[[Question], Answer] | None = None  # set while an attempt runs
        self._for_kept: dict[str, CancelTask | PauseTask] = {}  # orders that wait until their task is the current one
        self._handlers: dict[int, Callable[[], None]] = {}
        self._slot = 0
        self._current: QueuedOrder | None = None
        self._deadline: float | None = None
        self._outlasts_cancel = False

        self._wakeup, _ = wakeup_pipe()
        signal.signal(signal.SIGCHLD, lambda *_: reap_spared())
        signal.signal(signal.SIGALRM, self._on_alarm)
        for number in STOP_SIGNALS:
            signal.signal(number, self._on_stop_signal)
        self.poller.register(self._wakeup, select.POLLIN)
        self.poller.register(self.channel.fd, select.POLLIN)

    def clock(self) -> float:
        """Returns a time in seconds that stands still while the task is paused."""
        return (self.paused_at or time.monotonic()) - self.paused_seconds

    def next_order(self) -> QueuedOrder | None:
        """Waits for work, or returns None once the worker is gone."""
        self.cancel = self.paused_at = self.answer = None
        self._current = self.prefetched.popleft() if self.prefetched else None
        self.kept = max(0, self.kept - 1)
        if self._for_kept and isinstance(self._current, StartTask):
            self._apply(self._for_kept.pop(self._current.task.id, None))
        while not (self._current or self.channel.closed):
            self._receive()
        return None if self.channel.closed else self._current

    def handle_ready(self, fd: int) -> None:
        """Reads from one of the inbox's own descriptors, which `poller` has found ready."""
        if fd == self._wakeup:
            os.read(fd, 4096)
            return
        if fd != self.channel.fd:
            if handler := self._handlers.get(fd):  # an earlier one of the same poll may have removed it
                handler()
            return
        self._receive()
        if self.channel.closed:
            self.poller.unregister(fd)
            self._set_cancel(CancelTask("", "covey is gone", at_once=True))

    def watch(self, fd: int, handler: Callable[[], None]) -> None:
        """Makes a descriptor one of the inbox's own, for which `handle_ready` calls the handler."""
        self._handlers[fd] = handler
        self.poller.register(fd, select.POLLIN)

    def unwatch(self, fd: int) -> None:
        del self._handlers[fd]
        self.poller.unregister(fd)

    def abort(self, reason: str) -> None:
        """Has the current task killed."""
        self._set_cancel(CancelTask("", reason, at_once=True))

    def is_cancelled(self) -> bool:
        """Reads the orders that have come, for work that does not poll, and says whether it is to end."""
        if not self.channel.closed and any(fd == self.channel.fd for fd, _ in self.poller.poll(0)):
            self.handle_ready(self.channel.fd)
        return bool(self.cancel)

    def return_prefetched(self) -> None:
        """Lets other slots have the tasks that are queued here."""
        returned = [self.prefetched.pop() for _ in range(len(self.prefetched) - self.kept)]
        if ids := [order.task.id for order in reversed(returned) if isinstance(order, StartTask)]:
            self.channel.send(TasksReturned(self._slot, ids))

    @contextlib.contextmanager
    def interruptible(self, seconds: float, outlasts_cancel: bool) -> Iterator[None]:
        """Goes on receiving during work that never polls, such as a backtracking regex.

        It raises SlotInterrupted when the time is up, or within 50 ms if the task is cancelled, even if it already was.
        With `outlasts_cancel`, only a cancel that is `at_once` does that.
        """
        self._outlasts_cancel = outlasts_cancel
        self._deadline = self.clock() + seconds
        signal.setitimer(signal.ITIMER_REAL, _ALARM_INTERVAL)
        try:
            yield
        finally:
            self._deadline = None
            signal.setitimer(signal.ITIMER_REAL, 0)

    def _receive(self) -> None:
        for order in self.channel.receive():
            if isinstance(order, ConfigureSlot):  # at once, since the next order may call for a reply
                self._slot = order.config.slot
                self.prefetch_timeout = order.config.prefetch_timeout
            if isinstance(order, QueuedOrder):
                if self._current:
                    self.prefetched.append(order)
                else:
                    self._current = order
                    self.cancel = None
                continue
            if isinstance(order, Question):
                self.channel.send(self._answer(order))
                continue
            if isinstance(order, EndBatch):
                self.ended_batch = order.batch
                continue
            self.return_prefetched()
            if not isinstance(order, CancelTask | PauseTask):
                continue
            # An order for any other task is late: that has ended, or was just returned.
            if isinstance(self._current, StartTask) and order.id == self._current.task.id:
                self._apply(order)
            elif self._has_queued(order.id) and not isinstance(self._for_kept.get(order.id), CancelTask):
                self._for_kept[order.id] = order

    def _answer(self, question: Question) -> Answer:
        if self.answer and isinstance(self._current, StartTask) and self._current.task.id == question.id:
            return self.answer(question)
        if isinstance(question, PeekTask):
            return TaskPeeked(self._slot, question.request)
        return CheckpointCopied(self._slot, question.id)

    def _has_queued(self, id: str) -> bool:
        return any(isinstance(order, StartTask) and order.task.id == id for order in self.prefetched)

    def _apply(self, order: CancelTask | PauseTask | None) -> None:
        if isinstance(order, CancelTask):
            self._set_cancel(order)
        elif order:
            self._set_paused(order.paused)

    def _set_cancel(self, order: CancelTask) -> None:
        self.cancel = order
        self._set_paused(False)

    def _set_paused(self, paused: bool) -> None:
        if paused:
            self.paused_at = self.paused_at or time.monotonic()
        elif self.paused_at:
            self.paused_seconds += time.monotonic() - self.paused_at
            self.paused_at = None

    def _on_stop_signal(self, number: int, _frame: object) -> None:
        # A batch system signals every process at once; what the task does then is no result.
        self.cancel = self.cancel or CancelTask("", f"stopped by {signal_name(number)}")

    def _on_alarm(self, _number: int, _frame: object) -> None:
        if self._deadline is None:
            return
        while ready := self.poller.poll(None if self.paused_at else 0):
            for fd, _ in ready:
                self.handle_ready(fd)
        self.return_prefetched()
        is_cancelled = self.cancel and (self.cancel.at_once or not self._outlasts_cancel)
        if is_cancelled or self.clock() > self._deadline:
            raise SlotInterrupted
        signal.setitimer(signal.ITIMER_REAL, _ALARM_INTERVAL)
