"""A slot's dealings with stewards during one attempt: its device, and its services."""

import os
import re
import select
from collections import Counter

from msgspec.structs import replace

from covey.judge.evidence import Ending, Finding
from covey.model.attempt import ON_DEVICE, Attempt, add_content, pack_cases, unpack_cases
from covey.model.command import Command
from covey.model.task import Task
from covey.model.verdict import Verdict
from covey.runner import steward_line as s
from covey.runner.capture import Capture
from covey.runner.inbox import Inbox, Interrupted
from covey.runner.messages import Ended, Start, Stewards

_LAST_WORDS = 4096


class Visit:
    """Its methods raise Refusal, and Interrupted if the attempt is cancelled meanwhile."""

    def __init__(self, start: Start, stewards: Stewards, inbox: Inbox) -> None:
        self._start, self._stewards, self._inbox = start, stewards, inbox
        self._lines: dict[bytes, s.StewardLine] = {}
        self._is_patient = False
        self._lifeline: tuple[int, ...] = ()
        self.notes: list[str] = []
        self.launch: s.Launch | None = None
        self.env: dict[bytes, bytes] = {}
        self.has_begun = False

    def begin(self) -> dict[str, bytes]:
        """Returns what {device.FIELD} and {SERVICE.GROUP} stand for."""
        stewards, values = self._stewards, {}
        if stewards.device:
            begun = self._line(stewards.device).ask(s.Begin(self._start.task.id), s.Values)
            values, self.env, self.has_begun = begun.values, begun.env, True
        for service in self._start.task.services:
            if service.per_device and not stewards.device:
                raise s.Refusal(s.Refused(f"the service {service.name} needs a device, and the task has none"))
            line = self._line(stewards.device if service.per_device else stewards.host)
            values |= line.ask(s.Serve(service, values, stewards.root, self._start.files), s.Values).values
        return values

    def command(self, task: Task, folders: dict[str, bytes], metrics_file: bytes) -> Command:
        """What the slot is to start. It adds to `folders` where they are on the device."""
        command, stewards = task.command, self._stewards
        if stewards.device and not task.on_host:
            deploy = s.Deploy(task, stewards.root, {**folders, "metrics": metrics_file})
            launch = self.launch = self._line(stewards.device).ask(deploy, s.Launch)
            command = replace(command, argv=launch.argv, script=None, env=launch.env)
            if launch.prefix:
                self._lifeline, folders[ON_DEVICE] = os.pipe(), launch.prefix
                command.cwd, command.stdin = b"/", [b"/dev/fd/%d" % self._lifeline[0]]
        return replace(command, env=command.env | self.env)

    def is_done(self, output: Capture) -> bool:
        launch = self.launch
        return bool(launch and launch.lingers and re.search(launch.done, output.tail(_LAST_WORDS)))

    def ending(self, ending: Ending, streams: list[Capture]) -> Ending:
        """How it ended on the device. Takes the words that say so out of the output, and has its files brought back."""
        self.cut_lifeline()
        if not (launch := self.launch):
            return ending
        found: dict[str, bytes | None] | None = None
        for stream in streams if launch.done else ():
            if found is None and (matches := [*re.finditer(launch.done, tail := stream.tail(_LAST_WORDS))]):
                found = matches[-1].groupdict()
                stream.drop_tail(len(tail) - matches[-1].start())
        collect = s.Collect(found is not None, bool(found and found.get("metrics")))
        try:
            self._line(self._stewards.device, patient=True).ask(collect, s.Values)
        except s.Refusal as refusal:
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
                raise s.Refusal(s.Refused(f"the connection to its device broke{cause}", blames_device=True))
            return replace(ending, interrupted=Finding(Verdict.ERROR, f"it ended without its `done` marker{cause}"))
        if (status := found.get("status")) is None:
            return ending
        if not status.isdigit():
            return replace(ending, interrupted=Finding(Verdict.ERROR, f"it could not start on its device{cause}"))
        return Ending(int(status), None, bool(launch.prefix))

    def review(self, ended: Ended) -> None:
        record = ended.attempt
        if record.verdict is Verdict.CANCELLED:
            return
        is_plain_pass = record.verdict is Verdict.PASS and record.case_counts.keys() <= {Verdict.PASS}
        has_failure = record.verdict is not Verdict.PASS or Verdict.XFAIL in record.case_counts
        for address in self._lines:
            reviewed = self._line(address).ask(s.Review(has_failure), s.Reviewed)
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

    def _line(self, address: bytes, patient: bool = False) -> s.StewardLine:
        self._is_patient = patient
        if address not in self._lines:
            self._lines[address] = s.StewardLine(address, self._wait)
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


def _withdraw_known_failures(ended: Ended) -> None:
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


def _own_complaint(launcher: bytes, streams: list[Capture]) -> str:
    """If an emulator has failed and said nothing but a line in its own name, it has not loaded the program."""
    said = b"".join(stream.tail(_LAST_WORDS) for stream in streams).strip()
    return said.decode(errors="replace") if launcher and said.startswith(launcher + b": ") and b"\n" not in said else ""
