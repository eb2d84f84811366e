"""Weighs exit status, output and cases into one verdict."""

import signal
from collections import Counter

from covey.judge.cases import apply_rules, as_known_failure, read_cases
from covey.judge.evidence import Ending, Evidence, Finding, Judgement
from covey.judge.expect import judge_output
from covey.judge.report import NotWritten, Report, TooManyCases, Unreadable
from covey.model.attempt import Case
from covey.model.ids import unicode
from covey.model.task import CaseSource, Check
from covey.model.units import count, signal_name
from covey.model.verdict import GRAVITY, Verdict

_SHELL_FAILURES = {126: "a command could not be run", 127: "a command was not found"}


def judge(task_id: str, check: Check, ending: Ending, evidence: Evidence) -> Judgement:
    result = Judgement(Verdict.PASS)
    status = judge_status(check, ending)
    findings = [status]
    if check.results and status.verdict is not Verdict.CANCELLED:
        findings = _with_cases(task_id, check, check.results, ending, evidence, status, result)
    if check.expect and not ending.interrupted and status.verdict in (Verdict.PASS, Verdict.FAIL):
        findings.append(judge_output(check, evidence))
    if (check.metrics or evidence.metrics_file) and status.verdict is not Verdict.CANCELLED:
        from covey.judge.metrics import judge_metrics

        of_metrics = judge_metrics(check.metrics, evidence, result)
        if all(finding.verdict is Verdict.PASS for finding in findings):  # else it is no news that one is missing
            findings.append(of_metrics)

    if ending.interrupted:
        findings = [ending.interrupted]
    worst = max(findings, key=lambda finding: GRAVITY[finding.verdict])
    told = [worst, *(f for f in findings if f is not worst and GRAVITY[f.verdict] >= GRAVITY[Verdict.NEAR])]
    result.verdict, result.reason = worst.verdict, unicode("; ".join(f.reason for f in told if f.reason))
    result.diff = next((finding.diff for finding in findings if finding.diff), b"")
    result.compared = next((finding.compared for finding in findings if finding.compared), None)
    if check.xfail:
        mark_known_failure(result, check.xfail)
    return result


def judge_status(check: Check, ending: Ending) -> Finding:
    if ending.interrupted:
        return ending.interrupted
    status = 128 + ending.signal if ending.signal else ending.exit_status or 0
    if check.exit is None:
        if status == 0:
            return Finding(Verdict.PASS)
    elif verdict := check.exit.get(status):
        return Finding(verdict, "" if verdict is Verdict.PASS else _describe(ending))
    if status in _SHELL_FAILURES:
        return Finding(Verdict.ERROR, f"exit status {status}: {_SHELL_FAILURES[status]}")
    if check.any_exit and not _fatal_signal(ending):
        return Finding(Verdict.PASS)
    if status == 0:
        return Finding(Verdict.FAIL, "exit status 0, which `exit` does not list")
    return Finding(Verdict.FAIL, _describe(ending))


def _fatal_signal(ending: Ending) -> int | None:
    reported = (ending.exit_status or 0) - 128
    return ending.signal or (reported if ending.shell and 0 < reported < signal.NSIG else None)


def _describe(ending: Ending) -> str:
    number = _fatal_signal(ending)
    if number is None:
        return f"exit status {ending.exit_status}"
    return f"killed by {signal_name(number)}" + ("" if ending.signal else f" (exit status {ending.exit_status})")


def _with_cases(
    task_id: str,
    check: Check,
    source: CaseSource,
    ending: Ending,
    evidence: Evidence,
    status: Finding,
    result: Judgement,
) -> list[Finding]:
    """The findings on status and cases together, since each bears on the other."""
    report, unreadable = Report(evidence.folders), ""
    try:
        read_cases(source, evidence, report)
    except Unreadable as error:
        unreadable = str(error)
        if isinstance(error, TooManyCases):
            report.cases.clear()
        elif isinstance(error, NotWritten) and status.verdict is Verdict.PASS:
            unreadable += "; if it may have no cases, let it exit with a status that `exit` maps to skip"
    cases = result.cases = report.cases
    red_before_rules = any(case.verdict.red for case in cases)
    if check.case_rules:
        result.matched_rules = apply_rules(task_id, cases, check.case_rules)

    if not cases and status.verdict is Verdict.SKIP:
        return [status]
    if unreadable:
        return [Finding(Verdict.ERROR, unreadable), status]
    if not cases:
        if report.skipped_all is not None and not report.incomplete:
            return [Finding(Verdict.SKIP, report.skipped_all), status]
        cause = f": {report.incomplete}" if report.incomplete else ""
        return [Finding(Verdict.ERROR, f"the task reported no case{cause}"), status]

    counts = Counter(case.verdict for case in cases)
    of_cases = red_cases(cases) or _sum_up(counts)
    if report.incomplete:
        return [Finding(Verdict.FAIL, report.incomplete), of_cases, status]
    # A test driver exits badly when a case fails, known or not; that needs no second mention.
    explained = red_before_rules or counts[Verdict.XFAIL]
    if status.verdict is Verdict.FAIL and not _fatal_signal(ending):
        if explained:
            if not red_before_rules and not of_cases.verdict.red:  # drivers seldom exit badly over a TODO of their own
                result.note = f"{status.reason} is put down to a case that marks itself as a known failure"
            return [of_cases]
        status = Finding(Verdict.FAIL, f"{status.reason}, although no case failed")
    return [of_cases, status]


def red_cases(cases: list[Case]) -> Finding | None:
    if not (red := [case for case in cases if case.verdict.red]):
        return None
    worst = max(red, key=lambda case: GRAVITY[case.verdict])
    others = f" and {len(red) - 1:,} more" if len(red) > 1 else ""
    return Finding(worst.verdict, f"{len(red):,} of {count(len(cases), 'case')} red: {worst.name[:200]}{others}")


def _sum_up(counts: Counter[Verdict]) -> Finding:
    if counts[Verdict.PASS] or counts[Verdict.FLAKY]:
        return Finding(Verdict.PASS)
    if counts[Verdict.XFAIL]:
        return Finding(Verdict.XFAIL, "every case that ran is a known failure")
    return Finding(Verdict.SKIP, "every case was skipped")


def mark_known_failure(result: Judgement, reason: str) -> None:
    if any(case.verdict.red and case.verdict not in (Verdict.FAIL, Verdict.NEAR) for case in result.cases):
        return  # the mark covers no such case, so it cannot cover the task
    result.verdict, result.reason = as_known_failure(result.verdict, result.reason, reason)
    if result.verdict is Verdict.XFAIL:
        for case in result.cases:
            if case.verdict.red:
                case.verdict, case.reason = Verdict.XFAIL, reason
