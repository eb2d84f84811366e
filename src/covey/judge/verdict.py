"""Weighs exit status, output and cases into one verdict."""

import re
import signal
from collections import Counter

from covey.judge import text
from covey.judge.cases import read_cases, read_driver_output
from covey.judge.diagnosis import Diagnosis, diagnose, fatal_reports, is_from_sanitizer, mentions
from covey.judge.evidence import Ending, Evidence, Finding, Judgement
from covey.judge.expect import judge_output
from covey.judge.known_failures import Marked, apply_rules, mark_task, names_of
from covey.judge.report import NotWritten, Report, TooManyCases, Unreadable
from covey.model import failure
from covey.model.attempt import Case
from covey.model.task import CaseSource, JudgeSpec
from covey.model.text import count, escape_surrogates, signal_name, to_text
from covey.model.verdict import SEVERITY, Verdict

_SHELL_FAILURES = {126: "a command could not be run", 127: "a command was not found"}
_STOPPED_EARLY = r"^!+ stopping after \d+ failures? !+$"
"""What pytest says under -x or --maxfail."""


def judge(task_id: str, check: JudgeSpec, ending: Ending, evidence: Evidence) -> Judgement:
    result = Judgement(Verdict.PASS)
    status = judge_status(check, ending)
    is_cancelled = status.verdict is Verdict.CANCELLED
    findings = [status]
    if check.results and (check.results.optional or not is_cancelled):
        findings = _CaseJudge(task_id, check, ending, evidence, result).findings(check.results, status)
    if check.expect and not ending.interrupted and status.verdict in (Verdict.PASS, Verdict.FAIL):
        findings.append(judge_output(check, evidence))
    if (check.metrics or evidence.metrics_file) and not is_cancelled:
        from covey.judge.metrics import judge_metrics

        of_metrics = judge_metrics(check.metrics, evidence, result)
        if all(finding.verdict in (Verdict.PASS, Verdict.FLAKY) for finding in findings):  # else it is no news
            findings.append(of_metrics)

    if ending.interrupted:
        findings = [ending.interrupted]
    else:
        if any(finding.is_of_status for finding in findings):
            _add_diagnosis(findings, ending, evidence)
        if not status.verdict.red and not any(case.crash for case in result.cases):
            _note_sanitizer(ending, evidence, result)
    _conclude(findings, result)
    if check.xfail:
        mark_task(result, check.xfail)
    result.notes = [*map(escape_surrogates, dict.fromkeys(result.notes))]
    return result


def judge_status(check: JudgeSpec, ending: Ending) -> Finding:
    if ending.interrupted:
        return ending.interrupted
    status = 128 + ending.signal if ending.signal else ending.exit_status or 0
    if check.exit is None:
        if status == 0:
            return Finding(Verdict.PASS)
    elif verdict := check.exit.get(status):
        return Finding(verdict) if verdict is Verdict.PASS else _bad_status(ending, verdict)
    if status in _SHELL_FAILURES:
        return _bad_status(ending, Verdict.ERROR, f": {_SHELL_FAILURES[status]}")
    # Where cases stand in for the status, a wrapper script's 128+N must not hide that the rest never ran.
    if check.any_exit and not (fatal_signal(ending) and (ending.signal or ending.shell or check.results)):
        return Finding(Verdict.PASS)
    return _bad_status(ending, remark=", which `exit` does not list" if status == 0 else "")


def fatal_signal(ending: Ending) -> int | None:
    """Returns the signal that killed the task, or that a shell in it seems to report as 128+N."""
    reported = (ending.exit_status or 0) - 128
    return ending.signal or (reported if 0 < reported < signal.NSIG else None)


def red_cases(cases: list[Case]) -> Finding | None:
    if not (red := [case for case in cases if case.verdict.red]):
        return None
    worst = max(red, key=lambda case: SEVERITY[case.verdict])
    others = f" and {len(red) - 1:,} more" if len(red) > 1 else ""
    reason = f"{len(red):,} of {count(len(cases), 'case')} red: {worst.name[:200]}{others}"
    return Finding(worst.verdict, reason, kind=failure.FAILING_CASES)


