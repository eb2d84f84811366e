"""Answers the slots and programs that come to a steward, each in a thread."""

import contextlib
import select
import socket
import threading
import time
from collections.abc import Callable

from msgspec import msgpack

from covey.devices import programs
from covey.devices.deployment import Deployer
from covey.devices.lifecycle import DeviceLifecycle
from covey.devices.services import ServiceManager, ServiceProcess
from covey.files.manifest import ManifestBuilder
from covey.model.errors import RunError
from covey.model.text import escape_surrogates, to_text
from covey.protocol import device as s
from covey.protocol.slot import SlotConfig
from covey.system.ipc import Channel
from covey.system.limits import start_thread

_TIME_TO_DIE = 0.1
"""A dying service closes its connections before it ends, so the task that this fails may end first."""
_DECODER: msgpack.Decoder[s.DaemonRequest] = msgpack.Decoder(s.DaemonRequest)


class RequestHandler:
    def __init__(
        self, settings: SlotConfig, mark: str, tenure: DeviceLifecycle | None, on_trouble: Callable[[], object]
    ) -> None:
        self._mark = mark
        self._tenure = tenure
        self._on_trouble = on_trouble
        manifests = ManifestBuilder(tenure.remote.sources if tenure and tenure.remote else {})
        self.services = ServiceManager(settings, mark, tenure, manifests)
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
                Channel(connection, _DECODER).send(s.RequestFailed(str(error), is_interference=True))

    def attend(self, connection: socket.socket) -> None:
        channel = Channel(connection, _DECODER)
        used = list[ServiceProcess]()
        # Nothing comes while a request is open, so whatever can be read is the line's end.
        programs.give_up_when(lambda: self.is_closing or select.select([connection], [], [], 0)[0])
        has_deployed = False
        with connection:
            while not channel.closed:
                for request in channel.receive():
                    has_deployed = isinstance(request, s.DeployTask)
                    with self.turn:
                        channel.send(self._reply(request, used))
        with self.turn, programs.patiently(), contextlib.suppress(RunError):
            if has_deployed and self._deployer and self._deployer.is_busy and not self.is_closing:
                self._deployer.collect(was_whole=False, wants_files=False)

    def _reply(self, request: s.DaemonRequest, used: list[ServiceProcess]) -> s.DaemonReply:
        try:
            if self.trouble:
                return s.RequestFailed(self.trouble, blames_device=True)
            try:
                return self._do(request, used)
            except s.DaemonError as refusal:
                refused = refusal.refused
            except (RunError, OSError) as error:
                refused = s.RequestFailed(escape_surrogates(str(error)))
            return self._examine() or refused
        except programs.Abandoned:
            return s.RequestFailed("its device was taken away", blames_device=True)

    def _do(self, request: s.DaemonRequest, used: list[ServiceProcess]) -> s.DaemonReply:
        tenure = self._tenure
        deployer = self._deployer
        if isinstance(request, s.StartService):
            used.append(console := self.services.serve(request))
            return s.PlaceholderValues(console.values)
        if isinstance(request, s.StopServices):
            self.services.stop([console.service.name for console in used])
            return s.PlaceholderValues()
        if isinstance(request, s.CheckHealth):
            return (request.has_failure and self._examine()) or _review(used, request.has_failure)
        assert tenure and deployer
        if deployer.is_busy and not isinstance(request, s.CollectTask):  # its slot was killed
            deployer.collect(was_whole=False, wants_files=False)
        if isinstance(request, s.DeployTask):
            return deployer.deploy(request.task, request.root, request.folders)
        if isinstance(request, s.CollectTask):
            deployer.collect(request.was_whole, request.has_metrics)
            return s.PlaceholderValues()
        self._task = ""
        is_sick = "health" in tenure.device.hooks and self._examine()
        self._task = request.task
        return is_sick or s.PlaceholderValues(
            tenure.values, {mark.encode(): b"1" for mark in (self._mark, f"{self._mark}_user")}
        )

    def _examine(self) -> s.RequestFailed | None:
        if not (self._tenure and (complaint := self._tenure.complaint())):
            return None
        self.complaint = f"{complaint} (it was lost while {self._task} ran)" if self._task else complaint
        self.trouble = f"its device {self._tenure.device.name} failed: {complaint}"
        if self._deployer:
            self._deployer.is_busy = False
        self._on_trouble()
        return s.RequestFailed(self.trouble, blames_device=True)


def _review(used: list[ServiceProcess], has_failure: bool) -> s.HealthReport:
    reviewed = s.HealthReport()
    deadline = time.monotonic() + _TIME_TO_DIE
    for console in used:
        if has_failure:
            console.wait_for_end(max(0.0, deadline - time.monotonic()))
        if trouble := console.trouble():
            text = f"the service {console.service.name} {trouble} during the task"
            reviewed.death = reviewed.death or text
            reviewed.crash = reviewed.crash or (text if console.crash else "")
            tail = " | ".join(escape_surrogates(to_text(console.tail())).splitlines()[-5:])[-600:]
            reviewed.notes.append(f"{text}; its last lines: {tail}" if tail else text)
    return reviewed
