"""Runs one coordinator's tasks on a worker, for as long as it hears from it."""

import contextlib
import os
import select
import signal
import socket
import time
from typing import NoReturn

from msgspec import json, msgpack

from covey.files.cache_key import CacheKeyBuilder
from covey.files.inputs import FileStamp, Uncacheable
from covey.model.errors import CoveyError
from covey.model.task import HostDependencies, Resources
from covey.model.text import escape_surrogates, signal_name, to_bytes
from covey.model.verdict import Verdict
from covey.model.worker import CLUSTER_PREFETCH, WorkerConfig
from covey.protocol import worker as p
from covey.protocol.slot import AttemptFinished, CancelTask, SlotConfig, StartTask, TasksReturned
from covey.protocol.worker import HostProbed, ProbeHost, WorkerOrder, WorkerUpdate
from covey.store.liveness import RunLock, store_lock
from covey.system.helpers import discard_prefork
from covey.system.host import task_environment
from covey.system.ipc import Channel
from covey.system.limits import start_thread
from covey.system.signals import STOP_SIGNALS
from covey.worker import home
from covey.worker.host import (
    devices_of,
    facts_of,
    gpus_of,
    host_name,
    identity_of,
    interfaces_of,
    labels_of,
    memory_of,
    restore_devices,
    scratch_of,
    slots_of,
)
from covey.worker.runtime import WorkerRuntime
from covey.worker.slots import SlotPool, check_open_file_limit
from covey.worker.staging import Staging

_LONGEST_HOLD = 0.2
_LEAST_SECONDS = 0.0005
"""Results wait for each other, for up to half of the time for which their slot still has work."""
_AFTER_TERM = 0.3


def serve(fd: int, offer: str) -> NoReturn:
    os.set_inheritable(fd, False)
    agent = _Agent(socket.socket(fileno=fd), json.decode(offer, type=WorkerConfig))
    try:
        with agent.stack:
            agent.run()
    except (CoveyError, OSError) as error:
        agent.channel.send(p.WorkerUnavailable(agent.name, f"is left out: {escape_surrogates(str(error))}"))
    discard_prefork()
    os._exit(0)


