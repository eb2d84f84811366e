"""An attempt that has a device or services."""

import contextlib

from msgspec.structs import replace

from covey.judge.evidence import Ending
from covey.model.attempt import Output, add_content
from covey.model.units import duration
from covey.model.verdict import Verdict
from covey.runner.attempt import HostAttempt
from covey.runner.hints import Hints
from covey.runner.inbox import Interrupted
from covey.runner.messages import Ended, Returned, Start
from covey.runner.steward_line import Refusal
from covey.runner.visit import Visit
from covey.runner.watch import Proxy


class VisitingAttempt(HostAttempt):
    def run_or_return(self, start: Start) -> Ended | Returned:
        """A task whose device fails before it starts has had no attempt."""
        assert start.stewards
        record, self.visit = self.record, Visit(start, start.stewards, self.inbox)
        record.device = start.device
        with contextlib.closing(self.visit):
            try:
                ended = self.run(start)
                record.notes += self.visit.notes
                if (launch := self.visit.launch) and launch.prefix and start.files is None:  # else the coordinator does
                    Hints(start.stewards.root, "device").add_to(ended, replace(start, files=launch.files))
                self.visit.review(ended)
                return ended
            except Interrupted:
                record.verdict, record.reason = Verdict.CANCELLED, self.inbox.cancel.reason if self.inbox.cancel else ""
            except Refusal as refusal:
                refused = refusal.refused
                if refused.blames_device and start.device and not self.visit.has_begun:
                    return Returned(record.slot, [start.task.id])
                record.verdict, record.reason, record.lost = Verdict.ERROR, refused.reason, refused.blames_device
                record.children = ""
                if refused.blames_device and start.device:
                    record.notes.append(f"its device {start.device} was lost during this attempt")
                if refused.is_interference:
                    record.interference = refused.reason
                if refused.console:
                    record.stderr = Output(add_content(self.contents, refused.console), len(refused.console))
        return Ended(start.task.id, record, self.contents)

    def prepare(self, start: Start) -> None:
        self.workspace.values |= self.visit.begin()
        super().prepare(start)

    def execute(self) -> Ending:
        visit, streams = self.visit, [self.stderr, self.stdout]
        command = visit.command(self.task, self.workspace.values, self.settings.environment[b"COVEY_METRICS"])
        if self.inbox.cancel:
            raise Interrupted
        ask_to_end = visit.cut_lifeline if visit.launch and visit.launch.prefix else None
        paused_before = self.inbox.paused_for
        ending = self.start_and_watch(command, Proxy(lambda: visit.is_done(self.stdout), ask_to_end))
        if ask_to_end and (paused := self.inbox.paused_for - paused_before):
            visit.notes.append(
                f"it went on through a pause of {duration(paused)}, which its time and timeout leave out"
            )
        try:
            ending = visit.ending(ending, streams)
        finally:
            self.keep_ending(ending)
        return ending
