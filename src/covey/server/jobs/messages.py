"""What the server and its jobs say to each other."""

from typing import Literal

from msgspec import Struct

from covey.backends.backend import Barred
from covey.dispatch.claims import Allotted, Claim
from covey.model.device import Device
from covey.model.status import Question
from covey.remote import wire
from covey.server.tally import Tally
from covey.worker.host import Offer

ReportKind = Literal["json", "junit", "html", "trace"]


class Pool(Struct):
    """The server's workers."""

    on: str
    """local, or a Dask scheduler's address or file."""
    offer: Offer


class Coordinate(Struct, tag=True):
    pool: Pool
    barred: list[str]
    store: bytes
    journal: bytes
    number: int
    parts: wire.Parts
    limits: wire.Limits | None
    """None for a run that was accepted before."""
    owner: str


class Inspect(Struct, tag=True):
    pool: Pool
    barred: list[str]
    devices: list[Device] = []
    keys: list[str] = []
    store: bytes = b""
    parts: wire.Parts | None = None


class Hold(Struct, tag=True):
    pool: Pool
    barred: list[str]
    devices: list[Device]
    key: str
    user: str


class Report(Struct, tag=True):
    store: bytes
    number: int
    is_running: bool
    kind: ReportKind
    url: str
    compares: bool
    """With the owner's earlier runs."""
    path: bytes


class Standing(Struct, tag=True):
    questions: list[Question]


Work = Coordinate | Inspect | Hold | Report
ToJob = Work | Allotted | Barred | Standing


class Began(Struct, tag=True):
    """It now reads its mailbox, and awaits `Standing`."""


class Stalled(Struct, tag=True):
    """The cluster is out of reach; a later job may find it."""

    reason: str


class Failed(Struct, tag=True):
    reason: str
    status: int
    missing: list[str] = []


class Found(Struct, tag=True):
    workers: wire.Workers


class Leased(Struct, tag=True):
    info: wire.LeaseInfo


class Done(Struct, tag=True):
    pass


FromJob = Tally | Claim | Began | Stalled | Failed | Found | Leased | Done
