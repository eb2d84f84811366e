"""Answers the slots and programs that come to a steward, each in a thread."""

import contextlib
import select
import socket
import threading
import time
from collections.abc import Callable

from msgspec import msgpack

from covey.cache.manifest import Manifests
from covey.devices import processes
from covey.devices.console import Console
from covey.devices.deployment import Deployer
from covey.devices.services import Services
from covey.devices.tenure import Tenure
from covey.model.errors import RunError
from covey.model.ids import to_text, unicode
from covey.runner import steward_line as s
from covey.runner.messages import Channel, Settings
from covey.runner.process_limit import start_thread

_TIME_TO_DIE = 0.1
"""A dying service closes its connections before it ends, so the task that this fails may end first."""
_DECODER: msgpack.Decoder[s.Request] = msgpack.Decoder(s.Request)


class Desk:
    def __init__(self, settings: Settings, mark: str, tenure: Tenure | None, on_trouble: Callable[[], object]) -> None:
        self._mark, self._tenure, self._on_trouble = mark, tenure, on_trouble
        manifests = Manifests(tenure.remote.sources if tenure and tenure.remote else {})
        self.services = Services(settings, mark, tenure, manifests)
        self._deployer = Deployer(tenure, "task", manifests) if tenure else None
        self.turn = threading.Lock() if tenure else contextlib.nullcontext()
        """Held for whatever is done to the device."""
        self.trouble = ""
        """Why the device is not to be used just now."""
        self.complaint = ""
        """Its health check's, if that is why."""
        self.is_closing = False
        self._task = ""
        """The id of the task that has the device."""

    def attend_in_thread(self, connection: socket.socket) -> None:
        try:
            start_thread(self.attend, connection)
        except RunError as error:
            with connection:
                Channel(connection, _DECODER).send(s.Refused(str(error), is_interference=True))

    def attend(self, connection: socket.socket) -> None:
        channel, used = Channel(connection, _DECODER), list[Console]()
        # Nothing comes while a request is open, so whatever can be read is the line's end.
        processes.give_up_when(lambda: self.is_closing or select.select([connection], [], [], 0)[0])
        has_deployed = False
        with connection:
            while not channel.closed:
                for request in channel.receive():
                    has_deployed = isinstance(request, s.Deploy)
                    with self.turn:
                        channel.send(self._reply(request, used))
        with self.turn, processes.patiently(), contextlib.suppress(RunError):
            if has_deployed and self._deployer and self._deployer.is_busy and not self.is_closing:
                self._deployer.collect(was_whole=False, wants_files=False)

    def _reply(self, request: s.Request, used: list[Console]) -> s.Reply:
        try:
            if self.trouble:
                return s.Refused(self.trouble, blames_device=True)
            try:
                return self._do(request, used)
            except s.Refusal as refusal:
                refused = refusal.refused
            except (RunError, OSError) as error:
                refused = s.Refused(unicode(str(error)))
            return self._examine() or refused
        except processes.Abandoned:
            return s.Refused("its device was taken away", blames_device=True)

    def _do(self, request: s.Request, used: list[Console]) -> s.Reply:
        tenure, deployer = self._tenure, self._deployer
        if isinstance(request, s.Serve):
            used.append(console := self.services.serve(request))
            return s.Values(console.values)
        if isinstance(request, s.Dismiss):
            self.services.stop([console.service.name for console in used])
            return s.Values()
        if isinstance(request, s.Review):
            return (request.has_failure and self._examine()) or _review(used, request.has_failure)
        assert tenure and deployer
        if deployer.is_busy and not isinstance(request, s.Collect):  # its slot was killed
            deployer.collect(was_whole=False, wants_files=False)
        if isinstance(request, s.Deploy):
            return deployer.deploy(request.task, request.root, request.folders)
        if isinstance(request, s.Collect):
            deployer.collect(request.was_whole, request.has_metrics)
            return s.Values()
        self._task = ""
        is_sick = "health" in tenure.device.hooks and self._examine()
        self._task = request.task
        return is_sick or s.Values(tenure.values, {mark.encode(): b"1" for mark in (self._mark, f"{self._mark}_user")})

    def _examine(self) -> s.Refused | None:
        if not (self._tenure and (complaint := self._tenure.complaint())):
            return None
        self.complaint = f"{complaint} (it was lost while {self._task} ran)" if self._task else complaint
        self.trouble = f"its device {self._tenure.device.name} failed: {complaint}"
        if self._deployer:
            self._deployer.is_busy = False
        self._on_trouble()
        return s.Refused(self.trouble, blames_device=True)


def _review(used: list[Console], has_failure: bool) -> s.Reviewed:
    reviewed = s.Reviewed()
    deadline = time.monotonic() + _TIME_TO_DIE
    for console in used:
        if has_failure:
            console.wait_for_end(max(0.0, deadline - time.monotonic()))
        if trouble := console.trouble():
            text = f"the service {console.service.name} {trouble} during the task"
            reviewed.death = reviewed.death or text
            reviewed.crash = reviewed.crash or (text if console.crash else "")
            tail = " | ".join(unicode(to_text(console.tail())).splitlines()[-5:])[-600:]
            reviewed.notes.append(f"{text}; its last lines: {tail}" if tail else text)
    return reviewed
