"""Decides which commits to probe next, and when the evidence is enough. It has no I/O.

The hypotheses are that one commit has raised the task's chance to fail, or that none has. Each has a probability by
Bayes' rule, summed over a few likely chances before and after. The next probes split that probability evenly.
"""

import enum
import heapq
import itertools
import math
from collections.abc import Iterable, Mapping

from msgspec import Struct

from covey.culprit.graph import CommitGraph

CONFIDENCE = 0.995
_NEVER = 0.0002
_ALWAYS = 1 - _NEVER
_CHANGES = {
    (_NEVER, _ALWAYS): 0.62,
    **{(old, _ALWAYS): prior for old, prior in {0.03: 0.07, 0.1: 0.06, 0.2: 0.05, 0.35: 0.03, 0.5: 0.02}.items()},
    **{(_NEVER, new): prior for new, prior in {0.05: 0.02, 0.1: 0.02, 0.2: 0.03, 0.35: 0.03, 0.5: 0.02}.items()},
    (_NEVER, 0.75): 0.012,
    (0.7, _ALWAYS): 0.005,
    (0.05, 0.5): 0.005,
    (0.05, 0.8): 0.004,
    (0.2, 0.8): 0.004,
}
"""The prior of each chance to fail before and after the culprit: a break, a break of a flaky task, or a new flake."""
_CONSTANT_RATES = {_ALWAYS: 0.04, **dict.fromkeys((0.03, 0.07, 0.12, 0.2, 0.3, 0.45, 0.6, 0.8), 0.12)}
_PRIOR_OF_NO_CULPRIT = 0.3
_FIRST_TURNS = 3
_TURNS_TO_REPRODUCE = 20
_MIN_CONFIRMING_TURNS = 5
_TURNS_TO_COMPARE_RATES = 15
_MAX_TURNS = 30
_CONFIRM_FROM = 0.45  # from this probability on, the likeliest culprit itself is probed
_MORE_TURNS_FROM = 0.2  # from this one on, a probe has enough turns to confirm it, which may save a second probe
_MAX_ATTEMPTS = 3000
_MAX_SKIPS = 30
_MIN_USEFULNESS = 0.1  # of each further probe in a round, where an ideal probe has 1
_EXACT_CANDIDATES = 3  # how many of the roughly best commits get their exact chance computed


class Evidence(Struct, frozen=True):
    """What the probes of one commit have shown."""

    passes: int = 0
    failures: int = 0
    """Those that are of the same kind as at the bad commit."""
    other_failures: int = 0
    is_absent: bool = False
    """Whether the commit does not have the task yet."""

    @property
    def attempts(self) -> int:
        return self.passes + self.failures

    @property
    def is_skipped(self) -> bool:
        return not (self.attempts or self.is_absent)

    @property
    def rate(self) -> float:
        return self.failures / (self.attempts or 1)


class Conclusion(enum.Enum):
    """The ways in which a search ends."""

    CULPRIT = enum.auto()
    NO_CULPRIT = enum.auto()  # it fails as much at the good end
    NOT_REPRODUCED = enum.auto()
    BAD_UNTESTABLE = enum.auto()
    AMONG_SKIPPED = enum.auto()
    UNDECIDED = enum.auto()


class Decision(Struct):
    """The probes to make next, or else the conclusion."""

    probes: dict[int, int] = {}
    """The turns to run at each commit, the most useful first."""
    conclusion: Conclusion | None = None
    suspects: list[int] = []
    """The commits that may be to blame, the latest first."""
    confidence: float = 0.0
    fault_chances: list[float] = []
    """For each commit, about the probability that it has the fault."""


class _Fit(Struct, gc=False):
    """How well a hypothesis fits the evidence, and the chances to fail that it then expects."""

    log_likelihood: float
    old_rate: float
    new_rate: float


