"""One entry under [tasks], and how it becomes a task for each combination of values."""

import re
from collections.abc import Iterator, Mapping
from functools import cached_property

from covey.model.ids import task_id, unescape, without_repeat
from covey.model.matrix import Point
from covey.model.task import NEEDS_PREFIX, CaseRule, Task
from covey.model.text import to_bytes
from covey.suite import scalars
from covey.suite.axes import Axes
from covey.suite.build import AMOUNTS, build_task, late_names
from covey.suite.fields import PARSERS, Fields, merged, parse_fields
from covey.suite.place import Place
from covey.suite.rule_index import RuleIndex
from covey.suite.rules import Rule, ruled
from covey.suite.template import Placeholder, PlaceholderScope, Template, axes_in, glob_escape, needs_in, refs_in

KEYS = (*PARSERS, "over", "rules", "needs")
_OF_A_GANG = {"helpers", "spread", "oversubscribe", "port", "preset", "restarts", "recover"}
NO_DEVICE = 'it has no device, and would run on the host; add device = "KEY"'
_NEED_EXPECT = ("exact", "scrub", "loose")


class Section:
    """A table of task fields: a task's own, or the defaults."""

    def __init__(self, definition: object, place: Place, axes: Axes) -> None:
        if misplaced := sorted(place.table(definition).keys() & _OF_A_GANG):
            raise (place / misplaced[0]).error(
                f"this belongs within `gang`, as in {{ size = 4, {misplaced[0]} = ... }}"
            )
        table = place.table(definition, KEYS)
        self.place = place
        self.fields = parse_fields(table, place, axes.names)
        self.rules = [Rule(*item, axes) for item in (place / "rules").each(table.get("rules", []))]
        self.over: list[str] | None = None
        if "over" in table:
            items = (place / "over").each(table["over"])
            self.over = [axes.check_name(scalars.string(name, at, "an axis's name"), at) for name, at in items]
        self.needs: list[str] | None = None
        if "needs" in table:
            self.needs = parse_needs(table["needs"], place / "needs", axes.names)

    @cached_property
    def rule_index(self) -> RuleIndex:
        return RuleIndex(self.rules)


def parse_needs(value: object, place: Place, names: PlaceholderScope) -> list[str]:
    return [names.task(scalars.string(name, at, "a task's name"), at) for name, at in place.each(value)]


class Definition:
    """Its `axes` and `rules` are known once it is linked."""

    def __init__(self, name: str, own: Section, defaults: Section, forced: Fields, axes: Axes) -> None:
        """`forced` outranks the suite, as --timeout does."""
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w.+-]*", name):
            raise own.place.error("a task's name is made of letters, digits and _ . + -")
        self.name = name
        self.place = own.place
        self._axes = axes
        self._forced = forced
        self._own = own
        self._defaults = defaults
        self._fields = merged(merged(defaults.fields, own.fields), forced)
        self.is_group = "run" not in self._fields
        if self.is_group:
            if not own.needs:
                raise own.place.error('the task has no command; add run = "...", or `needs` to make it a group')
            if idle := [key for key in own.fields if key != "skip"]:
                raise (own.place / idle[0]).error("a group has no command, so this has no effect; add `run`")
            self._fields = merged({}, own.fields)
        inherited = [need for need in defaults.needs or () if need != name]
        self._offered_rules = own.rules if self.is_group else [*defaults.rules, *own.rules]
        self.uses_out_of = needs_in([self._fields, [rule.fields for rule in self._offered_rules]])
        self.needs = list(dict.fromkeys([*(inherited if own.needs is None else own.needs), *self.uses_out_of]))

    def link(self, others: Mapping[str, "Definition"]) -> None:
        """Those that it needs must be linked already."""
        own = self._own
        defaults = self._defaults
        axes = self._axes
        over = (defaults.over if own.over is None else own.over) or []
        borrowed = [axis for name in self.uses_out_of for axis in others[name].axes]
        named = axes.closure({*over, *borrowed, *axes_in([self._fields, [rule.fields for rule in own.rules]])})
        self.rules = [rule for rule in self._offered_rules if rule.concerns(named)]
        self._rule_index = RuleIndex(self.rules)
        self.axes: list[str] = axes.closure({*named, *axes_in([rule.fields for rule in self.rules])})
        self._axes_of_needs = {name: [*others[name].axes, "repeat"] for name in self.uses_out_of}
        self._glob_axes = [axis for axis in self.axes if axes.sources[axis].kind == "glob"]
        self._late = late_names(self._fields)

        variants = [self._fields, *(rule.fields for rule in self.rules)]
        self.used = {key for fields in variants for key, value in fields.items() if value or key == "cpus"}
        """The fields that at least some of its tasks set."""
        self.has_cases = "results" in self.used
        self.oversubscribes = any(fields["gang"]["flags"][1] for fields in variants if fields.get("gang"))
        self.adds_children = any(ref.name == "children" for ref in self.refs())
        for ref in () if "gang" in self.used else self.refs():
            if ref.name == "gang":
                raise ref.place.error(f"{ref} is for a gang's members; give {self.name} gang = {{ size = N }}")
        for key in _NEED_EXPECT:  # or the user would believe that the output is judged
            if own.fields.get(key) and "expect" not in self.used:
                raise (own.place / key).error(f"`{key}` has no effect without `expect`; add it")
        if own.fields.get("where") == "device" and "device" not in self.used:
            raise (own.place / "where").error(NO_DEVICE)
        self.may_fail_late = (
            "gang" in self.used
            or any(isinstance(fields.get(key), tuple) for fields in variants for key in AMOUNTS)
            or ("cache" in self.used and any({"run", "cache"} & rule.fields.keys() for rule in self.rules))
        )
        """Whether making its first task does not show that all can be made."""

    def refs(self) -> Iterator[Placeholder]:
        return refs_in([self._fields, [[rule.fields, rule.listed] for rule in self.rules]])

    def templates_of(self, key: str) -> list[Template]:
        values = [fields[key] for fields in (self._fields, *(rule.fields for rule in self.rules)) if key in fields]
        return [template for value in values for template in (value if isinstance(value, list) else [value])]

    def command_texts(self) -> list[bytes]:
        return [] if self.is_group else [text for template in self._fields["run"].templates for text in template.texts]

    def sets_variable(self, name: str) -> bool:
        assigns = re.compile(rb"\b(?:%s=|(?:for|read) %s\b)" % (to_bytes(name), to_bytes(name))).search
        return to_bytes(name) in self._fields["env"] or any(map(assigns, self.command_texts()))

    def task(self, point: Point) -> Task:
        id = task_id(self.name, point)
        fields = self._fields
        late = self._late
        case_rules: list[CaseRule] = []
        if self.rules:
            rules = self._rule_index.candidates(point)
            fields, case_rules = ruled(fields, rules, without_repeat(id), point, self.has_cases, self._forced)
            late = late if fields is self._fields else late_names(fields)
            for rule in case_rules if "repeat" in point else ():
                rule.id = rule.id and rule.id.replace(without_repeat(id), id, 1)
        task = build_task(id, fields, late, case_rules, self._axes, point, self.place)
        for name, axes in self._axes_of_needs.items():
            if NEEDS_PREFIX + name in late:
                task.command.needs[name] = task_id(name, {axis: point[axis] for axis in axes if axis in point})
        for axis in self._glob_axes:
            task.inputs.append(glob_escape(self._axes.in_root(to_bytes(unescape(point[axis])))))
        return task
