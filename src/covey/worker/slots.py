"""Runs tasks on this host, in one process for each slot."""

from __future__ import annotations

import resource
import select
import socket
import time
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec import msgpack

from covey.model.attempt import Attempt
from covey.model.errors import InputError, RunError
from covey.model.verdict import Verdict
from covey.protocol.slot import (
    SLOT_REQUEST,
    SLOT_REQUEST_WITH_RECEIPT,
    AttemptFinished,
    ConfigureSlot,
    SlotConfig,
    SlotFailed,
    SlotOrder,
    SlotReply,
    StartTask,
    TasksReturned,
)
from covey.protocol.worker import WorkerOrder, WorkerUpdate
from covey.system.helpers import close_connection, start_forkserver
from covey.system.host import native
from covey.system.ipc import Channel
from covey.system.limits import explain_start_failure

if TYPE_CHECKING:
    from covey.system.gpus import VisibleGpus


_SPARE_FILES = 64
_WAKE_EVERY = 0.25
_WELL_STOCKED = 20
_DOZE = 0.006


def check_open_file_limit(slots: int) -> None:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if limit != resource.RLIM_INFINITY and slots > limit - _SPARE_FILES:
        needed = slots + _SPARE_FILES
        raise InputError(f"{slots:,} slots need more open files than {limit:,}; lower -j, or run: ulimit -n {needed}")


class SlotPool:
    """A slot's process starts when it gets its first task."""

    def __init__(self, settings: SlotConfig, gpus: VisibleGpus | None) -> None:
        with explain_start_failure("the process that starts slots"):
            self._keeper = start_forkserver()
        self._settings = settings
        self._gpus = gpus
        self._decoder: msgpack.Decoder[SlotReply] = msgpack.Decoder(SlotReply)
        self._channels: dict[int, Channel[SlotReply]] = {}
        self._slot_of_fd: dict[int, int] = {}
        self.lines: dict[int, deque[StartTask]] = {}
        """For each slot, the task that it runs and those lined up behind it."""
        self._since: dict[int, float] = {}
        self._unflushed: set[int] = set()
        self._wake_at = time.monotonic() + _WAKE_EVERY
        self.poller = select.poll()
        """A further descriptor in it ends a `wait`, and is left to its owner."""

    def send(self, slot: int, order: SlotOrder | WorkerOrder) -> None:
        assert not isinstance(order, WorkerOrder), "only a rack has devices"
        is_urgent = True
        if isinstance(order, StartTask):
            if slot not in self._channels:
                self._open(slot)
            if is_urgent := not self.lines[slot]:
                self._since[slot] = time.time()
            self.lines[slot].append(order)
            if self._gpus:
                order.env = self._gpus.variables(order.gpus)
        if channel := self._channels.get(slot):
            channel.put(order)
            if is_urgent:
                channel.flush()
            if channel.unsent:
                self._unflushed.add(slot)

    def flush(self) -> None:
        for slot in list(self._unflushed):
            self._channels[slot].flush()
            if not self._channels[slot].unsent:
                self._unflushed.remove(slot)

    def wait(self, seconds: float) -> Sequence[AttemptFinished | TasksReturned | WorkerUpdate]:
        self.flush()
        if self._unflushed:
            seconds = min(seconds, 0.001)
        elif seconds and self.lines and all(len(line) > _WELL_STOCKED for line in self.lines.values()):
            time.sleep(_DOZE)  # waking for each result would cost more than dealing with it
        answers: list[AttemptFinished | TasksReturned] = []
        ready = self.poller.poll(seconds * 1000)
        if time.monotonic() > self._wake_at:
            self._wake_at = time.monotonic() + _WAKE_EVERY
            self._wake_helpers()
        for fd, _ in ready:
            if fd not in self._slot_of_fd:
                continue
            slot = self._slot_of_fd[fd]
            channel = self._channels[slot]
            for answer in channel.receive():
                if isinstance(answer, SlotFailed):
                    raise RunError(answer.reason)
                if isinstance(answer, AttemptFinished):
                    if (start := self.lines[slot].popleft()).gpus and self._gpus:
                        answer.attempt.gpus = ",".join(self._gpus.entries[index] for index in start.gpus)
                    self._since[slot] = answer.attempt.started + answer.attempt.seconds
                else:
                    returned = set(answer.ids)
                    self.lines[slot] = deque(start for start in self.lines[slot] if start.task.id not in returned)
                answers.append(answer)
            if channel.closed:
                answers += self._lost(slot)
        return answers

    def close(self) -> None:
        """Returns once no process of the run is left: a slot that loses its line kills its task."""
        for slot in list(self._channels):
            self._drop(slot)
        self._keeper.close()

    def _wake_helpers(self) -> None:
        """Continues those that somebody has stopped. The keeper does the same for the slots."""
        self._keeper.wake()

    def _request_slot(self, line: socket.socket) -> None:
        keeper = self._keeper.connection
        if native.SENT_SOCKETS_SURVIVE:
            socket.send_fds(keeper, [SLOT_REQUEST], [line.fileno()])
            return
        self._keeper.wake()
        socket.send_fds(keeper, [SLOT_REQUEST_WITH_RECEIPT], [line.fileno()])
        if not keeper.recv(1):
            raise ConnectionResetError

    def _open(self, slot: int) -> None:
        try:
            ours, theirs = socket.socketpair()
            with theirs:
                self._request_slot(theirs)
        except OSError as error:
            cause = "covey's task-keeper process was killed" if isinstance(error, ConnectionError) else error.strerror
            raise RunError(f"cannot start slot {slot}: {cause}") from None
        channel = self._channels[slot] = Channel(ours, self._decoder)
        self._slot_of_fd[channel.fd] = slot
        self.poller.register(channel.fd, select.POLLIN)
        self._settings.slot = slot
        self.lines[slot] = deque()
        channel.put(ConfigureSlot(self._settings))

    def _drop(self, slot: int) -> None:
        channel = self._channels.pop(slot)
        self.poller.unregister(channel.fd)
        del self._slot_of_fd[channel.fd], self.lines[slot]
        self._unflushed.discard(slot)
        close_connection(channel.connection)

    def _lost(self, slot: int) -> list[AttemptFinished | TasksReturned]:
        line = self.lines[slot]
        started = self._since[slot]
        self._drop(slot)
        if not line:
            return []
        reason = "the process that watched it was killed"
        first = line.popleft()
        seconds = max(0.0, time.time() - started)
        attempt = Attempt(first.attempt, Verdict.ERROR, reason, self._settings.worker, slot, started, seconds)
        attempt.interference = reason
        return [TasksReturned(slot, [start.task.id for start in line]), AttemptFinished(first.task.id, attempt)]
