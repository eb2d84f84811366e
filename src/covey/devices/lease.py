"""Holds a device or a service for a program outside any run, and takes a lease back from its holder."""

import contextlib
import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Protocol

from msgspec import Struct

from covey.devices.handle import DeviceDaemonHandle
from covey.devices.inventory import DISCOVERED, find_declared, status_of, with_discovered
from covey.devices.locks import DeviceLock
from covey.model.device import DEVICE_PREFIX, Device, DeviceState, DeviceStatus, Service
from covey.model.errors import InputError, RunError, suggest
from covey.model.text import duration, escape_surrogates, to_bytes, to_text
from covey.protocol import device as p

_REVOKE_TIMEOUT = 180


class Lease(Struct, frozen=True):
    """A device that this program holds."""

    name: str
    fields: dict[str, str]
    """What {device.FIELD} stands for."""
    env: dict[str, str]
    """Give these to the programs that use the device: they are then ended with the lease."""
    _daemon_address: bytes


class LeaseProvider(Protocol):
    """What a lease comes from: a daemon on this host, or a server."""

    marks: list[str]  # the variables that the device's users must have
    address: bytes  # the daemon's socket, if it is on this host

    def next_status(self, timeout: float | None) -> p.DaemonStatus | None:
        """Waits for the lease's next state, or returns None after the timeout. Raises a CoveyError if none can come."""

    def wait_until_lost(self) -> None:
        """Returns once the lease is lost or released."""

    def release(self) -> None: ...

    def close(self) -> None:
        """Releases the lease, and returns once the device is as it was found."""


class LocalLeaseProvider(DeviceDaemonHandle):
    """A daemon on this host, as a LeaseProvider."""

    def __init__(self, declared: list[Device], key: str, purpose: str) -> None:
        super().__init__(_candidates(declared, key), config=None, purpose=purpose)
        self.marks = [self.mark, f"{self.mark}_user"]
        self._key = key
        self._received: deque[p.DaemonStatus] = deque()

    def next_status(self, timeout: float | None) -> p.DaemonStatus | None:
        while not self._received:
            if self.channel.closed:
                raise RunError(f"the lease for {self._key} was revoked, or lost, before it began")
            if not select.select([self.channel.fd], [], [], timeout)[0]:
                return None
            self._received += self.channel.receive()
        return self._received.popleft()

    def wait_until_lost(self) -> None:
        while not (self.channel.closed or any(status.state.is_released for status in self._received)):
            self._received = deque(self.channel.receive())


@contextlib.contextmanager
def holding(
    provider: LeaseProvider,
    key: str,
    timeout: float | None,
    on_waiting: Callable[[str], object],
    on_lost: Callable[[], object],
) -> Iterator[Lease]:
    """Waits for a device, and holds it during the block. If it is lost, calls `on_lost` and raises RunError."""
    status = _wait_for_device(provider, key, timeout, on_waiting)
    fields = {name.removeprefix(DEVICE_PREFIX): to_text(value) for name, value in status.values.items()}
    env = {f"COVEY_DEVICE_{name.upper()}": value for name, value in fields.items()} | dict.fromkeys(provider.marks, "1")
    is_over = threading.Event()
    is_lost = threading.Event()
    lock = threading.Lock()

    def watch() -> None:
        provider.wait_until_lost()
        with lock:
            if not is_over.is_set():
                is_lost.set()
                on_lost()

    watcher = threading.Thread(target=watch, name="covey-lease", daemon=True)
    watcher.start()
    try:
        try:
            yield Lease(status.device, fields, env, provider.address)
        finally:
            with lock:
                is_over.set()
    except KeyboardInterrupt:
        if not is_lost.is_set():
            raise
    finally:
        provider.release()
        watcher.join()
    # After a daemon's death, the next holder may have ended the block's programs before that was heard of.
    if is_lost.is_set() or (isinstance(provider, LocalLeaseProvider) and provider.was_killed()):
        raise RunError(f"the lease of {status.device} was revoked, or lost")


