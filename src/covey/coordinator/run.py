"""One run from its entry in the store to its last result: sets up the parts, and takes them down."""

from __future__ import annotations

import contextlib
import functools
import gc
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from msgspec import Struct

from covey.backends.backend import BackendConfig
from covey.coordinator.children import Trees
from covey.coordinator.control import Control, pending_events
from covey.coordinator.events import EventPublisher, Listener
from covey.coordinator.loop import Coordinator, is_asked_to_stop
from covey.coordinator.order import urgent_first
from covey.coordinator.results import ResultRecorder
from covey.coordinator.resume import DROPPED, ResumeState, carry_over
from covey.coordinator.workers import WorkerRegistry
from covey.model.events import RunStarted
from covey.model.ids import without_repeat
from covey.model.request import RunRequest
from covey.model.result import ResultOrigin
from covey.model.verdict import Verdict
from covey.scheduler.messages import SchedulerConfig
from covey.store.database import Database
from covey.store.history import FEW_TASKS, load_history
from covey.store.liveness import RunLock, store_lock
from covey.store.opening import open_again, open_new
from covey.store.run import Run, read_content
from covey.store.writer import RunWriter, use_fallbacks
from covey.suite.plan import Plan
from covey.system.host import task_environment
from covey.system.walk import stop_walks_when

if TYPE_CHECKING:
    from covey.coordinator.cache import ResultCache
    from covey.coordinator.loop import ServerHooks


BROKEN = "covey could not go on"
_AFTER_CRASH = "it was resumed after a crash, so tasks that were running then have run twice"
_AFTER_RESTART = "it was resumed after an interruption, so tasks that were running then have run twice"


class RunSetup(Struct):
    site: BackendConfig
    max_failures: int | None
    read_cache: bool
    control: Control
    listener: Listener | None
    interface: str = ""
    host: ServerHooks | None = None


def execute(plan: Plan, request: RunRequest, database: Database, setup: RunSetup, resumed: Run | None) -> Run:
    """Returns the run once no process of it is left."""
    site = setup.site
    control = setup.control
    carried = ResumeState()
    slots = site.slots
    audience = EventPublisher(setup.listener, control)
    with contextlib.ExitStack() as stack:
        with database.explained():
            stack.enter_context(store_lock(database.folder))
            if resumed:
                number = resumed.number
                life = RunLock(database.folder, resumed.number, site.scratch_root)
            else:
                number, life = open_new(database, request, plan.matrix, slots, site.scratch_root)
        stack.callback(life.end)
        began = time.monotonic()
        if site.is_cluster:
            stack.enter_context(rare_collections())
        if was_cut_short := resumed and (resumed.state == "died" or resumed.stop_reason == BROKEN):
            audience.warnings[_AFTER_RESTART if setup.host else _AFTER_CRASH] = None
        caching = _caching(plan, database, setup) if plan.may_cache else None
        if resumed:
            lasting = (_AFTER_CRASH, _AFTER_RESTART, DROPPED)
            audience.warnings |= {each: None for each in resumed.warnings if each.startswith(lasting)}
            use_fallbacks(database, number)
            with stop_walks_when(functools.partial(is_asked_to_stop, control)):
                carried = carry_over(resumed, plan, caching.is_outdated if caching else lambda _: False)
            audience.warnings |= dict.fromkeys(carried.warnings())
            open_again(database, number, request, plan.matrix, slots, carried.seconds, carried.moves)
            resumed = Run(database, number)
        is_small = len(plan.matrix.positions()) <= FEW_TASKS and not plan.adds_children
        history = load_history(database, {*map(without_repeat, plan.matrix.ids())} if is_small else None)
        order, expected = urgent_first(plan, history)

        backend = site.backend(database.folder, life.run_folder, life.scratch_prefix)
        stack.callback(backend.close)
        roster = WorkerRegistry(backend, plan.checks, plan.tools() if site.is_cluster else [], site.only)
        writer = RunWriter(database, number, history, setup.host.on_stored if setup.host else bool)
        origin = ResultOrigin(database.folder, number, functools.partial(read_content, database), lambda: request)
        trees = Trees(plan, resumed, carried)
        recorder = ResultRecorder(
            plan, writer, origin, trees, caching, audience.tell, resumes_by_itself=bool(setup.host)
        )
        stop_reason = BROKEN
        warnings = []
        try:
            tasks = resumed.tasks if resumed else len(plan.matrix.positions())
            counts = carried.counts()
            if resumed:
                expected = {id: s for id, s in expected.items() if plan.matrix.position_of(id) not in carried.verdicts}
            assignment = SchedulerConfig(plan, order, setup.max_failures, carried.verdicts, expected, site.patience)
            if was_cut_short and setup.host:  # nobody has asked for a fresh count
                assignment.failures = sum(counts[each] for each in counts if each.red and each is not Verdict.BLOCKED)
            coordinator = Coordinator(
                assignment, backend, roster, recorder, control, audience.tell, setup.interface, setup.host
            )
            coordinator.muster(site.muster)
            audience.begin(RunStarted(number, tasks, slots or audience.most_slots, counts, expected))
            stop_reason = coordinator.run(number, plan, life.run_folder)
            warnings = plan.warnings() + trees.warnings(is_finished=not stop_reason)
        finally:
            warnings += [*audience.warnings, *roster.warnings()]
            writer.close(stop_reason, warnings, slots or audience.most_slots, time.monotonic() - began)
        finished = Run(database, number)  # while no `clean` can take it
    if audience.error:
        raise audience.error
    return finished


def _caching(plan: Plan, database: Database, setup: RunSetup) -> ResultCache:
    from covey.coordinator.cache import ResultCache
    from covey.files.cache_key import CacheKeyBuilder
    from covey.files.inputs import THIS_HOST

    keys = CacheKeyBuilder(task_environment(), pending_events(setup.control).__len__, setup.site.disk or THIS_HOST)
    return ResultCache(database, plan.root, setup.read_cache, bool(plan.selection.repeat), keys)


_OBJECTS_BETWEEN_COLLECTIONS = 1_000_000
"""With a large fleet's tasks alive, Python's usual 700 would spend half of the time finding no garbage."""

_lock = threading.Lock()
_usual_thresholds: list[tuple[int, int, int]] = []
"""The program's own setting, once for each run that goes on."""


@contextlib.contextmanager
def rare_collections() -> Iterator[None]:
    """The setting is the whole process's, so the last of several overlapping runs puts it back."""
    with _lock:
        _usual_thresholds.append(_usual_thresholds[0] if _usual_thresholds else gc.get_threshold())
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        with _lock:
            usual = _usual_thresholds.pop()
            if not _usual_thresholds:
                gc.set_threshold(*usual)
