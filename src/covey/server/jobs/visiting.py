"""The jobs that go to the workers without a run: to look at them, or to hold one of their devices."""

import contextlib
import os
from collections.abc import Iterator

from msgspec.structs import replace

from covey.api.workers import opened_backend
from covey.backends.backend import Backend, WorkerLost
from covey.client.snapshot import Snapshot
from covey.coordinator.workers import WorkerRegistry, mustered
from covey.model.device import DEVICE_PREFIX, DeviceState
from covey.model.errors import InputError, RunError, suggest
from covey.model.request import Selection
from covey.model.text import escape_surrogates, to_text
from covey.model.worker import WorkerConfig
from covey.protocol import http
from covey.protocol.worker import DeviceUpdate, Lend
from covey.server.jobs import protocol as j
from covey.server.jobs.line import ServerConnection
from covey.server.jobs.site import open_site, plan_of
from covey.server.uploads import Uploaded
from covey.suite.plan import Plan
from covey.suite.suite import Suite
from covey.system.fs import temporary_folder


def inspect(work: j.InspectWorkers, line: ServerConnection) -> None:
    offer = WorkerConfig(
        devices=work.devices, device_keys=work.keys, lists_devices=True, reserved_groups=work.reserved_groups
    )
    uploaded = Uploaded(os.fsdecode(work.store), work.parts) if work.parts else None
    with _visit(line, work.workers, offer, uploaded) as (_, roster):
        workers = [roster.workers[name] for name in sorted(roster.workers)]
        devices = [replace(each.status, worker=worker.name) for worker in workers for each in worker.devices]
        line.say(
            j.WorkersInspected(http.Workers([roster.inspections[name] for name in sorted(roster.inspections)], devices))
        )


def hold(work: j.HoldDevice, line: ServerConnection) -> None:
    """Until the server hangs up, or the device is lost."""
    offer = WorkerConfig(
        devices=work.devices, device_keys=[work.key], lists_devices=True, reserved_groups=work.reserved_groups
    )
    offer.purpose = f"a lease of {work.user}'s"
    with _visit(line, work.workers, offer, None) as (backend, roster):
        asked = _candidates(roster, work.key, bool(work.reserved_groups))
        held = None
        for slot, device in asked:
            backend.send(slot, Lend(device, True))
        while asked:
            for news in backend.wait(1):
                if isinstance(news, WorkerLost):
                    asked = [each for each in asked if roster.worker_of(each[0]).name != news.name]
                elif isinstance(news, DeviceUpdate) and (place := (news.slot, news.device)) in asked:
                    info = http.LeaseInfo("", "queued", news.device, roster.worker_of(news.slot).name, news.note)
                    if news.state.is_released:
                        asked.remove(place)
                        if not (asked or held):
                            raise RunError(f"cannot use {news.device}: {news.note}")
                    elif news.state == DeviceState.QUEUED:
                        line.say(j.LeaseUpdated(info))
                    elif news.state == DeviceState.READY and not held:
                        for slot, device in {*asked} - {place}:
                            backend.send(slot, Lend(device, False))
                        asked = [place]
                        held = place
                        fields = {
                            key.removeprefix(DEVICE_PREFIX): escape_surrogates(to_text(v))
                            for key, v in news.values.items()
                        }
                        line.say(j.LeaseUpdated(replace(info, state="held", fields=fields)))
        raise RunError("the device or its worker was lost")


def _candidates(roster: WorkerRegistry, key: str, is_barred: bool) -> list[tuple[int, str]]:
    """A free one, or else all, of which the first to come is kept."""
    devices = [(worker.first_slot, each.status) for worker in roster.workers.values() for each in worker.devices]
    if not (meant := [(slot, status) for slot, status in devices if key in (status.key, status.name)]):
        keys = dict.fromkeys(status.key for _, status in devices)
        reserved = "; some workers are reserved for others, as `covey reserve` shows" * is_barred
        raise InputError(f"no device has the key or name {key!r}; {suggest(key, keys)}{reserved}")
    if not (present := [pair for pair in meant if pair[1].state != "missing"]):
        raise RunError(f"there is no device for {key}: {meant[0][1].note}")
    return [(slot, status.name) for slot, status in [pair for pair in present if not pair[1].holder][:1] or present]


@contextlib.contextmanager
def _visit(
    line: ServerConnection, pool: j.ServerWorkers, offer: WorkerConfig, uploaded: Uploaded | None
) -> Iterator[tuple[Backend, WorkerRegistry]]:
    bundle = uploaded.bundle() if uploaded else None
    plan = plan_of(bundle) if bundle else Plan(Suite("/").task("none", run="true"), Selection(), {})
    disk = uploaded.snapshot() if uploaded else Snapshot(b"", [])
    with (
        open_site(line, pool, offer, plan, disk, bundle) as site,
        temporary_folder("covey-visit-") as state,
        opened_backend(site, state) as backend,
    ):
        yield backend, mustered(backend, plan, site.only, (bundle and bundle.options.wait) or 0)
