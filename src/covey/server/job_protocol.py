"""The messages between the server and a job. The server's first is a JobOrder; a job's last says how it ended."""

from msgspec import Struct

from covey.model.control import ControlRequest
from covey.model.device import Device
from covey.model.worker import WorkerConfig
from covey.protocol import http
from covey.protocol.fair_share import DemandUpdate, ReservedGroups, ResourcesGranted
from covey.server.summary import RunSummary


class ServerWorkers(Struct):
    """Where the server's workers are, and how they are set up."""

    on: str  # local, or a Dask scheduler's address or join file
    config: WorkerConfig


class CoordinateRun(Struct, tag=True):
    """The order to accept a new run or resume one, and to coordinate it. The job's first RunSummary accepts it."""

    workers: ServerWorkers
    reserved_groups: list[str]
    store: bytes
    journal: bytes
    number: int
    parts: http.UploadParts
    limits: http.ServerLimits | None  # None for a run that was accepted before
    owner: str
    earlier_parts: http.UploadParts | None = None  # of a run that a user resumes


class InspectWorkers(Struct, tag=True):
    """The order to list the workers and their devices, and with `parts` to try that suite's checks on them."""

    workers: ServerWorkers
    reserved_groups: list[str]
    devices: list[Device] = []
    keys: list[str] = []
    store: bytes = b""
    parts: http.UploadParts | None = None


class HoldDevice(Struct, tag=True):
    """The order to acquire a device, and to hold it until the server closes the connection."""

    workers: ServerWorkers
    reserved_groups: list[str]
    devices: list[Device]
    key: str
    user: str


class WriteReport(Struct, tag=True):
    """The order to write a run's report to `path`."""

    store: bytes
    number: int
    is_running: bool
    kind: str  # a key of stored.REPORT_FORMATS, or "view"
    url: str
    names: dict[int, str] | None  # the current names of the owner's runs; None if the report may not use those runs
    path: bytes


class Notify(Struct, tag=True):
    """The order to send a notification of a run's end, if `occasion` applies to the run."""

    store: bytes
    number: int
    name: str
    owner: str
    url: str
    occasion: http.Occasion
    address: str  # an Apprise URL
    known_runs: list[int]  # the owner's runs whose notification to that destination was sent or not needed


class Notified(Struct, tag=True):
    """The answer to Notify."""

    was_needed: bool


class PendingRequests(Struct, tag=True):
    """The answer to RunReady: the pauses and stops that still hold for the run."""

    requests: list[ControlRequest]


JobOrder = CoordinateRun | InspectWorkers | HoldDevice | WriteReport | Notify
ToJob = JobOrder | ResourcesGranted | ReservedGroups | PendingRequests


class RunReady(Struct, tag=True):
    """Says that the run now reads its mailbox. The job then waits for PendingRequests."""


class ClusterUnreachable(Struct, tag=True):
    """Says that the job ends because it cannot reach the cluster. A later job may."""

    reason: str


class JobFailed(Struct, tag=True):
    """Says that the job ends with an error that another job would meet too."""

    reason: str
    status: int  # as in HTTP
    missing: list[str] = []  # the digests of contents that have not been uploaded


class InspectWorkersReply(Struct, tag=True):
    """The answer to InspectWorkers."""

    workers: http.WorkerList


class LeaseUpdated(Struct, tag=True):
    """Says that the state of the lease that a job holds has changed."""

    info: http.LeaseInfo


class JobDone(Struct, tag=True):
    """Says that the job has carried out its order."""


FromJob = (
    RunSummary
    | DemandUpdate
    | RunReady
    | ClusterUnreachable
    | JobFailed
    | InspectWorkersReply
    | LeaseUpdated
    | Notified
    | JobDone
)
