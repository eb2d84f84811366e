"""A process that runs one task at a time, for as long as its coordinator lives."""

import contextlib
import socket

from covey.files.copies import NeededFolders, ShippedFiles
from covey.model.errors import RunError
from covey.protocol.slot import AttemptFinished, ConfigureSlot, SlotFailed, StartTask
from covey.slot.attempt import run_attempt
from covey.slot.inbox import Inbox
from covey.slot.workspace import Workspace, slot_file
from covey.system.host import native


def serve(connection: socket.socket) -> None:
    # The name lacks "covey", so that `pkill -9 covey` leaves the slots to end their tasks.
    marks = native.claim_descendants("task-slot")
    inbox = Inbox(connection)
    if not isinstance(first := inbox.next_job(), ConfigureSlot):
        return
    settings = first.settings
    settings.environment.update(marks)
    settings.environment[b"COVEY_METRICS"] = slot_file(settings, "metrics")
    with contextlib.closing(NeededFolders(settings)) as needed, contextlib.closing(ShippedFiles(settings)) as mirror:
        while isinstance(start := inbox.next_job(), StartTask):
            try:
                answer = run_attempt(start, settings, inbox, Workspace(needed, mirror))
                if type(answer) is AttemptFinished and answer.lacked == "process":
                    answer.attempt.interference = answer.attempt.reason
                inbox.channel.send(answer)
            except RunError as error:
                inbox.channel.send(SlotFailed(str(error)))
