"""The keys of a suite, for type checkers, the JSON Schema and docs/fields.md.

In `Annotated`, a text describes the key, and a pair adds to its schema. A key without a text has that of the field or
the source of its name. The parsers of gangs, checks, services and devices take their keys from here.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Required, TypedDict

from covey.judge.formats import FORMATS
from covey.suite.files import read_presets
from covey.suite.scalars import CASE_VERDICTS, STATUS_VERDICTS

Path = str | os.PathLike[str]
Word = Path | int | float | bool
Time = float | str
Command = str | Sequence[Word]
Paths = Path | Sequence[Path]
Texts = str | Sequence[str]
Words = Word | Sequence[Word]
Labels = Mapping[str, Words] | Texts
Off = Literal[False]
Variables = Mapping[str, Word]
Metrics = Mapping[str, str | Literal[True]]
ExitStatuses = int | Sequence[int] | Mapping[int, Annotated[str, ("enum", STATUS_VERDICTS)]] | Literal["any"]
CaseVerdict = Annotated[str, ("enum", CASE_VERDICTS)]
Unchecked = Mapping[str, Any]  # lets a program pass a plain dict for a table with fixed keys; the schema leaves it out

_OPEN = ("additionalProperties", True)


class NamedValue(TypedDict):
    """A value of an axis that is a table."""

    name: Annotated[Word, "The value itself. Any other key is a field, as in `{cc.cmd}`."]


class KnownWrongFile(TypedDict):
    """An entry of `expect` that is a table."""

    xfail: Annotated[Path, "A file with known-wrong output: a match is `xfail`."]


Values = Sequence[Word | Annotated[NamedValue, _OPEN]]
ExpectedFiles = Path | KnownWrongFile | Sequence[Path | KnownWrongFile | Unchecked]


class ResultsFields(TypedDict, total=False):
    """The keys of `results`."""

    format: Required[Annotated[str, "How the cases are written.", ("enum", FORMATS.keys)]]
    file: Annotated[Path, "The file, folder or glob where the task writes them; by default standard output."]
    exit: Annotated[int | Sequence[int], "The exit statuses that mean only that a case has failed; by default any."]
    pattern: Annotated[str, "For `lines`: a regex with the groups `name`, `verdict` and perhaps `reason`."]
    ignore: Annotated[str, "For `lines`: a regex that every other line must match, or be an `error` case."]
    verdicts: Annotated[Mapping[str, CaseVerdict], "covey's verdict for each of the format's words."]


class TestsFields(TypedDict, total=False):
    """The keys of `tests`. One of them names the runner."""

    cargo: Annotated[Path, "A folder with a Cargo.toml."]
    ctest: Annotated[Path, "A CMake build folder."]
    gtest: Annotated[Paths, "GoogleTest programs."]
    lit: Annotated[Paths, "Folders or files for lit."]
    pytest: Annotated[Paths, "Folders, files or node ids for pytest."]
    program: Annotated[Words, "Replaces the runner's command; for `gtest`, it stands before each program."]
    args: Annotated[Words, "Further words for the runner."]
    batch: Annotated[bool, "With `false`, each test gets a process of its own."]


Tests = Annotated[TestsFields, _OPEN]  # a package may add a kind


class GangFields(TypedDict, total=False):
    """The keys of `gang`."""

    size: Annotated[int | str, 'How many members, up to 10,000; `"all"` is one on every worker.']
    roles: Annotated[Mapping[str, int | str], "In place of `size`: how many of each role. Ranks follow this order."]
    helpers: Annotated[Texts, "Roles that never end by themselves, and are stopped once the others have ended."]
    spread: Annotated[bool, "One member for each host."]
    oversubscribe: Annotated[bool, "With too few cores, the members share those of one worker, up to 256 beyond them."]
    port: Annotated[int, "A fixed `{gang.port}`; gangs that name the same take turns on a host."]
    preset: Annotated[str, "Sets a framework's variables.", ("enum", read_presets)]
    restarts: Annotated[int, "How often it starts again after a member is lost."]
    recover: Annotated[Literal["gang", "member"], "What starts again; by default the whole gang."]


class _GeneratedSourceKeys(TypedDict, total=False):
    """The keys of `axes.SOURCES`, but for `values`. `make docs` writes them."""

    glob: Paths
    range: Sequence[float | str]
    linspace: Sequence[float | str]
    logspace: Sequence[float | str]
    lines: Path
    csv: Path
    command: Command


class _GeneratedTaskKeys(TypedDict, total=False):
    """The keys of `fields.Fields`. `make docs` writes them."""

    run: Command
    tests: Tests | Unchecked
    env: Variables
    cwd: Path
    stdin: Paths
    pipefail: bool
    timeout: Time | Off
    grace: Time
    exit: ExitStatuses
    expect: ExpectedFiles | Off
    output: Literal["stdout", "merged"]
    exact: bool
    scrub: Sequence[Sequence[Word]]
    loose: Texts
    results: ResultsFields | Unchecked | Off
    skip: str | bool
    xfail: str | bool
    quarantine: str | bool
    retries: int
    inputs: Paths
    tools: Paths
    cache: bool | Literal["declared"]
    volatile_env: Texts
    metrics: Metrics | Off
    cpus: int | str
    memory: int | str
    gpus: int | str
    device: Word
    where: Literal["host", "device"]
    services: Texts
    gang: GangFields | Unchecked | Off
    labels: Labels
    rerun: bool
    isolate: bool
    network: bool


class AxisFields(_GeneratedSourceKeys, total=False):
    """The keywords of `Suite.axis`."""

    exclude: Annotated[Words, "Patterns of values to leave out."]
    json: Annotated[bool, "Each line is a JSON object with a `name`."]
    optional: Annotated[bool, "An empty or missing source makes no tasks, and is no error."]
    default: Annotated[Words, "Patterns of the values that run unless `-s` names the axis."]
    pipefail: bool
    decimal: Annotated[Literal[".", ","], "With `csv`: the decimal mark, if a cell such as `0,5` may be a number."]


class AxisTable(AxisFields, total=False):
    """The keys of an axis that is a table."""

    values: Values | Word


class RuleCondition(TypedDict, total=False):
    """The keys of a rule's `when`, besides the names of axes."""

    case: Annotated[Words, "Patterns of the names of cases; it can then set only `skip`, `xfail` and `quarantine`."]
    test: Annotated[Words, "Patterns of the names of another runner's tests."]
    listed: Annotated[Path, "A file with an id or a pattern on each line."]


