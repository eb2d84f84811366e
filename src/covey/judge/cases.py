"""Reads a task's cases and applies the rules on them."""

from collections.abc import Collection
from typing import IO

from covey.judge import text
from covey.judge.evidence import Evidence
from covey.judge.report import NotWritten, Report, Unreadable
from covey.model.attempt import Case
from covey.model.ids import id_in, is_pattern, value_matcher
from covey.model.pattern_index import PatternIndex
from covey.model.task import CaseRule, CaseSource
from covey.model.verdict import Verdict


def read_cases(source: CaseSource, evidence: Evidence, report: Report) -> None:
    """Raises Unreadable, and leaves in `report` what came before the flaw."""
    if source.file is None:
        _read(source, evidence.output, report)
    elif evidence.results_stale:
        raise Unreadable(f"{evidence.label(source.file)} is from before this attempt, which did not write it")
    elif (file := evidence.open_file(source.file)) is None:
        raise NotWritten(f"the task did not write {evidence.label(source.file)}")
    else:
        with file:
            _read(source, file, report)


def _read(source: CaseSource, stream: IO[bytes], report: Report) -> None:
    if source.format == "tap":
        from covey.judge.tap import read_tap

        read_tap(text.lines(stream), report)
    elif source.format == "junit":
        from covey.judge.junit import read_junit

        read_junit(stream, report, source.verdicts)
    else:
        from covey.judge.lines import read_lines

        read_lines(text.lines(stream), source, report)


def as_known_failure(verdict: Verdict, reason: str, known_reason: str) -> tuple[Verdict, str]:
    """What an `xfail` mark makes of a task's or a case's own verdict."""
    if verdict in (Verdict.FAIL, Verdict.NEAR):
        return Verdict.XFAIL, known_reason
    if verdict in (Verdict.PASS, Verdict.FLAKY):
        return Verdict.XPASS, f"passed, but is marked xfail: {known_reason}"
    return verdict, reason


def apply_rules(task_id: str, cases: list[Case], rules: list[CaseRule]) -> list[str]:
    """Changes the cases, and returns the origins of the rules that matched."""
    by_name = {case.name: case for case in cases}
    skips: dict[str, str] = {}
    xfails: dict[str, str] = {}
    matched = []
    for rule, names in zip(rules, _named_by(rules, f"{task_id}::", by_name), strict=True):
        if rule.names is not None:
            names = list(filter(value_matcher(rule.names), names))
        if names:
            matched.append(rule.origin)
        if rule.skip is not None:
            skips.update(dict.fromkeys(names, rule.skip))
        if rule.xfail is not None:
            xfails.update(dict.fromkeys(names, rule.xfail))
    for name in skips.keys() | xfails.keys():
        case = by_name[name]
        if skips.get(name):
            case.verdict, case.reason = Verdict.SKIP, skips[name]
        elif xfails.get(name):
            case.verdict, case.reason = as_known_failure(case.verdict, case.reason, xfails[name])
    return matched


def _named_by(rules: list[CaseRule], prefix: str, names: Collection[str]) -> list[list[str]]:
    """For each rule, the cases that its id allows."""
    named: list[list[str]] = []
    patterns: list[tuple[str, list[str]]] = []
    for rule in rules:
        found: list[str] = []
        named.append(found)
        if rule.id is None:
            found += names
        elif is_pattern(rule.id):
            patterns.append((rule.id, found))
        elif (name := id_in(rule.id).removeprefix(prefix)) in names:
            found.append(name)
    index = PatternIndex([pattern for pattern, _ in patterns])
    for name in names if patterns else ():
        for number in index.matching(prefix + name):
            patterns[number][1].append(name)
    return named
