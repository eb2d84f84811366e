"""A task as a worker gets it: every axis is filled in. Whatever the system sees is bytes."""

from msgspec import Struct

from covey.model.attempt import MOST_LOSSES, Attempt
from covey.model.command import Command
from covey.model.device import Service
from covey.model.gang import Gang
from covey.model.verdict import Verdict

LATE_NAMES = ("scratch", "out", "shared", "slot", "cpus", "children", "metrics")
"""Placeholders that only the worker can fill. So are those that begin with NEEDS."""
NEEDS = "needs."

ALL_CPUS = 0

DEFAULT_GRACE = 2.0


class Expected(Struct, array_like=True):
    path: bytes
    known_wrong: bool = False
    from_needed_task: bool = False


class CaseSource(Struct, omit_defaults=True):
    """Where a task's cases come from."""

    format: str
    file: bytes | None = None
    pattern: str = ""
    ignore: str | None = None
    verdicts: dict[str, Verdict] = {}
    glob: bytes = b""
    """If set, `file` is a folder, and this matches the files below it."""
    exit: list[int] | None = None
    """The exit statuses that mean only that a case has failed. By default any may."""
    optional: bool = False
    """Set for a gang's members other than the lead, which need not report."""


class CaseRule(Struct, omit_defaults=True):
    """Marks the cases that match. An empty reason takes back the mark of an earlier rule."""

    origin: str
    names: list[str] | None = None
    id: str | None = None
    skip: str | None = None
    xfail: str | None = None


class Check(Struct, omit_defaults=True):
    """How a task is judged."""

    exit: dict[int, Verdict] | None = None
    """Without a map, only 0 passes."""
    any_exit: bool = False
    expect: list[Expected] = []
    exact: bool = False
    scrub: list[tuple[str, str]] = []
    loose: list[str] = []
    results: CaseSource | None = None
    case_rules: list[CaseRule] = []
    xfail: str = ""
    metrics: dict[str, str] = {}
    """Those that it must report, each with its regex or an empty one."""


Labels = tuple[tuple[str, tuple[str, ...]], ...]
"""Names, each with patterns of which a worker must match one."""


class Demand(Struct, frozen=True, array_like=True, gc=False):
    """What a task occupies while it runs, and on which workers."""

    cpus: int = 1
    memory: int = 0
    gpus: int = 0
    labels: Labels = ()
    device: str = ""
    """A key."""


ONE_CPU = Demand()


class Task(Struct, omit_defaults=True):
    id: str
    command: Command
    check: Check
    timeout: float | None = None
    grace: float = DEFAULT_GRACE
    retries: int = 0
    skip: str = ""
    demand: Demand = ONE_CPU
    cache: bool = False
    inputs: list[bytes] = []
    """Globs of the files that it reads: its `inputs`, and its values from glob axes."""
    tools: list[bytes] = []
    rerun: bool = True
    on_host: bool = False
    """It holds its device, but does not run on it."""
    services: list[Service] = []
    """Each after those whose values it names."""
    gang: Gang | None = None
    is_member: bool = False
    """Set in the copy of a gang's task that each member gets."""

    @property
    def most_reruns(self) -> int:
        """How often it may start again after a loss."""
        if self.gang and self.gang.restarts is not None:
            return self.gang.restarts
        return MOST_LOSSES - 1 if self.rerun else 0

    def is_retried_after(self, attempt: Attempt) -> bool:
        return attempt.verdict in (Verdict.FAIL, Verdict.TIMEOUT) and attempt.number - attempt.losses <= self.retries

    @property
    def is_group(self) -> bool:
        return not (self.command.argv or self.command.script)


class Calls(Struct, frozen=True, array_like=True):
    """What a task takes from its host."""

    programs: tuple[bytes, ...]
    cwd: bytes
    path: bytes | None
    """Its own PATH, if it has one."""
    variables: tuple[bytes, ...]


class Child(Struct):
    """A task that another has added."""

    task: Task
    needs: list[int] = []
    """Indexes among its siblings."""
