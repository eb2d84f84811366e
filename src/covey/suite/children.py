"""The tasks that a running task adds by writing JSON lines."""

import json
from collections.abc import Mapping
from typing import Any

from covey.model.ids import child_id, parse_task_id, root_id
from covey.model.task import NEEDS_PREFIX, WORK, ChildTask, Task
from covey.suite import scalars
from covey.suite.axes import Axes
from covey.suite.axis_values import check_length
from covey.suite.build import build_task
from covey.suite.definition import DEVICE_MISSING, TaskSection, parse_needs
from covey.suite.fields import FIELDS, Fields, parse_fields
from covey.suite.files import ListBuffer, SpelledNumber
from covey.suite.graph import in_order_of_needs
from covey.suite.place import Place
from covey.suite.rules import apply_rules
from covey.suite.template import PlaceholderScope, axes_in, gathers_in, late_in, needs_in

MAX_CHILDREN = 100_000
MAX_DEPTH = 100
PARENT = "parent"


def parse_children(data: bytes, parent: Task, defaults: TaskSection, forced: Fields, axes: Axes) -> list[ChildTask]:
    """Returns the children. Each has its parent's values, and may use the {out} of its parent and its needs."""
    whole = Place("{children}")
    if parent.id.removeprefix(root_id(parent.id)).count("/") > MAX_DEPTH:
        raise whole.error(f"children are nested more than {MAX_DEPTH} deep, which is the limit")
    lines = _parse_lines(data, whole)
    point = parse_task_id(root_id(parent.id))[1]
    ids = {PARENT: parent.id, **parent.command.needs, **{name: child_id(parent.id, name) for name in lines}}
    scope = PlaceholderScope([axis for axis in point if axis in axes.sources], tasks=ids, services=axes.scope.services)
    work = {
        name.replace(WORK, f"{WORK}.{PARENT}") if name == WORK else name: id for name, id in parent.command.work.items()
    }
    scope.tasks = {*ids, *(name.partition(".")[2] for name in work)}
    inherited = {key: value for key, value in vars(defaults.fields).items() if key == "env" or _fits(value, scope)}
    inherited.pop("tests", None)
    inherited["env"] = {name: value for name, value in (defaults.fields.env or {}).items() if _fits(value, scope)}
    if parent.isolate:  # or a task could have anything run outside its sandbox
        forced = Fields(vars(forced) | {"isolate": True})
        inherited |= {"network": True} if parent.network else {}
    candidates = defaults.rule_index.candidates(point)
    rules = [rule for rule in candidates if rule.concerns(point) and _fits(vars(rule.fields), scope)]
    indexes = {name: index for index, name in enumerate(lines)}

    children = []
    siblings = {}
    for name, (table, place) in lines.items():
        id = ids[name]
        own = Fields(parse_fields(table, place, scope))
        fields = Fields(inherited).merged(own, forced)
        fields, case_rules = apply_rules(rules, fields, forced, id, point, has_cases=True)
        needs = [*parse_needs(table, place, scope), *needs_in(vars(fields))]
        siblings[name] = [need for need in dict.fromkeys(needs) if need in lines]
        if gathers_in(vars(fields)):
            raise place.error("a child cannot have {gather.NAME}; name its siblings' files as {needs.NAME}")
        if own.tests:
            raise (place / "tests").error("a child cannot have `tests`; give them to a task of the suite")
        if not fields.run and not siblings[name]:
            raise place.error('the child has no "run"')
        if own.where == "device" and not fields.device:
            raise (place / "where").error(DEVICE_MISSING)
        task = build_task(id, fields, late_in(vars(fields)), case_rules, axes=axes, point=point, place=place)
        task.command.needs = {
            need: ids[need] for need in needs if NEEDS_PREFIX + need in task.command.late and need in ids
        }
        if WORK not in axes.scope.services:
            for used in (each for each in task.command.late if each.partition(".")[0] == WORK):
                if used != WORK and used not in work:
                    raise place.error(f"{{{used}}} is not its parent's {{work}}, nor one that its parent names")
                task.command.work = {**task.command.work, used: work.get(used, id)}
                task.is_declared = False
        task.inputs = [*task.inputs, *parent.inputs]
        task.quarantine = task.quarantine or parent.quarantine
        children.append(ChildTask(task, [indexes[need] for need in siblings[name]]))
    in_order_of_needs(siblings, whole)
    return children


def _fits(value: object, scope: PlaceholderScope) -> bool:
    """Says whether a default can be filled in for a child, which has only its parent's axes and needs."""
    return axes_in(value).issubset(scope.axes) and all(need in scope.tasks for need in needs_in(value))


def _parse_lines(data: bytes, whole: Place) -> dict[str, tuple[Mapping[str, Any], Place]]:
    """Returns each line's table and place, by the child's name."""
    buffer = ListBuffer(whole.error)
    found = {}
    buffer.add(data)
    lines = [(number, line) for number, line in enumerate(buffer.lines(), 1) if line.strip()]
    if len(lines) > MAX_CHILDREN:
        raise whole.error(f"more than {MAX_CHILDREN:,} children, which is the limit for one task")
    for number, line in lines:
        place = Place(f"line {number} of {{children}}")
        try:
            given = json.loads(line, parse_float=SpelledNumber, object_pairs_hook=_without_repeated_keys)
        except (ValueError, RecursionError) as error:
            raise place.error(f"not JSON: {getattr(error, 'msg', error)}") from None
        table = place.table(given, ["name", "needs", *FIELDS])
        name = scalars.text(table.get("name", ""), place / "name")
        check_length(name, place / "name")
        if not name or name in found:
            raise place.error(f"the name {name!r} comes twice" if name else 'the child has no "name"')
        found[name] = table, place
    return found


def _without_repeated_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    table = dict(pairs)
    if len(table) < len(pairs):
        raise ValueError("a key comes twice")
    return table
