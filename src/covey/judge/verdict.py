"""Weighs a task's exit status, output, cases and metrics into one verdict."""

import importlib
import signal
from collections import Counter
from types import ModuleType

from covey.judge import text
from covey.judge.cases import CaseReport, CaseScope, ResultsNotWritten, TooManyCases, UnreadableResults
from covey.judge.diagnosis import Diagnosis, diagnose, fatal_reports, fork_failure, is_from_sanitizer, mentions
from covey.judge.evidence import CheckFinding, JudgeInput, Judgement, ProcessExit
from covey.judge.expect import judge_output
from covey.judge.formats import FORMATS
from covey.judge.known_failures import apply_rules, early_stop, mark_task, names_of
from covey.model import failure
from covey.model.attempt import Case
from covey.model.task import CaseSource, JudgeSpec
from covey.model.text import count, escape_surrogates, signal_name, to_text
from covey.model.verdict import SEVERITY, Verdict

# Never reword these three: `reports/known.py` looks for them in stored reasons, back to those of covey 0.1.
REASON_SEPARATOR = "; "
RED_CASES_REASON = "{red:,} of {cases} red: {worst}{others}"
MORE_RED_CASES = " and {:,} more"

_SHELL_FAILURES = {126: "a command could not be run", 127: "a command was not found"}


def judge(task_id: str, spec: JudgeSpec, ending: ProcessExit, evidence: JudgeInput) -> Judgement:
    """Returns the verdict of one attempt, with its reason, cases, metrics and notes."""
    result = Judgement(Verdict.PASS)
    status = judge_status(spec, ending)
    is_cancelled = status.verdict is Verdict.CANCELLED
    findings = [status]
    if spec.results and (spec.results.optional or not is_cancelled):
        findings = _CaseJudge(spec.results, ending, evidence, result).findings(task_id, spec, status)
    if spec.expect and not ending.interrupted and status.verdict in (Verdict.PASS, Verdict.FAIL):
        findings.append(judge_output(spec, evidence))
    if (spec.metrics or evidence.metrics_file) and not is_cancelled:
        from covey.judge.metrics import judge_metrics

        of_metrics = judge_metrics(spec.metrics, evidence, result)
        if all(finding.verdict in (Verdict.PASS, Verdict.FLAKY) for finding in findings):  # a failed task may lack them
            findings.append(of_metrics)

    if ending.interrupted:
        findings = [ending.interrupted]
    else:
        may_have_failed = (
            ending.status or result.matched_rules or any(each.verdict is not Verdict.PASS for each in findings)
        )
        if may_have_failed and (not ending.reported or status.verdict.red):
            _diagnose_failure(findings, ending, evidence)
        if not status.verdict.red and not any(case.crash for case in result.cases):
            _note_sanitizer(ending, evidence, result)
    _combine(findings, result)
    if spec.xfail:
        mark_task(result, spec.xfail)
    result.notes = [*map(escape_surrogates, dict.fromkeys(result.notes))]
    return result


def judge_status(spec: JudgeSpec, ending: ProcessExit) -> CheckFinding:
    """Returns what the exit status alone says."""
    if ending.interrupted:
        return ending.interrupted
    if ending.reported:
        return ending.reported
    status = ending.status
    if spec.exit is None:
        if status == 0:
            return CheckFinding(Verdict.PASS)
    elif verdict := spec.exit.get(status):
        return CheckFinding(verdict) if verdict is Verdict.PASS else _bad_status(ending, verdict=verdict)
    if status in _SHELL_FAILURES:
        return _bad_status(ending, f": {_SHELL_FAILURES[status]}", Verdict.ERROR)
    # Where cases stand in for the status, a wrapper script's 128+N must not hide that the rest never ran.
    if spec.any_exit and not (_fatal_signal(ending) and (ending.signal or ending.shell or spec.results)):
        return CheckFinding(Verdict.PASS)
    return _bad_status(ending, ", which `exit` does not list" if status == 0 else "")


