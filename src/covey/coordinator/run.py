"""Executes one run, from its entry in the store to its last result: sets up the parts, and takes them down."""

from __future__ import annotations

import contextlib
import functools
import gc
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from covey.backends.backend import ClusterLost
from covey.coordinator.control import is_stop_pending
from covey.coordinator.events import EventPublisher
from covey.coordinator.files import FileTracker
from covey.coordinator.loop import Coordinator, CoordinatorConfig
from covey.coordinator.order import compared_groups, urgent_first, worthwhile_preloads
from covey.coordinator.results import ResultRecorder
from covey.coordinator.resume import DROPPED, ResumeState, resume_state
from covey.coordinator.scheduler_log import SchedulerLog
from covey.coordinator.work import WorkFolders
from covey.coordinator.workers import POLL_INTERVAL, WorkerRegistry
from covey.files.inputs import THIS_HOST
from covey.model.events import RunStarted
from covey.model.ids import without_repeat
from covey.model.request import RunRequest
from covey.model.result import ResultOrigin
from covey.model.text import to_bytes
from covey.model.verdict import Verdict
from covey.scheduler.messages import SchedulerConfig
from covey.scheduler.scheduler import Scheduler
from covey.scheduler.tasks import TaskTable
from covey.store.database import LOGS_FOLDER, Database, read_content
from covey.store.last_results import MAX_IDS_PER_QUERY, LastResults, load_last_results
from covey.store.liveness import RunLock, store_lock
from covey.store.run import Run, request_of
from covey.store.writer import RunWriter, open_again, open_new, use_fallbacks
from covey.suite.plan import Plan
from covey.system.walk import StoppableWalks

if TYPE_CHECKING:
    from covey.coordinator.cache import ResultCache

# These sentences are stored, and later compared.
BROKEN = "covey could not go on"
AFTER_CRASH = "it was resumed after a crash, so tasks that were running then have run twice"
AFTER_RESTART = "it was resumed after an interruption, so tasks that were running then have run twice"

_CLUSTER_GC_THRESHOLD = 1_000_000  # with a large cluster's tasks alive, 700 would spend half of the time in vain
_gc_lock = threading.Lock()
_usual_gc_thresholds: list[tuple[int, int, int]] = []  # the program's own setting, once for each run that goes on


def execute(plan: Plan, request: RunRequest, database: Database, setup: CoordinatorConfig, resumed: Run | None) -> Run:
    """Executes a new run or the rest of a resumed one, and returns it once no process of it is left."""
    factory = setup.backend
    publisher = EventPublisher(setup.listener, setup.control)
    is_stopping = functools.partial(is_stop_pending, setup.control)
    tracker = FileTracker(database, plan.root, factory.files or THIS_HOST, is_stopping)
    tracker.remembers_absence = factory.is_cluster and not (plan.needed or plan.adds_children or plan.has_tests)
    work = WorkFolders(database.folder, plan.root, request.empties_work)
    if plan.setups:
        work.name_setups(plan.setups, tracker.files)
    began = time.monotonic()
    with contextlib.ExitStack() as stack:
        with database.explained():
            stack.enter_context(store_lock(database.folder))
            if resumed:
                number = resumed.number
                lock = RunLock(database.folder, number, factory.scratch_root)
            else:
                number, lock = open_new(database, request, plan.matrix, factory.slots, factory.scratch_root)
        stack.callback(lock.release)
        if factory.is_cluster or plan.may_cache:
            stack.enter_context(rare_collections())
        stack.callback(tracker.close)
        stack.callback(work.close)
        resume = ResumeState()
        ended = None
        if resumed:
            publisher.warn(*_lasting_warnings(resumed, request, is_on_server=bool(setup.server)))
            if factory.linger and request_of(resumed).linger and resumed.state != "finished":
                from covey.coordinator.lingering import ended_ids

                ended = ended_ids(resumed)
            use_fallbacks(database, number)
            with StoppableWalks(is_stopping):
                resume = resume_state(
                    resumed,
                    plan,
                    lambda record: work.setup_changes(record) or tracker.changes_since(record, not factory.is_cluster),
                )
                if resume.has_unobserved or ended is not None:
                    from covey.coordinator.edits import edited_files, warn_of_edits

                    edited = (
                        setup.edited if setup.server else edited_files(resumed, resume, tracker.checkout, plan.root)
                    )
                    publisher.warn(*warn_of_edits(resumed, resume, edited, plan.root if setup.server else os.getcwdb()))
            publisher.warn(*resume.warnings())
            open_again(
                database, number, request, plan.matrix, factory.slots, seconds=resume.seconds, moves=resume.moves
            )
            resume.run = Run(database, number)
        is_small = len(plan.matrix.positions()) <= MAX_IDS_PER_QUERY and not plan.child_selection
        last_results = load_last_results(database, set(map(without_repeat, plan.matrix.ids())) if is_small else None)
        config = _scheduler_config(plan, setup, last_results, resume, resumed)
        config.is_work_shared = work.is_shared
        config.work_places = resume.work_places
        config.work_name = work.name
        config.has_serial_turns = request.is_probe
        if plan.repeated and factory.is_cluster:
            config.compared_group = compared_groups(plan)
        expected = config.expected
        if selection := plan.child_selection:
            expected = {id: seconds for id, seconds in expected.items() if not selection.is_narrowed(id)}
            config.preloads = worthwhile_preloads(expected)

        backend = factory.open(to_bytes(database.folder), to_bytes(lock.run_folder), lock.scratch_prefix)
        stack.callback(backend.close)
        registry = WorkerRegistry(backend, plan.checks, plan.tools() if factory.is_cluster else [], setup.options.only)
        registry.setups = plan.setups
        registry.setup_folders = work.setups
        on_stored = setup.server.on_stored if setup.server else lambda _: None
        writer = RunWriter(database, number, None if request.is_probe else last_results, on_stored)
        read = functools.partial(read_content, database)
        origin = ResultOrigin(database.folder, number, read, lambda: request, matrix=lambda: plan.matrix)
        recorder = ResultRecorder(
            plan,
            writer,
            origin,
            publisher.deliver,
            tracker=tracker,
            resume=resume,
            is_on_server=bool(setup.server),
            last_results=last_results,
            work=work,
        )
        log = SchedulerLog()
        stop_reason = BROKEN
        warnings: list[str] = []
        lingering = None
        try:
            scheduler = Scheduler(config)
            if factory.linger:
                from covey.coordinator.lingering import LingerTracker

                lingering = LingerTracker(factory.linger, scheduler.table, ended, publisher.warn)
            if plan.may_cache:
                recorder.cache = _result_cache(plan, database, setup, recorder, scheduler.table, publisher.warn)
            coordinator = Coordinator(setup, scheduler, log, registry, recorder, publisher, lingering)
            if lingering and ended is not None:  # only the hosts know which tasks must not start elsewhere
                coordinator.wait_for_workers(math.inf)
                scheduler.table.put_first(lingering.first_positions)
            else:
                may_take_long = plan.setups and "gang" not in plan.used_fields
                coordinator.wait_for_workers(0 if may_take_long else factory.startup_timeout)
            tasks = resume.run.tasks if resume.run else len(plan.matrix.positions())
            slots = factory.slots or publisher.peak_slots
            again = dict(resume.again)
            publisher.begin(RunStarted(number, tasks, slots, resume.counts(), expected, again, plan.has_tests))
            stop_reason = coordinator.run(number, plan, lock.run_folder)
            recorder.close()
            warnings = plan.warnings() + recorder.children.warnings(is_finished=not stop_reason)
        except ClusterLost as error:
            stop_reason = BROKEN if setup.server else error.stop_reason or BROKEN
            raise
        finally:
            if stop_reason == BROKEN and log.save(f"{database.folder}/{LOGS_FOLDER}/{number}.log") and not setup.server:
                warnings.append(f"the scheduler's last events are in {database.label}/{LOGS_FOLDER}/{number}.log")
            warnings += [*publisher.warnings, *registry.warnings()]
            warnings += lingering.warnings(request.linger_hosts) if lingering else []
            writer.close(stop_reason, warnings, factory.slots or publisher.peak_slots, time.monotonic() - began)
        finished = Run(database, number)  # while no `clean` can take it
    if publisher.error:
        raise publisher.error
    return finished


