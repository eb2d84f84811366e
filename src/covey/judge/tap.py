"""Reads the Test Anything Protocol, versions 12 to 14, and the Linux kernel's KTAP. A point is an `ok` or `not ok`."""

import re
from collections.abc import Iterable
from typing import IO

from msgspec import Struct

from covey.judge.cases import MAX_CASES, MAX_TOTAL_OUTPUT, CaseOutput, CaseReport, TooManyCases, first_line
from covey.judge.text import lines, plain
from covey.model.attempt import Case
from covey.model.failure import of_case
from covey.model.ids import escape, unescape
from covey.model.task import CaseSource
from covey.model.verdict import Verdict

_POINT = re.compile(r"(not )?ok(?:[ \t]+([0-9]{1,18}))?(?=[ \t#]|$)[ \t]*(?:-(?:[ \t]+|$))?(.*)", re.DOTALL)
_PLAN = re.compile(r"1\.\.([0-9]{1,18})[ \t]*(?:#[ \t]*(?:(?i:skip)\S*)?(.*))?")
_HASH_OR_ESCAPE = re.compile(r"\\[\\#]|(?<!\S)#")
_DIRECTIVE = re.compile(r"#[ \t]*(skip|todo|(?-i:XFAIL\b))\S*(.*)", re.IGNORECASE | re.DOTALL)
_DIRECTIVE_OF_FAILURE = re.compile(
    r"#[ \t]*(skip|todo|(?-i:XFAIL))(?:\b\S*|(?<=\sskip)ped\b\S*)(.*)", re.IGNORECASE | re.DOTALL
)
"""The directive of a `not ok`. It is stricter, since "# todolist" must not turn a failure green."""
_REMARK = re.compile(r"(?:^|\s)# (time=(\d+(?:\.\d+)?)(m?s)|exit=\d+|timeout after \d+s|(?:TIMEOUT|ERROR|XPASS)\b.*)$")
"""What node-tap, kselftest, bats and KTAP add to a point's name."""
_BATS_TIME = re.compile(r" in (\d{1,12})(ms|sec)(?= #|$)")
_BATS_HOOK = re.compile(r"(?:setup|teardown)_(?:file|suite)\b")
_BATS_TRACE = ("(in test file ", "(from function ")
_OPENING_BRACE = re.compile(r"\s\{(?=\s+#|\s*$)")
_BAIL_OUT = re.compile(r"(?: {4})*bail out!(.*)", re.IGNORECASE)
_SUBTEST = re.compile(r"(?: {4})?# Subtest(?::(.*))?")
_KERNEL_MARKERS = ("KTAP version", "# selftests: ", "# Totals: pass:")


def read_cases(stream: IO[bytes], source: CaseSource, report: CaseReport) -> None:
    _TapReader(source, report).read(lines(stream))


class _Subtest(Struct):
    """The points at one depth of indentation, until a point further out closes them."""

    indent: int
    planned: int | None = None
    points: int = 0
    failure: str = ""

    def fault(self) -> str:
        """Says what is wrong with the subtest. It is empty if nothing is."""
        if self.failure or self.planned in (None, self.points):
            return self.failure
        return f"the plan has {self.planned:,} points, but {self.points:,} came"


class _RedPoint(Struct):
    """A red case with the text before and after it. Which of those explains it depends on the driver."""

    case: Case
    before: str
    own: CaseOutput
    """Its subtests and its YAML."""
    after: CaseOutput


