"""The kinds of failure, by which two runs tell whether a task still fails in the same way.

An attempt's `failure` joins its kinds, as in "exit status 1, wrong output". The words are stored, so they never change.
Any kind that is not named here is a crash: a signal's name, or what a sanitizer reports.
"""

from collections.abc import Iterable

EXIT_STATUS = "exit status "
FAILING_SUBTESTS = "failing subtests: "
WRONG_OUTPUT = "wrong output"
CHANGED_EXPECTED = "a changed expected file"
FAILING_CASES = "failing cases"
NO_CASES = "no cases"
INCOMPLETE_REPORT = "an incomplete report"
UNREADABLE_RESULTS = "unreadable results"
BAD_METRIC = "a bad metric"
FAILED_TEST = "a failed test"
SHARED_FAILURE = "a failure of tests together"
EXCEEDED_MEMORY = "exceeded memory"  # a crash
MATCHES_NO_CHILD = "matches no task, child or test"  # a part of a reason, and no kind

_PLAIN = (
    WRONG_OUTPUT,
    CHANGED_EXPECTED,
    FAILING_CASES,
    NO_CASES,
    INCOMPLETE_REPORT,
    UNREADABLE_RESULTS,
    BAD_METRIC,
    FAILED_TEST,
    SHARED_FAILURE,
)
_NUMBERED = (EXIT_STATUS, FAILING_SUBTESTS)
_SEPARATOR = ", "


def joined(kinds: Iterable[str]) -> str:
    """Returns the `failure` that has these kinds."""
    return _SEPARATOR.join(sorted({kind.replace(_SEPARATOR, " ") for kind in kinds if kind}))


def of_case(crash: str, failed_subtests: int) -> str:
    """Returns the `failure` of a case."""
    if not failed_subtests:
        return crash
    return joined([crash, f"{FAILING_SUBTESTS}{failed_subtests}"])


def crash_in(failure: str) -> str:
    """Returns the kind of crash among a failure's kinds; empty if there is none."""
    crashes = (kind for kind in failure.split(_SEPARATOR) if kind not in _PLAIN and not kind.startswith(_NUMBERED))
    return next(crashes, "")


def subtests_in(failure: str) -> int:
    """Returns the number of failing subtests that a case's failure names."""
    number = failure.partition(FAILING_SUBTESTS)[2].partition(_SEPARATOR)[0]
    return int(number) if number.isdecimal() and len(number) < 10 else 0
