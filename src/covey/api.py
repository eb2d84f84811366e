"""The functions of the Python API."""

import os
from collections.abc import Iterable, Iterator, Mapping

from covey.backends.local import LocalBackend, check_room
from covey.coordinator.control import Control, steered_by_signals
from covey.coordinator.loop import Coordinator, Listener
from covey.model.errors import InputError
from covey.runner.system import system
from covey.store.database import Database
from covey.store.run import Run, run_numbers
from covey.suite import scalars
from covey.suite.fields import PARSERS
from covey.suite.place import Place
from covey.suite.plan import Plan
from covey.suite.selection import Selection
from covey.suite.suite import Suite, load
from covey.suite.template import Names

Path = str | os.PathLike[str]
Words = str | Iterable[str]
STATE_FOLDER = ".covey"


def run(
    suite: Suite | Path = ".",
    *,
    jobs: int | None = None,
    select: Mapping[str, object] | None = None,
    tasks: Words = (),
    match: Words = (),
    shard: tuple[int, int] | None = None,
    max_failures: int | None = None,
    timeout: float | str | None = None,
    retries: int | None = None,
    state: Path | None = None,
    scratch: Path | None = None,
    on_event: Listener | None = None,
    control: Control | None = None,
) -> Run:
    """Runs the selected tasks, and returns once all have ended and none of their processes is left.

    The arguments are those of `covey run`: `select` is -s, `tasks` is -t and `match` is -k.
    """
    suite = suite if isinstance(suite, Suite) else load(suite)
    slots = system.usable_cpus() if jobs is None else scalars.integer(jobs, Place("-j"), 1)
    if max_failures is not None:
        scalars.integer(max_failures, Place("--max-failures"), 1)
    given = {"timeout": timeout, "retries": retries}
    forced = {k: PARSERS[k](value, Place(f"--{k}"), Names(())) for k, value in given.items() if value is not None}
    plan = Plan(suite, selection_of(select, tasks, match, shard), forced)
    slots = min(slots, len(plan.matrix.positions()))
    check_room(slots)
    scratch_root = _scratch_root(scratch)
    database = Database(state_folder(state, suite.root), create=True)
    control = control or Control()
    with steered_by_signals(control):
        backend = LocalBackend(database.folder, scratch_root)
        try:
            number = Coordinator(plan, database, backend, control, on_event).run(slots, max_failures)
        finally:
            backend.close()
    return Run(database, number)


def list_tasks(
    suite: Suite | Path = ".",
    *,
    select: Mapping[str, object] | None = None,
    tasks: Words = (),
    match: Words = (),
    shard: tuple[int, int] | None = None,
) -> Iterator[str]:
    """The ids of the tasks that `run` would run."""
    suite = suite if isinstance(suite, Suite) else load(suite)
    return Plan(suite, selection_of(select, tasks, match, shard), {}).matrix.ids()


def open_run(number: int | None = None, *, state: Path | None = None) -> Run:
    """A stored run; by default the latest."""
    database = Database(state_folder(state))
    if number is None:
        if not (numbers := run_numbers(database)):
            raise InputError(f"there is no run in {database.label}; start one with `covey run`")
        number = numbers[-1]
    return Run(database, number)


def list_runs(*, state: Path | None = None) -> list[Run]:
    """The stored runs, oldest first."""
    database = Database(state_folder(state))
    return [Run(database, number) for number in run_numbers(database)]


def state_folder(state: Path | None, root: str = ".") -> str:
    beside_suite = os.path.join(root, STATE_FOLDER)
    return os.fspath(state or os.environ.get("COVEY_STATE") or _shortest(beside_suite))


def _shortest(path: str) -> str:
    return os.path.abspath(path).removeprefix(os.path.join(os.getcwd(), ""))


def selection_of(
    select: Mapping[str, object] | None, tasks: Words, match: Words, shard: tuple[int, int] | None
) -> Selection:
    values = {axis: _words(given, f"-s {axis}") for axis, given in (select or {}).items()}
    return Selection(values, _words(tasks, "-t"), _words(match, "-k"), shard)


def _words(given: object, option: str) -> list[str]:
    items = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    return [scalars.text(item, Place(option)) for item in items]


def _scratch_root(scratch: Path | None) -> str:
    # The real path, because that is what `pwd` prints and what must read {scratch} in the output.
    if scratch is None:
        usual = os.environ.get("TMPDIR", "")
        return os.path.realpath(usual if os.path.isdir(usual) else "/tmp")
    try:
        os.makedirs(scratch, exist_ok=True)
    except OSError as error:
        raise InputError(f"--scratch {os.fspath(scratch)}: cannot make the folder: {error.strerror}") from None
    return os.path.realpath(scratch)
