"""Writes a run's failures as a list of known failures, for `covey report --known`."""

import re
from collections import Counter
from collections.abc import Iterator

from covey.judge.diagnosis import mentions
from covey.judge.known_failures import COVERED
from covey.judge.verdict import REASON_SEPARATOR, red_cases
from covey.model.attempt import Case
from covey.model.failure import FAILING_CASES, crash_in
from covey.model.ids import readable_id, split_id, without_repeat
from covey.model.result import Result, case_failures, failure_of, record_of
from covey.model.text import percent_encode
from covey.model.verdict import NOT_RUN, Verdict
from covey.reports.detail import one_line
from covey.reports.text import printable, shortened
from covey.store.run import Run, notable_results, request_of

_MAY_BE_MISREAD = re.compile(r"[*?]|\s(?=#|$)|[^ -~]")


def known_lines(run: Run) -> Iterator[str]:
    """Yields a line for each failure. One that `xfail` cannot cover comes as a comment."""
    first: dict[str, tuple[Verdict, str]] = {}
    failed = Counter[str]()
    untried = Counter[str]()
    repeats = request_of(run).selection.repeat or 1
    for result in notable_results(run):
        attempts = record_of(result).attempts
        if result.verdict in NOT_RUN:
            untried[without_repeat(result.id)] += 1
        elif result.verdict.red and (not attempts or attempts[-1].verdict.red):
            for id, verdict, reason in _failures(result):
                first.setdefault(id, (verdict, reason))
                failed[id] += 1 if result.id != without_repeat(result.id) else repeats  # a need has run once
    for id, (verdict, reason) in first.items():
        if verdict in COVERED and failed[id] < repeats - untried[split_id(id)[0]]:
            verdict = Verdict.FLAKY
        entry = list_entry(id)
        yield f"{entry}  # {reason}" if verdict in COVERED else f"# {verdict}: {entry}"


def list_entry(id: str) -> str:
    """Returns an id as a list must have it, so that no part reads as a pattern or a comment."""
    return _MAY_BE_MISREAD.sub(_escaped, id)


def _failures(result: Result) -> Iterator[tuple[str, Verdict, str]]:
    """Yields the id, verdict and comment of each red case, and of the task if it has a fault of its own."""
    id = without_repeat(result.id)
    if result.test and "%" not in readable_id(id):
        id = readable_id(id)
    cases = [Case(case.name, case.verdict, case.reason) for case in result.cases()]
    failures = case_failures(result)
    for case in cases:
        if case.verdict.red:
            comment = _comment(case.reason or case.verdict, failures.get(case.name, ""))
            yield f"{id}::{case.name}", case.verdict, comment
    of_cases = red_cases(cases)
    reason = result.reason.replace(of_cases.reason, "") if of_cases else result.reason
    own_reason = REASON_SEPARATOR.join(filter(None, reason.split(REASON_SEPARATOR)))
    failure = failure_of(result)
    # covey 0.1 stored no `failure`, so there only the reason shows whether more is wrong than the cases.
    has_own_fault = failure != FAILING_CASES if failure else bool(own_reason)
    if has_own_fault or not of_cases:
        comment = f"the task and all its cases: {own_reason}" if cases else own_reason
        yield id, result.verdict, _comment(comment or result.verdict, failure)


def _comment(reason: str, failure: str) -> str:
    """Returns an entry's comment. It becomes the reason of the xfail, and so must name a crash that it is to cover."""
    comment = shortened(one_line(reason), 100)
    crash = crash_in(failure)
    return comment if mentions(comment, crash) else f"{one_line(crash)}: {comment}"


def _escaped(match: re.Match[str]) -> str:
    char = match[0]
    return percent_encode(match) if char in "*?" or char.isspace() or printable(char) != char else char
