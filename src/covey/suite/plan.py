"""A checked suite and a selection of its tasks. Nothing in it can fail once it is made."""

from collections.abc import Iterable

from covey.model.device import NO_DEVICE, Device
from covey.model.ids import task_name, without_repeat
from covey.model.matrix import points
from covey.model.request import Selection
from covey.model.result import TaskRecord
from covey.model.task import ChildTask, Task
from covey.model.text import escape_surrogates, to_text
from covey.model.verdict import Verdict
from covey.suite.axes import Axes, Narrowing
from covey.suite.definition import Definition, Section
from covey.suite.doubts import doubts
from covey.suite.fields import Fields
from covey.suite.graph import Graph, in_order_of_needs
from covey.suite.reader import SourceReader
from covey.suite.selection import select
from covey.suite.suite import Suite, parts_of
from covey.suite.template import axes_in


class Plan:
    def __init__(
        self,
        suite: Suite,
        selection: Selection,
        forced: Fields,
        only: Iterable[str] | None = None,
        surroundings: SourceReader | None = None,
    ) -> None:
        """`forced` outranks the suite's fields. `only` narrows the selection to these ids."""
        document, place = parts_of(suite)
        place.table(document, ("axes", "defaults", "tasks", "checks", "devices", "services"))
        tasks = (place / "tasks").table(document.get("tasks", {}))
        self.selection = selection
        self._forced = forced
        self._axes = axes = Axes(document.get("axes", {}), place / "axes", suite.root, tasks, surroundings)
        self.devices: list[Device] = []
        if "devices" in document:
            from covey.suite.devices import parse_devices

            self.devices = parse_devices(document["devices"], place / "devices", suite.root)
        if "services" in document:
            from covey.suite.services import parse_services

            axes.names.services = parse_services(document["services"], place / "services", suite.root, axes.sources)
        self._defaults = defaults = Section(document.get("defaults", {}), place / "defaults", axes)
        if not tasks:
            raise place.error('the suite has no task; add [tasks.NAME] with run = "..."')
        sections = {name: Section(table, place / "tasks" / name, axes) for name, table in tasks.items()}
        self._rules = [rule for section in (defaults, *sections.values()) for rule in section.rules]
        unlinked = {name: Definition(name, own, defaults, forced, axes) for name, own in sections.items()}
        self._definitions: dict[str, Definition] = {}
        for name in in_order_of_needs({name: each.needs for name, each in unlinked.items()}, place / "tasks"):
            unlinked[name].link(self._definitions)
            self._definitions[name] = unlinked[name]

        self.matrix, narrowing = select(selection, self._definitions, axes, only)
        self.graph = Graph(self.matrix, self._definitions)
        self.needs = self.graph.needs
        selected = [self._definitions[name] for name in self.matrix.spaces]
        for definition in selected:
            self._rehearse(definition, narrowing)
        self.root = axes.root_path
        self._narrowing = narrowing
        self.checks: list[Task] = []
        if "checks" in document:
            from covey.suite.checks import parse_checks

            self.checks = parse_checks(document["checks"], place / "checks", axes)
        axes.may_read = False
        self.used = {key for definition in selected for key in definition.used}
        """The fields that some of its tasks set."""
        self.adds_children = any(definition.adds_children for definition in selected)
        self.has_gangs = "gang" in self.used or self.adds_children
        self.oversubscribes = any(definition.oversubscribes for definition in selected)
        self.is_equipped = bool("device" in self.used or self.has_gangs or self.devices or axes.names.services)
        """Whether its tasks may have devices, services or gangs."""
        self.may_cache = "cache" in self.used or self.adds_children
        self.outs_in_use = {name for definition in selected for name in definition.uses_out_of}
        self._reported_cases: set[str] = set()
        self._matched_rules: set[str] = set()
        self._missing_expected: dict[str, str] = {}
        """By a task's name: an expected file that does not exist, or nothing once any of its tasks has found one."""

    def _rehearse(self, definition: Definition, narrowing: Narrowing) -> None:
        """Raises now what making a task could raise later, without making them all."""
        axes = self._axes
        space = self.matrix.spaces[definition.name]
        for rule in definition.rules:
            if rule.listed:
                for point in points(axes.space(axes.closure(axes_in(rule.listed)), narrowing)):
                    if rule.matches(point):
                        rule.file(point)
        # A field that some values lack is no mistake if a rule spares them.
        doubtful: dict[str, set[str]] = {}
        for ref in definition.refs():
            if ref.is_axis and (values := axes.doubtful_values(ref)):
                doubtful.setdefault(ref.name, set()).update(values)
        if space.size:
            definition.task(next(points(space)))
        for point in points(space) if doubtful or definition.may_fail_late else ():
            if definition.may_fail_late or any(point[axis] in values for axis, values in doubtful.items()):
                definition.task(point)

    def task(self, position: int) -> Task:
        name, point = self.matrix.at(position)
        return self._definitions[name].task(point)

    def tools(self) -> list[bytes]:
        """Those of the selected tasks that a worker must have of its own."""
        selected = [each for name in self.matrix.spaces if not (each := self._definitions[name]).sets_variable("PATH")]
        tools = (self._axes.in_root(tool) if b"/" in tool else tool for tool in self._values_of("tools", selected))
        return [tool for tool in tools if not tool.startswith(self.root + b"/")]

    def device_keys(self) -> list[str]:
        """Those that the selected tasks name, or that their children might."""
        named = self._values_of("device", [self._definitions[name] for name in self.matrix.spaces])
        keys = [
            *(escape_surrogates(to_text(key)) for key in named),
            *(each.key for each in self.devices if self.adds_children),
        ]
        return [key for key in keys if key != NO_DEVICE]

    def _values_of(self, field: str, definitions: list[Definition]) -> list[bytes]:
        from covey.suite.checks import values_of

        templates = [template for definition in definitions for template in definition.templates_of(field)]
        return values_of(templates, self._axes, self._narrowing)

    def children(self, parent: Task, data: bytes) -> list[ChildTask]:
        """Raises InputError for a mistake in the lines."""
        from covey.suite.children import parse_children

        return parse_children(data, parent, self._defaults, self._forced, self._axes)

    def note(self, record: TaskRecord) -> None:
        """Learns from a result which expected files, and which rules on cases, are in use."""
        if record.task and record.task.judging.expect and record.attempts:
            name = task_name(record.id)
            if missing := record.attempts[-1].missing_expected:
                self._missing_expected.setdefault(name, missing)
            elif record.verdict is not Verdict.SKIP:
                self._missing_expected[name] = ""
        if self._rules and record.attempts and (last := record.attempts[-1]).cases:
            self._matched_rules.update(last.matched_rules)
            if last.exit_status is not None:
                self._reported_cases.add(without_repeat(record.id))

    def warnings(self) -> list[str]:
        found = list(doubts(self._axes, self._definitions, self.matrix, self.selection))
        found += [
            f"no task of {name} has an expected file such as {file}, so they pass by printing nothing; "
            "correct `expect`, or create the file"
            for name, file in self._missing_expected.items()
            if file
        ]
        if self._rules:
            from covey.suite.stale import StaleRules

            stale = StaleRules(self._axes, self._reported_cases, self._matched_rules)
            found += [text for rule in self._rules for text in stale.warnings(rule, self._definitions.values())]
        return [*map(escape_surrogates, found)]
