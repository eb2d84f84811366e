"""Refuses, on a server with --isolate, the devices whose commands would run outside a task's sandbox."""

from collections.abc import Iterable

from covey.model.device import Device
from covey.model.errors import InputError

_WITHIN_THE_SANDBOX = ("command", "qemu")


def check_devices(devices: Iterable[Device]) -> None:
    """Raises InputError for a user's device that would have the worker run something outside a task's sandbox."""
    for device in devices:
        if device.hooks or device.kind not in _WITHIN_THE_SANDBOX:
            what = f"`{min(device.hooks)}`" if device.hooks else f"kind {device.kind}"
            raise InputError(
                f"devices.{device.name}: the server isolates tasks, and its {what} would run outside of them; "
                "leave it out of the suite, and ask an admin to declare it on the worker, with --devices"
            )
