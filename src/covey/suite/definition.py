"""One entry under [tasks] or [checks], and how it becomes a task for each combination of values."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property

from covey.model.command import flat_text
from covey.model.ids import task_id, unescape, without_repeat
from covey.model.matrix import Point
from covey.model.task import CHECKPOINT, NEEDS_PREFIX, SETUP, WORK, CaseRule, Task
from covey.model.text import to_bytes
from covey.suite import scalars
from covey.suite.axes import Axes
from covey.suite.build import build_task
from covey.suite.fields import DECLARED, FIELDS, AmountTemplate, Fields, parse_fields
from covey.suite.place import Place
from covey.suite.rules import Rule, RuleIndex, apply_rules
from covey.suite.template import (
    NAME,
    Placeholder,
    PlaceholderScope,
    axes_in,
    gathers_in,
    late_in,
    needs_in,
    placeholders_in,
)
from covey.system.walk import glob_escape

KEYS = (*FIELDS, "over", "rules", "needs")
DEVICE_MISSING = 'it has no device, and would run on the host; add device = "KEY"'
_GANG_ONLY_KEYS = {"helpers", "spread", "oversubscribe", "port", "preset", "restarts", "recover"}
_NOT_FOR_TESTS = ("run", "stdin", "exit", "expect", "results", "metrics", "device", "gang")
_INSTEAD_WITH_TESTS = {
    "device": "; give the runner an emulator, such as CMAKE_CROSSCOMPILING_EMULATOR, or `run` the tests on the device",
    "gang": "; give this task gang = false",
}
_INSTALLS_PROJECT = (
    rb"""\binstall\b[^\n;&|]*(?<!-e)(?<!--editable)\s['"]?\./?(?:[\s'"\[;&|]|$)"""  # as in `pip install .`
    rb"|\b(?:setup\.py|make|ninja)\b[^\n;&|]* install\b|\bcmake --install\b|\buv sync\b.* --no-editable"
)
_SETUP_DEFAULTS = Fields({"timeout": 3600.0, "output": "merged"})
_CHECK_DEFAULTS = Fields({"timeout": 30.0, "output": "merged"})


class TaskSection:
    """One parsed table of a suite: [tasks.NAME] or [defaults]."""

    def __init__(self, given: object, place: Place, axes: Axes) -> None:
        if misplaced := sorted(place.table(given).keys() & _GANG_ONLY_KEYS):
            key = misplaced[0]
            raise (place / key).error(f"this belongs within `gang`, as in {{ size = 4, {key} = ... }}")
        table = place.table(given, KEYS)
        self.place = place
        self.fields = Fields(parse_fields(table, place, axes.scope))
        self.rules = [Rule(*item, axes) for item in place.each_of(table, "rules")]
        over = place.each_of(table, "over")
        names = [axes.check_name(scalars.string(name, at, "an axis's name"), at) for name, at in over]
        self.over = names if "over" in table else None
        self.needs = parse_needs(table, place, axes.scope) if "needs" in table else None

    @cached_property
    def rule_index(self) -> RuleIndex:
        return RuleIndex(self.rules)


def parse_needs(table: Mapping[str, object], place: Place, scope: PlaceholderScope) -> list[str]:
    return [scope.task(scalars.string(name, at, "a task's name"), at) for name, at in place.each_of(table, "needs")]


