"""Reads JUnit XML as Surefire, pytest, GoogleTest, CTest, Catch2, bats, node and CPython write it."""

import codecs
import math
import re
from collections.abc import Iterator, Mapping
from typing import IO
from xml.parsers import expat

from msgspec import Struct, field

from covey.judge.cases import NO_REASON, TIMEOUT, CaseOutput, CaseReport, CaseScope, UnreadableResults
from covey.judge.text import plain
from covey.model.ids import escape
from covey.model.task import CaseSource
from covey.model.text import count, escape_surrogates
from covey.model.verdict import SEVERITY, Verdict

MAX_DEPTH = 200
MAX_TAG_SIZE = 32 << 20
CHUNK_SIZE = 64 << 10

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
    **dict.fromkeys(("error", "errored", "broken", "crashed", "aborted"), Verdict.ERROR),
    **dict.fromkeys(("timeout", "timedout"), Verdict.TIMEOUT),
}
_CTEST_CRASHES = {"SEGFAULT": "SIGSEGV", "Subprocess aborted": "SIGABRT", "Timeout": TIMEOUT}
_CTEST_SKIPS = ("SKIP_", "Disabled")
"""CTest writes <skipped> also for a test that it could not start, with any other message, and counts it as failed."""
_GOOGLETEST_BROKEN_SUITE = r"(?m)^\[  FAILED  \] (\S+): SetUpTestSuite or TearDownTestSuite$"
_EPOCH = ("1970-01-01", "1969-12-31")
"""The timestamp that GoogleTest gives a test or suite that it never started, in local time."""

_DECLARED_ENCODING = re.compile(rb"""<\?xml[^>]*?encoding=["']([\w.-]+)""")
_FORBIDDEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_REFERENCE = re.compile(r"&#(?:x([0-9A-Fa-f]{1,8})|([0-9]{1,10}));")
_UNFINISHED_REFERENCE = re.compile(r"&(?:#\w{0,10})?\Z")
_CONTROL_PICTURES = 0x2400
_ESCAPE_PICTURE = chr(_CONTROL_PICTURES + 0x1B)
_SECOND_DOCUMENT = expat.errors.codes[expat.errors.XML_ERROR_JUNK_AFTER_DOC_ELEMENT]


def read_cases(stream: IO[bytes], source: CaseSource, report: CaseReport) -> None:
    reader = _JunitReader(report, {**_BY_CHILD, **source.verdicts})
    try:
        _parse(stream, reader)
    except _XmlError as error:
        raise UnreadableResults(f"{reader.title} {error}") from None


def read_driver_output(output: str, report: CaseReport) -> None:
    """Amends the cases by what CTest and GoogleTest print, but leave out of their reports."""
    _read_ctest_summary(output, report)
    # GoogleTest 1.12 leaves a failure of a suite's set-up or tear-down out of its report.
    for suite in re.findall(_GOOGLETEST_BROKEN_SUITE, output):
        name = f"/{escape(suite)}"
        if not any(f"/{case.name}".partition("#")[0].endswith(name) for case in report.cases):
            report.incomplete = report.incomplete or f"the suite {suite[:200]} failed in its set-up or tear-down"


def _read_ctest_summary(output: str, report: CaseReport) -> None:
    """Marks the crashes and timeouts that CTest lists at its end. Its JUnit does not tell them from any failure."""
    summary = output.partition("The following tests FAILED:")[2]
    outcomes = {}
    for name, outcome in re.findall(r"^\s+\d+ - (.*) \(([^()]*)\)", summary, re.MULTILINE):
        if outcome not in ("Failed", "Not Run"):
            outcomes[escape(f"{name}.{name}")] = outcome
    for case in report.cases:
        outcome = outcomes.get(case.name)
        if outcome and case.verdict.red and not case.crash:
            case.set_crash(_CTEST_CRASHES.get(outcome, "fatal signal"))
            case.reason = escape_surrogates(outcome) if case.reason in NO_REASON else case.reason