class _Suspects(Struct):
    """Commits that no probe can tell apart, since all but the latest are skipped."""

    members: list[int]  # the latest first
    parents: list[int]  # the nearest that are not skipped


def prior_of(graph: CommitGraph, has_good: bool) -> list[float]:
    """Returns how likely each commit is to be the culprit, if one is.

    Without a good end the latest are the likeliest, which sends the probes backwards in growing steps.
    """
    weights = [
        0.0 if not parents else 1.0 if has_good else (2 + graph.bad - index) ** -1.5
        for index, parents in enumerate(graph.parents)
    ]
    total = sum(weights) or 1.0
    return [weight / total for weight in weights]


def decide(graph: CommitGraph, prior: list[float], evidence: Mapping[int, Evidence], width: int) -> Decision:
    """Returns up to `width` probes, or the conclusion. `evidence` has the commits that have been probed."""
    bad = evidence.get(graph.bad)
    if not bad:
        return Decision({graph.bad: _FIRST_TURNS})
    if not bad.attempts:
        return Decision(conclusion=Conclusion.BAD_UNTESTABLE)
    if not bad.failures:
        if bad.attempts < _TURNS_TO_REPRODUCE:
            return Decision({graph.bad: _TURNS_TO_REPRODUCE - bad.attempts})
        return Decision(conclusion=Conclusion.NOT_REPRODUCED)
    return _Posterior(graph, prior, evidence).decision(width)


def _fit(priors: Mapping[tuple[float, float], float], before: tuple[int, int], after: tuple[int, int]) -> _Fit:
    """Returns the fit of some passes and failures before a change, and of others after it."""
    logs = {
        rates: math.log(prior) + _log_chance(rates[0], *before) + _log_chance(rates[1], *after)
        for rates, prior in priors.items()
    }
    top = max(logs.values())
    weights = {rates: math.exp(log - top) for rates, log in logs.items()}
    total = sum(weights.values())
    old, new = (sum(rates[side] * weight for rates, weight in weights.items()) / total for side in (0, 1))
    return _Fit(top + math.log(total), old, new)


def _log_chance(rate: float, passes: int, failures: int) -> float:
    return passes * math.log(1 - rate) + failures * math.log(rate)


