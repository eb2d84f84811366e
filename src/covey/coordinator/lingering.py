"""Keeps track of the tasks that go on at a host while the coordinator is away, so that none runs twice unnoticed."""

import hashlib
import time
from collections.abc import Callable

from msgspec import Struct, msgpack

from covey.coordinator.resume import is_final
from covey.model.attempt import KeyParts
from covey.model.ids import readable_id, root_id
from covey.model.result import record_of
from covey.model.text import count, duration, join_truncated
from covey.model.worker import LingeringTask, Worker
from covey.protocol.slot import StartTask
from covey.scheduler import messages as m
from covey.scheduler.tasks import TaskTable
from covey.store.run import Run, recorded_results


class AwayWorker(Struct):
    """A lost worker, with the attempts that may be going on there."""

    worker: Worker
    cause: str
    deadline: float
    starts: list[m.StartAttempt]


def ended_ids(run: Run) -> set[str]:
    """Returns the tasks of an earlier run that had their result, and so are not waited for on a host."""
    return {result.id for result in recorded_results(run) if is_final(record_of(result))}


class LingerTracker:
    """A tracker of the tasks that go on at disconnected hosts.

    The scheduler starts each such task again, and its worker then takes over the running attempt: see `adopts`.
    """

    def __init__(self, seconds: float, table: TaskTable, ended: set[str] | None, warn: Callable[[str], object]) -> None:
        """`ended` is from `ended_ids`, or None if nothing can linger from before."""
        self._seconds = seconds
        self._table = table
        self._may_have_lingered = ended is not None
        self._known = ended or set()  # also the tasks that this process has started
        self._warn = warn
        self.away: dict[str, AwayWorker] = {}
        self._offered: dict[str, LingeringTask] = {}  # by id, those from before the resume
        self._returning: set[str] = set()  # the ids of those that this process has started
        self.first_positions: dict[int, None] = {}  # of the tasks that must start before others take their room
        self._joined: set[str] = set()

    @staticmethod
    def may_linger(start: m.StartAttempt) -> bool:
        """Says whether an attempt has a process of its own, which needs no other and no further order."""
        task = start.task
        is_shared = task.runner and (not task.test or task.test.is_stateful)
        return not (start.members or start.batch or is_shared)

    def is_returning(self, start: m.StartAttempt) -> bool:
        return start.is_pinned and start.task.id in self._returning

    def complete(self, start: m.StartAttempt, order: StartTask, declared: KeyParts) -> None:
        """Makes an order one for a task that may linger, or that does."""
        id = start.task.id
        self._known.add(id)
        offered = self._offered.pop(id, None)
        if self.may_linger(start):
            parts = start.task.essence(), order.needed, order.setups, declared
            order.fingerprint = hashlib.sha256(msgpack.encode(parts)).digest()
        is_same = offered and start.is_pinned and offered.fingerprint == order.fingerprint
        order.adopts = bool(is_same) or self.is_returning(start)
        self._returning.discard(id)
        if offered and not order.adopts:
            self._warn(f"{readable_id(id)} had lingered, but it or its files have changed, so it starts anew")

    def on_lost(self, worker: Worker, cause: str, starts: list[m.StartAttempt]) -> None:
        self.away[worker.name] = AwayWorker(worker, cause, time.monotonic() + self._seconds, starts)

    def expired(self) -> list[AwayWorker]:
        """Takes the workers that have been away for so long that their tasks have been stopped."""
        names = [name for name, away in self.away.items() if time.monotonic() > away.deadline]
        return [self.away.pop(name) for name in names]

    def on_joined(self, worker: Worker, starts: list[m.StartAttempt]) -> tuple[list[str], list[str]]:
        """Returns the ids that a worker is to adopt, and those to drop. `starts` are what it had when it was lost."""
        self._joined.add(worker.name)
        attempts = {start.task.id: start.attempt for start in starts}
        adopted = []
        dropped = []
        for task in worker.lingering or ():
            if task.state == "stopped":
                dropped.append(task)
            elif attempts.get(task.id) == task.attempt:
                self._returning.add(task.id)
                adopted.append(task.id)
            elif self._is_wanted(task.id):
                self._offered[task.id] = task
                adopted.append(task.id)
            else:
                dropped.append(task)
        if running := [readable_id(task.id) for task in dropped if task.state == "running"]:
            names = join_truncated(running, 5)
            self._warn(f"{worker.name} was still running {names}, which the run has gone on without; that is stopped")
        stopped = [readable_id(task.id) for task in dropped if task.state == "stopped" and task.id not in self._known]
        if stopped and self._may_have_lingered:
            names = join_truncated(stopped, 5)
            self._warn(f"{worker.name} had stopped {names}, as when --linger runs out, so that has run twice")
        return adopted, [task.id for task in dropped]

    def warnings(self, hosts: list[str]) -> list[str]:
        """Names those of the run's hosts on which tasks may still be going on at its end."""
        unreached = [name for name in hosts if name not in self._joined] if self._may_have_lingered else []
        texts = [
            f"{name} was not reached, so tasks that lingered there may have run twice, and may still run"
            for name in unreached
        ]
        for name, away in self.away.items():
            if away.starts:
                limit = duration(away.deadline - time.monotonic())
                texts.append(f"{count(len(away.starts), 'task')} may go on at {name} for up to {limit}")
        return texts

    def _is_wanted(self, id: str) -> bool:
        """Says whether a task from before the resume has no result, and has not started, nor has a need to run."""
        table = self._table
        root = table.config.source.matrix.position_of(root_id(id))
        if not self._may_have_lingered or id in self._known or root is None or table.verdict(root):
            return False
        if not all(need in table.config.earlier for need in table.needs(root)):
            return False
        self.first_positions[root] = None
        return True
