"""What a user can have the server do, by the API or a page. Every right is checked here."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator

from msgspec import Struct

from covey.model.control import ControlRequest, Status
from covey.model.text import join_truncated
from covey.model.worker import GROUP_LABEL
from covey.protocol import http
from covey.server.accounts import Accounts, User
from covey.server.errors import Conflict, Forbidden, NotFound
from covey.server.housekeeping import Housekeeping, Retention, logged
from covey.server.jobs.protocol import ServerWorkers
from covey.server.register import Entry, RunIndex
from covey.server.reports import Reports
from covey.server.runs import Runs
from covey.server.state import State
from covey.server.steering import Steering
from covey.server.stored import ServedRun
from covey.server.uploads import Uploaded
from covey.server.workers import Workers


class ServerConfig(Struct):
    pool: ServerWorkers
    trusts_users: bool
    limits: http.Limits
    retention: Retention


class Operations:
    def __init__(self, state: State, settings: ServerConfig) -> None:
        self.state = state
        self.settings = settings
        self.accounts = Accounts(state.catalogue)
        self.register = RunIndex(state.catalogue)
        self.runs = Runs(state, settings.pool, settings.limits, lambda owner: self._housekeeping.on_end(owner))
        self.workers = Workers(settings.pool, self.accounts)
        self.reports = Reports(state)
        self.steering = Steering(state, self.runs.active)
        self._housekeeping: Housekeeping = Housekeeping(state, settings.retention, self.runs.active, self.reports)
        self.is_closing = False

    @contextlib.asynccontextmanager
    async def at_work(self) -> AsyncIterator[None]:
        self.runs.take_up()
        loops = [*map(asyncio.create_task, (self._end_what_has_no_owner(), self._housekeeping.keep_tidy()))]
        try:
            yield
        finally:
            for loop in loops:
                loop.cancel()
            await asyncio.gather(self.runs.close(), self.workers.end_neglected(0))

    # Starting work

    def refusal_of(self, user: User) -> str:
        if user.is_admin or self.settings.trusts_users or self.settings.pool.on != "local":
            return ""
        return (
            "this server runs tasks on its own host, where they could read every user's runs, so only admins may"
            " start any; ask an admin to serve with --on a cluster, or with --trust-users"
        )

    def check_may_run(self, user: User) -> None:
        if refusal := self.refusal_of(user):
            raise Forbidden(refusal)

    async def submit(self, user: User, submission: http.Submission) -> Entry:
        self.check_may_run(user)
        return self.register.entry(user, await self.runs.submit(user, submission))

    async def rerun_red(self, user: User, number: int) -> Entry:
        """The new run has the same files, owner and shares."""
        entry = self.register.entry(user, number, "full")
        self.check_may_run(user)
        if entry.is_active:
            raise Conflict(f"run {number} is still running; wait for its end, or stop it")
        if not (owner := self.accounts.with_id(entry.owner)):
            raise Conflict(f"the owner of run {number} has been removed; submit its suite anew")
        self.check_may_run(owner)
        uploaded = Uploaded(self.state.store_folder(owner.id), entry.parts)
        parts = await asyncio.to_thread(lambda: uploaded.narrowed_to_red(self.stored(entry, "")))
        submission = http.Submission(secrets.token_hex(16), parts, entry.name, entry.description, entry.priority)
        self.register.share_alike(new := await self.runs.submit(owner, submission), number)
        return self.register.entry(user, new)

    async def check(self, user: User, parts: http.Parts) -> http.Workers:
        self.check_may_run(user)
        store = self.state.store(user.id).folder
        await asyncio.to_thread(Uploaded(store, parts).check, self.settings.limits)
        return await self.workers.check(user, store, parts)

    # One run

    def cpus_held(self) -> dict[str, int]:
        tenants = self.runs.arbiter.tenants.values()
        return {user.name: sum(each.cpus for each in tenants if each.user == user.id) for user in self.accounts.users()}

    def info(self, entry: Entry) -> http.RunInfo:
        about = entry.name, entry.description, entry.priority, entry.right
        return http.RunInfo(entry.number, entry.owner_name, *about, self.runs.tally(entry).summary)

    def stored(self, entry: Entry, url: str) -> ServedRun:
        return ServedRun(self.state.store(entry.owner), entry.number, entry.is_active, url)

    async def ask(self, user: User, number: int, question: ControlRequest) -> Status:
        self.register.entry(user, number, "read" if question.action == "status" else "full")
        return await self.steering.ask(number, question)

    def edit(self, user: User, number: int, edit: http.Edit) -> Entry:
        self.register.entry(user, number, "full")
        self.register.edit(number, edit)
        self.runs.set_priority(number, (entry := self.register.entry(user, number)).priority)
        return entry

    def share(self, user: User, number: int, name: str, right: http.Right | None) -> None:
        entry = self.register.entry(user, number, "owner")
        other = self.accounts.named(name)
        if other.id == entry.owner:
            raise Conflict(f"run {number} is {other.name}'s own; name another user")
        self.register.share(number, other, right)

    async def remove(self, user: User, number: int) -> http.Removed:
        entry = self.register.entry(user, number, "full")
        if number in self.runs.active:
            raise Conflict(f"run {number} is still running; end it with `covey stop {number}` first")
        cleaned = await self._housekeeping.remove(entry.owner, [number])
        return http.Removed(cleaned.freed_bytes, cleaned.deferred)

    # Reservations

    async def reserve(self, user: User, group: str, names: list[str]) -> None:
        """For no user, it ends the reservation."""
        if not user.is_admin:
            raise Forbidden("only an admin can reserve workers")
        known = set(self.accounts.reservations())
        if names and group not in known:
            workers = (await self.workers.survey(is_fresh=True)).workers
            known |= {name for worker in workers for name in worker.labels.get(GROUP_LABEL, ())}
        if group not in known:
            kind, none = ("group", "give workers one with --label") if names else ("reserved group", "there is none")
            advice = f"the {kind}s are {join_truncated(sorted(known))}" if known else none
            raise NotFound(f"there is no {kind} {group!r}; {advice}")
        self.accounts.reserve(group, names)
        self.runs.apply_reservations()

    async def _end_what_has_no_owner(self) -> None:
        stopped: set[int] = set()
        while True:
            await asyncio.sleep(1)
            with logged():
                await self.workers.end_neglected()
                for run in [run for run in self.runs.active.values() if run.tally and run.number not in stopped]:
                    if not self.accounts.with_id(run.owner):
                        stopped.add(run.number)
                        await self.steering.ask(run.number, ControlRequest("stop", reason="its owner was removed"))
