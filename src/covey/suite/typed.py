"""The keys of a suite, for type checkers, the JSON Schema and docs/fields.md.

In `Annotated`, a text describes the key, and a pair adds to its schema.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Required, TypedDict

from covey.suite.fields import OF_CASES, OF_STATUS
from covey.suite.gangs import presets

Path = str | os.PathLike[str]
Word = Path | int | float | bool
Time = float | str
Command = str | Sequence[Word]
Paths = Path | Sequence[Path]
Texts = str | Sequence[str]
Words = Word | Sequence[Word]
Labels = Mapping[str, Words] | Texts
Off = Literal[False]
Unchecked = Mapping[str, Any]
"""Lets a program pass a plain dict where a table has fixed keys. The schema leaves it out."""

Pipefail = Annotated[bool, "Whether any stage can fail a pipeline; `false` also ends the warnings about shell traps."]

_OPEN = ("additionalProperties", True)


class NamedValue(TypedDict):
    name: Annotated[Word, "The value itself. Any other key is a field, as in `{cc.cmd}`."]


Values = Sequence[Word | Annotated[NamedValue, _OPEN]]


class AxisSource(TypedDict, total=False):
    glob: Annotated[Paths, "The matching paths, sorted."]
    range: Annotated[Sequence[int | str], "`[first, last]`: the integers, both ends included."]
    lines: Annotated[Path, "A file with a value on each line."]
    command: Annotated[Command, "Prints a value on each line. It runs in the suite's folder."]
    pipefail: Pipefail
    exclude: Annotated[Words, "Patterns of values to leave out."]
    json: Annotated[bool, "Each line is a JSON object with a `name`."]
    optional: Annotated[bool, "An empty or missing source makes no tasks, and is no error."]
    default: Annotated[Words, "Patterns of the values that run unless `-s` names the axis."]


class AxisTable(AxisSource, total=False):
    values: Annotated[Values | Word, "The values themselves."]


class KnownWrong(TypedDict):
    xfail: Annotated[Path, "A file with known-wrong output: a match is `xfail`."]


class Results(TypedDict, total=False):
    format: Required[Annotated[Literal["tap", "junit", "lines"], "How the cases are written."]]
    file: Annotated[Path, "The file, folder or glob where the task writes them; by default standard output."]
    exit: Annotated[int | Sequence[int], "The exit statuses that mean only that a case has failed; by default any."]
    pattern: Annotated[str, "For `lines`: a regex with the groups `name`, `verdict` and perhaps `reason`."]
    ignore: Annotated[str, "For `lines`: a regex that every other line must match, or be an `error` case."]
    verdicts: Annotated[
        Mapping[str, Annotated[str, ("enum", OF_CASES)]], "covey's verdict for each of the format's words."
    ]


class Gang(TypedDict, total=False):
    size: Annotated[int | str, 'How many members, up to 10,000; `"all"` is one on every worker.']
    roles: Annotated[Mapping[str, int | str], "In place of `size`: how many of each role. Ranks follow this order."]
    helpers: Annotated[Texts, "Roles that never end by themselves, and are stopped once the others have ended."]
    spread: Annotated[bool, "One member for each host."]
    oversubscribe: Annotated[bool, "With too few cores, the members share those of one worker, up to 256 beyond them."]
    port: Annotated[int, "A fixed `{gang.port}`; gangs that name the same take turns on a host."]
    preset: Annotated[str, "Sets a framework's variables.", ("enum", (*presets(),))]
    restarts: Annotated[int, "How often it starts again after a member is lost."]
    recover: Annotated[Literal["gang", "member"], "What starts again; by default the whole gang."]


class _Process(TypedDict, total=False):
    env: Annotated[Mapping[str, Word], "Added variables. Those of defaults, task and rules are merged by name."]
    cwd: Annotated[Path, "The folder to run in; by default the suite's."]
    inputs: Annotated[Paths, "Globs of the files that it reads, for the cache, workers and devices."]


class CheckFields(_Process, total=False):
    timeout: Annotated[Time, "By default 30 s."]
    labels: Annotated[Labels, "The workers that it concerns."]
    pipefail: Pipefail


class CheckTable(CheckFields):
    run: Annotated[Command, "It must exit with 0, or the worker is left out."]


class _Running(TypedDict, total=False):
    run: Annotated[Command, "The command: a list is an argv, and a string goes to `/bin/sh -e`."]


class _Overridable(_Running, _Process, total=False):
    pipefail: Pipefail
    stdin: Annotated[Paths, "The first of these files that exists; end with `/dev/null` to make it optional."]
    timeout: Annotated[Time | Off, 'Seconds, or a time such as `"90s"` or `"1h30m"`; by default none.']
    grace: Annotated[Time, "The wait between TERM and KILL; by default 2 s."]
    exit: Annotated[
        int | Sequence[int] | Mapping[int, Annotated[str, ("enum", OF_STATUS)]] | Literal["any"],
        "The statuses that pass, or a verdict for each; by default 0 passes.",
    ]
    expect: Annotated[
        Path | KnownWrong | Sequence[Path | KnownWrong | Unchecked] | Off,
        "Files with the right output; the first that exists decides.",
    ]
    output: Annotated[Literal["stdout", "merged"], "What is judged; by default standard output alone."]
    exact: Annotated[bool, "Line ends, a final newline and a byte order mark count too."]
    scrub: Annotated[Sequence[Sequence[Word]], "`[[regex, replacement], ...]`, applied to both sides."]
    loose: Annotated[Texts, "Regexes of lines; output that differs only in them is `near`."]
    results: Annotated[Results | Unchecked | Off, "Reads cases from TAP, JUnit XML or lines."]
    skip: Annotated[str | bool, "A reason not to run it."]
    xfail: Annotated[str | bool, "A reason to expect it to fail."]
    retries: Annotated[int, "Further attempts after `fail` or `timeout`."]
    cache: Annotated[bool, "Reuses its result while nothing that it depends on has changed."]
    tools: Annotated[Paths, "The programs that it calls, for the cache and for choosing workers."]
    metrics: Annotated[
        Mapping[str, str | Literal[True]] | Off, "Numbers that it must report, each by a regex with one group."
    ]
    cpus: Annotated[int | str, 'The cores that it takes, or `"all"`; by default 1.']
    memory: Annotated[int | str, 'What it takes, such as `"4G"`.']
    gpus: Annotated[int | str, "How many it takes."]
    labels: Annotated[Labels, "Which workers may take it."]
    rerun: Annotated[bool, "Whether it may run again after its worker is lost; by default it may."]
    device: Annotated[Word, 'The key of a device to hold; `"host"` is none.']
    where: Annotated[Literal["host", "device"], "Where a task that holds a device runs; by default on it."]
    services: Annotated[Texts, "Services that it needs, besides those whose values it names."]
    gang: Annotated[Gang | Unchecked | Off, "Makes it ranked members that start together."]


class Condition(TypedDict, total=False):
    case: Annotated[Words, "Patterns of the names of cases; the rule can then set only `skip` and `xfail`."]
    listed: Annotated[Path, "A file with an id or a pattern on each line."]


class Rule(_Overridable):
    when: Annotated[Condition, "Patterns for the values of axes, by their names.", _OPEN]


class TaskFields(_Overridable, total=False):
    over: Annotated[Texts, "Further axes to repeat over."]
    needs: Annotated[Texts, "Tasks that must pass first. Without `run`, it is a group of them."]
    rules: Annotated[
        Rule | Sequence[Rule | Unchecked], "Each has a `when`, and any field above but `over` and `needs`."
    ]


class ServiceFields(_Process, total=False):
    run: Annotated[Command, "The command, which must stay in the foreground."]
    ready: Annotated[Texts, "Regexes that must all match a line; each named group becomes `{NAME.group}`."]
    failed: Annotated[Texts, "Regexes of lines that mean a crash."]
    timeout: Annotated[Time, "For it to become ready; by default 60 s."]
    grace: Annotated[Time, "The wait between TERM and KILL; by default 2 s."]
    where: Annotated[Literal["host", "device"], "Whether it runs on the task's device; by default on the host."]
    bundle: Annotated[Path, "In place of `run`: an app to install on a simulator, launch, and uninstall at the end."]
    bundle_id: Annotated[str, "The app's id; by default that in its bundle."]
    args: Annotated[Words, "The app's arguments."]


class DeviceFields(TypedDict, total=False):
    key: Annotated[Word, "What tasks ask for; by default its name."]
    count: Annotated[int, "So many, named `NAME-0` and up; `{device.index}` may stand in any setting."]
    boot: Annotated[Command, "A command on the host that switches it on, and returns."]
    health: Annotated[Command, "A command on the host that exits with 0 if it is usable, within 30 s."]
    shutdown: Annotated[Command, "A command on the host that switches it off."]
    boot_timeout: Annotated[Time, "For `boot`, and again for it to become healthy."]
    labels: Annotated[Labels, "The workers that offer it; by default all."]


class AnyDevice(DeviceFields):
    """The schema has one of these for each driver, with its `SETTINGS`."""

    kind: Annotated[str, "Its driver."]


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
    axes: Annotated[Mapping[str, Values | AxisTable], "Named lists of values."]
    tasks: Annotated[Mapping[str, TaskFields], "Commands, each repeated over the axes that it names."]
    defaults: Annotated[TaskFields, "Fields for all tasks."]
    checks: Annotated[Mapping[str, Command | CheckTable], "Commands that must pass on a worker before it gets tasks."]
    devices: Annotated[Mapping[str, AnyDevice], "Boards, phones, simulators and emulators."]
    services: Annotated[Mapping[str, ServiceFields], "Long-running processes that tasks need."]
