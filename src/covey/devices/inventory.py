"""Finds the devices on this host that declarations stand for, and their states."""

import contextlib
import itertools
import time
from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from covey.devices.drivers import driver_of
from covey.devices.locks import DeviceLock
from covey.model.device import Device, DeviceStatus
from covey.model.errors import CoveyError, RunError
from covey.model.text import duration

DISCOVERED = {
    "android": Device("android", "adb", "android"),
    **{os.lower(): Device(os.lower(), "simctl", os.lower(), {"os": os}) for os in ("iOS", "tvOS", "watchOS")},
}
"""What these keys mean if nothing declares them."""


def with_discovered(declared: list[Device], keys: Iterable[str]) -> list[Device]:
    """Returns the declarations that have one of the keys, and a built-in one for a key that none has."""
    keys = list(keys)
    known = {device.key for device in declared}
    found = [device for device in declared if device.key in keys]
    return found + [DISCOVERED[key] for key in keys if key in DISCOVERED and key not in known]


def find_declared(declared: Iterable[Device]) -> tuple[list[Device], list[DeviceStatus]]:
    """Returns the devices that are there, and a status for each declaration that stands for none."""
    found: dict[tuple[str, str], Device] = {}
    missing = []
    for device in declared:
        try:
            for identity, each in _by_identity(_expanded(device)).items():
                found.setdefault((each.key, identity), replace(each, identity=identity))
        except CoveyError as error:
            missing.append(DeviceStatus(device.name, device.key, device.kind, "missing", note=str(error)))
    return list(found.values()), missing


def _by_identity(members: list[Device]) -> dict[str, Device]:
    """Returns one declaration's devices by identity. Raises RunError if its `count` only repeats one device."""
    identified: dict[str, Device] = {}
    for member in members:
        identity = driver_of(member.kind)(member.name, member.settings).identity()
        first = identified.setdefault(identity, member)
        if first is not member and "count" in member.settings:
            raise RunError(f"{first.name} and {member.name} are one device; give each its address, or remove `count`")
    return identified


def _expanded(device: Device) -> list[Device]:
    """Returns the devices that one declaration stands for."""
    members = driver_of(device.kind)(device.name, device.settings).find()
    if (count := device.settings.get("count", 1)) > 1 and members == {device.name: {}}:
        members = {f"{device.name}-{index}": {} for index in range(count)}
    return [
        replace(
            device, name=name, settings={**_fill_placeholders(device.settings, name, index), **added, "index": index}
        )
        for index, (name, added) in enumerate(itertools.islice(members.items(), device.settings.get("count")))
    ]


def _fill_placeholders(value: Any, name: str, index: int) -> Any:
    """Fills {device.index} and {device.name} into a setting."""
    if isinstance(value, dict):
        return {key: _fill_placeholders(item, name, index) for key, item in value.items()}
    if isinstance(value, list):
        return [_fill_placeholders(item, name, index) for item in value]
    if isinstance(value, str):
        return value.replace("\0device.index\0", str(index)).replace("\0device.name\0", name)
    return value


def status_of(device: Device) -> DeviceStatus:
    with contextlib.closing(DeviceLock(device.identity)) as lock:
        info = lock.read_info()
        queue = [who for who, _ in lock.waiters()]
        if not lock.is_held():
            return DeviceStatus(device.name, device.key, device.kind, "free", queue=queue, note=info.note)
    holder = f"{info.holder}, for {duration(max(1, round(time.time() - info.since)))}"
    state = "booting" if info.state == "booting" else "leased"
    return DeviceStatus(device.name, device.key, device.kind, state, holder=holder, queue=queue)
