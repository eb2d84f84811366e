"""Supervises each accepted run until it ends, despite crashes of its job, a lost cluster or a server restart."""

import asyncio
import contextlib
import math
import os
import time
import traceback
from collections import Counter
from collections.abc import Callable

from msgspec import Struct, msgpack
from msgspec.structs import replace

from covey.coordinator.run import BROKEN
from covey.files.blobs import DamagedStore
from covey.model.control import ControlReply, ControlRequest, Status
from covey.model.errors import CoveyError, RunError
from covey.model.text import join_truncated
from covey.protocol import http
from covey.protocol.fair_share import DemandUpdate, ReservedGroups, ResourcesGranted
from covey.scheduler.fair_share import FairShareScheduler
from covey.server import job_protocol as j
from covey.server.accounts import Accounts, User
from covey.server.errors import INTERNAL_ERROR, Conflict, RequestError, log
from covey.server.index import RunEntry, RunIndex
from covey.server.job_connection import JobConnection, start_job
from covey.server.state import ServerState
from covey.server.summary import RunSummary, summarize
from covey.server.uploads import UploadedSuite
from covey.store.liveness import is_alive
from covey.store.mailbox import send_request
from covey.store.run import Run
from covey.store.writer import NOT_BEGUN, close_idle

_MAX_CRASHES = 3
_RETRY_INTERVAL = 2.0
_MAILBOX_TIMEOUT = 20.0
_MIN_STATUS_LIFETIME = 1.0  # a cached status is served for so many seconds,
_STATUS_LIFETIME_FACTOR = 20  # or for so many times as long as the run took to give it, if that is longer


class ActiveRun(Struct):
    """What the server holds in memory of a run that has been submitted and has not ended."""

    number: int
    owner: int
    priority: int
    parts: http.UploadParts
    summary: RunSummary | None = None  # None until it is accepted
    job: JobConnection | None = None
    has_mailbox: bool = False  # whether its job answers control requests
    waits_for: str = ""  # what keeps it from going on, such as a lost cluster
    stop_reason: str = ""  # set by a stop that came while it had no mailbox
    task: "asyncio.Task[None] | None" = None
    cached_status: Status | None = None  # what its page shows
    status_stale_at: float = 0.0
    url: str = ""  # the server's, as its submitter has reached it


