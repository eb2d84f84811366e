"""Reads cases from lines that match a pattern of the user's."""

import re
from collections.abc import Iterable

from covey.judge.report import Report
from covey.model.task import CaseSource
from covey.model.verdict import Verdict


def read_lines(lines: Iterable[str], source: CaseSource, report: Report) -> None:
    pattern = re.compile(source.pattern)
    has_reason = "reason" in pattern.groupindex
    ignore = None if source.ignore is None else re.compile(source.ignore)
    for number, line in enumerate(lines, 1):
        if match := pattern.search(line):
            word = match["verdict"] or ""
            verdict = source.verdicts.get(word)
            if verdict is None:
                verdict, reason = Verdict.ERROR, f"the verdict word {word!r} is not in `verdicts`"
            else:
                reason = (has_reason and match["reason"]) or ("" if verdict is Verdict.PASS else line)
            report.add((match["name"] or "").strip() or f"line {number}", verdict, reason)
        elif ignore and line.strip() and not ignore.search(line):
            report.add(f"line {number}", Verdict.ERROR, f"matches neither `pattern` nor `ignore`: {line}")
