"""What a task or a case can come to."""

import enum


class Verdict(enum.StrEnum):
    """Green ones first, then the red ones from mild to grave."""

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
UNTRIED = (Verdict.BLOCKED, Verdict.CANCELLED)
GRAVITY = {verdict: rank for rank, verdict in enumerate(Verdict)}
