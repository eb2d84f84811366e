"""One run from its entry in the store to its last result: sets up the parts, and takes them down."""

from __future__ import annotations

import contextlib
import functools
from typing import TYPE_CHECKING

from msgspec import Struct

from covey.backends.local import LocalBackend
from covey.coordinator.control import Control, wishes_of
from covey.coordinator.loop import Coordinator, Listener
from covey.coordinator.order import urgent_first
from covey.coordinator.resuming import Carried, carry_over
from covey.coordinator.trees import Trees
from covey.dispatch.dispatcher import Dispatcher
from covey.dispatch.messages import Submitted
from covey.model.events import RunStarted
from covey.model.ids import without_repeat
from covey.model.request import Request
from covey.model.result import Origin
from covey.model.task import Demand
from covey.store.database import Database
from covey.store.history import FEW, load_history
from covey.store.liveness import LifeSign, using_store
from covey.store.opening import open_again, open_new
from covey.store.run import Run, read_content
from covey.store.writer import RunWriter
from covey.suite.plan import Plan

if TYPE_CHECKING:
    from covey.runner.gpus import Gpus


class Setup(Struct):
    capacity: Demand
    gpus: Gpus | None
    scratch_root: str
    max_failures: int | None
    read_cache: bool
    control: Control
    listener: Listener | None


def execute(plan: Plan, request: Request, database: Database, setup: Setup, resumed: Run | None) -> int:
    """Returns the run's number once no process of it is left."""
    slots, carried = setup.capacity.cpus, Carried()
    with contextlib.ExitStack() as stack:
        with database.explained():
            stack.enter_context(using_store(database.folder))
            if resumed:
                number, life = resumed.number, LifeSign(database.folder, resumed.number, setup.scratch_root)
            else:
                number, life = open_new(database, request, plan.matrix, slots, setup.scratch_root)
        stack.callback(life.end)
        if resumed:
            carried = carry_over(resumed, plan)
            open_again(database, number, request, plan.matrix, slots, carried.seconds, carried.moves)
            resumed = Run(database, number)
        is_small = len(plan.matrix.positions()) <= FEW and not plan.adds_children
        history = load_history(database, {*map(without_repeat, plan.matrix.ids())} if is_small else None)
        order, expected = urgent_first(plan, history)
        caching = None
        if plan.may_cache:
            from covey.coordinator.caching import Caching

            caching = Caching(database, setup.read_cache, bool(plan.selection.repeat), wishes_of(setup.control).__len__)

        backend = stack.enter_context(
            contextlib.closing(LocalBackend(database.folder, life.run_folder, life.scratch_prefix))
        )
        writer = RunWriter(database, number, history)
        origin = Origin(database.folder, number, functools.partial(read_content, database))
        trees, dispatcher = Trees(plan, resumed, carried.children), Dispatcher(setup.capacity)
        coordinator = Coordinator(
            plan, dispatcher, backend, writer, origin, trees, caching, setup.gpus, setup.control, setup.listener
        )
        stop_reason, warnings = "covey could not go on", []
        try:
            tasks = resumed.tasks if resumed else len(plan.matrix.positions())
            if resumed:
                expected = {id: s for id, s in expected.items() if plan.matrix.position_of(id) not in carried.verdicts}
            coordinator.tell(RunStarted(number, tasks, slots, carried.counts(), expected))
            submitted = Submitted(number, plan, order, setup.max_failures, carried.verdicts)
            stop_reason = coordinator.run(submitted, life.run_folder)
            warnings = plan.warnings()
        finally:
            writer.close(stop_reason, warnings)
    if coordinator.listener_error:
        raise coordinator.listener_error
    return number
