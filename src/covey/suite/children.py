"""The tasks that a running task adds by writing JSON lines."""

import json

from covey.model.ids import child_id, parse_task_id, root_id, without_repeat
from covey.model.task import NEEDS_PREFIX, ChildTask, Task
from covey.suite import scalars
from covey.suite.axes import Axes
from covey.suite.build import build_task, late_names
from covey.suite.definition import NO_DEVICE, Section, parse_needs
from covey.suite.fields import PARSERS, Fields, merged, parse_fields
from covey.suite.files import ListBuffer, Number
from covey.suite.graph import in_order_of_needs
from covey.suite.listing import check_length
from covey.suite.place import Place
from covey.suite.rules import ruled
from covey.suite.template import PlaceholderScope, axes_in, needs_in

MAX_CHILDREN = 100_000
DEEPEST = 100
PARENT = "parent"


def parse_children(data: bytes, parent: Task, defaults: Section, forced: Fields, axes: Axes) -> list[ChildTask]:
    """Raises InputError. A child has its parent's values, and may use the {out} of its parent and its needs."""
    whole = Place("{children}")
    if parent.id.removeprefix(root_id(parent.id)).count("/") > DEEPEST:
        raise whole.error(f"children are nested more than {DEEPEST} deep, which is the limit")
    lines = _read(data, whole)
    point = parse_task_id(root_id(parent.id))[1]
    ids = {PARENT: parent.id, **parent.command.needs, **{name: child_id(parent.id, name) for name in lines}}
    names = PlaceholderScope([axis for axis in point if axis in axes.sources], tasks=ids, services=axes.names.services)
    inherited = {key: value for key, value in defaults.fields.items() if key == "env" or _fits(value, names)}
    inherited["env"] = {name: value for name, value in inherited.get("env", {}).items() if _fits(value, names)}
    candidates = defaults.rule_index.candidates(point)
    rules = [rule for rule in candidates if rule.concerns(point) and _fits(rule.fields, names)]
    indexes = {name: index for index, name in enumerate(lines)}

    children = []
    siblings = {}
    for name, (table, place) in lines.items():
        id = ids[name]
        own = parse_fields(table, place, names)
        fields, case_rules = ruled(merged(inherited, own) | forced, rules, without_repeat(id), point, True, forced)
        needs = [*parse_needs(table.get("needs", []), place / "needs", names), *needs_in(fields)]
        siblings[name] = [need for need in dict.fromkeys(needs) if need in lines]
        if "run" not in fields and not siblings[name]:
            raise place.error('the child has no "run"')
        if own.get("where") == "device" and "device" not in fields:
            raise (place / "where").error(NO_DEVICE)
        task = build_task(id, fields, late_names(fields), case_rules, axes, point, place)
        task.command.needs = {need: ids[need] for need in needs if NEEDS_PREFIX + need in task.command.late}
        task.inputs += parent.inputs
        children.append(ChildTask(task, [indexes[need] for need in siblings[name]]))
    in_order_of_needs(siblings, whole)
    return children


def _fits(value: object, names: PlaceholderScope) -> bool:
    """Whether a default can be filled in for a child, which has only its parent's axes and needs."""
    return axes_in(value).issubset(names.axes) and all(need in names.tasks for need in needs_in(value))


def _read(data: bytes, whole: Place) -> dict[str, tuple[Fields, Place]]:
    buffer = ListBuffer(whole.error)
    found = {}
    buffer.add(data)
    lines = [(number, line) for number, line in enumerate(buffer.lines(), 1) if line.strip()]
    if len(lines) > MAX_CHILDREN:
        raise whole.error(f"more than {MAX_CHILDREN:,} children, which is the limit for one task")
    for number, line in lines:
        place = Place(f"line {number} of {{children}}")
        try:
            table = dict(
                place.table(
                    json.loads(line, parse_float=Number, object_pairs_hook=_without_twins), ["name", "needs", *PARSERS]
                )
            )
        except (ValueError, RecursionError) as error:
            raise place.error(f"not JSON: {getattr(error, 'msg', error)}") from None
        name = scalars.text(table.get("name", ""), place / "name")
        check_length(name, place / "name")
        if not name or name in found:
            raise place.error(f"the name {name!r} comes twice" if name else 'the child has no "name"')
        found[name] = table, place
    return found


def _without_twins(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(table := dict(pairs)) < len(pairs):
        raise ValueError("a key comes twice")
    return table
