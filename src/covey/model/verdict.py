"""The verdicts of tasks and cases."""

import enum


class Verdict(enum.StrEnum):
    """The verdict of a task or a case. The green ones come first, and then the red ones from mild to severe."""

    PASS = "pass"
    FLAKY = "flaky"
    XFAIL = "xfail"
    SKIP = "skip"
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


GREEN = frozenset({Verdict.PASS, Verdict.FLAKY, Verdict.XFAIL, Verdict.SKIP})
NOT_RUN = (Verdict.BLOCKED, Verdict.CANCELLED)
SEVERITY = {verdict: rank for rank, verdict in enumerate(Verdict)}
