"""Applies `xfail` and `skip` marks: those of rules to cases, and a task's own to the task."""

from functools import cached_property

from msgspec import Struct

from covey.judge.diagnosis import mentions
from covey.judge.evidence import Judgement
from covey.judge.report import Report
from covey.model.attempt import Case
from covey.model.failure import crash_in
from covey.model.ids import PatternIndex, id_of_entry, is_pattern, value_matcher
from covey.model.task import CaseRule
from covey.model.text import count, join_truncated
from covey.model.verdict import Verdict

COVERED = (Verdict.FAIL, Verdict.NEAR)
"""The verdicts that `xfail` turns green."""


class Marked(Struct):
    """What the rules did to a task's cases."""

    matched_rules: list[str] = []
    covered: list[Case] = []
    """The cases that were red, and are green by a rule."""


def apply_rules(task_id: str, report: Report, rules: list[CaseRule]) -> Marked:
    """Changes the report's cases, and adds notes to it."""
    skips: dict[str, str] = {}
    xfails: dict[str, str] = {}
    marked = Marked()
    for rule, cases in zip(rules, _CaseFinder(task_id, report).cases_of(rules), strict=True):
        if cases:
            marked.matched_rules.append(rule.origin)
        if rule.skip is not None:
            skips.update((case.name, rule.skip) for case in cases)
        if rule.xfail is not None:
            xfails.update((case.name, rule.xfail) for case in cases)
    sanitized = {case.name for case in report.sanitized}
    crashed = []
    for case in report.cases if skips or xfails else ():
        was_red = case.verdict.red
        if skips.get(case.name):
            case.verdict = Verdict.SKIP
            case.reason = skips[case.name]
        elif reason := xfails.get(case.name):
            is_new_crash = case.crash and not mentions(reason, case.crash)
            if is_new_crash and case.name in sanitized:
                case.reason += f"; its xfail covers that only if the reason says {_keyword(case.crash)!r}"
                continue
            case.verdict, case.reason = _as_known_failure(case.verdict, case.reason, reason)
            if is_new_crash and case.verdict is Verdict.XFAIL:
                crashed.append(case)
        if was_red and not case.verdict.red:
            marked.covered.append(case)
    if crashed:
        report.notes.append(_crash_note(f"the known failure of {names_of(crashed)}", crashed[0].crash))
    for case in marked.covered:
        if case.failed_subtests > 1:
            report.notes.append(f"the mark on {names_of([case])} covers {case.failed_subtests:,} failing subtests")
    return marked


def mark_task(result: Judgement, reason: str) -> None:
    """Applies a task's `xfail`, and says so if it covers more than its author may have meant."""
    red = [case for case in result.cases if case.verdict.red]
    if any(case.verdict not in COVERED for case in red):
        return  # the mark covers no such case, so it cannot cover the task
    result.verdict, result.reason = _as_known_failure(result.verdict, result.reason, reason)
    if result.verdict is not Verdict.XFAIL:
        return
    crash = crash_in(result.kind) or next((case.crash for case in red if case.crash), "")
    if crash and not mentions(reason, crash):
        result.notes.append(_crash_note("its known failure", crash))
    if red:
        result.notes.append(
            f"its xfail covers {count(len(red), 'failing case')} ({names_of(red)}), and would cover any other; "
            "mark the cases instead"
        )
    for case in red:
        case.verdict = Verdict.XFAIL
        case.reason = reason


def names_of(cases: list[Case]) -> str:
    return join_truncated([case.name[:100] for case in cases], 3)


def _as_known_failure(verdict: Verdict, reason: str, known_reason: str) -> tuple[Verdict, str]:
    if verdict in COVERED:
        return Verdict.XFAIL, known_reason
    if verdict in (Verdict.PASS, Verdict.FLAKY):
        return Verdict.XPASS, f"passed, but is marked xfail: {known_reason}"
    return verdict, reason


def _keyword(crash: str) -> str:
    return crash.rpartition(": ")[2]


def _crash_note(subject: str, crash: str) -> str:
    return f"{subject} is a crash ({crash}); if that is what is known, say {_keyword(crash)!r} in the xfail's reason"


class _CaseFinder:
    """Finds the cases that rules mean, by their names or by those that they had in covey 0.1."""

    def __init__(self, task_id: str, report: Report) -> None:
        self._prefix = f"{task_id}::"
        self._report = report
        self._by_name = {case.name: case for case in report.cases}
        self._spellings = [*self._by_name.items(), *report.former_names.items()]

    def cases_of(self, rules: list[CaseRule]) -> list[list[Case]]:
        found = self._by_ids(rules)
        for number, rule in enumerate(rules):
            if rule.names is not None:
                named = self._by_names(rule.names, rule.origin)
                allowed = named if rule.id is None else found[number]
                wanted = {case.name for case in named}
                found[number] = [case for case in allowed if case.name in wanted]
            elif rule.id is None:
                found[number] = self._report.cases
        return found

    def _by_ids(self, rules: list[CaseRule]) -> list[list[Case]]:
        found: list[list[Case]] = [[] for _ in rules]
        patterns: list[tuple[str, list[Case]]] = []
        for rule, cases in zip(rules, found, strict=True):
            if rule.id is None:
                continue
            if is_pattern(rule.id):
                patterns.append((rule.id, cases))
            elif case := self._exactly(id_of_entry(rule.id).removeprefix(self._prefix), rule.origin):
                cases.append(case)
        if patterns:
            index = PatternIndex([pattern for pattern, _ in patterns])
            for name, case in self._spellings:
                for number in index.matching(self._prefix + name):
                    patterns[number][1].append(case)
        return found

    def _by_names(self, patterns: list[str], origin: str) -> list[Case]:
        matches = value_matcher(patterns)
        exact = (self._exactly(pattern, origin) for pattern in patterns if not is_pattern(pattern))
        return [*(case for name, case in self._spellings if matches(name)), *filter(None, exact)]

    def _exactly(self, name: str, origin: str) -> Case | None:
        report = self._report
        if name in self._by_name:
            return self._by_name[name]
        case = report.former_names.get(name)
        if case and case.name.endswith("/" + name.partition("#")[0]):
            report.notes.append(f"{origin} tells {name} from its namesakes only by their order; write {case.name}")
        return case or self._by_name.get(report.stable_name(name)) or self._by_qualified_name.get(name)

    @cached_property
    def _by_qualified_name(self) -> dict[str, Case]:
        return dict(self._report.qualified_names())
