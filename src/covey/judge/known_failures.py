"""Applies `xfail`, `skip` and `quarantine` marks to cases and tasks, and finds what such a mark would hide."""

import re
from collections.abc import Iterator
from functools import cached_property

from covey.judge.cases import CaseReport
from covey.judge.diagnosis import crash_keyword, mentions
from covey.judge.evidence import JudgeInput, Judgement
from covey.judge.text import both_ends
from covey.model.attempt import Case
from covey.model.command import Command, readable_script
from covey.model.failure import crash_in
from covey.model.ids import PatternIndex, id_of_entry, is_pattern, value_matcher
from covey.model.task import CaseRule
from covey.model.text import count, join_truncated, to_text
from covey.model.verdict import Verdict, quarantined_reason

COVERED = (Verdict.FAIL, Verdict.NEAR)
"""The verdicts that `xfail` turns green."""

_PYTEST_HAS_STOPPED = r"(?m)^!+ stopping after \d+ failures? !+$"
_STOP_OPTIONS = (
    ("", r"--stop-on-failure|--bail|--?fail-?fast"),  # CTest, Mocha, Jest, Go, unittest, RSpec
    ("", r"--?(?:dt-)?(?:aa|abort-after)=([1-9]\d{0,9})"),  # doctest
    (r" (?:-r|--reporter)[ =:]+(?:junit|tap)\b", r"-[beis]*a[beis]*|--abort|(?:-x|--abortx)[ =:]+(\d{1,10})"),  # Catch2
)
"""Pairs of regexes: for a driver's command, and for its options that stop it early.

A group in the second captures the number of failures after which it stops. Without one, it stops at the first.
"""


def apply_rules(task_id: str, report: CaseReport, rules: list[CaseRule]) -> list[str]:
    """Marks the report's cases and adds notes to it. Returns the origins of the rules that matched a case."""
    skips: dict[str, str] = {}
    xfails: dict[str, str] = {}
    quarantines: dict[str, str] = {}
    matched = []
    for rule, cases in zip(rules, _CaseFinder(task_id, report, rules).cases(), strict=True):
        if cases:
            matched.append(rule.origin)
        if rule.skip is not None:
            skips.update((case.name, rule.skip) for case in cases)
        if rule.xfail is not None:
            xfails.update((case.name, rule.xfail) for case in cases)
        if rule.quarantine is not None:
            quarantines.update((case.name, rule.quarantine) for case in cases)
    if skips or xfails:
        _mark_cases(report, skips, xfails)
    if quarantines:
        _quarantine_cases(report, quarantines)
    return matched


def _quarantine_cases(report: CaseReport, reasons: dict[str, str]) -> None:
    for case in report.cases:
        if case.verdict.red and reasons.get(case.name):
            case.reason = quarantined_reason(case.verdict, case.reason, reasons[case.name])
            case.verdict = Verdict.QUARANTINED
            report.covered.append(case)


def _mark_cases(report: CaseReport, skips: dict[str, str], xfails: dict[str, str]) -> None:
    """Applies the marks, and adds notes on what they may hide. Each dict has a mark's reason by the case's name."""
    with_sanitizer_report = {case.name for case in report.with_sanitizer_report}
    crashed = []
    for case in report.cases:
        was_red = case.verdict.red
        if skips.get(case.name):
            case.verdict = Verdict.SKIP
            case.reason = skips[case.name]
        elif reason := xfails.get(case.name):
            is_new_crash = case.crash and not mentions(reason, case.crash)
            if is_new_crash and case.name in with_sanitizer_report:
                case.reason += f"; its xfail covers that only if the reason says {crash_keyword(case.crash)!r}"
                continue
            _mark_xfail(case, reason)
            if is_new_crash and case.verdict is Verdict.XFAIL:
                crashed.append(case)
        if was_red and not case.verdict.red:
            report.covered.append(case)
    if crashed:
        report.notes.append(_crash_note(f"the known failure of {names_of(crashed)}", crashed[0].crash))
    for case in report.covered:
        if case.failed_subtests > 1:
            report.notes.append(f"the mark on {names_of([case])} covers {case.failed_subtests:,} failing subtests")


