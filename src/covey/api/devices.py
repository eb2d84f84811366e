"""Lists devices."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from covey.api.arguments import Path, server_at
from covey.devices.inventory import DISCOVERED
from covey.model.device import Device, DeviceStatus
from covey.model.worker import WorkerConfig
from covey.suite.devices import parse_devices
from covey.suite.suite import SUITE_FILE, Suite, load, parts_of
from covey.worker.host import devices_of

if TYPE_CHECKING:
    from covey.api.running import On


def declared_devices(suite: Suite | Path | None) -> list[Device]:
    if suite is None and not os.path.exists(SUITE_FILE):
        return []
    loaded = suite if isinstance(suite, Suite) else load(suite or SUITE_FILE)
    document, place = parts_of(loaded)
    return parse_devices(document.get("devices", {}), place / "devices", loaded.root)


def list_devices(suite: Suite | Path | None = None, *, on: On = "local", discover: bool = False) -> list[DeviceStatus]:
    """Those of the suite (by default the one here) and of COVEY_DEVICES; with `on`, those of every worker."""
    offer = WorkerConfig(
        devices=declared_devices(suite), device_keys=[*DISCOVERED] if discover else [], lists_devices=True
    )
    if server := server_at(on):
        from covey.client.lease import devices_on

        return devices_on(server, offer.devices, offer.device_keys)
    if on == "local":
        return [offered.status for offered in devices_of(offer)[1]]
    from covey.api.workers import devices_of_workers

    return devices_of_workers(on, offer)
