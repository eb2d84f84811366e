"""A checked suite and a selection of its tasks. Nothing in it can fail once it is made."""

from collections.abc import Iterator

from covey.model.matrix import points
from covey.model.result import Record
from covey.model.task import Task
from covey.suite.axes import Axes, Narrowing
from covey.suite.definition import Definition, Section
from covey.suite.fields import Fields
from covey.suite.selection import Selection, select
from covey.suite.suite import Suite, parts_of
from covey.suite.template import axes_in


class Plan:
    def __init__(self, suite: Suite, selection: Selection, forced: Fields) -> None:
        document, place = parts_of(suite)
        place.table(document, ("axes", "defaults", "tasks"))
        self.selection = selection
        self._axes = axes = Axes(document.get("axes", {}), place / "axes", suite.root)
        defaults = Section(document.get("defaults", {}), place / "defaults", axes)
        tasks = (place / "tasks").table(document.get("tasks", {}))
        if not tasks:
            raise place.error('the suite has no task; add [tasks.NAME] with run = "..."')
        sections = {name: Section(table, place / "tasks" / name, axes) for name, table in tasks.items()}
        self._definitions = {name: Definition(name, own, defaults, forced, axes) for name, own in sections.items()}
        self._rules = [rule for section in (defaults, *sections.values()) for rule in section.rules]

        self.matrix, narrowing = select(selection, self._definitions, axes)
        for name in self.matrix.spaces:
            self._rehearse(self._definitions[name], narrowing)
        axes.may_read = False
        self._reported_cases: set[str] = set()
        self._matched_rules: set[str] = set()

    def _rehearse(self, definition: Definition, narrowing: Narrowing) -> None:
        """Raises now what making a task could raise later, without making them all."""
        axes, space = self._axes, self.matrix.spaces[definition.name]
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
        for point in points(space) if doubtful else ():
            if any(point[axis] in values for axis, values in doubtful.items()):
                definition.task(point)

    def tasks(self) -> Iterator[tuple[int, Task]]:
        for position in self.matrix.positions():
            name, point = self.matrix.at(position)
            yield position, self._definitions[name].task(point)

    def note(self, record: Record) -> None:
        """Learns from a result which rules on cases are in use."""
        if self._rules and record.attempts and (last := record.attempts[-1]).cases:
            self._matched_rules.update(last.matched_rules)
            if last.exit_status is not None:
                self._reported_cases.add(record.id)

    def warnings(self) -> list[str]:
        if not self._rules:
            return []
        from covey.suite.stale import StaleRules

        stale = StaleRules(self._axes, self._reported_cases, self._matched_rules)
        return [text for rule in self._rules for text in stale.warnings(rule, self._definitions.values())]
