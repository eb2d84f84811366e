"""A task as a worker gets it, with every axis filled in. Text that the system sees is bytes."""

from collections.abc import Callable, Sequence

from msgspec import Struct, field
from msgspec.structs import replace

from covey.model.attempt import MAX_LOSSES, Attempt
from covey.model.command import Command, map_words
from covey.model.device import Service
from covey.model.found_test import FoundTest, RunnerSpec
from covey.model.gang import Gang
from covey.model.verdict import Verdict

LATE_NAMES = ("scratch", "out", "shared", "slot", "cpus", "children", "metrics")
"""The placeholders that only the worker can fill. Those that begin with NEEDS_PREFIX are late too."""
NEEDS_PREFIX = "needs."
WORK = "work"
"""A late placeholder that yields to a suite's axis or service of that name."""
SETUP = "setup"
"""Another, whose fields are the names of the suite's set-ups."""
GATHER = "gather"
"""Another, whose fields are the names of tasks."""
CHECKPOINT = "checkpoint"
"""Another, without fields."""

ALL_CPUS = 0
"""The number that stands for `cpus = "all"`."""

DEFAULT_GRACE = 2.0


class ExpectedFile(Struct, array_like=True):
    """A file that a task's output is compared with."""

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
    """A rule that marks the cases that it matches. An empty reason takes back the mark of an earlier rule."""

    origin: str
    names: list[str] | None = None
    id: str | None = None
    skip: str | None = None
    xfail: str | None = None
    quarantine: str | None = None


class JudgeSpec(Struct, omit_defaults=True):
    """The fields of a task that say how it is judged."""

    exit: dict[int, Verdict] | None = None
    """The verdict for each exit status. Without a map, only 0 passes."""
    any_exit: bool = False
    expect: list[ExpectedFile] = []
    exact: bool = False
    scrub: list[tuple[str, str]] = []
    loose: list[str] = []
    results: CaseSource | None = None
    case_rules: list[CaseRule] = []
    xfail: str = ""
    metrics: dict[str, str] = {}
    """The metrics that the task must report, each with its regex or an empty one."""


Labels = tuple[tuple[str, tuple[str, ...]], ...]
"""Names, each with patterns of which a worker must match one."""


class Resources(Struct, frozen=True, array_like=True, gc=False):
    """What a task occupies while it runs and on which workers, or all that a worker has."""

    cpus: int = 1
    memory: int = 0
    gpus: int = 0
    labels: Labels = ()
    device: str = ""
    """The key of the device that the task needs."""


ONE_CPU = Resources()


class Task(Struct, omit_defaults=True, gc=False):
    """One combination of a suite's task, or a child, ready to be sent to a slot. Copies share its collections."""

    id: str
    command: Command
    judging: JudgeSpec = field(name="check")
    timeout: float | None = None
    grace: float = DEFAULT_GRACE
    retries: int = 0
    skip: str = ""
    demand: Resources = ONE_CPU
    cache: bool = False
    inputs: Sequence[bytes] = []
    """Globs of the files that it reads: its `inputs`, and its values from glob axes."""
    tools: Sequence[bytes] = []
    rerun: bool = True
    on_host: bool = False
    """Whether it holds its device, but runs on the host."""
    services: Sequence[Service] = []
    """Its services, each after those whose values it uses."""
    gang: Gang | None = None
    is_member: bool = False
    """Set in the copy of a gang's task that each member gets."""
    runner: RunnerSpec | None = None
    """Set if an adapter lists another runner's tests for it, or runs one. `command` is then only for people."""
    test: FoundTest | None = None
    is_resident: bool = False
    """Whether its runner's process takes one test after another."""
    is_observed: bool = False
    """With `cache`: whether its reads are observed where that is possible."""
    is_declared: bool = False
    """With `cache`: whether it has declared enough to be cached where they are not."""
    volatile_env: Sequence[str] = []
    reads_its_words: bool = False
    """Whether each word of its command that is a plain file counts among its `inputs`, as for a set-up."""
    quarantine: str = ""
    """The reason why its failure does not fail the run."""
    isolate: bool = False
    network: bool = False
    """With `isolate`: whether it has the host's network."""

    def essence(self) -> "Task":
        """Returns a copy without its limits and its use of the cache, on which a pass does not depend."""
        timeout = self.timeout if self.judging.xfail else None  # a timeout may be the known failure
        demand = replace(self.demand, memory=0) if self.demand.memory and not self.isolate else self.demand
        return replace(
            self,
            timeout=timeout,
            grace=DEFAULT_GRACE,
            retries=0,
            demand=demand,
            cache=False,
            is_observed=False,
            is_declared=False,
            volatile_env=[],
        )

    def allows(self, attempt: Attempt) -> bool:
        """Says whether an attempt has stayed within this task's limits."""
        is_in_time = not self.timeout or attempt.seconds <= self.timeout or bool(self.judging.xfail)
        has_memory = not self.demand.memory or (attempt.peak_memory or 0) <= self.demand.memory
        return is_in_time and has_memory and attempt.number - attempt.losses <= self.retries + 1

    @property
    def max_reruns(self) -> int:
        """How often it may start again after a loss."""
        if self.gang and self.gang.restarts is not None:
            return self.gang.restarts
        return MAX_LOSSES - 1 if self.rerun else 0

    @property
    def why_not_rerun(self) -> str:
        """The reason why it does not start again once `max_reruns` are used up."""
        if self.gang and self.gang.restarts is not None:
            return f"it has restarts = {self.gang.restarts}"
        return f"it has now been lost {MAX_LOSSES} times" if self.rerun else "it has rerun = false"

    def is_retried_after(self, attempt: Attempt) -> bool:
        """Says whether `retries` calls for another attempt after this one."""
        return attempt.verdict in (Verdict.FAIL, Verdict.TIMEOUT) and attempt.number - attempt.losses <= self.retries

    @property
    def is_group(self) -> bool:
        """Whether it has no command, and only stands for its needs."""
        return not (self.command.argv or self.command.script)


BLANK_TASK = Task("", Command(b""), JudgeSpec())
"""A suite's tasks are copies of this, and share its empty collections, which would be half of their objects."""


class HostDependencies(Struct, frozen=True, array_like=True):
    """The programs and variables that a task takes from its host, which are part of its cache key."""

    programs: tuple[bytes, ...]
    cwd: bytes
    path: bytes | None
    """The task's own PATH, if it has one."""
    variables: tuple[bytes, ...]


class ChildTask(Struct):
    """A task that another has added."""

    task: Task
    needs: list[int] = []
    """The indexes of the siblings that it needs."""
    after: list[int] = []
    """Those that must have ended first, with any verdict."""
    cleanups: list[int] = []
    """Those that are selected with it, although it does not need them."""
    seconds: float | None = None
    """How long it is expected to take."""


def map_paths(task: Task, fill: Callable[[bytes], bytes]) -> Task:
    """Returns a copy of the task in which `fill` is applied to each text that may hold a path."""
    command = map_words(task.command, fill)
    judging = task.judging
    results = judging.results
    if results and results.file:
        results = replace(results, file=fill(results.file), glob=fill(results.glob))
    expect = [replace(entry, path=fill(entry.path)) for entry in judging.expect]
    task = replace(task, command=command, judging=replace(judging, expect=expect, results=results))
    if spec := task.runner:
        task.runner = replace(spec, paths=[*map(fill, spec.paths)], program=[*map(fill, spec.program)])
        task.runner.args = [*map(fill, spec.args)]
    if task.test and task.test.process:
        task.test = replace(task.test, process=map_words(task.test.process, fill))
    return task
