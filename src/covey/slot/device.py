"""A slot's dealings with stewards during one attempt: its device, and its services."""

import contextlib
import os
import re
import select
from collections import Counter

from msgspec.structs import replace

from covey.files.missing import MissingFileDetector
from covey.judge.evidence import Ending, Finding
from covey.model.attempt import ON_DEVICE, Attempt, Output, add_content, pack_cases, unpack_cases
from covey.model.command import Command
from covey.model.task import Task
from covey.model.text import duration
from covey.model.verdict import Verdict
from covey.protocol import device as s
from covey.protocol.device import DaemonError
from covey.protocol.slot import AttemptFinished, DaemonAddresses, StartTask, TasksReturned
from covey.slot.attempt import HostAttempt
from covey.slot.capture import OutputCapture
from covey.slot.inbox import Inbox, Interrupted
from covey.slot.monitor import ProxyControl

_LAST_WORDS = 4096


class DeviceSession:
    """Its methods raise Refusal, and Interrupted if the attempt is cancelled meanwhile."""

    def __init__(self, start: StartTask, stewards: DaemonAddresses, inbox: Inbox) -> None:
        self._start = start
        self._stewards = stewards
        self._inbox = inbox
        self._lines: dict[bytes, s.DaemonClient] = {}
        self._is_patient = False
        self._lifeline: tuple[int, ...] = ()
        self.notes: list[str] = []
        self.launch: s.DeviceLaunch | None = None
        self.env: dict[bytes, bytes] = {}
        self.has_begun = False

    def begin(self) -> dict[str, bytes]:
        """Returns what {device.FIELD} and {SERVICE.GROUP} stand for."""
        stewards = self._stewards
        values = {}
        if stewards.device:
            begun = self._line(stewards.device).ask(s.BeginTask(self._start.task.id), s.PlaceholderValues)
            values = begun.values
            self.env = begun.env
            self.has_begun = True
        for service in self._start.task.services:
            if service.per_device and not stewards.device:
                raise s.DaemonError(
                    s.RequestFailed(f"the service {service.name} needs a device, and the task has none")
                )
            line = self._line(stewards.device if service.per_device else stewards.host)
            values |= line.ask(
                s.StartService(service, values, stewards.root, self._start.files), s.PlaceholderValues
            ).values
        return values

    def command(self, task: Task, folders: dict[str, bytes], metrics_file: bytes) -> Command:
        """What the slot is to start. It adds to `folders` where they are on the device."""
        command = task.command
        stewards = self._stewards
        if stewards.device and not task.on_host:
            deploy = s.DeployTask(task, stewards.root, {**folders, "metrics": metrics_file})
            launch = self.launch = self._line(stewards.device).ask(deploy, s.DeviceLaunch)
            command = replace(command, argv=launch.argv, script=None, env=launch.env)
            if launch.prefix:
                self._lifeline = os.pipe()
                folders[ON_DEVICE] = launch.prefix
                command.cwd = b"/"
                command.stdin = [b"/dev/fd/%d" % self._lifeline[0]]
        return replace(command, env=command.env | self.env)

    def is_done(self, output: OutputCapture) -> bool:
        launch = self.launch
        return bool(launch and launch.lingers and re.search(launch.done, output.tail(_LAST_WORDS)))

    def ending(self, ending: Ending, streams: list[OutputCapture]) -> Ending:
        """How it ended on the device. Takes the words that say so out of the output, and has its files brought back."""
        self.cut_lifeline()
        if not (launch := self.launch):
            return ending
        found: dict[str, bytes | None] | None = None
        for stream in streams if launch.done else ():
            if found is None and (matches := [*re.finditer(launch.done, tail := stream.tail(_LAST_WORDS))]):
                found = matches[-1].groupdict()
                stream.drop_tail(len(tail) - matches[-1].start())
        collect = s.CollectTask(found is not None, bool(found and found.get("metrics")))
        try:
            self._line(self._stewards.device, patient=True).ask(collect, s.PlaceholderValues)
        except s.DaemonError as refusal:
            has_broken = found is None and launch.prefix and not ending.interrupted
            if refusal.refused.blames_device or not has_broken:  # else it is one more sign of the same break
                raise
        if ending.interrupted and launch.prefix:
            said = (found or {}).get("status") or b""
            return Ending(int(said) if said.isdigit() else None, None, True, ending.interrupted)
        if found and found.get("leftovers"):
            self.notes.append("killed processes that it left running on its device")
        if ending.exit_status and not ending.interrupted and (complaint := _own_complaint(launch.launcher, streams)):
            return replace(ending, interrupted=Finding(Verdict.ERROR, f"it could not start on its device: {complaint}"))
        if ending.interrupted or not launch.done:
            return ending
        last_words = streams[0].tail(300).strip().rpartition(b"\n")[2]
        cause = f": {last_words.decode(errors='replace')}" if last_words else ""
        if found is None:
            if launch.prefix:
                raise s.DaemonError(s.RequestFailed(f"the connection to its device broke{cause}", blames_device=True))
            return replace(ending, interrupted=Finding(Verdict.ERROR, f"it ended without its `done` marker{cause}"))
        if (status := found.get("status")) is None:
            return ending
        if not status.isdigit():
            return replace(ending, interrupted=Finding(Verdict.ERROR, f"it could not start on its device{cause}"))
        return Ending(int(status), None, bool(launch.prefix))

    def review(self, ended: AttemptFinished) -> None:
        record = ended.attempt
        if record.verdict is Verdict.CANCELLED:
            return
        is_plain_pass = record.verdict is Verdict.PASS and record.case_counts.keys() <= {Verdict.PASS}
        has_failure = record.verdict is not Verdict.PASS or Verdict.XFAIL in record.case_counts
        for address in self._lines:
            reviewed = self._line(address).ask(s.CheckHealth(has_failure), s.HealthReport)
            if reviewed.notes:
                record.notes += reviewed.notes
                ended.lacked = ended.lacked or "service"
            if reviewed.crash or (reviewed.death and not is_plain_pass):
                record.interference = reviewed.crash or reviewed.death
            if reviewed.crash or (reviewed.death and self._would_be_excused(record)):
                record.verdict = Verdict.ERROR
                record.reason = record.interference
                _withdraw_known_failures(ended)

    def _would_be_excused(self, record: Attempt) -> bool:
        """Whether a failure counts as known or as a skip. For a gang's member that is only decided later."""
        if record.verdict in (Verdict.XFAIL, Verdict.SKIP) or Verdict.XFAIL in record.case_counts:
            return True
        return b"COVEY_GANG" in self._start.task.command.env and record.verdict.red

    def close(self) -> None:
        self.cut_lifeline()
        for line in self._lines.values():
            line.close()

    def cut_lifeline(self) -> None:
        """The device then gives the command TERM, the grace, and KILL."""
        for fd in self._lifeline:
            os.close(fd)
        self._lifeline = ()

    def _line(self, address: bytes, patient: bool = False) -> s.DaemonClient:
        self._is_patient = patient
        if address not in self._lines:
            self._lines[address] = s.DaemonClient(address, self._wait)
        return self._lines[address]

    def _wait(self, fd: int) -> None:
        """A cancelled task still waits for its processes on the device to end, unless there is no time for that."""
        inbox = self._inbox
        inbox.poller.register(fd, select.POLLIN)
        try:
            while not (inbox.cancel and (inbox.cancel.at_once or not self._is_patient)):
                ready = [each for each, _ in inbox.poller.poll()]
                if fd in ready:
                    return
                for each in ready:
                    inbox.attend(each)
        finally:
            inbox.poller.unregister(fd)
        raise Interrupted


