"""Writes the notification of a run's end, and sends it through Apprise."""

import io
import itertools
import logging
import os
import re

import apprise

from covey.model.errors import RunError
from covey.model.ids import readable_id, without_repeat
from covey.model.request import are_comparable
from covey.reports.detail import one_line
from covey.reports.diff import Diff, compare
from covey.reports.diff_sides import DiffSide
from covey.reports.new_failures import failures
from covey.reports.summary import FinalSummary
from covey.reports.text import PLAIN, commit_label, printable, shortened
from covey.server.job_protocol import Notify
from covey.server.stored import ServedRun
from covey.store.database import Database
from covey.store.run import Run, earlier_runs, request_of

_NEWLY_RED = ("newly-red", "added-red", "newly-crashing", "lost")
_MAX_LISTED = 10
_MENTION = re.compile(r"(?<=[@<])(?=\S)")


def notify(order: Notify) -> bool:
    """Sends the notification if the order's occasion applies, and returns whether it did. Raises RunError."""
    run = ServedRun(Database(os.fsdecode(order.store)), order.number, is_running=False, url=order.url, names={})
    previous = _baseline(run, set(order.known_runs))
    diff = compare(DiffSide(previous), DiffSide(run), _NEWLY_RED) if previous else None
    if order.occasion == "newly-red" and (diff or run).ok:
        return False
    name = f" {shortened(one_line(order.name), 80)}" if order.name else ""
    outcome = "passed" if run.ok else "failed" if run.state == "finished" else "ended early"
    title = _without_mentions(f"covey: run {run.number}{name} of {order.owner} {outcome}")
    body = "\n".join(map(_without_mentions, [*_lines(run, diff), f"{order.url}/runs/{run.number}"]))
    sender = apprise.Apprise(order.address)
    kind = apprise.NotifyType.SUCCESS if run.ok else apprise.NotifyType.FAILURE
    log = io.StringIO()
    logging.getLogger("apprise").addHandler(logging.StreamHandler(log))
    logging.disable(logging.INFO)  # Apprise gives the cause of a failure only as a warning
    if not sender.notify(body, title, kind, body_format=apprise.NotifyFormat.TEXT):
        raise RunError(shortened(log.getvalue().partition("\n")[0], 200) or "the service has refused it")
    return True


def _baseline(run: Run, known: set[int]) -> Run | None:
    """Returns the latest comparable, finished run among `known`, the runs that the destination was notified of."""
    request = request_of(run)
    for other in earlier_runs(run):
        if other.number in known and other.state == "finished":
            is_alike = other.name == run.name and are_comparable(request, request_of(other))
            if is_alike or other.number == request.failed_in:
                return other
    return None


def _lines(run: Run, diff: Diff | None) -> list[str]:
    lines = [line for line in FinalSummary(run, PLAIN).last_lines() if line.startswith(f"Run {run.number} ")]
    if run.commit:
        lines.append(f"Commit: {commit_label(run.commit, run.branch, run.dirty)}")
    new = failures(run, diff, are_new=True)
    if listed := list(itertools.islice(new, _MAX_LISTED)):
        lines.append(f"Newly red since {diff.before}:" if diff else "Red:")
        lines += [
            shortened(one_line(f"- {readable_id(without_repeat(each.id))}: {each.reason}"), 200) for each in listed
        ]
    if more := sum(1 for _ in new):
        lines.append(f"and {more:,} more")
    if diff and (diff.still_red or diff.fixed):
        lines.append(f"Still red: {diff.still_red:,}; fixed: {len(diff.fixed):,}")
    return lines


def _without_mentions(text: str) -> str:
    """Puts a zero-width space into what a chat service would take for a mention, such as @everyone or <!channel>."""
    return _MENTION.sub("\u200b", printable(text))