def red_cases(cases: list[Case]) -> CheckFinding | None:
    """Returns the finding that names the worst of the red cases; None if no case is red."""
    red = [case for case in cases if case.verdict.red]
    if not red:
        return None
    worst = max(red, key=lambda case: SEVERITY[case.verdict])
    others = MORE_RED_CASES.format(len(red) - 1) if len(red) > 1 else ""
    total = count(len(cases), "case")
    reason = RED_CASES_REASON.format(red=len(red), cases=total, worst=worst.name[:200], others=others)
    return CheckFinding(worst.verdict, reason, kind=failure.FAILING_CASES)


def _green_cases(cases: list[Case]) -> CheckFinding:
    """Returns the finding on cases of which none is red."""
    counts = Counter(case.verdict for case in cases)
    if counts[Verdict.FLAKY]:
        flaky = [case for case in cases if case.verdict is Verdict.FLAKY]
        return CheckFinding(Verdict.FLAKY, f"{count(len(flaky), 'case')} passed only on a rerun: {names_of(flaky)}")
    if counts[Verdict.PASS]:
        return CheckFinding(Verdict.PASS)
    if counts[Verdict.QUARANTINED]:
        return CheckFinding(Verdict.QUARANTINED, "no case has passed", kind=failure.FAILING_CASES)
    if counts[Verdict.XFAIL]:
        return CheckFinding(Verdict.XFAIL, "every case that ran is a known failure", kind=failure.FAILING_CASES)
    return CheckFinding(Verdict.SKIP, "every case was skipped")


def _fatal_signal(ending: ProcessExit) -> int | None:
    """Returns the signal that killed the task, or that a shell in it seems to report as 128+N."""
    number = ending.status - 128
    return number if 0 < number < signal.NSIG else None


def _bad_status(ending: ProcessExit, remark: str = "", verdict: Verdict = Verdict.FAIL) -> CheckFinding:
    reason = f"exit status {ending.exit_status}"
    kind = f"{failure.EXIT_STATUS}{ending.exit_status}"
    if number := _fatal_signal(ending):
        kind = signal_name(number)
        if ending.signal:
            reason = f"killed by {kind}"
        elif ending.shell:
            reason = f"killed by {kind} ({reason})"
    return CheckFinding(verdict, reason + remark, kind=kind, is_of_status=True)


def _diagnose_failure(findings: list[CheckFinding], ending: ProcessExit, evidence: JudgeInput) -> None:
    """Adds what the output says: to the finding on a bad status, or as an error if a shell could not fork."""
    outputs = [text.both_ends(stream) for stream in evidence.streams()]
    if reason := next(filter(None, map(fork_failure, outputs)), None):
        findings.insert(0, CheckFinding(Verdict.ERROR, evidence.without_folders(reason)))
    status = next((finding for finding in findings if finding.is_of_status), None)
    if not status or status.verdict is Verdict.SKIP:
        return
    found = status.diagnosis or min(filter(None, map(diagnose, outputs)), key=lambda each: each.rank, default=None)
    if found:
        status.diagnosis = found
        status.reason += f": {evidence.without_folders(found.text)}"
        if found.crash and not _fatal_signal(ending):
            status.kind = escape_surrogates(found.crash)


def _note_sanitizer(ending: ProcessExit, evidence: JudgeInput, result: Judgement) -> None:
    """Adds a note if a task whose status is green has a sanitizer's report.

    UBSan goes on after a report by default, and ASan exits with the 1 that a negative test expects.
    """
    reports = fatal_reports(text.both_ends(evidence.errors)) if evidence.errors else ()
    if found := next(filter(is_from_sanitizer, reports), None):
        report = evidence.without_folders(found.text)
        result.notes.append(f"it exited with {ending.status} after a sanitizer's report: {report}")


