"""Discards attempts that must not count: observing disturbed them, a file was not shipped, or a listing is in doubt."""

import re

from covey.model.attempt import Attempt
from covey.model.found_test import unpack_tests
from covey.model.reads import Observation
from covey.model.task import Task
from covey.model.text import join_truncated
from covey.model.worker import Worker
from covey.protocol.slot import AttemptFinished, StartTask
from covey.scheduler import messages as m


class Restarts:
    """The tasks that start again because an attempt was discarded, by position."""

    def __init__(self, checkout: bytes) -> None:
        self._checkout = checkout
        self.unobserved: dict[int, str] = {}  # each with what has disturbed it
        self.relisted: dict[int, str] = {}  # each with the worker of its first listing
        self.missed: dict[int, list[str]] = {}

    def settle_observation(self, start: m.StartAttempt, order: StartTask, worker: Worker) -> None:
        """Has a task observed that gets only copies of its files, and none that would only have to start again."""
        task = start.task
        can_observe = worker.identity and not worker.identity.why_unobserved
        is_plain = task.rerun and not (start.members or start.device or (task.test and task.test.is_stateful))
        if worker.gets_files and can_observe and is_plain and not order.observation:
            order.observation = Observation(self._checkout, is_for_cache=False)
        if order.observation and (start.position in self.unobserved or _calls_sudo(task)):
            order.observation = None

    def discard(self, position: int, finished: AttemptFinished) -> m.TaskReturned | None:
        """Returns the scheduler's event if the attempt is to be discarded."""
        observed = finished.observed
        assert observed
        if finished.sent_later and not observed.is_always_disturbed:
            self.missed.setdefault(position, []).extend(finished.sent_later)
            return m.TaskReturned(position, restart="with more files")
        if observed.disturbance:
            self.unobserved[position] = observed.disturbance
            return m.TaskReturned(position, restart="unobserved")
        return None

    def relist(self, position: int, finished: AttemptFinished) -> m.TaskReturned | None:
        """Returns the scheduler's event if a listing has errors that may be its worker's, and no other has tried it."""
        attempt = finished.attempt
        if position in self.relisted or attempt.children not in finished.contents:
            return None
        if not any(
            test.outcome and test.outcome.verdict.red for test in unpack_tests(finished.contents[attempt.children])
        ):
            return None
        self.relisted[position] = attempt.worker
        return m.TaskReturned(position, restart="elsewhere", avoids_worker=True)

    def add_notes(self, position: int, attempt: Attempt) -> None:
        if cause := self.unobserved.get(position):
            attempt.notes.append(f"it was started a second time, unobserved: {cause}")
        if worker := self.relisted.get(position):
            attempt.notes.append(f"it was listed a second time, since some tests could not be collected on {worker}")
        if missed := self.missed.pop(position, None):
            names = join_truncated(list(dict.fromkeys(missed)), 3)
            attempt.notes.append(f"it missed {names}, which covey then sent, and ran again; name that in `inputs`")


def _calls_sudo(task: Task) -> bool:
    command = task.command
    text = b" ".join(command.script.texts) if command.script else command.argv[0]
    return not task.runner and bool(re.search(rb"(?:^|[\s;&|(/])(?:sudo|doas|pkexec)(?:\s|$)", text))
