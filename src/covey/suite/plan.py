"""The plan of a run: a checked suite, a selection of its tasks, and the warnings about them."""

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from covey.model.device import NO_DEVICE, Device
from covey.model.errors import InputError
from covey.model.gang import has_gang_placeholder
from covey.model.ids import task_name, without_repeat
from covey.model.matrix import Point, points
from covey.model.request import CACHE_BY_DEFAULT, ISOLATE, RunRequest, Selection
from covey.model.result import TaskRecord
from covey.model.task import ChildTask, Task
from covey.model.text import escape_surrogates, join_truncated, to_text
from covey.model.verdict import Verdict
from covey.suite.axes import Axes
from covey.suite.build import services_for
from covey.suite.definition import TaskDefinition, TaskSection, parse_check, parse_setup, setup_warning
from covey.suite.fields import Fields
from covey.suite.graph import NeedsGraph, in_order_of_needs
from covey.suite.place import Place
from covey.suite.reader import SourceReader
from covey.suite.selection import select
from covey.suite.suite import Suite, document_of
from covey.suite.template import Template, axes_in

_SECTIONS = ("axes", "defaults", "tasks", "checks", "setup", "devices", "services")
_MAX_FIRST_WORDS = 1000


class Plan:
    """A checked suite and a selection of its tasks. Once it is made, making any of the tasks cannot fail."""

    def __init__(
        self,
        suite: Suite,
        selection: Selection,
        forced: Mapping[str, Any],
        only: Iterable[str] | None = None,
        reader: SourceReader | None = None,
    ) -> None:
        """`forced` is from `parse_fields`, and outranks the suite. `only` narrows the selection to these ids."""
        document, place = document_of(suite)
        place.table(document, _SECTIONS)
        tasks = (place / "tasks").table(document.get("tasks", {}))
        self.selection = selection
        self._forced = Fields(dict(forced))
        self._axes = axes = Axes(document.get("axes", {}), place / "axes", suite.root, tasks=tasks, reader=reader)
        self.root = axes.root_path
        self.devices: list[Device] = []
        if "devices" in document:
            from covey.suite.devices import parse_devices

            self.devices = parse_devices(document["devices"], place / "devices", suite.root)
        setups: dict[str, Task] = {}
        for name, given in (place / "setup").table(document.get("setup", {})).items():
            setups[name] = parse_setup(name, given, place / "setup" / name, axes, earlier=setups)
        axes.scope.setups = list(setups)
        if "services" in document:
            from covey.suite.services import parse_services

            axes.scope.services = parse_services(document["services"], place / "services", suite.root, axes.scope)
        self._defaults = TaskSection(document.get("defaults", {}), place / "defaults", axes)
        if not tasks:
            raise place.error('the suite has no task; add [tasks.NAME] with run = "..."')
        sections = {name: TaskSection(table, place / "tasks" / name, axes) for name, table in tasks.items()}
        self._rules = [rule for section in (self._defaults, *sections.values()) for rule in section.rules]
        self._definitions = self._link(sections, place / "tasks")

        chosen = select(selection, self._definitions, axes, only)
        self.matrix = chosen.matrix
        self._narrowing = chosen.narrowing
        self.child_selection = chosen.children
        self._shard_basis = chosen.shard_basis
        self._undrawn = chosen.undrawn
        self.graph = NeedsGraph(self.matrix, self._definitions)
        self.needs = self.graph.needs
        self._selected = selected = [self._definitions[name] for name in self.matrix.spaces]
        self.repeated = {
            name for name, space in self.matrix.spaces.items() if selection.repeat and "repeat" in space.axes()
        }
        """The names of the tasks that have the turns of --repeat as their last axis."""
        for definition in selected:
            definition.pair_turns_with(self.repeated)
            self._validate(definition)
        checks = (place / "checks").table(document.get("checks", {}))
        self.checks = [parse_check(name, given, place / "checks" / name, axes) for name, given in checks.items()]
        axes.may_read = False

        self.used_fields = {key for definition in selected for key in definition.used}  # the fields that some tasks set
        self.adds_children = any(definition.adds_children for definition in selected)
        self.setups = self._setups_in_use(list(setups.values())) if setups else []
        """The set-ups that the selected tasks may name, in their order."""
        self.has_tests = any(definition.has_tests for definition in selected)
        self.uses_work = any(definition.uses_work for definition in selected)
        self.has_gangs = "gang" in self.used_fields or self.adds_children
        self.oversubscribes = any(each.gang and each.gang.oversubscribe for each in _variants(selected))
        self.has_devices_or_gangs = bool(
            "device" in self.used_fields or self.has_gangs or self.devices or axes.scope.services
        )
        """Whether its tasks may have devices, services or gangs."""
        self.isolates = ISOLATE in forced or any(each.isolate for each in _variants(selected))
        self.may_cache = "cache" in self.used_fields or CACHE_BY_DEFAULT in forced or self.adds_children
        self.needed = {name for definition in self._definitions.values() for name in definition.needs}
        """The names of the tasks that another of the suite needs, selected or not."""
        self.plainly_needed = {
            name for each in self._definitions.values() for name in {*each.needs} - {*each.uses_out_of, *each.gathers}
        }
        """Those of them whose {out} or {work} such a task does not name."""
        self.outs_in_use = {name for definition in selected for name in definition.uses_out_of}
        self.gathered = {name for definition in selected for name in definition.gathers}
        self._reported_cases: set[str] = set()
        self._matched_rules: set[str] = set()
        self._missing_expected: dict[str, str] = {}
        """By a task's name: an expected file that does not exist, or nothing once any of its tasks has found one."""

    def _link(self, sections: Mapping[str, TaskSection], place: Place) -> dict[str, TaskDefinition]:
        """Returns the definitions by name, each after those that it needs."""
        unlinked = {
            name: TaskDefinition(name, own, self._defaults, forced=self._forced, axes=self._axes)
            for name, own in sections.items()
        }
        linked: dict[str, TaskDefinition] = {}
        for name in in_order_of_needs({name: each.needs for name, each in unlinked.items()}, place):
            unlinked[name].link(linked)
            linked[name] = unlinked[name]
        return linked

    def _setups_in_use(self, setups: list[Task]) -> list[Task]:
        named = {each.dotted for definition in self._selected for each in definition.placeholders() if each.is_late}
        wanted = [name for fields in _variants(self._selected) for name in fields.services or ()]
        for service in services_for([*wanted, *self._axes.scope.services_in(named)], self._axes.scope):
            named.update(service.command.late)
        for setup in reversed(setups):
            if setup.id in named:
                named.update(setup.command.late)
        return [setup for setup in setups if setup.id in named or self.adds_children]

    def _validate(self, definition: TaskDefinition) -> None:
        """Raises now what making a task could raise later, without making them all."""
        space = self.matrix.spaces[definition.name]
        for rule in definition.rules:
            if rule.listed:
                for point in filter(rule.matches, self._points_of(rule.listed)):
                    rule.id_list(point)
        # A field that some values lack is no mistake if a rule spares them.
        doubtful: dict[str, set[str]] = {}
        for placeholder in definition.placeholders():
            if values := self._axes.doubtful_values(placeholder):
                doubtful.setdefault(placeholder.name, set()).update(values)
        if space.size:
            definition.task(next(points(space)))
        makes_all = definition.may_fail_late()
        if makes_all or doubtful:
            for point in points(space):
                if makes_all or any(point[axis] in values for axis, values in doubtful.items()):
                    definition.task(point)

    def _points_of(self, template: Template) -> Iterator[Point]:
        """Returns the selected combinations of the axes that a template names."""
        return points(self._axes.space(self._axes.with_ancestors(axes_in(template)), self._narrowing))

    def describe_in(self, request: RunRequest) -> None:
        """Adds to the request that it was made from what reports need to know of the selection's outcome."""
        request.shard_basis = self._shard_basis
        request.undrawn = f"{self._undrawn:,}" if self._undrawn else ""

    def task(self, position: int) -> Task:
        name, point = self.matrix.at(position)
        return self._definitions[name].task(point)

    def tools(self) -> list[bytes]:
        """Returns the tools of the selected tasks that a worker must have of its own."""
        variants = _variants(each for each in self._selected if not each.sets_variable("PATH"))
        named = self._first_words([tool for fields in variants for tool in fields.tools or ()])
        tools = [self._axes.in_root(tool) if b"/" in tool else tool for tool in named]
        return [tool for tool in tools if not (tool.startswith(self.root + b"/") or b"\0" in tool)]

    def largest_cpus(self) -> int:
        """Returns the most `cpus` among the first tasks of each name."""
        spaces = self.matrix.spaces
        first = (
            each.task(point)
            for each in self._selected
            for point in itertools.islice(points(spaces[each.name]), _MAX_FIRST_WORDS)
        )
        return max(1, max((task.demand.cpus for task in first), default=1)) if "cpus" in self.used_fields else 1

    def runner_tasks(self) -> Iterator[Task]:
        """Yields the selected tasks that list another runner's tests."""
        for definition in self._selected:
            if definition.has_tests:
                yield from map(definition.task, points(self.matrix.spaces[definition.name]))

    def device_keys(self) -> list[str]:
        """Returns the keys of the devices that the selected tasks name, or that their children might."""
        named = self._first_words([fields.device for fields in _variants(self._selected) if fields.device])
        keys = [escape_surrogates(to_text(key)) for key in named]
        if self.adds_children:
            keys += [device.key for device in self.devices]
        return [key for key in keys if key != NO_DEVICE]

    def _first_words(self, templates: list[Template]) -> list[bytes]:
        """Returns the distinct first words that the templates give, for the selected values of their axes."""
        found: dict[bytes, None] = {}
        for template in templates:
            for point in self._points_of(template):
                with contextlib.suppress(InputError):  # a rule spares the values that lack the field
                    found |= dict.fromkeys(filter(None, template.words(self._axes.lookup(point))[:1]))
                if len(found) >= _MAX_FIRST_WORDS:
                    return list(found)
        return list(found)

    def children(self, parent: Task, data: bytes) -> list[ChildTask]:
        """Returns the selected ones of a parent's tests, or of what it wrote to {children}. Raises InputError."""
        if parent.runner:
            from covey.suite.tests import tasks_of_tests

            children = tasks_of_tests(data, parent, self._definitions[task_name(parent.id)])
            self._reported_cases.add(without_repeat(parent.id))
        else:
            from covey.suite.children import parse_children

            children = parse_children(data, parent, self._defaults, forced=self._forced, axes=self._axes)
        return self.child_selection.narrow(parent, children) if self.child_selection else children

    def on_result(self, record: TaskRecord) -> None:
        """Learns from a result which expected files, and which rules on cases, are in use."""
        if not record.attempts:
            return
        last = record.attempts[-1]
        if record.task and record.task.judging.expect:
            name = task_name(record.id)
            expected = record.task.judging.expect
            has_one_each = last.members and any(has_gang_placeholder(entry.path) for entry in expected)
            if all(each.missing_expected for each in last.processes()) if has_one_each else last.missing_expected:
                self._missing_expected.setdefault(name, last.missing_expected)
            elif record.verdict is not Verdict.SKIP:
                self._missing_expected[name] = ""
        if self._rules and last.cases:
            self._matched_rules.update(last.matched_rules)
            if last.exit_status is not None:
                self._reported_cases.add(without_repeat(record.id))

    def warnings(self) -> list[str]:
        """Returns what is allowed in the suite but is most likely a slip, and could leave something untested."""
        found = [*self._axis_warnings(), *self._task_warnings(), *filter(None, map(setup_warning, self.setups))]
        if self.selection.sample and not self._undrawn:
            found.append(
                f"--sample {self.selection.sample} leaves nothing out, since the axes have no more combinations"
            )
        if timings := self.selection.timings:
            unknown = [id for id in map(without_repeat, self.matrix.ids()) if id not in timings]
            if unknown:
                found.append(f"--timings lacks {join_truncated(unknown, 3)}, for which the usual time counts")
        if self._rules:
            from covey.suite.stale import StaleRuleFinder

            finder = StaleRuleFinder(self._axes, self._definitions.values(), self._reported_cases, self._matched_rules)
            found += [text for rule in self._rules for text in finder.warnings(rule)]
        return [*map(escape_surrogates, found)]

    def _axis_warnings(self) -> Iterator[str]:
        used = {axis for definition in self._definitions.values() for axis in definition.axes}
        for name, source in self._axes.sources.items():
            yield from source.warnings
            if name not in used:
                yield f"{source.place}: no task uses this axis; name it as {{{name}}} or in `over`"

    def _task_warnings(self) -> Iterator[str]:
        yield from (run.warning(trap) for run, trap in self._axes.scope.traps.values())
        for definition in self._selected:
            if not self.matrix.spaces[definition.name].size and not self.selection.values:
                yield f"{definition.place}: the task does not run, since one of its axes has no values"
            text = " ".join(map(to_text, definition.command_texts()))
            for found in re.finditer(r"\$\{([\w-]+)\}|(?<![${])\{([\w-]+)[:!][^\s{}]+\}", text):
                axis = found[1] or found[2]
                if axis in self._axes.sources and not (found[1] and definition.sets_variable(axis)):
                    yield f"{definition.place}: {found[0]} is left as it is; the axis's value is {{{axis}}}"
        for name, file in self._missing_expected.items():
            if file:
                cause = f"no task of {name} has an expected file such as {file}, so they pass by printing nothing"
                yield f"{cause}; correct `expect`, or create the file"


def _variants(definitions: Iterable[TaskDefinition]) -> list[Fields]:
    """Returns the fields of the definitions and of their rules."""
    return [fields for definition in definitions for fields in definition.variants]
