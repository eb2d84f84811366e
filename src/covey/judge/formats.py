"""The table of result formats. To add a format, write a module that reads it, and add a line to FORMATS.

Such a module has `read_cases(stream, source, report)`, which adds the cases of one stream or file to a `CaseReport`.
It may have `read_driver_output(output, report)` too, which amends the cases of results files by what a driver that
exited badly has printed. The module is imported on first use.
"""

from msgspec import Struct


class ResultFormat(Struct, frozen=True):
    """One way in which a task may report its cases."""

    module: str
    folder_glob: bytes
    """Which files are read if `results.file` is a folder."""
    verdict_words: tuple[str, ...] | None
    """The words that `results.verdicts` may give another verdict; None if the user chooses the words."""
    has_pattern: bool = False
    """Whether it takes `results.pattern` and `results.ignore`."""


FORMATS = {
    "tap": ResultFormat("covey.judge.tap", b"**/*.tap", verdict_words=("xpass",)),
    "junit": ResultFormat("covey.judge.junit", b"**/*.xml", verdict_words=("failure", "error", "skipped")),
    "lines": ResultFormat("covey.judge.lines", b"**/*", verdict_words=None, has_pattern=True),
}
