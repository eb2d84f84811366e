"""What this host offers a run."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import TYPE_CHECKING

from covey.model.device import Device, OfferedDevice
from covey.model.errors import InputError
from covey.model.gang import NetworkInterface
from covey.model.task import Resources
from covey.model.text import escape_surrogates
from covey.model.worker import GROUP_LABEL, UNKNOWN_SPACE, HostInfo, Worker, WorkerConfig, parse_labels
from covey.system.host import device_undo_logs, libc_version, native
from covey.version import __version__
from covey.worker.slots import check_open_file_limit

if TYPE_CHECKING:
    from covey.system.gpus import VisibleGpus


_ARCHITECTURES = {"arm64": ["aarch64"], "aarch64": ["arm64"], "x86_64": ["amd64"], "amd64": ["x86_64"]}


def host_name() -> str:
    return escape_surrogates(os.uname().nodename)


def labels_of(offer: WorkerConfig) -> dict[str, list[str]]:
    machine = os.uname().machine
    host = host_name()
    return {
        "os": ["macos", "darwin"] if sys.platform == "darwin" else [sys.platform],
        "arch": [machine, *_ARCHITECTURES.get(machine, ())],
        "host": [*dict.fromkeys((host, host.partition(".")[0]))],
        **parse_labels(os.environ.get("COVEY_LABELS", "").split(), "COVEY_LABELS"),
        **offer.labels,
    }


def gpus_of(offer: WorkerConfig, are_wanted: bool) -> VisibleGpus | None:
    if offer.gpus is None and not are_wanted:
        return None
    from covey.system.gpus import VisibleGpus

    gpus = VisibleGpus(offer.gpus)
    (index, sharers) = offer.share
    if offer.gpus is None and not gpus.entries:
        return None
    gpus.entries = gpus.entries[index::sharers]
    return gpus


def declared_devices(offer: WorkerConfig) -> list[Device]:
    from covey.suite.devices import read_devices

    own = read_devices(path) if (path := os.environ.get("COVEY_DEVICES")) else []
    here = Worker("", Resources(), labels_of(offer))
    return [*{device.name: device for device in (*offer.devices, *own) if here.has(device.labels)}.values()]


def devices_of(offer: WorkerConfig) -> tuple[list[Device], list[OfferedDevice]]:
    if not (offer.device_keys or offer.lists_devices) or {*offer.reserved_groups} & {
        *labels_of(offer).get(GROUP_LABEL, ())
    }:
        return [], []
    from covey.devices import inventory

    declared = declared_devices(offer)
    keys = [*offer.device_keys, *(device.key for device in declared if offer.lists_devices)]
    found, missing = inventory.look_for(inventory.with_discovered(declared, keys))
    offered = [
        OfferedDevice(
            inventory.status_of(each), each.identity if "://" in each.identity else f"{host_name()} {each.identity}"
        )
        for each in found
    ]
    return found, offered + [OfferedDevice(status, "") for status in missing]


def interfaces_of(offer: WorkerConfig) -> list[NetworkInterface]:
    """Those that are up, with their IPv4 addresses."""
    if not offer.reports_interfaces:
        return []
    import ipaddress
    import socket

    import psutil

    states = psutil.net_if_stats()
    return [
        NetworkInterface(
            name, each.address, str(ipaddress.ip_interface(f"{each.address}/{each.netmask or 32}").network)
        )
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if each.family == socket.AF_INET and (name not in states or states[name].isup)
    ]


def restore_devices(thoroughly: bool = False) -> list[str]:
    """Those that a killed covey left booted or in use. Returns their names."""
    if not device_undo_logs():
        return []
    from covey.devices.lifecycle import clear_up_after_crashes

    return clear_up_after_crashes(thoroughly)


def slots_of(offer: WorkerConfig) -> int:
    return offer.slots or max(1, native.usable_cpus() // offer.core_sharers)


def memory_of(offer: WorkerConfig) -> int:
    return native.usable_memory() // offer.share[1] if offer.memory is None else offer.memory


def scratch_of(offer: WorkerConfig) -> str:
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


def check_config(offer: WorkerConfig) -> None:
    """Raises now what the agent would raise later."""
    check_open_file_limit(slots_of(offer))
    gpus_of(offer, False)
    scratch_of(offer)
    labels_of(offer)


def facts_of(capacity: Resources, scratch: str) -> HostInfo:
    platform = f"{sys.platform} {os.uname().machine}, {libc_version()}"
    return HostInfo(__version__, sys.version.split()[0], platform, capacity, _free_space(scratch))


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
