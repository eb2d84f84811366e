"""Sees each accepted run to its end: through its job's crashes, a lost cluster, and the server's own restarts."""

import asyncio
import os
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from covey.coordinator.run import BROKEN
from covey.files.blobs import DamagedStore
from covey.model.control import ControlRequest, Status
from covey.model.errors import CoveyError, RunError
from covey.model.text import join_truncated
from covey.protocol import http
from covey.protocol.fair_share import DemandUpdate, ReservedGroups, ResourcesGranted
from covey.scheduler.fair_share import FairShareScheduler
from covey.server.accounts import Accounts, User
from covey.server.errors import Conflict
from covey.server.jobs import protocol as j
from covey.server.jobs.process import Job, started
from covey.server.register import Entry, RunIndex
from covey.server.state import State
from covey.server.summary import RunSummary, tally_of
from covey.server.uploads import Uploaded
from covey.store.liveness import is_alive
from covey.store.opening import NOT_BEGUN, close_idle
from covey.store.run import Run

_MAX_CRASHES = 3
_STALLED_FOR = 2.0
_OWN_FAULT = "the server has met a fault of its own; its log has the details"


class Active(Struct):
    number: int
    owner: int
    priority: int
    parts: http.Parts
    tally: RunSummary | None = None
    """None until it is accepted."""
    job: Job | None = None
    has_mailbox: bool = False
    waits_for: str = ""
    stop_reason: str = ""
    """Asked for while it had no mailbox."""
    task: "asyncio.Task[None] | None" = None
    glance: Status | None = None
    """What its page shows, until `glance_due`."""
    glance_due: float = 0.0


