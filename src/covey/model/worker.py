"""What describes a worker, which is a process that offers slots on one host, and the labels that choose workers."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from covey.model.device import Device, OfferedDevice
from covey.model.errors import InputError
from covey.model.gang import NetworkInterface
from covey.model.ids import id_matcher
from covey.model.task import Labels, Resources

GROUP_LABEL = "group"
SPARE_SLOTS = 256
"""How many slots a worker may have beyond its cores, for gangs that oversubscribe."""


SHARED_DISK = ""
"""In place of a worker's name: any that sees the suite's folder."""


def place_of_work(places: Iterable[str]) -> str:
    """Returns the place of a {work} that was written in these. If they differ, no worker has that place."""
    distinct = set(places)
    return distinct.pop() if len(distinct) == 1 else places_in_words(distinct)


def places_in_words(places: Iterable[str]) -> str:
    """Returns the places as they follow the word "on" in a message."""
    return " and on ".join(sorted(place or "a worker that sees the suite's folder" for place in places))


class PrefetchLimits(Struct, frozen=True):
    """The limits on sending a busy slot its next tasks, which saves short tasks a round trip each."""

    short: float
    """Only tasks of fewer seconds than this are prefetched."""
    seconds: float
    """The most work that a slot's queue may hold."""
    tasks: int

    @property
    def timeout(self) -> float:
        """How long a task may run before its slot returns the tasks that are queued behind it."""
        return 2 * self.short


LOCAL_PREFETCH = PrefetchLimits(short=0.01, seconds=0.32, tasks=128)
CLUSTER_PREFETCH = PrefetchLimits(short=0.12, seconds=0.7, tasks=512)


class HostIdentity(Struct):
    """What of a worker is in the key of each observed task, and whether it can observe."""

    platform: bytes = b""
    variables: dict[bytes, bytes] = {}
    """The digest of each variable of its environment, since a value may be a secret."""
    why_unobserved: str = ""


class LingeringTask(Struct):
    """An attempt that an earlier agent of the same run has on a host, running or ended."""

    id: str
    attempt: int
    fingerprint: bytes
    state: Literal["running", "ended", "stopped"]  # the last without a result, as when its time was up


class Worker(Struct):
    """A worker as the coordinator and the scheduler know it."""

    name: str
    capacity: Resources
    labels: dict[str, list[str]] = {}
    first_slot: int = 0
    """Slots are numbered across all workers."""
    is_remote: bool = False
    gets_files: bool = False
    """Whether it does not see the suite's folder, so that tasks' files are shipped to it."""
    lacks: frozenset[bytes] = frozenset()
    """The suite's tools that it does not have."""
    devices: list[OfferedDevice] = []
    interfaces: list[NetworkInterface] = []
    """Its network interfaces, which are known only in a run with gangs."""
    reached_at: str = ""
    """The IP address or host name by which its cluster reaches it."""
    spare_slots: int = 0
    address: str = ""
    """Its transport's name for it, which is the same in every run."""
    work_folders: frozenset[str] = frozenset()
    """The names of the {work} folders that earlier runs have left in its own folder."""
    identity: HostIdentity | None = None
    """It is None for a local worker, whose coordinator looks only if it has to."""
    lingering: list[LingeringTask] | None = None
    """What it found when it joined. It is None unless tasks may linger."""
    seconds_left: float | None = None
    """Until its batch job's time limit, from when it joined."""
    shares_store: bool = True
    """Whether it writes to the coordinator's store itself."""

    @property
    def host(self) -> str:
        """A text that is equal for two workers that can reach each other on loopback."""
        return " ".join([*self.labels.get("host", [self.name])[:1], *(each.address for each in self.interfaces)])

    @property
    def slots(self) -> range:
        return range(self.first_slot, self.first_slot + self.capacity.cpus + self.spare_slots)

    def has_own_work(self, is_store_shared: bool) -> bool:
        """Says whether its {work} folders are its alone, and not those in the coordinator's store."""
        return self.is_remote and (self.gets_files or not is_store_shared)

    def has(self, wanted: Labels) -> bool:
        """Says whether its labels match all the wanted ones."""
        return all(any(map(id_matcher(patterns), self.labels.get(name, ()))) for name, patterns in wanted)


