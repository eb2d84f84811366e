"""What a run that shares its workers with others says to their arbiter, and what it hears back.

Room is handed over and handed back, so no two runs ever hold the same. Workers are named by their addresses.
"""

from msgspec import Struct

from covey.model.gang import GangShape
from covey.model.task import Resources
from covey.model.worker import Worker


class ReservedGroups(Struct, tag=True):
    """The groups of workers that this run may not use."""

    groups: list[str]


class ResourceShare(Struct, array_like=True):
    cpus: int = 0
    memory: int = 0
    gpus: list[int] = []

    def __bool__(self) -> bool:
        return bool(self.cpus or self.memory or self.gpus)

    def add(self, other: "ResourceShare") -> None:
        self.cpus = self.cpus + other.cpus
        self.memory = self.memory + other.memory
        self.gpus = self.gpus + other.gpus

    def remove(self, other: "ResourceShare") -> None:
        self.cpus = self.cpus - other.cpus
        self.memory = self.memory - other.memory
        self.gpus = [gpu for gpu in self.gpus if gpu not in other.gpus]


class ResourceRequest(Struct, array_like=True):
    """Room for so many tasks."""

    count: int
    demand: Resources
    not_on: list[str] = []
    alone: bool = False
    shape: GangShape | None = None


class DemandUpdate(Struct, tag=True):
    joined: list[Worker]
    returned: dict[str, ResourceShare]
    wishes: list[ResourceRequest]
    """All that it has now, the most urgent first."""
    paused: bool = False
    most_cpus: int | None = None
    """It wants no further room on a worker of which it holds so many."""


class ResourcesGranted(Struct, tag=True):
    rooms: dict[str, ResourceShare]
    contended: bool
    """Another run waits."""
