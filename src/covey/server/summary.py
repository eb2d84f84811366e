"""What lists and pages say of a run, kept up as it goes so that no read has to count its results."""

import itertools
import json
import os
import shlex
import time

from msgspec import Struct

from covey.model.events import Event, RunPaused, RunUnpaused, TaskEnded, TasksAdded
from covey.model.request import RunRequest
from covey.model.result import Result
from covey.model.text import escape_surrogates, to_text
from covey.model.verdict import Verdict
from covey.protocol.http import Summary
from covey.reports.text import shortened
from covey.store.run import Run, cached_count, notable_results, request_of
from covey.suite.ad_hoc import TASK_NAME

MAX_REDS = 50


class Red(Struct):
    id: str
    verdict: Verdict
    reason: str


class RunSummary(Struct, tag="Tally"):
    summary: Summary
    reds: list[Red] = []
    """The first few."""
    since: float = 0.0
    """When it would have started, had it never been interrupted."""

    def note(self, event: Event) -> None:
        summary = self.summary
        if type(event) is TaskEnded:
            result = event.result
            summary.counts[result.verdict] = summary.counts.get(result.verdict, 0) + 1
            summary.cached += result.cached
            if len(self.reds) < MAX_REDS and _is_worth_a_look(result):
                self.reds.append(_red(result))
        elif isinstance(event, TasksAdded):
            summary.tasks += event.count
        elif isinstance(event, RunPaused | RunUnpaused):
            summary.paused = isinstance(event, RunPaused)


def tally_of(run: Run) -> RunSummary:
    """It reads all of the run's rows."""
    summary = Summary(run.started, run.tasks, run.state, run.seconds, run.slots, dict(run.counts), cached_count(run))
    summary.stop_reason = run.stop_reason
    summary.warnings = run.warnings
    summary.folder, summary.suite = _described(request_of(run))
    reds = map(_red, itertools.islice(filter(_is_worth_a_look, notable_results(run)), MAX_REDS))
    return RunSummary(summary, list(reds), time.time() - (run.seconds or 0))


def _described(request: RunRequest) -> tuple[str, str]:
    recipe = request.recipe
    folder = escape_surrogates(to_text(os.path.dirname(recipe.path) if recipe.kind == "file" else recipe.path))
    words = [f"{os.path.basename(folder)}:", request.scope()]
    if recipe.kind == "command":
        command = json.loads(recipe.document).get("tasks", {}).get(TASK_NAME, {}).get("run", "")
        words.append(shlex.join(map(str, command)) if isinstance(command, list) else str(command))
    return folder, shortened(escape_surrogates(" ".join(" ".join(words).split())).removesuffix(":"), 200)


def _is_worth_a_look(result: Result) -> bool:
    return result.verdict.red and result.verdict not in (Verdict.CANCELLED, Verdict.BLOCKED)


def _red(result: Result) -> Red:
    return Red(result.id, result.verdict, result.reason[:300])
