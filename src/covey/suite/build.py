"""Makes a task from checked fields and one value for each axis."""

import os

from msgspec.structs import replace

from covey.model.command import Command
from covey.model.device import NO_DEVICE, Service
from covey.model.ids import root_id
from covey.model.matrix import Point
from covey.model.task import DEFAULT_GRACE, NEEDS_PREFIX, ONE_CPU, CaseRule, ExpectedFile, JudgeSpec, Resources, Task
from covey.model.text import escape_surrogates, to_text
from covey.suite.axes import Axes
from covey.suite.fields import Fields
from covey.suite.place import Place
from covey.suite.runnable import Runnable
from covey.suite.template import Lookup, PlaceholderScope, Template, glob_escape, refs_in

AMOUNTS = ("cpus", "memory", "gpus")
_STATUS_ALONE = JudgeSpec()
_NEEDS_MARK = b"\0" + NEEDS_PREFIX.encode()


def late_names(fields: Fields) -> list[str]:
    return sorted({ref.dotted for ref in refs_in(fields) if ref.is_late})


def build_task(
    id: str, fields: Fields, late: list[str], case_rules: list[CaseRule], axes: Axes, point: Point, place: Place
) -> Task:
    lookup = axes.lookup(point)
    get = fields.get
    root = axes.root_path
    if len(fields) == 2 and "run" in fields and not (fields["env"] or axes.names.services):  # `run` alone
        return Task(id, _command(id, fields, late, axes, lookup), _STATUS_ALONE)

    def path(template: Template) -> bytes:
        return axes.in_root(template.join(lookup))

    def reason(mark: str) -> str:
        return escape_surrogates(to_text(fields[mark].join(lookup)) or mark)

    if get("skip") or "run" not in fields:
        return Task(id, Command(root), JudgeSpec(), skip=reason("skip") if get("skip") else "")
    command = _command(id, fields, late, axes, lookup)
    check = JudgeSpec()
    task = Task(id, command, check, get("timeout"), get("grace", DEFAULT_GRACE), get("retries", 0))
    if "cwd" in fields:
        command.cwd = path(fields["cwd"]).removesuffix(b"/.") or b"/"
    if env := fields["env"]:
        command.env = {name: value.join(lookup) for name, value in env.items()}
    if stdin := get("stdin"):
        command.stdin = [*map(path, stdin)]
    command.merged = get("output") == "merged"
    check.xfail = reason("xfail") if get("xfail") else ""
    check.metrics = get("metrics", {})
    if statuses := get("exit"):
        check.exit, check.any_exit = (None, True) if statuses == "any" else (statuses, False)
    if expect := get("expect"):
        paths = [(path(template), known_wrong) for template, known_wrong in expect]
        check.expect = [ExpectedFile(file, known_wrong, file.startswith(_NEEDS_MARK)) for file, known_wrong in paths]
        check.exact = get("exact", False)
        check.scrub = get("scrub", [])
        check.loose = get("loose", [])
    if results := get("results"):
        source, file = results
        folder, glob = file.folder_and_glob(lookup) if file else (None, b"")
        check.results = replace(source, file=None if folder is None else axes.in_root(folder), glob=glob)
        check.case_rules = case_rules
    if "labels" in fields or "device" in fields or not fields.keys().isdisjoint(AMOUNTS):
        amounts = {key: fields[key] for key in AMOUNTS if key in fields}
        for key, amount in amounts.items():
            if isinstance(amount, tuple):
                amounts[key] = amount[1](to_text(amount[0].join(lookup)))
        amounts["labels"] = tuple(
            (name, tuple(escape_surrogates(to_text(word)) for template in templates for word in template.words(lookup)))
            for name, templates in get("labels", ())
        )
        if "device" in fields and (key := escape_surrogates(to_text(fields["device"].join(lookup)))) != NO_DEVICE:
            amounts["device"] = key or '""'
            task.on_host = get("where") == NO_DEVICE
        if (demand := Resources(**amounts)) != ONE_CPU:  # the dispatcher knows the default by its identity
            task.demand = demand
    for template in get("inputs", ()):
        task.inputs.append(os.path.join(glob_escape(root), template.glob(lookup)))
    for template in get("tools", ()):
        task.tools += [axes.in_root(tool) if b"/" in tool else tool for tool in template.words(lookup)[:1]]
    if axes.names.services:
        task.services = _services([*get("services", ()), *axes.names.services_in(late)], axes.names)
        task.inputs += [pattern for service in task.services for pattern in service.inputs]
    if get("gang"):
        from covey.suite.gangs import add_gang

        add_gang(task, fields["gang"], lookup)
    task.cache = get("cache", False)
    task.rerun = get("rerun", True)
    if task.cache and "tools" not in fields and command.is_shell_text:
        raise place.error('a cached shell string must declare the programs it calls: add tools = ["cc"], or tools = []')
    return task


def _command(id: str, fields: Fields, late: list[str], axes: Axes, lookup: Lookup) -> Command:
    """Also notes the script's traps, since only here is it known which `pipefail` goes with which `run`."""
    run: Runnable = fields["run"]
    pipefail = fields.get("pipefail")
    argv, script = run.fill(lookup, bool(pipefail))
    command = Command(axes.root_path, argv, script, late=late)
    if script and script.texts is not run.templates[0].texts:
        command.written = run.templates[0].texts
    for trap in run.traps_despite(pipefail, script):
        owner = run if id == root_id(id) else "children"
        axes.names.traps.setdefault((owner, trap.kind), (run, trap))
    return command


def _services(wanted: list[str], names: PlaceholderScope) -> list[Service]:
    for name in wanted:
        wanted += [other for other in names.services_in(names.services[name].command.late) if other not in wanted]
    return [service for name, service in names.services.items() if name in wanted]
