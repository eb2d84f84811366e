"""The requests that another process may send to a live run, and the replies."""

from typing import Literal

from msgspec import Struct, field

DEFAULT_STOP_REASON = "stopped by `covey stop`"


class ControlRequest(Struct):
    """A request from `covey pause`, `unpause`, `stop` or `status`."""

    action: Literal["pause", "unpause", "stop", "status"]
    patterns: list[str] = []
    at_once: bool = False
    most: int = 0
    """How many tasks the reply may list."""
    reason: str = DEFAULT_STOP_REASON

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
