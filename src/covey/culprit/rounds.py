"""Searches for the culprits of several tasks at once, so that they share each commit's build."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct

from covey.culprit.findings import Finding, KnownFacts, evidence_in_words, finding_of
from covey.culprit.graph import CommitGraph
from covey.culprit.search import Conclusion, Decision, Evidence, decide, prior_of
from covey.culprit.trials import Trials
from covey.model.text import count

_WORTH_A_TRY = 0.02  # a task joins another's probe only if a pass and a failure are each more likely than this
_TURNS_OF_RECHECK = 3
_CONTRADICTION = 0.75  # the difference between two rates of failure at one commit that chance hardly explains


class Probe(Struct):
    """A run of some tasks at one commit."""

    commit: str
    ids: list[str]
    turns: int
    empties_work: bool = False


class CulpritSearch:
    """Keeps the evidence on each task, and chooses up to `width` probes at a time. The caller runs them."""

    def __init__(self, graph: CommitGraph, has_good: bool, ids: Sequence[str], width: int) -> None:
        self._empties_work = False
        self._graph = graph
        self._prior = prior_of(graph, has_good)
        self._width = width
        self._trials: dict[str, dict[int, Trials]] = {id: {} for id in ids}
        self._decisions: dict[str, Decision] = {}

    def next_probes(self) -> list[Probe]:
        """Returns the probes that most tasks want, or none when all have their answer."""
        known: dict[object, Decision] = {}  # tasks with the same culprit mostly have the same evidence
        votes = Counter[int]()
        for id in self._unfinished():
            evidence = self._evidence(id)
            key = frozenset(evidence.items())
            if key not in known:
                known[key] = decide(self._graph, self._prior, evidence, self._width)
            self._decisions[id] = known[key]
            votes.update(known[key].probes.keys())
        probes = []
        for index, _ in votes.most_common(self._width):
            decisions = {id: self._decisions[id] for id in self._unfinished()}
            ids = [id for id, decision in decisions.items() if self._gains_from(id, decision, index)]
            turns = max(decision.probes.get(index, 0) for decision in decisions.values())
            probes.append(Probe(self._graph.commits[index], ids, turns, self._empties_work))
        return probes

    def rechecks(self) -> list[Probe]:
        """Returns probes that repeat the decisive commits with empty {work} folders; none if all probes had those."""
        if self._empties_work:
            return []
        ids_by_commit: dict[int, list[str]] = {}
        for id, decision in self._decisions.items():
            suspects = decision.suspects[:2] if decision.suspects[:1] not in ([], [0]) else [self._graph.bad, 0]
            parents = self._graph.parents[suspects[0]] if decision.conclusion is Conclusion.CULPRIT else ()
            for index in self._trials[id].keys() & {*suspects, *parents}:
                ids_by_commit.setdefault(index, []).append(id)
        commits = self._graph.commits
        return [
            Probe(commits[index], ids, _TURNS_OF_RECHECK, empties_work=True) for index, ids in ids_by_commit.items()
        ]

    def contradicts(self, probe: Probe, trials: Mapping[str, Trials]) -> bool:
        """Says whether one of the `rechecks` has come out otherwise than the commit's earlier probes."""
        index = self._graph.indexes[probe.commit]
        for id, own in trials.items():
            old = self._evidence_from(id, self._trials[id][index])
            new = self._evidence_from(id, own)
            if old.is_skipped != new.is_skipped or abs(old.rate - new.rate) > _CONTRADICTION:
                return True
        return False

    def restart_with_empty_work(self) -> None:
        self._empties_work = True
        self._trials = {id: {} for id in self._trials}
        self._decisions = {}

    def add(self, probe: Probe, trials: Mapping[str, Trials]) -> str:
        """Takes a probe's results, and returns them in a few words."""
        index = self._graph.indexes[probe.commit]
        outcomes = Counter[str]()
        for id, own in trials.items():
            self._trials[id].setdefault(index, Trials()).add(own)
            evidence = self._evidence_from(id, own)
            outcomes[f"skipped: {self._reason(id, own)}" if evidence.is_skipped else evidence_in_words(evidence)] += 1
        if len(trials) == 1:
            return next(iter(outcomes))
        return "; ".join(f"{count(number, 'task')} {words}" for words, number in outcomes.most_common(4))

    def remaining(self) -> str:
        """Says how far an unfinished search has come."""
        suspects = sorted(
            {index for id in self._unfinished() for index in self._decisions.get(id, Decision()).suspects}
        )
        if not suspects or len(suspects) > len(self._graph.commits) * 0.9:
            return ""
        first = next(iter(self._graph.parents[suspects[0]]), suspects[0])
        ends = f"--good {self._graph.commits[first][:10]} --bad {self._graph.commits[suspects[-1]][:10]}"
        return f"{count(len(suspects), 'commit')} still suspect; {ends} goes on from there"

    def findings(self, title: Callable[[str], str], known: KnownFacts) -> list[Finding]:
        findings = []
        for id, trials in self._trials.items():
            reasons = {index: self._reason(id, own) for index, own in trials.items()}
            findings.append(finding_of(id, self._graph, self._decisions[id], self._evidence(id), reasons, title, known))
        return findings

    def _unfinished(self) -> list[str]:
        return [id for id in self._trials if not (id in self._decisions and self._decisions[id].conclusion)]

    def _gains_from(self, id: str, decision: Decision, index: int) -> bool:
        """Says whether a task's search would learn something from a probe of this commit."""
        is_open = bool(decision.fault_chances) and _WORTH_A_TRY < decision.fault_chances[index] < 1 - _WORTH_A_TRY
        return index in decision.probes or (is_open and index not in self._trials[id])

    def _evidence(self, id: str) -> dict[int, Evidence]:
        return {index: self._evidence_from(id, trials) for index, trials in self._trials[id].items()}

    def _evidence_from(self, id: str, trials: Trials) -> Evidence:
        """Sorts the trials' failures into those of a kind that the bad commit has too, and the others."""
        kinds = self._trials[id][self._graph.bad].failures
        same = sum(number for kind, number in trials.failures.items() if kind in kinds)
        is_absent = trials.is_absent and not (trials.passes or trials.failures)
        return Evidence(trials.passes, same, trials.failures.total() - same, is_absent)

    def _reason(self, id: str, trials: Trials) -> str:
        evidence = self._evidence_from(id, trials)
        if evidence.is_skipped and evidence.other_failures:
            return f"another kind of failure, {next(iter(trials.failures))}: {trials.reason}"
        return trials.reason