def _withdraw_known_failures(ended: AttemptFinished) -> None:
    record = ended.attempt
    if Verdict.XFAIL not in record.case_counts:
        return
    cases = unpack_cases(ended.contents.pop(record.cases))
    for case in cases:
        if case.verdict is Verdict.XFAIL:
            case.verdict = Verdict.ERROR
            case.reason = record.reason
    record.cases = add_content(ended.contents, pack_cases(cases))
    record.case_counts = dict(Counter(case.verdict for case in cases))


def _own_complaint(launcher: bytes, streams: list[OutputCapture]) -> str:
    """If an emulator has failed and said nothing but a line in its own name, it has not loaded the program."""
    said = b"".join(stream.tail(_LAST_WORDS) for stream in streams).strip()
    return said.decode(errors="replace") if launcher and said.startswith(launcher + b": ") and b"\n" not in said else ""


class VisitingAttempt(HostAttempt):
    def run_or_return(self, start: StartTask) -> AttemptFinished | TasksReturned:
        """A task whose device fails before it starts has had no attempt."""
        assert start.stewards
        record = self.record
        self.visit = DeviceSession(start, start.stewards, self.inbox)
        record.device = start.device
        with contextlib.closing(self.visit):
            try:
                ended = self.run(start)
                record.notes += self.visit.notes
                if (launch := self.visit.launch) and launch.prefix and start.files is None:  # else the coordinator does
                    MissingFileDetector(start.stewards.root, "device").add_to(ended, replace(start, files=launch.files))
                self.visit.review(ended)
                return ended
            except Interrupted:
                record.verdict = Verdict.CANCELLED
                record.reason = self.inbox.cancel.reason if self.inbox.cancel else ""
            except DaemonError as refusal:
                refused = refusal.refused
                if refused.blames_device and start.device and not self.visit.has_begun:
                    return TasksReturned(record.slot, [start.task.id])
                record.verdict = Verdict.ERROR
                record.reason = refused.reason
                record.lost = refused.blames_device
                record.children = ""
                if refused.blames_device and start.device:
                    record.notes.append(f"its device {start.device} was lost during this attempt")
                if refused.is_interference:
                    record.interference = refused.reason
                if refused.console:
                    record.stderr = Output(add_content(self.contents, refused.console), len(refused.console))
        return AttemptFinished(start.task.id, record, self.contents)

    def prepare(self, start: StartTask) -> None:
        self.workspace.values |= self.visit.begin()
        super().prepare(start)

    def execute(self) -> Ending:
        visit = self.visit
        streams = [self.stderr, self.stdout]
        command = visit.command(self.task, self.workspace.values, self.settings.environment[b"COVEY_METRICS"])
        if self.inbox.cancel:
            raise Interrupted
        ask_to_end = visit.cut_lifeline if visit.launch and visit.launch.prefix else None
        paused_before = self.inbox.paused_for
        ending = self.start_and_watch(command, ProxyControl(lambda: visit.is_done(self.stdout), ask_to_end))
        if ask_to_end and (paused := self.inbox.paused_for - paused_before):
            visit.notes.append(
                f"it went on through a pause of {duration(paused)}, which its time and timeout leave out"
            )
        try:
            ending = visit.ending(ending, streams)
        finally:
            self.keep_ending(ending)
        return ending
