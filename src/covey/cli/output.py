"""The reports that `run`, `watch`, `report` and `merge` end with."""

from __future__ import annotations

import contextlib
import os
import shlex
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TextIO

import covey
from covey.api.arguments import Store, from_here, run_or_file, state_folder
from covey.cli.stale_reports import REPORT_KINDS
from covey.model.errors import InputError, RunError
from covey.reports.summary import FinalSummary
from covey.reports.target import STANDARD_OUTPUT, check_target, is_appended_to, writing
from covey.reports.text import Palette, printable, wants_colour
from covey.store.run import Run, store_option

if TYPE_CHECKING:
    from covey.reports.diff import Diff
    from covey.reports.diff_sides import DiffSide


class ReportOutput:
    """Where a command's reports go: the summary to a stream, and the others to files."""

    def __init__(self, options: dict[str, Any]) -> None:
        """Pops and checks the report options (those that `options.reports` declares) from a command's options."""
        quiet = options.pop("quiet")
        verbose = options.pop("verbose")
        if quiet and verbose:
            raise InputError("-q and -v contradict each other; give one")
        self.verbosity: int = -1 if quiet else verbose
        self._files = [(kind, path) for kind in REPORT_KINDS for path in dict.fromkeys(options.pop(kind))]
        self._baseline_name: str | None = options.pop("baseline")
        self._fail_on: Sequence[str] = options.pop("fail_on")
        self._baseline: DiffSide | None = None
        paths = [path for _, path in self._files]
        real_paths = [os.path.realpath("/dev/stdout" if path == "-" else path) for path in paths]
        if len(set(real_paths)) < len(real_paths):
            raise InputError("two reports would go to the same file; give each its own")
        for option in filter(None, (self._baseline_name, options.get("timings"), *options.get("files", ()))):
            if os.path.realpath(option) in real_paths:
                raise InputError(f"a report would overwrite {option}, which this command reads; give it another name")
        for kind, path in self._files:
            check_target(path, f"--{kind}")
            if path in STANDARD_OUTPUT and sys.__stdout__ is None:
                raise InputError(f"--{kind} {path}: standard output is closed; name a file")
        self.stream: TextIO = sys.stderr if any(path in STANDARD_OUTPUT for path in paths) else sys.stdout
        self.paint = Palette(wants_colour(self.stream))

    def load_baseline(self, state: Store, judged: Run | None = None) -> None:
        """Reads the baseline before a new run could remove it. `judged` is the run to report on, if that exists."""
        if self._baseline_name is None:
            if self._fail_on:
                raise InputError("--fail-on chooses among the changes from a baseline; add --baseline FILE")
            return
        from covey.reports.diff import checked_problems
        from covey.reports.diff_sides import DiffSide
        from covey.reports.json_reading import is_empty_file

        self._fail_on = list(checked_problems(self._fail_on or None))
        source = run_or_file(self._baseline_name, state, is_baseline=True, judged=judged)
        if judged and isinstance(source, Run) and source.number == judged.number:
            raise InputError(f"--baseline {self._baseline_name} is the run that is to be judged; name an earlier one")
        if is_empty_file(source):
            print(printable(f"warning: the baseline {source} is empty, so any red task fails"), file=sys.stderr)
        else:
            self._baseline = DiffSide(source)
            self._baseline.load()

    def first_option(self) -> str | None:
        """Returns one of the options that need the run's end, if any is given."""
        return next((f"--{kind}" for kind, _ in self._files), "--baseline" if self._baseline_name else None)

    def clear_files(self) -> None:
        """Empties the files, so that an earlier report cannot pass for this run's if it is killed."""
        for _, path in self._files:
            if path not in STANDARD_OUTPUT and os.path.isfile(path) and not is_appended_to(path):
                with writing(path):
                    pass

    def show(self, text: str) -> None:
        with contextlib.suppress(OSError):  # a reader that has left changes no verdict
            print(text, file=self.stream)

    def finish(self, run: Run, follows_output: bool = False, is_latest: bool = True, has_summary: bool = True) -> int:
        """Writes the files, and shows the summary even if that fails. Returns the exit status."""
        gate = None
        if self._baseline:
            from covey.reports.diff import compare
            from covey.reports.diff_sides import DiffSide

            gate = compare(self._baseline, DiffSide(run), self._fail_on)
        try:
            self._write_files(run, gate)
        finally:
            if has_summary:
                self._annotate(run, gate)
                self._show_summary(run, follows_output, is_latest)
            if gate:
                from covey.reports.diff_text import diff_lines

                self.show("\n".join(["", *diff_lines(gate, self.paint, everything=self.verbosity > 0)]))
        return 0 if (gate or run).ok else 1

    def _write_files(self, run: Run, gate: Diff | None) -> None:
        """Writes each report. One that fails does not keep the others from being written."""
        failures = []
        for kind, path in self._files:
            try:
                if kind == "markdown":
                    from covey.reports.markdown import write_summary

                    write_summary(run, path, gate)
                elif kind == "html":
                    from covey.reports.html import write_page

                    write_page(run, path, gate)
                else:
                    getattr(covey, f"write_{kind}")(run, path)
            except RunError as error:
                failures.append(str(error))
        if failures:
            raise RunError("; ".join(dict.fromkeys(failures)))

    def _annotate(self, run: Run, gate: Diff | None) -> None:
        if os.environ.get("GITHUB_ACTIONS") == "true" and not run.ok:
            from covey.reports.github import annotations

            with contextlib.suppress(OSError):  # as bytes, which pass the stream's filter of workflow commands
                self.stream.flush()
                self.stream.buffer.write("".join(f"{line}\n" for line in annotations(run, gate)).encode())

    def _show_summary(self, run: Run, follows_output: bool, is_latest: bool) -> None:
        summary = FinalSummary(run, self.paint)
        is_quiet = self.verbosity < 0
        paragraphs = [] if is_quiet else list(summary.paragraphs(_show_command(run, is_latest)))
        notes = list(summary.notes()) if is_quiet else []
        gap = "\n" if follows_output or (paragraphs and is_latest) else ""
        self.show(gap + "\n\n".join([*paragraphs, "\n".join([*notes, *summary.last_lines()])]))


def _show_command(run: Run, is_latest: bool) -> str:
    """Returns the `covey show` command, without an id, that finds this run."""
    option, place = store_option(run)
    words = ["covey", "show"]
    if not is_latest or option != "--state":
        words += ["--run", str(run.number)]
    if place != os.path.abspath(state_folder(None)):
        words += [option, from_here(place)]
    return printable(shlex.join(words))
