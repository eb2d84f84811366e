"""Runs tasks on this host, in one process for each slot."""

import contextlib
import os
import resource
import select
import socket
import time
from collections import deque

from msgspec import msgpack

from covey.backends.keeper_line import keeper_line
from covey.model.attempt import Attempt
from covey.model.errors import InputError, RunError
from covey.model.ids import to_bytes, unicode
from covey.model.verdict import Verdict
from covey.runner.messages import Answer, Broken, Channel, Configure, Ended, Order, Returned, Settings, Start
from covey.runner.system import task_environment

_SPARE_FILES = 64
_WELL_STOCKED, _DOZE = 20, 0.006


def check_room(slots: int) -> None:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if limit != resource.RLIM_INFINITY and slots > limit - _SPARE_FILES:
        needed = slots + _SPARE_FILES
        raise InputError(f"{slots:,} slots need more open files than {limit:,}; lower -j, or run: ulimit -n {needed}")


class LocalBackend:
    """A slot's process starts when it gets its first task."""

    def __init__(self, state: str, run_folder: str, scratch_prefix: bytes) -> None:
        self._keeper, self._wait_for_keeper = keeper_line()
        host, environment = unicode(os.uname().nodename), task_environment()
        self._settings = Settings(
            host, 0, environment, os.getcwdb(), scratch_prefix, to_bytes(state), to_bytes(run_folder)
        )
        self._decoder: msgpack.Decoder[Answer] = msgpack.Decoder(Answer)
        self._channels: dict[int, Channel[Answer]] = {}
        self._slot_of_fd: dict[int, int] = {}
        self._lines: dict[int, deque[Start]] = {}
        """For each slot, the task that it runs and those lined up behind it."""
        self._since: dict[int, float] = {}
        self._unflushed: set[int] = set()
        self._poller = select.poll()

    def send(self, slot: int, order: Order) -> None:
        is_urgent = True
        if isinstance(order, Start):
            if slot not in self._channels:
                self._open(slot)
            if is_urgent := not self._lines[slot]:
                self._since[slot] = time.time()
            self._lines[slot].append(order)
        if channel := self._channels.get(slot):
            channel.put(order)
            if is_urgent:
                channel.flush()
            if channel.unsent:
                self._unflushed.add(slot)

    def wait(self, seconds: float) -> list[tuple[int, Ended | Returned]]:
        for slot in list(self._unflushed):
            self._channels[slot].flush()
            if not self._channels[slot].unsent:
                self._unflushed.remove(slot)
        if self._unflushed:
            seconds = min(seconds, 0.001)
        elif seconds and self._lines and all(len(line) > _WELL_STOCKED for line in self._lines.values()):
            time.sleep(_DOZE)  # waking for each result would cost more than dealing with it
        answers: list[tuple[int, Ended | Returned]] = []
        for fd, _ in self._poller.poll(seconds * 1000):
            slot = self._slot_of_fd[fd]
            channel = self._channels[slot]
            for answer in channel.receive():
                if isinstance(answer, Broken):
                    raise RunError(answer.reason)
                if isinstance(answer, Ended):
                    self._lines[slot].popleft()
                    self._since[slot] = answer.attempt.started + answer.attempt.seconds
                else:
                    self._lines[slot] = deque(start for start in self._lines[slot] if start.task.id not in answer.ids)
                answers.append((slot, answer))
            if channel.closed:
                answers += self._lost(slot)
        return answers

    def close(self) -> None:
        """Returns once no process of the run is left: a slot that loses its line kills its task."""
        for slot in list(self._channels):
            self._drop(slot)
        _hang_up(self._keeper)
        with contextlib.suppress(ChildProcessError):
            self._wait_for_keeper()

    def _open(self, slot: int) -> None:
        try:
            ours, theirs = socket.socketpair()
            with theirs:
                socket.send_fds(self._keeper, [b"+"], [theirs.fileno()])
        except OSError as error:
            cause = "covey's task-keeper process was killed" if isinstance(error, ConnectionError) else error.strerror
            raise RunError(f"cannot start slot {slot}: {cause}") from None
        channel = self._channels[slot] = Channel(ours, self._decoder)
        self._slot_of_fd[channel.fd] = slot
        self._poller.register(channel.fd, select.POLLIN)
        self._settings.slot = slot
        self._lines[slot] = deque()
        channel.put(Configure(self._settings))

    def _drop(self, slot: int) -> None:
        channel = self._channels.pop(slot)
        self._poller.unregister(channel.fd)
        del self._slot_of_fd[channel.fd], self._lines[slot]
        self._unflushed.discard(slot)
        _hang_up(channel.connection)

    def _lost(self, slot: int) -> list[tuple[int, Ended | Returned]]:
        line, started = self._lines[slot], self._since[slot]
        self._drop(slot)
        if not line:
            return []
        reason = "the process that watched it was killed, or could not start"
        number, seconds = line.popleft().attempt, time.time() - started
        attempt = Attempt(number, Verdict.ERROR, reason, self._settings.worker, slot, started, seconds)
        return [(slot, Returned([start.task.id for start in line])), (slot, Ended(attempt, {}))]


def _hang_up(connection: socket.socket) -> None:
    with connection, contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)  # a fork of the calling program may hold a copy
