"""Reads JUnit XML as Surefire, pytest, GoogleTest, CTest and CPython write it."""

import math
from collections.abc import Mapping
from typing import IO, NoReturn
from xml.parsers import expat

from covey.judge.report import LONGEST_OUTPUT, Report, Unreadable
from covey.model.verdict import GRAVITY, Verdict

CHUNK = 1 << 20
LONGEST_TAG = 32 << 20
DEEPEST = 200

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
_CTEST_COULD_NOT_START = ("Unable to find executable", "Required Files Missing", "Fixture dependency failed")
"""CTest writes these as <skipped>, although it counts them as failures."""


def read_junit(stream: IO[bytes], report: Report, renamed: Mapping[str, Verdict]) -> None:
    """`renamed` gives other verdicts to the elements `failure`, `error` and `skipped`."""
    reader = _Reader(report, {**_BY_CHILD, **renamed})
    parser = expat.ParserCreate()
    parser.buffer_text = True
    parser.StartDoctypeDeclHandler = _check_doctype
    parser.StartElementHandler = reader.start
    parser.EndElementHandler = reader.end
    parser.CharacterDataHandler = reader.text
    stream.seek(0)
    try:
        while chunk := stream.read(CHUNK):
            parser.Parse(chunk)
            if stream.tell() - parser.CurrentByteIndex > LONGEST_TAG:
                _refuse(f"has a tag of more than {LONGEST_TAG >> 20} MiB")
        parser.Parse(b"", True)
    except (expat.ExpatError, LookupError, ValueError) as error:  # the last two: its declared encoding
        _refuse(f"is not well-formed XML: {error}")
    if reader.claims_failures and not reader.saw_failure:
        report.incomplete = "the JUnit report counts failures that none of its cases shows"


def _refuse(what: str) -> NoReturn:
    raise Unreadable(f"the JUnit report {what}")


def _check_doctype(_name: str, system_id: str | None, _public_id: str | None, has_subset: int) -> None:
    if system_id or has_subset:
        _refuse("has a DTD, which could declare entities, and is refused")


class _Case:
    def __init__(self, name: str, seconds: float | None, depth: int) -> None:
        self.name, self.seconds, self.depth = name, seconds, depth
        self.verdict, self.reason, self.output = Verdict.PASS, "", ""

    def raise_to(self, verdict: Verdict, reason: str) -> None:
        if GRAVITY[verdict] > GRAVITY[self.verdict] or (verdict is self.verdict and not self.reason):
            self.verdict, self.reason = verdict, reason


class _Reader:
    def __init__(self, report: Report, by_child: Mapping[str, Verdict]) -> None:
        self.report, self.by_child = report, by_child
        self.names: list[str] = []
        """The `name` of each open element."""
        self.case: _Case | None = None
        self.claims_failures = self.saw_failure = False

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        depth, name = len(self.names), attributes.get("name", "")
        if not depth and tag not in ("testsuites", "testsuite"):
            _refuse(f"begins with <{tag[:50]}>, not <testsuites> or <testsuite>")
        if depth > DEEPEST:
            _refuse(f"is nested more than {DEEPEST} deep")
        if tag == "testcase":
            if self.case:
                _refuse("has a <testcase> within a <testcase>")
            full_name = ".".join(filter(None, (attributes.get("classname"), name))) or "unnamed"
            self.case = _Case(full_name, _seconds(attributes.get("time", "")), depth)
            if not name and not attributes.get("classname"):  # as pytest writes the test that it was interrupted in
                self.case.raise_to(Verdict.ERROR, "the case has no name")
            for word in (attributes.get("status"), attributes.get("result")):
                if word and word.lower() in _BY_ATTRIBUTE:
                    self.case.raise_to(_BY_ATTRIBUTE[word.lower()], "")
        elif tag in ("error", "failure") and not self.case:  # the suite itself broke
            self.case = _Case(self.names[-1] or "suite", None, depth)
        elif not self.case and tag in ("testsuites", "testsuite"):
            counts = (attributes.get(key, "0") for key in ("failures", "errors"))
            self.claims_failures |= any(count.isdigit() and count.strip("0") for count in counts)
        if self.case and tag in self.by_child:
            self.saw_failure |= tag != "skipped"
            verdict = Verdict.XFAIL if attributes.get("type") == "pytest.xfail" else self.by_child[tag]
            if attributes.get("message") in _CTEST_COULD_NOT_START:
                verdict = Verdict.ERROR
            self.case.raise_to(verdict if tag == "skipped" else self.by_child[tag], attributes.get("message", ""))
        self.names.append(name)

    def text(self, text: str) -> None:
        if self.case and len(self.case.output) < LONGEST_OUTPUT:
            self.case.output += text

    def end(self, tag: str) -> None:
        self.names.pop()
        if not (case := self.case):
            return
        if tag in self.by_child and not case.reason:
            case.reason = case.output.strip()
        if len(self.names) == case.depth:
            self.saw_failure |= case.verdict.red
            self.report.add(case.name, case.verdict, case.reason, case.seconds, case.output.strip())
            self.case = None
        elif not case.output.endswith("\n"):
            self.text("\n")


def _seconds(time: str) -> float | None:
    # "1,234.5" groups thousands; in "0,5" the comma is the decimal mark.
    if not time:
        return None
    try:
        seconds = float(time.replace(",", "" if "." in time else "."))
    except ValueError:
        return None
    return seconds if math.isfinite(seconds) and seconds >= 0 else None