class _XmlError(Exception):
    """A flaw in a document. Its text goes on from the document's name."""


class _OpenSuite(Struct):
    """An open <testsuite> or <testsuites>: what it says that it holds, and what has come in it."""

    name: str
    outer_scope: CaseScope
    declared_cases: int
    declared_failures: int
    counts_cases: bool
    """False for the drivers whose `tests` counts assertions or subtests."""
    is_catch2: bool
    has_started: bool
    cases: int = 0
    failures: int = 0


class _OpenCase(Struct):
    """A <testcase> whose end has not come yet."""

    name: str
    seconds: float | None
    depth: int
    verdict: Verdict = Verdict.PASS
    reason: str = ""
    output: CaseOutput = field(default_factory=CaseOutput)
    failures: int = 0
    may_fail: bool = False  # its framework tolerates its failure
    is_unrun_ctest: bool = False

    def worsen(self, verdict: Verdict, reason: str) -> None:
        """Gives the case this verdict and reason, unless it has a worse one."""
        if SEVERITY[verdict] > SEVERITY[self.verdict] or (verdict is self.verdict and not self.reason):
            self.verdict = verdict
            self.reason = reason


class _JunitReader:
    """Takes the XML parser's events, and adds a case to the report for each <testcase>."""

    def __init__(self, report: CaseReport, by_child: Mapping[str, Verdict]) -> None:
        self.report = report
        self.by_child = by_child
        self.title = report.scope.file or "the JUnit report"
        self.depth = 0
        self.suites: list[_OpenSuite] = []
        self.case: _OpenCase | None = None

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        if not self.depth and tag not in _SUITES:
            raise _XmlError(f"begins with <{tag[:50]}>, not <testsuites> or <testsuite>")
        if self.depth > MAX_DEPTH:
            raise _XmlError(f"is nested more than {MAX_DEPTH} deep")
        if tag == "testcase":
            self.start_case(attributes)
        elif tag in ("error", "failure") and not self.case:  # the suite itself broke
            self.case = _OpenCase(self.suites[-1].name or "suite", None, self.depth)
        elif tag in _SUITES and not self.case:
            self.start_suite(tag, attributes)
        if self.case and tag in self.by_child:
            self.on_outcome(self.case, tag, attributes)
        self.depth += 1

    def start_suite(self, tag: str, attributes: dict[str, str]) -> None:
        name = _without_colours(attributes.get("name", ""))
        scope = self.report.scope
        self.report.has_begun = True
        is_catch2 = attributes.get("hostname") == "tbd"
        is_pytest = name in ("pytest", "pytest tests")
        counts_cases = not (is_catch2 or is_pytest or "doctest_version" in attributes)
        suite = _OpenSuite(
            name,
            outer_scope=scope,
            declared_cases=_number(attributes, "tests"),
            declared_failures=_number(attributes, "failures") + _number(attributes, "errors"),
            counts_cases=counts_cases and all(outer.counts_cases for outer in self.suites),
            is_catch2=is_catch2,
            has_started=not attributes.get("timestamp", "").startswith(_EPOCH),
        )
        self.suites.append(suite)
        if tag == "testsuite" and name:
            self.report.scope = CaseScope(scope.file, f"{scope.suite}/{name}" if scope.suite else name)

    def start_case(self, attributes: dict[str, str]) -> None:
        if self.case:
            raise _XmlError("has a <testcase> within a <testcase>")
        name = attributes.get("name")
        classname = attributes.get("classname")
        full_name = ".".join(filter(None, (classname, name)))
        case = self.case = _OpenCase(full_name, _seconds(attributes.get("time", "")), self.depth)
        if name is None and classname is None:  # as pytest writes the test that it was interrupted in
            case.worsen(Verdict.ERROR, "the case has no name")
        for word in (attributes.get("status"), attributes.get("result")):
            if word and word.lower() in _BY_ATTRIBUTE:
                case.worsen(_BY_ATTRIBUTE[word.lower()], "")
        case.is_unrun_ctest = attributes.get("status") == "notrun" and classname in (name, None)
        # GoogleTest also skips the tests of a suite whose set-up skips; that suite has started, and has no failure.
        if attributes.get("result") == "skipped" and attributes.get("timestamp", "").startswith(_EPOCH):
            suite = self.suites[-1]
            self.report.has_stopped_early |= suite.failures > 0 or not suite.has_started

    def on_outcome(self, case: _OpenCase, tag: str, attributes: dict[str, str]) -> None:
        verdict = self.by_child[tag]
        message = attributes.get("message", "")
        if tag != "skipped":
            case.failures += 1
        elif attributes.get("type") == "pytest.xfail":
            verdict = Verdict.XFAIL
        elif case.is_unrun_ctest and message and not message.startswith(_CTEST_SKIPS):
            verdict = Verdict.ERROR
        # Only for Catch2's and node's marks: pytest and GoogleTest write both elements for a real failure.
        elif attributes.get("type") == "todo" or "!mayfail" in message:
            case.may_fail = True
            message = "TODO" if message == "true" else message
        case.worsen(verdict, message)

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

    def end_case(self, case: _OpenCase) -> None:
        self.case = None
        suite = self.suites[-1]
        suite.cases += 1
        is_tolerated = case.may_fail and case.failures
        if is_tolerated:
            case.verdict = Verdict.XFAIL
        if not (is_tolerated and suite.is_catch2):  # node counts those as failures, and Catch2 does not
            suite.failures += case.failures or int(case.verdict.red)
            self.report.failed_assertions += case.failures
        former_name = case.name or "unnamed"
        # GoogleTest reports a failure of a suite or of the global environment as a case with an empty name.
        name = suite.name if suite.name and case.failures and not case.name else _without_colours(former_name)
        added = self.report.add(name, case.verdict, _without_colours(case.reason), case.seconds, former_name)
        if case.verdict.red:
            self.report.explain(added, _without_colours(case.output.text()).strip())

    def end_suite(self) -> None:
        suite = self.suites.pop()
        report = self.report
        report.scope = suite.outer_scope
        if self.suites:
            outer = self.suites[-1]
            outer.cases += suite.cases
            outer.failures += suite.failures
            outer.counts_cases &= suite.counts_cases
        self.check_counts(suite)

    def check_counts(self, suite: _OpenSuite) -> None:
        """Tells the report if a suite says that it has more cases or failures than have come."""
        report = self.report
        shortfall = ""
        if suite.declared_failures > suite.failures:
            shortfall = f"{self.title} counts {count(suite.declared_failures, 'failure')}, but has {suite.failures:,}"
            if not suite.failures:
                report.incomplete = report.incomplete or f"{self.title} counts failures that none of its cases shows"
            elif suite.is_catch2:
                report.incomplete = report.incomplete or f"{shortfall}; a [!shouldfail] test may have passed"
        if suite.counts_cases and suite.declared_cases > suite.cases:
            shortfall = f"{self.title} counts {count(suite.declared_cases, 'test')}, but has {suite.cases:,}"
        report.shortfall = report.shortfall or shortfall


