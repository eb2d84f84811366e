"""Lists devices, and holds a device or a service outside a run."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Unpack

from covey.api.arguments import On, Path, server_at
from covey.devices.inventory import DISCOVERED
from covey.devices.lease import Lease, LeaseProvider, LocalLeaseProvider, holding, revoke_leases, running_service
from covey.model.device import NO_DEVICE, Device, DeviceStatus
from covey.model.errors import InputError
from covey.model.text import escape_surrogates
from covey.model.worker import WorkerConfig
from covey.suite import scalars
from covey.suite.devices import parse_devices
from covey.suite.place import Place
from covey.suite.services import parse_services
from covey.suite.suite import SUITE_FILE, Suite, document_of, load
from covey.suite.template import PlaceholderScope
from covey.worker import host

if TYPE_CHECKING:
    from covey.suite.typed import ServiceFields


def suite_devices(suite: Suite | Path | None) -> list[Device]:
    """Returns the devices that a suite declares: by default the one here, if there is one."""
    if suite is None and not os.path.exists(SUITE_FILE):
        return []
    loaded = suite if isinstance(suite, Suite) else load(suite or SUITE_FILE)
    document, place = document_of(loaded)
    return parse_devices(document.get("devices", {}), place / "devices", loaded.root)


def list_devices(suite: Suite | Path | None = None, *, on: On = "local", discover: bool = False) -> list[DeviceStatus]:
    """Lists the devices of the suite (by default the one here) and of COVEY_DEVICES; with `on`, on every worker."""
    keys = list(DISCOVERED) if discover else []
    config = WorkerConfig(devices=suite_devices(suite), device_keys=keys, lists_devices=True)
    if server := server_at(on):
        from covey.client.lease import devices_on

        return devices_on(server, config.devices, keys)
    if on == "local":
        return [offered.status for offered in host.find_devices(config)[1]]
    from covey.backends.spec import backend_spec
    from covey.coordinator.inspection import devices_of_workers

    return devices_of_workers(backend_spec(on), config)


@contextlib.contextmanager
def lease(
    key: str, suite: Suite | Path | None = None, *, wait: float | str | None = None, on: On = "local"
) -> Iterator[Lease]:
    """Holds a device with this key or name, booted and healthy. If the lease is revoked, the block raises RunError."""
    purpose = escape_surrogates(os.path.basename(sys.argv[0]) or "python")
    with leased(key, suite, wait, on, purpose=purpose, on_waiting=lambda _: None, on_lost=_interrupt) as held:
        yield held


@contextlib.contextmanager
def leased(
    key: str,
    suite: Suite | Path | None,
    wait: float | str | None,
    on: On,
    *,
    purpose: str,
    on_waiting: Callable[[str], object],
    on_lost: Callable[[], object],
) -> Iterator[Lease]:
    """Holds a device as `lease` does, and calls `on_waiting` while it is busy and `on_lost` if it is taken away."""
    timeout = None if wait is None else scalars.seconds(wait, Place("--wait"), zero=True)
    if key == NO_DEVICE:
        raise InputError(f"the key {NO_DEVICE!r} means no device, so there is nothing to lease")
    key = _checked_key(key)
    provider: LeaseProvider
    if server := server_at(on):
        from covey.client.lease import ServerLeaseProvider

        provider = ServerLeaseProvider(server, suite_devices(suite), key)
    else:
        provider = LocalLeaseProvider(_local_devices(suite, on), key, purpose)
    with contextlib.closing(provider), holding(provider, key, timeout, on_waiting, on_lost) as held:
        yield held


def revoke(key: str, suite: Suite | Path | None = None, *, on: On = "local") -> list[DeviceStatus]:
    """Takes back the leases of the devices with this key or name. Returns them once their holders are stopped."""
    if server := server_at(on):
        return server.send("DELETE", "/leases", None, list[DeviceStatus], key=_checked_key(key))
    return revoke_leases(_local_devices(suite, on), _checked_key(key))


def _checked_key(key: object) -> str:
    if not isinstance(key, str):
        raise InputError(f"a device's key or name is a string, not {key!r}")
    return escape_surrogates(key)


def _local_devices(suite: Suite | Path | None, on: On) -> list[Device]:
    if on != "local":
        raise InputError(f"--on {on}: only this host or a server lends devices; run `covey lease` on the worker")
    return host.declared_devices(WorkerConfig(devices=suite_devices(suite)))


def _interrupt() -> None:
    """Raises KeyboardInterrupt in the main thread."""
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)


@contextlib.contextmanager
def service(*, device: Lease | None = None, **fields: Unpack[ServiceFields]) -> Iterator[Mapping[str, str]]:
    """Runs a service, with the fields of a suite's, and yields the named groups of its `ready` once it is."""
    name = f"s{os.urandom(2).hex()}"
    (parsed,) = parse_services({name: fields}, _ServicePlace(), os.getcwd(), PlaceholderScope(())).values()
    if (parsed.per_device and not device) or not isinstance(device, Lease | None):
        raise InputError("the service needs a device; pass as device= what covey.lease yields")
    with running_service(parsed, device) as values:
        yield values


class _ServicePlace(Place):
    """The place of a field of `covey.service`, whose name means nothing to the user."""

    def __str__(self) -> str:
        return ".".join(["the service", *map(str, self.path[1:])])
