"""Finds rules and listed entries that match nothing in the whole suite, whatever was selected."""

import contextlib
from collections.abc import Collection, Iterable, Iterator

from covey.model.errors import InputError
from covey.model.ids import id_of_entry, is_pattern, parse_task_id, root_id, split_id, task_id
from covey.model.matrix import Matrix, Point, points
from covey.suite.axes import Axes, Narrowing
from covey.suite.definition import TaskDefinition
from covey.suite.reader import NotRecorded
from covey.suite.rules import IdListEntry, Rule
from covey.suite.template import axes_in

_MAX_SEARCHED = 2_000_000


class StaleRuleFinder:
    """Finds what matches nothing. A rule on cases is stale only if every task that it concerns has reported cases."""

    def __init__(
        self, axes: Axes, definitions: Iterable[TaskDefinition], reported: Collection[str], matched: Collection[str]
    ) -> None:
        self._axes = axes
        self._reported = reported  # the ids of the tasks that have reported their cases
        self._matched = matched  # the origins of the rules that have matched a case
        self._users: dict[Rule, list[TaskDefinition]] = {}
        for definition in definitions:
            for rule in definition.rules:
                self._users.setdefault(rule, []).append(definition)

    def warnings(self, rule: Rule) -> list[str]:
        users = self._users.get(rule, [])
        # What cannot be known without running a further command, or reading a broken source, goes unsaid.
        with contextlib.suppress(NotRecorded, InputError):
            return list(self._warnings(rule, users))
        return []

    def _warnings(self, rule: Rule, users: list[TaskDefinition]) -> Iterator[str]:
        if not any(self._axes.space(user.axes, rule.patterns).size for user in users):
            yield f"{rule.place}: the rule matches no task"
            return
        for axis, patterns in rule.patterns.items():
            for pattern in patterns:
                if not self._axes.space(self._axes.with_ancestors([axis]), {axis: [pattern]}).size:
                    yield f"{rule.place}: {axis} has no value that matches {pattern!r}"
        with_tests = [user for user in users if user.has_tests]
        may_match_tests = not all(id in self._reported for id in self._ids(with_tests, rule.patterns))
        if may_match_tests:
            return
        if rule.tests is not None and rule.place.key_path not in rule.matched_tests:
            yield f"{rule.place}: the rule matches no test"
        elif rule.listed:
            yield from self._stale_entries(rule, users)
        elif rule.cases is not None and rule.place.key_path not in self._matched:
            with_cases = [user for user in users if user.has_cases or user.adds_children]
            if all(id in self._reported for id in self._ids(with_cases, rule.patterns)):
                yield f"{rule.place}: the rule matches no case"

    def _stale_entries(self, rule: Rule, users: list[TaskDefinition]) -> Iterator[str]:
        unmatched: dict[str, IdListEntry] = {}
        live: set[str] = set()
        adds_children = any(user.adds_children for user in users)
        for point in points(self._axes.space(self._axes.with_ancestors(axes_in(rule.listed)), rule.patterns)):
            patterns: set[str] = set()
            for entry in rule.id_list(point).entries:
                if entry.origin in live or entry.origin in self._matched or entry.origin in rule.matched_tests:
                    continue
                unmatched[entry.origin] = entry
                if adds_children and ("*" in entry.id or root_id(entry.id) != entry.id):
                    live.add(entry.origin)  # it may be about a child
                elif is_pattern(entry.id):
                    patterns.add(entry.origin)
                elif self._exists(entry, rule, users, point):
                    live.add(entry.origin)
            live |= patterns - self._unused(patterns, rule, users, point)
        for origin, entry in unmatched.items():
            if origin not in live:
                yield f"{origin}: {entry.id} matches nothing"

    def _exists(self, entry: IdListEntry, rule: Rule, users: list[TaskDefinition], point: Point) -> bool:
        """Says whether an exact entry names a task that the rule matches, or a case that one may still report."""
        id, case = split_id(id_of_entry(entry.id))
        name, values = parse_task_id(id)
        user = next((user for user in users if user.name == name), None)
        if not user or sorted(user.axes) != sorted(values) or task_id(name, values) != id:
            return False
        fixed = {axis: [value] for axis, value in values.items()}
        exists = point.items() <= values.items() and self._axes.space(user.axes, fixed).size
        return bool(exists and rule.matches(values)) and (case is None or (user.has_cases and id not in self._reported))

    def _unused(self, origins: set[str], rule: Rule, users: list[TaskDefinition], point: Point) -> set[str]:
        """Returns those of the origins whose patterns match no task, and no case that is still to be reported."""
        unused = set(origins)
        id_list = rule.id_list(point)
        narrowing = {**rule.patterns, **{axis: [value] for axis, value in point.items()}}
        for user in users:
            if not unused:
                break
            for id in self._ids([user], narrowing):
                cases = id_list.for_cases(id) if user.has_cases and id not in self._reported else []
                unused.difference_update(entry.origin for entry in id_list.for_task(id) + cases)
                if not unused:
                    break
        return unused

    def _ids(self, users: list[TaskDefinition], narrowing: Narrowing) -> Iterator[str]:
        spaces = {user.name: self._axes.space(user.axes, narrowing) for user in users}
        if sum(space.size for space in spaces.values()) > _MAX_SEARCHED:
            raise NotRecorded
        return Matrix(spaces).ids()
