"""Finds the commit that has made a task fail."""

import contextlib
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

from msgspec import Struct

from covey.api import reading
from covey.api.arguments import On, Path, Store, Words, server_at, state_folder, stored_run
from covey.api.options import RunArguments, run_options, suite_of
from covey.api.probing import Lane, ProbeRunner, lanes_for, plan_for
from covey.coordinator.control import Control, controlled_by_signals, pending_events
from covey.culprit.findings import Bisection, KnownFacts
from covey.culprit.graph import CommitGraph
from covey.culprit.metric import TURNS_AT_ENDS, MetricJudge
from covey.culprit.rounds import CulpritSearch, Probe
from covey.culprit.trials import Trials
from covey.culprit.worktrees import Worktree, worktrees
from covey.model.errors import InputError, RunError, suggest
from covey.model.ids import ids_meant, readable_id, split_id, with_sorted_axes
from covey.model.request import CACHE_BY_DEFAULT, ISOLATE, Selection
from covey.model.text import count, escape_surrogates, join_truncated, to_text
from covey.model.verdict import NOT_RUN, Verdict
from covey.scheduler.messages import StopRequested
from covey.store.history import AMBIGUOUS
from covey.store.run import Run, request_of
from covey.suite import scalars
from covey.suite.place import Place
from covey.suite.plan import Plan
from covey.suite.suite import Suite, load
from covey.system.git import GitError, commit_of, git
from covey.system.signals import STOP_SIGNALS

_MAX_COMMITS_WITHOUT_GOOD = 20_000
_MAX_COMMITS = 200_000
_MAX_PASSES_TRIED = 50
_POLL_INTERVAL = 0.05
_ProbeListener = Callable[[str, str], object]  # takes a commit, and what a probe of it has shown


class _Targets(Struct):
    """The tasks or cases to bisect, with what the store knows of them."""

    ids: list[str]
    run: Run | None = None  # the latest that had them
    good_commits: list[str] = []  # at which they have passed, the latest first
    verdict: Verdict | None = None
    clean_passes: list[str] = []  # those of `good_commits` at which the checkout had no changes


