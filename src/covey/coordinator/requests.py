"""Answers what `covey pause`, `unpause`, `stop` and `status` ask of a run from another process."""

import itertools
import time
from collections.abc import Callable, Mapping

from msgspec import DecodeError, Struct, msgpack

from covey.model.control import ControlReply, ControlRequest, Status
from covey.model.errors import InputError
from covey.model.ids import id_matcher, spellings
from covey.scheduler import messages as m
from covey.scheduler.scheduler import Scheduler
from covey.scheduler.status import StatusView
from covey.suite.plan import Plan


class ControlHandler(Struct):
    """The answerer of one run's control requests. It gives the scheduler its events through `handle`."""

    run: int
    plan: Plan
    scheduler: Scheduler
    started_at: Mapping[int, float]  # for each task that has started, by position
    handle: Callable[[m.SchedulerEvent], None]

    def answer(self, data: bytes) -> bytes:
        try:
            reply = ControlReply(self._carry_out(msgpack.decode(data, type=ControlRequest)))
        except DecodeError:
            reply = ControlReply(
                Status(self.run), f"run {self.run} was started by another version of covey; use that one"
            )
        except InputError as error:
            reply = ControlReply(Status(self.run), str(error))
        return msgpack.encode(reply)

    def _carry_out(self, request: ControlRequest) -> Status:
        """Returns the status of the tasks that are meant, from before the request."""
        table = self.scheduler.table
        view = StatusView(self.scheduler)
        tasks = view.unfinished()
        positions = None
        if request.patterns:
            matches = id_matcher([*request.patterns, *(f"{pattern}/*" for pattern in request.patterns)])
            meant = set(
                self.plan.graph.with_members(
                    position for position, id in view.unfinished() if any(map(matches, spellings(id)))
                )
            )
            if not meant:
                pattern = request.patterns[0]
                raise InputError(f"-k {pattern} matches no unfinished task of run {self.run}; see `covey status`")
            chosen = {position: id for position, id in tasks if position in meant}
            tasks = iter(chosen.items())
            positions = list(chosen)
        now = time.monotonic()
        shown = [
            view.status(position, id, now - self.started_at[position] if position in self.started_at else None)
            for position, id in itertools.islice(tasks, request.most)
        ]
        status = Status(self.run, table.is_paused, shown, table.unfinished if positions is None else len(positions))
        if request.action == "stop":
            self.handle(m.StopRequested(request.reason, request.at_once, positions))
        elif request.action == "unpause" and positions and table.is_paused:
            raise InputError(f"all of run {self.run} is paused; unpause it without -k")
        elif request.action != "status":
            self.handle(m.PauseRequested(request.action == "pause", positions))
        return status