class TaskDefinition:
    """A named task of a suite with its defaults, which makes a `Task` for each point once it is linked."""

    def __init__(self, name: str, own: TaskSection, defaults: TaskSection, forced: Fields, axes: Axes) -> None:
        """`forced` outranks the suite, as --timeout does."""
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w.+-]*", name):
            raise own.place.error("a task's name is made of letters, digits and _ . + -")
        self.name = name
        self.place = own.place
        self._axes = axes
        self._forced = forced
        self._own = own
        self._fields = defaults.fields.merged(own.fields, forced)
        self._offered_rules = [*defaults.rules, *own.rules]
        self._over = (defaults.over if own.over is None else own.over) or []
        if own.fields.run and own.fields.tests:
            raise (own.place / "tests").error("`tests` stands in place of `run`; keep one of them")
        if own.fields.run:
            vars(self._fields).pop("tests", None)
        self.has_tests = bool(self._fields.tests)
        if self.has_tests:
            for key in _NOT_FOR_TESTS:
                if vars(own.fields).get(key) or (key in ("device", "gang") and vars(self._fields).get(key)):
                    advice = _INSTEAD_WITH_TESTS.get(key, "")
                    raise ((own if key in vars(own.fields) else defaults).place / key).error(
                        f"`{key}` does not go with `tests`, which their runner starts and judges{advice}"
                    )
                vars(self._fields).pop(key, None)
        self.is_group = not (self._fields.run or self.has_tests)
        if self.is_group:
            if not own.needs:
                raise own.place.error('the task has no command; add run = "...", or `needs` to make it a group')
            if idle := [key for key in vars(own.fields) if key != "skip"]:
                raise (own.place / idle[0]).error("a group has no command, so this has no effect; add `run`")
            self._fields = own.fields
            self._offered_rules = own.rules
        inherited = [need for need in defaults.needs or () if need != name]
        all_fields = [vars(self._fields), [vars(rule.fields) for rule in self._offered_rules]]
        self.uses_out_of = needs_in(all_fields)
        required = [*(inherited if own.needs is None else own.needs), *self.uses_out_of]
        self.gathers = {name: name in required for name in gathers_in(all_fields)}
        self.needs = list(dict.fromkeys([*required, *self.gathers]))

    def link(self, others: Mapping[str, "TaskDefinition"]) -> None:
        """Works out its axes and rules, and checks its fields together. Those that it needs must be linked already."""
        axes = self._axes
        borrowed = [axis for name in self.uses_out_of for axis in others[name].axes]
        in_fields = axes_in([vars(self._fields), [vars(rule.fields) for rule in self._own.rules]])
        named = axes.with_ancestors({*self._over, *borrowed, *in_fields})
        self.rules = [rule for rule in self._offered_rules if rule.concerns(named)]
        self._rule_index = RuleIndex(self.rules)
        self.axes: list[str] = axes.with_ancestors({*named, *axes_in([vars(rule.fields) for rule in self.rules])})
        self._axes_of_needs = {name: list(others[name].axes) for name in self.uses_out_of}
        self._file_axes = [axis for axis in self.axes if axes.sources[axis].lists_files]
        self._late = late_in(vars(self._fields))
        self.variants = [self._fields, *(rule.fields for rule in self.rules)]  # its own fields, then each rule's
        self.used = {key for fields in self.variants for key, value in vars(fields).items() if value or key == "cpus"}
        """The fields that at least some of its tasks set."""
        self.has_cases = any(fields.results for fields in self.variants)
        self.adds_children = any(placeholder.name == "children" for placeholder in self.placeholders())
        self._work = {each.dotted for each in self.placeholders() if each.is_work}
        if self._fields.tests and self._fields.tests.builds:
            self._work.add(WORK)
        self.uses_work = bool(self._work)
        self._templates: dict[tuple[object, ...], Task] = {}
        self._refuse_idle_fields()
        for name in self._work - {WORK}:
            if WORK not in others[name.partition(".")[2]]._work:
                raise self.place.error(f"{{{name}}} is empty, since that task does not name {{work}}")

    def pair_turns_with(self, repeated: Collection[str]) -> None:
        """Has each turn of --repeat use the files of the same turn of those of its needs that are repeated too."""
        for name in self._axes_of_needs.keys() & repeated:
            self._axes_of_needs[name].append("repeat")

    def _refuse_idle_fields(self) -> None:
        """Raises InputError for a placeholder or a field that has no effect without another field."""
        for placeholder in self.placeholders():
            if placeholder.name == "gang" and "gang" not in self.used:
                advice = f"give {self.name} gang = {{ size = N }}"
                raise placeholder.place.error(f"{placeholder} is for a gang's members; {advice}")
            is_own = placeholder.dotted in ("out", "children", "metrics", CHECKPOINT) or placeholder.is_gather
            if self.has_tests and is_own and not placeholder.is_axis:
                raise placeholder.place.error(
                    f"{placeholder} is one task's own, but tests share a process; use {{work}}"
                )
        for rule in self._own.rules:
            if rule.tests is not None and not self.has_tests:
                raise (rule.place / "when" / "test").error("the task has no `tests`; for its cases, write `case`")
            if refused := [key for key in _NOT_FOR_TESTS if self.has_tests and vars(rule.fields).get(key)]:
                raise (rule.place / refused[0]).error(f"`{refused[0]}` does not go with `tests`")
        own = self._own.fields
        for key, value in {"exact": own.exact, "scrub": own.scrub, "loose": own.loose}.items():
            if value and "expect" not in self.used:  # or the user would believe that the output is judged
                raise (self.place / key).error(f"`{key}` has no effect without `expect`; add it")
        if own.cache == DECLARED and (self._work or self.has_tests):
            unknown = "what tests read" if self.has_tests else "what is in {work}"
            raise (self.place / "cache").error(f"nothing declares {unknown}; write cache = true")
        if own.where == "device" and "device" not in self.used:
            raise (self.place / "where").error(DEVICE_MISSING)

    def may_fail_late(self) -> bool:
        """Says whether making a later task could fail, although making the first does not."""
        amounts = [amount for fields in self.variants for amount in (fields.cpus, fields.memory, fields.gpus)]
        return (
            "gang" in self.used
            or any(isinstance(amount, AmountTemplate) for amount in amounts)
            or ("cache" in self.used and any(rule.fields.run or rule.fields.cache is not None for rule in self.rules))
        )

    def placeholders(self) -> Iterator[Placeholder]:
        return placeholders_in([vars(self._fields), [[vars(rule.fields), rule.listed] for rule in self.rules]])

    def command_texts(self) -> list[bytes]:
        """Returns the text of its command between the placeholders."""
        run = self._fields.run
        return [text for template in run.templates for text in template.texts] if run else []

    def sets_variable(self, name: str) -> bool:
        """Says whether its `env` has the variable, or its command seems to assign to it."""
        variable = to_bytes(name)
        assigns = re.compile(rb"\b(?:%s=|(?:for|read) %s\b)" % (variable, variable)).search
        return variable in (self._fields.env or ()) or any(map(assigns, self.command_texts()))

    def template_for_test(self, id: str, name: str, point: Point) -> Task:
        """Returns the task of which a test of this name is a copy, with what rules say about it."""
        rules = [rule for rule in self._rule_index.candidates(point) if rule.matches(point)]
        found = {rule: fields for rule in rules if (fields := rule.overrides_for_test(without_repeat(id), name, point))}
        # Apart from a list's comment, a rule always sets the same.
        marks = [
            mark.texts[0]
            for fields in found.values()
            for mark in (fields.skip, fields.xfail, fields.quarantine)
            if mark
        ]
        key = (*point.values(), *found, *marks)
        if key not in self._templates:
            fields = self._fields.merged(*found.values(), self._forced)
            self._templates[key] = self._build(task_id(self.name, point), fields, [], point)
        return self._templates[key]

    def task(self, point: Point) -> Task:
        id = task_id(self.name, point)
        fields = self._fields
        case_rules: list[CaseRule] = []
        if self.rules:
            rules = self._rule_index.candidates(point)
            fields, case_rules = apply_rules(rules, fields, self._forced, id, point, has_cases=self.has_cases)
            if "repeat" in point:
                for rule in case_rules:
                    rule.id = rule.id and rule.id.replace(without_repeat(id), id, 1)
        task = self._build(id, fields, case_rules, point)
        if task.runner:
            task.judging.xfail = task.quarantine = ""  # those are for its tests
        return task

    def _build(self, id: str, fields: Fields, case_rules: list[CaseRule], point: Point) -> Task:
        if self.has_tests:  # a rule of the defaults may have set what is for other tasks
            fields = Fields({key: value for key, value in vars(fields).items() if key not in _NOT_FOR_TESTS})
        late = self._late if fields is self._fields else late_in(vars(fields))
        task = build_task(id, fields, late, case_rules, self._axes, point, self.place)  # keywords are slower
        if self._axes_of_needs or self._work:
            self._name_folders(task, late, point)
        if self.gathers:
            task.command.gathers = self.gathers
        if self._file_axes:
            files = (self._axes.in_root(to_bytes(unescape(point[axis]))) for axis in self._file_axes)
            task.inputs = [*task.inputs, *map(glob_escape, files)]
        return task

    def _name_folders(self, task: Task, late: list[str], point: Point) -> None:
        """Tells a task whose folders its {needs.NAME}, {work.NAME} and {work} are."""
        needs = {}
        work = {}
        for name, axes in self._axes_of_needs.items():
            need = task_id(name, {axis: point[axis] for axis in axes if axis in point})
            if NEEDS_PREFIX + name in late:
                needs[name] = need
            if f"{WORK}.{name}" in self._work and f"{WORK}.{name}" in late:
                work[f"{WORK}.{name}"] = need
        if WORK in self._work and WORK in task.command.late:
            work[WORK] = task.id
        task.command.needs = needs
        task.command.work = work
        if work:
            task.is_declared = False