class _Posterior:
    """The probability of each hypothesis. That of no culprit is at index 0, as if the fault were older than the end."""

    def __init__(self, graph: CommitGraph, prior: list[float], evidence: Mapping[int, Evidence]) -> None:
        self._graph = graph
        self._evidence = evidence
        self._skipped = {index for index, each in evidence.items() if each.is_skipped}
        prior = [_PRIOR_OF_NO_CULPRIT, *((1 - _PRIOR_OF_NO_CULPRIT) * each for each in prior[1:])]
        passes_after = [0] * len(prior)
        failures_after = [0] * len(prior)
        for index, each in evidence.items():
            for ancestor in itertools.compress(itertools.count(), graph.ancestors(index)):
                passes_after[ancestor] += each.passes
                failures_after[ancestor] += each.failures
                if each.is_absent:
                    prior[ancestor] = prior[0] = 0.0
        passes = sum(each.passes for each in evidence.values())
        failures = sum(each.failures for each in evidence.values())
        counts = list(zip(passes_after, failures_after, strict=True))
        by_counts = {after: _fit(_CHANGES, (passes - after[0], failures - after[1]), after) for after in set(counts)}
        self._fits = [by_counts[after] for after in counts]
        constant = {(rate, rate): each for rate, each in _CONSTANT_RATES.items()}
        self._fits[0] = _fit(constant, (0, 0), (passes, failures))
        top = max(fit.log_likelihood for fit, each in zip(self._fits, prior, strict=True) if each)
        weights = [
            each and each * math.exp(fit.log_likelihood - top) for fit, each in zip(self._fits, prior, strict=True)
        ]
        total = sum(weights)
        self._weights = [weight / total for weight in weights]
        self._fault_chances = self._rough_fault_chances()

    def decision(self, width: int) -> Decision:
        weights = self._weights
        suspects = self._suspects_with(max(range(len(weights)), key=weights.__getitem__))
        confidence = sum(weights[member] for member in suspects.members)
        decision = Decision(suspects=self._likely(), confidence=confidence, fault_chances=self._fault_chances)
        untried = [each for each in (suspects.members[0], *suspects.parents) if each not in self._evidence]
        if confidence >= CONFIDENCE and not untried and self._is_confirmed(suspects):
            decision.probes = dict.fromkeys(self._worth_retrying(suspects)[:width], _FIRST_TURNS)
            decision.suspects = suspects.members
            decision.conclusion = None if decision.probes else self._conclusion_for(suspects)
        elif len(self._skipped) >= _MAX_SKIPS:
            decision.conclusion = Conclusion.AMONG_SKIPPED
        elif sum(each.attempts for each in self._evidence.values()) >= _MAX_ATTEMPTS:
            decision.conclusion = Conclusion.UNDECIDED
        else:
            sides = untried if confidence >= CONFIDENCE and untried else self._most_informative(suspects)
            splitting = self._splitting_commits(width) if confidence < _CONFIRM_FROM else []
            turns = self._turns()
            if confidence >= _MORE_TURNS_FROM:
                turns = min(max(2 * turns, _MIN_CONFIRMING_TURNS), _MAX_TURNS)
            if suspects.members == [0] and not splitting and self._evidence[self._graph.bad].passes:
                turns = max(turns, _TURNS_TO_COMPARE_RATES)
            decision.probes = dict.fromkeys(splitting or sides[:width], turns)
            decision.conclusion = None if decision.probes else Conclusion.AMONG_SKIPPED
        return decision

    def _conclusion_for(self, suspects: _Suspects) -> Conclusion:
        if suspects.members == [0]:
            return Conclusion.NO_CULPRIT
        return Conclusion.CULPRIT if len(suspects.members) == 1 else Conclusion.AMONG_SKIPPED

    def _suspects_with(self, index: int) -> _Suspects:
        """Returns the group of commits that no probe can tell from this one."""
        graph = self._graph
        while index in self._skipped:
            index = graph.children[index][0]
        members = [index]
        parents: dict[int, None] = {}
        for member in members:
            for parent in graph.parents[member]:
                if parent not in self._skipped:
                    parents[parent] = None
                elif parent not in members:
                    members.append(parent)
        return _Suspects(sorted(members, reverse=True), list(parents))

    def _likely(self) -> list[int]:
        """Returns the fewest commits that are almost sure to have the culprit among them, the latest first."""
        ranked = sorted(range(len(self._weights)), key=self._weights.__getitem__, reverse=True)
        totals = itertools.accumulate(map(self._weights.__getitem__, ranked))
        return sorted(ranked[: 1 + sum(1 for _ in itertools.takewhile(CONFIDENCE.__gt__, totals))], reverse=True)

    def _is_confirmed(self, suspects: _Suspects) -> bool:
        """Says whether the suspect itself has failed often enough, and more than each parent."""
        own = self._evidence[suspects.members[0]]
        if suspects.members == [0]:
            return True
        is_worse = all(self._evidence[parent].rate < own.rate for parent in suspects.parents)
        return is_worse and own.failures >= _MIN_CONFIRMING_TURNS

    def _worth_retrying(self, suspects: _Suspects) -> list[int]:
        """Returns the suspects that are skipped for a single failure of another kind, which may have been a flake."""
        return [each for each in suspects.members[1:] if self._evidence[each].other_failures == 1]

    def _most_informative(self, suspects: _Suspects) -> list[int]:
        """Returns the suspect and its parents, first the one that best tells its hypothesis from the others."""
        sides = [suspects.members[0], *suspects.parents, *([self._graph.bad] if 0 in suspects.members else [])]
        sides = [side for side in dict.fromkeys(sides) if not self._evidence.get(side, Evidence()).is_absent]
        own = self._evidence.get(suspects.members[0])
        if suspects.parents and (not own or own.failures < _MIN_CONFIRMING_TURNS):
            return [sides[0], *(side for side in sides[1:] if side not in self._evidence)]
        members = set(suspects.members)
        rivals = [index for index, weight in enumerate(self._weights) if weight > 1e-12 and index not in members]
        favourite = max(members, key=self._weights.__getitem__)

        def difference(side: int) -> float:
            expected = self._rate_at(side, favourite)
            return sum(self._weights[rival] * (self._rate_at(side, rival) - expected) ** 2 for rival in rivals)

        return sorted(sides, key=difference, reverse=True)

    def _rate_at(self, commit: int, culprit: int) -> float:
        has_fault = culprit <= commit and self._graph.ancestors(commit)[culprit]
        return self._fits[culprit].new_rate if has_fault else self._fits[culprit].old_rate

    def _turns(self) -> int:
        """Returns how many turns tell a commit with the fault from one without fairly well."""
        pairs = list(zip(self._weights, self._fits, strict=True))[1:]
        gap = sum(weight * (fit.new_rate - fit.old_rate) for weight, fit in pairs) / (sum(self._weights[1:]) or 1)
        return min(_MAX_TURNS, math.ceil(1.6 / max(gap, 0.01) - 0.9))

    def _rough_fault_chances(self) -> list[float]:
        """Returns for each commit the probability that it has the fault. It may be too low on a side branch."""
        graph = self._graph
        sums = [0.0, *itertools.accumulate(self._weights)]
        chances: list[float] = []
        for index, parents in enumerate(graph.parents):
            merged = sums[index + 1] - sums[graph.first_merged[index]]
            chances.append(chances[parents[0]] + merged if parents else self._weights[0])
        return chances

    def _splitting_commits(self, width: int) -> list[int]:
        """Returns up to `width` commits that divide the probability evenly, and are likely to be testable."""
        chosen: list[int] = []
        testable = self._chances_to_be_testable()
        for target in sorted((part / (width + 1) for part in range(1, width + 1)), key=lambda each: abs(each - 0.5)):

            def usefulness(index: int, chance: float, target: float = target) -> float:
                return min(chance / target, (1 - chance) / (1 - target)) * testable[index]

            rough = [*map(usefulness, itertools.count(), self._fault_chances)]
            best = heapq.nlargest(_EXACT_CANDIDATES, range(len(rough)), key=rough.__getitem__)
            exact = {index: usefulness(index, self._fault_chance(index)) for index in best}
            index = max(exact, key=exact.__getitem__)
            if exact[index] > (_MIN_USEFULNESS if chosen else 1e-4):
                chosen.append(index)
                testable[index] = 0.0
        return chosen

    def _fault_chance(self, index: int) -> float:
        """Returns the exact probability that a commit has the fault."""
        marks = self._graph.ancestors(index)
        return self._weights[0] * (not marks[0]) + sum(itertools.compress(self._weights, marks))

    def _chances_to_be_testable(self) -> list[float]:
        """Returns for each commit the chance that it can be tested, which falls near a skipped one.

        Commits that cannot be built come in stretches, so the more were skipped, the wider they are avoided.
        """
        size = len(self._weights)
        if not self._skipped:
            return [1.0] * size
        distances = [
            *map(min, _distances(range(size), self._skipped), _distances(range(size)[::-1], self._skipped)[::-1])
        ]
        stretch = len(self._skipped) ** 2
        return [distance / (distance + stretch) for distance in distances]


def _distances(indexes: Iterable[int], marked: set[int]) -> list[int]:
    """Returns for each index how many steps ago a marked one came."""
    distances = []
    distance = 1 << 30
    for index in indexes:
        distance = 0 if index in marked else distance + 1
        distances.append(distance)
    return distances
