"""Reads a task's cases, from its output or its results files."""

import importlib
from types import ModuleType

from covey.judge import text
from covey.judge.evidence import Evidence
from covey.judge.formats import FORMATS
from covey.judge.report import NotWritten, Report, Scope, Unreadable
from covey.model.task import CaseSource
from covey.model.text import count


def read_cases(source: CaseSource, evidence: Evidence, report: Report) -> None:
    """Raises Unreadable, and leaves in `report` what came before the flaw."""
    try:
        if source.file is None:
            _reader_module(source).read_cases(evidence.output, source, report)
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
                _reader_module(source).read_cases(file, source, report)
        except Unreadable as flaw:  # the other files' cases are still worth showing
            first_flaw = first_flaw or flaw
    if first_flaw:
        raise first_flaw


def read_driver_output(source: CaseSource, evidence: Evidence, report: Report) -> None:
    """Amends the cases of results files by what the driver printed, if the format has a way to."""
    if report.cases and (amend := getattr(_reader_module(source), "read_driver_output", None)):
        amend(text.both_ends(evidence.output), report)


def _reader_module(source: CaseSource) -> ModuleType:
    if source.format not in FORMATS:
        raise Unreadable(f"this version of covey cannot read the results format {source.format!r}")
    return importlib.import_module(FORMATS[source.format].module)
