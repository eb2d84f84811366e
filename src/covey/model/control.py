"""The requests that another process may send to a live run, and the replies."""

from typing import Literal

from msgspec import Struct, field

DEFAULT_STOP_REASON = "stopped by `covey stop`"
FIRST_TAIL_BYTES = 1 << 14
"""How much `covey tail` shows of what each stream had before it began."""
SERIES_BYTES = 1 << 19
"""How much of the end of each stream, and of {metrics}, is searched for a running task's series."""


class OutputPosition(Struct, frozen=True):
    """How many bytes an attempt had written at some moment."""

    started_ms: int
    """When it started by its worker's clock, which tells it from the task's other attempts."""
    stdout: int
    stderr: int


class LiveOutput(Struct, frozen=True):
    """A part of a running task's output, which ends at `position`."""

    position: OutputPosition
    attempt: int
    stdout: bytes
    stderr: bytes


class LiveSeries(Struct, frozen=True):
    """The values that a running task has reported for each metric. One that is not finite is None."""

    points: dict[str, list[tuple[int, float | None]]]
    is_cut: bool
    """Whether earlier values may be missing; see SERIES_BYTES."""


class ControlRequest(Struct):
    """A request from `covey pause`, `unpause`, `stop`, `status` or `tail`."""

    action: Literal["pause", "unpause", "stop", "status", "tail"]
    patterns: list[str] = []
    at_once: bool = False
    most: int = 0
    """How many tasks the reply may list."""
    reason: str = DEFAULT_STOP_REASON
    wants_progress: bool = False
    """Whether the running tasks' slots are to be asked for their last lines and metrics."""
    since: OutputPosition | None = None
    """For `tail`: what the sender has seen, if anything."""
    rank: int = 0
    wants_series: bool = False

    @property
    def only_reads(self) -> bool:
        return self.action in ("status", "tail")

    @property
    def pauses_run(self) -> bool:
        return self.action == "pause" and not self.patterns


class TaskStatus(Struct, frozen=True):
    """The state of one unfinished task."""

    id: str
    state: str
    """running, paused, stopping or waiting."""
    why: str = ""
    seconds: float | None = None
    """The time since it started, if it has."""
    worker: str | None = None
    last_line: str = ""
    metrics: dict[str, float | None] = {}
    """The latest values of a running task. One that is not finite is None."""
    output: LiveOutput | None = None
    """Only `covey tail` gets this."""
    series: LiveSeries | None = None
    """Only a task's page gets this."""


class Status(Struct, frozen=True):
    """The state of a live run."""

    run: int
    paused: bool = False
    tasks: list[TaskStatus] = []
    """The tasks without a result, the running ones first."""
    unfinished: int = 0
    """How many such tasks were asked about; `tasks` may list fewer."""


class ControlReply(Struct):
    """A run's reply to a ControlRequest."""

    status: Status
    error: str = field(default="", name="mistake")
