"""The protocol between a worker and one of its slot processes. The coordinator's orders reach a slot in this form."""

from collections.abc import Mapping, Sequence
from typing import Literal

from msgspec import Struct

from covey.model.attempt import Attempt, Contents, FileEntry, KeyParts
from covey.model.control import LiveOutput, LiveSeries, OutputPosition
from covey.model.reads import Observation, Observed
from covey.model.task import HostDependencies, Task

SLOT_REQUEST = b"+"
"""The byte that asks the fork server for a slot. It carries a socket, which becomes the slot's connection."""
SLOT_REQUEST_WITH_RECEIPT = b"?"
"""The same, but the fork server sends the byte back once it has the socket."""


class SlotConfig(Struct, kw_only=True):
    """What a slot needs to know before its first task."""

    worker: str = ""
    environment: dict[bytes, bytes]
    start_folder: bytes = b""  # where the environment's PWD is true
    users_folder: bytes = b""  # what paths in messages are relative to
    scratch_prefix: bytes  # the common prefix of the paths of this run's scratch folders
    store: bytes  # the folder whose blob store has the files of {out}, and shipped ones
    spool: bytes  # the folder for output that is too large to judge in memory
    shared: bytes
    work: bytes = b""  # where a cluster's worker has {work} folders of its own
    run_folder: bytes  # private to this run, and gone after it
    prefetch_timeout: float = 0.0  # see PrefetchLimits.timeout
    slot: int = 0
    mirror: bytes = b""  # the folder whose `mirrored` subfolders are mounted at their original paths
    mirrored: list[bytes] = []
    root: bytes = b""  # the suite's folder
    is_confined: bool = False  # as in WorkerConfig
    secrets: list[bytes] = []  # as in WorkerConfig

    def hidden_paths(self) -> tuple[bytes, ...]:
        """Returns the paths to hide from a confined process, which still sees its own folders within them."""
        return *self.secrets, self.store, self.spool, self.scratch_prefix.rpartition(b"/")[0]


class DaemonAddresses(Struct, array_like=True):
    """The sockets of the daemons that hold a task's device and its host's services. Each is empty if it has none."""

    device: bytes
    host: bytes
    root: bytes  # the suite's folder


class CancelTask(Struct, tag=1, array_like=True):
    """The order to stop a task, with its grace period unless `at_once` is set."""

    id: str
    reason: str
    at_once: bool = False
    is_normal_end: bool = False  # the others in a helper's gang are done, so its output is judged as complete


class Checkpoint(Struct, array_like=True):
    """The location and initial contents of an attempt's {checkpoint} folder."""

    folder: bytes = b""  # in the store; empty if the worker cannot see the store, and makes its own folder
    packed: FileEntry | None = None  # the initial contents of a folder that the worker makes
    is_copied_back: bool = False


class StartTask(Struct, tag=0, array_like=True, gc=False):
    """The order to run one attempt. A busy slot queues it. Copies share its collections."""

    task: Task
    attempt: int
    cpus: int = 1
    gpus: Sequence[int] = ()
    gpu_env: Mapping[bytes, bytes] = {}
    needed: Mapping[str, list[FileEntry]] = {}  # the files of each {needs.NAME}
    files: list[FileEntry] | None = None  # its own files, if they are shipped
    dependencies: HostDependencies | None = None  # for a remote worker to watch, if the result may be cached
    device: str = ""
    daemons: DaemonAddresses | None = None
    gang_values: Mapping[str, bytes] = {}
    fallback_env: Mapping[bytes, bytes] = {}  # set unless the worker or the task has them
    min_seconds: float = 0.0  # how long it runs before a CancelTask that is not `at_once` takes effect
    cancel: CancelTask | None = None  # takes effect as if it came just after the task's process had started
    work: Mapping[str, bytes] = {}  # the folders of {work} and {work.NAME}; a relative one is below SlotConfig.work
    batch: int = 0  # the number of the batch of tests that it is in, if any
    joins_batch: bool = False  # whether it follows another test of the batch, and reuses its folders and files
    observation: Observation | None = None
    tree: FileEntry | None = None  # a blob that lists further shipped files, which many tasks have in common
    is_mirrored: bool = False  # whether its shipped files are at their original paths
    setups: Mapping[str, bytes] = {}  # the folders of {setup.NAME}, in the same form as `work`
    is_setup: bool = False  # whether the task is a set-up, which fills the folder of `setups` that its id names
    fingerprint: bytes = b""  # of its definition and files; set if it may linger
    adopts: bool = False  # whether to take over an earlier agent's lingering attempt, and not start a new one
    empties_work: bool = False
    checkpoint: Checkpoint | None = None


