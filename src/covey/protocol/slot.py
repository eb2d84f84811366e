"""What a slot is told and what it answers, and the socket that carries both."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from covey.model.attempt import Attempt, Contents, FileEntry
from covey.model.task import HostDependencies, Task

SLOT_REQUEST = b"+"
"""Goes to the keeper with a socket, which becomes the new slot's line to the coordinator."""
SLOT_REQUEST_WITH_RECEIPT = b"?"
"""The same, but the keeper sends the byte back once it has the socket."""


class SlotConfig(Struct):
    """What a slot needs to know before its first task."""

    worker: str
    environment: dict[bytes, bytes]
    start_folder: bytes
    """Where the environment's PWD is true."""
    users_folder: bytes
    """What paths in messages are relative to."""
    scratch_prefix: bytes
    """How the path of each folder that this run makes for its tasks begins."""
    state: bytes
    """Where files are kept by hash."""
    spool: bytes
    shared: bytes
    run_folder: bytes
    """Private to this run, and gone after it."""
    patience: float
    """How long a task may keep those waiting that are lined up behind it."""
    slot: int = 0


class DaemonAddresses(Struct, array_like=True):
    """Where a slot finds the holders of its task's device and of the host's services."""

    device: bytes
    host: bytes
    root: bytes


class StartTask(Struct, tag=0, array_like=True):
    """A busy slot lines it up."""

    task: Task
    attempt: int
    cpus: int = 1
    gpus: Sequence[int] = ()
    env: dict[bytes, bytes] = {}
    """What shows it its GPUs."""
    needed: dict[str, list[FileEntry]] = {}
    """The files of each {needs.NAME}."""
    files: list[FileEntry] | None = None
    """Its own files, if they are shipped."""
    calls: HostDependencies | None = None
    """For a remote worker to watch, since the result may be cached."""
    device: str = ""
    stewards: DaemonAddresses | None = None
    values: dict[str, bytes] = {}
    """Of its {gang.FIELD}."""
    fallback_env: dict[bytes, bytes] = {}
    min_seconds: float = 0.0
    """How long it runs before a Cancel that is not `at_once` takes effect."""


class CancelTask(Struct, tag=1, array_like=True):
    id: str
    reason: str
    at_once: bool = False


class PauseTask(Struct, tag=2, array_like=True):
    id: str
    paused: bool


class ReturnPrefetched(Struct, tag=3, array_like=True):
    """Asks for nothing but what every order does: that the lined-up tasks be returned."""


class ConfigureSlot(Struct, tag=4, array_like=True):
    settings: SlotConfig


SlotOrder = StartTask | CancelTask | PauseTask | ReturnPrefetched | ConfigureSlot


MissingThing = Literal["folder", "program", "service", "process"]


class AttemptFinished(Struct, tag=0, array_like=True):
    id: str
    attempt: Attempt
    contents: Contents = {}
    host_parts: dict[str, bytes] | None = None
    """The cache key's parts for the task's `calls`, if they were the same before and after."""
    lacked: MissingThing | None = None
    """What it could not start without, or lost on its way."""


class SlotFailed(Struct, tag=1, array_like=True):
    """The slot cannot start, or cannot keep a result, so the run cannot go on."""

    reason: str


class TasksReturned(Struct, tag=2, array_like=True):
    """These were lined up, and have not started."""

    slot: int
    ids: list[str]


SlotReply = AttemptFinished | SlotFailed | TasksReturned
