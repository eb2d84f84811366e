"""What lists and pages show of a run. It is updated as the run goes, so that no request has to count results."""

import itertools
import json
import os
import shlex
import time

from msgspec import Struct

from covey.model.events import Event, RunPaused, RunUnpaused, TaskEnded, TasksAdded
from covey.model.request import RunRequest
from covey.model.result import Result, stands_for_children
from covey.model.text import escape_surrogates, to_text
from covey.model.verdict import Verdict
from covey.protocol.http import RunSummaryInfo
from covey.reports.text import shortened
from covey.store.run import Run, cached_count, notable_results, parent_counts, request_of
from covey.suite.ad_hoc import TASK_NAME

MAX_REDS = 50


class RedTask(Struct):
    """A failed task as a run's page lists it."""

    id: str
    verdict: Verdict
    reason: str


class RunSummary(Struct, tag="Tally"):
    """The API's summary of a run, with what its page shows besides. The catalogue stores it."""

    summary: RunSummaryInfo
    reds: list[RedTask] = []  # the first MAX_REDS
    since: float = 0.0  # when it would have started, had it never been interrupted

    def on_event(self, event: Event) -> None:
        """Updates the summary with one of the run's events."""
        summary = self.summary
        if type(event) is TaskEnded:
            result = event.result
            summary.counts[result.verdict] = summary.counts.get(result.verdict, 0) + 1
            summary.cached += result.cached
            if stands_for_children(result):
                summary.parents[result.verdict] = summary.parents.get(result.verdict, 0) + 1
            if len(self.reds) < MAX_REDS and _is_own_failure(result):
                self.reds.append(_red_task(result))
        elif isinstance(event, TasksAdded):
            summary.tasks += event.count
        elif isinstance(event, RunPaused | RunUnpaused):
            summary.paused = isinstance(event, RunPaused)


def summarize(run: Run) -> RunSummary:
    """Computes a run's summary from all of its rows."""
    summary = RunSummaryInfo(
        started=run.started,
        tasks=run.tasks,
        state=run.state,
        seconds=run.seconds,
        slots=run.slots,
        counts=dict(run.counts),
        cached=cached_count(run),
        parents=dict(parent_counts(run)),
    )
    summary.stop_reason = run.stop_reason
    summary.warnings = run.warnings
    summary.commit = run.commit
    summary.branch = run.branch
    summary.dirty = run.dirty
    summary.folder, summary.suite = _describe_suite(request_of(run))
    failures = itertools.islice(filter(_is_own_failure, notable_results(run)), MAX_REDS)
    return RunSummary(summary, [*map(_red_task, failures)], since=time.time() - (run.seconds or 0))


def _describe_suite(request: RunRequest) -> tuple[str, str]:
    """Returns the suite's folder, and a few words on what the run runs."""
    source = request.source
    folder = escape_surrogates(to_text(os.path.dirname(source.path) if source.kind == "file" else source.path))
    words = [f"{os.path.basename(folder)}:", request.scope()]
    if source.kind == "command":
        command = json.loads(source.document).get("tasks", {}).get(TASK_NAME, {}).get("run", "")
        words.append(shlex.join(map(str, command)) if isinstance(command, list) else str(command))
    return folder, shortened(escape_surrogates(" ".join(" ".join(words).split())).removesuffix(":"), 200)


def _is_own_failure(result: Result) -> bool:
    is_red = result.verdict.red and result.verdict not in (Verdict.CANCELLED, Verdict.BLOCKED)
    return is_red and not stands_for_children(result)


def _red_task(result: Result) -> RedTask:
    return RedTask(result.id, result.verdict, result.reason[:300])
