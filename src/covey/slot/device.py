"""The wrapper for a task that has a device or services, which talks to the daemons that hold them."""

import os
import re
import select
from collections.abc import Callable

from msgspec.structs import replace

from covey.files.missing import MissingFileDetector
from covey.judge.evidence import CheckFinding, ProcessExit
from covey.model.attempt import ON_DEVICE, Attempt, StoredOutput, add_content, set_cases, unpack_cases
from covey.model.command import Command
from covey.model.text import duration
from covey.model.verdict import Verdict
from covey.protocol import device as p
from covey.protocol.slot import AttemptFinished, TasksReturned
from covey.slot.attempt import AttemptRunner
from covey.slot.inbox import SlotInterrupted
from covey.slot.monitor import ProxyControl

_TAIL_BYTES = 4096  # how much of the output's end is searched for the `done` marker


class DeviceWrapper:
    """One attempt's session with the daemons. Requests raise DaemonError, or SlotInterrupted at a cancel."""

    def __init__(self, runner: AttemptRunner) -> None:
        assert runner.start.daemons
        self._runner = runner
        self._addresses = runner.start.daemons
        self._clients: dict[bytes, p.DaemonClient] = {}
        self._outlasts_cancel = False  # whether the current request is awaited even after a cancel
        self._keepalive: tuple[int, ...] = ()  # the pipe that is the command's stdin; it lives while that is open
        self._notes: list[str] = []
        self._launch: p.DeviceLaunch | None = None
        self._env: dict[bytes, bytes] = {}
        self._has_begun = False

    def run(self, inner: Callable[[], AttemptFinished | TasksReturned]) -> AttemptFinished | TasksReturned:
        runner = self._runner
        start = runner.start
        record = runner.record
        record.device = start.device
        try:
            values, service_pids = self._begin()
            if runner.workspace.service_pids not in ([], service_pids):  # one has died since its batch began
                runner.end_earlier_process()
                return TasksReturned(record.slot, [start.task.id])
            runner.workspace.service_pids = service_pids
            runner.workspace.values.update(values)
            reply = inner()
            if isinstance(reply, AttemptFinished):
                record.notes += self._notes
                if self._launch and self._launch.prefix and start.files is None:  # else the coordinator checks
                    detector = MissingFileDetector(self._addresses.root, "device")
                    detector.check(reply, replace(start, files=self._launch.files))
                self._check_health(reply)
            return reply
        except SlotInterrupted:
            record.verdict = Verdict.CANCELLED
            record.reason = runner.inbox.cancel.reason if runner.inbox.cancel else ""
        except p.DaemonError as error:
            if error.reply.blames_device and start.device and not self._has_begun:  # so it has had no attempt
                return TasksReturned(record.slot, [start.task.id])
            self._record_failure(error.reply)
        finally:
            self._close_keepalive()
            for client in self._clients.values():
                client.close()
        return AttemptFinished(start.task.id, record, runner.contents)

    def execute(self, inner: Callable[[Command], ProcessExit], command: Command) -> ProcessExit:
        runner = self._runner
        command = self._deploy(command)
        if runner.inbox.cancel:
            raise SlotInterrupted
        runner.proxy = ProxyControl(self._is_done, self._close_keepalive if self._keepalive else None)
        paused_before = runner.inbox.paused_seconds
        sandbox = runner.sandbox
        if sandbox and self._launch and self._launch.prefix:
            runner.sandbox = None  # the host runs only the driver's own command, which needs its connection
            self._notes.append("it ran on its device, where covey isolates nothing")
        try:
            ending = inner(command)
        finally:
            runner.sandbox = sandbox
        paused = runner.inbox.paused_seconds - paused_before
        if runner.proxy.ask_to_end and paused:
            self._notes.append(
                f"it went on through a pause of {duration(paused)}, which its time and timeout leave out"
            )
        self._close_keepalive()
        return self._ending_on_device(ending, self._launch) if self._launch else ending

    def _begin(self) -> tuple[dict[str, bytes], list[int]]:
        """Claims the device and starts the services. Returns the values of their placeholders, and their pids."""
        start = self._runner.start
        addresses = self._addresses
        values = {}
        pids = []
        setups = {name: os.path.join(self._runner.config.work, folder) for name, folder in start.setups.items()}
        if addresses.device:
            begun = self._client(addresses.device).request(p.BeginTask(start.task.id), p.PlaceholderValues)
            values = begun.values
            self._env = begun.env
            self._has_begun = True
        for service in start.task.services:
            if service.per_device and not addresses.device:
                raise p.DaemonError(
                    p.RequestFailed(f"the service {service.name} needs a device, and the task has none")
                )
            client = self._client(addresses.device if service.per_device else addresses.host)
            named = {name: folder for name, folder in setups.items() if name in service.command.late}
            values |= named
            request = p.StartService(service, values, addresses.root, start.files, start.tree, [*named.values()])
            started = client.request(request, p.PlaceholderValues)
            values |= started.values
            pids.append(started.pid)
        return values, pids

    def _deploy(self, command: Command) -> Command:
        """Returns the host's command that runs this one where it belongs."""
        runner = self._runner
        if self._addresses.device and not runner.task.on_host:
            folders = {**runner.workspace.values, "metrics": runner.config.environment[b"COVEY_METRICS"]}
            request = p.DeployTask(replace(runner.task, command=command), self._addresses.root, folders)
            launch = self._launch = self._client(self._addresses.device).request(request, p.DeviceLaunch)
            command = replace(command, argv=launch.argv, script=None, env=launch.env)
            if launch.prefix:
                runner.workspace.values[ON_DEVICE] = launch.prefix
                self._keepalive = os.pipe()
                command.cwd = b"/"
                command.stdin = [b"/dev/fd/%d" % self._keepalive[0]]
        return replace(command, env={**command.env, **self._env})

    def _is_done(self) -> bool:
        launch = self._launch
        return bool(launch and launch.lingers and re.search(launch.done, self._runner.stdout.tail(_TAIL_BYTES)))

    def _take_done_marker(self, pattern: bytes) -> dict[str, bytes | None] | None:
        """Takes the marker that says how the command ended out of the output, and returns its groups."""
        for stream in (self._runner.stderr, self._runner.stdout):
            tail = stream.tail(_TAIL_BYTES)
            if matches := list(re.finditer(pattern, tail)):
                stream.drop_tail(len(tail) - matches[-1].start())
                return matches[-1].groupdict()
        return None

    def _ending_on_device(self, ending: ProcessExit, launch: p.DeviceLaunch) -> ProcessExit:
        """Has the task's files brought back, and returns how it ended there, given how the host's command did."""
        marker = self._take_done_marker(launch.done) if launch.done else None
        groups = marker or {}
        try:
            request = p.CollectTask(has_ended=marker is not None, has_metrics=bool(groups.get("metrics")))
            self._client(self._addresses.device, outlasts_cancel=True).request(request, p.PlaceholderValues)
        except p.DaemonError as error:
            has_broken = marker is None and launch.prefix and not ending.interrupted
            if error.reply.blames_device or not has_broken:  # else it is one more sign of the same break
                raise
        status = groups.get("status")
        if ending.interrupted and launch.prefix:
            return ProcessExit(int(status) if status and status.isdigit() else None, None, True, ending.interrupted)
        if groups.get("leftovers"):
            self._notes.append("killed processes that it left running on its device")
        if ending.interrupted:
            return ending
        if ending.exit_status and (complaint := self._launcher_error(launch.launcher)):
            return _as_error(ending, f"it could not start on its device: {complaint}")
        if not launch.done:
            return ending
        last_line = self._runner.stderr.tail(300).strip().rpartition(b"\n")[2]
        cause = f": {last_line.decode(errors='replace')}" if last_line else ""
        if marker is None:
            if launch.prefix:
                raise p.DaemonError(p.RequestFailed(f"the connection to its device broke{cause}", blames_device=True))
            return _as_error(ending, f"it ended without its `done` marker{cause}")
        if status is None:
            return ending
        if not status.isdigit():
            return _as_error(ending, f"it could not start on its device{cause}")
        return ProcessExit(int(status), None, shell=bool(launch.prefix))

    def _launcher_error(self, launcher: bytes) -> str:
        """Returns the output if it is one line in the name of an emulator, which then has not loaded the program."""
        output = (self._runner.stderr.tail(_TAIL_BYTES) + self._runner.stdout.tail(_TAIL_BYTES)).strip()
        is_error = launcher and output.startswith(launcher + b": ") and b"\n" not in output
        return output.decode(errors="replace") if is_error else ""

    def _check_health(self, finished: AttemptFinished) -> None:
        """Asks whether the device and the services have lasted, and amends the result if not."""
        record = finished.attempt
        if record.verdict is Verdict.CANCELLED:
            return
        is_plain_pass = record.verdict is Verdict.PASS and record.case_counts.keys() <= {Verdict.PASS}
        has_failure = record.verdict is not Verdict.PASS or Verdict.XFAIL in record.case_counts
        request = p.CheckHealth(has_failure, excused_task=finished.id if self._is_excused(record) else "")
        for address in self._clients:
            health = self._client(address).request(request, p.HealthReport)
            if health.notes:
                record.notes += health.notes
                finished.lacked = finished.lacked or "service"
            if health.crash or (health.death and not is_plain_pass):
                record.interference = health.crash or health.death
            if health.crash or (health.death and self._is_excused(record)):
                record.set_error(record.interference)
                _withdraw_known_failures(finished)

    def _is_excused(self, record: Attempt) -> bool:
        """Says whether a failure counts as known or as a skip. For a gang's member it may yet."""
        if record.verdict in (Verdict.XFAIL, Verdict.SKIP) or Verdict.XFAIL in record.case_counts:
            return True
        return b"COVEY_GANG" in self._runner.start.task.command.env and record.verdict.red

    def _record_failure(self, failure: p.RequestFailed) -> None:
        record = self._runner.record
        record.set_error(failure.reason)
        record.lost = failure.blames_device
        record.children = ""
        if failure.blames_device and record.device:
            record.notes.append(f"its device {record.device} was lost during this attempt")
        if failure.is_interference:
            record.interference = failure.reason
        if failure.console:
            record.stderr = StoredOutput(add_content(self._runner.contents, failure.console), len(failure.console))

    def _close_keepalive(self) -> None:
        """Closes the command's stdin, upon which the device gives it TERM, the grace, and KILL."""
        for fd in self._keepalive:
            os.close(fd)
        self._keepalive = ()

    def _client(self, address: bytes, outlasts_cancel: bool = False) -> p.DaemonClient:
        self._outlasts_cancel = outlasts_cancel
        if address not in self._clients:
            self._clients[address] = p.DaemonClient(address, self._wait_until_readable)
        return self._clients[address]

    def _wait_until_readable(self, fd: int) -> None:
        inbox = self._runner.inbox
        inbox.poller.register(fd, select.POLLIN)
        try:
            while not (inbox.cancel and (inbox.cancel.at_once or not self._outlasts_cancel)):
                ready = [each for each, _ in inbox.poller.poll()]
                if fd in ready:
                    return
                for each in ready:
                    inbox.handle_ready(each)
        finally:
            inbox.poller.unregister(fd)
        raise SlotInterrupted


wrapper = DeviceWrapper


def _as_error(ending: ProcessExit, reason: str) -> ProcessExit:
    return replace(ending, interrupted=CheckFinding(Verdict.ERROR, reason))


def _withdraw_known_failures(finished: AttemptFinished) -> None:
    record = finished.attempt
    if Verdict.XFAIL not in record.case_counts:
        return
    cases = list(unpack_cases(finished.contents.pop(record.cases)))
    for case in cases:
        if case.verdict is Verdict.XFAIL:
            case.verdict = Verdict.ERROR
            case.reason = record.reason
    set_cases(record, cases, finished.contents)
