"""The agent: the process that runs one coordinator's tasks on a cluster's worker, for as long as it hears from it."""

import contextlib
import math
import os
import select
import signal
import socket
import time
from typing import NoReturn

from msgspec import Struct, json, msgpack

from covey.files.blobs import remove_blob
from covey.files.digests import DigestCache, FileStamp
from covey.files.host_parts import HostParts, host_identity
from covey.files.inputs import Uncacheable
from covey.model.errors import CoveyError
from covey.model.ids import readable_id
from covey.model.task import HostDependencies
from covey.model.text import escape_surrogates, join_truncated, signal_name, to_bytes
from covey.model.verdict import Verdict
from covey.model.worker import CLUSTER_PREFETCH, WorkerConfig
from covey.protocol import worker as p
from covey.protocol.slot import (
    AttemptFinished,
    CancelTask,
    PauseTask,
    Question,
    SlotConfig,
    SlotOrder,
    StartTask,
    TasksReturned,
)
from covey.store.database import lasting_folders
from covey.store.liveness import RunLock, store_lock
from covey.system.helpers import close_connection, discard_prefork
from covey.system.host import task_environment
from covey.system.ipc import Channel
from covey.system.limits import start_thread
from covey.system.signals import catch_stop_signals
from covey.worker import home, host
from covey.worker.lingering import KEPT_SECONDS, POLL_INTERVAL, LingerRecords, remove_expired, tasks_of_other_runs
from covey.worker.runtime import WorkerRuntime
from covey.worker.staging import FileStager

_MAX_REPLY_DELAY = 0.2  # results are sent in groups: each waits for up to half of its slot's queued work
_MIN_TASK_SECONDS = 0.0005
_DELAY_AFTER_TERM = 0.3  # a TERM that has killed a task may be on its way to the agent too


def serve_encoded(fd: int, config: str) -> NoReturn:
    serve(fd, json.decode(config, type=WorkerConfig))


def serve(fd: int, config: WorkerConfig) -> NoReturn:
    os.set_inheritable(fd, False)
    agent = Agent(socket.socket(fileno=fd), config)
    try:
        with agent.cleanup:
            agent.run()
    except (CoveyError, OSError) as error:
        agent.channel.send(p.WorkerUnavailable(agent.name, f"is left out: {escape_surrogates(str(error))}"))
    discard_prefork()
    os._exit(0)


class Heartbeat(Struct):
    """The times at which an agent must send its next ping, and must stop its tasks if no echo has come.

    The deadlines count from when an echoed ping was sent. So whatever the delays, they pass before the coordinator
    gives the agent up and runs its tasks elsewhere.
    """

    timeout: float = p.HEARTBEAT_TIMEOUT
    linger: float = 0.0
    next_ping: float = 0.0
    stop_at: float = math.inf
    is_suspended: bool = False

    def ping(self, now: float) -> p.Ping | None:
        """Returns a ping if one is due."""
        if now < self.next_ping:
            return None
        self.next_ping = now + self.timeout * p.PING_FRACTION
        return p.Ping(now)

    def renew(self, since: float) -> None:
        """Notes that the coordinator was there at that time."""
        stop_at = since + self.timeout * p.SELF_STOP_FRACTION
        if self.is_suspended:
            self.stop_at = math.inf
        elif self.stop_at == math.inf or stop_at > self.stop_at:
            self.stop_at = stop_at

    @property
    def kill_at(self) -> float:
        """When the system is to kill an agent that has hung and not stopped. Its slots then kill their tasks."""
        return self.stop_at + self.timeout * (p.SELF_KILL_FRACTION - p.SELF_STOP_FRACTION)


