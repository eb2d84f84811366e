"""A run as one self-contained page. The data goes in as JSON, and the page's script sets it as text."""

import base64
import hashlib
import time
from importlib import resources

from msgspec import json

from covey.model.ids import readable_id, without_repeat
from covey.model.request import are_comparable
from covey.model.result import Result, processes_of, stands_for_tests
from covey.model.verdict import Verdict, worse
from covey.reports.detail import DetailLimits, detail, one_line
from covey.reports.diff import change_of
from covey.reports.target import Path, writing
from covey.reports.text import PLAIN, printable
from covey.store.run import Run, comparable_run, earlier_runs, matrix_of, recorded_verdicts, request_of

DETAIL_BUDGET = 20 << 20
_LIMITS = DetailLimits(diff=400, output=100, cases=50, case_output=20, line=1000)
_VERDICT_NUMBERS = {verdict: number for number, verdict in enumerate(Verdict)}
_NEW = -1  # in place of an earlier verdict's number: the previous run did not have the task
_UNKNOWN = -2


def write_html(run: Run, path: Path) -> None:
    """Writes what `--html` does. The path `-` is standard output."""
    page = resources.files("covey.reports").joinpath("page")
    style, script = (page.joinpath(name).read_bytes() for name in ("page.css", "page.js"))
    parts = {
        b"SCRIPT_HASH": base64.b64encode(hashlib.sha256(script).digest()),
        b"STYLE": style,
        b"SCRIPT": script,
        b"DATA": json.encode(_page_data(run)).replace(b"<", b"\\u003c"),
    }
    with writing(path) as file:
        pieces = page.joinpath("page.html").read_bytes().split(b"@@")
        file.writelines(parts[piece] if index % 2 else piece for index, piece in enumerate(pieces))


def _page_data(run: Run) -> dict[str, object]:
    """Returns all that `page/page.js` shows."""
    request = request_of(run)
    previous = _previous_run(run)
    before = _verdicts_by_id(previous) if previous else {}
    gone = dict(before)
    was_whole = previous is not None and previous.state == "finished"
    reasons: dict[str, int] = {}
    tasks: list[tuple[object, ...]] = []
    attempts = []
    details = {}
    budget = DETAIL_BUDGET
    metrics: dict[str, list[tuple[int, float]]] = {}
    for result in run.results():
        earlier = before.get(without_repeat(result.id), _NEW if was_whole else _UNKNOWN)
        gone.pop(without_repeat(result.id), None)
        if stands_for_tests(result):
            continue
        index = len(tasks)
        reason = reasons.setdefault(result.reason, len(reasons))
        verdict = _VERDICT_NUMBERS[result.verdict]
        id = printable(readable_id(result.id))
        tasks.append((id, verdict, reason, round(result.seconds, 4), earlier, int(result.cached)))
        for attempt in processes_of(result):
            times = round(attempt.started - run.started, 4), round(attempt.seconds, 4)
            attempts.append((index, attempt.slot, *times, _VERDICT_NUMBERS[attempt.verdict]))
        for name, value in result.metrics.items():
            metrics.setdefault(name, []).append((index, value))
        text = _detail(result) if budget > 0 else ""
        if text:
            details[index] = text
            budget -= len(text)
    same_selection = previous is not None and are_comparable(request_of(previous), request)
    return {
        "run": run.number,
        "state": run.state,
        "ok": run.ok,
        "started": time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(run.started)),
        "seconds": run.seconds,
        "selection": printable(request.scope()),
        "warnings": [*map(printable, run.warnings[:20])],
        "previous": previous and previous.number,
        "gone": [printable(readable_id(id)) for id in gone] if same_selection and run.state != "running" else [],
        "axes": list({axis: None for space in matrix_of(run).spaces.values() for axis in space.axes()}),
        "verdicts": [(verdict, verdict.red) for verdict in Verdict],
        "changes": [[change_of(before, after) for after in Verdict] for before in Verdict],
        "reasons": [*map(one_line, reasons)],
        "tasks": tasks,
        "attempts": attempts,
        "details": details,
        "metrics": metrics,
    }


def _previous_run(run: Run) -> Run | None:
    """Returns the last comparable run, or else the last of the same suite other than a run of what had failed."""
    if comparable := comparable_run(run, []):
        return comparable
    path = request_of(run).source.path
    for other in earlier_runs(run):
        request = request_of(other)
        if request.source.path == path and not request.failed_in:
            return other
    return None


def _verdicts_by_id(run: Run) -> dict[str, int]:
    """Returns the number of each task's verdict, and for a repeated one that of its worst turn."""
    verdicts: dict[str, Verdict] = {}
    for _, id, word in recorded_verdicts(run):
        id = without_repeat(id)
        verdicts[id] = worse(verdicts[id], Verdict(word)) if id in verdicts else Verdict(word)
    return {id: _VERDICT_NUMBERS[verdict] for id, verdict in verdicts.items()}


def _detail(result: Result) -> str:
    if result.verdict is Verdict.FLAKY and result.attempts > 1:  # a gang may recover within one
        result = result.attempt(result.attempts - 1)
    elif not (result.verdict.red or result.verdict in (Verdict.XFAIL, Verdict.QUARANTINED) or result.notes):
        return ""
    return "\n".join(detail(result, _LIMITS, PLAIN))