class Runs:
    def __init__(
        self, state: State, pool: j.ServerWorkers, limits: http.Limits, on_end: Callable[[int], object]
    ) -> None:
        """`on_end` gets the owner of each run that ends."""
        self._state = state
        self._pool = pool
        self._limits = limits
        self._on_end = on_end
        self._register = RunIndex(state.catalogue)
        self._accounts = Accounts(state.catalogue)
        self.active: dict[int, Active] = {}
        self.arbiter = FairShareScheduler()
        self._arriving: dict[tuple[int, str], asyncio.Future[int]] = {}

    def take_up(self) -> None:
        """Those that an earlier server has left."""
        os.makedirs(os.path.dirname(self._state.journal(0)), exist_ok=True)
        self._register.forget_unaccepted()
        for entry in self._register.active():
            self._launch(Active(entry.number, entry.owner, entry.priority, entry.parts, entry.tally), None)

    async def close(self) -> None:
        tasks = [run.task for run in self.active.values() if run.task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def tally(self, entry: Entry) -> RunSummary:
        if not (entry.is_active and (run := self.active.get(entry.number)) and run.tally):
            return entry.tally
        summary = replace(run.tally.summary, seconds=max(0.0, time.time() - run.tally.since), problem=run.waits_for)
        if not run.has_mailbox:
            summary.paused = ControlRequest("pause") in self._register.questions(run.number)
        return replace(run.tally, summary=summary)

    # Submitting

    async def submit(self, user: User, submission: http.Submission) -> int:
        """Returns once the run is on the disk, whole."""
        key = user.id, submission.key
        if key not in self._arriving and not self._register.with_key(user, submission.key):
            uploaded = Uploaded(self._state.store(user.id).folder, submission.parts)
            self._check_room(user, submission)
            await asyncio.to_thread(uploaded.check, self._limits, reads_files=True)
        if number := self._register.with_key(user, submission.key):
            return number
        if key not in self._arriving:
            self._check_room(user, submission)
            number = submission.resume or self._register.draw_number(user.id, submission)
            priority = self._register.entry(user, number).priority if submission.resume else submission.priority
            self._arriving[key] = asyncio.get_running_loop().create_future()
            self._launch(Active(number, user.id, priority, submission.parts), submission)
        return await asyncio.shield(self._arriving[key])

    def _check_room(self, user: User, submission: http.Submission) -> None:
        if submission.resume is not None:
            if self._register.entry(user, submission.resume, "owner").owner != user.id:
                raise Conflict(f"run {submission.resume} is another's, and only its owner can resume it")
            if submission.resume in self.active:
                raise Conflict(f"run {submission.resume} is still running; see `covey watch {submission.resume}`")
        if len(own := [str(run.number) for run in self.active.values() if run.owner == user.id]) >= self._limits.runs:
            limit = f"a user may have {self._limits.runs:,} unfinished runs"
            raise Conflict(f"{limit}; wait for one of yours, or stop it: {join_truncated(own, 10)}")

    def _launch(self, run: Active, submission: http.Submission | None) -> None:
        self.active[run.number] = run
        run.task = asyncio.create_task(self._see_through(run, submission))

    async def _see_through(self, run: Active, submission: http.Submission | None) -> None:
        """Whatever goes wrong, the run ends, or it would be listed as running until the next restart."""
        try:
            problem = await self._supervise(run, submission)
        except Exception as error:
            if not isinstance(error, CoveyError | OSError):
                traceback.print_exception(error)
                error = RunError(_OWN_FAULT)
            if not run.tally:
                self._turn_down(run, submission, error)
                return
            problem = str(error)
        await self._conclude(run, problem)

    async def _supervise(self, run: Active, submission: http.Submission | None) -> str:
        """Starts the run's job until it is done. Returns what kept it from that, if anything."""
        crashes = Counter[int]()
        problem = ""  # by the number of results, so that only those without progress add up
        while not (run.stop_reason or problem):
            try:
                last = await self._stretch(run, submission)
            except (CoveyError, OSError) as error:
                if not run.tally or isinstance(error, DamagedStore):
                    raise
                last = j.ClusterUnreachable(f"the server cannot start a process: {error}")
            submission = None
            if isinstance(last, j.JobDone):
                break
            if isinstance(last, j.ClusterUnreachable):
                self._note_wait(run, last.reason)
                asked = self._register.questions(run.number)
                run.stop_reason = next(
                    (each.reason for each in asked if each.action == "stop" and not each.patterns), ""
                )
                await asyncio.sleep(0 if run.stop_reason else _STALLED_FOR)
            elif isinstance(last, j.JobFailed):
                problem = last.reason
            else:
                crashes[done := sum(run.tally.summary.counts.values()) if run.tally else 0] += 1
                if crashes[done] == _MAX_CRASHES:
                    problem = f"the run's process on the server has crashed {_MAX_CRASHES} times; --resume goes on"
        return "" if run.stop_reason else problem

    def _note_wait(self, run: Active, reason: str) -> None:
        if reason != run.waits_for:
            print(f"covey: run {run.number} {f'waits: {reason}' if reason else 'goes on'}", file=sys.stderr, flush=True)
        run.waits_for = reason

    def _turn_down(self, run: Active, submission: http.Submission | None, error: Exception) -> None:
        assert submission
        del self.active[run.number]
        self._arriving.pop((run.owner, submission.key)).set_exception(error)
        self._register.forget_unaccepted(run.number)

    async def _stretch(self, run: Active, submission: http.Submission | None) -> j.FromJob | None:
        """Returns the job's last word."""
        folders = os.fsencode(self._state.store(run.owner).folder), os.fsencode(self._state.journal(run.number))
        limits = self._limits if submission else None
        barred = self._barred_to(run.owner)
        name = self._user(run.owner).name
        work = j.CoordinateRun(self._pool, barred, *folders, run.number, run.parts, limits, name)
        self.arbiter.enter(run.number, run.owner, run.priority)
        try:
            async with started(work) as run.job:
                if submission:
                    tally = await run.job.answer(RunSummary)
                    self._register.accept(run.number, submission, tally)
                    run.tally = tally
                    self._arriving.pop((run.owner, submission.key)).set_result(run.number)
                while isinstance(message := await run.job.hear(), RunSummary | DemandUpdate | j.RunReady):
                    self._on_message(run, run.job, message)
                run.has_mailbox = False
                return message
        finally:
            run.job = None
            run.has_mailbox = False
            self._pass_on(self.arbiter.leave(run.number))

    def _on_message(self, run: Active, job: Job, message: RunSummary | DemandUpdate | j.RunReady) -> None:
        if isinstance(message, DemandUpdate):
            self._pass_on(self.arbiter.on_claim(run.number, message))
        elif isinstance(message, RunSummary):
            run.tally = message
        else:
            job.say(j.PendingRequests(questions := self._register.questions(run.number)))
            run.has_mailbox = True
            self._note_wait(run, "")
            if run.tally:
                run.tally.summary.paused = ControlRequest("pause") in questions

    def _pass_on(self, news: dict[int, ResourcesGranted]) -> None:
        for number, allotted in news.items():
            if job := self.active[number].job:
                job.say(allotted)

    async def _conclude(self, run: Active, problem: str) -> None:
        while True:
            try:
                self._register.end(run.number, await self._final_tally(run, problem))
                break
            except CoveyError as error:  # such as a full disk
                self._note_wait(run, str(error))
                await asyncio.sleep(_STALLED_FOR)
        del self.active[run.number]
        self._on_end(run.owner)

    async def _final_tally(self, run: Active, problem: str) -> RunSummary:
        """If the store cannot tell how the run ended, and never will, it counts as dead."""
        try:
            tally = await asyncio.to_thread(self._last_tally, run)
        except Exception as error:
            if isinstance(error, RunError) and not isinstance(error, DamagedStore):
                raise
            if not isinstance(error, CoveyError):
                traceback.print_exception(error)
            assert run.tally
            tally = run.tally
            problem = str(error) if isinstance(error, CoveyError) else _OWN_FAULT
            tally.summary.state = "died"
            tally.summary.stop_reason = problem
        tally.summary.problem = problem
        return tally

    def _last_tally(self, run: Active) -> RunSummary:
        store = self._state.store(run.owner)
        while is_alive(store.folder, run.number):  # in the job of an earlier server
            time.sleep(0.05)
        stored = Run(store, run.number)
        if run.stop_reason and (stored.state == "died" or stored.stop_reason in (NOT_BEGUN, BROKEN)):
            close_idle(store, run.number, run.stop_reason)
        return tally_of(Run(store, run.number))

    def set_priority(self, number: int, priority: int) -> None:
        if run := self.active.get(number):
            run.priority = priority
            if tenant := self.arbiter.tenants.get(number):
                tenant.priority = priority

    def apply_reservations(self) -> None:
        for run in self.active.values():
            if run.job:
                run.job.say(ReservedGroups(self._barred_to(run.owner)))

    def _barred_to(self, owner: int) -> list[str]:
        return self._accounts.groups_barred_to(self._user(owner))

    def _user(self, id: int) -> User:
        return self._accounts.with_id(id) or User(id, "a removed user", False)
