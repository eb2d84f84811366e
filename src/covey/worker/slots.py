"""A worker's end of its slot processes: starts them, sends them orders, and notices when one is killed."""

from __future__ import annotations

import resource
import select
import socket
import time
from collections import deque
from typing import TYPE_CHECKING

from msgspec import msgpack

from covey.model.attempt import error_attempt
from covey.model.errors import InputError, RunError
from covey.protocol import slot as p
from covey.system.helpers import close_connection, start_forkserver
from covey.system.host import native
from covey.system.ipc import Channel
from covey.system.limits import explain_start_failure

if TYPE_CHECKING:
    from covey.system.gpus import VisibleGpus

_SPARE_FILES = 64
_LONG_QUEUE = 20
_QUICKEST_TASK_SECONDS = 0.0003  # so that no queue runs empty while results gather
_MAX_BATCHING_SECONDS = 0.04
_DECODER: msgpack.Decoder[p.SlotReply] = msgpack.Decoder(p.SlotReply)

Reply = p.AttemptFinished | p.TasksReturned | p.ReadsChecked | p.Answer


def check_open_file_limit(slots: int) -> None:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if limit != resource.RLIM_INFINITY and slots > limit - _SPARE_FILES:
        needed = slots + _SPARE_FILES
        raise InputError(f"{slots:,} slots need more open files than {limit:,}; lower -j, or run: ulimit -n {needed}")


class SlotPool:
    """The slot processes of one worker. Each starts when it gets its first task."""

    def __init__(self, config: p.SlotConfig, gpus: VisibleGpus | None) -> None:
        with explain_start_failure("the process that starts slots"):
            self._forkserver = start_forkserver()
        self._config = config
        self._gpus = gpus
        self._channels: dict[int, Channel[p.SlotReply]] = {}
        self._slot_of_fd: dict[int, int] = {}
        self.queues: dict[int, deque[p.StartTask]] = {}  # each slot's running task, and those prefetched behind it
        self._started: dict[int, float] = {}  # when each slot's running task did, roughly
        self._unflushed: set[int] = set()
        self.poller = select.poll()  # a further descriptor in it ends a `wait`, and is left to its owner

    def send(self, slot: int, order: p.SlotOrder) -> None:
        """Sends an order. Prefetched tasks gather until the next `flush`, and travel together."""
        is_urgent = True
        if slot not in self._channels and isinstance(order, p.StartTask | p.PreloadRunner | p.CheckReads):
            self._start_slot(slot)
        if isinstance(order, p.StartTask):
            is_urgent = not self.queues[slot]
            if is_urgent:
                self._started[slot] = time.time()
            self.queues[slot].append(order)
            if self._gpus:
                order.gpu_env = self._gpus.variables(order.gpus)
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

    def wait(self, seconds: float) -> list[Reply]:
        self.flush()
        if self._unflushed:
            seconds = min(seconds, 0.001)
        elif seconds and (shortest := min(map(len, self.queues.values()), default=0)) > _LONG_QUEUE:
            # Waking for each result would cost more than dealing with it.
            time.sleep(min(shortest * _QUICKEST_TASK_SECONDS, _MAX_BATCHING_SECONDS))
        replies: list[Reply] = []
        for fd, _ in self.poller.poll(seconds * 1000):
            if fd not in self._slot_of_fd:
                continue
            slot = self._slot_of_fd[fd]
            channel = self._channels[slot]
            for reply in channel.receive():
                if isinstance(reply, p.SlotFailed):
                    raise RunError(reply.reason)
                if isinstance(reply, p.AttemptFinished):
                    start = self.queues[slot].popleft()
                    if start.gpus and self._gpus:
                        reply.attempt.gpus = ",".join(self._gpus.entries[index] for index in start.gpus)
                    self._started[slot] = reply.attempt.started + reply.attempt.seconds
                elif isinstance(reply, p.TasksReturned):
                    returned = set(reply.ids)
                    self.queues[slot] = deque(start for start in self.queues[slot] if start.task.id not in returned)
                replies.append(reply)
            if channel.closed:
                replies += self._on_slot_killed(slot)
        return replies

    def wake(self) -> None:
        """Continues the fork server if somebody has stopped it. The fork server does the same for the slots."""
        self._forkserver.wake()

    def close(self) -> None:
        """Returns once no process of the run is left: a slot that loses its connection kills its task."""
        for slot in list(self._channels):
            self._close_slot(slot)
        self._forkserver.close()

    def _request_slot(self, connection: socket.socket) -> None:
        forkserver = self._forkserver.connection
        if native.SENT_SOCKETS_SURVIVE:
            socket.send_fds(forkserver, [p.SLOT_REQUEST], [connection.fileno()])
            return
        self.wake()
        socket.send_fds(forkserver, [p.SLOT_REQUEST_WITH_RECEIPT], [connection.fileno()])
        if not forkserver.recv(1):
            raise ConnectionResetError

    def _start_slot(self, slot: int) -> None:
        try:
            ours, theirs = socket.socketpair()
            with theirs:
                self._request_slot(theirs)
        except OSError as error:
            cause = "covey's task-keeper process was killed" if isinstance(error, ConnectionError) else error.strerror
            raise RunError(f"cannot start slot {slot}: {cause}") from None
        channel = self._channels[slot] = Channel(ours, _DECODER)
        self._slot_of_fd[channel.fd] = slot
        self.poller.register(channel.fd, select.POLLIN)
        self.queues[slot] = deque()
        self._config.slot = slot
        channel.put(p.ConfigureSlot(self._config))

    def _close_slot(self, slot: int) -> None:
        channel = self._channels.pop(slot)
        self.poller.unregister(channel.fd)
        del self._slot_of_fd[channel.fd]
        del self.queues[slot]
        self._unflushed.discard(slot)
        close_connection(channel.connection)

    def _on_slot_killed(self, slot: int) -> list[Reply]:
        """Returns the replies that the slot can no longer send."""
        queue = self.queues[slot]
        self._close_slot(slot)
        if not queue:
            return [p.ReadsChecked(slot, {})]  # in case it had a CheckReads to answer
        running = queue.popleft()
        reason = "the process that watched it was killed"
        seconds = max(0.0, time.time() - self._started[slot])
        attempt = error_attempt(running.attempt, reason, self._config.worker, slot, seconds=seconds)
        attempt.interference = reason
        return [p.TasksReturned(slot, [start.task.id for start in queue]), p.AttemptFinished(running.task.id, attempt)]
