"""A run's failures as the lines of a listed file."""

import re
from collections import Counter
from collections.abc import Iterator

from covey.judge.diagnosis import mentions
from covey.judge.known_failures import COVERED
from covey.judge.verdict import red_cases
from covey.model.attempt import Case
from covey.model.failure import FAILING_CASES, crash_in
from covey.model.ids import split_id, without_repeat
from covey.model.result import Result, case_failures, failure_of, record_of
from covey.model.text import percent_encode
from covey.model.verdict import NOT_RUN, Verdict
from covey.reports.detail import one_line
from covey.reports.text import printable, shortened
from covey.store.run import Run, notable_results, request_of

_MAY_BE_MISREAD = re.compile(r"[*?]|\s(?=#|$)|[^ -~]")


def known_lines(run: Run) -> Iterator[str]:
    """What `xfail` cannot cover comes as a comment."""
    first: dict[str, tuple[Verdict, str]] = {}
    failed = Counter[str]()
    untried = Counter[str]()
    for result in notable_results(run):
        attempts = record_of(result).attempts
        if result.verdict in NOT_RUN:
            untried[without_repeat(result.id)] += 1
        elif result.verdict.red and (not attempts or attempts[-1].verdict.red):
            for id, verdict, reason in _failures(result):
                first.setdefault(id, (verdict, reason))
                failed[id] += 1
    turns = request_of(run).selection.repeat or 1
    for id, (verdict, reason) in first.items():
        if verdict in COVERED and failed[id] < turns - untried[split_id(id)[0]]:
            verdict = Verdict.FLAKY
        entry = _MAY_BE_MISREAD.sub(_spelled, id)
        yield f"{entry}  # {reason}" if verdict in COVERED else f"# {verdict}: {entry}"


def _failures(result: Result) -> Iterator[tuple[str, Verdict, str]]:
    """Red cases stand for their task, unless it has a fault of its own too."""
    id = without_repeat(result.id)
    cases = [Case(case.name, case.verdict, case.reason) for case in result.cases()]
    failures = case_failures(result)
    for case in cases:
        if case.verdict.red:
            yield (
                f"{id}::{case.name}",
                case.verdict,
                _comment(case.reason or case.verdict, crash_in(failures.get(case.name, ""))),
            )
    of_cases = red_cases(cases)
    own = "; ".join(filter(None, result.reason.replace(of_cases.reason if of_cases else "", "").split("; ")))
    failure = failure_of(result)
    if of_cases and (failure == FAILING_CASES if failure else not own):
        return
    own = f"the task and all its cases: {own}" if cases else own
    yield id, result.verdict, _comment(own or result.verdict, crash_in(failure))


def _comment(reason: str, crash: str) -> str:
    """It becomes the reason of the xfail, and so must name a crash that it is to cover."""
    comment = shortened(one_line(reason), 100)
    return comment if mentions(comment, crash) else f"{one_line(crash)}: {comment}"


def _spelled(match: re.Match[str]) -> str:
    return (
        percent_encode(match) if match[0] in "*?" or match[0].isspace() or printable(match[0]) != match[0] else match[0]
    )
