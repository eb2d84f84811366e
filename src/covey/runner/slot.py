"""A process that runs one task at a time, for as long as its coordinator lives."""

import contextlib
import socket

from covey.model.errors import RunError
from covey.runner.attempt import run_attempt
from covey.runner.inbox import Inbox
from covey.runner.messages import Broken, Configure, Ended, Start
from covey.runner.mirror import Mirror
from covey.runner.needed import NeededFolders
from covey.runner.system import system
from covey.runner.workspace import Workspace, slot_file


def serve(connection: socket.socket) -> None:
    # The name lacks "covey", so that `pkill -9 covey` leaves the slots to end their tasks.
    marks = system.claim_descendants("task-slot")
    inbox = Inbox(connection)
    if not isinstance(first := inbox.next_job(), Configure):
        return
    settings = first.settings
    settings.environment.update(marks)
    settings.environment[b"COVEY_METRICS"] = slot_file(settings, "metrics")
    with contextlib.closing(NeededFolders(settings)) as needed, contextlib.closing(Mirror(settings)) as mirror:
        while isinstance(start := inbox.next_job(), Start):
            try:
                answer = run_attempt(start, settings, inbox, Workspace(needed, mirror))
                if type(answer) is Ended and answer.lacked == "process":
                    answer.attempt.interference = answer.attempt.reason
                inbox.channel.send(answer)
            except RunError as error:
                inbox.channel.send(Broken(str(error)))