def bisect(
    id: str | None = None,
    *,
    good: str | None = None,
    bad: str = "HEAD",
    newly_red: bool = False,
    suite: Suite | Path | None = None,
    with_files: Words = (),
    parallel: int | None = None,
    jobs: int | None = None,
    timeout: float | str | None = None,
    on: On = "local",
    only: Words | Mapping[str, object] = (),
    state: Path | None = None,
    on_progress: Callable[[str], object] | None = None,
    control: Control | None = None,
    metric: str | None = None,
    threshold: float | str = "2%",
) -> Bisection:
    """Finds the commit between `good` and `bad` that has made a task or case fail, or has changed its `metric`.

    The arguments are those of `covey bisect`; `with_files` is --with. `on_progress` gets a line for each probe.
    """
    if (id is None) != newly_red:
        raise InputError("give either the id of a task or a case, or --newly-red")
    if metric and (id is None or split_id(id)[1] is not None or parallel not in (None, 1)):
        raise InputError(
            "--metric is for one task, one commit at a time; give its id, without --newly-red or --parallel"
        )
    least_change = scalars.share(threshold, Place("--threshold"))
    given: RunArguments = {"jobs": jobs, "only": only}
    run_options(given)
    parallel = parallel if parallel is None else scalars.integer(parallel, Place("--parallel"), 1, 64)
    loaded = suite if isinstance(suite, Suite | None) else load(suite)
    server = server_at(on)
    store = server or os.path.abspath(state_folder(state, loaded.root if loaded else "."))
    targets = _newly_red(store) if id is None else _named_target(id, store, metric)
    loaded = loaded or (suite_of(targets.run) if targets.run else load())
    targets.ids = _in_suite(loaded, targets)
    forced = request_of(targets.run).forced if targets.run else {}
    given["timeout"] = timeout or forced.get("timeout")
    given["cache_all"] = CACHE_BY_DEFAULT in forced
    given["isolate"] = ISOLATE in forced

    checkout = _checkout_of(loaded)
    bad = _commit(checkout, bad, "--bad")
    good = _commit(checkout, good, "--good") if good else _last_good(checkout, targets.good_commits, bad)
    if metric and not good:
        raise InputError(f"the history has no step of {metric} to search for; give an earlier commit as --good")
    graph = _graph(checkout, good, bad)
    extra_files = _paths_in_checkout(checkout, with_files)
    runner = ProbeRunner(loaded, checkout, bad, with_files=extra_files, on=server or on, store=store, given=given)
    lanes = lanes_for(loaded, targets.ids, server or on, given, 1 if metric else parallel)
    search = CulpritSearch(graph, has_good=bool(good), ids=targets.ids, width=len(lanes))
    progress = on_progress or (lambda _: None)
    title = functools.cache(functools.partial(_title, checkout))
    progress(_first_progress_line(targets.ids, graph, good, len(lanes)))
    known = KnownFacts(passed_at=targets.clean_passes, other_causes=[])
    if not runner.prefers_own_file:
        known.other_causes.append("Every probe had your suite as it is now, so a change of the suite cannot be blamed.")
    if not good and git(checkout, "rev-parse", "--is-shallow-repository").strip() == b"true":
        known.other_causes.append("The clone is shallow; `git fetch --unshallow` gets the earlier commits.")
    if git(checkout, "status", "--porcelain", "--untracked-files=no"):
        but = "" if runner.prefers_own_file else ", but for the suite's"
        progress(f"Your checkout has changes that are not committed, and no probe has those{but}")
    control = control or Control()
    with (
        controlled_by_signals(control, STOP_SIGNALS),
        worktrees(checkout, len(lanes)) as trees,
        contextlib.closing(runner),
    ):
        rounds = _RoundRunner(runner, trees, lanes, control, bad, targets.verdict)

        def on_probe(commit: str, outcome: str) -> None:
            progress(f"{title(commit)}: {outcome}")

        judge = MetricJudge(metric, least_change, good, bad) if metric else None
        differ = _measure_ends(judge, targets.ids, rounds, on_probe) if judge else True
        if judge and differ is False:
            return Bisection([judge.unchanged(targets.ids[0])], commits=2, probes=rounds.probes)
        is_finished = differ and _search(search, rounds, on_probe, judge)
        if not is_finished:
            progress("; ".join(filter(None, ["Stopped", search.remaining()])))
    if not is_finished:
        raise RunError("the bisection was stopped")
    findings = [judge.explained(each, graph, title) if judge else each for each in search.findings(title, known)]
    return Bisection(findings, len(rounds.commits), rounds.probes)


def _measure_ends(judge: MetricJudge, ids: list[str], rounds: "_RoundRunner", on_probe: _ProbeListener) -> bool | None:
    """Measures both ends until they are seen to differ. Returns whether they do, or None after a stop."""
    rounds.runner.metric = judge.metric
    if not rounds.run([Probe(judge.ends[1], ids, turns=1)]):  # discarded: the first probe is observed, and slower
        return None
    for turns in TURNS_AT_ENDS:
        for commit in judge.ends[::-1]:
            if not (results := rounds.run([Probe(commit, ids, turns, empties_work=True)])):
                return None
            on_probe(commit, judge.add(commit, results[0][ids[0]]))
        if not judge.has_both_ends or judge.settle_levels():
            return judge.has_both_ends
    return False


def _search(search: CulpritSearch, rounds: "_RoundRunner", on_probe: _ProbeListener, judge: MetricJudge | None) -> bool:
    """Runs probes until the search has its answers. Returns False after a stop."""

    def judged(trials: dict[str, Trials]) -> dict[str, Trials]:
        return {id: judge.as_failures(own) for id, own in trials.items()} if judge else trials

    while probes := search.next_probes():
        if not (results := rounds.run(probes)):
            return False
        for probe, trials in zip(probes, results, strict=True):
            outcome = search.add(probe, judged(trials))
            on_probe(probe.commit, judge.add(probe.commit, trials[probe.ids[0]]) if judge else outcome)
    if not rounds.runner.uses_work:
        return True
    # A build folder may keep something from another commit, as CMake's cache does.
    for recheck in search.rechecks():
        if not (results := rounds.run([recheck])):
            return False
        if search.contradicts(recheck, judged(results[0])):
            on_probe(recheck.commit, "another result with an empty {work}, so the search begins anew with empty ones")
            search.restart_with_empty_work()
            if judge:
                judge.forget_between_ends()
            return _search(search, rounds, on_probe, judge)
        on_probe(recheck.commit, "the same with an empty {work}")
    return True


