"""Detects what this host offers a run, where a worker's config leaves that open."""

from __future__ import annotations

import contextlib
import os
import re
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

if TYPE_CHECKING:
    from covey.system.gpus import VisibleGpus


_ARCHITECTURES = {"arm64": ["aarch64"], "aarch64": ["arm64"], "x86_64": ["amd64"], "amd64": ["x86_64"]}


def host_name() -> str:
    return escape_surrogates(os.uname().nodename)


def labels_of(config: WorkerConfig) -> dict[str, list[str]]:
    machine = os.uname().machine
    host = host_name()
    return {
        "os": ["macos", "darwin"] if sys.platform == "darwin" else [sys.platform],
        "arch": [machine, *_ARCHITECTURES.get(machine, ())],
        "host": [*dict.fromkeys((host, host.partition(".")[0]))],
        **parse_labels(os.environ.get("COVEY_LABELS", "").split(), "COVEY_LABELS"),
        **config.labels,
    }


def gpus_of(config: WorkerConfig, are_wanted: bool) -> VisibleGpus | None:
    """Returns this worker's GPUs. They are detected only if they `are_wanted`, since that takes time."""
    if config.gpus is None and not are_wanted:
        return None
    from covey.system.gpus import VisibleGpus

    gpus = VisibleGpus(config.gpus)
    index, sharers = config.share
    if config.gpus is None and not gpus.entries:
        return None
    gpus.entries = gpus.entries[index::sharers]
    return gpus


def declared_devices(config: WorkerConfig) -> list[Device]:
    """Returns the config's devices and those of COVEY_DEVICES, as far as their labels match this host."""
    from covey.suite.devices import read_devices

    path = os.environ.get("COVEY_DEVICES")
    own = read_devices(path) if path else []
    here = Worker("", Resources(), labels_of(config))
    return [*{device.name: device for device in (*config.devices, *own) if here.has(device.labels)}.values()]


def find_devices(config: WorkerConfig) -> tuple[list[Device], list[OfferedDevice]]:
    """Returns the devices that this host has for the run, and the offers of them and of the missing ones."""
    if not (config.device_keys or config.lists_devices):
        return [], []
    if any(group in config.reserved_groups for group in labels_of(config).get(GROUP_LABEL, ())):
        return [], []
    from covey.devices import inventory

    declared = declared_devices(config)
    keys = [*config.device_keys, *(device.key for device in declared if config.lists_devices)]
    found, missing = inventory.find_declared(inventory.with_discovered(declared, keys))
    offered = []
    for device in found:
        identity = device.identity if "://" in device.identity else f"{host_name()} {device.identity}"
        offered.append(OfferedDevice(inventory.status_of(device), identity))
    return found, offered + [OfferedDevice(status, "") for status in missing]


def interfaces_of(config: WorkerConfig) -> list[NetworkInterface]:
    """Returns the network interfaces that are up, with their IPv4 addresses."""
    if not config.reports_interfaces:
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
    """Puts back the devices that a killed covey left booted or in use, and returns their names."""
    if not device_undo_logs():
        return []
    from covey.devices.lifecycle import restore_after_crashes

    return restore_after_crashes(thoroughly)


def check_isolation() -> None:
    """Raises InputError unless this host can isolate a task."""
    from covey.system.sandbox import why_unavailable

    if why := why_unavailable():
        raise InputError(f"cannot isolate tasks on {host_name()}: {why}")


def slots_of(config: WorkerConfig) -> int:
    return config.slots or max(1, native.usable_cpus() // config.core_sharers)


def memory_of(config: WorkerConfig) -> int:
    return native.usable_memory() // config.share[1] if config.memory is None else config.memory


def scratch_of(config: WorkerConfig) -> str:
    """Returns the folder in which tasks' own folders are made."""
    # The real path, because that is what `pwd` prints and what must read {scratch} in the output.
    if config.scratch is None:
        usual = os.environ.get("TMPDIR", "")
        return os.path.realpath(usual if os.path.isdir(usual) else "/tmp")
    folder = os.fsdecode(config.scratch)
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise InputError(f"--scratch {folder}: cannot make the folder: {error.strerror}") from None
    return os.path.realpath(folder)


def host_info(capacity: Resources, scratch: str) -> HostInfo:
    platform = f"{sys.platform} {os.uname().machine}, {libc_version()}"
    return HostInfo(__version__, sys.version.split()[0], platform, capacity, _free_space(scratch))


def _free_space(folder: str) -> int:
    space = os.statvfs(folder)
    if not space.f_blocks:  # as on ramfs
        return UNKNOWN_SPACE
    if space.f_files and not space.f_favail:
        return 0
    return space.f_bavail * space.f_frsize


def folder_identity(folder: bytes) -> bytes:
    """Returns a text that is equal in two processes only for one folder on one running kernel, or else nothing."""
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id", "rb") as file:
        status = os.stat(folder)
        return b"%s %d %d" % (file.read(), status.st_dev, status.st_ino)
    return b""


def seconds_left_in_job() -> float | None:
    """Asks Slurm how long this process's job may still run. It is None without a limit, or without an answer."""
    import subprocess

    with contextlib.suppress(KeyError, OSError, subprocess.SubprocessError):
        command = ["squeue", "--noheader", "--format=%L", "--jobs", os.environ["SLURM_JOB_ID"]]
        answer = subprocess.run(command, capture_output=True, text=True, timeout=10).stdout.strip()
        if parts := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", answer):
            return sum(int(part or 0) * unit for part, unit in zip(parts.groups(), (86400, 3600, 60, 1), strict=True))
    return None
