"""A run as JUnit XML that Jenkins and GitLab read alike."""

import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from xml.sax.saxutils import escape, quoteattr

from covey.model.ids import readable_id
from covey.model.result import CaseResult, Result, cases_of, record_of, stands_for_tests
from covey.model.verdict import Verdict
from covey.reports.detail import LONG, detail
from covey.reports.target import Path, writing
from covey.reports.text import PLAIN, WORKFLOW_COMMAND, output_lines, printable
from covey.store.run import Run

DETAIL_BUDGET = 15 << 20
"""GitLab refuses a file of 30 MB, so past this many characters a failure keeps only its reason."""

_ELEMENTS = {
    Verdict.PASS: "",
    Verdict.FLAKY: "",
    Verdict.XFAIL: "skipped",
    Verdict.SKIP: "skipped",
    Verdict.QUARANTINED: "skipped",
    Verdict.ERROR: "error",
    Verdict.BLOCKED: "error",
    Verdict.CANCELLED: "error",
}


def write_junit(run: Run, path: Path) -> None:
    """Writes what `--junit` does. The path `-` is standard output."""
    formatter = _TestcaseFormatter()
    # The totals stand first, and are known last.
    with writing(path) as file, tempfile.SpooledTemporaryFile(8 << 20) as body:
        for result in run.results():
            for testcase in formatter.testcases(result):
                body.write(_without_workflow_commands(testcase).encode())
        if run.state == "running":  # or the results so far would pass for all
            body.write(formatter.unfinished(run.number).encode())
        counts = formatter.counts
        totals = (
            f'tests="{counts.total()}" failures="{counts["failure"]}" errors="{counts["error"]}" '
            f'time="{run.seconds or 0:.3f}"'
        )
        stamp = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(run.started))
        # The schema of Jenkins' xUnit plugin allows `skipped` only on the inner element.
        file.write(
            f'<?xml version="1.0" encoding="UTF-8"?>\n<testsuites name="covey" {totals}>\n'
            f'<testsuite name="covey" {totals} skipped="{counts["skipped"]}" timestamp="{stamp}">\n'.encode()
        )
        body.seek(0)
        shutil.copyfileobj(body, file)
        file.write(b"</testsuite>\n</testsuites>\n")


class _TestcaseFormatter:
    """Makes the <testcase> elements, counts them by outcome, and keeps their details within the budget."""

    def __init__(self) -> None:
        self.counts = Counter[str]()
        self._budget = DETAIL_BUDGET

    def testcases(self, result: Result) -> Iterator[str]:
        """Yields an element for each case, and one for the task, which can be red without them."""
        if stands_for_tests(result):
            return
        # Jenkins splits a class name at its last dot, so dots in the task's name would scatter it.
        group = result.task.replace(".", "_")
        text = self._detail(result) if result.verdict.red or result.verdict is Verdict.QUARANTINED else ""
        flakes = [result.attempt(n) for n in range(1, result.attempts)] if result.verdict is Verdict.FLAKY else []
        flakes = [flake for flake in flakes if not record_of(flake).attempts[-1].lost]
        if result.verdict is Verdict.FLAKY and not flakes:  # a gang that has recovered from a crash
            flakes = [result]
        extra = "".join(
            f"<flakyFailure{_attributes(flake)}><stackTrace>{escape(self._detail(flake))}</stackTrace></flakyFailure>"
            for flake in flakes
        )
        yield self._testcase(group, result, text, extra)
        for case in cases_of(result):
            yield self._testcase(group, case, self._within_budget("\n".join(output_lines(case.output))))

    def unfinished(self, number: int) -> str:
        """Returns the element that stands for the tasks of a running run that have no result yet."""
        reason = f"run {number} has not ended, so further tasks may fail"
        return self._testcase("covey", CaseResult("unfinished", "unfinished", Verdict.ERROR, reason, None, ""), "")

    def _testcase(self, group: str, result: Result | CaseResult, text: str, extra: str = "") -> str:
        element = _ELEMENTS.get(result.verdict, "failure")
        self.counts[element] += 1
        start = f"<testcase classname={quoteattr(group)} name={quoteattr(printable(readable_id(result.id)))}"
        start += f' time="{result.seconds or 0:.3f}"'
        if element:
            # GitLab shows the text alone, so the reason stands there too.
            body = escape(f"{_message(result)}\n{text}".strip())
            extra = f"<{element}{_attributes(result, typed=element != 'skipped')}>{body}</{element}>"
        return f"{start}>{extra}</testcase>\n" if extra else f"{start}/>\n"

    def _detail(self, result: Result) -> str:
        return self._within_budget("\n".join(detail(result, LONG, PLAIN)) if self._budget > 0 else " ")

    def _within_budget(self, text: str) -> str:
        if self._budget <= 0:
            return text and "[left out to keep this file small; see `covey show`]"
        self._budget -= len(escape(text).encode())
        return text


def _without_workflow_commands(xml: str) -> str:
    """Returns the same XML, spelled so that GitHub takes no line of it for a command if it is printed."""
    return WORKFLOW_COMMAND.sub(lambda found: f"{found[0][:-1]}&#{ord(found[0][-1])};", xml)


def _message(result: Result | CaseResult) -> str:
    return printable(f"{result.verdict}: {result.reason}" if result.reason else result.verdict)


def _attributes(result: Result | CaseResult, typed: bool = True) -> str:
    return (f' type="{result.verdict}"' if typed else "") + f" message={quoteattr(_message(result))}"
