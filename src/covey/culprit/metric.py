"""Adapts the search for a failure to a metric: a sample "fails" if it is nearer to the bad commit's level."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable

from msgspec.structs import replace

from covey.culprit.findings import Finding, inconclusive
from covey.culprit.graph import CommitGraph
from covey.culprit.trials import Trials
from covey.model.statistics import rank_test, relative_change
from covey.model.text import change, count

TURNS_AT_ENDS = (5, 10, 25)
"""How many more turns each end gets, until they are seen to differ."""
_ALPHA = 0.01
_MOST_OF_THE_CHANGE = 0.7
_LIKE_BAD = "like the bad commit"


class MetricJudge:
    """Collects one task's samples of a metric at each commit, and turns them into passes and failures."""

    def __init__(self, metric: str, threshold: float, good: str, bad: str) -> None:
        self.metric = metric
        self._threshold = threshold
        self.ends = good, bad
        self._samples: dict[str, list[float]] = defaultdict(list)
        self._levels = 0.0, 0.0  # the medians at the good and the bad end, as `settle_levels` has set them

    def add(self, commit: str, trials: Trials) -> str:
        """Takes a probe's samples, and returns them in a few words."""
        if not trials.values:
            return f"skipped: {self._why_none(trials)}"
        self._samples[commit] += trials.values
        return f"{self.metric} {statistics.median(trials.values):.4g} in {count(len(trials.values), 'turn')}"

    def forget_between_ends(self) -> None:
        self._samples = defaultdict(list, {commit: self._samples[commit] for commit in self.ends})

    @property
    def has_both_ends(self) -> bool:
        return all(self._samples[commit] for commit in self.ends)

    def settle_levels(self) -> bool:
        """Takes the ends' medians as the levels, and says whether they differ significantly and by the threshold."""
        good, bad = (self._samples[commit] for commit in self.ends)
        self._levels = statistics.median(good), statistics.median(bad)
        return abs(relative_change(*self._levels)) > self._threshold and rank_test(good, bad) <= _ALPHA

    def as_failures(self, trials: Trials) -> Trials:
        """Returns trials in which each sample that is nearer to the bad commit's level is a failure."""
        if not trials.values:
            return Trials(is_absent=trials.is_absent, reason=self._why_none(trials))
        good, bad = self._levels
        like_bad = sum(abs(value - bad) < abs(value - good) for value in trials.values)
        return Trials(len(trials.values) - like_bad, +Counter({_LIKE_BAD: like_bad}))

    def unchanged(self, id: str) -> Finding:
        """Returns the answer if the ends do not differ, or one of them has no sample."""
        if missing := [commit for commit in self.ends if not self._samples[commit]]:
            return inconclusive(id, f"It has no {self.metric} at {missing[0][:10]}; give another end")
        why = f"by more than {self._threshold:.1%}, and more than its noise"
        conclusion = f"No commit is to blame, since {self.metric} has not changed {why}"
        return inconclusive(id, f"{conclusion}\n{self._between(*self.ends)}")

    def explained(self, finding: Finding, graph: CommitGraph, title: Callable[[str], str]) -> Finding:
        """Returns a finding in terms of the metric."""
        if finding.suspects:
            return finding
        if not finding.culprit:
            advice = "It may be too noisy, or the machine's speed may have changed meanwhile."
            return replace(finding, explanation=f"No commit can be blamed\n{self._between(*self.ends)}\n{advice}")
        parent = graph.commits[graph.parents[graph.indexes[finding.culprit]][0]]
        lines = [finding.explanation.partition("\n")[0], self._between(*self.ends)]
        if self._samples[parent]:
            lines.append(self._between(parent, finding.culprit))
            good, bad = self._levels
            part = (self._median(finding.culprit) - self._median(parent)) / (bad - good)
            if part < _MOST_OF_THE_CHANGE:
                share = f"but makes only {part:.0%} of the change"
                lines[0] = f"{title(finding.culprit)} is where {self.metric} passes the middle, {share}"
                lines.append("Other commits make the rest; bisect the commits before it and those after it apart.")
        return replace(finding, explanation="\n".join(lines))

    def _median(self, commit: str) -> float:
        return statistics.median(self._samples[commit])

    def _between(self, one: str, other: str) -> str:
        before, after = map(self._median, (one, other))
        levels = f"from {before:.4g} to {after:.4g} ({change(before, after)})"
        return f"From {one[:10]} to {other[:10]}, {self.metric} goes {levels}."

    def _why_none(self, trials: Trials) -> str:
        if trials.is_absent:
            return "it does not exist there"
        return trials.reason or f"it does not report {self.metric}"