class _RoundRunner:
    """Runs the probes of a round at once. A commit goes to the worktree that had it last, whose {work} is built."""

    def __init__(
        self,
        runner: ProbeRunner,
        trees: list[Worktree],
        lanes: list[Lane],
        control: Control,
        bad: str,
        verdict: Verdict | None,
    ) -> None:
        self.runner = runner
        self._bad = bad
        self._verdict = verdict  # that of the task's last run
        self._trees = trees
        self._lanes = lanes
        self._events = pending_events(control)
        self._commits = [""] * len(lanes)  # what each worktree has
        self.commits: set[str] = set()  # all that have been probed
        self.probes = 0

    def run(self, probes: list[Probe]) -> list[dict[str, Trials]] | None:
        """Returns the trials of each probe, or None after a stop."""
        wanted = [probe.commit for probe in probes]
        self.commits.update(wanted)
        self.probes += len(probes)
        free = [lane for lane, commit in enumerate(self._commits) if commit not in wanted]
        controls = [Control() for _ in probes]
        is_stopped = False
        with ThreadPoolExecutor(len(probes), "covey-probe") as threads:
            futures = []
            for probe, control in zip(probes, controls, strict=True):
                lane = self._commits.index(probe.commit) if probe.commit in self._commits else free.pop(0)
                self._commits[lane] = probe.commit
                futures.append(threads.submit(self.runner.run, probe, self._trees[lane], self._lanes[lane], control))
            has_failed = False
            while wait(futures, _POLL_INTERVAL).not_done or self._events:
                if not has_failed and any(future.done() and future.exception() for future in futures):
                    has_failed = True
                    for control in controls:
                        control.stop("another probe could not go on")
                while self._events:
                    event = self._events.popleft()
                    is_stopped |= isinstance(event, StopRequested)
                    for control in controls:
                        pending_events(control).append(event)
        if is_stopped:
            return None
        results = [future.result() for future in futures]
        if self._bad in wanted:
            _drop_worktree_errors(results[wanted.index(self._bad)], self._verdict)
        return results


def _named_target(text: str, store: Store, metric: str | None) -> _Targets:
    """Returns the task or case that the user has named, with the commits at which its history has it good."""
    try:
        found = reading.history(text, state=store)
    except InputError as error:
        if AMBIGUOUS in str(error):
            raise
        return _Targets([with_sorted_axes(escape_surrogates(text))], _stored_run_or_none(None, store))
    passes = [entry for entry in found.entries[::-1] if entry.verdict in (Verdict.PASS, Verdict.FLAKY)]
    passes.sort(key=lambda entry: entry.dirty)
    latest = found.entries[-1]
    run = _stored_run_or_none(latest.run, store) or _stored_run_or_none(None, store)
    if metric:
        before_steps = [step.last_before.commit for step in found.steps(metric)[::-1]]
        return _Targets([found.id], run, good_commits=before_steps, verdict=latest.verdict)
    clean = [entry.commit for entry in passes if not entry.dirty and entry.verdict is Verdict.PASS]
    good = [entry.commit for entry in passes]
    return _Targets([found.id], run, good_commits=good, verdict=latest.verdict, clean_passes=clean)


def _stored_run_or_none(number: int | None, store: Store) -> Run | None:
    with contextlib.suppress(InputError):
        return stored_run(number, store)
    return None


def _newly_red(store: Store) -> _Targets:
    before, after, _ = reading.default_sides(None, None, store)
    assert isinstance(before, Run)
    assert isinstance(after, Run)
    red = [change.id for change in reading.diff(before, after).newly_red if change.after not in NOT_RUN]
    with_cases = {split_id(id)[0] for id in red if split_id(id)[1] is not None}
    if not red:
        raise InputError(f"--newly-red: nothing is newly red from run {before.number} to run {after.number}")
    return _Targets([id for id in red if id not in with_cases], after, [before.commit])