def _combine(findings: list[CheckFinding], result: Judgement) -> None:
    """Gives the result the worst finding's verdict, and the reasons of all that matter."""
    worst = max(findings, key=lambda finding: SEVERITY[finding.verdict])
    shown = [worst, *(f for f in findings if f is not worst and SEVERITY[f.verdict] >= SEVERITY[Verdict.NEAR])]
    result.verdict = worst.verdict
    result.reason = escape_surrogates(REASON_SEPARATOR.join(finding.reason for finding in shown if finding.reason))
    result.kind = failure.joined(finding.kind for finding in shown)
    result.diagnosis = next((finding.diagnosis for finding in shown if finding.diagnosis), None)
    result.diff = next((finding.diff for finding in findings if finding.diff), b"")
    result.compared = next((finding.compared for finding in findings if finding.compared), None)
    result.missing_expected = next((f.missing_expected for f in findings if f.missing_expected), "")


class _CaseJudge:
    """Reads a task's cases, and judges them together with its exit status, since each bears on the other."""

    def __init__(self, source: CaseSource, ending: ProcessExit, evidence: JudgeInput, result: Judgement) -> None:
        self._source = source
        self._ending = ending
        self._evidence = evidence
        self._result = result
        self._report = CaseReport(evidence.folders)

    def findings(self, task_id: str, spec: JudgeSpec, status: CheckFinding) -> list[CheckFinding]:
        """Returns the findings on the cases and on the status. The cases and notes go into the result."""
        report = self._report
        unreadable = self._read(status)
        if spec.case_rules:
            self._result.matched_rules = apply_rules(task_id, report, spec.case_rules)
        cases = self._result.cases = report.cases
        self._result.notes += report.notes

        if not cases and (status.verdict is Verdict.SKIP or (self._source.optional and not report.has_begun)):
            return [status]
        if unreadable:
            return [CheckFinding(Verdict.ERROR, unreadable, kind=failure.UNREADABLE_RESULTS), status]
        if not cases:
            if report.skip_reason is not None and not report.incomplete:
                return [CheckFinding(Verdict.SKIP, report.skip_reason), status]
            cause = f": {report.incomplete}" if report.incomplete else ""
            return [CheckFinding(Verdict.ERROR, f"the task reported no case{cause}", kind=failure.NO_CASES), status]

        of_cases = red_cases(cases) or _green_cases(cases)
        if report.incomplete:
            return [CheckFinding(Verdict.FAIL, report.incomplete, kind=failure.INCOMPLETE_REPORT), of_cases, status]
        if report.shortfall:
            self._result.notes.append(f"{report.shortfall}, so cases may be missing")
        stop = early_stop(report, self._evidence) if report.covered and not of_cases.verdict.red else ""
        if stop and not status.verdict.red:
            of_cases = CheckFinding(Verdict.FAIL, stop, kind=failure.INCOMPLETE_REPORT)
        return [of_cases, self._status_given_cases(status, stop)]

    def _read(self, status: CheckFinding) -> str:
        """Fills the report with the cases that can be read. Returns why they cannot be trusted, or an empty text."""
        source = self._source
        if source.format not in FORMATS:
            return f"this version of covey cannot read the results format {source.format!r}"
        reader = importlib.import_module(FORMATS[source.format].module)
        flaw = ""
        try:
            if source.file is None:
                reader.read_cases(self._evidence.output, source, self._report)
            else:
                self._read_files(reader, source.file)
        except ResultsNotWritten as error:
            return "; ".join(error.args if status.verdict is Verdict.PASS else error.args[:1])
        except TooManyCases as error:
            self._report.clear()
            return str(error)
        except UnreadableResults as error:
            flaw = str(error)
        self._report.finish()
        if source.file and self._ending.exit_status and hasattr(reader, "read_driver_output"):
            reader.read_driver_output(text.both_ends(self._evidence.output), self._report)
        return flaw

    def _read_files(self, reader: ModuleType, place: bytes) -> None:
        """Reads all the results files at or below `place`, and then raises the first flaw in them."""
        evidence = self._evidence
        stale = evidence.stale_results
        if stale and not evidence.results:
            raise ResultsNotWritten(f"{evidence.label(stale[0])} is from before this attempt, which did not write it")
        if not evidence.results:
            wanted = evidence.label(place + b"/" + self._source.glob if self._source.glob else place)
            hint = "if it may have no cases, let it exit with a status that `exit` maps to skip"
            raise ResultsNotWritten(f"the task did not write {wanted}", hint)
        if stale:
            files = count(len(stale), "results file")
            self._result.notes.append(f"left out {files} from before this attempt, such as {evidence.label(stale[0])}")
        first_flaw = None
        for path in evidence.results:
            self._report.scope = CaseScope("" if path == place else evidence.label(path.removeprefix(place + b"/")))
            try:
                file = evidence.open_file(path)
                if file is None:
                    raise UnreadableResults(f"{evidence.label(path)} was removed before it was read")
                with file:
                    reader.read_cases(file, self._source, self._report)
            except UnreadableResults as flaw:  # the other files' cases are still worth showing
                first_flaw = first_flaw or flaw
        if first_flaw:
            raise first_flaw

    def _status_given_cases(self, status: CheckFinding, stop: str) -> CheckFinding:
        """Returns the finding on the status in the light of the cases. `stop` is what `early_stop` has said.

        A driver exits badly whenever a case fails, even a known failure. So a status that the cases explain passes.
        """
        ending = self._ending
        report = self._report
        if not ending.exit_status or ending.interrupted or status.verdict not in (Verdict.PASS, Verdict.FAIL):
            return status
        number = _fatal_signal(ending)
        if number and status.verdict is Verdict.FAIL:
            return status if ending.shell else _bad_status(ending, f", a shell's way to report {signal_name(number)}")
        if found := self._unexplained_fatal_report():
            status = _bad_status(ending)
            status.diagnosis = found
            return status
        if status.verdict is Verdict.PASS:
            return status
        has_red = any(case.verdict.red for case in report.cases)
        if not has_red and not report.covered:
            if any(case.verdict is Verdict.XFAIL for case in report.cases):
                return _bad_status(ending, ", which a framework's own xfail or TODO does not explain")
            return _bad_status(ending, ", although no case failed")
        if self._source.exit is not None and ending.exit_status not in self._source.exit:
            return _bad_status(ending, ", which `results.exit` does not list")
        if not has_red:
            if report.shortfall or stop:
                return _bad_status(ending, f", and {report.shortfall or stop}")
            self._note_excused_status()
        return CheckFinding(Verdict.PASS)

    def _unexplained_fatal_report(self) -> Diagnosis | None:
        """Returns a crash report in the task's output that no case has, and that no mark's reason names."""
        report = self._report
        explained = {case.crash for case in report.cases}
        # A mark hides a sanitizer's report only if its reason names that.
        explained -= {case.crash for case in report.with_sanitizer_report if not mentions(case.reason, case.crash)}
        explained |= {case.crash for case in report.with_sanitizer_report if case.verdict.red}
        reasons = "\n".join({case.reason for case in report.covered})
        for stream in self._evidence.streams():
            for block in text.blocks(stream):
                for found in fatal_reports(text.without_colours(to_text(block))):
                    is_named = not is_from_sanitizer(found) and mentions(reasons, found.crash)
                    if escape_surrogates(found.crash) not in explained and not is_named:
                        return found
        return None

    def _note_excused_status(self) -> None:
        ending = self._ending
        note = f"exit status {ending.exit_status} is put down to the known failure of {names_of(self._report.covered)}"
        # A driver that dies half-way exits like one whose case has failed, but often says more.
        for stream in self._evidence.streams():
            found = diagnose(text.both_ends(stream))
            if found and (found.crash or (stream is self._evidence.errors and self._source.exit is None)):
                note += f", but it also said: {self._evidence.without_folders(found.text)}"
                break
        if ending.has_several_steps:
            note += "; the script has ended at the line that failed, which may not be its last"
        self._result.notes.append(note)
