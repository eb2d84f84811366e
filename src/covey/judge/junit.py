"""Reads JUnit XML as Surefire, pytest, GoogleTest, CTest, Catch2, bats, node and CPython write it."""

import math
import re
from collections.abc import Mapping
from typing import IO

from msgspec import Struct

from covey.judge.report import NO_REASON, TIMEOUT, CaseOutput, Report, Scope, Unreadable
from covey.judge.xml_stream import BadXml, parse, without_colours
from covey.model.ids import escape
from covey.model.task import CaseSource
from covey.model.text import count, escape_surrogates
from covey.model.verdict import SEVERITY, Verdict

DEEPEST = 200

_SUITES = ("testsuites", "testsuite")
_BY_CHILD = {
    "error": Verdict.ERROR,
    "failure": Verdict.FAIL,
    "skipped": Verdict.SKIP,
    "flakyFailure": Verdict.FLAKY,
    "flakyError": Verdict.FLAKY,
    "rerunFailure": Verdict.FAIL,
    "rerunError": Verdict.FAIL,
}
_BY_ATTRIBUTE = {
    "notrun": Verdict.SKIP,
    "skipped": Verdict.SKIP,
    "suppressed": Verdict.SKIP,
    "disabled": Verdict.SKIP,
    "fail": Verdict.FAIL,
    "failed": Verdict.FAIL,
    "failure": Verdict.FAIL,
    "error": Verdict.ERROR,
}
_CTEST_CRASHES = {"SEGFAULT": "SIGSEGV", "Subprocess aborted": "SIGABRT", "Timeout": TIMEOUT}
_CTEST_SKIPS = ("SKIP_", "Disabled")
"""CTest writes <skipped> also for a test that it could not start, with any other message, and counts it as failed."""


def read_cases(stream: IO[bytes], source: CaseSource, report: Report) -> None:
    reader = _Reader(report, {**_BY_CHILD, **source.verdicts})
    try:
        parse(stream, reader.start, reader.end, reader.text)
    except BadXml as error:
        raise Unreadable(f"{reader.title} {error}") from None


def read_driver_output(output: str, report: Report) -> None:
    """CTest's JUnit does not tell a crash or a timeout from any failure, but the end of its own output does."""
    summary = output.partition("The following tests FAILED:")[2]
    outcomes = {}
    for name, outcome in re.findall(r"^\s+\d+ - (.*) \(([^()]*)\)", summary, re.MULTILINE):
        if outcome not in ("Failed", "Not Run"):
            outcomes[escape(f"{name}.{name}")] = outcome
    for case in report.cases if outcomes else ():
        if case.verdict.red and not case.crash and (outcome := outcomes.get(case.name)):
            case.crash = _CTEST_CRASHES.get(outcome, "fatal signal")
            case.reason = escape_surrogates(outcome) if case.reason in NO_REASON else case.reason


class _Suite(Struct):
    """An open <testsuite> or <testsuites>: what it says that it holds, and what has come in it."""

    name: str
    outer_scope: Scope
    promised_cases: int
    promised_failures: int
    counts_cases: bool
    """False for the producers whose `tests` counts assertions or subtests."""
    is_catch2: bool
    cases: int = 0
    failures: int = 0


class _Case:
    """An open <testcase>."""

    def __init__(self, name: str, seconds: float | None, depth: int) -> None:
        self.name = name
        self.seconds = seconds
        self.depth = depth
        self.verdict = Verdict.PASS
        self.reason = ""
        self.output = CaseOutput()
        self.failures = 0
        self.may_fail = False
        """Its framework tolerates its failure."""
        self.is_from_ctest_unrun = False

    def raise_to(self, verdict: Verdict, reason: str) -> None:
        if SEVERITY[verdict] > SEVERITY[self.verdict] or (verdict is self.verdict and not self.reason):
            self.verdict = verdict
            self.reason = reason