def _number(attributes: dict[str, str], name: str) -> int:
    text = attributes.get(name, "").strip()
    return int(text[:18]) if text.isascii() and text.isdigit() else 0


def _seconds(time: str) -> float | None:
    """Reads a time, in which the comma of "1,234.5" groups thousands, and that of "0,5" is the decimal mark."""
    if not time:
        return None
    try:
        seconds = float(time.replace(",", "" if "." in time else "."))
    except ValueError:
        return None
    return seconds if math.isfinite(seconds) and seconds >= 0 else None


def _parse(stream: IO[bytes], reader: _JunitReader) -> None:
    """Parses XML as drivers write it: with control bytes, and several documents in one stream. Raises _XmlError.

    A character that XML forbids arrives as its picture, such as U+241B for ESC.
    """

    def new_parser() -> "expat.XMLParserType":
        parser = expat.ParserCreate("utf-8")
        parser.buffer_text = True
        parser.StartDoctypeDeclHandler = _check_doctype
        parser.StartElementHandler = reader.start
        parser.EndElementHandler = reader.end
        parser.CharacterDataHandler = reader.text
        return parser

    parser = new_parser()
    unparsed = bytearray()  # what the parser has been given, from its offset `parsed` on
    parsed = 0
    for chunk, is_last in _utf8_chunks(stream):
        unparsed += chunk
        while True:
            try:
                parser.Parse(chunk, is_last)
                break
            except expat.ExpatError as error:
                del unparsed[: parser.ErrorByteIndex - parsed]
                if error.code != _SECOND_DOCUMENT or not unparsed.removeprefix(codecs.BOM_UTF8).startswith(b"<"):
                    raise _XmlError(f"is not well-formed XML: {error}") from None
            parser = new_parser()
            parsed = 0
            chunk = bytes(unparsed)
        if parser.CurrentByteIndex > parsed:
            del unparsed[: parser.CurrentByteIndex - parsed]
            parsed = parser.CurrentByteIndex
        if len(unparsed) > MAX_TAG_SIZE:
            raise _XmlError(f"has a tag of more than {MAX_TAG_SIZE >> 20} MiB")


