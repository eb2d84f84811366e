"""Empties the old report files of a command that fails, so that CI cannot take them for the new ones.

It reads the arguments itself, since the failure may be that click cannot.
"""

import contextlib
import itertools
import os
import stat

from covey.files.report_files import holds_a_report

REPORT_KINDS = ("junit", "json", "html", "trace", "markdown", "csv")
_OPTIONS = [f"--{kind}" for kind in REPORT_KINDS]
_COMMANDS = ("run", "report", "watch", "merge", "diff")


class StaleReportGuard:
    """The files that a command line names as its reports, as they were before it ran."""

    def __init__(self, arguments: list[str]) -> None:
        self._stamps = {path: _stamp(path) for path in _named_reports(arguments)}

    def empty(self) -> None:
        """Empties each file that is unchanged and holds a report. Any other file was named by mistake."""
        for path, stamp in self._stamps.items():
            with contextlib.suppress(OSError):
                if stamp and stamp == _stamp(path) and holds_a_report(path):
                    os.truncate(path, 0)


def _named_reports(arguments: list[str]) -> list[str]:
    """Returns the paths after the report options, without those that stand for streams."""
    words = list(itertools.takewhile(lambda word: word != "--", arguments))
    commands = [word for word in words if not word.startswith("-")]
    is_misplaced = bool(words) and words[0].startswith("-")  # options before the command hide which word it is
    candidates = commands if is_misplaced else commands[:1]
    if not any(word in _COMMANDS for word in candidates):
        return []
    paths: list[str] = []
    others = [os.environ.get("GITHUB_STEP_SUMMARY", "")]  # what the command may read, or adds to
    for before, word in itertools.pairwise(["", *words]):
        option, _, value = word.partition("=") if word.startswith("--") else (before, "", word)
        (paths if option in _OPTIONS else others).append(value)
    spared = {os.path.realpath(path) for path in others if path}
    paths = [path for path in paths if path and os.path.realpath(path) not in spared]
    return [path for path in paths if path != "-" and not path.startswith(("/dev/std", "/dev/fd/", "/proc/"))]


def _stamp(path: str) -> tuple[int, int, int] | None:
    """Returns the inode, size and modification time of a plain file, and None for anything else."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return (status.st_ino, status.st_size, status.st_mtime_ns) if stat.S_ISREG(status.st_mode) else None
