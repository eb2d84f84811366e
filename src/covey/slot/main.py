"""The main loop of a slot process, and the table of the wrappers that it can put around a task."""

import contextlib
import os
import socket
from collections.abc import Callable
from importlib import import_module

from covey.files.copies import NeededFolders, ShippedFiles
from covey.model.errors import RunError
from covey.model.task import DEFAULT_GRACE
from covey.protocol.slot import CheckReads, ConfigureSlot, PreloadRunner, SlotFailed, StartTask
from covey.slot.attempt import AttemptRunner
from covey.slot.inbox import SlotInbox
from covey.slot.workspace import Workspace, slot_file
from covey.system.host import native
from covey.system.processes import end_spared

WRAPPERS: dict[str, Callable[[StartTask], object]] = {
    "covey.slot.setup": lambda start: start.is_setup,
    "covey.slot.checkpoint": lambda start: start.checkpoint,
    "covey.slot.observation": lambda start: start.observation,
    "covey.slot.device": lambda start: start.daemons,
}
"""For each wrapper, the outermost first: the module whose `wrapper(runner)` makes it, and which tasks need it."""


def serve(connection: socket.socket) -> None:
    """Runs one task at a time, for as long as the worker lives."""
    # The name lacks "covey", so that `pkill -9 covey` leaves the slots to end their tasks.
    marks = native.claim_descendants("task-slot")
    inbox = SlotInbox(connection)
    first = inbox.next_order()
    if not isinstance(first, ConfigureSlot):
        return
    config = first.config
    config.environment.update(marks)
    config.environment[b"COVEY_METRICS"] = slot_file(config, "metrics")
    with contextlib.suppress(OSError):  # a task that needs the folder will say so
        os.mkdir(os.path.dirname(config.environment[b"COVEY_METRICS"]))
    with contextlib.ExitStack() as stack:
        needed = stack.enter_context(contextlib.closing(NeededFolders(config)))
        shipped = stack.enter_context(contextlib.closing(ShippedFiles(config)))
        stack.callback(end_spared, DEFAULT_GRACE)
        adapters = None
        while isinstance(order := inbox.next_order(), StartTask | PreloadRunner | CheckReads):
            if isinstance(order, CheckReads):
                from covey.slot.observation import check_reads

                inbox.channel.send(check_reads(order, config, inbox))
                continue
            start = order if isinstance(order, StartTask) else order.listing
            workspace = Workspace(needed, shipped)
            if start.task.runner and not adapters:
                from covey.slot.tests import RunnerSlot

                adapters = stack.enter_context(contextlib.closing(RunnerSlot(config, inbox)))
            if adapters and start is not order:
                adapters.preload(start, workspace)
                continue
            runner = adapters.attempt(start, workspace) if adapters else AttemptRunner(start, config, inbox, workspace)
            inbox.answer = runner.answer
            for module, is_needed in reversed(WRAPPERS.items()):
                if is_needed(start):
                    runner.wrap(import_module(module).wrapper(runner))
            try:
                inbox.channel.send(runner.run())
            except RunError as error:
                inbox.channel.send(SlotFailed(str(error)))