def _bad_status(ending: Ending, verdict: Verdict = Verdict.FAIL, remark: str = "") -> Finding:
    said = f"exit status {ending.exit_status}"
    kind = f"{failure.EXIT_STATUS}{ending.exit_status}"
    if number := fatal_signal(ending):
        kind = signal_name(number)
        if ending.signal:
            said = f"killed by {kind}"
        elif ending.shell:
            said = f"killed by {kind} ({said})"
    return Finding(verdict, said + remark, kind=kind, is_of_status=True)


def _add_diagnosis(findings: list[Finding], ending: Ending, evidence: Evidence) -> None:
    """Adds to the finding on a bad status what the output says about it."""
    status = next(finding for finding in findings if finding.is_of_status)
    if status.verdict is Verdict.SKIP:
        return
    found = status.diagnosis
    if not found:
        in_streams = filter(None, (diagnose(text.both_ends(stream)) for stream in evidence.streams()))
        found = min(in_streams, key=lambda diagnosis: diagnosis.rank, default=None)
    if found and found.crash and not fatal_signal(ending):
        status.kind = escape_surrogates(found.crash)
    if found:
        status.diagnosis = found
        status.reason += f": {evidence.without_folders(found.text)}"


def _note_sanitizer(ending: Ending, evidence: Evidence, result: Judgement) -> None:
    """UBSan goes on after a report by default, and ASan exits with the 1 that a negative test expects."""
    reports = fatal_reports(text.both_ends(evidence.errors)) if evidence.errors else ()
    if found := next(filter(is_from_sanitizer, reports), None):
        status = 128 + ending.signal if ending.signal else ending.exit_status
        result.notes.append(
            f"it exited with {status} after a sanitizer's report: {evidence.without_folders(found.text)}"
        )


def _conclude(findings: list[Finding], result: Judgement) -> None:
    worst = max(findings, key=lambda finding: SEVERITY[finding.verdict])
    told = [worst, *(f for f in findings if f is not worst and SEVERITY[f.verdict] >= SEVERITY[Verdict.NEAR])]
    result.verdict = worst.verdict
    result.reason = escape_surrogates("; ".join(finding.reason for finding in told if finding.reason))
    result.kind = failure.joined(finding.kind for finding in told)
    result.diagnosis = next((finding.diagnosis for finding in told if finding.diagnosis), None)
    result.diff = next((finding.diff for finding in findings if finding.diff), b"")
    result.compared = next((finding.compared for finding in findings if finding.compared), None)
    result.missing_expected = next((f.missing_expected for f in findings if f.missing_expected), "")


