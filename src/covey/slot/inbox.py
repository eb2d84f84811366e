"""A slot's ears: orders from the coordinator, signals, and a clock that stands still in a pause."""

import contextlib
import os
import select
import signal
import socket
import time
from collections import deque
from collections.abc import Iterator

from msgspec import msgpack

from covey.model.text import signal_name
from covey.protocol.slot import CancelTask, ConfigureSlot, ReturnPrefetched, SlotOrder, StartTask, TasksReturned
from covey.system.ipc import Channel
from covey.system.signals import STOP_SIGNALS, wakeup_pipe

_GLANCE = 0.05


class Interrupted(BaseException):
    """Raised within `Inbox.interruptible`: the attempt was cancelled, or its time is up."""


class Inbox:
    def __init__(self, connection: socket.socket) -> None:
        self.channel: Channel[SlotOrder] = Channel(connection, msgpack.Decoder(SlotOrder))
        self.poller = select.poll()
        self.slot = 0
        self.patience = 0.0
        self.cancel: CancelTask | None = None
        self.paused_at: float | None = None
        self.paused_for = 0.0
        self.lined_up: deque[StartTask | ConfigureSlot] = deque()
        self._current: StartTask | ConfigureSlot | None = None
        self._deadline: float | None = None

        self._wake, _ = wakeup_pipe()
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGALRM, self._glance)
        for number in STOP_SIGNALS:
            signal.signal(number, self._on_stop_signal)
        self.poller.register(self._wake, select.POLLIN)
        self.poller.register(self.channel.fd, select.POLLIN)

    def clock(self) -> float:
        return (self.paused_at or time.monotonic()) - self.paused_for

    def next_job(self) -> StartTask | ConfigureSlot | None:
        """Waits for work; None once the coordinator is gone."""
        self.cancel = self.paused_at = None
        self._current = self.lined_up.popleft() if self.lined_up else None
        while not (self._current or self.channel.closed):
            self._take_orders()
        return None if self.channel.closed else self._current

    def attend(self, fd: int) -> None:
        """Takes in what has come on one of the inbox's own descriptors."""
        if fd == self._wake:
            os.read(fd, 4096)
            return
        self._take_orders()
        if self.channel.closed:
            self.poller.unregister(fd)
            self._cancel(CancelTask("", "covey is gone", at_once=True))

    def give_back(self) -> None:
        """Lets other slots have the tasks that are lined up here."""
        if ids := [job.task.id for job in self.lined_up if isinstance(job, StartTask)]:
            self.lined_up.clear()
            self.channel.send(TasksReturned(self.slot, ids))

    def _take_orders(self) -> None:
        for order in self.channel.receive():
            if isinstance(order, ConfigureSlot):  # at once, since the next order may ask for an answer
                self.slot = order.settings.slot
                self.patience = order.settings.patience
            if isinstance(order, StartTask | ConfigureSlot):
                if self._current:
                    self.lined_up.append(order)
                else:
                    self._current = order
                    self.cancel = None
                continue
            self.give_back()
            if (
                isinstance(order, ReturnPrefetched)
                or not isinstance(self._current, StartTask)
                or self._current.task.id != order.id
            ):
                continue  # it has ended, or was just given back
            if isinstance(order, CancelTask):
                self._cancel(order)
            else:
                self._set_paused(order.paused)

    def _cancel(self, order: CancelTask) -> None:
        self.cancel = order
        self._set_paused(False)

    def _set_paused(self, paused: bool) -> None:
        if paused:
            self.paused_at = self.paused_at or time.monotonic()
        elif self.paused_at:
            self.paused_for += time.monotonic() - self.paused_at
            self.paused_at = None

    def _on_stop_signal(self, number: int, _frame: object) -> None:
        # A batch system signals every process at once; what the task does then is no result.
        self.cancel = self.cancel or CancelTask("", f"stopped by {signal_name(number)}")

    @contextlib.contextmanager
    def interruptible(self, seconds: float) -> Iterator[None]:
        """Goes on listening during work that never returns to the poll, such as a backtracking regex."""
        self._deadline = self.clock() + seconds
        signal.setitimer(signal.ITIMER_REAL, _GLANCE)
        try:
            yield
        finally:
            self._deadline = None
            signal.setitimer(signal.ITIMER_REAL, 0)

    def _glance(self, _number: int, _frame: object) -> None:
        if self._deadline is None:
            return
        while ready := self.poller.poll(None if self.paused_at else 0):
            for fd, _ in ready:
                self.attend(fd)
        self.give_back()
        if self.cancel or self.clock() > self._deadline:
            raise Interrupted
        signal.setitimer(signal.ITIMER_REAL, _GLANCE)