def early_stop(report: CaseReport, evidence: JudgeInput) -> str:
    """Returns a reason if the report, output or command shows that the driver went no further than a failure."""
    if report.has_stopped_early or re.search(_PYTEST_HAS_STOPPED, both_ends(evidence.output)):
        return "the driver has stopped at a failure; let it run every case"
    failures = max(len(report.covered), report.failed_assertions)
    option = evidence.command and _stop_option(evidence.command, failures)
    return f"the driver has stopped at a failure; let it run every case, without {option}" if option else ""


def _stop_option(command: Command, failures: int) -> str:
    """Returns an option in the command that stops its driver after so many failures, if it has one."""
    script = to_text(readable_script(command.script) if command.script else b" ".join(command.argv))
    script = re.sub(r"\\\n|(?<!\S)#.*|xvfb-run(?: +-\S+)*|\d?>&\d", " ", script)  # xvfb-run has an -a of its own
    for step in re.split(r"[;&|\n]", script):
        for driver, options in _STOP_OPTIONS:
            found = re.search(driver, step) and re.search(rf"(?<![^\s'\"])(?:{options})(?![^\s'\")])", step)
            if found and (not found.lastindex or int(found[1]) <= failures):
                return found[0]
    return ""


def mark_task(result: Judgement, reason: str) -> None:
    """Applies a task's `xfail`, and says so if it covers more than its author may have meant."""
    red = [case for case in result.cases if case.verdict.red]
    if any(case.verdict not in COVERED for case in red):
        return  # the mark covers no such case, so it cannot cover the task
    _mark_xfail(result, reason)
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


def _mark_xfail(outcome: Case | Judgement, reason: str) -> None:
    if outcome.verdict in COVERED:
        outcome.verdict = Verdict.XFAIL
        outcome.reason = reason
    elif outcome.verdict in (Verdict.PASS, Verdict.FLAKY):
        outcome.verdict = Verdict.XPASS
        outcome.reason = f"passed, but is marked xfail: {reason}"


def _crash_note(subject: str, crash: str) -> str:
    keyword = crash_keyword(crash)
    return f"{subject} is a crash ({crash}); if that is what is known, say {keyword!r} in the xfail's reason"


class _CaseFinder:
    """Finds the cases that rules mean, by their names or by those that they had in covey 0.1."""

    def __init__(self, task_id: str, report: CaseReport, rules: list[CaseRule]) -> None:
        self._prefix = f"{task_id}::"
        self._report = report
        self._rules = rules
        wanted = {self._name_in(rule.id) for rule in rules if rule.id}
        wanted.update(name for rule in rules for name in rule.names or ())
        wanted.update([*map(report.stable_name, wanted)])
        self._by_name = {case.name: case for case in report.cases if case.name in wanted}  # of up to a million

    def _name_in(self, entry: str) -> str:
        return id_of_entry(entry).removeprefix(self._prefix)

    def _all_names(self) -> Iterator[tuple[str, Case]]:
        yield from ((case.name, case) for case in self._report.cases)
        yield from self._report.former_names.items()

    def cases(self) -> list[list[Case]]:
        """Returns, for each rule, the cases that it matches."""
        rules = self._rules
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
            elif case := self._by_exact_name(self._name_in(rule.id), rule.origin):
                cases.append(case)
        if patterns:
            index = PatternIndex([pattern for pattern, _ in patterns])
            for name, case in self._all_names():
                for number in index.matching(self._prefix + name):
                    patterns[number][1].append(case)
        return found

    def _by_names(self, patterns: list[str], origin: str) -> list[Case]:
        matches = value_matcher(patterns)
        exact = (self._by_exact_name(pattern, origin) for pattern in patterns if not is_pattern(pattern))
        return [*(case for name, case in self._all_names() if matches(name)), *filter(None, exact)]

    def _by_exact_name(self, name: str, origin: str) -> Case | None:
        report = self._report
        if case := self._by_name.get(name):
            return case
        case = report.former_names.get(name)
        if case and case.name.endswith("/" + name.partition("#")[0]):
            report.notes.append(f"{origin} tells {name} from its namesakes only by their order; write {case.name}")
        return case or self._by_name.get(report.stable_name(name)) or self._by_qualified_name.get(name)

    @cached_property
    def _by_qualified_name(self) -> dict[str, Case]:
        return dict(self._report.qualified_names())
