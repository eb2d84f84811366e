"""How often `covey bisect` blames a wrong commit, and how many it builds, in simulated histories.

The search is covey's own, and the peer is the real `git bisect`. HISTORIES changes their number.
"""

import os
import random
import statistics
import subprocess
from collections import Counter

from measure import main

from covey.culprit.graph import CommitGraph
from covey.culprit.search import Conclusion, Evidence, decide, prior_of

HISTORIES = int(os.environ.get("HISTORIES", 1000))
COMMITS = 1000


def history(rng, size, merges):
    """Returns each commit's parents, after the good commit 0. `merges` is the chance of a side branch at each step."""
    parents = {0: []}
    mainline = [0]
    while len(parents) <= size:
        tip = None
        if rng.random() < merges:
            tip = rng.choice(mainline[-30:])
            for _ in range(rng.randint(1, 20)):
                parents[len(parents)] = [tip]
                tip = len(parents) - 1
        parents[len(parents)] = [mainline[-1], *([] if tip is None else [tip])]
        mainline.append(len(parents) - 1)
    return {str(commit): [*map(str, own)] for commit, own in parents.items()}


def simulate(rng, graph, culprit, before, after, width=1, has_good=True):
    """Returns the last decision, and the turns of each probe of each round."""
    prior = prior_of(graph, has_good)
    evidence = {}
    rounds = []
    while not (decision := decide(graph, prior, evidence, width)).conclusion:
        rounds.append(decision.probes)
        for index, turns in decision.probes.items():
            has_fault = culprit is not None and culprit <= index and graph.ancestors(index)[culprit]
            failures = sum(rng.random() < (after if has_fault else before) for _ in range(turns))
            old = evidence.get(index, Evidence())
            evidence[index] = Evidence(old.passes + turns - failures, old.failures + failures)
    return decision, rounds


def scenario(title, before, after, has_culprit=True, merges=0.0, histories=HISTORIES, **options):
    rng = random.Random(title)
    outcomes = Counter()
    costs = []
    for _ in range(histories):
        parents = history(rng, COMMITS, merges)
        graph = CommitGraph(str(len(parents) - 1), parents)
        culprit = rng.randrange(1, len(graph.commits)) if has_culprit else None
        decision, rounds = simulate(rng, graph, culprit, before, after, **options)
        blamed = decision.suspects[0] if decision.conclusion is Conclusion.CULPRIT else None
        outcomes["right" if blamed == culprit else "none blamed" if blamed is None else "wrong commit"] += 1
        costs.append((sum(map(len, rounds)), len(rounds), sum(sum(each.values()) for each in rounds)))
    probes, rounds, turns = map(statistics.mean, zip(*costs, strict=True))
    print(f"{title}: {dict(outcomes)}; {probes:.1f} probes in {rounds:.1f} rounds, {turns:.0f} turns")


def flakes(_folder):
    scenario("steady", 0, 1)
    scenario("20% flakes, and a culprit", 0.2, 1)
    scenario("20% flakes, a culprit, and merges", 0.2, 1, merges=0.3)
    scenario("20% flakes, and no culprit", 0.2, 0.2, has_culprit=False)
    scenario("a culprit that brings 20% flakes", 0, 0.2)
    scenario("steady, 7 probes at once", 0, 1, width=7)
    scenario("steady, without a good end", 0, 1, has_good=False)


def git_builds(folder, broken):
    """Returns how many commits `git bisect` tries."""
    names = dict(line.split() for line in git(folder, "log", "--format=%H %s", "main").splitlines())
    good = next(commit for commit, name in names.items() if name == "0")
    answer = git(folder, "bisect", "start", "--no-checkout", "main", good)
    builds = 0
    while "is the first bad commit" not in answer:
        builds += 1
        answer = git(folder, "bisect", "bad" if names[git(folder, "rev-parse", "BISECT_HEAD")] in broken else "good")
    git(folder, "bisect", "reset")
    return builds


def git(folder, *arguments, input=None):
    return subprocess.check_output(
        ["git", *arguments], cwd=folder, input=input, text=True, stderr=subprocess.STDOUT
    ).strip()


def make_repository(folder, parents):
    script = ""
    for commit, own in parents.items():
        script += f"commit refs/heads/main\nmark :{int(commit) + 1}\ncommitter b <b@localhost> {commit} +0000\n"
        script += f"data {len(commit)}\n{commit}\n"
        script += "".join(f"{word} :{int(parent) + 1}\n" for word, parent in zip(("from", "merge"), own, strict=False))
    git(folder, "init", "--quiet", "--initial-branch=main")
    git(folder, "fast-import", "--quiet", input=script)


def builds(folder):
    for number, (size, merges) in enumerate([(1000, 0), (1000, 0.3), (130, 0), (20, 0)]):
        rng = random.Random(number)
        parents = history(rng, size, merges)
        (folder / str(number)).mkdir()
        make_repository(folder / str(number), parents)
        graph = CommitGraph(str(len(parents) - 1), parents)
        commits = Counter()
        probes = Counter()
        for culprit in rng.sample(range(1, len(graph.commits)), min(size, HISTORIES // 10)):
            broken = {name for index, name in enumerate(graph.commits) if graph.ancestors(index)[culprit:][:1] == b"\1"}
            peer = git_builds(folder / str(number), broken)
            _, rounds = simulate(rng, graph, culprit, 0, 1)
            commits[len({index for each in rounds for index in each}) - peer] += 1
            probes[len(rounds) - peer] += 1
        print(f"{size} commits{', with merges' if merges else ''}: how often covey needs so many more than git bisect")
        print(f"  commits: {dict(sorted(commits.items()))}; probes: {dict(sorted(probes.items()))}")


if __name__ == "__main__":
    main(flakes, builds)