class _Reader:
    def __init__(self, report: Report, by_child: Mapping[str, Verdict]) -> None:
        self.report = report
        self.by_child = by_child
        self.title = report.scope.file or "the JUnit report"
        self.depth = 0
        self.suites: list[_Suite] = []
        self.case: _Case | None = None

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        if not self.depth and tag not in _SUITES:
            raise BadXml(f"begins with <{tag[:50]}>, not <testsuites> or <testsuite>")
        if self.depth > DEEPEST:
            raise BadXml(f"is nested more than {DEEPEST} deep")
        if tag == "testcase":
            self.start_case(attributes)
        elif tag in ("error", "failure") and not self.case:  # the suite itself broke
            self.case = _Case(self.suites[-1].name or "suite", None, self.depth)
        elif tag in _SUITES and not self.case:
            self.start_suite(tag, attributes)
        if self.case and tag in self.by_child:
            self.on_outcome(self.case, tag, attributes)
        self.depth += 1

    def start_suite(self, tag: str, attributes: dict[str, str]) -> None:
        name = without_colours(attributes.get("name", ""))
        scope = self.report.scope
        self.report.has_begun = True
        is_catch2 = attributes.get("hostname") == "tbd"
        is_pytest = name in ("pytest", "pytest tests")
        counts_cases = not (is_catch2 or is_pytest or "doctest_version" in attributes)
        suite = _Suite(
            name,
            outer_scope=scope,
            promised_cases=_number(attributes, "tests"),
            promised_failures=_number(attributes, "failures") + _number(attributes, "errors"),
            counts_cases=counts_cases and all(outer.counts_cases for outer in self.suites),
            is_catch2=is_catch2,
        )
        self.suites.append(suite)
        if tag == "testsuite" and name:
            self.report.scope = Scope(scope.file, f"{scope.suite}/{name}" if scope.suite else name)

    def start_case(self, attributes: dict[str, str]) -> None:
        if self.case:
            raise BadXml("has a <testcase> within a <testcase>")
        name = attributes.get("name")
        classname = attributes.get("classname")
        full_name = ".".join(filter(None, (classname, name))) or "unnamed"
        case = self.case = _Case(full_name, _seconds(attributes.get("time", "")), self.depth)
        if name is None and classname is None:  # as pytest writes the test that it was interrupted in
            case.raise_to(Verdict.ERROR, "the case has no name")
        for word in (attributes.get("status"), attributes.get("result")):
            if word and word.lower() in _BY_ATTRIBUTE:
                case.raise_to(_BY_ATTRIBUTE[word.lower()], "")
        case.is_from_ctest_unrun = attributes.get("status") == "notrun" and classname in (name, None)

    def on_outcome(self, case: _Case, tag: str, attributes: dict[str, str]) -> None:
        verdict = self.by_child[tag]
        message = attributes.get("message", "")
        if tag != "skipped":
            case.failures += 1
        elif attributes.get("type") == "pytest.xfail":
            verdict = Verdict.XFAIL
        elif case.is_from_ctest_unrun and message and not message.startswith(_CTEST_SKIPS):
            verdict = Verdict.ERROR
        # Only for Catch2's and node's marks: pytest and GoogleTest write both elements for a real failure.
        elif attributes.get("type") == "todo" or "!mayfail" in message:
            case.may_fail = True
            message = "TODO" if message == "true" else message
        case.raise_to(verdict, message)

    def text(self, text: str) -> None:
        if self.case:
            self.case.output.add(text)

    def end(self, tag: str) -> None:
        self.depth -= 1
        case = self.case
        if not case:
            if tag in _SUITES:
                self.end_suite()
            return
        if tag in self.by_child and not case.reason:
            case.reason = case.output.text().strip()
        if self.depth == case.depth:
            self.end_case(case)
        else:
            case.output.add("\n")

    def end_case(self, case: _Case) -> None:
        self.case = None
        suite = self.suites[-1]
        suite.cases += 1
        is_tolerated = case.may_fail and case.failures
        if is_tolerated:
            case.verdict = Verdict.XFAIL
        if not (is_tolerated and suite.is_catch2):  # node counts those as failures, and Catch2 does not
            suite.failures += case.failures or case.verdict.red
        name = without_colours(case.name)
        added = self.report.add(name, case.verdict, without_colours(case.reason), case.seconds, case.name)
        if case.verdict.red:
            self.report.explain(added, without_colours(case.output.text()).strip())

    def end_suite(self) -> None:
        suite = self.suites.pop()
        report = self.report
        report.scope = suite.outer_scope
        if self.suites:
            outer = self.suites[-1]
            outer.cases += suite.cases
            outer.failures += suite.failures
            outer.counts_cases &= suite.counts_cases
        if suite.promised_failures and not suite.failures:
            report.incomplete = report.incomplete or f"{self.title} counts failures that none of its cases shows"
        elif suite.counts_cases and not report.shortfall:
            if suite.promised_cases > suite.cases:
                report.shortfall = f"{self.title} counts {count(suite.promised_cases, 'test')}, but has {suite.cases:,}"
            elif suite.promised_failures > suite.failures:
                promised = count(suite.promised_failures, "failure")
                report.shortfall = f"{self.title} counts {promised}, but has {suite.failures:,}"


def _number(attributes: dict[str, str], name: str) -> int:
    text = attributes.get(name, "").strip()
    return int(text[:18]) if text.isascii() and text.isdigit() else 0


def _seconds(time: str) -> float | None:
    # "1,234.5" groups thousands; in "0,5" the comma is the decimal mark.
    if not time:
        return None
    try:
        seconds = float(time.replace(",", "" if "." in time else "."))
    except ValueError:
        return None
    return seconds if math.isfinite(seconds) and seconds >= 0 else None
