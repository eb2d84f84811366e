"""A process that offers slots on one host, and the labels by which tasks choose among them."""

import re
from collections.abc import Iterable

from msgspec import Struct

from covey.model.device import Offered
from covey.model.errors import InputError
from covey.model.gang import Interface
from covey.model.ids import id_matcher
from covey.model.task import Demand, Labels

GROUP = "group"
MOST_CROWDED = 256


class Packing(Struct, frozen=True):
    """How short tasks are lined up in a slot, so that it need not wait for each."""

    short: float
    """A task of more seconds travels singly."""
    seconds: float
    tasks: int

    @property
    def patience(self) -> float:
        """How long a task may keep those waiting that are lined up behind it."""
        return 2 * self.short


NEAR, FAR = Packing(0.01, 0.32, 32), Packing(0.12, 0.7, 512)


class Worker(Struct):
    name: str
    capacity: Demand
    labels: dict[str, list[str]] = {}
    first_slot: int = 0
    """Slots are numbered across all workers."""
    is_remote: bool = False
    gets_files: bool = False
    """It does not see the suite's folder."""
    lacks: frozenset[bytes] = frozenset()
    """The suite's tools that it does not have."""
    devices: list[Offered] = []
    interfaces: list[Interface] = []
    """Known only in a run with gangs."""
    reached_at: str = ""
    """The address that its cluster uses."""
    spare_slots: int = 0
    """Numbers beyond its cores, for gangs that oversubscribe."""
    address: str = ""
    """Its carrier's name for it, which is the same in every run."""

    @property
    def host(self) -> str:
        """Equal for two workers that can meet on loopback."""
        return " ".join([*self.labels.get("host", [self.name])[:1], *(each.address for each in self.interfaces)])

    @property
    def slots(self) -> range:
        return range(self.first_slot, self.first_slot + self.capacity.cpus + self.spare_slots)

    def has(self, wanted: Labels) -> bool:
        return all(any(map(id_matcher(patterns), self.labels.get(name, ()))) for name, patterns in wanted)


def parse_labels(words: Iterable[str], place: str) -> dict[str, list[str]]:
    """Each word is NAME=VALUE, NAME=V1,V2 or a group's name."""
    labels: dict[str, list[str]] = {}
    for word in words:
        name, equals, listed = word.partition("=")
        name, values = (name.strip(), listed) if equals else (GROUP, name)
        if not is_label_name(name) or not all(parts := [value.strip() for value in values.split(",")]):
            raise InputError(f"{place} {word}: write NAME=VALUE, such as gpu=a100, or the name of a group")
        labels.setdefault(name, []).extend(parts)
    return labels


def is_label_name(name: object) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(r"\w[\w.-]*", name))


def wanted_labels(labels: dict[str, list[str]]) -> Labels:
    return tuple(sorted((name, tuple(values)) for name, values in labels.items()))


def labels_text(labels: Labels) -> str:
    return " ".join(f"{name}={','.join(values)}" for name, values in labels)
