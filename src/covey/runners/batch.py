"""The base of adapters whose program takes a list of tests, and prints a line as it begins each."""

import abc
import re
from collections.abc import Sequence

from msgspec import Struct

from covey.model.found_test import FoundTest, Outcome
from covey.model.verdict import Verdict
from covey.runners.interface import Host, Process, Runner, outcome_of_ending

_MAX_NAMES_BYTES = 100_000  # Linux takes 128 KiB in one argument
_MAX_MARKER_BYTES = 4096
_KEPT_AT_EACH_END = 1 << 20
_HOLD_SECONDS = 2.0  # once a test has run this long, the outcomes before it are no longer held back


class FinalReport(Struct):
    """What a test program reported at its end."""

    outcomes: dict[str, Outcome]
    explains_exit: bool
    """Whether the outcomes account for the program's exit status."""


class BatchOutput:
    """The output of one process, split where each of its tests begins. The part named "" is before the first."""

    def __init__(self, host: Host, marker: re.Pattern[bytes], tests: Sequence[FoundTest]) -> None:
        self._host = host
        self._marker = marker
        self.tests = {test.name: test for test in tests}
        self.parts: dict[str, bytearray] = {"": bytearray()}  # by name, in the order of their starts
        self.started: dict[str, float] = {}
        self.running = ""  # the test that began last

    def add(self, chunk: bytes) -> None:
        part = self.parts[self.running]
        searched = max(0, len(part) - _MAX_MARKER_BYTES)
        text = bytes(part[searched:]) + chunk
        del part[searched:]
        taken = 0
        for found in self._marker.finditer(text):
            name = found[1].decode(errors="replace")
            if name in self.tests and name not in self.parts:
                part += text[taken : found.start()]
                taken = found.end()
                part = self.parts[name] = bytearray()
                self.running = name
                self.started[name] = self._host.clock()
                self._host.limit(self.tests[name])
        part += text[taken:]
        if len(part) > 4 * _KEPT_AT_EACH_END:
            part[_KEPT_AT_EACH_END:-_KEPT_AT_EACH_END] = b"\n[covey: output cut here]\n"

    def seconds(self, name: str) -> float:
        return self._host.clock() - self.started[name]


class BatchRunner(Runner):
    """An adapter that runs a batch in one process, and finds the test to blame if that ends badly.

    It holds the outcomes back until the process has ended, since a leak check or a global tear-down can still fail.
    """

    CACHEABLE = True
    START_MARKER: re.Pattern[bytes]
    """What the program prints as it begins a test. Its first group is the name."""

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._outcomes: dict[str, Outcome] = {}
        self._reported: set[str] = set()
        self._process: Process | None = None
        self._output = BatchOutput(host, self.START_MARKER, [])
        # If a process ends badly and no test is to blame, each of its tests is a suspect, and runs again alone.
        self._suspects: set[str] = set()
        self._unexplained: Outcome | None = None  # that bad end, until a suspect repeats it

    @abc.abstractmethod
    def start_batch(self, tests: Sequence[FoundTest], output: BatchOutput) -> Process: ...

    @abc.abstractmethod
    def outcome_in(self, name: str, part: bytes) -> Outcome | None:
        """Returns a test's outcome from its part of the output, or None if that does not show its end."""

    @abc.abstractmethod
    def final_report(self, process: Process, output: BatchOutput) -> FinalReport | None:
        """Returns what the program reported at its end, or None if it did not get that far."""

    def run_test(self, test: FoundTest) -> Outcome:
        name = test.name
        while name not in self._outcomes:
            if not self._process:
                self._start(test)
            assert self._process
            self._process.wait(lambda: self._early_outcome(name))
            if self._process.has_ended:
                self._on_end(self._process)
                self._process = None
            elif outcome := self._early_outcome(name):
                self._outcomes[name] = outcome
        self._reported.add(name)
        outcome = self._outcomes.pop(name)
        return self._judge_suspect(name, outcome) if name in self._suspects else outcome

    def _start(self, first: FoundTest) -> None:
        tests = [first]
        size = 0
        for test in self.host.whole_batch():
            size += len(test.name) + 1
            is_open = test.name not in self._outcomes and test.name not in self._suspects
            if is_open and size < _MAX_NAMES_BYTES and first.name not in self._suspects:
                tests.append(test)
        self._output = BatchOutput(self.host, self.START_MARKER, tests)
        self.host.limit(first)
        self._process = self.start_batch(tests, self._output)

    def _early_outcome(self, name: str) -> Outcome | None:
        """Returns a test's outcome if a later one takes so long that it may hang, and should be seen to run."""
        output = self._output
        if name in output.parts and name != output.running and output.seconds(output.running) > _HOLD_SECONDS:
            return self.outcome_in(name, bytes(output.parts[name]))
        return None

    def _on_end(self, process: Process) -> None:
        """Decides the outcomes of an ended process's tests, or which of them must run again."""
        output = self._output
        ending = outcome_of_ending(process)
        open_names = [name for name in output.tests if name not in self._reported]
        report = None if process.stopped else self.final_report(process, output)
        if ending.verdict is Verdict.CANCELLED:
            self._outcomes |= dict.fromkeys(open_names[:1], ending)
            self._suspects.clear()
        elif report and report.explains_exit:
            missing = Outcome(Verdict.ERROR, "the program listed it, but did not run it")
            self._outcomes |= {name: report.outcomes.get(name, missing) for name in open_names}
        elif len(output.tests) == 1:
            reported = report.outcomes.get(open_names[0]) if report else None
            self._blame(open_names[0], process, has_finished=bool(report), reported=reported)
        elif report or not output.running or self.outcome_in(output.running, bytes(output.parts[output.running])):
            begun = [name for name in open_names if name in output.parts]
            self._suspects.update(begun or open_names)
            ending.reason = f"its batch of {len(output.tests):,} ended badly ({ending.reason}), but no test does alone"
            ending.output = bytes(output.parts[output.running])
            ending.is_shared = True
            # A timeout before any test began was only the first test's limit, so it needs no explanation.
            self._unexplained = ending if output.running or not process.stopped else None
        else:
            for name in open_names:
                if name in output.parts and (outcome := self.outcome_in(name, bytes(output.parts[name]))):
                    self._outcomes[name] = outcome
            self._blame(output.running, process, has_finished=False, reported=None)

    def _blame(self, name: str, process: Process, has_finished: bool, reported: Outcome | None) -> None:
        """Makes the bad end of a process the outcome of one test. `reported` is what the program said of it."""
        output = self._output
        remark = "" if process.signal else " before the test had ended"
        if has_finished:
            remark = " after the test had ended"
        outcome = outcome_of_ending(process, remark)
        if reported and reported.verdict.red:
            outcome.reason = f"{reported.reason}; {outcome.reason}"
        outcome.output = bytes((output.parts[""] if len(output.tests) == 1 else b"") + output.parts.get(name, b""))
        if name in output.started:
            outcome.seconds = output.seconds(name)
        self._outcomes[name] = outcome

    def _judge_suspect(self, name: str, outcome: Outcome) -> Outcome:
        """Returns the outcome of a test that has run alone. The last of a batch is red if none of them was."""
        self._suspects.remove(name)
        if outcome.exit_status is not None or outcome.signal or outcome.verdict is Verdict.TIMEOUT:
            self._unexplained = None
        if self._unexplained and not self._suspects and not outcome.verdict.red:
            outcome, self._unexplained = self._unexplained, None
        return outcome
