"""Inspects the server's workers for its users, and leases them devices. A job does each of these."""

import asyncio
import os
import secrets
import time

from msgspec import DecodeError, Struct, msgpack
from msgspec.structs import replace

from covey.model.device import Device, DeviceStatus
from covey.model.errors import CoveyError, InputError
from covey.protocol import http
from covey.server import job_protocol as j
from covey.server.accounts import Accounts, User
from covey.server.errors import Conflict, Forbidden, NotFound, RequestError
from covey.server.job_connection import start_job

_SURVEY_LIFETIME = 10.0
_MAX_INSPECTION_JOBS = 4
_MAX_LEASES = 20


class WorkerInspector:
    """Starts the jobs that list and check the server's workers and their devices, and caches the latest list."""

    def __init__(self, pool: j.ServerWorkers, accounts: Accounts) -> None:
        self._pool = pool
        self._accounts = accounts
        self._job_limit = asyncio.Semaphore(_MAX_INSPECTION_JOBS)
        self._latest: asyncio.Task[http.WorkerList] | None = None
        self._latest_done: asyncio.Task[http.WorkerList] | None = None
        self._stale_at = 0.0

    async def survey(self, fresh: bool = False) -> http.WorkerList:
        """Lists all workers. That starts an agent on each, so the last list is served while the next is made."""
        if self._latest and self._latest.done():
            self._latest_done = self._latest
        if not self._latest or (self._latest.done() and (fresh or time.monotonic() > self._stale_at)):
            self._latest = asyncio.create_task(self._inspect(j.InspectWorkers(self._pool, reserved_groups=[])))
            self._latest.add_done_callback(lambda task: task.cancelled() or task.exception())  # or asyncio logs it
            self._stale_at = time.monotonic() + _SURVEY_LIFETIME
        return await asyncio.shield(self._latest_done if self._latest_done and not fresh else self._latest)

    async def check(self, user: User, store: str, parts: http.UploadParts) -> http.WorkerList:
        """Tries an uploaded suite's tools and checks on the workers that the user may use."""
        forbidden = self._accounts.forbidden_groups(user)
        return await self._inspect(j.InspectWorkers(self._pool, forbidden, store=os.fsencode(store), parts=parts))

    async def devices(self, user: User, wanted: http.DeviceQuery) -> list[DeviceStatus]:
        order = j.InspectWorkers(self._pool, self._accounts.forbidden_groups(user), _declared(wanted), wanted.keys)
        return (await self._inspect(order)).devices

    async def _inspect(self, order: j.InspectWorkers) -> http.WorkerList:
        async with self._job_limit, start_job(order) as job:
            return (await job.expect(j.InspectWorkersReply)).workers


class _LeaseEntry(Struct):
    """A user's lease of a device, and the task whose job holds it."""

    user: User
    key: str
    info: http.LeaseInfo
    renewed: float
    task: "asyncio.Task[None] | None" = None


class LeaseTable:
    """The devices that users have leased through the server. A lease lasts only while its user renews it."""

    def __init__(self, pool: j.ServerWorkers, accounts: Accounts) -> None:
        self._pool = pool
        self._accounts = accounts
        self._leases: dict[str, _LeaseEntry] = {}

    def add(self, user: User, wanted: http.DeviceQuery) -> http.LeaseInfo:
        if len(wanted.keys) != 1:
            raise RequestError("a lease is for one key")
        states = [lease.info.state for lease in self._leases.values() if lease.user == user]
        if sum(state not in ("refused", "over") for state in states) >= _MAX_LEASES:
            raise Conflict(f"a user may have {_MAX_LEASES} leases; end one first")
        forbidden = self._accounts.forbidden_groups(user)
        order = j.HoldDevice(self._pool, forbidden, _declared(wanted), key=wanted.keys[0], user=user.name)
        lease = _LeaseEntry(user, order.key, http.LeaseInfo(secrets.token_hex(16)), renewed=time.monotonic())
        self._leases[lease.info.id] = lease
        lease.task = asyncio.create_task(self._hold(lease, order))
        return lease.info

    def renew(self, user: User, id: str) -> http.LeaseInfo:
        lease = self._find(user, id)
        if lease.info.state != "over":
            lease.renewed = time.monotonic()
        return lease.info

    async def release(self, user: User, id: str) -> None:
        await self._end(self._find(user, id))

    async def revoke(self, user: User, key: str) -> list[DeviceStatus]:
        """Marks the leases of a key or device as over, and waits while their holders stop their commands."""
        held = [each for each in self._leases.values() if each.info.state == "held"]
        matching = [each for each in held if key in (each.key, each.info.device)]
        revoked = [each for each in matching if user.is_admin or each.user == user]
        if matching and not revoked:
            raise Forbidden(f"{key} is leased by another user; only they or an admin can take it back")
        for lease in revoked:
            lease.info = replace(lease.info, state="over", note="the lease was revoked")
        if tasks := [lease.task for lease in revoked if lease.task]:
            await asyncio.wait(tasks)
        return [
            DeviceStatus(each.info.device, each.key, "", "leased", holder=each.user.name, worker=each.info.worker)
            for each in revoked
        ]

    async def expire(self, max_age: float = http.LEASE_TIMEOUT) -> None:
        """Ends the leases that have not been renewed for so many seconds."""
        overdue = [lease for lease in self._leases.values() if time.monotonic() >= lease.renewed + max_age]
        await asyncio.gather(*map(self._end, overdue))

    def _find(self, user: User, id: str) -> _LeaseEntry:
        lease = self._leases.get(id)
        if not lease or lease.user != user:
            raise NotFound("you have no such lease; it may have run out")
        return lease

    async def _end(self, lease: _LeaseEntry) -> None:
        if self._leases.pop(lease.info.id, None) and lease.task:
            lease.task.cancel()
            await asyncio.wait([lease.task])

    async def _hold(self, lease: _LeaseEntry, order: j.HoldDevice) -> None:
        try:
            async with start_job(order) as job:
                while True:
                    lease.info = replace((await job.expect(j.LeaseUpdated)).info, id=lease.info.id)
        except (CoveyError, OSError) as error:
            state = "refused" if isinstance(error, InputError) else "over"
            lease.info = replace(lease.info, state=state, note=str(error))


def _declared(wanted: http.DeviceQuery) -> list[Device]:
    try:
        return msgpack.decode(wanted.declared, type=list[Device]) if wanted.declared else []
    except (DecodeError, RecursionError, UnicodeError) as error:
        advice = "use the server's version of covey"
        raise RequestError(f"the server cannot read the devices ({error}); {advice}") from None
