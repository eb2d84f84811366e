"""Looks at the server's workers for its users, and lends them devices."""

import asyncio
import os
import secrets
import time

from msgspec import DecodeError, Struct, msgpack
from msgspec.structs import replace

from covey.model.device import Device, DeviceStatus
from covey.model.errors import CoveyError, InputError
from covey.protocol import http
from covey.server.accounts import Accounts, User
from covey.server.errors import Conflict, Forbidden, NotFound, Refusal
from covey.server.jobs import protocol as j
from covey.server.jobs.process import started

_FRESH_FOR = 10.0
_MAX_LEASES = 20


class _Lease(Struct):
    user: User
    key: str
    info: http.LeaseInfo
    renewed: float
    task: "asyncio.Task[None] | None" = None


class Workers:
    def __init__(self, pool: j.ServerWorkers, accounts: Accounts) -> None:
        self._pool = pool
        self._accounts = accounts
        self._turns = asyncio.Semaphore(4)
        self._survey: asyncio.Task[http.Workers] | None = None
        self._last: asyncio.Task[http.Workers] | None = None
        self._surveyed = 0.0
        self._leases: dict[str, _Lease] = {}

    async def survey(self, is_fresh: bool = False) -> http.Workers:
        """It starts an agent on each, so a page that is open gets the last one while the next is made."""
        if self._survey and self._survey.done():
            self._last = self._survey
        if not self._survey or (self._survey.done() and (is_fresh or time.monotonic() > self._surveyed + _FRESH_FOR)):
            self._survey = asyncio.create_task(self._look(j.InspectWorkers(self._pool, [])))
            self._surveyed = time.monotonic()
            self._survey.add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(self._last if self._last and not is_fresh else self._survey)

    async def check(self, user: User, store: str, parts: http.Parts) -> http.Workers:
        barred = self._accounts.groups_barred_to(user)
        return await self._look(j.InspectWorkers(self._pool, barred, store=os.fsencode(store), parts=parts))

    async def devices(self, user: User, wanted: http.Devices) -> list[DeviceStatus]:
        barred = self._accounts.groups_barred_to(user)
        return (await self._look(j.InspectWorkers(self._pool, barred, _declared(wanted), wanted.keys))).devices

    async def _look(self, work: j.InspectWorkers) -> http.Workers:
        async with self._turns, started(work) as job:
            return (await job.answer(j.WorkersInspected)).workers

    # Leases

    def lease(self, user: User, wanted: http.Devices) -> http.LeaseInfo:
        if len(wanted.keys) != 1:
            raise Refusal("a lease is for one key")
        if (
            sum(each.user == user and each.info.state not in ("refused", "over") for each in self._leases.values())
            >= _MAX_LEASES
        ):
            raise Conflict(f"a user may have {_MAX_LEASES} leases; end one first")
        work = j.HoldDevice(
            self._pool, self._accounts.groups_barred_to(user), _declared(wanted), wanted.keys[0], user.name
        )
        lease = _Lease(user, work.key, http.LeaseInfo(secrets.token_hex(16)), time.monotonic())
        self._leases[lease.info.id] = lease
        lease.task = asyncio.create_task(self._hold(lease, work))
        return lease.info

    def renew(self, user: User, id: str) -> http.LeaseInfo:
        (lease := self._own(user, id)).renewed = time.monotonic()
        return lease.info

    async def give_back(self, user: User, id: str) -> None:
        await self._end(self._own(user, id))

    async def revoke(self, user: User, key: str) -> list[DeviceStatus]:
        """Each holder gets the time to stop its command."""
        held = [each for each in self._leases.values() if each.info.state == "held"]
        if not (meant := [each for each in held if key in (each.key, each.info.device)]):
            return []
        if not (meant := [each for each in meant if user.is_admin or each.user == user]):
            raise Forbidden(f"{key} is leased by another user; only they or an admin can take it back")
        for lease in meant:
            lease.info = replace(lease.info, state="over", note="the lease was revoked")
        while tasks := [lease.task for lease in meant if lease.task and not lease.task.done()]:
            await asyncio.wait(tasks)
        return [DeviceStatus(e.info.device, e.key, "", "leased", e.user.name, worker=e.info.worker) for e in meant]

    async def end_neglected(self, after: float = http.LEASE_LASTS) -> None:
        overdue = [lease for lease in self._leases.values() if time.monotonic() >= lease.renewed + after]
        await asyncio.gather(*map(self._end, overdue))

    def _own(self, user: User, id: str) -> _Lease:
        if not (lease := self._leases.get(id)) or lease.user != user:
            raise NotFound("you have no such lease; it may have run out")
        if lease.info.state == "over":
            lease = replace(lease)  # renewing does not keep it
        return lease

    async def _end(self, lease: _Lease) -> None:
        if self._leases.pop(lease.info.id, None) and lease.task:
            lease.task.cancel()
            await asyncio.wait([lease.task])

    async def _hold(self, lease: _Lease, work: j.HoldDevice) -> None:
        try:
            async with started(work) as job:
                while True:
                    lease.info = replace((await job.answer(j.LeaseUpdated)).info, id=lease.info.id)
        except (CoveyError, OSError) as error:
            state = "refused" if isinstance(error, InputError) else "over"
            lease.info = replace(lease.info, state=state, note=str(error))


def _declared(wanted: http.Devices) -> list[Device]:
    try:
        return msgpack.decode(wanted.declared, type=list[Device]) if wanted.declared else []
    except (DecodeError, RecursionError, UnicodeError) as error:
        raise Refusal(f"the server cannot read the devices ({error}); use the server's version of covey") from None
