"""The wrapper that runs a set-up unless its folder is complete, and removes the versions that no run uses."""

import contextlib
import fcntl
import os
import time
from collections.abc import Callable
from typing import IO

from covey.judge.evidence import ProcessExit
from covey.model.command import Command
from covey.model.text import escape_surrogates, to_text
from covey.model.verdict import Verdict
from covey.protocol.slot import AttemptFinished, TasksReturned
from covey.slot.attempt import AttemptRunner
from covey.system.fs import remove_tree, try_lock

_POLL_INTERVAL = 0.05
_COMPLETE = b".complete"
"""The ending of the file that marks a folder as filled. Each run that uses the folder has a shared lock on it."""
_in_use: list[IO[bytes]] = []


class SetupWrapper:
    """The CommandWrapper of a set-up. Workers and runs that share its folder take turns."""

    def __init__(self, runner: AttemptRunner) -> None:
        self._runner = runner
        self._folder = os.path.join(runner.config.work, runner.start.setups[runner.task.id])
        self._versions = os.path.dirname(self._folder)

    def run(self, inner: Callable[[], AttemptFinished | TasksReturned]) -> AttemptFinished | TasksReturned:
        runner = self._runner
        finished: AttemptFinished | TasksReturned = AttemptFinished(runner.task.id, runner.record)
        try:
            os.makedirs(self._versions, exist_ok=True)
            with open(self._versions + b"/lock", "ab") as lock:
                while not try_lock(lock):
                    if runner.inbox.is_cancelled():
                        runner.record.verdict = Verdict.CANCELLED
                        return finished
                    time.sleep(_POLL_INTERVAL)
                if os.path.exists(self._folder + _COMPLETE) and os.path.isdir(self._folder):
                    runner.record.verdict = Verdict.PASS
                else:
                    self._remove_unused()
                    os.mkdir(self._folder)
                    finished = inner()
                if runner.record.verdict is Verdict.PASS:
                    _in_use.append(open(self._folder + _COMPLETE, "a+b"))  # noqa: SIM115 (for as long as the slot lives)
                    fcntl.flock(_in_use[-1], fcntl.LOCK_SH)
        except OSError as error:
            runner.record.set_error(escape_surrogates(f"cannot make {to_text(self._folder)}: {error.strerror}"))
        return finished

    def execute(self, inner: Callable[[Command], ProcessExit], command: Command) -> ProcessExit:
        return inner(command)

    def _remove_unused(self) -> None:
        for name in {name.removesuffix(_COMPLETE) for name in os.listdir(self._versions)} - {b"lock"}:
            folder = os.path.join(self._versions, name)
            with contextlib.suppress(FileNotFoundError), open(folder + _COMPLETE, "r+b") as mark:
                if folder != self._folder and not try_lock(mark):
                    continue
                os.unlink(mark.name)
            remove_tree(folder)


def wrapper(runner: AttemptRunner) -> SetupWrapper:
    return SetupWrapper(runner)