class _CaseJudge:
    """Judges a task's cases and its exit status together, since each bears on the other."""

    def __init__(self, task_id: str, check: JudgeSpec, ending: Ending, evidence: Evidence, result: Judgement) -> None:
        self._task_id = task_id
        self._check = check
        self._ending = ending
        self._evidence = evidence
        self._result = result
        self._report = Report(evidence.folders)
        self._marked = Marked()

    def findings(self, source: CaseSource, status: Finding) -> list[Finding]:
        report = self._report
        unreadable = self._read(source, status)
        cases = self._result.cases = report.cases
        if source.file and self._ending.exit_status:
            read_driver_output(source, self._evidence, report)
        if self._check.case_rules:
            self._marked = apply_rules(self._task_id, report, self._check.case_rules)
        self._result.matched_rules = self._marked.matched_rules
        self._result.notes += report.notes

        if not cases and (status.verdict is Verdict.SKIP or (source.optional and not report.has_begun)):
            return [status]
        if unreadable:
            return [Finding(Verdict.ERROR, unreadable, kind=failure.UNREADABLE_RESULTS), status]
        if not cases:
            if report.skipped_all is not None and not report.incomplete:
                return [Finding(Verdict.SKIP, report.skipped_all), status]
            cause = f": {report.incomplete}" if report.incomplete else ""
            return [Finding(Verdict.ERROR, f"the task reported no case{cause}", kind=failure.NO_CASES), status]

        of_cases = red_cases(cases) or _sum_up(cases)
        if report.incomplete:
            return [Finding(Verdict.FAIL, report.incomplete, kind=failure.INCOMPLETE_REPORT), of_cases, status]
        if report.shortfall:
            self._result.notes.append(f"{report.shortfall}, so cases may be missing")
        return [of_cases, self._status_given_cases(source, status)]

    def _read(self, source: CaseSource, status: Finding) -> str:
        """Returns why the cases cannot be trusted, if they cannot."""
        try:
            read_cases(source, self._evidence, self._report)
        except TooManyCases as error:
            self._report.cases.clear()
            return str(error)
        except NotWritten as error:
            return "; ".join(error.args if status.verdict is Verdict.PASS else error.args[:1])
        except Unreadable as error:
            return str(error)
        return ""

    def _status_given_cases(self, source: CaseSource, status: Finding) -> Finding:
        """A driver exits badly when a case fails, known or not. That alone makes such a status no finding."""
        ending = self._ending
        if not ending.exit_status or ending.interrupted or status.verdict not in (Verdict.PASS, Verdict.FAIL):
            return status
        if status.verdict is Verdict.FAIL and (number := fatal_signal(ending)):
            return (
                status
                if ending.shell
                else _bad_status(ending, remark=f", a shell's way to report {signal_name(number)}")
            )
        cases = self._report.cases
        if found := self._unexplained_fatal_report():
            status = _bad_status(ending)
            status.diagnosis = found
            return status
        if status.verdict is Verdict.PASS:
            return status
        has_red = any(case.verdict.red for case in cases)
        if not has_red and not self._marked.covered:
            own = any(case.verdict is Verdict.XFAIL for case in cases)
            remark = ", which a framework's own xfail or TODO does not explain" if own else ", although no case failed"
            return _bad_status(ending, remark=remark)
        if source.exit is not None and ending.exit_status not in source.exit:
            return _bad_status(ending, remark=", which `results.exit` does not list")
        if not has_red:
            if self._report.shortfall:
                return _bad_status(ending, remark=f", and {self._report.shortfall}")
            if re.search(_STOPPED_EARLY, text.both_ends(self._evidence.output), re.MULTILINE):
                return _bad_status(ending, remark=", and the driver has stopped at a failure; let it run every case")
            self._note_excuse(source)
        return Finding(Verdict.PASS)

    def _unexplained_fatal_report(self) -> Diagnosis | None:
        """Returns a report in the task's output, unless a case has it too, or a mark's reason names it."""
        of_cases = {case.crash for case in self._report.cases}
        of_cases -= {case.crash for case in self._report.sanitized if not mentions(case.reason, case.crash)}
        of_cases |= {case.crash for case in self._report.sanitized if case.verdict.red}
        reasons = "\n".join({case.reason for case in self._marked.covered})
        for stream in self._evidence.streams():
            for block in text.blocks(stream):
                for found in fatal_reports(text.without_colours(to_text(block))):
                    is_named = not is_from_sanitizer(found) and mentions(reasons, found.crash)
                    if escape_surrogates(found.crash) not in of_cases and not is_named:
                        return found
        return None

    def _note_excuse(self, source: CaseSource) -> None:
        covered = self._marked.covered
        ending = self._ending
        note = f"exit status {ending.exit_status} is put down to the known failure of {names_of(covered)}"
        # A driver that dies half-way exits like one whose case has failed, but often says more.
        for stream in self._evidence.streams():
            found = diagnose(text.both_ends(stream))
            if found and (found.crash or (stream is self._evidence.errors and source.exit is None)):
                note += f", but it also said: {self._evidence.without_folders(found.text)}"
                break
        if ending.has_several_steps:
            note += "; the script has ended at the line that failed, which may not be its last"
        self._result.notes.append(note)


def _sum_up(cases: list[Case]) -> Finding:
    """Gives the verdict of a task none of whose cases is red."""
    counts = Counter(case.verdict for case in cases)
    if counts[Verdict.FLAKY]:
        flaky = [case for case in cases if case.verdict is Verdict.FLAKY]
        return Finding(Verdict.FLAKY, f"{count(len(flaky), 'case')} passed only on a rerun: {names_of(flaky)}")
    if counts[Verdict.PASS]:
        return Finding(Verdict.PASS)
    if counts[Verdict.XFAIL]:
        return Finding(Verdict.XFAIL, "every case that ran is a known failure", kind=failure.FAILING_CASES)
    return Finding(Verdict.SKIP, "every case was skipped")
