"""Joins a retry's cases with those of the attempt before it, since a retry may run only some."""

from covey.model.attempt import Attempt, Contents, keep_cases, unpack_cases
from covey.model.failure import FAILING_CASES
from covey.model.verdict import Verdict


def carry_cases_over(retry: Attempt, earlier: Attempt, contents: Contents) -> None:
    """A case that the retry left out or skipped keeps its verdict, so only running it again clears its failure."""
    if not earlier.cases or retry.lost or (retry.verdict.red and not retry.cases):
        return
    now = {case.name: case for case in unpack_cases(contents[retry.cases])} if retry.cases else {}
    cases = []
    still_red = []
    for before in unpack_cases(contents[earlier.cases]):
        case = now.pop(before.name, None)
        if case is None or (case.verdict is Verdict.SKIP and before.verdict is not Verdict.SKIP):
            case = before
            if case.verdict.red:
                still_red.append(case)
        cases.append(case)
    keep_cases(retry, [*cases, *now.values()], contents)
    if still_red and not retry.verdict.red:
        retry.verdict = Verdict.FAIL
        retry.reason = f"the case {still_red[0].name[:200]} failed in attempt {earlier.number}, and did not run again"
        retry.failure = FAILING_CASES
