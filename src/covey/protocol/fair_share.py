"""The protocol between a server's fair-share scheduler and the scheduler of each of its runs.

Resources are granted and returned, so no two runs ever hold the same. Workers are named by their addresses.
"""

from msgspec import Struct

from covey.model.gang import GangShape
from covey.model.task import Resources
from covey.model.worker import Worker


class ResourceShare(Struct, array_like=True):
    """A part of one worker's cores, memory and GPUs."""

    cpus: int = 0
    memory: int = 0
    gpus: list[int] = []

    def __bool__(self) -> bool:
        return bool(self.cpus or self.memory or self.gpus)

    def add(self, other: "ResourceShare") -> None:
        self.cpus += other.cpus
        self.memory += other.memory
        self.gpus = self.gpus + other.gpus

    def remove(self, other: "ResourceShare") -> None:
        self.cpus -= other.cpus
        self.memory -= other.memory
        self.gpus = [gpu for gpu in self.gpus if gpu not in other.gpus]


class ResourceRequest(Struct, array_like=True):
    """A request for the resources of `count` identical tasks. See `Requirements` for the other fields."""

    count: int
    demand: Resources
    excluded_workers: list[str] = []
    exclusive: bool = False
    shape: GangShape | None = None


class DemandUpdate(Struct, tag=True):
    """What a run wants now, with the workers that it has found and the resources that it returns."""

    joined: list[Worker]
    returned: dict[str, ResourceShare]
    requests: list[ResourceRequest]  # all of its open requests, the most urgent first
    paused: bool = False
    max_cpus: int | None = None  # the most cores that the run wants on any one worker


class ResourcesGranted(Struct, tag=True):
    """Further resources that a run may use."""

    shares: dict[str, ResourceShare]
    contended: bool  # whether another run waits


class ReservedGroups(Struct, tag=True):
    """The groups of workers that a run may not use."""

    groups: list[str]
