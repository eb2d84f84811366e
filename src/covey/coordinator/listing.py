"""Lists tests and other children for `covey list`. It asks runners on this host, and builds and runs nothing else."""

import contextlib
import os
from collections.abc import Callable, Iterator

from covey.backends.backend import Backend
from covey.backends.factory import backend_factory
from covey.backends.spec import backend_spec
from covey.coordinator.inspection import open_backend
from covey.coordinator.task_files import TaskFiles
from covey.coordinator.work import WorkFolders
from covey.coordinator.workers import POLL_INTERVAL, WorkerRegistry
from covey.files.inputs import THIS_HOST
from covey.model.errors import InputError, RunError
from covey.model.ids import readable_id
from covey.model.result import record_of
from covey.model.task import WORK, Resources, Task
from covey.model.worker import Worker, WorkerConfig
from covey.protocol.slot import AttemptFinished, StartTask
from covey.store.database import Database, read_content
from covey.store.run import Run, run_numbers
from covey.suite.plan import Plan


def ids_with_tests(plan: Plan, store: str, warn: Callable[[str], object]) -> Iterator[str]:
    """Yields the id of each selected task, with a suite's tests in its place."""
    work = WorkFolders(store, plan.root)
    is_complete = True
    with (
        backend_factory(backend_spec("local"), WorkerConfig(slots=1), plan, store) as factory,
        open_backend(factory) as backend,
    ):
        here = Worker("", Resources())
        if plan.setups and plan.has_tests:
            _set_up(plan, store, work, backend)
        for task in map(plan.task, plan.matrix.positions()):
            if not task.runner:
                yield from _written_children(plan, task, store, warn)
                continue
            start = StartTask(task, 1, work=work.paths(task, here), setups=work.setups(here))
            missing = [
                task.command.work[name] for name, path in start.work.items() if name != WORK and not os.path.isdir(path)
            ]
            if missing := [*missing, *task.command.needs.values()]:
                warn(f"the tests of {task.id} are known only once {missing[0]} has run")
                is_complete = False
                yield task.id
                continue
            task.runner.batch = False  # or its process would stay for tests that never come
            backend.send(0, start)
            finished = None
            while not finished:
                finished = next((each for each in backend.wait(POLL_INTERVAL) if type(each) is AttemptFinished), None)
            if not finished.attempt.children:
                raise RunError(f"{task.id}: {finished.attempt.reason}")
            for child in plan.children(task, finished.contents[finished.attempt.children]):
                yield readable_id(child.task.id)
    if is_complete and not plan.adds_children and plan.child_selection and plan.child_selection.unmatched:
        raise InputError(f"-k {next(iter(plan.child_selection.unmatched))} matches no task and no test")


def _set_up(plan: Plan, store: str, work: WorkFolders, backend: Backend) -> None:
    """Runs the suite's set-ups here, in which a runner may be. Raises RunError."""
    work.name_setups(plan.setups, TaskFiles(Database(store, create=True), plan.root, THIS_HOST, lambda: False))
    registry = WorkerRegistry(backend, [], [], ())
    registry.setups = plan.setups
    registry.setup_folders = work.setups
    registry.wait_for_preflights(0)
    for inspection in registry.inspections.values():
        if inspection.problem:
            raise RunError("\n".join([inspection.problem.removeprefix("is left out: "), *registry.warnings()]))


def _written_children(plan: Plan, task: Task, store: str, warn: Callable[[str], object]) -> Iterator[str]:
    """Yields the children that -k selects of those that a task added when it last ran, or else the task itself."""
    if not (plan.child_selection and plan.child_selection.is_narrowed(task.id) and "children" in task.command.late):
        yield readable_id(task.id)
    elif written := _latest_children(task.id, store):
        for child in plan.children(task, written):
            yield from _written_children(plan, child.task, store, warn)
    else:
        warn(f"the children of {readable_id(task.id)} are known only once it has run")
        yield readable_id(task.id)


def _latest_children(id: str, store: str) -> bytes:
    with contextlib.suppress(InputError):  # there is no store
        database = Database(store)
        for number in reversed(run_numbers(database)):
            with contextlib.suppress(KeyError):
                attempts = record_of(Run(database, number).result(id)).attempts
                if attempts and attempts[-1].children:
                    return read_content(database, attempts[-1].children)
    return b""
