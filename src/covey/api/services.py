"""Runs a service outside a run."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Unpack

from covey.api.leasing import Lease
from covey.devices.handle import DeviceDaemonHandle
from covey.model.device import DEVICE_PREFIX
from covey.model.errors import InputError, RunError
from covey.model.text import escape_surrogates, to_bytes, to_text
from covey.protocol import device as s
from covey.suite.place import Place
from covey.suite.services import parse_services

if TYPE_CHECKING:
    from covey.suite.typed import ServiceFields


@contextlib.contextmanager
def service(*, device: Lease | None = None, **fields: Unpack[ServiceFields]) -> Iterator[Mapping[str, str]]:
    """Runs a service, with the fields of a suite's, and yields the named groups of its `ready` once it is."""
    name = f"s{os.urandom(2).hex()}"
    (parsed,) = parse_services({name: fields}, _Unnamed(), os.getcwd(), ()).values()
    if (parsed.per_device and not device) or not isinstance(device, Lease | None):
        raise InputError("the service needs a device; pass as device= what covey.lease yields")
    if device and not device._door:
        raise InputError("a service cannot start on a device that a server lends; have a task list it in `services`")
    with contextlib.ExitStack() as stack:
        if not device:
            (steward := stack.enter_context(contextlib.closing(DeviceDaemonHandle([], None, "")))).channel.receive()
        line = stack.enter_context(contextlib.closing(s.DaemonClient(device._door if device else steward.address)))
        values = {DEVICE_PREFIX + field: to_bytes(value) for field, value in device.fields.items()} if device else {}
        try:
            served = line.ask(s.StartService(parsed, values, os.getcwdb()), s.PlaceholderValues)
            try:
                yield {group.partition(".")[2]: to_text(value) for group, value in served.values.items()}
                reviewed = line.ask(s.CheckHealth(False), s.HealthReport)
            finally:
                with contextlib.suppress(s.DaemonError):
                    line.ask(s.StopServices(), s.PlaceholderValues)
            if reviewed.crash:
                raise s.DaemonError(s.RequestFailed(reviewed.notes[0].replace(" during the task", "")))
        except s.DaemonError as refusal:
            tail = "".join(f"\n  {line}" for line in to_text(refusal.refused.console).splitlines()[-20:])
            raise RunError(escape_surrogates(refusal.refused.reason.replace(f" {name}", "", 1) + tail)) from None


class _Unnamed(Place):
    def __str__(self) -> str:
        return ".".join(["the service", *map(str, self.path[1:])])
