"""Reads a task's cases, from its output or its results files."""

from typing import IO

from covey.judge import text
from covey.judge.evidence import Evidence
from covey.judge.report import NotWritten, Report, Scope, Unreadable
from covey.model.task import CaseSource
from covey.model.text import count


def read_cases(source: CaseSource, evidence: Evidence, report: Report) -> None:
    """Raises Unreadable, and leaves in `report` what came before the flaw."""
    try:
        if source.file is None:
            _read(source, evidence.output, report)
        else:
            _read_files(source, source.file, evidence, report)
    finally:
        report.finish()


def _read_files(source: CaseSource, place: bytes, evidence: Evidence, report: Report) -> None:
    stale = evidence.stale_results
    if not evidence.results:
        if stale:
            raise NotWritten(f"{evidence.label(stale[0])} is from before this attempt, which did not write it")
        wanted = evidence.label(place + b"/" + source.glob if source.glob else place)
        hint = "if it may have no cases, let it exit with a status that `exit` maps to skip"
        raise NotWritten(f"the task did not write {wanted}", hint)
    if stale:
        left_out = count(len(stale), "results file")
        report.notes.append(f"left out {left_out} from before this attempt, such as {evidence.label(stale[0])}")
    first_flaw = None
    for path in evidence.results:
        report.scope = Scope(file="" if path == place else evidence.label(path.removeprefix(place + b"/")))
        try:
            if (file := evidence.open_file(path)) is None:
                raise Unreadable(f"{evidence.label(path)} was removed before it was read")
            with file:
                _read(source, file, report)
        except Unreadable as flaw:  # the other files' cases are still worth showing
            first_flaw = first_flaw or flaw
    if first_flaw:
        raise first_flaw


def _read(source: CaseSource, stream: IO[bytes], report: Report) -> None:
    if source.format == "tap":
        from covey.judge.tap import read_tap

        read_tap(text.lines(stream), source, report)
    elif source.format == "junit":
        from covey.judge.junit import read_junit

        read_junit(stream, report, source.verdicts)
    else:
        from covey.judge.lines import read_lines

        read_lines(text.lines(stream), source, report)
