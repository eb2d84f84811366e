"""Answers the requests that slots and programs send to a device daemon, with a thread for each connection."""

import contextlib
import select
import socket
import threading
import time
from collections.abc import Callable

from msgspec import msgpack

from covey.devices import programs
from covey.devices.deployment import DeviceDeployer
from covey.devices.lifecycle import DeviceLifecycle
from covey.devices.services import ServiceManager, ServiceProcess
from covey.files.manifest import ManifestBuilder
from covey.model.errors import RunError
from covey.model.text import escape_surrogates, to_text
from covey.protocol import device as p
from covey.protocol.slot import SlotConfig
from covey.system.ipc import Channel
from covey.system.limits import start_thread

_TIME_TO_DIE = 0.1  # a dying service closes its connections before it ends, so a task that it fails may end first
_DECODER: msgpack.Decoder[p.DaemonRequest] = msgpack.Decoder(p.DaemonRequest)


class RequestHandler:
    """Answers a daemon's requests. It calls `on_unhealthy` when the device fails its health check."""

    def __init__(
        self, config: SlotConfig, mark: str, lifecycle: DeviceLifecycle | None, on_unhealthy: Callable[[], object]
    ) -> None:
        self._mark = mark
        self._lifecycle = lifecycle
        self._on_unhealthy = on_unhealthy
        manifests = ManifestBuilder(lifecycle.shell.sources if lifecycle and lifecycle.shell else {})
        self.services = ServiceManager(config, mark, lifecycle, manifests)
        self._deployer = DeviceDeployer(lifecycle, "task", manifests, config) if lifecycle else None
        self.device_lock = threading.Lock() if lifecycle else contextlib.nullcontext()  # held while the device is used
        self.unavailable = ""  # why the device is not to be used just now
        self.health_problem = ""  # what its health check said, if that is why
        self.is_closing = False
        self._task = ""  # the id of the task that has the device

    def accept(self, connection: socket.socket) -> None:
        try:
            start_thread(self._serve, connection)
        except RunError as error:
            with connection:
                Channel(connection, _DECODER).send(p.RequestFailed(str(error), is_interference=True))

    def _serve(self, connection: socket.socket) -> None:
        channel = Channel(connection, _DECODER)
        used: list[ServiceProcess] = []
        # Nothing comes while a request is open, so whatever can be read is the connection's end.
        programs.abort_waits_when(lambda: self.is_closing or select.select([connection], [], [], 0)[0])
        has_deployed = False
        with connection:
            while not channel.closed:
                for request in channel.receive():
                    has_deployed = isinstance(request, p.DeployTask)
                    with self.device_lock:
                        channel.send(self._reply(request, used))
        with self.device_lock, programs.uninterrupted(), contextlib.suppress(RunError):
            if has_deployed and self._deployer and self._deployer.is_busy and not self.is_closing:
                self._deployer.collect(has_ended=False, wants_files=False)

    def _reply(self, request: p.DaemonRequest, used: list[ServiceProcess]) -> p.DaemonReply:
        if self.unavailable:
            return p.RequestFailed(self.unavailable, blames_device=True)
        try:
            try:
                return self._execute(request, used)
            except p.DaemonError as error:
                failure = error.reply
            except (RunError, OSError) as error:
                failure = p.RequestFailed(escape_surrogates(str(error)))
            return self._check_device() or failure
        except programs.WaitAborted:
            return p.RequestFailed("its device was taken away", blames_device=True)

    def _execute(self, request: p.DaemonRequest, used: list[ServiceProcess]) -> p.DaemonReply:
        if isinstance(request, p.StartService):
            used.append(self.services.start(request))
            return p.PlaceholderValues(used[-1].values, pid=used[-1].pid)
        if isinstance(request, p.StopServices):
            self.services.stop([process.service.name for process in used])
            return p.PlaceholderValues()
        if isinstance(request, p.CheckHealth):
            return (request.has_failure and self._check_device()) or _check_services(used, request)
        deployer = self._deployer
        assert self._lifecycle and deployer
        if isinstance(request, p.CollectTask):
            deployer.collect(request.has_ended, request.has_metrics)
            return p.PlaceholderValues()
        if deployer.is_busy:  # the last task's slot was killed
            deployer.collect(has_ended=False, wants_files=False)
        if isinstance(request, p.DeployTask):
            return deployer.deploy(request.task, request.root, request.folders)
        self._task = ""
        failure = self._check_device() if "health" in self._lifecycle.device.hooks else None
        self._task = request.task
        marks = {mark.encode(): b"1" for mark in (self._mark, f"{self._mark}_user")}
        return failure or p.PlaceholderValues(self._lifecycle.values, marks)

    def _check_device(self) -> p.RequestFailed | None:
        """Runs the device's health check, and takes it out of use if that fails."""
        problem = self._lifecycle.health_problem() if self._lifecycle else ""
        if not (self._lifecycle and problem):
            return None
        self.health_problem = f"{problem} (it was lost while {self._task} ran)" if self._task else problem
        self.unavailable = f"its device {self._lifecycle.device.name} failed: {problem}"
        if self._deployer:
            self._deployer.is_busy = False
        self._on_unhealthy()
        return p.RequestFailed(self.unavailable, blames_device=True)


def _check_services(used: list[ServiceProcess], request: p.CheckHealth) -> p.HealthReport:
    report = p.HealthReport()
    deadline = time.monotonic() + _TIME_TO_DIE
    for process in used:
        if request.has_failure:
            process.wait_for_end(max(0.0, deadline - time.monotonic()))
        problem = process.problem()
        process.excused = (request.excused_task, time.monotonic()) if request.excused_task and not problem else None
        if problem:
            text = f"the service {process.service.name} {problem}{p.DURING_TASK}"
            report.death = report.death or text
            if process.crash:
                report.crash = report.crash or text
            tail = " | ".join(escape_surrogates(to_text(process.tail())).splitlines()[-5:])[-600:]
            report.notes.append(f"{text}; its last lines: {tail}" if tail else text)
    return report
