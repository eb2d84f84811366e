"""The jobs that go to the workers without a run: to look at them, or to hold one of their devices."""

import contextlib
import os
from collections.abc import Iterator

from msgspec.structs import replace

from covey.backends.backend import WorkerLost
from covey.client.snapshot import UploadedFileSystem
from covey.coordinator.inspection import checked_workers
from covey.coordinator.workers import WorkerRegistry
from covey.model.device import DEVICE_PREFIX, DeviceState
from covey.model.errors import InputError, RunError, suggest
from covey.model.request import RunOptions, Selection
from covey.model.text import escape_surrogates, to_text
from covey.model.worker import WorkerConfig
from covey.protocol import http
from covey.protocol.worker import AcquireDevice, DeviceUpdate, ReleaseDevice
from covey.server import job_protocol as j
from covey.server.confinement import check_devices
from covey.server.jobs.connection import ServerConnection, plan_of
from covey.server.uploads import UploadedSuite
from covey.suite.plan import Plan
from covey.suite.suite import Suite


def inspect(order: j.InspectWorkers, connection: ServerConnection) -> None:
    config = WorkerConfig(device_keys=order.keys)
    uploaded = UploadedSuite(os.fsdecode(order.store), order.parts) if order.parts else None
    with _workers(connection, order, config, uploaded) as registry:
        workers = [registry.workers[name] for name in sorted(registry.workers)]
        devices = [replace(each.status, worker=worker.name) for worker in workers for each in worker.devices]
        inspections = [registry.inspections[name] for name in sorted(registry.inspections)]
        connection.send(j.InspectWorkersReply(http.WorkerList(inspections, devices)))


def hold(order: j.HoldDevice, connection: ServerConnection) -> None:
    """Holds the first of the devices to be ready, until the server closes the connection or the device is lost."""
    config = WorkerConfig(device_keys=[order.key], purpose=f"a lease of {order.user}'s")
    with _workers(connection, order, config, None) as registry:
        backend = registry.backend
        wanted = _candidates(registry, order.key, bool(order.reserved_groups))
        is_held = False
        for slot, device in wanted:
            backend.send(slot, AcquireDevice(device))
        while wanted:
            for event in backend.wait(1):
                if isinstance(event, WorkerLost):
                    wanted = [each for each in wanted if registry.worker_of(each[0]).name != event.name]
                if not (isinstance(event, DeviceUpdate) and (event.slot, event.device) in wanted):
                    continue
                own = event.slot, event.device
                info = http.LeaseInfo("", "queued", event.device, registry.worker_of(event.slot).name, event.note)
                if event.state.is_released:
                    wanted.remove(own)
                    if not (wanted or is_held):
                        raise RunError(f"cannot use {event.device}: {event.note}")
                elif event.state is DeviceState.QUEUED:
                    connection.send(j.LeaseUpdated(info))
                elif event.state is DeviceState.READY and not is_held:
                    for slot, device in set(wanted) - {own}:
                        backend.send(slot, ReleaseDevice(device))
                    wanted = [own]
                    is_held = True
                    for name, value in event.values.items():
                        info.fields[name.removeprefix(DEVICE_PREFIX)] = escape_surrogates(to_text(value))
                    connection.send(j.LeaseUpdated(replace(info, state="held")))
        raise RunError("the device or its worker was lost")


def _candidates(registry: WorkerRegistry, key: str, has_reservations: bool) -> list[tuple[int, str]]:
    """Returns the slot and name of a free device with this key or name, or else those of all such devices."""
    devices = [(worker.first_slot, each.status) for worker in registry.workers.values() for each in worker.devices]
    meant = [(slot, status) for slot, status in devices if key in (status.key, status.name)]
    if not meant:
        keys = dict.fromkeys(status.key for _, status in devices)
        reserved = "; some workers are reserved for others, as `covey reserve` shows" if has_reservations else ""
        raise InputError(f"no device has the key or name {key!r}; {suggest(key, keys)}{reserved}")
    present = [(slot, status) for slot, status in meant if status.state != "missing"]
    if not present:
        raise RunError(f"there is no device for {key}: {meant[0][1].note}")
    free = [(slot, status) for slot, status in present if not status.holder]
    return [(slot, status.name) for slot, status in free[:1] or present]


@contextlib.contextmanager
def _workers(
    connection: ServerConnection,
    order: j.InspectWorkers | j.HoldDevice,
    config: WorkerConfig,
    uploaded: UploadedSuite | None,
) -> Iterator[WorkerRegistry]:
    config = replace(config, devices=order.devices, lists_devices=True, reserved_groups=order.reserved_groups)
    if order.workers.config.is_confined:
        check_devices(order.devices)
    bundle = uploaded.bundle() if uploaded else None
    plan = plan_of(bundle, order.workers) if bundle else Plan(Suite("/").task("none", run="true"), Selection(), {})
    files = uploaded.snapshot() if uploaded else UploadedFileSystem(b"", [])
    with (
        connection.backend_factory(order.workers, config, plan, files, bundle) as factory,
        checked_workers(factory, plan, bundle.options if bundle else RunOptions()) as registry,
    ):
        yield registry
