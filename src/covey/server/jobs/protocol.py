"""What the server and its jobs say to each other."""

from typing import Literal

from msgspec import Struct

from covey.model.control import ControlRequest
from covey.model.device import Device
from covey.model.worker import WorkerConfig
from covey.protocol import http
from covey.protocol.fair_share import DemandUpdate, ReservedGroups, ResourcesGranted
from covey.server.summary import RunSummary

ReportKind = Literal["json", "junit", "html", "trace"]


class ServerWorkers(Struct):
    """The server's workers."""

    on: str
    """local, or a Dask scheduler's address or file."""
    config: WorkerConfig


class CoordinateRun(Struct, tag=True):
    workers: ServerWorkers
    reserved_groups: list[str]
    store: bytes
    journal: bytes
    number: int
    parts: http.Parts
    limits: http.Limits | None
    """None for a run that was accepted before."""
    owner: str


class InspectWorkers(Struct, tag=True):
    workers: ServerWorkers
    reserved_groups: list[str]
    devices: list[Device] = []
    keys: list[str] = []
    store: bytes = b""
    parts: http.Parts | None = None


class HoldDevice(Struct, tag=True):
    workers: ServerWorkers
    reserved_groups: list[str]
    devices: list[Device]
    key: str
    user: str


class WriteReport(Struct, tag=True):
    store: bytes
    number: int
    is_running: bool
    kind: ReportKind
    url: str
    compares: bool
    """With the owner's earlier runs."""
    path: bytes


class PendingRequests(Struct, tag=True):
    questions: list[ControlRequest]


JobOrder = CoordinateRun | InspectWorkers | HoldDevice | WriteReport
ToJob = JobOrder | ResourcesGranted | ReservedGroups | PendingRequests


class RunReady(Struct, tag=True):
    """It now reads its mailbox, and awaits `Standing`."""


class ClusterUnreachable(Struct, tag=True):
    """The cluster is out of reach; a later job may find it."""

    reason: str


class JobFailed(Struct, tag=True):
    reason: str
    status: int
    missing: list[str] = []


class WorkersInspected(Struct, tag=True):
    workers: http.Workers


class LeaseUpdated(Struct, tag=True):
    info: http.LeaseInfo


class JobDone(Struct, tag=True):
    pass


FromJob = (
    RunSummary | DemandUpdate | RunReady | ClusterUnreachable | JobFailed | WorkersInspected | LeaseUpdated | JobDone
)
