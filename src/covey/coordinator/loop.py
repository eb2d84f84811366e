"""Carries the dispatcher's instructions out, and brings it the facts."""

from collections.abc import Callable

from covey.backends.local import LocalBackend
from covey.coordinator.control import Control, wishes_of
from covey.dispatch import messages as m
from covey.dispatch.dispatcher import Dispatcher
from covey.model.attempt import Contents
from covey.model.events import AttemptStarted, Event, RunStarted, TaskEnded
from covey.model.result import Result
from covey.runner import messages as orders
from covey.store.database import Database
from covey.store.run import read_content
from covey.store.writer import RunWriter
from covey.suite.plan import Plan

_LONGEST_WAIT = 0.05

Listener = Callable[[Event], object]


class Coordinator:
    def __init__(
        self, plan: Plan, database: Database, backend: LocalBackend, control: Control, listener: Listener | None
    ) -> None:
        self._plan, self._database, self._backend = plan, database, backend
        self._control, self._listener = control, listener
        self._listener_error: BaseException | None = None
        self._positions: dict[int, int] = {}
        """Of the task in each slot."""
        self._contents: dict[int, Contents] = {}
        self._closed: m.Close | None = None

    def run(self, slots: int, max_failures: int | None) -> int:
        """Returns the run's number."""
        plan = self._plan
        self._dispatcher = Dispatcher(slots)
        self._writer = writer = RunWriter(self._database, plan.matrix, plan.selection.packed(), slots)
        stop_reason, warnings = "covey could not go on", []
        try:
            self._tell(RunStarted(writer.number, len(plan.matrix.positions()), slots))
            stop_reason = self._loop(m.Submitted(writer.number, plan.tasks(), max_failures))
            warnings = plan.warnings()
        finally:
            writer.close(stop_reason, warnings)
        if self._listener_error:
            raise self._listener_error
        return writer.number

    def _loop(self, submitted: m.Submitted) -> str:
        run, wishes = submitted.run, wishes_of(self._control)
        self._handle(submitted)
        while not self._closed:
            ended = self._backend.wait(0 if self._dispatcher.has_more or wishes else _LONGEST_WAIT)
            # Wishes first, so that no retry or further task starts after Ctrl-C.
            while wishes:
                if fact := wishes.popleft()(run):
                    self._handle(fact)
            for slot, answer in ended:
                position = self._positions.pop(slot)
                if answer.contents:
                    self._contents.setdefault(position, {}).update(answer.contents)
                self._handle(m.AttemptEnded(run, position, answer.attempt))
            if self._dispatcher.has_more:
                self._handle(m.Nudged())
            if self._writer.failure:
                raise self._writer.failure
        return self._closed.stop_reason

    def _handle(self, fact: m.Fact) -> None:
        send = self._backend.send
        for step in self._dispatcher.handle(fact):
            if type(step) is m.Start:
                self._positions[step.slot] = step.position
                send(step.slot, orders.Start(step.task, step.attempt))
                self._tell(AttemptStarted(step.task.id, step.attempt, step.slot))
            elif type(step) is m.Finish:
                self._finish(step)
            elif isinstance(step, m.Cancel):
                send(step.slot, orders.Cancel(step.reason, step.at_once))
            elif isinstance(step, m.Freeze | m.Thaw):
                send(step.slot, orders.Pause() if isinstance(step, m.Freeze) else orders.Unpause())
            elif isinstance(step, m.Announce):
                self._tell(step.event)
            elif isinstance(step, m.Close):
                self._closed = step

    def _finish(self, step: m.Finish) -> None:
        record, database = step.record, self._database
        contents = self._contents.pop(record.position, {})
        self._writer.add(record, contents)
        self._plan.note(record)
        self._tell(TaskEnded(Result(record, lambda digest: contents.get(digest) or read_content(database, digest))))

    def _tell(self, event: Event) -> None:
        if not self._listener:
            return
        try:
            self._listener(event)
        except BaseException as error:  # raised again once the tasks are stopped and their results kept
            self._listener, self._listener_error = None, error
            self._control.stop(f"the event listener raised {type(error).__name__}")
