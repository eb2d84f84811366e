"""What another process may ask of a run, and what it hears back."""

from typing import Literal

from msgspec import Struct


class Question(Struct):
    action: Literal["pause", "unpause", "stop", "status"]
    patterns: list[str] = []
    at_once: bool = False
    most: int = 0
    reason: str = "stopped by `covey stop`"


class TaskStatus(Struct, frozen=True):
    id: str
    state: str
    """running, paused, stopping or waiting."""
    why: str = ""
    seconds: float | None = None
    """Since it started, if it has."""
    worker: str | None = None


class Status(Struct, frozen=True):
    run: int
    paused: bool = False
    tasks: list[TaskStatus] = []
    """Those without a result, the running ones first."""
    unfinished: int = 0
    """How many were meant; `tasks` may have fewer."""


class Answer(Struct):
    status: Status
    mistake: str = ""
