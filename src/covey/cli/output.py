"""The reports that `run` and `report` end with."""

import contextlib
import os
import shlex
import sys
from collections.abc import Sequence
from typing import TextIO

import covey
from covey.api.arguments import from_here, state_folder
from covey.model.errors import InputError, RunError
from covey.reports.screen import wants_colour
from covey.reports.summary import Summary
from covey.reports.target import STANDARD_OUTPUT, check_target, writing
from covey.reports.text import Palette, printable
from covey.store.run import Run, store_option


class Output:
    def __init__(self, quiet: bool, verbose: int, **files: Sequence[str]) -> None:
        if quiet and verbose:
            raise InputError("-q and -v contradict each other; give one")
        self.verbosity = -1 if quiet else verbose
        self._files = [(kind, path) for kind, paths in files.items() for path in dict.fromkeys(paths)]
        paths = [path for _, path in self._files]
        places = [os.path.realpath("/dev/stdout" if path == "-" else path) for path in paths]
        if len(set(places)) < len(places):
            raise InputError("two reports would go to the same file; give each its own")
        for kind, path in self._files:
            check_target(path, f"--{kind}")
        self.stream: TextIO = sys.stderr if {*STANDARD_OUTPUT} & {*paths} else sys.stdout
        self.paint = Palette(wants_colour(self.stream))

    def first_file_option(self) -> str | None:
        return next((f"--{kind}" for kind, _ in self._files), None)

    def clear_files(self) -> None:
        """If this run is killed, an earlier run's report must not pass for its own."""
        for _, path in self._files:
            if path not in STANDARD_OUTPUT and os.path.isfile(path):
                with writing(path):
                    pass

    def say(self, text: str) -> None:
        with contextlib.suppress(OSError):  # a reader that has left changes no verdict
            print(text, file=self.stream)

    def write_files(self, run: Run) -> None:
        """One report's failure keeps none of the others from being written."""
        failures = []
        for kind, path in self._files:
            try:
                getattr(covey, f"write_{kind}")(run, path)
            except RunError as error:
                failures.append(str(error))
        if failures:
            raise RunError("; ".join(dict.fromkeys(failures)))

    def finish(self, run: Run, spaced: bool, is_latest: bool = True) -> None:
        try:
            self.write_files(run)
        finally:
            self._sum_up(run, spaced, is_latest)

    def _sum_up(self, run: Run, spaced: bool, is_latest: bool) -> None:
        summary = Summary(run, self.paint)
        paragraphs = [] if self.verbosity < 0 else [*summary.paragraphs(_show_command(run, is_latest))]
        last_lines = [*(summary.notes() if self.verbosity < 0 else ()), *summary.last_lines()]
        lead = "\n" if spaced or (paragraphs and is_latest) else ""
        self.say(lead + "\n\n".join([*paragraphs, "\n".join(last_lines)]))


def _show_command(run: Run, is_latest: bool) -> str:
    option, place = store_option(run)
    words = ["covey", "show", *([] if is_latest and option == "--state" else ["--run", str(run.number)])]
    if place != os.path.abspath(state_folder(None)):
        words += [option, from_here(place)]
    return printable(shlex.join(words))