def _in_suite(suite: Suite, targets: _Targets) -> list[str]:
    """Returns the targets' ids. One that the history lacks may be a pattern, and must be of a task of the suite."""
    if targets.good_commits or targets.verdict or plan_for(suite, targets.ids):
        return targets.ids
    (text,) = targets.ids
    matrix = Plan(suite, Selection(), {}).matrix
    meant = ids_meant(text, matrix.ids())
    if len(meant) != 1:
        advice = f"it could mean {join_truncated(meant, 5)}" if meant else suggest(text, matrix.ids())
        raise InputError(f"{text} is not the id of one task of the suite or of a stored run; {advice}")
    return meant


def _checkout_of(suite: Suite) -> str:
    try:
        return os.path.realpath(to_text(git(suite.root, "rev-parse", "--show-toplevel")).removesuffix("\n"))
    except GitError as error:
        raise InputError(f"a bisection needs a git checkout at {suite.root}; {error}") from None


def _commit(checkout: str, revision: str, option: str) -> str:
    try:
        return commit_of(checkout, revision)
    except (GitError, ValueError):
        raise InputError(f"{option} {revision}: the repository has no such commit; fetch it, or correct it") from None


def _last_good(checkout: str, commits: list[str], bad: str) -> str:
    """Returns the first of these commits that is an ancestor of the bad one, if any is."""
    for commit in [each for each in dict.fromkeys(commits) if each.isalnum() and each != bad][:_MAX_PASSES_TRIED]:
        with contextlib.suppress(GitError):
            git(checkout, "merge-base", "--is-ancestor", commit, bad)
            return commit
    return ""


def _graph(checkout: str, good: str, bad: str) -> CommitGraph:
    ends = [f"^{good}", f"--max-count={_MAX_COMMITS}"] if good else [f"--max-count={_MAX_COMMITS_WITHOUT_GOOD}"]
    lines = git(checkout, "rev-list", "--parents", bad, *ends, "--").decode().splitlines()
    parents = {commit: own for commit, *own in map(str.split, lines)}
    if not parents:
        raise InputError(f"the good commit {good[:10]} has all that the bad one {bad[:10]} has; --good is the earlier")
    if not parents[bad]:
        raise InputError(f"{bad[:10]} has no parent; in a shallow clone, get the history with `git fetch --unshallow`")
    if good and len(parents) == _MAX_COMMITS:
        raise InputError(f"there are more than {_MAX_COMMITS:,} commits since {good[:10]}; give a later --good")
    return CommitGraph(bad, parents)


def _paths_in_checkout(checkout: str, paths: Words) -> list[str]:
    """Returns the paths of --with, from the top of the checkout."""
    names = []
    for path in [paths] if isinstance(paths, str) else paths:
        folder, name = os.path.split(os.path.abspath(path))
        names.append(os.path.relpath(os.path.join(os.path.realpath(folder), name), checkout))
        if not os.path.exists(path) or names[-1].split("/")[0] in ("..", ".", ".git"):
            raise InputError(f"--with {path}: name a file or a folder within the checkout {checkout}")
    return names


def _title(checkout: str, commit: str) -> str:
    subject = to_text(git(checkout, "log", "-1", "--no-show-signature", "--format=%s", commit, "--")).strip()
    return escape_surrogates(f"{commit[:10]} {subject[:72]}")


def _first_progress_line(ids: Sequence[str], graph: CommitGraph, good: str, lanes: int) -> str:
    what = readable_id(ids[0]) if len(ids) == 1 else f"{len(ids):,} tasks"
    commits = count(sum(map(bool, graph.parents)), "commit")
    bad = graph.commits[graph.bad][:10]
    where = f"in {commits} from {good[:10]} to {bad}" if good else f"backwards from {bad}, since no pass of it is known"
    return f"Bisecting {what} {where}" + (f", up to {lanes} commits at once" if lanes > 1 else "")


def _drop_worktree_errors(trials: Mapping[str, Trials], verdict: Verdict | None) -> None:
    """Drops the errors at the bad commit if the task's last verdict was another: the worktree then lacks something."""
    for own in trials.values():
        for kind in [each for each in own.failures if each.startswith(Verdict.ERROR)]:
            if verdict and verdict is not Verdict.ERROR:
                del own.failures[kind]
