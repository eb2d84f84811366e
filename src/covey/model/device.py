"""Devices and services, as they are declared."""

from typing import Any, Literal

from msgspec import Struct

from covey.model.command import Command

HOST = "host"
"""The key that means no device."""
DEVICE = "device."

Standing = Literal["idle", "queued", "coming", "ready", "wanted", "out"]
"""Within one run: not asked for; behind another holder; on its way up; ours; ours but awaited by another; set aside."""


class Device(Struct):
    """A worker keeps these across crashes, to shut down what it booted."""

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


class Offered(Struct):
    """A device as the dispatcher knows it."""

    status: DeviceStatus
    identity: str
    """Across hosts."""


class Service(Struct, omit_defaults=True):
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