@contextlib.contextmanager
def rare_collections() -> Iterator[None]:
    """Makes Python look for garbage seldom. The setting is the process's, so the last of several runs restores it."""
    with _gc_lock:
        _usual_gc_thresholds.append(_usual_gc_thresholds[0] if _usual_gc_thresholds else gc.get_threshold())
        gc.set_threshold(_CLUSTER_GC_THRESHOLD)
    try:
        yield
    finally:
        with _gc_lock:
            usual = _usual_gc_thresholds.pop()
            if not _usual_gc_thresholds:
                gc.set_threshold(*usual)


def _was_cut_short(run: Run) -> bool:
    return run.state == "died" or run.stop_reason == BROKEN


def _lasting_warnings(resumed: Run, request: RunRequest, is_on_server: bool) -> Iterator[str]:
    """Yields the warnings that a resumed run begins with."""
    before = request_of(resumed)
    if before.linger and resumed.state != "finished":
        if not request.linger:
            where = " ".join(before.placement[:2])
            yield f"it ran with {where} and --linger, so tasks that linger there may run twice, and may still run"
    elif _was_cut_short(resumed):
        yield AFTER_RESTART if is_on_server else AFTER_CRASH
        if " ".join(before.placement).startswith("--on ssh:"):
            yield "with --linger, they would have gone on, and the resume would have collected their results"
    yield from (each for each in resumed.warnings if each.startswith((AFTER_CRASH, AFTER_RESTART, DROPPED)))


def _scheduler_config(
    plan: Plan, setup: CoordinatorConfig, last_results: LastResults, resume: ResumeState, resumed: Run | None
) -> SchedulerConfig:
    order, expected = urgent_first(plan, last_results)
    if resumed:
        expected = {id: expected[id] for id in expected if plan.matrix.position_of(id) not in resume.verdicts}
    failures = 0
    if resumed and setup.server and _was_cut_short(resumed):  # nobody has asked for a fresh count
        failures = sum(verdict.red and verdict is not Verdict.BLOCKED for verdict in resume.verdicts.values())
    starts_early = plan.setups or not setup.backend.startup_timeout  # then even --wait 0 waits for joining workers
    return SchedulerConfig(
        source=plan,
        order=order,
        max_failures=setup.options.max_failures,
        earlier=resume.verdicts,
        expected=expected,
        worker_timeout=setup.backend.worker_timeout or (POLL_INTERVAL if starts_early else 0),
        failures=failures,
        shares_workers=bool(setup.server),
        max_cpus=setup.options.jobs if setup.server else None,
    )


def _result_cache(
    plan: Plan,
    database: Database,
    setup: CoordinatorConfig,
    recorder: ResultRecorder,
    table: TaskTable,
    warn: Callable[[str], object],
) -> ResultCache:
    from covey.coordinator.cache import ResultCache
    from covey.coordinator.cache_needs import TaskDependencies

    files = recorder.tracker.files
    dependencies = TaskDependencies(table, recorder.outputs, recorder.children, os.path.realpath(database.folder))
    keys = recorder.tracker.keys
    return ResultCache(database, files, keys, dependencies, setup.options, repeated=plan.repeated, warn=warn)