class _TapReader:
    """Reads one TAP stream line by line, and adds a case to the report for each point at the top level."""

    def __init__(self, source: CaseSource, report: CaseReport) -> None:
        self.report = report
        self.passing_todo = source.verdicts.get("xpass", Verdict.XPASS)
        self.needs_plan = not source.optional
        self.first_case = len(report.cases)
        self.version = 12
        self.has_subtest_headers = False
        self.is_from_kernel = False
        self.all_have_bats_times = True
        self.planned: int | None = None
        self.points_before_plan = 0
        self.numbers_in_order = 0
        """The number up to which all points have come."""
        self.other_numbers: set[int] = set()
        self.after_point = False
        self.yaml_indent = 0
        self.subtests: list[_Subtest] = []
        self.failed_subtests = 0
        self.open_subtest: str | None = None
        """The name of the subtest that a `# Subtest` line has opened."""
        self.in_braces = False
        """Whether the last point's subtests follow it, up to a closing brace."""
        self.excused_description = ""
        """The whole description of the last point, if that was `not ok` with a directive."""
        self.red_points: list[_RedPoint] = []
        self.last_red: _RedPoint | None = None
        """The red point that the text which comes next may belong to."""
        self.comments = CaseOutput()
        self.subtest_text = CaseOutput()
        self.text_left = MAX_TOTAL_OUTPUT

    @property
    def count(self) -> int:
        return len(self.report.cases) - self.first_case

    def read(self, lines: Iterable[str]) -> None:
        for raw in lines:
            line = plain(raw)
            if point := _POINT.match(line):
                self.on_point(point, point if line is raw else _POINT.match(raw))
            elif self.is_yaml(line):
                if self.excused_description and line.lstrip().startswith(_BATS_TRACE):
                    self.undo_directive()
                self.add_own_text(line)
            elif plan := _PLAN.fullmatch(line):
                self.on_plan(int(plan[1]), plan[2] or "")
            elif bail_out := _BAIL_OUT.match(line):
                self.report.has_begun = True
                self.set_incomplete(f"TAP bailed out: {bail_out[1].strip()[:200] or 'no reason given'}")
                break
            else:
                self.on_other(line)
        self.check_plan()
        self.drop_bats_times()
        self.explain_red_points()

    def on_point(self, point: re.Match[str], raw_point: re.Match[str] | None) -> None:
        negated, written_number, description = point.groups()
        if self.in_braces:
            self.close_braces()
        number = int(written_number) if written_number else self.count + 1
        if 1 <= number <= self.numbers_in_order or number in self.other_numbers:
            self.set_incomplete(f"TAP point {number} comes twice")
        if number == self.numbers_in_order + 1:
            self.numbers_in_order = number
        else:
            self.other_numbers.add(number)
        if self.all_have_bats_times:
            self.all_have_bats_times = bool(_BATS_TIME.search(description) or _BATS_HOOK.match(description))
        raw_description = description if raw_point is None else raw_point[3]
        case = self.add_case(description, raw_description, number, bool(negated))
        self.excused_description = description if negated and not case.verdict.red else ""
        self.last_red = None
        if self.subtests:
            self.close_subtests(case)
        if case.verdict.red:
            self.collect_text_for(case)
        self.after_point = True
        self.yaml_indent = 0
        self.open_subtest = None
        self.comments = CaseOutput()
        self.subtest_text = CaseOutput()

    def add_case(self, name: str, raw_name: str, number: int, negated: bool) -> Case:
        """Adds a point's case. Its description comes as `name`, and with its colour codes as `raw_name`."""
        verdict = Verdict.FAIL if negated else Verdict.PASS
        reason = "not ok" if negated else ""
        seconds = None
        if "{" in name and _OPENING_BRACE.search(name):
            name = _OPENING_BRACE.sub("", name)
            self.in_braces = True
        if "#" in name:
            if directive := _directive(name, negated):
                name = name[: directive.start()]
                verdict, reason = self.outcome_of_directive(directive, negated)
            elif remark := _REMARK.search(name):
                name = name[: remark.start()]
                seconds = _seconds(remark[2], remark[3]) if remark[2] else None
                reason = remark[1] if negated and seconds is None else reason
        former_name = raw_name
        if "#" in raw_name or "\\" in raw_name:
            name = self.unescaped(name)
            former_name = _former_name(raw_name, negated, escapes=self.version >= 14)
        name = name.strip() or str(number)
        return self.report.add(name, verdict, reason, seconds, former_name.strip() or str(number))

    def outcome_of_directive(self, directive: re.Match[str], negated: bool) -> tuple[Verdict, str]:
        word = directive[1].lower()
        reason = directive[2]
        if word == "skip":
            return Verdict.SKIP, reason
        if negated or word == "xfail":
            return Verdict.XFAIL, reason
        # Node's runner announces every test as a subtest, and writes one that has no body yet as a passing TODO.
        if self.version == 13 and self.open_subtest is not None and not self.subtests:
            return Verdict.SKIP, f"TODO{reason}"
        return self.passing_todo, f"passed, but is marked TODO{reason}"

    def unescaped(self, name: str) -> str:
        """Undoes a name's escapes. Perl escapes only #; version 14 also backslashes, as node's 13 does."""
        escapes_backslashes = self.version >= 14 or (self.version == 13 and self.has_subtest_headers)
        return re.sub(r"\\([\\#])" if escapes_backslashes else r"\\(#)", r"\1", name)

    def collect_text_for(self, case: Case) -> None:
        """Begins to collect the text around a red point, within the limit on all such text."""
        if self.text_left > 0:
            self.last_red = _RedPoint(case, self.comments.text(), self.subtest_text, CaseOutput())
            self.red_points.append(self.last_red)
            self.text_left -= len(self.last_red.before) + len(self.subtest_text.text())

    def on_plan(self, planned: int, comment: str) -> None:
        self.report.has_begun |= planned > 0
        if planned > MAX_CASES:
            raise TooManyCases
        self.close_braces()
        if self.planned is not None:
            self.set_incomplete("the TAP has two plans")
        self.planned = planned
        self.points_before_plan = self.count
        self.last_red = None
        if not planned:
            self.report.skip_reason = comment.strip()[:200] or "the TAP plan is 1..0"

    def is_yaml(self, line: str) -> bool:
        """Says whether the line is in a point's YAML block, and tracks where that begins and ends."""
        content = line.lstrip(" ")
        indent = len(line) - len(content)
        after_point = self.after_point
        self.after_point = False
        if self.yaml_indent and (indent >= self.yaml_indent or not content):
            if indent == self.yaml_indent and content.rstrip() == "...":
                self.yaml_indent = 0
            return True
        self.yaml_indent = indent if after_point and content.rstrip() == "---" else 0
        return self.yaml_indent > 0

    def on_other(self, line: str) -> None:
        content = line.lstrip(" ")
        indent = len(line) - len(content)
        subtest = _SUBTEST.fullmatch(line)
        if version := re.fullmatch(r"TAP version (1[3-9])\s*", line):
            self.version = int(version[1])
        elif line.startswith(_KERNEL_MARKERS):
            self.is_from_kernel = True
        elif self.excused_description and line.removeprefix("# ").startswith(_BATS_TRACE):
            self.undo_directive()
        elif line.rstrip() == "}" and self.in_braces:
            self.close_braces()
            return
        elif subtest and self.open_subtest is None and not self.in_braces:
            self.open_subtest = (subtest[1] or "").strip()[:200]
            self.has_subtest_headers = True
        elif indent and not indent % (2 if self.is_from_kernel else 4):
            self.on_nested(indent, content)
        if indent and (self.subtests or self.in_braces or self.open_subtest is not None):
            self.add_own_text(line)
        elif self.open_subtest is None:
            self.comments.add(line + "\n")
            if self.last_red:
                self.last_red.after.add(line + "\n")
                self.text_left -= len(line)

    def add_own_text(self, line: str) -> None:
        """Adds a subtest's line to the point that closes it, and YAML or a line in braces to the last point."""
        if (self.subtests or self.open_subtest is not None) and not self.in_braces:
            self.subtest_text.add(line + "\n")
        elif self.last_red:
            self.last_red.own.add(line + "\n")
            self.text_left -= len(line)

    def on_nested(self, indent: int, content: str) -> None:
        point = _POINT.match(content)
        plan = _PLAN.fullmatch(content)
        if not (point or plan):
            return
        inner_fault = self.pop_subtests(indent)
        if not self.subtests or self.subtests[-1].indent < indent:
            self.subtests.append(_Subtest(indent))
        subtest = self.subtests[-1]
        if point:
            self.after_point = True
            subtest.points += 1
            if not _directive(point[3], bool(point[1])):
                subtest.failure = subtest.failure or inner_fault or (content if point[1] else "")
                self.failed_subtests += bool(point[1] and not inner_fault)
        elif plan:
            subtest.planned = int(plan[1])
            subtest.failure = subtest.failure or inner_fault

    def pop_subtests(self, indent: int) -> str:
        """Ends the subtests that are deeper than `indent`, and returns what was wrong in them."""
        fault = ""
        while self.subtests and self.subtests[-1].indent > indent:
            fault = self.subtests.pop().fault() or fault
        return fault

    def close_subtests(self, case: Case) -> None:
        fault = self.pop_subtests(0)
        case.failure = of_case(case.crash, self.failed_subtests if fault else 0)
        self.failed_subtests = 0
        if fault and case.verdict is Verdict.PASS:
            case.verdict = Verdict.FAIL
            case.reason = first_line(f"it is `ok`, but within it: {fault}")

    def close_braces(self) -> None:
        if self.in_braces:
            self.in_braces = False
            self.close_subtests(self.report.cases[-1])
            self.last_red = None

    def undo_directive(self) -> None:
        """Makes the last point a failure: bats escapes no names, and prints a trace only for a failure."""
        case = self.report.cases[-1]
        case.verdict = Verdict.FAIL
        case.reason = "not ok"
        self.report.rename(len(self.report.cases) - 1, self.excused_description.strip())
        self.excused_description = ""
        self.collect_text_for(case)

    def drop_bats_times(self) -> None:
        """Removes the times of `bats --timing` from the names. If only some have a time, it belongs to the name."""
        self.report.stable_name = self.stable_name
        if not self.all_have_bats_times or self.version > 12:
            return
        for index in range(self.first_case, len(self.report.cases)):
            case = self.report.cases[index]
            name = unescape(case.name)
            if times := list(_BATS_TIME.finditer(name)):
                case.seconds = _seconds(times[-1][1], times[-1][2])
                self.report.rename(index, name[: times[-1].start()])

    def stable_name(self, former_name: str) -> str:
        name = _REMARK.sub("", _OPENING_BRACE.sub("", unescape(former_name))).rstrip()
        if self.all_have_bats_times:
            name = re.sub(r" in \d+(?:ms|sec)$", "", name)
        return escape(self.unescaped(name))

    def explain_red_points(self) -> None:
        for point in self.red_points:
            own = point.own.text()
            # With YAML or subtests, a producer has no need of comments, and tape's are about the next test.
            output = point.before + own if self.is_from_kernel else own or point.after.text()
            self.report.explain(point.case, output)

    def check_plan(self) -> None:
        count = self.count
        self.close_braces()
        if self.open_subtest is not None:
            self.set_incomplete(f"the TAP subtest {self.open_subtest!r} never ended")
        if fault := self.pop_subtests(0):
            self.set_incomplete(f"a TAP subtest never ended, and within it: {fault[:200]}")
        if self.planned is None:
            if self.needs_plan:
                self.set_incomplete("the TAP has no plan (1..N)")
        elif count != self.planned:
            self.set_incomplete(f"the TAP plan has {self.planned:,} points, but {count:,} came")
        elif stray := [number for number in self.other_numbers if not 1 <= number <= count]:
            self.set_incomplete(f"TAP point {min(stray)} is outside the plan 1..{count}")
        elif self.points_before_plan not in (0, count):
            self.set_incomplete("the TAP plan stands between points")

    def set_incomplete(self, reason: str) -> None:
        file = self.report.scope.file
        self.report.incomplete = self.report.incomplete or (f"{file}: {reason}" if file else reason)


def _directive(description: str, negated: bool) -> re.Match[str] | None:
    """Finds a directive: at the first # between white space, or at an earlier one that SKIP or TODO follows."""
    form = _DIRECTIVE_OF_FAILURE if negated else _DIRECTIVE
    for found in _HASH_OR_ESCAPE.finditer(description):
        if found[0] == "#":
            directive = form.match(description, found.start())
            if directive or description[found.end() : found.end() + 1].isspace():
                return directive
    return None


def _former_name(description: str, negated: bool, escapes: bool) -> str:
    """Returns a point's name in covey 0.1, which looked for SKIP and TODO at the first # alone."""
    first = next((found for found in _HASH_OR_ESCAPE.finditer(description) if found[0] == "#"), None)
    directive = first and (_DIRECTIVE_OF_FAILURE if negated else _DIRECTIVE).match(description, first.start())
    if directive and directive[1] != "XFAIL":
        description = description[: directive.start()]
    return re.sub(r"\\([\\#])", r"\1", description) if escapes else description


def _seconds(amount: str, unit: str) -> float:
    return float(amount) / (1000 if unit == "ms" else 1)
