"""The JSON of the server's API. A later release may add fields, but keeps these."""

import re
from collections.abc import Collection
from typing import Annotated, Literal

from msgspec import Meta, Struct

from covey.model.device import DeviceStatus
from covey.model.errors import InputError, suggest
from covey.model.text import count, size
from covey.model.verdict import Verdict
from covey.model.worker import Inspection

API = "/api/v1"
DIGEST = "^[0-9a-f]{64}$"
LEASE_TIMEOUT = 30.0
"""The seconds after its last renewal at which a lease ends."""

Digest = Annotated[str, Meta(pattern=DIGEST, max_length=64, description="A SHA-256.")]
Name = Annotated[str, Meta(max_length=200)]
Description = Annotated[str, Meta(max_length=10_000)]
Priority = Annotated[
    int, Meta(ge=-1_000_000, le=1_000_000, description="Among its owner's runs, the highest goes first.")
]
Right = Literal["read", "full"]
Occasion = Literal["end", "newly-red"]


class ErrorBody(Struct, omit_defaults=True):
    """The body of an answer that reports an error."""

    error: str
    missing: list[str] = []  # the digests of the contents to upload before trying again


class ServerLimits(Struct):
    """What a server accepts."""

    upload_bytes: int = 2 << 30  # of one run's files together
    tasks: int = 2_000_000
    runs: int = 20  # unfinished ones, for each user
    rate: int = 300  # requests a second, for each user, after a burst of ten times as many


class ServerInfo(Struct):
    """What a server says of itself, and of the user who asks."""

    version: str
    user: str
    is_admin: bool
    limits: ServerLimits
    refusal: str = ""  # why this user may run nothing here
    destinations: list[str] = []  # the names that --notify accepts


class UploadParts(Struct, frozen=True):
    """An upload: the suite with its sources, the list of its tasks' files, and the names of the other files."""

    suite: Digest
    files: Digest
    names: Digest


class RunSubmission(Struct):
    """A request to start a run."""

    key: Annotated[str, Meta(min_length=8, max_length=100)]
    """A second submission with this key gets the first one's run."""
    parts: UploadParts
    name: Name = ""
    description: Description = ""
    priority: Priority = 0
    resume: int | None = None  # the number of the user's own run to resume
    notify: Annotated[list[Name], Meta(max_length=20)] = []  # destinations that the admin has configured
    notify_on: Occasion = "end"


class RunEdit(Struct, forbid_unknown_fields=True):
    """Changes to a run. A field that is null stays as it is."""

    name: Name | None = None
    description: Description | None = None
    priority: Priority | None = None


class RunSummaryInfo(Struct):
    """A run's state and counts."""

    started: float
    tasks: int
    state: Literal["running", "finished", "stopped", "died"] = "running"
    seconds: float | None = None
    slots: int = 0
    counts: dict[Verdict, int] = {}
    cached: int = 0
    paused: bool = False
    stop_reason: str = ""
    problem: str = ""  # why covey could not go on; while the run is running, what it waits for
    warnings: list[str] = []
    folder: str = ""  # the suite's folder, on the host that submitted it
    suite: str = ""  # a few words on what it runs
    parents: dict[Verdict, int] = {}  # those of `counts` that only sum up their children
    commit: str = ""
    branch: str = ""
    dirty: bool = False


class Notification(Struct, frozen=True):
    """The state of a run's message to one destination."""

    destination: str
    state: Literal["waiting", "retrying", "sent", "not needed", "failed"]
    attempts: int = 0
    problem: str = ""  # that of the last attempt

    def in_words(self) -> str:
        cause = f" after {count(self.attempts, 'attempt')}: {self.problem}" if self.problem else ""
        return f"notifying {self.destination}: {self.state}{cause}"


class RunInfo(Struct):
    """A run, as the server lists it."""

    number: int
    owner: str
    name: str
    description: str
    priority: int
    right: Literal["read", "full", "owner", "admin"]  # what the caller may do
    summary: RunSummaryInfo
    notifications: list[Notification] = []


class ResultRow(Struct):
    """One task's result."""

    position: int
    id: str
    verdict: str
    reason: str = ""
    task: bytes = b""
    """This and `attempts` are for covey's own client. Other programs read the run's JSON report."""
    attempts: bytes = b""


class ResultPage(Struct):
    """A page of a run's results."""

    rows: list[ResultRow]
    after: int | None  # the `after` parameter for the next page; None on the last page


class ControlArguments(Struct, forbid_unknown_fields=True):
    """The arguments of a pause, an unpause or a stop."""

    match: Annotated[list[Annotated[str, Meta(max_length=2000)]], Meta(max_length=1000)] = []
    at_once: bool = False
    reason: Name = ""


class ShareGrant(Struct, forbid_unknown_fields=True):
    """The right that a user is given to a run."""

    right: Right


class GroupReservation(Struct, forbid_unknown_fields=True):
    """A group of workers that is kept for some users."""

    group: Name
    users: Annotated[list[Name], Meta(min_length=1, max_length=1000)]


class RemovalInfo(Struct):
    """What removing a run has freed. It is deferred while another run goes on."""

    freed_bytes: int
    deferred: bool


class WorkerList(Struct):
    """A server's workers and their devices."""

    workers: list[Inspection]
    devices: list[DeviceStatus]


class DeviceQuery(Struct):
    """The devices that a client asks about."""

    declared: bytes = b""  # a suite's own, as covey's client packs them
    keys: Annotated[list[Name], Meta(max_length=20)] = []  # the keys to discover; for a lease, the one key or name


class LeaseInfo(Struct):
    """The state of a device's lease."""

    id: str = ""
    state: Literal["coming", "queued", "held", "refused", "over"] = "coming"
    device: str = ""
    worker: str = ""
    note: str = ""
    fields: dict[str, str] = {}


def too_many_tasks(tasks: int, limits: ServerLimits) -> str:
    advice = "narrow it with -s or --shard"
    return f"the server takes runs of up to {limits.tasks:,} tasks, and this has {tasks:,}; {advice}"


def too_large(total: int, limits: ServerLimits) -> str:
    return f"the server takes up to {size(limits.upload_bytes)} of files for a run, not {size(total)}; narrow `inputs`"


def no_destination(name: str, known: Collection[str]) -> str:
    advice = suggest(name, known) if known else "its admin has configured none"
    return f"--notify {name}: the server has no such destination; {advice}"


def checked_name(user: str) -> str:
    if not re.fullmatch(r"\w[\w.@-]{0,63}", user, re.ASCII):
        raise InputError(f"{user!r} is no user's name; one has up to 64 of A-Z, a-z, 0-9 and _ . @ -")
    return user