class PauseTask(Struct, tag=2, array_like=True):
    """The order to freeze a task and its timeout, or to let them go on."""

    id: str
    paused: bool


class ReturnPrefetched(Struct, tag=3, array_like=True):
    """The order to return the queued tasks that have not started. CancelTask and PauseTask do this too."""


class ConfigureSlot(Struct, tag=4, array_like=True):
    """The first order that a slot gets."""

    config: SlotConfig


class EndBatch(Struct, tag=20, array_like=True):
    """The notice that no further test of a batch follows."""

    batch: int


class PreloadRunner(Struct, tag=21, array_like=True):
    """The order to an idle slot to start the runner whose tests another slot is listing. It has no reply."""

    listing: StartTask


class CheckReads(Struct, tag=22, array_like=True):
    """The order to an idle slot to check reads of its host's own files."""

    checkout: bytes
    read_sets: Contents


class PeekTask(Struct, tag=24, array_like=True):
    """The order to report a running task's output so far. It leaves the slot's queue alone."""

    id: str
    request: int
    wants_output: bool = False
    since: OutputPosition | None = None
    wants_series: bool = False


class CopyCheckpoint(Struct, tag=25, array_like=True):
    """The order to pack a running task's {checkpoint} if it has changed. It leaves the queue alone too."""

    id: str


QueuedOrder = StartTask | ConfigureSlot | PreloadRunner | CheckReads
"""The orders that a slot takes one after another. The others apply at once."""
Question = PeekTask | CopyCheckpoint
SlotOrder = QueuedOrder | CancelTask | PauseTask | ReturnPrefetched | EndBatch | Question

Prerequisite = Literal["folder", "program", "service", "process"]


class AttemptFinished(Struct, tag=0, array_like=True, gc=False):
    """The result of one attempt, with the output that it refers to."""

    id: str
    attempt: Attempt
    contents: Contents = {}
    host_parts: KeyParts | None = None  # for the order's `dependencies`, if they were the same before and after
    lacked: Prerequisite | None = None  # what was missing at its start, or was lost while it ran
    observed: Observed | None = None
    sent_later: list[str] = []  # the files that it has missed, and that the backend will send with its next start
    is_adopted: bool = False
    checkpoint: FileEntry | None = None  # the packed {checkpoint}, if the coordinator lacks its latest state


class SlotFailed(Struct, tag=1, array_like=True):
    """The report that a slot cannot start or cannot store a result, so the run cannot go on."""

    reason: str


class TasksReturned(Struct, tag=2, array_like=True):
    """The report that these tasks, which were queued in the slot, will not start there."""

    slot: int
    ids: list[str]


class ReadsChecked(Struct, tag=23, array_like=True):
    """The reply to CheckReads, with the first changed paths of each set."""

    slot: int
    changes: dict[str, list[bytes]]


class TaskPeeked(Struct, tag=26, array_like=True):
    """The reply to PeekTask. It is empty if the task is not running."""

    slot: int
    request: int
    last_line: str = ""
    metrics: dict[str, float | None] = {}
    output: LiveOutput | None = None
    series: LiveSeries | None = None


class CheckpointCopied(Struct, tag=27, array_like=True):
    """The reply to CopyCheckpoint."""

    slot: int
    id: str
    checkpoint: FileEntry | None = None
    problem: str = ""


Answer = TaskPeeked | CheckpointCopied
SlotReply = AttemptFinished | SlotFailed | TasksReturned | ReadsChecked | Answer
