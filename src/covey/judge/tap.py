"""Reads the Test Anything Protocol, versions 12 to 14."""

import re
from collections.abc import Iterable

from covey.judge.report import LONGEST_OUTPUT, MOST_CASES, Report, TooManyCases
from covey.model.attempt import Case
from covey.model.verdict import Verdict

_POINT = re.compile(r"(not )?ok(?:[ \t]+([0-9]{1,18}))?(?=[ \t#]|$)[ \t]*(?:-(?:[ \t]+|$))?(.*)", re.DOTALL)
_PLAN = re.compile(r"1\.\.([0-9]{1,18})[ \t]*(?:#[ \t]*(?:(?i:skip)\S*)?(.*))?")
_HASH_OR_ESCAPE = re.compile(r"\\[\\#]|(?<!\S)#")
_DIRECTIVE = re.compile(r"#[ \t]*(skip|todo)\S*(.*)", re.IGNORECASE | re.DOTALL)
_EXCUSE = re.compile(r"#[ \t]*(skip|todo)(?:\b\S*|(?<=\sskip)ped\b\S*)(.*)", re.IGNORECASE | re.DOTALL)
"""Stricter, since "# todolist" must not turn a failure green."""
_ESCAPE = re.compile(r"\\([\\#])")
_BAIL_OUT = re.compile(r"(?: {4})*bail out!(.*)", re.IGNORECASE)
_SUBTEST = re.compile(r"(?: {4})?# Subtest(?::(.*))?")
_NESTED = re.compile(r"(?: {4})+(?:(?:not )?ok\b|1\.\.)")


def read_tap(lines: Iterable[str], report: Report) -> None:
    _Reader(report).read(lines)


class _Reader:
    def __init__(self, report: Report) -> None:
        self.report = report
        self.escapes = False
        self.planned: int | None = None
        self.points_before_plan = 0
        self.numbers: set[int] = set()
        self.last: Case | None = None
        self.after_point = False
        self.yaml_indent = 0
        self.open_subtest: str | None = None
        self.subtest_text = ""

    def read(self, lines: Iterable[str]) -> None:
        for line in lines:
            if point := _POINT.match(line):
                self.on_point(*point.groups())
            elif self.is_yaml(line):
                self.keep(line)
            elif plan := _PLAN.fullmatch(line):
                self.on_plan(int(plan[1]), plan[2] or "")
            elif bail_out := _BAIL_OUT.match(line):
                self.report.incomplete = f"TAP bailed out: {bail_out[1].strip()[:200] or 'no reason given'}"
                return
            else:
                self.on_other(line)
        self.finish()

    def on_point(self, negated: str | None, written_number: str | None, rest: str) -> None:
        count = len(self.report.cases) + 1
        number = int(written_number) if written_number else count
        if number in self.numbers:
            self.flaw(f"TAP point {number} comes twice")
        self.numbers.add(number)
        verdict, reason = (Verdict.FAIL, "not ok") if negated else (Verdict.PASS, "")
        if "#" in rest and (directive := _directive(rest, _EXCUSE if negated else _DIRECTIVE)):
            rest, reason = rest[: directive.start()], directive[2]
            if directive[1].lower() == "skip":
                verdict = Verdict.SKIP
            elif negated:
                verdict = Verdict.XFAIL
            else:
                verdict, reason = Verdict.XPASS, f"passed, but is marked TODO{reason}"
        name = (_ESCAPE.sub(r"\1", rest) if self.escapes else rest).strip()
        self.last = self.report.add(name or str(number), verdict, reason, None, self.subtest_text)
        self.after_point, self.yaml_indent, self.open_subtest, self.subtest_text = True, 0, None, ""

    def on_plan(self, planned: int, comment: str) -> None:
        if planned > MOST_CASES:
            raise TooManyCases
        if self.planned is not None:
            self.flaw("the TAP has two plans")
        self.planned, self.points_before_plan, self.last = planned, len(self.report.cases), None
        if not planned:
            self.report.skipped_all = comment.strip()[:200] or "the TAP plan is 1..0"

    def is_yaml(self, line: str) -> bool:
        content, after_point = line.lstrip(" "), self.after_point
        indent, self.after_point = len(line) - len(content), False
        if self.yaml_indent and (indent >= self.yaml_indent or not content):
            if indent == self.yaml_indent and content.rstrip() == "...":
                self.yaml_indent = 0
            return True
        self.yaml_indent = indent if after_point and content.rstrip() == "---" else 0
        return self.yaml_indent > 0

    def on_other(self, line: str) -> None:
        if line.rstrip() == "TAP version 14":
            self.escapes = True
        elif (subtest := _SUBTEST.fullmatch(line)) and self.open_subtest is None:
            self.open_subtest, self.last = (subtest[1] or "").strip()[:200], None
        elif _NESTED.match(line):
            self.after_point, self.last = True, None
        self.keep(line)

    def keep(self, line: str) -> None:
        """Text after a point explains it; text within a subtest explains the point that closes it."""
        if self.last:
            self.report.add_output(self.last, line + "\n")
        elif line.startswith("    "):
            self.subtest_text = (self.subtest_text + line + "\n")[-LONGEST_OUTPUT:]

    def finish(self) -> None:
        count = len(self.report.cases)
        if self.open_subtest is not None:
            self.flaw(f"the TAP subtest {self.open_subtest!r} never ended")
        if self.planned is None:
            self.flaw("the TAP has no plan (1..N)")
        elif count != self.planned:
            self.flaw(f"the TAP plan has {self.planned:,} points, but {count:,} came")
        elif stray := [number for number in self.numbers if not 1 <= number <= count]:
            self.flaw(f"TAP point {min(stray)} is outside the plan 1..{count}")
        elif self.points_before_plan not in (0, count):
            self.flaw("the TAP plan stands between points")

    def flaw(self, reason: str) -> None:
        self.report.incomplete = self.report.incomplete or reason


def _directive(description: str, form: re.Pattern[str]) -> re.Match[str] | None:
    """Only the first # that is neither escaped nor part of a word can begin one."""
    for found in _HASH_OR_ESCAPE.finditer(description):
        if found[0] == "#":
            return form.match(description, found.start())
    return None