def _without_colours(text: str) -> str:
    """Takes the colour codes out of a text that came through `_parse`, or from pytest, which writes #x1B."""
    if _ESCAPE_PICTURE not in text and "#x1B[" not in text:
        return text
    return "\n".join(map(plain, text.replace(_ESCAPE_PICTURE, "\x1b").replace("#x1B[", "\x1b[").split("\n")))


def _utf8_chunks(stream: IO[bytes]) -> Iterator[tuple[bytes, bool]]:
    """Yields UTF-8 that holds only what XML allows, and whether it is the last."""
    stream.seek(0)
    data = stream.read(CHUNK_SIZE)
    decoder = _decoder(data)
    held = ""
    size = CHUNK_SIZE
    while True:
        try:
            text = held + decoder.decode(data, not data)
        except ValueError as error:
            raise _XmlError(f"is not in the encoding that it declares: {error}") from None
        unfinished = _UNFINISHED_REFERENCE.search(text, max(0, len(text) - 12)) if data else None
        end = unfinished.start() if unfinished else len(text)
        held = text[end:]
        text = _FORBIDDEN.sub(_control_picture, _REFERENCE.sub(_allowed_reference, text[:end]))
        yield text.encode(), not data
        if not data:
            return
        # expat reads an unfinished tag anew with each chunk.
        size = CHUNK_SIZE if ">" in text else min(2 * size, MAX_TAG_SIZE)
        data = stream.read(size)


def _decoder(start: bytes) -> codecs.IncrementalDecoder:
    """Returns a decoder for a document that begins with these bytes."""
    declared = _DECLARED_ENCODING.match(start)
    encoding = declared[1].decode() if declared else "utf-8"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif start[:2] in (b"<\0", b"\0<"):
        encoding = "utf-16-le" if start[0] else "utf-16-be"
    try:
        b"<".decode(encoding, "replace")  # which refuses codecs that are no text encodings
    except (LookupError, ValueError):
        raise _XmlError(f"declares the unknown encoding {encoding!r}") from None
    return codecs.getincrementaldecoder(encoding)("replace")


def _allowed_reference(reference: re.Match[str]) -> str:
    """Returns a character reference as it is, or as the character itself if XML forbids that."""
    code = int(reference[1], 16) if reference[1] else int(reference[2])
    char = chr(code) if code <= 0x10FFFF else "\ufffe"
    return char if _FORBIDDEN.match(char) else reference[0]


def _control_picture(forbidden: re.Match[str]) -> str:
    code = ord(forbidden[0])
    return chr(_CONTROL_PICTURES + code) if code < 0x20 else "\ufffd"


def _check_doctype(_name: str, system_id: str | None, _public_id: str | None, has_subset: int) -> None:
    if system_id or has_subset:
        raise _XmlError("has a DTD, which could declare entities, and is refused")
