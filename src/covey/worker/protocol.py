"""What a coordinator and an agent say to each other. A carrier moves the bytes, in order, and knows none of this."""

import functools

from msgspec import Struct

from covey import __version__
from covey.model.attempt import Case
from covey.model.device import Offered
from covey.model.gang import Interface
from covey.runner.messages import (
    Ended,
    HostNews,
    HostOrder,
    Order,
    Probe,
    Probed,
    Returned,
)
from covey.worker.host import Facts, Offer

SILENCE = 20.0
"""The seconds after which a coordinator gives a silent worker up. The fractions below are of these."""
PING_EVERY, LEASE, LAST_MOMENT = 0.1, 0.7, 0.85


class Version(Struct, tag=100, array_like=True):
    """The agent's first words, which every release must keep as they are."""

    version: str


class Greeting(Struct, tag=101, array_like=True):
    defaults: Offer
    """For what the worker was not told at its start."""
    wants_gpus: bool
    silence: float
    folders: list[tuple[bytes, bytes, bytes]]
    """For the suite's folder and the store's: its path, its identity, and a file just made within it, or none."""


class Hello(Struct, tag=102, array_like=True):
    name: str
    facts: Facts
    labels: dict[str, list[str]]
    sees: list[bool]
    """Whether it shares each of the greeting's folders."""
    time: float
    devices: list[Offered]
    interfaces: list[Interface]


class Open(Struct, tag=103, array_like=True):
    name: str
    state: bytes
    shares_state: bool
    start_folder: bytes
    """The coordinator's."""
    root: bytes


class ToSlot(Struct, tag=104, array_like=True):
    slot: int
    order: Order | HostOrder


class Ping(Struct, tag=105, array_like=True):
    """Comes back as it is. The lease counts from the moment in it, so it ends before the coordinator's patience."""

    sent: float


class Rest(Struct, tag=106, array_like=True):
    """The coordinator is about to be suspended, its tasks being frozen, or is back. Comes back as it is."""

    resting: bool


class Fetch(Struct, tag=107, array_like=True):
    ticket: int
    digest: str
    offset: int
    size: int
    due: int
    """The bytes that the asker still lacks, of all files."""


class Chunk(Struct, tag=108, array_like=True):
    ticket: int
    data: bytes
    problem: str = ""


class Clean(Struct, tag=111, array_like=True):
    shared: bool


class Swept(Struct, tag=112, array_like=True):
    scratch_folders: int
    freed_bytes: int
    deferred: bool
    devices: list[str] = []


class Unfit(Struct, tag=113, array_like=True):
    """The worker wants no further task."""

    name: str
    reason: str


class Bye(Struct, tag=114, array_like=True):
    pass


ToAgent = Greeting | Open | ToSlot | Ping | Rest | Fetch | Chunk | Probe | Clean | Bye
FromAgent = Version | Hello | Ended | Returned | Ping | Rest | Fetch | Chunk | Probed | HostNews | Swept | Unfit


@functools.cache
def version() -> str:
    """The release and a digest of the messages' types. A decoder drops unknown fields, so both sides must agree."""
    from covey.worker.fingerprint import fingerprint

    return f"{__version__}+{fingerprint(ToAgent, FromAgent, Case)}"  # cases travel packed, as bytes
