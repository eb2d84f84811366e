"""A run's failures as the lines of a listed file."""

import re
from collections import Counter
from collections.abc import Iterator

from covey.judge.verdict import red_cases
from covey.model.attempt import Case
from covey.model.ids import percent, split_id, without_repeat
from covey.model.result import Result, record_of
from covey.model.verdict import UNTRIED, Verdict
from covey.reports.detail import one_line
from covey.reports.text import printable, shortened
from covey.store.run import Run, notable_results, request_of

_COVERED = (Verdict.FAIL, Verdict.NEAR)
_MAY_BE_MISREAD = re.compile(r"[*?]|\s(?=#|$)|[^ -~]")


def known_lines(run: Run) -> Iterator[str]:
    """What `xfail` cannot cover comes as a comment."""
    first: dict[str, tuple[Verdict, str]] = {}
    failed, untried = Counter[str](), Counter[str]()
    for result in notable_results(run):
        attempts = record_of(result).attempts
        if result.verdict in UNTRIED:
            untried[without_repeat(result.id)] += 1
        elif result.verdict.red and (not attempts or attempts[-1].verdict.red):
            for id, verdict, reason in _failures(result):
                first.setdefault(id, (verdict, reason))
                failed[id] += 1
    turns = request_of(run).selection.repeat or 1
    for id, (verdict, reason) in first.items():
        if verdict in _COVERED and failed[id] < turns - untried[split_id(id)[0]]:
            verdict = Verdict.FLAKY
        entry = _MAY_BE_MISREAD.sub(_spelled, id)
        reason = shortened(one_line(reason), 100) or verdict
        yield f"{entry}  # {reason}" if verdict in _COVERED else f"# {verdict}: {entry}"


def _failures(result: Result) -> Iterator[tuple[str, Verdict, str]]:
    """Red cases stand for their task, unless it has a fault of its own too."""
    id, cases = without_repeat(result.id), [Case(case.name, case.verdict, case.reason) for case in result.cases()]
    yield from ((f"{id}::{case.name}", case.verdict, case.reason) for case in cases if case.verdict.red)
    of_cases = red_cases(cases)
    if of_cases and result.reason.endswith(of_cases.reason) and "; " not in result.reason.replace(of_cases.reason, ""):
        return
    own = "; ".join(filter(None, result.reason.replace(of_cases.reason if of_cases else "", "").split("; ")))
    yield id, result.verdict, f"the task and all its cases: {own}" if cases else own


def _spelled(match: re.Match[str]) -> str:
    return percent(match) if match[0] in "*?" or match[0].isspace() or printable(match[0]) != match[0] else match[0]