class _Agent:
    def __init__(self, connection: socket.socket, offer: WorkerConfig) -> None:
        self.channel: Channel[p.ToAgent] = Channel(connection, msgpack.Decoder(p.ToAgent))
        self.stack = contextlib.ExitStack()
        self._offer = offer
        self._environment = task_environment()
        self.name = offer.name or host_name()
        self._keys = CacheKeyBuilder(self._environment, bool)
        self._slots: SlotPool | None = None
        self._outbox: list[p.FromAgent] = []
        self._send_at = self._not_before = self._ping_at = 0.0
        self._silence = p.HEARTBEAT_TIMEOUT
        self._lease_ends = float("inf")
        self._cancelled: set[tuple[int, str]] = set()
        self._probed: dict[int, tuple[HostProbed, dict[bytes, FileStamp]]] = {}
        self._signal = self._signal_told = 0
        self._is_resting = False

    def run(self) -> None:
        for number in STOP_SIGNALS:  # a batch system signals every process; the slots end their tasks themselves
            signal.signal(number, lambda number, _: setattr(self, "_signal", number))
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        channel = self.channel
        poller = select.poll()
        poller.register(channel.fd, select.POLLIN)
        self._say(p.Version(p.version()))
        while not channel.closed and (now := time.monotonic()) < self._lease_ends:
            self._speak(now)
            seconds = 0.002 if channel.unsent else max(self._send_at, self._not_before) - now if self._outbox else 0.1
            for answer in self._slots.wait(max(0.0, seconds)) if self._slots else ():
                self._pass_on(answer)
            while not channel.closed and poller.poll(0 if self._slots else 20):
                for message in channel.receive():
                    self._on_message(message)
                if not self._slots:
                    break

    def _say(self, message: p.FromAgent, within: float = 0.0) -> None:
        due = time.monotonic() + within
        self._send_at = min(self._send_at, due) if self._outbox else due
        self._outbox.append(message)

    def _speak(self, now: float) -> None:
        if self._signal and not self._signal_told:
            self._signal_told = self._signal
            self._outbox.insert(0, p.WorkerUnavailable(self.name, f"is leaving: it got {signal_name(self._signal)}"))
        if now >= self._ping_at:
            self._ping_at = now + self._silence * p.PING_FRACTION
            self.channel.put(p.Ping(now))
        if self._outbox and now >= max(self._send_at, self._not_before):
            for message in self._outbox:
                if (
                    self._signal
                    and isinstance(message, AttemptFinished)
                    and message.attempt.verdict is not Verdict.PASS
                ):
                    self._disown(message, f"stopped by {signal_name(self._signal)}")
                self.channel.put(message)
            self._outbox.clear()
        self.channel.flush()

    def _pass_on(self, answer: AttemptFinished | TasksReturned | WorkerUpdate) -> None:
        if not isinstance(answer, AttemptFinished):
            return self._say(answer)
        attempt = answer.attempt
        if attempt.verdict is Verdict.CANCELLED:
            self._disown(answer, attempt.reason)
        elif signal.SIGTERM in (attempt.signal, (attempt.exit_status or 0) - 128):
            self._not_before = time.monotonic() + _AFTER_TERM  # ours may be on its way
        if (before := self._probed.pop(attempt.slot, None)) and self._probe(attempt.slot, before[0].calls) == before:
            answer.host_parts = before[0].parts
        line = self._slots.lines.get(attempt.slot, ()) if self._slots else ()
        return self._say(answer, min(_LONGEST_HOLD, max(0, len(line) - 1) * max(attempt.seconds, _LEAST_SECONDS) / 2))

    def _disown(self, ended: AttemptFinished, cause: str) -> None:
        """What a signal to the worker did to a task is no result."""
        attempt = ended.attempt
        if attempt.verdict is not Verdict.CANCELLED or (attempt.slot, ended.id) not in self._cancelled:
            attempt.verdict = Verdict.ERROR
            attempt.lost = True
            attempt.reason = f"{attempt.worker} was {cause}"

    def _on_message(self, message: p.ToAgent) -> None:
        if type(message) is p.ToSlot:
            slot = message.slot
            order = message.order
            if isinstance(order, StartTask):
                self._cancelled.discard((slot, order.task.id))
                if order.calls:
                    self._probed[slot] = self._probe(slot, order.calls)
            elif isinstance(order, CancelTask):
                self._cancelled.add((slot, order.id))
            if not isinstance(order, WorkerOrder):
                self._staging.send(slot, order)
            elif self._slots:
                self._slots.send(slot, order)
        elif isinstance(message, p.Ping):
            self._renew(message.sent)
        elif isinstance(message, p.FileChunk):
            self._staging.transfers.on_chunk(message)
        elif isinstance(message, p.FetchChunk):
            self._staging.transfers.on_fetch(message)
        elif isinstance(message, ProbeHost):
            self._say(self._probe(message.slot, message.calls)[0])
        elif isinstance(message, p.Suspend):
            self._is_resting = message.resting
            self._renew(time.monotonic())
            self._say(message)
        elif isinstance(message, p.ConfigureWorker):
            self._greet(message)
        elif isinstance(message, p.OpenRun):
            self._open(message)
        elif isinstance(message, p.CleanUp):
            signal.alarm(0)
            swept = home.sweep(self._home, 0, message.shared)
            swept.devices = restore_devices(thoroughly=True)
            self._say(swept)
            self._renew(time.monotonic())
        else:
            self.channel.closed = True

    def _renew(self, since: float) -> None:
        """Should this process hang, the system kills it, and the slots then kill their tasks."""
        if self._is_resting:
            self._lease_ends = float("inf")
            signal.alarm(0)
        elif since + self._silence * p.SELF_STOP_FRACTION > self._lease_ends or self._lease_ends == float("inf"):
            self._lease_ends = since + self._silence * p.SELF_STOP_FRACTION
            signal.setitimer(
                signal.ITIMER_REAL, max(0.01, since + self._silence * p.SELF_KILL_FRACTION - time.monotonic())
            )

    def _probe(self, slot: int, calls: HostDependencies) -> tuple[HostProbed, dict[bytes, FileStamp]]:
        stamps: dict[bytes, FileStamp] = {}
        try:
            return HostProbed(slot, calls, self._keys.of_host(calls, stamps)), stamps
        except Uncacheable as error:
            return HostProbed(slot, calls, {}, escape_surrogates(str(error))), stamps

    def _greet(self, greeting: p.ConfigureWorker) -> None:
        offer = self._offer = self._offer.with_defaults(greeting.defaults)
        self._silence = greeting.silence
        self._lease_ends = float("inf")
        self._ping_at = 0.0
        self._gpus = gpus_of(offer, greeting.wants_gpus)
        self._scratch = scratch_of(offer)
        self._home = home.home_of(offer)
        check_open_file_limit(slots := slots_of(offer))
        capacity = Resources(slots, memory_of(offer), len(self._gpus.entries) if self._gpus else 0)
        sees = [
            bool(identity and identity == identity_of(folder)) or os.path.exists(token)
            for folder, identity, token in greeting.folders
        ]
        sees[1] = sees[1] and os.stat(greeting.folders[1][0]).st_uid == os.geteuid()  # or it could not write there
        facts = facts_of(capacity, self._scratch)
        self._devices, offered = devices_of(offer)
        self._say(p.WorkerReady(self.name, facts, labels_of(offer), sees, time.time(), offered, interfaces_of(offer)))
        self._renew(time.monotonic())

    def _open(self, order: p.OpenRun) -> None:
        own = self._home
        enter = self.stack
        tidying = start_thread(restore_devices)  # it may take longer than a lease
        enter.callback(tidying.join)
        enter.callback(home.sweep, own, home.MAX_KEPT)
        enter.callback(signal.alarm, 0)
        enter.enter_context(store_lock(own))
        life = RunLock(own, int.from_bytes(os.urandom(7)), self._scratch)
        enter.callback(life.end)
        settings = SlotConfig(
            order.name,
            self._environment,
            self._environment.get(b"PWD", b""),
            order.start_folder,
            life.scratch_prefix,
            order.state if order.shares_state else to_bytes(own),
            to_bytes(own),
            home.shared_folder(own, order.state),
            to_bytes(life.run_folder),
            CLUSTER_PREFETCH.patience,
        )
        self._slots = enter.enter_context(
            contextlib.closing(WorkerRuntime(settings, self._gpus, self._devices, order.root, self._offer.purpose))
        )
        self._slots.poller.register(self.channel.fd, select.POLLIN)
        self._staging = Staging(self._slots, settings, self._say)
        enter.callback(self._staging.transfers.keep_only, set())