class Agent:
    """The loop between a coordinator's connection and a WorkerRuntime. `cleanup` takes down what `run` has set up."""

    def __init__(self, connection: socket.socket, config: WorkerConfig) -> None:
        self.channel: Channel[p.ToAgent] = Channel(connection, msgpack.Decoder(p.ToAgent))
        self.cleanup = contextlib.ExitStack()
        self.name = config.name or host.host_name()
        self._config = config
        self._environment = task_environment()
        self._host_parts = HostParts(self._environment, DigestCache(is_interrupted=lambda: False))
        self._heartbeat = Heartbeat()
        self._is_open = False
        self._outbox: list[p.FromAgent] = []
        self._send_at = 0.0
        self._hold_replies_until = 0.0
        self._cancelled: set[tuple[int, str]] = set()  # the slots and tasks that the coordinator has cancelled
        self._probed: dict[int, tuple[p.HostProbed, dict[bytes, FileStamp]]] = {}  # by slot, from before its task
        self._stop_signal = 0
        self._has_reported_signal = False
        self._is_dismissed = False
        self._records: LingerRecords | None = None
        self._mirrored: list[bytes] = []

    def run(self) -> None:
        catch_stop_signals(self._on_stop_signal)  # a batch system signals every process; slots end their own tasks
        channel = self.channel
        poller = select.poll()
        poller.register(channel.fd, select.POLLIN)
        self._reply(p.Version(p.version()))
        while not channel.closed and (now := time.monotonic()) < self._heartbeat.stop_at:
            self._flush(now)
            if self._is_open:
                self._serve_slots(self._idle_seconds(now))
            while not channel.closed and poller.poll(0 if self._is_open else 20):
                for message in channel.receive():
                    self._on_message(message)
                if not self._is_open:
                    break
        if self._records and self._is_dismissed:
            self._records.close_run()
        elif self._records and self._is_open:
            self._linger(self._records)

    def _serve_slots(self, seconds: float) -> None:
        for reply in self._runtime.wait(seconds):
            self._forward(reply)
        if not self._records:
            return
        for item in self._records.poll(self.name):
            if isinstance(item, AttemptFinished):
                self._forward(item)
            else:
                slot, order = item
                self._on_order(slot, order)

    def _linger(self, records: LingerRecords) -> None:
        """Cancels the tasks that may not linger, and serves the others until they end or their time is up."""
        signal.alarm(0)
        slots = self._runtime.slots
        slots.poller.unregister(self.channel.fd)
        close_connection(self.channel.connection)
        records.on_coordinator_gone()
        for slot in [slot for slot in records.running if not slots.queues.get(slot)]:  # it has not started
            self._on_order(slot, CancelTask(records.running[slot].id, "covey is gone", at_once=True))
            records.forget(slot)
        for slot, queue in slots.queues.items():
            if slot not in records.running:
                for order in list(queue):
                    self._on_order(slot, CancelTask(order.task.id, "covey is gone", at_once=True))
        while records.running and not (self._stop_signal or records.has_expired()):
            self._serve_slots(POLL_INTERVAL)
            self._outbox.clear()
        time.sleep(max(0.0, self._hold_replies_until - time.monotonic()))
        if self._stop_signal:
            records.forget_failures()

    def _on_stop_signal(self, number: int) -> None:
        self._stop_signal = number

    def _idle_seconds(self, now: float) -> float:
        if self.channel.unsent:
            return 0.002
        return max(0.0, self._send_at - now, self._hold_replies_until - now) if self._outbox else 0.1

    def _reply(self, message: p.FromAgent, within: float = 0.0) -> None:
        """Queues a message, to be sent within so many seconds."""
        due = time.monotonic() + within
        self._send_at = min(self._send_at, due) if self._outbox else due
        self._outbox.append(message)

    def _flush(self, now: float) -> None:
        """Sends what is due."""
        number = self._stop_signal
        if number and not self._has_reported_signal:
            self._has_reported_signal = True
            self._outbox.insert(0, p.WorkerUnavailable(self.name, f"is leaving: it got {signal_name(number)}"))
        if ping := self._heartbeat.ping(now):
            self.channel.put(ping)
        if self._outbox and now >= max(self._send_at, self._hold_replies_until):
            for message in self._outbox:
                if number and isinstance(message, AttemptFinished) and message.attempt.verdict is not Verdict.PASS:
                    self._mark_lost(message, f"stopped by {signal_name(number)}")
                self.channel.put(message)
            self._outbox.clear()
        self.channel.flush()

    def _forward(self, reply: p.WorkerReply) -> None:
        if not isinstance(reply, AttemptFinished):
            if self._records and isinstance(reply, TasksReturned):
                self._records.forget(reply.slot)
            self._reply(reply)
            return
        attempt = reply.attempt
        if attempt.verdict is Verdict.CANCELLED:
            self._mark_lost(reply, attempt.reason)
        elif signal.SIGTERM in (attempt.signal, (attempt.exit_status or 0) - 128):
            self._hold_replies_until = time.monotonic() + _DELAY_AFTER_TERM
        before = self._probed.pop(attempt.slot, None)
        if before and self._probe(attempt.slot, before[0].dependencies) == before:
            reply.host_parts = before[0].parts
        if self._records:
            self._records.on_finished(reply)
        prefetched = max(0, len(self._runtime.slots.queues.get(attempt.slot, ())) - 1)
        self._reply(reply, within=min(_MAX_REPLY_DELAY, prefetched * max(attempt.seconds, _MIN_TASK_SECONDS) / 2))

    def _mark_lost(self, finished: AttemptFinished, cause: str) -> None:
        """Marks an attempt that a signal has ended as lost, unless the coordinator has cancelled it."""
        attempt = finished.attempt
        if attempt.verdict is not Verdict.CANCELLED or (attempt.slot, finished.id) not in self._cancelled:
            attempt.set_error(f"{attempt.worker} was {cause}")
            attempt.lost = True

    def _on_message(self, message: p.ToAgent) -> None:
        match message:
            case p.SlotAddressed():
                self._on_order(message.slot, message.order)
            case p.Ping():
                self._renew(message.sent)
                if self._records:
                    self._records.renew()
            case p.FileChunk():
                self._stager.transfers.on_chunk(message)
            case p.FetchChunk():
                self._stager.transfers.on_fetch(message)
            case p.DropBlob():
                remove_blob(to_bytes(self._home), message.digest)
            case p.CoordinatorSuspended():
                self._heartbeat.is_suspended = message.suspended
                self._renew(time.monotonic())
                self._reply(message)
            case p.ConfigureWorker():
                self._configure(message)
            case p.OpenRun():
                self._open(message)
            case p.CleanUp():
                signal.alarm(0)
                result = home.clean(self._home, max_bytes=0, kinds=lasting_folders(message.shared, message.work))
                remove_expired(self._home, kept_seconds=0)
                result.devices = host.restore_devices(thoroughly=True)
                self._reply(result)
                self._renew(time.monotonic())
            case p.CloseRun():
                self.channel.closed = True
                self._is_dismissed = True

    def _on_order(self, slot: int, order: p.WorkerOrder) -> None:
        if isinstance(order, StartTask):
            self._cancelled.discard((slot, order.task.id))
            if order.dependencies:
                self._probed[slot] = self._probe(slot, order.dependencies)
        elif isinstance(order, CancelTask):
            self._cancelled.add((slot, order.id))
        if self._records and self._is_for_earlier_agent(self._records, slot, order):
            return
        if isinstance(order, SlotOrder) and not isinstance(order, Question):
            self._stager.send(slot, order)
        elif isinstance(order, p.ProbeHost):
            self._reply(self._probe(slot, order.dependencies)[0])
        else:
            self._runtime.send(slot, order)

    def _is_for_earlier_agent(self, records: LingerRecords, slot: int, order: p.WorkerOrder) -> bool:
        """Gives an order to the linger records, and says whether it was for an earlier agent's task."""
        if isinstance(order, StartTask):
            return records.on_start(slot, order)
        if isinstance(order, p.DropLingering):
            records.drop(order.ids)
            return True
        return isinstance(order, CancelTask | PauseTask) and records.forward_if_adopted(slot, order)

    def _renew(self, since: float) -> None:
        """Extends the heartbeat's deadline, and sets the alarm that kills this process if it hangs."""
        self._heartbeat.renew(since)
        seconds = self._heartbeat.kill_at + self._heartbeat.linger - time.monotonic()
        signal.setitimer(signal.ITIMER_REAL, 0 if seconds == math.inf else max(0.01, seconds))

    def _probe(self, slot: int, dependencies: HostDependencies) -> tuple[p.HostProbed, dict[bytes, FileStamp]]:
        """Returns this host's parts of a cache key, and the stamps of the files that went into them."""
        stamps: dict[bytes, FileStamp] = {}
        try:
            return p.HostProbed(slot, dependencies, self._host_parts.of(dependencies, stamps)), stamps
        except Uncacheable as error:
            return p.HostProbed(slot, dependencies, {}, escape_surrogates(str(error))), stamps

    def _configure(self, message: p.ConfigureWorker) -> None:
        config = self._config.with_defaults(message.defaults)
        self._heartbeat = Heartbeat(timeout=message.heartbeat_timeout, linger=message.linger)
        self._runtime = WorkerRuntime(config, message.wants_gpus)
        self._home = home.home_of(config)
        worker = self._runtime.describe()
        ready = p.WorkerReady(
            name=self.name,
            info=host.host_info(worker.capacity, self._runtime.scratch_root),
            labels=worker.labels,
            sees_suite=_sees_folder(message.suite),
            sees_store=_sees_folder(message.store)
            and os.stat(message.store.folder).st_uid == os.geteuid(),  # to write there
            time=time.time(),
            devices=worker.devices,
            interfaces=worker.interfaces,
            work_folders=home.work_folders(self._home, message.store_path),
            identity=host_identity(self._environment, message.checkout),
            reached_at=config.reached_at,
            seconds_left=host.seconds_left_in_job() if config.is_batch_job else None,
        )
        if config.is_confined and ready.identity:  # hidden files are in no read set, so the key must differ
            ready.identity.platform += b" confined " + os.environb.get(b"COVEY_VISIBLE", b"")
        if message.mirrored and not ready.sees_suite:
            from covey.worker.mirror import enter_namespace

            self._mirrored = message.mirrored
            enter_namespace(message.mirrored, [self._home, self._runtime.scratch_root])
        remove_expired(self._home, KEPT_SECONDS)
        if others := tasks_of_other_runs(self._home, message.run_key):
            names = join_truncated([*map(readable_id, others)], 5)
            self._reply(p.WorkerWarning(f"{self.name} is still running {names} of an earlier run, with --linger"))
        if message.linger:
            self._records = LingerRecords(self._home, message.run_key, message.linger)
            ready.lingering = self._records.find()
        self._reply(ready)
        self._renew(time.monotonic())

    def _open(self, order: p.OpenRun) -> None:
        cleanup = self.cleanup
        cleanup.callback(home.clean, self._home, max_bytes=home.MAX_KEPT_BYTES)
        cleanup.enter_context(store_lock(self._home))
        lock = RunLock(self._home, int.from_bytes(os.urandom(7)), self._runtime.scratch_root)
        cleanup.callback(lock.release)
        config = SlotConfig(
            worker=order.name,
            environment=self._environment,
            start_folder=self._environment.get(b"PWD", b""),
            users_folder=order.users_folder,
            scratch_prefix=lock.scratch_prefix,
            store=order.store if order.shares_store else to_bytes(self._home),
            spool=to_bytes(self._home),
            shared=home.lasting_folder(self._home, "shared", order.store),
            work=home.lasting_folder(self._home, "work", order.store),
            run_folder=to_bytes(lock.run_folder),
            prefetch_timeout=CLUSTER_PREFETCH.timeout,
        )
        if self._mirrored:
            from covey.worker.mirror import mount_mirror

            config.mirror = cleanup.enter_context(mount_mirror(self._mirrored, lock.scratch_prefix))
            config.mirrored = self._mirrored
        restoring = start_thread(host.restore_devices)  # it may outlast the heartbeat timeout
        cleanup.callback(restoring.join)
        cleanup.callback(signal.alarm, 0)
        self._runtime.open(config, order.root)
        cleanup.callback(self._runtime.close)
        self._runtime.slots.poller.register(self.channel.fd, select.POLLIN)
        self._stager = FileStager(self._runtime, config, self._reply)
        cleanup.callback(self._stager.transfers.cancel_except, set())
        self._is_open = True


def _sees_folder(token: p.FolderToken) -> bool:
    return bool(token.identity and token.identity == host.folder_identity(token.folder)) or os.path.exists(token.token)
