"""One entry under [tasks], and how it becomes a task for each combination of values."""

import os
import re
from collections.abc import Iterator

from msgspec.structs import replace

from covey.model.ids import task_id, to_bytes, to_text, unicode
from covey.model.matrix import Point
from covey.model.task import DEFAULT_GRACE, CaseRule, Check, Command, Expected, Task
from covey.suite import scalars
from covey.suite.axes import Axes
from covey.suite.fields import PARSERS, Fields, merged, parse_fields
from covey.suite.place import Place
from covey.suite.rules import Rule
from covey.suite.template import Ref, Template, axes_in, refs_in

KEYS = (*PARSERS, "over", "rules")
_NEED_EXPECT = ("exact", "scrub", "loose")


class Section:
    """A table of task fields: a task's own, or the defaults."""

    def __init__(self, definition: object, place: Place, axes: Axes) -> None:
        table = place.table(definition, KEYS)
        self.place = place
        self.fields = parse_fields(table, place, axes.names)
        self.rules = [Rule(*item, axes) for item in (place / "rules").each(table.get("rules", []))]
        self.over: list[str] | None = None
        if "over" in table:
            items = (place / "over").each(table["over"])
            self.over = [axes.check_name(scalars.string(name, at, "an axis's name"), at) for name, at in items]


class Definition:
    def __init__(self, name: str, own: Section, defaults: Section, forced: Fields, axes: Axes) -> None:
        """`forced` outranks the suite, as --timeout does."""
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w.+-]*", name):
            raise own.place.error("a task's name is made of letters, digits and _ . + -")
        self.name, self.place, self._axes, self._forced = name, own.place, axes, forced
        self._fields = merged(merged(defaults.fields, own.fields), forced)
        if "run" not in self._fields:
            raise own.place.error('the task has no command; add run = "..."')
        over = (defaults.over if own.over is None else own.over) or []
        named = axes.closure({*over, *axes_in([self._fields, [rule.fields for rule in own.rules]])})
        self.rules = [rule for rule in (*defaults.rules, *own.rules) if rule.concerns(named)]
        self.axes = axes.closure({*named, *axes_in([rule.fields for rule in self.rules])})

        variants = [self._fields, *(rule.fields for rule in self.rules)]
        self.has_cases = any(fields.get("results") for fields in variants)
        if not any(fields.get("expect") for fields in variants):
            for key in _NEED_EXPECT:  # or the user would believe that the output is judged
                if own.fields.get(key):
                    raise (own.place / key).error(f"`{key}` has no effect without `expect`; add it")
        self._root = to_bytes(axes.root)
        self._late = _late_names(variants)

    def refs(self) -> Iterator[Ref]:
        return refs_in([self._fields, [[rule.fields, rule.listed] for rule in self.rules]])

    def task(self, point: Point) -> Task:
        id, fields, late = task_id(self.name, point), self._fields, self._late
        case_rules: list[CaseRule] = []
        if self.rules:
            for rule in self.rules:
                if rule.matches(point):
                    if overrides := rule.overrides(id, point):
                        fields = merged(fields, overrides) | self._forced
                    case_rules += rule.case_rules(id, point) if self.has_cases else ()
            late = late and _late_names(fields)
        lookup, get = self._axes.lookup(point), fields.get

        def path(template: Template) -> bytes:
            filled = template.join(lookup)
            return filled if filled.startswith(b"\0") else os.path.join(self._root, filled.removeprefix(b"./"))

        def reason(mark: str) -> str:
            return unicode(to_text(fields[mark].join(lookup)) or mark) if get(mark) else ""

        if skip := reason("skip"):
            return Task(id, Command(self._root), Check(), skip=skip)
        argv, script = fields["run"].fill(lookup)
        command = Command(
            path(fields["cwd"]).removesuffix(b"/.") or b"/" if "cwd" in fields else self._root,
            argv,
            script,
            env={name: value.join(lookup) for name, value in fields["env"].items()},
            stdin=[*map(path, get("stdin", ()))],
            merged=get("output") == "merged",
            late=late,
        )
        check = Check(xfail=reason("xfail"))
        if statuses := get("exit"):
            check.exit, check.any_exit = (None, True) if statuses == "any" else (statuses, False)
        if expect := get("expect"):
            check.expect = [Expected(path(template), known_wrong) for template, known_wrong in expect]
            check.exact, check.scrub, check.loose = get("exact", False), get("scrub", []), get("loose", [])
        if results := get("results"):
            source, file = results
            check.results, check.case_rules = replace(source, file=file and path(file)), case_rules
        return Task(id, command, check, get("timeout"), get("grace", DEFAULT_GRACE), get("retries", 0))


def _late_names(fields: object) -> list[str]:
    return sorted({ref.name for ref in refs_in(fields) if not ref.is_axis and ref.name != "root"})
