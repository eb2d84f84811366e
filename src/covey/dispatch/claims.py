"""What a run that shares its workers with others says to their arbiter, and what it hears back.

Room is handed over and handed back, so no two runs ever hold the same. Workers are named by their addresses.
"""

from msgspec import Struct

from covey.model.gang import Shape
from covey.model.task import Demand
from covey.model.worker import Worker


class Room(Struct, array_like=True):
    cpus: int = 0
    memory: int = 0
    gpus: list[int] = []

    def __bool__(self) -> bool:
        return bool(self.cpus or self.memory or self.gpus)

    def add(self, other: "Room") -> None:
        self.cpus, self.memory, self.gpus = self.cpus + other.cpus, self.memory + other.memory, self.gpus + other.gpus

    def remove(self, other: "Room") -> None:
        self.cpus, self.memory = self.cpus - other.cpus, self.memory - other.memory
        self.gpus = [gpu for gpu in self.gpus if gpu not in other.gpus]


class Wish(Struct, array_like=True):
    """Room for so many tasks."""

    count: int
    demand: Demand
    not_on: list[str] = []
    alone: bool = False
    shape: Shape | None = None


class Claim(Struct, tag=True):
    joined: list[Worker]
    returned: dict[str, Room]
    wishes: list[Wish]
    """All that it has now, the most urgent first."""
    paused: bool = False
    most_cpus: int | None = None
    """It wants no further room on a worker of which it holds so many."""


class Allotted(Struct, tag=True):
    rooms: dict[str, Room]
    contended: bool
    """Another run waits."""
