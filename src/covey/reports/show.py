"""Everything about one task or case."""

import contextlib
import itertools
from collections.abc import Iterator

from covey.files.blobs import blob_path
from covey.model.result import CaseResult, Result, origin_of, record_of
from covey.model.text import duration, signal_name, size, to_bytes, to_text
from covey.reports.detail import WHOLE, detail, headline, one_line
from covey.reports.reproduce import command_text, reproduce_line
from covey.reports.text import DIM, Palette, colour_of, output_lines, printable
from covey.store.run import Run, earlier_runs, folder_of

_RECENT = 10


def show_task(run: Run, result: Result, paint: Palette) -> Iterator[str]:
    record = record_of(result)

    def fact(name: str, text: str) -> str:
        return paint(f"{name}: ", DIM) + text.replace("\n", "\n  ")

    yield headline(result, paint)
    yield fact("run", f"{run.number}" + (f", on {printable(result.worker)}" if result.worker else ""))
    yield fact("recent", _recent(run, result.id, paint))
    if record.task and record.attempts:
        yield fact("command", command_text(record.task.command))
        if result.cached:
            yield fact("cache", "hit; the figures and output are those of the attempt that ran")
        elif note := record.attempts[0].cache_note:
            yield fact("cache", printable(note))
        if result.device:
            yield fact("device", printable(result.device))
        if gpus := record.attempts[-1].gpus:
            yield fact("gpus", printable(gpus))
        if result.metrics:
            yield fact("metrics", printable(", ".join(f"{name} {value:.6g}" for name, value in result.metrics.items())))
        for attempt in record.attempts:
            ending = signal_name(attempt.signal) if attempt.signal else f"exit status {attempt.exit_status}"
            figures = [f"{duration(attempt.seconds)} wall", f"{duration(attempt.cpu_seconds)} CPU"]
            figures += [f"{size(attempt.peak_memory)} peak memory"] if attempt.peak_memory else []
            ran = attempt.signal or attempt.exit_status is not None
            text = ", ".join([attempt.verdict, ending, *figures] if ran else [attempt.verdict])
            text += f", on {printable(attempt.worker)}" if attempt.worker != result.worker else ""
            earlier = attempt is not record.attempts[-1]
            yield fact(f"attempt {attempt.number}", text + (f": {one_line(attempt.reason)}" if earlier else ""))
        for file in record.attempts[-1].files:
            if file.digest:
                path = to_text(blob_path(to_bytes(folder_of(run)), file.digest))
                where = "" if origin_of(result).download else f" as {path}"
                yield fact("kept", printable(f"{to_text(file.path)} ({size(file.size)}){where}"))
    yield from detail(result, WHOLE, paint)


def show_case(run: Run, result: Result, case: CaseResult, paint: Palette) -> Iterator[str]:
    yield headline(case, paint)
    if case.output:
        yield from (f"  {line}" for line in output_lines(case.output))
    yield paint("recent: ", DIM) + _recent(run, result.id, paint, case)
    yield paint("task: ", DIM) + headline(result, paint)
    yield paint("reproduce: ", DIM) + reproduce_line(result)


def _recent(run: Run, id: str, paint: Palette, case: CaseResult | None = None) -> str:
    """The latest first, each with its run's number."""
    found = []
    for other in itertools.chain([run], earlier_runs(run)):
        with contextlib.suppress(KeyError):
            result = other.result(id)
            verdict = {each.name: each.verdict for each in result.cases()}[case.name] if case else result.verdict
            found.append(f"{paint(verdict, colour_of(verdict))} ({other.number})")
        if len(found) == _RECENT:
            break
    return ", ".join(found)
