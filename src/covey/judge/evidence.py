"""What the judge is given, and what it gives back."""

from collections.abc import Callable
from typing import IO

from msgspec import Struct

from covey.judge.diagnosis import Diagnosis
from covey.model.attempt import Case, ComparedFile, Phase, Series
from covey.model.command import Command
from covey.model.text import to_text
from covey.model.verdict import Verdict


class ProcessExit(Struct):
    """How the task's first process ended."""

    exit_status: int | None
    signal: int | None
    shell: bool
    """Whether it was a shell, which reports its command's death by signal N as the status 128+N."""
    interrupted: "CheckFinding | None" = None
    """Why covey ended it, if it did. This outranks every other finding."""
    has_several_steps: bool = False
    """Whether it is a script that `sh -e` may have left before its end."""
    reported: "CheckFinding | None" = None
    """The verdict of the test's own runner, which stands in for that of the status."""

    @property
    def status(self) -> int:
        """The exit status as a shell would report it, with 128+N for the signal N."""
        return 128 + self.signal if self.signal else self.exit_status or 0


class JudgeInput(Struct):
    """The output and the files by which an attempt is judged."""

    output: IO[bytes]
    """The whole of the stream that is judged."""
    open_file: Callable[[bytes], IO[bytes] | None]
    """Opens a file, or returns None if there is no such file."""
    label: Callable[[bytes], str]
    """Returns a path as messages name it."""
    folders: list[tuple[bytes, bytes]] = []
    """Paths that differ for each attempt, and what they read as."""
    results: list[bytes] = []
    """The results files that this attempt wrote."""
    stale_results: list[bytes] = []
    """The results files that were there before this attempt."""
    errors: IO[bytes] | None = None
    """Standard error, which may be `output` itself. It is whole if the task has metrics or rules on cases."""
    metrics_file: bytes | None = None
    rewritten: list[bytes] = []
    """The expected files that changed while the task ran."""
    command: Command | None = None
    """The command that ran. Its options may show that a driver stops at its first failure."""

    def streams(self) -> list[IO[bytes]]:
        """Returns standard error, if it is apart, and the output."""
        return [self.errors, self.output] if self.errors and self.errors is not self.output else [self.output]

    def without_folders(self, text: str) -> str:
        """Returns the text with a placeholder for each path that differs between attempts."""
        for path, placeholder in self.folders:
            text = text.replace(to_text(path), to_text(placeholder))
        return text


class CheckFinding(Struct):
    """What one check says: that of the exit status, the output, the cases or the metrics."""

    verdict: Verdict
    reason: str = ""
    diff: bytes = b""
    compared: ComparedFile | None = None
    kind: str = ""
    """The kind of failure, from `model/failure.py`."""
    is_of_status: bool = False
    """Whether it is about a bad exit status, to which a diagnosis from the output may be added."""
    diagnosis: Diagnosis | None = None
    missing_expected: str = ""
    """The expected file that does not exist, if the task passes because it printed nothing."""


class Judgement(CheckFinding):
    """The verdict of an attempt: all its findings together."""

    cases: list[Case] = []
    matched_rules: list[str] = []
    metrics: dict[str, float] = {}
    phases: list[Phase] = []
    series: Series = {}
    notes: list[str] = []
