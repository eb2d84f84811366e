"""The reports that `run`, `watch` and `report` end with."""

import contextlib
import os
import shlex
import sys
from collections.abc import Sequence
from typing import TextIO

import covey
from covey.api.arguments import from_here, state_folder
from covey.model.errors import InputError, RunError
from covey.reports.summary import FinalSummary
from covey.reports.target import STANDARD_OUTPUT, check_target, writing
from covey.reports.text import Palette, printable, wants_colour
from covey.store.run import Run, store_option


class ReportOutput:
    """Where a command's reports go, as `options.reports` asks: the summary to a stream, and the others to files."""

    def __init__(self, quiet: bool, verbose: int, **files: Sequence[str]) -> None:
        if quiet and verbose:
            raise InputError("-q and -v contradict each other; give one")
        self.verbosity = -1 if quiet else verbose
        self._files = [(kind, path) for kind, paths in files.items() for path in dict.fromkeys(paths)]
        paths = [path for _, path in self._files]
        real_paths = [os.path.realpath("/dev/stdout" if path == "-" else path) for path in paths]
        if len(set(real_paths)) < len(real_paths):
            raise InputError("two reports would go to the same file; give each its own")
        for kind, path in self._files:
            check_target(path, f"--{kind}")
            if path in STANDARD_OUTPUT and sys.__stdout__ is None:
                raise InputError(f"--{kind} {path}: standard output is closed; name a file")
        self.stream: TextIO = sys.stderr if any(path in STANDARD_OUTPUT for path in paths) else sys.stdout
        self.paint = Palette(wants_colour(self.stream))

    def first_file_option(self) -> str | None:
        return next((f"--{kind}" for kind, _ in self._files), None)

    def clear_files(self) -> None:
        """Empties the files, so that an earlier report cannot pass for this run's if it is killed."""
        for _, path in self._files:
            if path not in STANDARD_OUTPUT and os.path.isfile(path):
                with writing(path):
                    pass

    def show(self, text: str) -> None:
        with contextlib.suppress(OSError):  # a reader that has left changes no verdict
            print(text, file=self.stream)

    def write_files(self, run: Run) -> None:
        """Writes each report with `covey.write_KIND`. One that fails does not keep the others from being written."""
        failures = []
        for kind, path in self._files:
            try:
                getattr(covey, f"write_{kind}")(run, path)
            except RunError as error:
                failures.append(str(error))
        if failures:
            raise RunError("; ".join(dict.fromkeys(failures)))

    def finish(self, run: Run, follows_output: bool, is_latest: bool = True) -> None:
        """Writes the files, and shows the summary even if that fails."""
        try:
            self.write_files(run)
        finally:
            self._show_summary(run, follows_output, is_latest)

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
