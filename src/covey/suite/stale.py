"""Finds rules and listed entries that match nothing in the whole suite, whatever was selected."""

import contextlib
from collections.abc import Collection, Iterator

from covey.model.errors import InputError
from covey.model.ids import id_of_entry, is_pattern, parse_task_id, root_id, split_id, task_id
from covey.model.matrix import Matrix, Point, points
from covey.suite.axes import Axes, Narrowing
from covey.suite.definition import Definition
from covey.suite.listed import Entry
from covey.suite.reader import NotRecorded
from covey.suite.rules import Rule
from covey.suite.template import axes_in

_MAX_SEARCHED = 2_000_000


class StaleRules:
    """A rule on cases is stale only if every task that it concerns has reported its cases."""

    def __init__(self, axes: Axes, reported: Collection[str], matched: Collection[str]) -> None:
        self._axes = axes
        self._reported = reported
        self._matched = matched
        self._users: dict[Rule, list[Definition]] | None = None

    def warnings(self, rule: Rule, definitions: Collection[Definition]) -> list[str]:
        """`definitions` are the same in every call."""
        if self._users is None:
            self._users = {}
            for definition in definitions:
                for each in definition.rules:
                    self._users.setdefault(each, []).append(definition)
        users = self._users.get(rule, [])
        # What cannot be known without running a further command, or reading a broken source, goes unsaid.
        with contextlib.suppress(NotRecorded, InputError):
            return list(self._warnings(rule, users))
        return []

    def _warnings(self, rule: Rule, users: list[Definition]) -> Iterator[str]:
        if not any(self._axes.space(user.axes, rule.patterns).size for user in users):
            yield f"{rule.place}: the rule matches no task"
            return
        for axis, patterns in rule.patterns.items():
            for pattern in patterns:
                if not self._axes.space(self._axes.closure([axis]), {axis: [pattern]}).size:
                    yield f"{rule.place}: {axis} has no value that matches {pattern!r}"
        if rule.listed:
            yield from self._entries(rule, users)
        elif rule.cases is not None and rule.place.key_path not in self._matched:
            with_cases = [user for user in users if user.has_cases or user.adds_children]
            if all(id in self._reported for id in self._ids(with_cases, rule.patterns)):
                yield f"{rule.place}: the rule matches no case"

    def _entries(self, rule: Rule, users: list[Definition]) -> Iterator[str]:
        unmatched: dict[str, Entry] = {}
        live: set[str] = set()
        adds_children = any(user.adds_children for user in users)
        for point in points(self._axes.space(self._axes.closure(axes_in(rule.listed)), rule.patterns)):
            patterns: set[str] = set()
            for entry in rule.file(point).entries:
                if entry.origin in live or entry.origin in self._matched:
                    continue
                unmatched[entry.origin] = entry
                if adds_children and ("*" in entry.id or root_id(entry.id) != entry.id):
                    live.add(entry.origin)  # it may be about a child
                elif is_pattern(entry.id):
                    patterns.add(entry.origin)
                elif self._exists(entry, rule, users, point):
                    live.add(entry.origin)
            live |= patterns - self._idle(patterns, rule, users, point)
        for origin, entry in unmatched.items():
            if origin not in live:
                yield f"{origin}: {entry.id} matches nothing"

    def _exists(self, entry: Entry, rule: Rule, users: list[Definition], point: Point) -> bool:
        id, case = split_id(id_of_entry(entry.id))
        name, values = parse_task_id(id)
        user = next((user for user in users if user.name == name), None)
        if not user or sorted(user.axes) != sorted(values) or task_id(name, values) != id:
            return False
        fixed = {axis: [value] for axis, value in values.items()}
        exists = point.items() <= values.items() and self._axes.space(user.axes, fixed).size
        return bool(exists and rule.matches(values)) and (case is None or (user.has_cases and id not in self._reported))

    def _idle(self, origins: set[str], rule: Rule, users: list[Definition], point: Point) -> set[str]:
        """Those of these patterns that no task has a use for."""
        idle = set(origins)
        file = rule.file(point)
        narrowing = {**rule.patterns, **{axis: [value] for axis, value in point.items()}}
        for user in users:
            for id in self._ids([user], narrowing) if idle else ():
                cases = file.for_cases(id) if user.has_cases and id not in self._reported else []
                idle.difference_update(entry.origin for entry in file.for_task(id) + cases)
                if not idle:
                    break
        return idle

    def _ids(self, users: list[Definition], narrowing: Narrowing) -> Iterator[str]:
        spaces = {user.name: self._axes.space(user.axes, narrowing) for user in users}
        if sum(space.size for space in spaces.values()) > _MAX_SEARCHED:
            raise NotRecorded
        return Matrix(spaces).ids()
