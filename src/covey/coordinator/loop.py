"""Carries the dispatcher's instructions out, and brings it the facts."""

from __future__ import annotations

import functools
import time
from collections import defaultdict, deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from covey.backends.local import LocalBackend
from covey.coordinator.control import Control, wishes_of
from covey.coordinator.retrying import check_retry
from covey.coordinator.trees import Trees
from covey.dispatch import messages as m
from covey.dispatch.dispatcher import BATCH, Dispatcher
from covey.model.attempt import Attempt, Contents
from covey.model.events import AttemptStarted, Event, TaskEnded
from covey.model.result import Origin, Result
from covey.runner import messages as orders
from covey.store.mailbox import answer_requests
from covey.store.writer import RunWriter
from covey.suite.plan import Plan

if TYPE_CHECKING:
    from covey.coordinator.caching import Caching
    from covey.runner.gpus import Gpus

_GLANCE = 0.05

Listener = Callable[[Event], object]


class Coordinator:
    def __init__(
        self,
        plan: Plan,
        dispatcher: Dispatcher,
        backend: LocalBackend,
        writer: RunWriter,
        origin: Origin,
        trees: Trees,
        caching: Caching | None,
        gpus: Gpus | None,
        control: Control,
        listener: Listener | None,
    ) -> None:
        self._plan, self._dispatcher, self._backend, self._writer = plan, dispatcher, backend, writer
        self._origin, self._trees, self._caching, self._gpus = origin, trees, caching, gpus
        self._control, self._listener = control, listener
        self.listener_error: BaseException | None = None
        self._lines: dict[int, deque[m.Start]] = defaultdict(deque)
        """For each slot, the task that it runs and those lined up behind it."""
        self._since: dict[int, float] = {}
        self._contents: dict[int, Contents] = {}
        self._failed: dict[int, list[Attempt]] = {}
        self._hits: deque[tuple[int, orders.Ended]] = deque()
        self._closed: m.Close | None = None

    def run(self, submitted: m.Submitted, run_folder: str) -> str:
        """Returns why the run was stopped, if it was."""
        run, wishes, hits, next_glance = submitted.run, wishes_of(self._control), self._hits, 0.0
        self._handle(submitted)
        while not self._closed:
            answers = self._backend.wait(0 if self._dispatcher.has_more or wishes or hits else _GLANCE)
            # Wishes first, so that no retry or further task starts after Ctrl-C.
            while wishes:
                if fact := wishes.popleft()(run):
                    self._handle(fact)
            for slot, answer in answers:
                if isinstance(answer, orders.Ended):
                    self._on_ended(slot, answer)
                else:
                    self._on_returned(slot, answer.ids)
            for _ in range(BATCH if hits else 0):
                if hits and not wishes:
                    self._on_ended(*hits.popleft())
            if self._dispatcher.has_more:
                self._handle(m.Nudged())
            if (now := time.monotonic()) > next_glance:
                next_glance = now + _GLANCE
                answer_requests(run_folder, self._answer)
            if self._writer.failure:
                raise self._writer.failure
        return self._closed.stop_reason

    def tell(self, event: Event) -> None:
        if not self._listener:
            return
        try:
            self._listener(event)
        except BaseException as error:  # raised again once the tasks are stopped and their results kept
            self._listener, self.listener_error = None, error
            self._control.stop(f"the event listener raised {type(error).__name__}")

    def _handle(self, fact: m.Fact) -> None:
        send = self._backend.send
        for step in self._dispatcher.handle(fact):
            if type(step) is m.Start:
                self._start(step)
            elif type(step) is m.Finish:
                self._finish(step)
            elif isinstance(step, m.Cancel):
                send(step.slot, orders.Cancel(step.id, step.reason, step.at_once))
            elif isinstance(step, m.Freeze):
                send(step.slot, orders.Pause(step.id, step.frozen))
            elif isinstance(step, m.Announce):
                self.tell(step.event)
            elif isinstance(step, m.Close):
                self._closed = step

    def _start(self, step: m.Start) -> None:
        task = step.task
        (line := self._lines[step.slot]).append(step)
        order = orders.Start(task, step.attempt, step.cpus)
        if task.command.needs:
            order.needed = self._trees.needed_files(task)
        if self._gpus:
            order.env = self._gpus.variables(step.gpus)
        if task.cache and self._caching and step.attempt == 1 and (hit := self._caching.look_up(step.position, order)):
            self._hits.append((step.slot, orders.Ended(hit, {})))
            return
        self._backend.send(step.slot, order)
        if len(line) == 1:
            self._note_start(line)

    def _note_start(self, line: deque[m.Start]) -> None:
        if line and (step := line[0]).position not in self._since:
            self._since[step.position] = time.monotonic()
            self.tell(AttemptStarted(step.task.id, step.attempt, step.slot))

    def _on_returned(self, slot: int, ids: list[str]) -> None:
        line = self._lines[slot]
        returned = [start for start in line if start.task.id in ids]
        self._lines[slot] = deque(start for start in line if start.task.id not in ids)
        for start in returned:
            self._since.pop(start.position, None)
            self._handle(m.Returned(start.run, start.position))

    def _on_ended(self, slot: int, answer: orders.Ended) -> None:
        line = self._lines[slot]
        start, attempt, has_followers = line.popleft(), answer.attempt, bool(line)
        position, fact = start.position, m.AttemptEnded(start.run, start.position, attempt)
        self._since.pop(position, None)
        if answer.contents:
            self._contents.setdefault(position, {}).update(answer.contents)
        if start.task.retries:
            for earlier in self._failed.get(position, ()):
                check_retry(attempt, earlier, self._contents.get(position, {}))
            if start.task.is_retried_after(attempt):
                self._failed.setdefault(position, []).append(attempt)
        if start.gpus and self._gpus:
            attempt.gpus = ",".join(self._gpus.entries[index] for index in start.gpus)
        if attempt.children or attempt.files:
            self._trees.after_attempt(start.task, fact, functools.partial(self._read, answer.contents))
        if start.task.cache and self._caching:
            self._caching.after_attempt(position, attempt)
        self._handle(fact)
        if has_followers:
            self._note_start(line)

    def _finish(self, step: m.Finish) -> None:
        record, origin = step.record, self._origin
        if contents := self._contents.pop(record.position, None):  # the store may not have them yet
            origin = Origin(origin.folder, origin.run, functools.partial(self._read, contents))
        self._failed.pop(record.position, None)
        self._writer.add(record, contents, self._caching.change_for(record) if self._caching else None)
        self._plan.note(record)
        self.tell(TaskEnded(Result(record, origin)))

    def _read(self, contents: Contents, digest: str) -> bytes:
        return contents.get(digest) or self._origin.read(digest)

    def _answer(self, question: bytes) -> bytes:
        from covey.coordinator.steering import answer

        if self._closed:
            return b""
        run = self._origin.run
        return answer(question, run, self._plan, self._dispatcher.view(run), self._since, self._handle)
