"""Lends devices outside a run, and takes them back."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from msgspec import Struct

from covey.api.arguments import Path, server_at
from covey.api.devices import declared_devices
from covey.devices.handle import DeviceDaemonHandle
from covey.devices.inventory import DISCOVERED, look_for, status_of, with_discovered
from covey.devices.locks import DeviceLock
from covey.model.device import DEVICE_PREFIX, NO_DEVICE, Device, DeviceState, DeviceStatus
from covey.model.errors import InputError, RunError, suggest
from covey.model.text import duration, escape_surrogates, to_text
from covey.model.worker import WorkerConfig
from covey.suite import scalars
from covey.suite.place import Place
from covey.suite.suite import Suite
from covey.worker import host

if TYPE_CHECKING:
    from covey.api.running import On
    from covey.client.runs import ServerClient

_REVOKE_WITHIN = 180


class Lease(Struct, frozen=True):
    name: str
    fields: dict[str, str]
    """What {device.FIELD} stands for."""
    env: dict[str, str]
    """Give these to the programs that use the device: they are then ended with the lease."""
    _door: bytes


def _checked(key: object) -> str:
    if not isinstance(key, str):
        raise InputError(f"a device's key or name is a string, not {key!r}")
    return escape_surrogates(key)


def _candidates(key: str, suite: Suite | Path | None) -> list[Device]:
    """By key, or else by name."""
    key = _checked(key)
    declared = host.declared_devices(WorkerConfig(devices=declared_devices(suite)))
    keyed = with_discovered(declared, [key])
    found, missing = look_for(keyed or [device for device in declared if key.startswith(device.name)])
    if not keyed:
        found = [device for device in found if key in (device.name, device.name.rpartition("-")[0])]
    if found:
        return found
    if missing:
        raise RunError(f"there is no device for {key}: {missing[0].note}")
    keys = dict.fromkeys([*(device.key for device in declared), *DISCOVERED])
    raise InputError(f"no device has the key or name {key!r}; {suggest(key, keys)}")


@contextlib.contextmanager
def lease(
    key: str, suite: Suite | Path | None = None, *, wait: float | str | None = None, on: On = "local"
) -> Iterator[Lease]:
    """Holds a device with this key or name, booted and healthy. If the lease is revoked, the block raises RunError."""
    purpose = escape_surrogates(os.path.basename(sys.argv[0]) or "python")
    with leased(key, suite, wait, on, purpose, lambda _: None, _interrupt) as held:
        yield held


def _lender(on: On) -> ServerClient | None:
    if not (server := server_at(on)) and on != "local":
        raise InputError(f"--on {on}: only this host or a server lends devices; run `covey lease` on the worker")
    return server


def _interrupt() -> None:
    """Raises KeyboardInterrupt in the main thread."""
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)


@contextlib.contextmanager
def leased(
    key: str,
    suite: Suite | Path | None,
    wait: float | str | None,
    on: On,
    purpose: str,
    say: Callable[[str], object],
    on_revoked: Callable[[], object],
) -> Iterator[Lease]:
    seconds = None if wait is None else scalars.seconds(wait, Place("--wait"), zero=True)
    if key == NO_DEVICE:
        raise InputError(f"the key {NO_DEVICE!r} means no device, so there is nothing to lease")
    if server := _lender(on):
        from covey.client.lease import RemoteLease

        with contextlib.closing(RemoteLease(server, declared_devices(suite), _checked(key))) as remote:
            remote.await_device(seconds, say)
            with _guarded(remote.info.device, remote.await_loss, remote.close, on_revoked):
                yield Lease(
                    remote.info.device, remote.info.fields, _variables(remote.info.fields) | {remote.mark: "1"}, b""
                )
        return
    with contextlib.closing(DeviceDaemonHandle(_candidates(key, suite), None, purpose)) as steward:
        name, values = _await_device(steward, key, seconds, say)
        fields = {field.removeprefix(DEVICE_PREFIX): to_text(value) for field, value in values.items()}

        def await_loss() -> None:
            while not (steward.channel.closed or any(r.state.is_released for r in steward.channel.receive())):
                pass

        with _guarded(name, await_loss, steward.dismiss, on_revoked):
            marks = {steward.mark: "1", f"{steward.mark}_user": "1"}
            yield Lease(name, fields, _variables(fields) | marks, steward.address)
        if steward.was_killed():  # the next holder may have ended the block's programs before that was heard of
            raise _lost(name)


def _lost(name: str) -> RunError:
    return RunError(f"the lease of {name} was revoked, or lost")


def _variables(fields: dict[str, str]) -> dict[str, str]:
    return {f"COVEY_DEVICE_{field.upper()}": value for field, value in fields.items()}


@contextlib.contextmanager
def _guarded(
    name: str, await_loss: Callable[[], None], let_go: Callable[[], None], on_revoked: Callable[[], object]
) -> Iterator[None]:
    is_over = threading.Event()
    is_lost = threading.Event()
    turn = threading.Lock()

    def watch() -> None:
        await_loss()
        with turn:
            if not is_over.is_set():
                is_lost.set()
                on_revoked()

    (watcher := threading.Thread(target=watch, name="covey-lease", daemon=True)).start()
    try:
        try:
            yield
        finally:
            with turn:
                is_over.set()
    except KeyboardInterrupt:
        if not is_lost.is_set():
            raise
    finally:
        let_go()
        watcher.join()
    if is_lost.is_set():
        raise _lost(name)


def _await_device(
    steward: DeviceDaemonHandle, key: str, seconds: float | None, say: Callable[[str], object]
) -> tuple[str, dict[str, bytes]]:
    patience = None
    while not steward.channel.closed:
        if not select.select([steward.channel.fd], [], [], patience)[0]:
            raise RunError(f"no device for {key} came free within {duration(seconds or 0)}; see `covey devices`")
        for report in steward.channel.receive():
            patience = seconds if report.state == DeviceState.QUEUED else None
            if report.state == DeviceState.READY:
                return report.device, report.values
            if report.state == DeviceState.FAILED:
                raise RunError(f"cannot use {report.device or key}: {report.note}")
            if report.state == DeviceState.QUEUED:
                say(f"waiting for {report.device}" + (report.note and f", held by {report.note}"))
    raise RunError(f"the lease for {key} was revoked, or lost, before it began")


def revoke(key: str, suite: Suite | Path | None = None, *, on: On = "local") -> list[DeviceStatus]:
    """Takes back the leases of the devices with this key or name. Returns them once their holders are stopped."""
    if server := _lender(on):
        return server.send("DELETE", "/leases", None, list[DeviceStatus], key=_checked(key))
    revoked = []
    for device in _candidates(key, suite):
        with contextlib.closing(DeviceLock(device.identity)) as lock:
            status = status_of(device)
            mark = lock.card().mark
            deadline = time.monotonic() + _REVOKE_WITHIN
            if status.holder:
                revoked.append(status)
                with lock.revoking(mark):
                    while lock.is_held() and lock.card().mark == mark:
                        if time.monotonic() > deadline:
                            raise RunError(f"{status.holder} does not let go of {device.name}; is it suspended?")
                        time.sleep(0.02)
    return revoked
