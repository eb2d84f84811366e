"""A run as one self-contained page. The data goes in as JSON, and the page's script sets it as text."""

import base64
import hashlib
import time
from importlib import resources

from msgspec import json

from covey.model.result import Result, processes_of
from covey.model.verdict import Verdict
from covey.reports.detail import Limits, detail, one_line
from covey.reports.diff import change_of
from covey.reports.target import Path, writing
from covey.reports.text import PLAIN, printable
from covey.store.run import Run, earlier_runs, matrix_of, recorded_verdicts, request_of

DETAIL_BUDGET = 20 << 20
_LIMITS = Limits(diff=400, output=100, cases=50, case_output=20, line=1000)
_NUMBERS = {verdict: number for number, verdict in enumerate(Verdict)}
_NEW = -1
_UNKNOWN = -2


def write_html(run: Run, path: Path) -> None:
    """Writes what `--html` does. The path `-` is standard output."""
    page = resources.files("covey.reports").joinpath("page")
    style, script = (page.joinpath(name).read_bytes() for name in ("page.css", "page.js"))
    parts = {
        b"SCRIPT_HASH": base64.b64encode(hashlib.sha256(script).digest()),
        b"STYLE": style,
        b"SCRIPT": script,
        b"DATA": json.encode(_data(run)).replace(b"<", b"\\u003c"),
    }
    with writing(path) as file:
        pieces = page.joinpath("page.html").read_bytes().split(b"@@")
        file.writelines(parts[piece] if index % 2 else piece for index, piece in enumerate(pieces))


def _data(run: Run) -> dict[str, object]:
    request = request_of(run)
    requests = ((other, request_of(other)) for other in earlier_runs(run))
    previous = next(
        (other for other, its in requests if its.recipe.path == request.recipe.path and not its.failed_in), None
    )
    before = {id: _NUMBERS[Verdict(word)] for _, id, word in recorded_verdicts(previous)} if previous else {}
    was_whole = previous is not None and previous.state == "finished"
    reasons: dict[str, int] = {}
    tasks = []
    attempts = []
    details = {}
    budget = DETAIL_BUDGET
    metrics: dict[str, list[tuple[int, float]]] = {}
    for index, result in enumerate(run.results()):
        reason = reasons.setdefault(result.reason, len(reasons))
        earlier = before.pop(result.id, _NEW if was_whole else _UNKNOWN)
        row = (
            printable(result.id),
            _NUMBERS[result.verdict],
            reason,
            round(result.seconds, 4),
            earlier,
            int(result.cached),
        )
        tasks.append(row)
        for attempt in processes_of(result):
            times = round(attempt.started - run.started, 4), round(attempt.seconds, 4)
            attempts.append((index, attempt.slot, *times, _NUMBERS[attempt.verdict]))
        for name, value in result.metrics.items():
            metrics.setdefault(name, []).append((index, value))
        if budget > 0 and (text := _detail(result)):
            details[index] = text
            budget -= len(text)
    same_selection = previous is not None and request_of(previous).scope() == request.scope()
    return {
        "run": run.number,
        "state": run.state,
        "ok": run.ok,
        "started": time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(run.started)),
        "seconds": run.seconds,
        "selection": printable(request.scope()),
        "warnings": [*map(printable, run.warnings[:20])],
        "previous": previous and previous.number,
        "gone": [*map(printable, before)] if same_selection and run.state != "running" else [],
        "axes": list({axis: None for space in matrix_of(run).spaces.values() for axis in space.axes()}),
        "verdicts": [(verdict, verdict.red) for verdict in Verdict],
        "changes": [[change_of(before, after) for after in Verdict] for before in Verdict],
        "reasons": [*map(one_line, reasons)],
        "tasks": tasks,
        "attempts": attempts,
        "details": details,
        "metrics": metrics,
    }


def _detail(result: Result) -> str:
    if result.verdict is Verdict.FLAKY and result.attempts > 1:  # a gang may recover within one
        result = result.attempt(result.attempts - 1)
    elif not (result.verdict.red or result.verdict is Verdict.XFAIL or result.notes):
        return ""
    return "\n".join(detail(result, _LIMITS, PLAIN))
