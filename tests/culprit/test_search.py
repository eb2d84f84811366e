"""The search of `covey bisect`, on simulated histories. benchmarks/bisecting.py has the large numbers."""

import math
import random

import pytest

from covey.culprit.graph import CommitGraph
from covey.culprit.search import Conclusion, Evidence, decide, prior_of


def random_graph(rng, size, merges):
    parents = {"0": []}
    tips = ["0"]
    while len(parents) <= size or len(tips) > 1:
        new = str(len(parents))
        chance = rng.random() if len(parents) <= size else 0
        if chance < merges and len(tips) > 1:
            parents[new] = [tips.pop(rng.randrange(len(tips))) for _ in range(2)]
        elif chance < 2 * merges:
            parents[new] = [rng.choice(list(parents))]
        else:
            parents[new] = [tips.pop(rng.randrange(len(tips)))]
        tips.append(new)
    return CommitGraph(tips[0], parents)


def search(rng, graph, culprit, before=0.0, after=1.0, skipped=(), width=1, has_good=True):
    evidence = {}
    prior = prior_of(graph, has_good)
    while not (decision := decide(graph, prior, evidence, width)).conclusion:
        for index, turns in decision.probes.items():
            rate = after if culprit and graph.ancestors(index)[culprit:][:1] == b"\1" else before
            failures = sum(rng.random() < rate for _ in range(turns))
            old = evidence.get(index, Evidence())
            evidence[index] = Evidence(old.passes + turns - failures, old.failures + failures)
            if index in skipped:
                evidence[index] = Evidence()
    return decision, evidence


@pytest.mark.parametrize(
    ("merges", "width", "has_good"), [(0, 1, True), (0.2, 1, True), (0.2, 3, True), (0.1, 1, False)]
)
def test_a_steady_failure_is_traced_to_its_commit(merges, width, has_good):
    rng = random.Random(1)
    for _ in range(40):
        graph = random_graph(rng, rng.randint(1, 120), merges)
        culprit = rng.randint(1, graph.bad)
        decision, evidence = search(rng, graph, culprit, width=width, has_good=has_good)
        assert (decision.conclusion, decision.suspects) == (Conclusion.CULPRIT, [culprit])
        assert all(evidence[parent].passes for parent in graph.parents[culprit])
        if not merges:
            assert len(evidence) <= math.floor(math.log2(graph.bad)) + 3


@pytest.mark.parametrize(("before", "after"), [(0.2, 1), (0.2, 0.2), (0, 0.4), (1, 1)])
def test_chance_seldom_leads_to_a_wrong_answer(before, after):
    rng = random.Random(2)
    wrong = 0
    for _ in range(50):
        graph = random_graph(rng, 60, 0.1)
        culprit = rng.randint(1, graph.bad) if before != after else None
        decision, _ = search(rng, graph, culprit, before, after)
        wrong += (decision.suspects[0] if decision.conclusion is Conclusion.CULPRIT else None) != culprit
    assert wrong <= 1


def test_skipped_commits_never_lead_to_a_wrong_answer():
    rng = random.Random(3)
    conclusions = set()
    for _ in range(80):
        graph = random_graph(rng, 50, rng.choice([0, 0.15]))
        culprit = rng.randint(1, graph.bad)
        first = rng.randrange(graph.bad)
        skipped = range(first, min(graph.bad, first + rng.choice([1, 5, 45])))
        decision, _ = search(rng, graph, culprit, skipped=skipped)
        conclusions.add(decision.conclusion)
        assert culprit in decision.suspects
        assert (
            decision.conclusion is Conclusion.CULPRIT or {culprit, *graph.parents[culprit]} & {*skipped} or skipped[20:]
        )
    assert conclusions == {Conclusion.CULPRIT, Conclusion.AMONG_SKIPPED}
