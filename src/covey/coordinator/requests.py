"""Answers what `covey pause`, `unpause`, `stop`, `status` and `tail` ask of a run from another process."""

import itertools
import time
from collections.abc import Callable

from msgspec import DecodeError, Struct, msgpack
from msgspec.structs import replace

from covey.coordinator.attempts import AttemptTracker
from covey.model.control import ControlReply, ControlRequest, Status, TaskStatus
from covey.model.errors import InputError
from covey.model.ids import id_matcher, spellings, turns_meant, with_sorted_axes
from covey.protocol.slot import PeekTask, TaskPeeked
from covey.scheduler import messages as m
from covey.scheduler.scheduler import Scheduler
from covey.scheduler.status import StatusView
from covey.suite.plan import Plan

_PEEK_TIMEOUT = 2.0
_MAX_PEEKS = 1000  # for one request


class _PendingReply(Struct):
    """A status that waits for what its tasks' slots have to add."""

    status: Status
    send: Callable[[bytes], object]
    deadline: float
    indexes: dict[int, int] = {}  # by the number of each PeekTask without a reply, that of its task in the status


class ControlHandler:
    """A handler of one run's control requests. It gives the scheduler its events through `handle`."""

    def __init__(
        self,
        run: int,
        plan: Plan,
        scheduler: Scheduler,
        attempts: AttemptTracker,
        handle: Callable[[m.SchedulerEvent], None],
    ) -> None:
        self._run = run
        self._plan = plan
        self._scheduler = scheduler
        self._attempts = attempts
        self._handle = handle
        self._pending: list[_PendingReply] = []
        self._peek_numbers = itertools.count()

    def answer(self, data: bytes, send: Callable[[bytes], object]) -> None:
        try:
            request = msgpack.decode(data, type=ControlRequest)
            status = self._followed(request.patterns[0]) if request.action == "tail" else self._carry_out(request)
            pending = _PendingReply(status, send, time.monotonic() + _PEEK_TIMEOUT)
            if request.wants_progress or request.action == "tail":
                self._ask_slots(request, pending)
        except DecodeError:
            error = f"run {self._run} was started by another version of covey; use that one"
            send(msgpack.encode(ControlReply(Status(self._run), error)))
        except InputError as error:
            send(msgpack.encode(ControlReply(Status(self._run), str(error))))
        else:
            self._pending.append(pending)
            self.send_replies()

    def on_peeked(self, peeked: TaskPeeked) -> None:
        for pending in self._pending:
            if (index := pending.indexes.pop(peeked.request, None)) is not None:
                tasks = pending.status.tasks
                tasks[index] = replace(
                    tasks[index],
                    last_line=peeked.last_line,
                    metrics=peeked.metrics,
                    output=peeked.output,
                    series=peeked.series,
                )
        self.send_replies()

    def send_replies(self, is_over: bool = False) -> None:
        """Sends the replies that are complete, or have waited long enough for a worker."""
        now = time.monotonic()
        for pending in [each for each in self._pending if is_over or not each.indexes or now > each.deadline]:
            self._pending.remove(pending)
            pending.send(msgpack.encode(ControlReply(pending.status)))

    def _ask_slots(self, request: ControlRequest, pending: _PendingReply) -> None:
        entries = {entry.task.id: entry for entry in self._scheduler.table.running.values()}
        for index, task in enumerate(pending.status.tasks[:_MAX_PEEKS]):
            entry = entries.get(task.id)
            if entry and entry.allocation and task.seconds is not None:
                members = entry.members or [entry.allocation]
                if not 0 <= request.rank < len(members):
                    raise InputError(f"{task.id} has no rank {request.rank}")
                order = PeekTask(
                    task.id, next(self._peek_numbers), request.action == "tail", request.since, request.wants_series
                )
                pending.indexes[order.request] = index
                self._attempts.send(members[request.rank].slot, order)

    def _followed(self, text: str) -> Status:
        """Returns the status of the unfinished task that a user means, if any. A running one comes first."""
        table = self._scheduler.table
        view = StatusView(self._scheduler)
        running = {entry.task.id: position for position, entry in table.running.items()}
        position = running.get(text, self._plan.matrix.position_of(with_sorted_axes(text)))
        if position is None:
            by_id = running if turns_meant(text, running) else {id: each for each, id in view.unfinished()}
            meant = turns_meant(text, by_id)
            position = by_id[meant[0]] if meant else None
        if position is None or table.verdict(position):
            return Status(self._run)
        return Status(self._run, table.is_paused, [self._status(view, position, table.id(position))], 1)

    def _status(self, view: StatusView, position: int, id: str) -> TaskStatus:
        started = self._attempts.started_at.get(position)
        return view.status(position, id, None if started is None else time.monotonic() - started)

    def _carry_out(self, request: ControlRequest) -> Status:
        """Returns the status of the tasks that are meant, from before the request."""
        table = self._scheduler.table
        view = StatusView(self._scheduler)
        tasks = view.unfinished()
        positions = None
        if request.patterns:
            matches = id_matcher([*request.patterns, *(f"{pattern}/*" for pattern in request.patterns)])
            meant = set(
                self._plan.graph.with_members(
                    position for position, id in view.unfinished() if any(map(matches, spellings(id)))
                )
            )
            if not meant:
                pattern = request.patterns[0]
                raise InputError(f"-k {pattern} matches no unfinished task of run {self._run}; see `covey status`")
            chosen = {position: id for position, id in tasks if position in meant}
            tasks = iter(chosen.items())
            positions = list(chosen)
        shown = [self._status(view, position, id) for position, id in itertools.islice(tasks, request.most)]
        status = Status(self._run, table.is_paused, shown, table.unfinished if positions is None else len(positions))
        if request.action == "stop":
            self._handle(m.StopRequested(request.reason, request.at_once, positions))
        elif request.action == "unpause" and positions and table.is_paused:
            raise InputError(f"all of run {self._run} is paused; unpause it without -k")
        elif request.action != "status":
            self._handle(m.PauseRequested(request.action == "pause", positions))
        return status
