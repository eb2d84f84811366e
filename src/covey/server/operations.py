"""What a user can have the server do, by the API or a page. Each operation checks the user's rights."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator

from msgspec import Struct
from msgspec.structs import replace

from covey.model.control import ControlRequest, Status
from covey.model.errors import CoveyError
from covey.model.history import Flaky, FlakyTable, History
from covey.model.text import join_truncated
from covey.model.worker import GROUP_LABEL
from covey.protocol import http
from covey.server.accounts import Accounts, User
from covey.server.errors import Conflict, Forbidden, NotFound, TooLarge, log
from covey.server.housekeeping import RetentionPolicy, RunPruner
from covey.server.index import SERVER_USER, RunEntry, RunIndex
from covey.server.job_protocol import ServerWorkers
from covey.server.notifications import Notifier
from covey.server.quotas import Quotas
from covey.server.report_cache import LARGE_RUN, ReportCache
from covey.server.runs import ActiveRun, RunSupervisor
from covey.server.state import ServerState
from covey.server.stored import ServedRun
from covey.server.uploads import UploadedSuite
from covey.server.workers import LeaseTable, WorkerInspector
from covey.store.flakiness import flaky_table
from covey.store.history import history_of
from covey.store.run import Run

_MAKE_ROOM = "remove runs with `covey rm --on URL`, or ask an admin for more"


class ServerConfig(Struct):
    """The options of `covey serve`, other than where it listens."""

    pool: ServerWorkers
    trusts_users: bool
    limits: http.ServerLimits
    retention: RetentionPolicy
    quota: int = 0  # the default for users without a quota of their own; 0 is no limit
    destinations: dict[str, str] = {}


class ServerOperations:
    """The server without HTTP: it owns all its parts, and has the operations that API and pages share."""

    def __init__(self, state: ServerState, config: ServerConfig) -> None:
        self.state = state
        self.config = config
        self.accounts = Accounts(state.catalogue)
        self.index = RunIndex(state.catalogue)
        self.runs = RunSupervisor(state, config.pool, config.limits, self._on_run_ended)
        self.workers = WorkerInspector(config.pool, self.accounts)
        self.leases = LeaseTable(config.pool, self.accounts)
        self.reports = ReportCache(state)
        self.quotas = Quotas(state, config.quota)
        self._notifier = Notifier(state, config.destinations)
        self._pruner: RunPruner = RunPruner(state, config.retention, self.runs.active, self.reports, self.quotas)
        self.is_closing = False

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Resumes unfinished runs and starts the periodic work. Leaving the block ends every run's and lease's job."""
        self.runs.resume_all()
        work = self._end_forbidden_work(), self._pruner.run_forever(), self._notifier.run_forever()
        loops = [*map(asyncio.create_task, work)]
        try:
            yield
        finally:
            for loop in loops:
                loop.cancel()
            await asyncio.gather(self.runs.close(), self.leases.expire(max_age=0))
            await asyncio.gather(*loops, return_exceptions=True)

    def _on_run_ended(self, owner: int, number: int) -> None:
        self._pruner.on_run_ended(owner)
        self.reports.on_run_changed(owner, number)
        entry = self.index.entry(SERVER_USER, number)
        if entry.summary.summary.tasks >= LARGE_RUN:  # so that its first reader need not wait
            self.reports.view(entry)

    def why_may_not_run(self, user: User) -> str:
        """Returns why the user may not start runs here; empty if they may."""
        pool = self.config.pool
        if user.is_admin or self.config.trusts_users or pool.on != "local" or pool.config.is_confined:
            return ""
        return (
            "this server runs tasks on its own host, where they could read every user's runs, so only admins may"
            " start any; ask an admin to serve with --isolate, with --on a cluster, or with --trust-users"
        )

    def check_may_run(self, user: User) -> None:
        if reason := self.why_may_not_run(user):
            raise Forbidden(reason)

    async def check_quota(self, user: User) -> None:
        """Refuses a user who is beyond their quota even after a sweep of their cache and of unused uploads."""
        if await self.quotas.excess(user.id):
            await self._pruner.remove(user.id, [])
            if excess := await self.quotas.excess(user.id):
                raise TooLarge(f"you have {excess}; {_MAKE_ROOM}")

    async def check_room(self, user: User, incoming: int) -> None:
        """Refuses a file that does not fit in a user's quota, and schedules a sweep for the rest of its upload."""
        if excess := await self.quotas.excess(user.id, incoming):
            self._pruner.sweep_soon(user.id)
            raise TooLarge(f"with this upload you would have {excess}; narrow `inputs`, {_MAKE_ROOM}")

    async def submit(self, user: User, submission: http.RunSubmission, url: str) -> http.RunInfo:
        self.check_may_run(user)
        self._notifier.check(submission.notify)
        if not self.index.find_by_key(user, submission.key):  # a repeated request only gets its accepted run
            await self.check_quota(user)
        number = await self.runs.submit(user, submission, url)
        return self.info(self.index.entry(user, number))

    async def rerun_red(self, user: User, number: int, key: str = "") -> http.RunInfo:
        """Starts a run of this run's red tasks, with the same files, owner and shares. One key starts one run."""
        entry = self.index.entry(user, number, "full")
        self.check_may_run(user)
        if entry.is_active:
            raise Conflict(f"run {number} is still running; wait for its end, or stop it")
        owner = self.accounts.with_id(entry.owner)
        if not owner:
            raise Conflict(f"the owner of run {number} has been removed; submit its suite anew")
        self.check_may_run(owner)
        await self.check_quota(owner)
        uploaded = UploadedSuite(self.state.store_folder(owner.id), entry.parts)
        parts = await asyncio.to_thread(lambda: uploaded.narrowed_to_red(self.stored(entry)))
        key = f"rerun {number} {user.id} {key[:50] or secrets.token_hex(16)}"
        submission = http.RunSubmission(key, parts, entry.name, entry.description, entry.priority)
        new_number = await self.runs.submit(owner, submission)
        self.index.copy_shares(new_number, number)
        return self.info(self.index.entry(user, new_number))

    async def check(self, user: User, parts: http.UploadParts) -> http.WorkerList:
        """Tries an uploaded suite's tools and checks on the workers."""
        self.check_may_run(user)
        store = self.state.store(user.id).folder
        await asyncio.to_thread(UploadedSuite(store, parts).check, self.config.limits)
        return await self.workers.check(user, store, parts)

    def cpus_held(self) -> dict[str, int]:
        shares = self.runs.fair_share.runs.values()
        return {user.name: sum(each.cpus for each in shares if each.user == user.id) for user in self.accounts.users()}

    def info(self, entry: RunEntry) -> http.RunInfo:
        """Returns a run as the API and the pages show it."""
        return http.RunInfo(
            number=entry.number,
            owner=entry.owner_name,
            name=entry.name,
            description=entry.description,
            priority=entry.priority,
            right=entry.right,
            summary=self.runs.current_summary(entry).summary,
            notifications=self.index.notifications(entry.number),
        )

    def stored(self, entry: RunEntry, url: str = "") -> ServedRun:
        """Opens a run in its owner's store. Only its owner or an admin gets what the other runs there show."""
        names = {entry.number: entry.name} if entry.allows("owner") else None
        return ServedRun(self.state.store(entry.owner), entry.number, entry.is_active, url, names)

    async def history(self, user: User, id: str, folder: str | None) -> History:
        """Returns the history of a task in the user's own runs, with the names that those have now."""
        found = await asyncio.to_thread(lambda: history_of(self.state.store(user.id), id, folder))
        names = self.index.names(user.id)
        return replace(found, entries=[replace(each, name=names.get(each.run, each.name)) for each in found.entries])

    async def flaky(self, user: User, last: int | None, folder: str | None, until: int) -> FlakyTable:
        return await asyncio.to_thread(lambda: flaky_table(self.state.store(user.id), last, folder, until))

    async def known_flaky(self, entry: RunEntry) -> list[Flaky]:
        """Returns a run's failures that are known to be flaky, but only to those who may see its owner's other runs."""
        if not entry.allows("owner"):
            return []
        return await asyncio.to_thread(lambda: Run(self.state.store(entry.owner), entry.number)._known_flaky())

    async def control_run(self, user: User, number: int, request: ControlRequest) -> Status:
        self.index.entry(user, number, "read" if request.only_reads else "full")
        return await self.runs.control(number, request)

    def edit(self, user: User, number: int, edit: http.RunEdit) -> http.RunInfo:
        self.index.entry(user, number, "full")
        self.index.edit(number, edit)
        entry = self.index.entry(user, number)
        self.runs.set_priority(number, entry.priority)
        if edit.name is not None:
            self.reports.on_run_changed(entry.owner, number)
        return self.info(entry)

    def share(self, user: User, number: int, name: str, right: http.Right | None) -> None:
        entry = self.index.entry(user, number, "owner")
        other = self.accounts.named(name)
        if other.id == entry.owner:
            raise Conflict(f"run {number} is {other.name}'s own; name another user")
        self.index.share(number, other, right)

    async def remove(self, user: User, number: int) -> http.RemovalInfo:
        entry = self.index.entry(user, number, "full")
        if number in self.runs.active:
            raise Conflict(f"run {number} is still running; end it with `covey stop {number}` first")
        cleaned = await self._pruner.remove(entry.owner, [number], forgets=True)
        return http.RemovalInfo(cleaned.freed_bytes, cleaned.deferred)

    async def reserve(self, user: User, group: str, names: list[str]) -> None:
        """Reserves a group of workers for these users, or with no names ends its reservation."""
        if not user.is_admin:
            raise Forbidden("only an admin can reserve workers")
        known = set(self.accounts.reservations())
        if names and group not in known:
            workers = (await self.workers.survey(fresh=True)).workers
            known |= {name for worker in workers for name in worker.labels.get(GROUP_LABEL, ())}
        if group not in known:
            kind = "group" if names else "reserved group"
            advice_if_none = "give workers one with --label" if names else "there is none"
            advice = f"the {kind}s are {join_truncated(sorted(known))}" if known else advice_if_none
            raise NotFound(f"there is no {kind} {group!r}; {advice}")
        self.accounts.reserve(group, names)
        self.runs.apply_reservations()

    async def _end_forbidden_work(self) -> None:
        """Ends, once a second, the leases that nobody renews, and the runs of users who are removed or over quota."""
        stopped: dict[int, ActiveRun] = {}  # a resumed run has the same number, but is another object
        while True:
            await asyncio.sleep(1)
            try:
                await self.leases.expire()
                stopped = {number: run for number, run in stopped.items() if self.runs.active.get(number) is run}
                for run in [each for each in self.runs.active.values() if each.summary and each.number not in stopped]:
                    if reason := await self._why_must_stop(run.owner):
                        stopped[run.number] = run
                        await self.runs.control(run.number, ControlRequest("stop", reason=reason))
            except (CoveyError, OSError) as error:
                log(error)

    async def _why_must_stop(self, owner: int) -> str:
        if not self.accounts.with_id(owner):
            return "its owner was removed"
        excess = await self.quotas.excess(owner)
        return excess and f"its owner has {excess}"
