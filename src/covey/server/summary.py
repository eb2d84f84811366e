"""What lists and pages show of a run. It is updated as the run goes, so that no request has to count results."""

import itertools
import time

from msgspec import Struct

from covey.model.events import Event, RunPaused, RunUnpaused, TaskEnded, TasksAdded
from covey.model.result import Result, stands_for_children
from covey.model.verdict import Verdict
from covey.protocol.http import RunSummaryInfo
from covey.reports.view.heading import summary_of
from covey.store.run import Run, notable_results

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
    failures = itertools.islice(filter(_is_own_failure, notable_results(run)), MAX_REDS)
    return RunSummary(summary_of(run), [*map(_red_task, failures)], since=time.time() - (run.seconds or 0))


def _is_own_failure(result: Result) -> bool:
    is_red = result.verdict.red and result.verdict not in (Verdict.CANCELLED, Verdict.BLOCKED)
    return is_red and not stands_for_children(result)


def _red_task(result: Result) -> RedTask:
    return RedTask(result.id, result.verdict, result.reason[:300])
