"""Brings pauses, stops and questions to a run's job, and answers for a run that has none just now."""

import asyncio
import contextlib
import time

from msgspec import msgpack

from covey.model.control import ControlReply, ControlRequest, Status
from covey.model.errors import CoveyError
from covey.server.errors import Conflict, Refusal
from covey.server.register import Entry, RunIndex
from covey.server.runs import Active
from covey.server.state import State
from covey.store.mailbox import send_request

_BEGINS_WITHIN = 20.0
_STATUS_FRESH_FOR = 1.0


class Steering:
    def __init__(self, state: State, active: dict[int, Active]) -> None:
        self._state = state
        self._register = RunIndex(state.catalogue)
        self._active = active
        self._chores: set[asyncio.Task[object]] = set()

    async def ask(self, number: int, question: ControlRequest) -> Status:
        """A pause or stop is noted first, so that it holds after a restart."""
        if question.action == "status" or question.patterns:  # only the run can answer these
            deadline = time.monotonic() + _BEGINS_WITHIN
            while (run := self._active.get(number)) and not (run.has_mailbox or run.waits_for):
                if time.monotonic() > deadline:
                    break
                await asyncio.sleep(0.02)
        if not ((run := self._active.get(number)) and run.tally):
            if question.action == "status":
                return Status(number)
            raise Conflict(f"nothing to {question.action}: run {number} is over")
        if question.action != "status":
            run.glance = None
            run.glance_due = 0.0
            self._register.set_questions(number, _with(self._register.questions(number), question))
        if not run.has_mailbox:
            return self._answer_for(run, question)
        folder = self._state.store_folder(run.owner)
        data = await asyncio.to_thread(send_request, folder, number, msgpack.encode(question))
        answer = msgpack.decode(data, type=ControlReply) if data else ControlReply(Status(number))
        if answer.error:
            with contextlib.suppress(ValueError):
                (questions := self._register.questions(number)[::-1]).remove(question)
                self._register.set_questions(number, questions[::-1])
            raise Refusal(answer.error)
        return answer.status

    def _answer_for(self, run: Active, question: ControlRequest) -> Status:
        assert run.tally
        if question.action == "stop" and not question.patterns:
            run.stop_reason = question.reason
            if run.job:
                run.job.dismiss()
        summary = run.tally.summary
        paused = ControlRequest("pause") in self._register.questions(run.number)
        return Status(run.number, paused, [], 0 if question.patterns else summary.tasks - sum(summary.counts.values()))

    def glance(self, entry: Entry) -> Status:
        """The last status, at once. The run is asked again meanwhile, though not so often that it would slow."""
        if not (entry.is_active and (run := self._active.get(entry.number))):
            return Status(entry.number)
        if time.monotonic() > run.glance_due:
            run.glance_due = float("inf")
            self._chores.add(chore := asyncio.create_task(self._renew_glance(run)))
            chore.add_done_callback(self._chores.discard)
        return run.glance or Status(entry.number)

    async def _renew_glance(self, run: Active) -> None:
        began = time.monotonic()
        status = None
        with contextlib.suppress(CoveyError):
            status = await self.ask(run.number, ControlRequest("status", most=50))
        run.glance = status
        run.glance_due = began + max(_STATUS_FRESH_FOR, 20 * (time.monotonic() - began))


def _with(questions: list[ControlRequest], new: ControlRequest) -> list[ControlRequest]:
    if new.action == "unpause" and not new.patterns:
        return [question for question in questions if question.action == "stop"]
    return [*questions, new]
