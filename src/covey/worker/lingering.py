"""Lets an agent's tasks outlast its coordinator, and hands them to a later agent of the same run.

The agents share a folder. Each has a lock file there, and a record of the last attempt of each of its slots. An order
for another agent's task is a file beside its record, and a task whose record is gone is stopped.
"""

import contextlib
import glob
import hashlib
import os
import time
from collections.abc import Iterator

from msgspec import DecodeError, Struct, msgpack

from covey.model.attempt import error_attempt
from covey.model.verdict import Verdict
from covey.model.worker import LingeringTask
from covey.protocol.slot import AttemptFinished, CancelTask, PauseTask, StartTask
from covey.system.fs import remove_tree, try_lock, write_atomically

POLL_INTERVAL = 0.2
KEPT_SECONDS = 7 * 24 * 3600
"""How long a result waits to be collected, after its tasks' time to linger has ended."""
_TOP = "lingering"
_DEADLINE = "deadline"
_STOP_TIMEOUT = 5.0


class _Record(Struct):
    """One attempt, with its result once it has ended."""

    id: str
    attempt: int
    fingerprint: bytes
    started: float
    finished: AttemptFinished | None = None


class _Adopted(Struct):
    """An earlier agent's attempt, whose result this agent reports as that of one of its own."""

    path: str
    attempt: int


class LingerRecords:
    """One agent's records in the folder that all of its run's agents on this host share."""

    def __init__(self, home: str, run_key: bytes, seconds: float) -> None:
        self._folder = _folder_of(home, run_key)
        self._seconds = seconds
        self._name = os.urandom(8).hex()
        os.makedirs(self._folder, exist_ok=True)
        self._lock = open(os.path.join(self._folder, f"{self._name}.lock"), "ab")  # noqa: SIM115 (for as long as it lives)
        try_lock(self._lock)
        self.renew()
        self.running: dict[int, _Record] = {}  # its own, by slot, as are the next two
        self._adopted: dict[int, _Adopted] = {}
        self._paths: dict[int, str] = {}  # a record stays until its slot's next task shows that its result has arrived
        self._others: dict[str, str] = {}  # the paths of those that it may adopt, by id
        self._next_poll = 0.0

    def find(self) -> list[LingeringTask]:
        """Returns the latest attempt of each task that earlier agents have a record of."""
        paths = [entry.path for entry in os.scandir(self._folder) if entry.name.endswith(".task")]
        records = [(record, path) for path in paths if (record := _read(path))]
        found = {}
        for record, path in sorted(records, key=lambda pair: pair[0].started):
            self.drop([record.id])
            self._others[record.id] = path
            task = found[record.id] = LingeringTask(record.id, record.attempt, record.fingerprint, "ended")
            if not record.finished:
                task.state = "running" if _is_locked(_lock_of(path)) else "stopped"
        return list(found.values())

    def renew(self) -> None:
        """Notes, for all of the run's agents here, that a coordinator is there."""
        with contextlib.suppress(OSError):
            write_atomically(os.path.join(self._folder, _DEADLINE), b"%f" % (time.time() + self._seconds))

    def has_expired(self) -> bool:
        return time.time() > _deadline_of(self._folder)

    def drop(self, ids: list[str]) -> None:
        for id in ids:
            _remove(self._others.pop(id, ""))

    def on_start(self, slot: int, order: StartTask) -> bool:
        """Records an attempt. Returns True if it adopts an earlier agent's, and so must not be started."""
        id = order.task.id
        self.forget(slot)
        if order.adopts and id in self._others:
            self._paths[slot] = self._others.pop(id)
            self._adopted[slot] = _Adopted(self._paths[slot], order.attempt)
            self.running[slot] = _Record(id, order.attempt, order.fingerprint, time.time())
            self.forward_if_adopted(slot, PauseTask(id, paused=False))
            return True
        self.drop([id])
        if order.fingerprint:
            self.running[slot] = _Record(id, order.attempt, order.fingerprint, time.time())
            self._paths[slot] = os.path.join(self._folder, f"{self._name}-{slot}.task")
            write_atomically(self._paths[slot], msgpack.encode(self.running[slot]))
        return False

    def forward_if_adopted(self, slot: int, order: CancelTask | PauseTask) -> bool:
        """Gives an order for an adopted task to the agent that runs it, and says whether it was one."""
        if adopted := self._adopted.get(slot):
            write_atomically(adopted.path + ".order", msgpack.encode(order))
        return bool(adopted)

    def on_finished(self, finished: AttemptFinished) -> None:
        slot = finished.attempt.slot
        record = self.running.pop(slot, None)
        if record and not finished.is_adopted and os.path.exists(self._paths[slot]):
            record.finished = finished
            with contextlib.suppress(OSError):  # the coordinator may yet get it
                write_atomically(self._paths[slot], msgpack.encode(record))

    def forget(self, slot: int) -> None:
        self.running.pop(slot, None)
        _remove(self._paths.pop(slot, ""))

    def forget_failures(self) -> None:
        """Removes the results that a signal to the whole host may have caused."""
        for slot, path in list(self._paths.items()):
            record = _read(path)
            if record and record.finished and record.finished.attempt.verdict is not Verdict.PASS:
                self.forget(slot)

    def on_coordinator_gone(self) -> None:
        """Leaves the adopted tasks to their own agents, and marks this one for other runs to see."""
        self._lock.write(b"alone")
        self._lock.flush()
        for slot in self._adopted:
            del self.running[slot], self._paths[slot]
        self._adopted.clear()

    def poll(self, worker: str) -> Iterator[tuple[int, CancelTask | PauseTask] | AttemptFinished]:
        """Yields the results of adopted tasks, and later agents' orders for its own."""
        if time.monotonic() < self._next_poll:
            return
        self._next_poll = time.monotonic() + POLL_INTERVAL
        for slot, own in list(self.running.items()):
            path = self._paths[slot]
            if slot in self._adopted:
                yield from self._result_of(slot, own.id, worker)
            elif not os.path.exists(path):
                yield slot, CancelTask(own.id, "its run has gone on without it", at_once=True)
            elif os.path.exists(path + ".order"):
                os.rename(path + ".order", path + ".taken")  # so that no further order is removed unread
                with open(path + ".taken", "rb") as file:
                    yield slot, msgpack.decode(file.read(), type=CancelTask | PauseTask)

    def close_run(self) -> None:
        """Removes the run's folder, and returns once the earlier agents have stopped their tasks."""
        with contextlib.ExitStack() as stack, contextlib.suppress(FileNotFoundError):
            self._lock.close()
            paths = [entry.path for entry in os.scandir(self._folder) if entry.name.endswith(".lock")]
            locks = [stack.enter_context(open(path, "rb")) for path in paths]
            remove_tree(os.fsencode(self._folder))
            deadline = time.monotonic() + _STOP_TIMEOUT
            while not all(try_lock(lock, shared=True) for lock in locks) and time.monotonic() < deadline:
                time.sleep(POLL_INTERVAL / 10)

    def _result_of(self, slot: int, id: str, worker: str) -> Iterator[AttemptFinished]:
        adopted = self._adopted[slot]
        is_alive = _is_locked(_lock_of(adopted.path))  # first, since an agent ends right after its last result
        record = _read(adopted.path)
        if record and record.finished:
            finished = record.finished
            if record.attempt != adopted.attempt:
                finished.attempt.notes.append(f"before the resume, this was attempt {record.attempt}")
        elif record and is_alive:
            return
        else:
            finished = AttemptFinished(id, error_attempt(0, f"it was stopped on {worker}", worker, slot, lost=True))
        del self._adopted[slot]
        finished.is_adopted = True
        finished.attempt.number = adopted.attempt
        finished.attempt.slot = slot
        yield finished