def revoke_leases(declared: list[Device], key: str) -> list[DeviceStatus]:
    """Takes back the leases of the devices with this key or name, and returns them once their holders are stopped."""
    revoked = []
    for device in _candidates(declared, key):
        with contextlib.closing(DeviceLock(device.identity)) as lock:
            status = status_of(device)
            if not status.holder:
                continue
            revoked.append(status)
            mark = lock.read_info().mark
            deadline = time.monotonic() + _REVOKE_TIMEOUT
            with lock.revoking(mark):
                while lock.is_held() and lock.read_info().mark == mark:
                    if time.monotonic() > deadline:
                        raise RunError(f"{status.holder} does not let go of {device.name}; is it suspended?")
                    time.sleep(0.02)
    return revoked


@contextlib.contextmanager
def running_service(service: Service, lease: Lease | None) -> Iterator[Mapping[str, str]]:
    """Runs a service during the block, and yields the named groups of its `ready`. Errors leave its name out."""
    if lease and not lease._daemon_address:
        raise InputError("a service cannot start on a device that a server lends; have a task list it in `services`")
    with contextlib.ExitStack() as stack:
        if lease:
            address = lease._daemon_address
        else:
            daemon = stack.enter_context(contextlib.closing(DeviceDaemonHandle(devices=[], config=None, purpose="")))
            daemon.channel.receive()  # it listens once it has reported
            address = daemon.address
        client = stack.enter_context(contextlib.closing(p.DaemonClient(address)))
        values = {DEVICE_PREFIX + name: to_bytes(value) for name, value in lease.fields.items()} if lease else {}
        try:
            started = client.request(p.StartService(service, values, os.getcwdb()), p.PlaceholderValues)
            try:
                yield {group.partition(".")[2]: to_text(value) for group, value in started.values.items()}
                health = client.request(p.CheckHealth(has_failure=False), p.HealthReport)
            finally:
                with contextlib.suppress(p.DaemonError):
                    client.request(p.StopServices(), p.PlaceholderValues)
            if health.crash:
                raise p.DaemonError(p.RequestFailed(health.notes[0].replace(p.DURING_TASK, "")))
        except p.DaemonError as error:
            tail = "".join(f"\n  {line}" for line in to_text(error.reply.console).splitlines()[-20:])
            raise RunError(escape_surrogates(error.reply.reason.replace(f" {service.name}", "", 1) + tail)) from None


def _candidates(declared: list[Device], key: str) -> list[Device]:
    """Returns this host's devices with the key, or else with that name."""
    keyed = with_discovered(declared, [key])
    found, missing = find_declared(keyed or [device for device in declared if key.startswith(device.name)])
    if not keyed:
        found = [device for device in found if key in (device.name, device.name.rpartition("-")[0])]
    if found:
        return found
    if missing:
        raise RunError(f"there is no device for {key}: {missing[0].note}")
    keys = dict.fromkeys([*(device.key for device in declared), *DISCOVERED])
    raise InputError(f"no device has the key or name {key!r}; {suggest(key, keys)}")


def _wait_for_device(
    provider: LeaseProvider, key: str, timeout: float | None, on_waiting: Callable[[str], object]
) -> p.DaemonStatus:
    """Returns the status of the ready device. The timeout counts only while another holder has it."""
    is_queued = False
    while status := provider.next_status(timeout if is_queued else None):
        if status.state is DeviceState.READY:
            return status
        if status.state is DeviceState.FAILED:
            raise RunError(f"cannot use {status.device or key}: {status.note}")
        is_queued = status.state is DeviceState.QUEUED
        if is_queued:
            on_waiting(f"waiting for {status.device}" + (status.note and f", held by {status.note}"))
    raise RunError(f"no device for {key} came free within {duration(timeout or 0)}; see `covey devices`")