def parse_check(name: str, given: object, place: Place, axes: Axes) -> Task:
    """Returns an entry of [checks] as a task, whose id is the check's name."""
    scope = PlaceholderScope((), ("root", "scratch"))
    if isinstance(given, Mapping):
        from covey.suite.typed import CheckFields

        own = Fields(parse_fields(place.table(given, ["run", *CheckFields.__annotations__]), place, scope))
    else:
        own = Fields({"run": scope.runnable(given, place)})
    if not own.run:
        raise place.error('the check has no command; add run = "..."')
    fields = _CHECK_DEFAULTS.merged(own)
    return build_task(name, fields, late_in(vars(fields)), case_rules=[], axes=axes, point={}, place=place)


def parse_setup(name: str, given: object, place: Place, axes: Axes, earlier: Collection[str]) -> Task:
    """Returns an entry of [setup] as a task, whose id is its placeholder's name. It may name the `earlier` ones."""
    from covey.suite.typed import SetupTable

    if not re.fullmatch(NAME, name):
        raise place.error("a set-up's name is made of letters, digits, _ and -, and begins with a letter")
    scope = PlaceholderScope((), ("root", "scratch", SETUP), setups=[*earlier, name])
    own = Fields(parse_fields(place.table(given, list(SetupTable.__annotations__)), place, scope))
    if not own.run:
        raise place.error('the set-up has no command; add run = "..."')
    fields = _SETUP_DEFAULTS.merged(own)
    id = f"{SETUP}.{name}"
    late = sorted({*late_in(vars(fields)), id})
    task = build_task(id, fields, late, case_rules=[], axes=axes, point={}, place=place)
    task.reads_its_words = True
    return task


def setup_warning(setup: Task) -> str:
    """Returns a warning if a set-up seems to install the project, whose edits it would not follow; else nothing."""
    command = setup.command
    follows_sources = any(b"*" in each or os.path.isdir(each) for each in setup.inputs)
    if follows_sources or not re.search(_INSTALLS_PROJECT, flat_text(command).replace(command.cwd, b".")):
        return ""
    advice = "name its sources in `inputs`, or install it in a task that the others need"
    return f"[{setup.id}] seems to install the project, and does not run again when that is edited; {advice}"
