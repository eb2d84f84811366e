"""Reads from a probe's run how a task or a case has fared."""

import math
from collections import Counter
from collections.abc import Collection

from msgspec import Struct, field

from covey.model.failure import FAILING_CASES, MATCHES_NO_CHILD
from covey.model.history import PASSES
from covey.model.ids import readable_id, root_id, split_id, without_repeat
from covey.model.result import Result, case_failures, failure_of, measurements_of, record_of, stands_for_children
from covey.model.verdict import NOT_RUN, Verdict
from covey.store.run import Run, notable_results, turns_of


class Trials(Struct):
    """The attempts of one task or case at one commit."""

    passes: int = 0
    failures: Counter[str] = field(default_factory=Counter)
    """By their kind, such as "fail (SIGSEGV)"."""
    is_absent: bool = False
    """Whether the commit does not have it."""
    reason: str = ""
    """That of its last failure, or why it could not be tried."""
    values: list[float] = []
    """Those of the metric that was asked for, from the turns that have passed."""

    def add(self, other: "Trials") -> None:
        self.passes += other.passes
        self.failures += other.failures
        self.is_absent |= other.is_absent
        self.reason = other.reason or self.reason


def kind_of(verdict: Verdict, failure: str) -> str:
    word = Verdict.FAIL if verdict is Verdict.QUARANTINED else verdict
    return f"{word} ({failure})" if failure else str(word)


def trials_in(run: Run, id: str, targets: Collection[str], metric: str = "") -> Trials:
    """Returns the trials of one of the `targets` that the run was for."""
    task, case = split_id(id)
    turns = turns_of(run, task)
    if not turns:
        return _of_missing_child(run, task, {split_id(each)[0] for each in targets})
    trials = Trials()
    for result in turns:
        if result.verdict in PASSES and math.isfinite(value := measurements_of(result).get(metric, math.nan)):
            trials.values.append(value)
        if result.verdict in (*NOT_RUN, Verdict.SKIP) or not result.attempts:
            trials.reason = _why_not_run(run, result)
        elif stands_for_children(result):
            _count(trials, result.verdict, "red children", result.reason)
        else:
            for number, attempt in enumerate(record_of(result).attempts, 1):
                if (
                    attempt.lost
                    or attempt.interference
                    or (attempt.may_lack_files and attempt.verdict is Verdict.ERROR)
                ):
                    trials.reason = attempt.interference or attempt.reason
                elif case is None:
                    _count(trials, attempt.verdict, attempt.failure, attempt.reason)
                else:
                    _count_case(trials, result.attempt(number), case)
    return trials


def _count(trials: Trials, verdict: Verdict, failure: str, reason: str) -> None:
    if verdict in (Verdict.SKIP, Verdict.CANCELLED):
        trials.reason = f"{verdict}: {reason}"
    elif verdict.red or verdict is Verdict.QUARANTINED:
        trials.failures[kind_of(verdict, failure)] += 1
        trials.reason = reason
    else:
        trials.passes += 1


def _count_case(trials: Trials, attempt: Result, name: str) -> None:
    if case := next((each for each in attempt.cases() if each.name == name), None):
        _count(trials, case.verdict, case_failures(attempt).get(name, ""), case.reason)
    elif attempt.verdict.red and failure_of(attempt) != FAILING_CASES:
        trials.reason = f"its task did not report it: {attempt.reason}"
    else:
        trials.is_absent = True


def _why_not_run(run: Run, result: Result) -> str:
    if result.verdict is Verdict.BLOCKED:
        for need in notable_results(run):
            if need.verdict.red and need.verdict not in NOT_RUN and not stands_for_children(need):
                return f"{readable_id(without_repeat(need.id))} has failed: {need.reason}"
    return f"{result.verdict}: {result.reason}"


def _of_missing_child(run: Run, id: str, tasks: Collection[str]) -> Trials:
    """Returns the trials of a child without a result. It is absent only if all that could have added it succeeded."""
    for result in notable_results(run):
        own = without_repeat(result.id)
        if root_id(own) == root_id(id) and own not in tasks and not stands_for_children(result):
            if own == root_id(id) and (result.verdict is Verdict.SKIP or result.verdict in NOT_RUN):
                return Trials(reason=_why_not_run(run, result))
            if (result.verdict.red or result.verdict is Verdict.QUARANTINED) and MATCHES_NO_CHILD not in result.reason:
                return Trials(reason=f"{readable_id(own)} has failed: {result.reason}")
    return Trials(is_absent=True)