def parse_labels(words: Iterable[str], place: str) -> dict[str, list[str]]:
    """Parses words of which each is NAME=VALUE, NAME=V1,V2 or a group's name."""
    labels: dict[str, list[str]] = {}
    for word in words:
        name, equals, listed = word.partition("=")
        name, values = (name.strip(), listed) if equals else (GROUP_LABEL, name)
        parts = [value.strip() for value in values.split(",")]
        if not is_label_name(name) or not all(parts):
            raise InputError(f"{place} {word}: write NAME=VALUE, such as gpu=a100, or the name of a group")
        labels.setdefault(name, []).extend(parts)
    return labels


def is_label_name(name: object) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(r"\w[\w.-]*", name))


def wanted_labels(labels: dict[str, list[str]]) -> Labels:
    return tuple(sorted((name, tuple(values)) for name, values in labels.items()))


def labels_text(labels: Labels) -> str:
    return " ".join(f"{name}={','.join(values)}" for name, values in labels)


UNKNOWN_SPACE = -1
_MIN_SPACE = 1 << 20


class Inspection(Struct):
    """What `covey check` has found out about one host."""

    name: str
    problem: str = ""
    """Why a run would leave it out, as the rest of a sentence that begins with its name."""
    covey: str = ""
    python: str = ""
    platform: str = ""
    slots: int = 0
    memory: int = 0
    gpus: int = 0
    scratch_free: int = 0
    """In bytes, or -1 if the filesystem does not say."""
    sees_suite: bool = True
    labels: dict[str, list[str]] = {}
    tools: dict[str, str | None] = {}
    """The first line of each one's --version, or None if it is missing."""
    checks: dict[str, str] = {}
    """Why each check failed, or an empty text if it passed."""

    @property
    def is_full(self) -> bool:
        """Whether its scratch folder has no room to speak of."""
        return bool(self.covey) and 0 <= self.scratch_free < _MIN_SPACE

    @property
    def ok(self) -> bool:
        return not self.problem and not self.is_full and None not in self.tools.values()


class WorkerConfig(Struct, kw_only=True):
    """The settings of a worker, from its own command line and from the run. It detects those that are None."""

    slots: int | None = None
    memory: int | None = None
    gpus: int | list[str] | None = None
    scratch: bytes | None = None
    folder: bytes | None = None
    name: str = ""
    labels: dict[str, list[str]] = {}
    share: tuple[int, int] = (0, 1)
    """The pair (I, N) if it is the Ith of N workers that divide this host's memory and GPUs."""
    core_sharers: int = 1
    """How many workers divide its cores."""
    devices: list[Device] = []
    """The declared devices. Of two with one name, the later holds."""
    device_keys: list[str] = []
    """The keys that the run's tasks name. Only such devices are looked for."""
    lists_devices: bool = False
    """Whether all declared devices are looked for."""
    reports_interfaces: bool = False
    reserved_groups: list[str] = []
    """A worker in one of these groups is not for this run, and does not look for its devices."""
    purpose: str = "covey run"
    """What others who wait for one of its devices are told."""
    reached_at: str = ""
    """Its own address in the connection that has started it, if it knows that."""
    is_batch_job: bool = False
    isolates: bool = False
    """Whether the run is known to have isolated tasks."""
    is_confined: bool = False
    """Whether all that the run starts is isolated, and sees only the system's files and its own."""
    secrets: list[bytes] = []
    """Paths that a confined run must not see, even within the system's folders."""

    def with_defaults(self, run: WorkerConfig) -> WorkerConfig:
        """Fills in this worker's settings from a run's. A run may lower the slots, but not raise them."""
        return replace(
            run,
            slots=min(filter(None, (self.slots, run.slots)), default=None),
            memory=run.memory if self.memory is None else self.memory,
            gpus=run.gpus if self.gpus is None else self.gpus,
            scratch=self.scratch or run.scratch,
            folder=self.folder or run.folder,
            name=self.name,
            labels=self.labels,
            share=self.share,
            core_sharers=self.core_sharers,
            devices=run.devices + self.devices,
            reached_at=self.reached_at,
            is_batch_job=self.is_batch_job,
            is_confined=self.is_confined or run.is_confined,
            secrets=run.secrets + self.secrets,
        )


class HostInfo(Struct):
    """The software and the resources of a worker's host."""

    covey: str
    python: str
    platform: str
    capacity: Resources
    scratch_free: int