def tasks_of_other_runs(home: str, run_key: bytes) -> list[str]:
    """Returns the tasks that linger here without a coordinator, from other runs of the same store."""
    own = _folder_of(home, run_key)
    paths = glob.glob(glob.escape(own.rpartition("-")[0]) + "-*/*.task")
    locked = (path for path in paths if os.path.dirname(path) != own and _is_locked(_lock_of(path)))
    records = (_read(path) for path in locked if os.path.getsize(_lock_of(path)))
    return sorted(record.id for record in records if record and not record.finished)


def remove_expired(home: str, kept_seconds: float) -> None:
    """Removes the folders of the runs whose time to linger ended so long ago."""
    with contextlib.suppress(OSError):
        for entry in os.scandir(os.path.join(home, _TOP)):
            if time.time() > max(_deadline_of(entry.path), entry.stat().st_mtime) + kept_seconds:
                remove_tree(os.fsencode(entry.path))


def _folder_of(home: str, run_key: bytes) -> str:
    store, _, run = run_key.rpartition(b"/")
    return os.path.join(home, _TOP, "-".join(hashlib.sha256(part).hexdigest()[:12] for part in (store, run)))


def _deadline_of(folder: str) -> float:
    with contextlib.suppress(OSError, ValueError), open(os.path.join(folder, _DEADLINE), "rb") as file:
        return float(file.read())
    return 0.0


def _read(path: str) -> _Record | None:
    with contextlib.suppress(OSError, DecodeError), open(path, "rb") as file:
        return msgpack.decode(file.read(), type=_Record)
    return None


def _lock_of(record: str) -> str:
    return record.rpartition("-")[0] + ".lock"


def _is_locked(path: str) -> bool:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return not try_lock(file, shared=True)
    return False


def _remove(record: str) -> None:
    for path in (record, record + ".order", record + ".taken") if record else ():
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
