"""Makes a task from parsed fields and one value for each axis."""

import os

from msgspec.structs import replace

from covey.model.command import Command
from covey.model.device import NO_DEVICE, Service
from covey.model.found_test import RunnerSpec
from covey.model.ids import root_id
from covey.model.matrix import Point
from covey.model.task import (
    BLANK_TASK,
    DEFAULT_GRACE,
    NEEDS_PREFIX,
    ONE_CPU,
    WORK,
    CaseRule,
    ExpectedFile,
    JudgeSpec,
    Resources,
    Task,
)
from covey.model.text import escape_surrogates, to_text
from covey.suite.axes import Axes
from covey.suite.fields import DECLARED, AmountTemplate, Fields
from covey.suite.place import Place
from covey.suite.template import CommandTemplate, Lookup, PlaceholderScope, Template
from covey.system.walk import glob_escape

_NEEDS_MARK = b"\0" + NEEDS_PREFIX.encode()


def build_task(
    id: str, fields: Fields, late: list[str], case_rules: list[CaseRule], axes: Axes, point: Point, place: Place
) -> Task:
    """Returns the task for one point. `fields` are a result of `merged`, and `late` names their late placeholders."""
    lookup = axes.lookup(point)
    run = fields.run
    if fields.tests and not fields.skip:
        return _task_with_runner(id, fields, late, axes, point, place)
    if fields.skip or not run:
        return Task(id, Command(axes.root_path), JudgeSpec(), skip=reason_text(fields.skip, "skip", lookup))
    argv, script = run.fill(lookup, fields.pipefail or False)
    command = replace(BLANK_TASK.command, cwd=axes.root_path, argv=argv, script=script, late=late)
    if script and script.texts is not run.templates[0].texts:
        command.written = run.templates[0].texts
    if run.may_have_traps:  # only here is it known which `pipefail` goes with which `run`
        owner = run if id == root_id(id) else "children"
        for trap in run.traps_despite(fields.pipefail, script):
            axes.scope.traps.setdefault((owner, trap.kind), (run, trap))
    task = replace(BLANK_TASK, id=id, command=command)
    if len(fields.__dict__) == 2 and not (fields.env or axes.scope.services):  # only `run`, and the empty `env`
        return task
    if fields.cwd:
        command.cwd = axes.in_root(fields.cwd.join(lookup)).removesuffix(b"/.") or b"/"
    if fields.env:
        command.env = {name: value.join(lookup) for name, value in fields.env.items()}
    if fields.stdin:
        command.stdin = [axes.in_root(path.join(lookup)) for path in fields.stdin]
    command.merged = fields.output == "merged"
    task.judging = _judging(fields, case_rules, axes, lookup)
    task.timeout = fields.timeout
    task.grace = DEFAULT_GRACE if fields.grace is None else fields.grace
    task.retries = fields.retries or 0
    task.quarantine = reason_text(fields.quarantine, "quarantine", lookup)
    task.rerun = fields.rerun is not False
    if fields.cpus is not None or fields.memory or fields.gpus or fields.labels or fields.device:
        task.demand = _demand(fields, lookup)
        task.on_host = bool(task.demand.device) and fields.where == NO_DEVICE
    if fields.inputs:
        task.inputs = [os.path.join(glob_escape(axes.root_path), template.glob(lookup)) for template in fields.inputs]
    if fields.tools:
        tools = [tool for template in fields.tools for tool in template.words(lookup)[:1]]
        task.tools = [axes.in_root(tool) if b"/" in tool else tool for tool in tools]
    if axes.scope.services:
        task.services = services_for([*(fields.services or ()), *axes.scope.services_in(late)], axes.scope)
        task.inputs = [*task.inputs, *(pattern for service in task.services for pattern in service.inputs)]
    if fields.gang:
        fields.gang.add_to(task, lookup)
    if fields.isolate:
        _set_isolation(task, fields, place)
    if fields.cache or (fields.cache is None and fields.cache_by_default):
        _set_cache(task, fields, place)
    return task


def _set_isolation(task: Task, fields: Fields, place: Place) -> None:
    has_peers = bool(task.gang or task.services)
    if has_peers and fields.network is False:
        raise place.error("gangs and services need the host's network; remove `network = false`")
    task.isolate = True
    task.network = (has_peers or task.on_host) if fields.network is None else fields.network


def _set_cache(task: Task, fields: Fields, place: Place) -> None:
    lacks_tools = fields.tools is None and task.command.is_shell_text
    if lacks_tools and fields.cache == DECLARED:
        raise place.error('a cached shell string must declare the programs it calls: add tools = ["cc"], or tools = []')
    task.cache = True
    task.is_observed = fields.cache != DECLARED and task.rerun  # observing may call for a second start
    task.is_declared = not lacks_tools and bool(fields.cache or fields.inputs is not None or fields.tools is not None)
    task.volatile_env = fields.volatile_env or []