class RunSupervisor:
    """The owner of all active runs. It starts their jobs, divides the workers among them, and relays requests."""

    def __init__(
        self, state: ServerState, pool: j.ServerWorkers, limits: http.ServerLimits, on_end: Callable[[int, int], object]
    ) -> None:
        self._state = state
        self._pool = pool
        self._limits = limits
        self._on_end = on_end  # gets the owner and the number of each run that ends
        self._index = RunIndex(state.catalogue)
        self._accounts = Accounts(state.catalogue)
        self.active: dict[int, ActiveRun] = {}
        self.fair_share = FairShareScheduler()
        self._acceptances: dict[tuple[int, str], asyncio.Future[int]] = {}  # by owner and submission key
        self._refreshes: set[asyncio.Task[None]] = set()  # asyncio itself keeps no task alive

    def resume_all(self) -> None:
        """Goes on with the runs that an earlier server has left unfinished."""
        os.makedirs(self._state.journals_folder, exist_ok=True)
        self._index.remove_unaccepted()
        for entry in self._index.active():
            self._launch(ActiveRun(entry.number, entry.owner, entry.priority, entry.parts, entry.summary), None)

    async def close(self) -> None:
        """Ends all jobs, and leaves their runs for the next server."""
        tasks = [run.task for run in self.active.values() if run.task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def current_summary(self, entry: RunEntry) -> RunSummary:
        """Returns an active run's live summary, or an ended run's stored one."""
        run = self.active.get(entry.number)
        if not (entry.is_active and run and run.summary):
            return entry.summary
        seconds = max(0.0, time.time() - run.summary.since)
        public = replace(run.summary.summary, seconds=seconds, problem=run.waits_for)
        if not run.has_mailbox:
            public.paused = any(each.pauses_run for each in self._index.control_requests(run.number))
        return replace(run.summary, summary=public)

    def set_priority(self, number: int, priority: int) -> None:
        if run := self.active.get(number):
            run.priority = priority
        if share := self.fair_share.runs.get(number):
            share.priority = priority

    def apply_reservations(self) -> None:
        """Tells each run's job which groups of workers it may not use from now on."""
        for run in self.active.values():
            if run.job:
                run.job.send(ReservedGroups(self._accounts.forbidden_groups(self._owner_of(run))))

    # Submission

    async def submit(self, user: User, submission: http.RunSubmission, url: str = "") -> int:
        """Starts a run, and returns its number once it is stored whole. A repeated key gets the same run."""
        key = user.id, submission.key
        if key not in self._acceptances and not self._index.find_by_key(user, submission.key):
            uploaded = UploadedSuite(self._state.store(user.id).folder, submission.parts)
            self._check_may_start(user, submission)
            await asyncio.to_thread(uploaded.check, self._limits, reads_files=True)
        # Other requests have been served meanwhile, so the checks are made again.
        if number := self._index.find_by_key(user, submission.key):
            return number
        if key not in self._acceptances:
            self._check_may_start(user, submission)
            number = submission.resume or self._index.add_unaccepted(user.id, submission)
            priority = self._index.entry(user, number).priority if submission.resume else submission.priority
            self._acceptances[key] = asyncio.get_running_loop().create_future()
            self._launch(ActiveRun(number, user.id, priority, submission.parts, url=url), submission)
        return await asyncio.shield(self._acceptances[key])

    def _check_may_start(self, user: User, submission: http.RunSubmission) -> None:
        if submission.resume is not None:
            if self._index.entry(user, submission.resume, "owner").owner != user.id:
                raise Conflict(f"run {submission.resume} is another's, and only its owner can resume it")
            if submission.resume in self.active:
                raise Conflict(f"run {submission.resume} is still running; see `covey watch {submission.resume}`")
        own = [str(run.number) for run in self.active.values() if run.owner == user.id]
        if len(own) >= self._limits.runs:
            limit = f"a user may have {self._limits.runs:,} unfinished runs"
            raise Conflict(f"{limit}; wait for one of yours, or stop it: {join_truncated(own, 10)}")

    # Supervision

    def _launch(self, run: ActiveRun, submission: http.RunSubmission | None) -> None:
        self.active[run.number] = run
        run.task = asyncio.create_task(self._supervise(run, submission))

    async def _supervise(self, run: ActiveRun, submission: http.RunSubmission | None) -> None:
        """Ends or rejects the run whatever goes wrong, or it would be listed as running until the next restart."""
        try:
            problem = await self._run_jobs(run, submission)
        except Exception as error:
            if not isinstance(error, CoveyError | OSError):
                traceback.print_exception(error)
                error = RunError(INTERNAL_ERROR)
            if submission and not run.summary:
                del self.active[run.number]
                self._acceptances.pop((run.owner, submission.key)).set_exception(error)
                self._index.remove_unaccepted(run.number)
                return
            problem = str(error)
        await self._record_end(run, problem)

    async def _run_jobs(self, run: ActiveRun, submission: http.RunSubmission | None) -> str:
        """Starts one job after another until the run is done or stopped. Returns what prevented that, if anything."""
        crashes = Counter[int]()  # by the number of results, so that only crashes without progress add up
        problem = ""
        while not (run.stop_reason or problem):
            try:
                outcome = await self._run_job(run, submission)
            except (CoveyError, OSError) as error:
                if not run.summary or isinstance(error, DamagedStore):
                    raise
                outcome = j.ClusterUnreachable(f"the server cannot start a process: {error}")
            submission = None
            if isinstance(outcome, j.JobDone):
                break
            if isinstance(outcome, j.ClusterUnreachable):
                await self._wait_to_retry(run, outcome.reason)
            elif isinstance(outcome, j.JobFailed):
                problem = outcome.reason
            else:
                results = sum(run.summary.summary.counts.values()) if run.summary else 0
                crashes[results] += 1
                if crashes[results] == _MAX_CRASHES:
                    problem = f"the run's process on the server has crashed {_MAX_CRASHES} times; --resume goes on"
        return "" if run.stop_reason else problem

    async def _wait_to_retry(self, run: ActiveRun, reason: str) -> None:
        """Waits before the next job, unless the last one had been asked to stop the whole run."""
        _set_waits_for(run, reason)
        requests = self._index.control_requests(run.number)
        run.stop_reason = next((each.reason for each in requests if each.action == "stop" and not each.patterns), "")
        await asyncio.sleep(0 if run.stop_reason else _RETRY_INTERVAL)

    async def _run_job(self, run: ActiveRun, submission: http.RunSubmission | None) -> j.FromJob | None:
        """Has one job coordinate the run, and returns its last message, or None if it ended without one."""
        owner = self._owner_of(run)
        order = j.CoordinateRun(
            workers=self._pool,
            reserved_groups=self._accounts.forbidden_groups(owner),
            store=os.fsencode(self._state.store(run.owner).folder),
            journal=os.fsencode(self._state.journal_path(run.number)),
            number=run.number,
            parts=run.parts,
            limits=self._limits if submission else None,
            owner=owner.name,
            earlier_parts=self._index.entry(owner, run.number).parts if submission and submission.resume else None,
        )
        self.fair_share.enter(run.number, run.owner, run.priority)
        try:
            async with start_job(order) as run.job:
                if submission:
                    summary = await run.job.expect(RunSummary)
                    self._index.accept(run.number, submission, summary, run.url)
                    run.summary = summary
                    self._acceptances.pop((run.owner, submission.key)).set_result(run.number)
                return await self._serve_job(run, run.job)
        finally:
            run.job = None
            run.has_mailbox = False
            self._send_grants(self.fair_share.leave(run.number))

    async def _serve_job(self, run: ActiveRun, job: JobConnection) -> j.FromJob | None:
        """Handles a job's messages, and returns the one that ends it."""
        while True:
            message = await job.receive()
            if isinstance(message, DemandUpdate):
                self._send_grants(self.fair_share.on_demand(run.number, message))
            elif isinstance(message, RunSummary):
                run.summary = message
            elif isinstance(message, j.RunReady):
                requests = self._index.control_requests(run.number)
                job.send(j.PendingRequests(requests))
                run.has_mailbox = True
                _set_waits_for(run, "")
                if run.summary:
                    run.summary.summary.paused = any(each.pauses_run for each in requests)
            else:
                run.has_mailbox = False
                return message

    def _send_grants(self, grants: dict[int, ResourcesGranted]) -> None:
        for number, grant in grants.items():
            if job := self.active[number].job:
                job.send(grant)

    async def _record_end(self, run: ActiveRun, problem: str) -> None:
        while True:
            try:
                self._index.end(run.number, await self._final_summary(run, problem))
                break
            except CoveyError as error:  # such as a full disk
                _set_waits_for(run, str(error))
                await asyncio.sleep(_RETRY_INTERVAL)
        del self.active[run.number]
        self._on_end(run.owner, run.number)

    async def _final_summary(self, run: ActiveRun, problem: str) -> RunSummary:
        """Returns an ended run's summary. If the store cannot tell how it ended, and never will, it counts as dead."""
        try:
            summary = await asyncio.to_thread(self._close_in_store, run)
        except Exception as error:
            if isinstance(error, RunError) and not isinstance(error, DamagedStore):
                raise
            if not isinstance(error, CoveyError):
                traceback.print_exception(error)
            assert run.summary
            summary = run.summary
            problem = str(error) if isinstance(error, CoveyError) else INTERNAL_ERROR
            summary.summary.state = "died"
            summary.summary.stop_reason = problem
        summary.summary.problem = problem
        return summary

    def _close_in_store(self, run: ActiveRun) -> RunSummary:
        """Stores a stop that no job has carried out, and returns the summary of what the store then has."""
        store = self._state.store(run.owner)
        while is_alive(store.folder, run.number):  # in the job of an earlier server
            time.sleep(0.05)
        stored = Run(store, run.number)
        if run.stop_reason and (stored.state == "died" or stored.stop_reason in (NOT_BEGUN, BROKEN)):
            close_idle(store, run.number, run.stop_reason)
        return summarize(Run(store, run.number))

    def _owner_of(self, run: ActiveRun) -> User:
        return self._accounts.with_id(run.owner) or User(run.owner, "a removed user", is_admin=False)

    # Pauses, stops and the status

    async def control(self, number: int, request: ControlRequest) -> Status:
        """Forwards a request to the run's job. A pause or stop is stored first, so that it holds after a restart."""
        if request.only_reads or request.patterns:  # only the run can answer these
            await self._wait_for_mailbox(number)
        run = self.active.get(number)
        if not (run and run.summary):
            if request.only_reads:
                return Status(number)
            raise Conflict(f"nothing to {request.action}: run {number} is over")
        if not request.only_reads:
            run.cached_status = None
            run.status_stale_at = 0.0
            self._store_request(number, request)
        if not run.has_mailbox:
            return self._answer_without_job(run, request)
        folder = self._state.store_folder(run.owner)
        data = await asyncio.to_thread(send_request, folder, number, msgpack.encode(request))
        reply = msgpack.decode(data, type=ControlReply) if data else ControlReply(Status(number))
        if reply.error:
            self._unstore_request(number, request)
            raise RequestError(reply.error)
        return reply.status

    async def _wait_for_mailbox(self, number: int) -> None:
        deadline = time.monotonic() + _MAILBOX_TIMEOUT
        while run := self.active.get(number):
            if run.has_mailbox or run.waits_for or time.monotonic() > deadline:
                return
            await asyncio.sleep(0.02)

    def _store_request(self, number: int, request: ControlRequest) -> None:
        stored = self._index.control_requests(number)
        if request.action == "unpause" and not request.patterns:
            self._index.set_control_requests(number, [each for each in stored if each.action == "stop"])
        else:
            self._index.set_control_requests(number, [*stored, request])

    def _unstore_request(self, number: int, request: ControlRequest) -> None:
        latest_first = self._index.control_requests(number)[::-1]
        if request in latest_first:
            latest_first.remove(request)
            self._index.set_control_requests(number, latest_first[::-1])

    def _answer_without_job(self, run: ActiveRun, request: ControlRequest) -> Status:
        """Answers a request while no job reads the run's mailbox. A stop of the whole run ends its supervision."""
        assert run.summary
        if request.action == "stop" and not request.patterns:
            run.stop_reason = request.reason
            if run.job:
                run.job.close()
        summary = run.summary.summary
        unfinished = 0 if request.patterns else summary.tasks - sum(summary.counts.values())
        paused = any(each.pauses_run for each in self._index.control_requests(run.number))
        return Status(run.number, paused, unfinished=unfinished)

    def cached_status(self, entry: RunEntry) -> Status:
        """Returns the last status at once. The run is asked again meanwhile, though not so often as to slow it."""
        run = self.active.get(entry.number)
        if not (entry.is_active and run):
            return Status(entry.number)
        if time.monotonic() > run.status_stale_at:
            run.status_stale_at = math.inf
            refresh = asyncio.create_task(self._refresh_status(run))
            self._refreshes.add(refresh)
            refresh.add_done_callback(self._refreshes.discard)
        return run.cached_status or Status(entry.number)

    async def _refresh_status(self, run: ActiveRun) -> None:
        await self._wait_for_mailbox(run.number)  # a slow start is no sign that answers will be slow
        began = time.monotonic()
        status = None
        with contextlib.suppress(CoveyError):
            status = await self.control(run.number, ControlRequest("status", most=50))
        run.cached_status = status
        run.status_stale_at = began + max(_MIN_STATUS_LIFETIME, _STATUS_LIFETIME_FACTOR * (time.monotonic() - began))


def _set_waits_for(run: ActiveRun, reason: str) -> None:
    if reason != run.waits_for:
        log(f"run {run.number} waits: {reason}" if reason else f"run {run.number} goes on")
    run.waits_for = reason
