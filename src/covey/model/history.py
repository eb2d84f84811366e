"""The records that `covey history` and `covey flaky` return."""

import math

from msgspec import Struct

from covey.model.verdict import NOT_RUN, Verdict

_Z_95 = 1.96
PASSES = frozenset({Verdict.PASS, Verdict.XPASS, Verdict.FLAKY})
FAILURES = frozenset({Verdict.FAIL, Verdict.TIMEOUT, Verdict.NEAR, Verdict.XFAIL, Verdict.QUARANTINED, Verdict.FLAKY})
"""The verdicts of an attempt that count as a pass, and as a failure. One that is `flaky` by itself has had both."""


class HistoryEntry(Struct, frozen=True):
    """The result of a task or a case in one run. Of several turns, it has the worst verdict and the mean figures."""

    run: int
    started: float
    name: str
    commit: str
    branch: str
    dirty: bool
    verdict: Verdict
    reason: str
    seconds: float
    cached: bool
    passes: int
    failures: int
    """These two count its attempts."""
    metrics: dict[str, float]


class MetricStep(Struct, frozen=True):
    """A lasting change of a metric between two runs."""

    last_before: HistoryEntry
    first_after: HistoryEntry
    before: float
    after: float
    """These two are the medians of the runs up to the neighbouring steps."""


class History(Struct, frozen=True):
    """The results of one task or case, oldest first."""

    id: str
    entries: list[HistoryEntry]
    other_suites: int = 0
    """How many runs are left out, in which another suite had a task with this id."""

    @property
    def last_pass(self) -> HistoryEntry | None:
        return next((each for each in self.entries[::-1] if each.verdict in (Verdict.PASS, Verdict.FLAKY)), None)

    @property
    def red_since(self) -> HistoryEntry | None:
        """The first of the failures that it ends with. A run that has skipped or blocked it does not end those."""
        since = None
        for entry in reversed(self.entries):
            if entry.verdict not in (*NOT_RUN, Verdict.SKIP):
                if not (entry.verdict.red or entry.verdict is Verdict.QUARANTINED):
                    break
                since = entry
        return since

    def measurements(self, metric: str) -> list[tuple[HistoryEntry, float]]:
        """Returns the runs in which it has run and passed, with the value of a metric, which may be `seconds`."""
        measured = (each for each in self.entries if each.verdict in PASSES and not each.cached)
        values = ((each, {"seconds": each.seconds, **each.metrics}.get(metric, math.nan)) for each in measured)
        return [(each, value) for each, value in values if math.isfinite(value)]

    def steps(self, metric: str) -> list[MetricStep]:
        """Returns the changes of a metric by more than 2% that its noise does not explain, oldest first."""
        from statistics import median

        from covey.model.statistics import steps_in

        measured = self.measurements(metric)
        values = [value for _, value in measured]
        ends = [0, *steps_in(values), len(values)]
        return [
            MetricStep(measured[at - 1][0], measured[at][0], median(values[start:at]), median(values[at:stop]))
            for start, at, stop in zip(ends, ends[1:], ends[2:], strict=False)
        ]


class Flaky(Struct, frozen=True):
    """A task or case that has both passed and failed on the same code."""

    id: str
    failures: int
    attempts: int
    """These two count only on code on which it has passed at least once."""
    low: float
    high: float
    """These two are the 95% interval of its chance to fail."""
    last_run: int
    """The latest run with such a failure."""

    def in_words(self) -> str:
        return f"failed {self.failures:,} of {self.attempts:,}, last in run {self.last_run}"


class FlakyTable(Struct, frozen=True):
    """The flaky tasks and cases, with the surest and worst first."""

    rows: list[Flaky]
    runs: int
    runs_of_unknown_code: int
    """How many of the runs count only with their own retries and repeats."""


def wilson_interval(failures: int, attempts: int) -> tuple[float, float]:
    """Returns the 95% interval of a rate by Wilson's score, which holds for small counts too."""
    square = _Z_95**2
    middle = (failures + square / 2) / (attempts + square)
    half = _Z_95 * math.sqrt(failures * (attempts - failures) / attempts + square / 4) / (attempts + square)
    return max(0.0, middle - half), min(1.0, middle + half)
