"""One run from its entry in the store to its last result: sets up the parts, and takes them down."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec import Struct

from covey.backends.backend import Backend
from covey.coordinator.audience import Audience, Listener
from covey.coordinator.collecting import rare_collections
from covey.coordinator.control import Control, wishes_of
from covey.coordinator.loop import Coordinator, is_asked_to_stop
from covey.coordinator.order import urgent_first
from covey.coordinator.recording import Recorder
from covey.coordinator.resuming import DROPPED, Carried, carry_over
from covey.coordinator.roster import Roster
from covey.coordinator.trees import Trees
from covey.dispatch.messages import Assignment
from covey.model.events import RunStarted
from covey.model.ids import without_repeat
from covey.model.request import Request
from covey.model.result import Origin
from covey.model.task import Labels
from covey.model.verdict import Verdict
from covey.runner.system import task_environment
from covey.runner.walking import stopped_when
from covey.store.database import Database
from covey.store.fallbacks import use_fallbacks
from covey.store.history import FEW, load_history
from covey.store.liveness import LifeSign, using_store
from covey.store.opening import open_again, open_new
from covey.store.run import Run, read_content
from covey.store.writer import RunWriter
from covey.suite.plan import Plan

if TYPE_CHECKING:
    from covey.cache.files import Disk
    from covey.coordinator.caching import Caching
    from covey.coordinator.host import Host

BROKEN = "covey could not go on"
_AFTER_CRASH = "it was resumed after a crash, so tasks that were running then have run twice"
_AFTER_RESTART = "it was resumed after an interruption, so tasks that were running then have run twice"


class Site(Struct):
    """Where a run's tasks go."""

    backend: Callable[[str, str, bytes], Backend]
    """Takes the store's folder, the run's own, and the prefix of its scratch folders."""
    slots: int
    """0 until the workers tell."""
    scratch_root: str
    is_cluster: bool
    only: Labels
    patience: float
    muster: float
    """How long the start waits for workers that are there, but not ready."""
    disk: Disk | None = None
    """Where the tasks' files are, if not on this host."""


class Setup(Struct):
    site: Site
    max_failures: int | None
    read_cache: bool
    control: Control
    listener: Listener | None
    interface: str = ""
    host: Host | None = None


def execute(plan: Plan, request: Request, database: Database, setup: Setup, resumed: Run | None) -> Run:
    """Returns the run once no process of it is left."""
    site, control, carried = setup.site, setup.control, Carried()
    slots, audience = site.slots, Audience(setup.listener, control)
    with contextlib.ExitStack() as stack:
        with database.explained():
            stack.enter_context(using_store(database.folder))
            if resumed:
                number, life = resumed.number, LifeSign(database.folder, resumed.number, site.scratch_root)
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
            with stopped_when(functools.partial(is_asked_to_stop, control)):
                carried = carry_over(resumed, plan, caching.is_outdated if caching else lambda _: False)
            audience.warnings |= dict.fromkeys(carried.warnings())
            open_again(database, number, request, plan.matrix, slots, carried.seconds, carried.moves)
            resumed = Run(database, number)
        is_small = len(plan.matrix.positions()) <= FEW and not plan.adds_children
        history = load_history(database, {*map(without_repeat, plan.matrix.ids())} if is_small else None)
        order, expected = urgent_first(plan, history)

        backend = site.backend(database.folder, life.run_folder, life.scratch_prefix)
        stack.callback(backend.close)
        roster = Roster(backend, plan.checks, plan.tools() if site.is_cluster else [], site.only)
        writer = RunWriter(database, number, history, setup.host.on_stored if setup.host else bool)
        origin = Origin(database.folder, number, functools.partial(read_content, database), lambda: request)
        trees = Trees(plan, resumed, carried)
        recorder = Recorder(plan, writer, origin, trees, caching, audience.tell, resumes_by_itself=bool(setup.host))
        stop_reason, warnings = BROKEN, []
        try:
            tasks, counts = resumed.tasks if resumed else len(plan.matrix.positions()), carried.counts()
            if resumed:
                expected = {id: s for id, s in expected.items() if plan.matrix.position_of(id) not in carried.verdicts}
            assignment = Assignment(plan, order, setup.max_failures, carried.verdicts, expected, site.patience)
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


def _caching(plan: Plan, database: Database, setup: Setup) -> Caching:
    from covey.cache.files import THIS_HOST
    from covey.cache.key import Keys
    from covey.coordinator.caching import Caching

    keys = Keys(task_environment(), wishes_of(setup.control).__len__, setup.site.disk or THIS_HOST)
    return Caching(database, plan.root, setup.read_cache, bool(plan.selection.repeat), keys)
