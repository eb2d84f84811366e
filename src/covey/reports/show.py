"""Everything about one task or case."""

from collections.abc import Iterator

from covey.model.ids import to_bytes, to_text
from covey.model.result import CaseResult, Result, record_of
from covey.model.units import duration, signal_name, size
from covey.reports.detail import WHOLE, detail, headline, one_line
from covey.reports.reproduce import command_text, reproduce_line
from covey.reports.text import DIM, Palette, output_lines, printable
from covey.runner.files import path_of
from covey.store.run import Run, folder_of


def show_task(run: Run, result: Result, paint: Palette) -> Iterator[str]:
    record = record_of(result)

    def fact(name: str, text: str) -> str:
        return paint(f"{name}: ", DIM) + text.replace("\n", "\n  ")

    yield headline(result, paint)
    yield fact("run", f"{run.number}" + (f", on {printable(result.worker)}" if result.worker else ""))
    if record.command and record.attempts:
        yield fact("command", command_text(record.command))
        for attempt in record.attempts:
            ending = signal_name(attempt.signal) if attempt.signal else f"exit status {attempt.exit_status}"
            figures = [f"{duration(attempt.seconds)} wall", f"{duration(attempt.cpu_seconds)} CPU"]
            figures += [f"{size(attempt.peak_memory)} peak memory"] if attempt.peak_memory else []
            ran = attempt.signal or attempt.exit_status is not None
            text = ", ".join([attempt.verdict, ending, *figures] if ran else [attempt.verdict])
            earlier = attempt is not record.attempts[-1]
            yield fact(f"attempt {attempt.number}", text + (f": {one_line(attempt.reason)}" if earlier else ""))
        for file in record.attempts[-1].files:
            if file.digest:
                where = to_text(path_of(to_bytes(folder_of(run)), file.digest))
                yield fact("kept", printable(f"{to_text(file.path)} ({size(file.size)}) as {where}"))
    yield from detail(result, WHOLE, paint)


def show_case(result: Result, case: CaseResult, paint: Palette) -> Iterator[str]:
    record = record_of(result)
    yield headline(case, paint)
    if case.output:
        yield from (f"  {line}" for line in output_lines(case.output))
    yield paint("task: ", DIM) + headline(result, paint)
    if record.command:
        yield paint("reproduce: ", DIM) + reproduce_line(record.command, record.attempts[-1])
