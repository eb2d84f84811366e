"""What the top of a run's page shows, and its line in a list of runs."""

import json
import os
import shlex
from collections import Counter

from msgspec import Struct

from covey.model.request import RunRequest
from covey.model.text import escape_surrogates
from covey.model.verdict import Verdict
from covey.protocol.http import RunSummaryInfo
from covey.reports.text import commit_label, printable, shortened
from covey.store.run import Run, cached_count, parent_counts, request_of
from covey.suite.ad_hoc import TASK_NAME


class Heading(Struct):
    """A run's outcome and counts. As in the terminal, those leave out the tasks that only sum up their children."""

    number: int
    name: str
    outcome: str
    tone: str  # red, pass or mild
    counts: list[tuple[Verdict, int]]
    red: int
    tasks: int
    to_go: int
    cached: int
    started: float
    seconds: float | None
    commit: str
    suite: str
    stop_reason: str
    problem: str


def heading(number: int, name: str, summary: RunSummaryInfo) -> Heading:
    counts = Counter(summary.counts) - Counter(summary.parents)
    tasks = summary.tasks - sum(summary.parents.values())
    is_red = any(verdict.red and own for verdict, own in summary.counts.items())
    outcome: str = summary.state
    tone = "red"
    if summary.state == "running":
        outcome = "waiting" if summary.problem else "paused" if summary.paused else "running"
        tone = "red" if is_red else "mild"
    elif summary.state == "finished":
        outcome = "failed" if is_red else "passed"
        tone = "red" if is_red else "pass"
    return Heading(
        number=number,
        name=printable(name),
        outcome=outcome,
        tone=tone,
        counts=[(verdict, counts[verdict]) for verdict in Verdict if counts[verdict]],
        red=sum(own for verdict, own in counts.items() if verdict.red),
        tasks=tasks,
        to_go=max(0, tasks - counts.total()),
        cached=summary.cached,
        started=summary.started,
        seconds=summary.seconds,
        commit=commit_label(summary.commit, summary.branch, summary.dirty) if summary.commit else "",
        suite=printable(summary.suite),
        stop_reason=printable(summary.stop_reason),
        problem=printable(summary.problem),
    )


def summary_of(run: Run) -> RunSummaryInfo:
    """Counts a stored run's results."""
    request = request_of(run)
    return RunSummaryInfo(
        started=run.started,
        tasks=run.tasks,
        state=run.state,
        seconds=run.seconds,
        slots=run.slots,
        counts=dict(run.counts),
        cached=cached_count(run),
        stop_reason=run.stop_reason,
        warnings=run.warnings,
        folder=request.source.folder(),
        suite=_suite_in_words(request),
        parents=dict(parent_counts(run)),
        commit=run.commit,
        branch=run.branch,
        dirty=run.dirty,
    )


def _suite_in_words(request: RunRequest) -> str:
    source = request.source
    words = [f"{os.path.basename(source.folder())}:", request.scope()]
    if source.kind == "command":
        command = json.loads(source.document).get("tasks", {}).get(TASK_NAME, {}).get("run", "")
        words.append(shlex.join(map(str, command)) if isinstance(command, list) else str(command))
    return shortened(escape_surrogates(" ".join(" ".join(words).split())).removesuffix(":"), 200)