class RuleFields(_GeneratedTaskKeys):
    """The keys of a rule."""

    when: Annotated[RuleCondition, "Patterns for the values of axes, by their names.", _OPEN]


Rules = RuleFields | Sequence[RuleFields | Unchecked]


class TaskFields(_GeneratedTaskKeys, total=False):
    """The keys of a task, or of the defaults."""

    over: Annotated[Texts, "Further axes to repeat over."]
    needs: Annotated[Texts, "Tasks that must pass first. Without `run`, it is a group of them."]
    rules: Annotated[Rules, "Each has a `when`, and any field above but `over` and `needs`."]


class CheckFields(TypedDict, total=False):
    """The keywords of `Suite.check`."""

    env: Variables
    cwd: Path
    timeout: Annotated[Time, "By default 30 s."]
    inputs: Paths
    labels: Annotated[Labels, "The workers that it concerns."]
    pipefail: bool


class CheckTable(CheckFields):
    """The keys of a check that is a table."""

    run: Annotated[Command, "It must exit with 0, or the worker is left out."]


class SetupFields(TypedDict, total=False):
    """The keywords of `Suite.setup`."""

    env: Variables
    timeout: Annotated[Time, "By default an hour."]
    inputs: Annotated[Paths, "The files that it reads. It runs again when one of them changes."]


class SetupTable(SetupFields):
    """The keys of a set-up."""

    run: Annotated[Command, "It fills the folder {setup.NAME}, and must exit with 0, or the worker is left out."]


class ServiceFields(TypedDict, total=False):
    """The keys of a service. Those that a task has too are parsed as a task's."""

    run: Annotated[Command, "The command, which must stay in the foreground."]
    env: Variables
    cwd: Path
    inputs: Paths
    timeout: Annotated[Time, "For it to become ready; by default 60 s."]
    grace: Annotated[Time, "The wait between TERM and KILL; by default 2 s."]
    where: Annotated[Literal["host", "device"], "Whether it runs on the task's device; by default on the host."]
    ready: Annotated[Texts, "Regexes that must all match a line; each named group becomes `{NAME.group}`."]
    failed: Annotated[Texts, "Regexes of lines that mean a crash."]
    bundle: Annotated[Path, "In place of `run`: an app to install on a simulator, launch, and uninstall at the end."]
    bundle_id: Annotated[str, "The app's id; by default that in its bundle."]
    args: Annotated[Words, "The app's arguments."]


class DeviceFields(TypedDict, total=False):
    """The keys that all devices have. The schema has a copy for each driver, with its `SETTINGS` added."""

    kind: Required[Annotated[str, "Its driver."]]
    key: Annotated[Word, "What tasks ask for; by default its name."]
    count: Annotated[int, "So many, named `NAME-0` and up; `{device.index}` may stand in any setting."]
    boot_timeout: Annotated[Time, "For `boot`, and again for it to become healthy."]
    labels: Annotated[Labels, "The workers that offer it; by default all."]
    boot: Annotated[Command, "A command on the host that switches it on, and returns."]
    health: Annotated[Command, "A command on the host that exits with 0 if it is usable, within 30 s."]
    shutdown: Annotated[Command, "A command on the host that switches it off."]


_DIR = "The folder on the device that covey works below; by default `{}`."
DRIVER_SETTINGS = {
    "command": {"prefix": "Words to put before each command.", "shell": "Whether the prefix can start `/bin/sh`."},
    "qemu": {"machine": "QEMU's command line.", "done": "A regex for the guest's last line; by default `EXIT N`."},
    "ssh": {
        "host": "A host's name, or an alias from ssh's configuration.",
        "port": "By default as configured.",
        "user": "By default as configured.",
        "identity_file": "The private key.",
        "options": "Further words for `ssh`.",
        "dir": _DIR.format("/tmp"),
    },
    "adb": {
        "serial": "One device; without it, all that are attached.",
        "model": "A pattern that they must match.",
        "options": "Further words for `adb`.",
        "dir": _DIR.format("/data/local/tmp"),
    },
    "simctl": {
        "os": "`iOS` (the default), `tvOS` or `watchOS`.",
        "version": "A pattern for the system's version.",
        "model": "A pattern for the simulator's name.",
        "udid": "One simulator.",
    },
}


class SuiteFile(TypedDict, total=False):
    """The sections of a covey.toml."""

    axes: Annotated[Mapping[str, Values | AxisTable], "Named lists of values."]
    defaults: Annotated[TaskFields, "Fields for all tasks."]
    tasks: Annotated[Mapping[str, TaskFields], "Commands, each repeated over the axes that it names."]
    checks: Annotated[Mapping[str, Command | CheckTable], "Commands that must pass on a worker before it gets tasks."]
    setup: Annotated[Mapping[str, SetupTable], "Commands that each fill a lasting folder on every worker."]
    devices: Annotated[Mapping[str, DeviceFields], "Boards, phones, simulators and emulators."]
    services: Annotated[Mapping[str, ServiceFields], "Long-running processes that tasks need."]
