"""What the judge is given, and what it gives back."""

from collections.abc import Callable
from typing import IO

from msgspec import Struct

from covey.model.attempt import Case, Compared, Phase
from covey.model.verdict import Verdict


class Ending(Struct):
    """How the task's first process ended."""

    exit_status: int | None
    signal: int | None
    shell: bool
    """A shell reports its command's death by signal N as the status 128+N."""
    interrupted: "Finding | None" = None
    """Set if covey ended it; this outranks all else."""


class Evidence(Struct):
    output: IO[bytes]
    """The whole of the stream that is judged."""
    open_file: Callable[[bytes], IO[bytes] | None]
    """None if there is no such file."""
    label: Callable[[bytes], str]
    """A path as messages name it."""
    folders: list[tuple[bytes, bytes]] = []
    """Paths that differ for each attempt, and what they read as."""
    results_stale: bool = False
    errors: IO[bytes] | None = None
    """The whole of standard error, if metrics are looked for in it."""
    metrics_file: bytes | None = None


class Finding(Struct):
    verdict: Verdict
    reason: str = ""
    diff: bytes = b""
    compared: Compared | None = None


class Judgement(Finding):
    cases: list[Case] = []
    matched_rules: list[str] = []
    metrics: dict[str, float] = {}
    phases: list[Phase] = []
    note: str = ""
