"""What the coordinator needs of a backend."""

from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct

from covey.dispatch.claims import Allotted
from covey.model.errors import RunError
from covey.model.events import FilesMoved
from covey.model.worker import Worker
from covey.runner.messages import (
    Ended,
    HostNews,
    HostOrder,
    Order,
    Probe,
    Probed,
    Returned,
)
from covey.worker.host import Facts


class ClusterLost(RunError):
    pass


class Arrived(Struct):
    worker: Worker
    facts: Facts


class Departed(Struct):
    """It takes no further task. It may never have arrived."""

    name: str
    reason: str
    is_gone: bool = True
    """Nothing more will come of its slots, and their tasks have stopped."""


class Barred(Struct, tag=True):
    """The groups of workers that this run may not use."""

    groups: list[str]


News = Ended | Returned | Probed | HostNews | Arrived | Departed | FilesMoved | Allotted | Barred


class Backend(Protocol):
    def awaited(self) -> int:
        """How many workers are known to be there, and have yet to arrive."""

    def send(self, slot: int, order: Order | Probe | HostOrder) -> None: ...

    def wait(self, seconds: float) -> Sequence[News]: ...

    def rest(self, resting: bool) -> None:
        """Before this process is suspended, and after."""

    def close(self) -> None:
        """Returns once no process of the run is left on any worker that still answers."""
