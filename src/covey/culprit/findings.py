"""What a bisection has found, and how that is put in words."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct

from covey.culprit.graph import CommitGraph
from covey.culprit.search import Conclusion, Decision, Evidence
from covey.model.text import count

_MAX_NAMED = 10
_MAY_LACK_FILES = "It may need a file that is not committed, which --with adds."


class Finding(Struct, frozen=True):
    """The answer of `covey bisect` for one task or case."""

    id: str
    culprit: str | None
    """The full hash of the commit that is to blame, if one is."""
    confidence: float
    """The probability that the answer is right; 0 if the search has come to none."""
    suspects: list[str]
    """If skipped commits hide the culprit, those that it may be, the latest first."""
    explanation: str


class Bisection(Struct, frozen=True):
    """The result of `covey bisect`."""

    findings: list[Finding]
    commits: int
    """How many it has checked out."""
    probes: int

    @property
    def culprit(self) -> str | None:
        """The commit that is to blame for the most tasks, if any is."""
        culprits = Counter(finding.culprit for finding in self.findings if finding.culprit)
        return culprits.most_common(1)[0][0] if culprits else None


class KnownFacts(Struct):
    """What is known besides the probes, and bears on an answer."""

    passed_at: list[str]
    """The commits at which the history has a pass, without changes in the checkout."""
    other_causes: list[str]
    """Sentences on what the search could not see."""


def inconclusive(id: str, explanation: str, suspects: Sequence[str] = ()) -> Finding:
    """Returns the finding of a search that has come to no answer."""
    return Finding(id, culprit=None, confidence=0.0, suspects=list(suspects), explanation=explanation)


def evidence_in_words(evidence: Evidence) -> str:
    if evidence.is_absent:
        return "does not exist"
    if evidence.attempts == 1:
        return "passed" if evidence.passes else "failed"
    if evidence.failures:
        return f"failed {evidence.failures} of {evidence.attempts}"
    return f"passed {evidence.passes} of {evidence.attempts}"


def finding_of(
    id: str,
    graph: CommitGraph,
    decision: Decision,
    evidence: Mapping[int, Evidence],
    reasons: Mapping[int, str],
    title: Callable[[str], str],
    known: KnownFacts,
) -> Finding:
    """Explains a search's last decision. `title` gives a commit's short hash and subject."""

    def evidence_at(index: int) -> str:
        return f"{evidence_in_words(evidence[index])} at {graph.commits[index][:10]}"

    def name(index: int) -> str:
        if not graph.parents[index]:
            return f"{graph.commits[index][:10]} or an earlier one"
        is_skipped = index in evidence and evidence[index].is_skipped
        return title(graph.commits[index]) + (f" (skipped: {reasons[index]})" if is_skipped else "")

    conclusion = decision.conclusion
    passed = [graph.indexes[commit] for commit in known.passed_at if commit in graph.indexes]
    confidence = f"{min(decision.confidence, 0.999):.1%} sure"
    if conclusion is Conclusion.CULPRIT:
        culprit = decision.suspects[0]
        later = (each for each in passed if each >= culprit and graph.ancestors(each)[culprit])
        if not evidence[culprit].passes and (index := next(later, None)) is not None:
            lines = [f"No commit can be blamed, since in a worktree it fails from {name(culprit)} on"]
            lines.append(f"But a stored run has a pass of it at {graph.commits[index][:10]}. {_MAY_LACK_FILES}")
            lines.append("Or it was broken twice; then give that commit as --good.")
            return inconclusive(id, "\n".join(lines))
        parents = graph.parents[culprit]
        before = " and ".join(map(evidence_at, parents)) + (", its parents" if parents[1:] else ", its parent")
        lines = [
            f"{title(graph.commits[culprit])} is to blame ({confidence})",
            f"It {evidence_at(culprit)}, and {before}.",
        ]
        lines += [f"There: {reasons[culprit]}"] if reasons[culprit] else []
        if evidence[culprit].passes:
            lines.append(
                "So that commit has made it flaky."
                if all(evidence[p].attempts for p in parents)
                else "So it has always been flaky."
            )
        elif flakes := sum(each.failures for index, each in evidence.items() if each.passes):
            lines.append(f"It was flaky before, with {count(flakes, 'failure')} at commits where it passed too.")
        return Finding(id, graph.commits[culprit], decision.confidence, [], "\n".join(lines))
    if conclusion is Conclusion.NO_CULPRIT:
        lines = [
            f"No commit is to blame ({confidence})",
            f"It {evidence_at(graph.bad)}, and {evidence_at(0)}, where the search ends.",
        ]
        lines += [f"There: {reasons[0]}"] if reasons.get(0) else []
        if any(each.passes for each in evidence.values()):
            lines.append("So it is flaky, and was so already; an earlier --good may find since when.")
        elif passed:
            lines.append(f"But a stored run has a pass of it at {graph.commits[passed[0]][:10]}. {_MAY_LACK_FILES}")
            lines.append("Or its fault is outside the repository: in a tool, a service or the machine.")
        else:
            lines.append("So its fault is older, or is outside the repository: in a tool, a service or the machine.")
        return Finding(id, None, decision.confidence, [], "\n".join(lines + known.other_causes))
    if conclusion is Conclusion.NOT_REPRODUCED:
        advice = "Its failure is rare, or needs changes that are not committed, or other tasks beside it."
        return inconclusive(id, f"No commit is to blame\nIt {evidence_at(graph.bad)}.\n{advice}")
    if conclusion is Conclusion.BAD_UNTESTABLE:
        cause = "it does not exist there" if evidence[graph.bad].is_absent else reasons[graph.bad]
        advice = "A worktree has only committed files; a task must build the rest, or --with must add it."
        return inconclusive(id, f"It cannot be tried at {graph.commits[graph.bad][:10]}: {cause}\n{advice}")
    why = "skipped commits hide it" if conclusion is Conclusion.AMONG_SKIPPED else "its results are too erratic"
    lines = [f"No single commit can be blamed, since {why}; it may be any of {len(decision.suspects):,}:"]
    lines += map(name, decision.suspects[:_MAX_NAMED])
    lines += [f"and {len(decision.suspects) - _MAX_NAMED:,} earlier ones"] if decision.suspects[_MAX_NAMED:] else []
    return inconclusive(id, "\n".join(lines), suspects=[graph.commits[index] for index in decision.suspects])
