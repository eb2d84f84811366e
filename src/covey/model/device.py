"""Devices and services as they are declared, and the states of a device."""

import enum
from typing import Any

from msgspec import Struct

from covey.model.command import Command

NO_DEVICE = "host"
"""The key that means no device."""
DEVICE_PREFIX = "device."


class DeviceState(enum.Enum):
    """The state of a device within one run. What users see is mapped from this."""

    IDLE = "idle"  # not asked for, or given back
    QUEUED = "queued"  # another process holds it
    BOOTING = "booting"
    READY = "ready"
    CONTENDED = "contended"  # this run holds it, and another process waits for it
    FAILED = "failed"

    @property
    def is_released(self) -> bool:
        """Whether the run neither holds the device nor waits for it."""
        return self in (DeviceState.IDLE, DeviceState.FAILED)


class Device(Struct):
    """A declared device. A host keeps it on disk across a crash, to shut down what it booted."""

    name: str
    kind: str
    key: str
    settings: dict[str, Any] = {}
    hooks: dict[str, Command] = {}
    """The user's own `boot`, `health` and `shutdown`."""
    labels: tuple[tuple[str, tuple[str, ...]], ...] = ()
    identity: str = ""
    """Equal for all declarations of one device. Empty until it has been looked for."""


class DeviceStatus(Struct, frozen=True):
    """A device as `covey devices` lists it."""

    name: str
    key: str
    kind: str
    state: str
    """free, booting, leased, or missing."""
    holder: str = ""
    queue: list[str] = []
    note: str = ""
    """Why it is missing, or was last set aside."""
    worker: str = ""


class OfferedDevice(Struct):
    """A device that a worker offers to a run."""

    status: DeviceStatus
    identity: str
    """Equal for one device on all hosts."""


class Service(Struct, omit_defaults=True):
    """A program that runs beside the tasks that name it, such as a database or an app on a device."""

    name: str
    command: Command
    """With a bundle, the argv is the app's arguments."""
    ready: list[str] = []
    failed: list[str] = []
    timeout: float = 60.0
    grace: float = 2.0
    bundle: bytes = b""
    bundle_id: str = ""
    inputs: list[bytes] = []
    on_device: bool = False
    per_device: bool = False