def _task_with_runner(id: str, fields: Fields, late: list[str], axes: Axes, point: Point, place: Place) -> Task:
    """Returns the task that lists another runner's tests. Each of them is a changed copy of such a task."""
    tests = fields.tests
    assert tests
    lookup = axes.lookup(point)
    paths, program, args = (
        [word for template in templates for word in template.words(lookup)]
        for templates in (tests.paths, tests.program, tests.args)
    )
    run = CommandTemplate([Template([tests.kind.encode()], [])], place, is_script=False)
    others = {key: value for key, value in vars(fields).items() if key != "tests"}
    late = sorted({*late, WORK}) if tests.builds else late
    task = build_task(id, Fields(others | {"run": run, "output": "merged"}), late, [], axes, point, place)
    task.command.argv = [*(program or task.command.argv), *args, *paths]
    task.runner = RunnerSpec(tests.kind, paths, program, args, tests.batch)
    task.runner.has_build_tree = tests.has_build_tree and b"\0" not in b"".join([task.command.cwd, *paths])
    task.runner.ships_suite = fields.inputs is None
    task.is_resident = tests.is_resident
    task.cache = task.is_observed = task.is_observed and tests.is_cacheable
    task.is_declared = False
    inputs = list(task.inputs)
    if fields.inputs is None:  # they matter only where files are shipped
        inputs.insert(0, glob_escape(axes.root_path) + b"/*")
        inputs += [glob_escape(os.path.join(task.command.cwd, path)) for path in paths if b"\0" not in path]
        inputs = [each for each in inputs if os.path.normpath(each) != glob_escape(axes.root_path)]
    folders = [task.command.cwd] if b"\0" not in task.command.cwd else []
    while folders and os.path.dirname(folders[-1]) not in (folders[-1], b""):
        folders.append(os.path.dirname(folders[-1]))
    inputs += [glob_escape(os.path.join(each, name.encode())) for each in folders for name in tests.config_files]
    task.inputs = inputs
    return task


def reason_text(reason: Template | None, fallback: str, lookup: Lookup) -> str:
    """Returns the filled reason of `skip`, `xfail` or `quarantine`. It is empty only if the mark is not set."""
    return escape_surrogates(to_text(reason.join(lookup)) or fallback) if reason else ""


def _judging(fields: Fields, case_rules: list[CaseRule], axes: Axes, lookup: Lookup) -> JudgeSpec:
    judging = JudgeSpec()
    if fields.xfail:
        judging.xfail = reason_text(fields.xfail, "xfail", lookup)
    if fields.metrics:
        judging.metrics = fields.metrics
    if isinstance(fields.exit, dict):
        judging.exit = fields.exit
    judging.any_exit = fields.exit == "any"
    if fields.expect:
        for entry in fields.expect:
            path = axes.in_root(entry.path.join(lookup))
            judging.expect.append(ExpectedFile(path, entry.known_wrong, path.startswith(_NEEDS_MARK)))
        judging.exact = fields.exact or False
        judging.scrub = fields.scrub or []
        judging.loose = fields.loose or []
    if results := fields.results:
        judging.results = replace(results.source)
        judging.case_rules = case_rules
        if results.file:
            folder, judging.results.glob = results.file.folder_and_glob(lookup)
            judging.results.file = axes.in_root(folder)
    return judging


def _demand(fields: Fields, lookup: Lookup) -> Resources:
    cpus = ONE_CPU.cpus if fields.cpus is None else _amount(fields.cpus, lookup)
    memory = _amount(fields.memory or 0, lookup)
    gpus = _amount(fields.gpus or 0, lookup)
    labels = []
    for name, templates in (fields.labels or {}).items():
        words = [word for template in templates for word in template.words(lookup)]
        labels.append((name, tuple([escape_surrogates(to_text(word)) for word in words])))
    key = escape_surrogates(to_text(fields.device.join(lookup))) if fields.device else NO_DEVICE
    device = "" if key == NO_DEVICE else key or '""'
    demand = Resources(cpus=cpus, memory=memory, gpus=gpus, labels=tuple(labels), device=device)
    return ONE_CPU if demand == ONE_CPU else demand  # the scheduler knows the default by its identity


def _amount(amount: int | AmountTemplate, lookup: Lookup) -> int:
    return amount if isinstance(amount, int) else amount.fill(lookup)


def services_for(wanted: list[str], scope: PlaceholderScope) -> list[Service]:
    """Returns the wanted services and those whose values they name, in the order in which they start."""
    for name in wanted:
        wanted += [other for other in scope.services_in(scope.services[name].command.late) if other not in wanted]
    return [service for name, service in scope.services.items() if name in wanted]
