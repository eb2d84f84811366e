"""What this host offers a run."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import TYPE_CHECKING

from msgspec import Struct

from covey import __version__
from covey.model.device import Device, Offered
from covey.model.errors import InputError
from covey.model.gang import Interface
from covey.model.ids import unicode
from covey.model.inspection import UNKNOWN_SPACE
from covey.model.task import Demand
from covey.model.worker import GROUP, Worker, parse_labels
from covey.runner.slots import check_room
from covey.runner.system import devices_with_traces, libc_version, system

if TYPE_CHECKING:
    from covey.runner.gpus import Gpus

_ARCHITECTURES = {"arm64": ["aarch64"], "aarch64": ["arm64"], "x86_64": ["amd64"], "amd64": ["x86_64"]}


class Offer(Struct):
    """How a worker was told to work. What is None, it finds out."""

    slots: int | None = None
    memory: int | None = None
    gpus: int | list[str] | None = None
    scratch: bytes | None = None
    folder: bytes | None = None
    name: str = ""
    labels: dict[str, list[str]] = {}
    share: tuple[int, int] = (0, 1)
    """It is the Ith of N workers that divide this host."""
    core_sharers: int = 1
    devices: list[Device] = []
    """Of two with one name, the later holds."""
    device_keys: list[str] = []
    """Those that the run's tasks name; only such devices are looked for."""
    lists_devices: bool = False
    """All declared ones are."""
    tells_addresses: bool = False
    barred: list[str] = []
    """A worker in one of these groups is not for this run, and does not even look for its devices."""
    purpose: str = "covey run"
    """What others who wait for one of its devices are told."""

    def with_defaults(self, run: Offer) -> Offer:
        """A run may ask for fewer slots than the worker has, but not for more."""
        return Offer(
            min(filter(None, (self.slots, run.slots)), default=None),
            run.memory if self.memory is None else self.memory,
            run.gpus if self.gpus is None else self.gpus,
            self.scratch or run.scratch,
            self.folder or run.folder,
            self.name,
            self.labels,
            self.share,
            self.core_sharers,
            run.devices + self.devices,
            run.device_keys,
            run.lists_devices,
            run.tells_addresses,
            run.barred,
            run.purpose,
        )


class Facts(Struct):
    covey: str
    python: str
    platform: str
    capacity: Demand
    scratch_free: int


def host_name() -> str:
    return unicode(os.uname().nodename)


def labels_of(offer: Offer) -> dict[str, list[str]]:
    machine, host = os.uname().machine, host_name()
    return {
        "os": ["macos", "darwin"] if sys.platform == "darwin" else [sys.platform],
        "arch": [machine, *_ARCHITECTURES.get(machine, ())],
        "host": [*dict.fromkeys((host, host.partition(".")[0]))],
        **parse_labels(os.environ.get("COVEY_LABELS", "").split(), "COVEY_LABELS"),
        **offer.labels,
    }


def gpus_of(offer: Offer, are_wanted: bool) -> Gpus | None:
    if offer.gpus is None and not are_wanted:
        return None
    from covey.runner.gpus import Gpus

    gpus, (index, sharers) = Gpus(offer.gpus), offer.share
    if offer.gpus is None and not gpus.entries:
        return None
    gpus.entries = gpus.entries[index::sharers]
    return gpus


def declared_devices(offer: Offer) -> list[Device]:
    from covey.suite.devices import read_devices

    own = read_devices(path) if (path := os.environ.get("COVEY_DEVICES")) else []
    here = Worker("", Demand(), labels_of(offer))
    return [*{device.name: device for device in (*offer.devices, *own) if here.has(device.labels)}.values()]


def devices_of(offer: Offer) -> tuple[list[Device], list[Offered]]:
    if not (offer.device_keys or offer.lists_devices) or {*offer.barred} & {*labels_of(offer).get(GROUP, ())}:
        return [], []
    from covey.devices import inventory

    declared = declared_devices(offer)
    keys = [*offer.device_keys, *(device.key for device in declared if offer.lists_devices)]
    found, missing = inventory.look_for(inventory.with_discovered(declared, keys))
    offered = [
        Offered(
            inventory.status_of(each), each.identity if "://" in each.identity else f"{host_name()} {each.identity}"
        )
        for each in found
    ]
    return found, offered + [Offered(status, "") for status in missing]


def interfaces_of(offer: Offer) -> list[Interface]:
    """Those that are up, with their IPv4 addresses."""
    if not offer.tells_addresses:
        return []
    import ipaddress
    import socket

    import psutil

    states = psutil.net_if_stats()
    return [
        Interface(name, each.address, str(ipaddress.ip_interface(f"{each.address}/{each.netmask or 32}").network))
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if each.family == socket.AF_INET and (name not in states or states[name].isup)
    ]


def put_devices_back(thoroughly: bool = False) -> list[str]:
    """Those that a killed covey left booted or in use. Returns their names."""
    if not devices_with_traces():
        return []
    from covey.devices.tenure import clear_up_after_crashes

    return clear_up_after_crashes(thoroughly)


def slots_of(offer: Offer) -> int:
    return offer.slots or max(1, system.usable_cpus() // offer.core_sharers)


def memory_of(offer: Offer) -> int:
    return system.usable_memory() // offer.share[1] if offer.memory is None else offer.memory


def scratch_of(offer: Offer) -> str:
    # The real path, because that is what `pwd` prints and what must read {scratch} in the output.
    if offer.scratch is None:
        usual = os.environ.get("TMPDIR", "")
        return os.path.realpath(usual if os.path.isdir(usual) else "/tmp")
    folder = os.fsdecode(offer.scratch)
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise InputError(f"--scratch {folder}: cannot make the folder: {error.strerror}") from None
    return os.path.realpath(folder)


def check_offer(offer: Offer) -> None:
    """Raises now what the agent would raise later."""
    check_room(slots_of(offer))
    gpus_of(offer, False)
    scratch_of(offer)
    labels_of(offer)


def facts_of(capacity: Demand, scratch: str) -> Facts:
    platform = f"{sys.platform} {os.uname().machine}, {libc_version()}"
    return Facts(__version__, sys.version.split()[0], platform, capacity, _free_space(scratch))


def _free_space(folder: str) -> int:
    space = os.statvfs(folder)
    if not space.f_blocks:  # as on ramfs
        return UNKNOWN_SPACE
    if space.f_files and not space.f_favail:
        return 0
    return space.f_bavail * space.f_frsize


def identity_of(folder: bytes) -> bytes:
    """Equal for two processes only if they are on one running kernel and mean the same folder; empty if unknown."""
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id", "rb") as file:
        status = os.stat(folder)
        return b"%s %d %d" % (file.read(), status.st_dev, status.st_ino)
    return b""
