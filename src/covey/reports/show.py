"""What `covey show` prints about one task or case."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator

from covey.files.blobs import blob_path
from covey.model.result import CaseResult, Result, origin_of, record_of
from covey.model.text import duration, signal_name, size, to_bytes, to_text
from covey.model.verdict import worse
from covey.reports.detail import WHOLE, detail, headline, one_line
from covey.reports.reproduce import command_text, reproduce_line
from covey.reports.text import DIM, Palette, colour_of, commit_label, metrics_text, output_lines, printable
from covey.store.run import Run, earlier_runs, folder_of, turns_of

_MAX_RECENT = 10
_CURVE_WIDTH = 40
_BARS = "▁▂▃▄▅▆▇█"


def show_task(run: Run, result: Result, paint: Palette) -> Iterator[str]:
    yield headline(result, paint)
    for name, text in _facts(run, result, paint):
        yield paint(f"{name}: ", DIM) + text.replace("\n", "\n  ")
    yield from detail(result, WHOLE, paint)


def _facts(run: Run, result: Result, paint: Palette) -> Iterator[tuple[str, str]]:
    """Yields the name and the text of each fact about a task."""
    record = record_of(result)
    yield "run", f"{run.number}" + (f", on {printable(result.worker)}" if result.worker else "")
    if run.commit:
        yield "commit", commit_label(run.commit, run.branch, run.dirty)
    if len(turns := turns_of(run, result.id)) > 1:
        yield "turns", paint.counts(Counter(turn.verdict for turn in turns))
    yield "recent", _recent(run, result.id, paint)
    yield from result_facts(result)
    for name, points in result.series().items():
        yield printable(name), _curve(points)
    files = record.attempts[-1].files if record.attempts else []
    for file in files:
        if file.digest:
            path = to_text(blob_path(to_bytes(folder_of(run)), file.digest))
            where = "" if origin_of(result).download else f" as {path}"
            yield "kept", printable(f"{to_text(file.path)} ({size(file.size)}){where}")


def result_facts(result: Result) -> Iterator[tuple[str, str]]:
    """Yields the name and the text of each fact about a task's attempts."""
    record = record_of(result)
    if not (record.task and record.attempts):
        return
    last = record.attempts[-1]
    if not record.task.is_group:
        yield "command", command_text(record.task.command)
    if result.cached:
        yield "cache", "hit; the figures and output are those of the attempt that ran"
    elif note := record.attempts[0].cache_note:
        yield "cache", printable(note)
    if result.device:
        yield "device", printable(result.device)
    if last.gpus:
        yield "gpus", printable(last.gpus)
    if result.metrics:
        yield "metrics", metrics_text(result.metrics)
    for attempt in record.attempts:
        parts: list[str] = [attempt.verdict]
        if attempt.signal or attempt.exit_status is not None:
            parts.append(signal_name(attempt.signal) if attempt.signal else f"exit status {attempt.exit_status}")
            parts += [f"{duration(attempt.seconds)} wall", f"{duration(attempt.cpu_seconds)} CPU"]
            if attempt.peak_memory:
                parts.append(f"{size(attempt.peak_memory)} peak memory")
        if attempt.is_continued:
            parts.append("from a checkpoint")
        if attempt.worker != result.worker:
            parts.append(f"on {printable(attempt.worker)}")
        reason = "" if attempt is last else f": {one_line(attempt.reason)}"
        yield f"attempt {attempt.number}", ", ".join(parts) + reason


def _curve(points: list[tuple[int, float]]) -> str:
    """Returns a metric's series as a row of bars, with its ends and extremes."""
    finite = [value for _, value in points if math.isfinite(value)] or [0.0]
    low = min(finite)
    high = max(finite)
    shown = [value for _, value in points[:: -math.ceil(len(points) / _CURVE_WIDTH)][::-1]]
    heights = ((value / 2 - low / 2) / (high / 2 - low / 2 or 1) for value in shown)  # halves cannot overflow
    bars = "".join(_BARS[round(height * (len(_BARS) - 1))] if math.isfinite(height) else "?" for height in heights)
    kept = f", of which {len(points)} are kept" if len(points) < points[-1][0] else ""
    ends = f"from {points[0][1]:.6g} to {points[-1][1]:.6g}, between {low:.6g} and {high:.6g}"
    ends += "" if len(finite) == len(points) else ", or not finite"
    return f"{bars} {ends}; {points[-1][0]:,} values{kept}"


def show_case(run: Run, result: Result, case: CaseResult, paint: Palette) -> Iterator[str]:
    yield headline(case, paint)
    if case.output:
        yield from (f"  {line}" for line in output_lines(case.output))
    yield paint("recent: ", DIM) + _recent(run, result.id, paint, case)
    yield paint("task: ", DIM) + headline(result, paint)
    yield paint("reproduce: ", DIM) + reproduce_line(result)


def _recent(run: Run, id: str, paint: Palette, case: CaseResult | None = None) -> str:
    """Returns the verdicts of a task or case in recent runs, the latest first, each with its run's number."""
    found = []
    for other in itertools.chain([run], earlier_runs(run)):
        turns = turns_of(other, id)
        verdicts = [turn.verdict for turn in turns]
        if case:
            verdicts = [each.verdict for turn in turns for each in turn.cases() if each.name == case.name]
        if verdicts:
            verdict = functools.reduce(worse, verdicts)
            share = f" {verdicts.count(verdict)} of {len(verdicts)}" if verdicts[1:] else ""
            cached = ", cached" if turns[0].cached else ""
            found.append(f"{paint(verdict, colour_of(verdict))}{share} ({other.number}{cached})")
        if len(found) == _MAX_RECENT:
            break
    return ", ".join(found)
