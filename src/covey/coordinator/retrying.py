"""A retry clears a failure only if the cases that failed have run again."""

from covey.model.attempt import Attempt, Contents, unpack_cases
from covey.model.verdict import Verdict


def check_retry(attempt: Attempt, earlier: Attempt, contents: Contents) -> None:
    if attempt.verdict is not Verdict.PASS or not (attempt.cases and earlier.cases):
        return
    before = unpack_cases(contents[earlier.cases])
    now = {case.name: case.verdict for case in unpack_cases(contents[attempt.cases])}
    # With as many cases as before, one that is missing has only changed its name.
    absent = Verdict.SKIP if len(now) < len(before) else Verdict.PASS
    for case in before:
        if case.verdict.red and now.get(case.name, absent) is Verdict.SKIP:
            attempt.verdict = Verdict.FAIL
            attempt.reason = f"the case {case.name[:200]} failed in attempt {earlier.number}, and did not run again"
            return
