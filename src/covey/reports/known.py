"""A run's failures as the lines of a listed file."""

import re
from collections.abc import Iterator

from covey.model.ids import without_repeat
from covey.model.result import CaseResult, Result, record_of
from covey.model.verdict import Verdict
from covey.reports.detail import one_line
from covey.reports.text import printable, shortened
from covey.store.run import Run, notable_results

_COVERED = (Verdict.FAIL, Verdict.NEAR)
_NOT_ITS_OWN = (Verdict.BLOCKED, Verdict.CANCELLED)
_WOULD_BE_MISREAD = re.compile(r"\*|\s(?=#|$)")


def known_lines(run: Run) -> Iterator[str]:
    """Red cases stand for their task. What `xfail` cannot cover comes as a comment."""
    seen = set()
    for result in notable_results(run):
        attempts = record_of(result).attempts
        if not result.verdict.red or result.verdict in _NOT_ITS_OWN or (attempts and not attempts[-1].verdict.red):
            continue
        entries: list[Result | CaseResult] = [case for case in result.cases() if case.verdict.red]
        for entry in entries or [result]:
            id = "".join(c if printable(c) == c else "?" for c in _WOULD_BE_MISREAD.sub("?", without_repeat(entry.id)))
            if id not in seen:
                seen.add(id)
                reason = shortened(one_line(entry.reason), 100) or entry.verdict
                yield f"{id}  # {reason}" if entry.verdict in _COVERED else f"# {entry.verdict}: {id}"
