"""The base of adapters whose runner loads once, and then takes orders from the slot through a guest.

A guest is a module in `guests` that runs within the runner's own Python. The two exchange lines of JSON over FIFOs,
which reach it through any wrapper, where a descriptor might be closed.
"""

import abc
import itertools
import json
import os
from collections import deque
from typing import Any

from covey.model.found_test import FoundTest, Outcome
from covey.model.text import to_bytes
from covey.model.verdict import SEVERITY, Verdict
from covey.runners.guests.covey_guest import NOT_FOUND
from covey.runners.interface import Host, Process, Runner, RunnerError, outcome_of_ending

GUESTS = os.path.join(os.path.dirname(os.fsencode(__file__)), b"guests")

Message = dict[str, Any]


class ResidentRunner(Runner):
    """An adapter that sends tests to one long-lived runner process, and restarts that if a test ends it."""

    RESIDENT = True
    CACHEABLE = True
    SEVERAL_PATHS = True

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._process: Process | None = None
        self._fds: list[int] = []  # the FIFO for orders, and then that for replies
        self._replies: deque[Message] = deque()
        self._partial = bytearray()
        self._is_loading = False
        self._has_found_a_test = False
        self._after_interrupt: Outcome | None = None  # of the teardown of shared fixtures after a SIGINT
        self._load_failure: RunnerError | None = None

    @abc.abstractmethod
    def launch(self, env: dict[bytes, bytes], only: FoundTest | None) -> Process:
        """Starts the runner with its guest. `only` is the test that it is for, if no other follows."""

    @abc.abstractmethod
    def found_test(self, entry: Message) -> FoundTest:
        """Returns a test from the guest's list."""

    def check_loading(self, output: bytes) -> None:
        """Raises RunnerError if what the runner has printed as it loaded shows that tests are missing."""

    def held_output(self) -> bytes:
        """Returns what the runner had captured of a test when it died."""
        return b""

    def list_tests(self) -> list[FoundTest]:
        self._load(None)
        listing = self._ask({"do": "list"})
        if listing is None:
            raise self._load_error()
        for note in listing["notes"]:
            self.host.note(note)
        tests = [*map(self.found_test, listing["tests"])]
        decided = [FoundTest(each["name"], outcome=_outcome(each)) for each in listing["decided"]]
        has_red = any(Verdict(each["verdict"]).red for each in listing["decided"])
        return tests + decided if tests or has_red else []  # skipped modules alone must count as no tests

    def run_test(self, test: FoundTest) -> Outcome:
        host = self.host
        if not self._process or self._process.has_ended or self._is_loading:
            self._load(None if host.is_batched else test)
        assert self._process
        following = host.following()
        if test.is_group_whole:
            host.keep(len([*itertools.takewhile(lambda other: other.group == test.group, following)]))
        expected = _key(following[0]) if following else None
        host.limit(test)
        started = host.clock()
        reply = self._ask({"do": "run", "test": _key(test), "next": expected})
        if reply is None:
            outcome = self._outcome_of_death(" before the test had ended")
            outcome.seconds = host.clock() - started
            return outcome
        outcome = _outcome(reply)
        self._has_found_a_test |= reply != NOT_FOUND
        outcome.output = self._process.take_output() + outcome.output
        outcome.seconds = host.clock() - started
        following = host.following()  # the slot may have had to give the expected one to another
        host.keep(1)
        actual = _key(following[0]) if following else None
        host.limit(test)
        if self._process.has_ended:
            _merge(outcome, self._outcome_of_death(" after the test had ended"))
        elif actual != expected:
            reply = self._ask({"do": "prepare", "test": _key(test), "next": actual})
            _merge(outcome, _outcome(reply) if reply else self._outcome_of_death(" after the test had ended"))
        if not following and not self._process.has_ended:
            host.limit_for_loading()
            self.close()
            has_failed = self._process.stopped or self._process.exit_status != 0
            if has_failed and self._has_found_a_test:  # otherwise the status only repeats that it collected none
                _merge(outcome, outcome_of_ending(self._process, " at the end of the runner's session"))
        return outcome

    def preload(self) -> None:
        self._start(None)

    def close(self) -> None:
        if self._is_loading:
            self._is_loading = False
            self._receive()
        if self._process and not self._process.has_ended:
            self._ask({"do": "end"})
        while self._fds:
            os.close(self._fds.pop())

    def _start(self, only: FoundTest | None) -> None:
        self.close()
        self._replies.clear()
        self._partial.clear()
        folder = self.host.folder()
        for path in (folder + b"/orders", folder + b"/replies"):
            if not os.path.exists(path):
                os.mkfifo(path, 0o600)
            self._fds.append(self.host.opener(path, os.O_RDWR))
        self._process = self.launch({**self.host.environment, b"COVEY_GUEST_FOLDER": folder}, only)
        self._process.watch(self._fds[1], self._on_data)
        self._is_loading = True

    def _load(self, only: FoundTest | None) -> None:
        """Starts the runner unless it was preloaded, and waits until it has found its tests. Raises RunnerError."""
        if self._load_failure:
            raise self._load_failure
        if not self._is_loading:
            self._start(only)
        assert self._process
        self._is_loading = False
        self.host.limit_for_loading()
        ready = self._receive()
        if ready is None or ready["refusal"]:
            self._load_failure = RunnerError(ready["refusal"]) if ready else self._load_error()
            raise self._load_failure
        self.check_loading(self._process.take_output())

    def _load_error(self) -> RunnerError:
        assert self._process
        ending = outcome_of_ending(self._process)
        return RunnerError(f"{self.host.spec.kind} did not list its tests: {ending.reason}", ending.output)

    def _outcome_of_death(self, remark: str) -> Outcome:
        assert self._process
        outcome = outcome_of_ending(self._process, "" if self._process.signal else remark)
        outcome.output = self.held_output() + outcome.output
        teardown, self._after_interrupt = self._after_interrupt, None
        if teardown and teardown.verdict.red:  # a resume would keep the earlier tests' passes, and never see it
            teardown.is_shared = True
            return teardown
        return outcome

    def _ask(self, order: Message) -> Message | None:
        """Sends an order, and returns the reply, or None if the process has ended."""
        os.write(self._fds[0], json.dumps(order).encode() + b"\n")
        return self._receive()

    def _receive(self) -> Message | None:
        assert self._process
        self._process.wait(lambda: self._replies)
        return self._replies.popleft() if self._replies and not self._process.stopped else None

    def _on_data(self, chunk: bytes) -> None:
        self._partial += chunk
        if chunk.endswith(b"\n"):
            for message in map(json.loads, self._partial.splitlines()):
                if "interrupted" in message:
                    self._after_interrupt = _outcome(message["interrupted"])
                else:
                    self._replies.append(message)
            self._partial.clear()


def _key(test: FoundTest) -> list[object]:
    """Returns what a guest finds a test by. A name may be longer than a FIFO holds, so this has only its digest."""
    return [test.data["key"], test.occurrence]


def _outcome(reply: Message) -> Outcome:
    return Outcome(Verdict(reply["verdict"]), reply["reason"], to_bytes(reply["output"]), is_shared=reply["is_shared"])


def _merge(outcome: Outcome, later: Outcome) -> None:
    """Adds a failure that came after a test's own end."""
    if not later.verdict.red:
        return
    outcome.reason = f"{outcome.reason}; {later.reason}" if outcome.verdict.red else later.reason
    outcome.verdict = max(outcome.verdict, later.verdict, key=SEVERITY.__getitem__)
    outcome.output += later.output
    outcome.exit_status = later.exit_status
    outcome.signal = later.signal
    outcome.is_shared = True
