"""The verdicts of tasks and cases."""

import enum


class Verdict(enum.StrEnum):
    """The verdict of a task or a case. The green ones come first, and then the red ones from mild to severe."""

    PASS = "pass"
    FLAKY = "flaky"
    XFAIL = "xfail"
    SKIP = "skip"
    QUARANTINED = "quarantined"
    XPASS = "xpass"
    NEW = "new"
    NEAR = "near"
    FAIL = "fail"
    TIMEOUT = "timeout"
    ERROR = "error"
    BLOCKED = "blocked"
    CANCELLED = "cancelled"

    @property
    def red(self) -> bool:
        return self not in GREEN


PASS = Verdict.PASS
"""For code that runs for every task, since Python 3.11 is slow to look up a member of an enum."""
GREEN = frozenset({Verdict.PASS, Verdict.FLAKY, Verdict.XFAIL, Verdict.SKIP, Verdict.QUARANTINED})
NOT_RUN = (Verdict.BLOCKED, Verdict.CANCELLED)
SEVERITY = {verdict: rank for rank, verdict in enumerate(Verdict)}


def worse(one: Verdict, other: Verdict) -> Verdict:
    """Returns the verdict that stands for two turns of a task. One that has run says more than one that has not."""
    return max(
        one, other, key=lambda verdict: (verdict.red, verdict not in (*NOT_RUN, Verdict.SKIP), SEVERITY[verdict])
    )


def quarantined_reason(verdict: Verdict, reason: str, quarantine: str) -> str:
    return f"{verdict}{': ' if reason else ''}{reason} (quarantine: {quarantine})"
