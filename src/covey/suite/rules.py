"""Rules, which set fields for some of a task's combinations or cases, and the lists of ids that they may name."""

import re
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property

from msgspec import Struct

from covey.model.errors import suggest
from covey.model.ids import (
    PatternIndex,
    id_matcher,
    id_of_entry,
    is_pattern,
    readable_id,
    root_id,
    split_id,
    unescape,
    value_matcher,
    without_repeat,
)
from covey.model.matrix import Point
from covey.model.task import CaseRule
from covey.model.text import escape_surrogates, to_text
from covey.suite import scalars
from covey.suite.axes import Axes
from covey.suite.axis_values import MAX_VALUE_LENGTH, ValueIndex, check_length
from covey.suite.build import reason_text
from covey.suite.fields import FIELDS, Fields, parse_fields
from covey.suite.place import Place
from covey.suite.reader import lines_of_file
from covey.suite.template import Template, axes_in

_MARKS = ("skip", "xfail", "quarantine")
_COMMENT = re.compile(r"(?:^|\s)#(?![0-9]+(?:\s+#|$))\s*")  # but "#2" tells a case from its namesake
_MAX_UNINDEXED_RULES = 8
_MAX_NODES_PER_RULE = 256


class IdListEntry(Struct):
    """One line of an `IdList`: an id or a pattern, with its comment as the reason."""

    id: str
    reason: str
    origin: str  # FILE:LINE
    line: int

    def task_patterns(self) -> set[str]:
        """Returns patterns of the tasks whose cases it could name. A case's name has no ] in it."""
        if "::" in self.id:
            return {self.id.partition("::")[0], split_id(self.id)[0]}
        if "*" not in self.id or self.id.endswith("]"):
            return set()
        return {(self.id[: self.id.rfind("]") + 1] or re.split("[*?]", self.id)[0]) + "*"}


class IdList:
    """The file of ids and patterns that a rule's `when.listed` names."""

    def __init__(self, lines: list[str], label: str) -> None:
        self.entries = []
        for number, line in enumerate(lines, 1):
            id, *comment = _COMMENT.split(line, 1)
            if id and not id.startswith("#"):
                self.entries.append(IdListEntry(id.rstrip(), "".join(comment), f"{label}:{number}", number))
        self._patterns = [entry for entry in self.entries if is_pattern(entry.id)]
        self._by_id = PatternIndex([entry.id for entry in self._patterns])
        self._tasks = [(number, task) for number, entry in enumerate(self._patterns) for task in entry.task_patterns()]
        self._by_task = PatternIndex([task for _, task in self._tasks])
        self._exact: dict[str, list[IdListEntry]] = {}
        for entry in self.entries:
            if not is_pattern(entry.id):
                self._exact.setdefault(split_id(id_of_entry(entry.id))[0], []).append(entry)

    def for_task(self, id: str) -> list[IdListEntry]:
        """Returns the entries that match the task itself, in the file's order."""
        exact = [entry for entry in self._exact.get(id, ()) if id_of_entry(entry.id) == id]
        return self._in_order(exact, self._by_id.matching(id))

    def for_test(self, id: str, name: str) -> list[IdListEntry]:
        """Returns the entries that match a test's task, or its id however spelled, or the runner's name for it."""
        spellings = {root_id(id), id, readable_id(id), name}
        exact = [entry for spelling in spellings for entry in self._by_text.get(spelling, ())]
        return self._in_order(exact, {number for spelling in spellings for number in self._by_id.matching(spelling)})

    @cached_property
    def _by_text(self) -> dict[str, list[IdListEntry]]:
        found: dict[str, list[IdListEntry]] = {}
        for entry in self.entries:
            for text in {entry.id, id_of_entry(entry.id), unescape(entry.id)}:
                found.setdefault(text, []).append(entry)
        return found

    def for_cases(self, id: str) -> list[IdListEntry]:
        """Returns the other entries that may match cases of the task."""
        exact = [entry for entry in self._exact.get(id, ()) if id_of_entry(entry.id) != id]
        numbers = {self._tasks[found][0] for found in self._by_task.matching(id)}
        return self._in_order(exact, numbers.difference(self._by_id.matching(id)))

    def _in_order(self, exact: list[IdListEntry], patterns: Iterable[int]) -> list[IdListEntry]:
        return sorted([*exact, *(self._patterns[number] for number in patterns)], key=lambda entry: entry.line)


class Rule:
    """One entry of `rules`: a condition on axes, cases or a list of ids, and the fields that it sets."""

    def __init__(self, given: object, place: Place, axes: Axes) -> None:
        table = place.table(given, ["when", *FIELDS])
        if not table.get("when"):
            raise place.error('a rule needs a condition, such as when = { cc = "tcc" }')
        self.place = place
        self._axes = axes
        self.fields = Fields(parse_fields(table, place, axes.scope))
        if not vars(self.fields):
            raise place.error('the rule changes nothing; add a field such as xfail = "reason"')
        self.patterns: dict[str, list[str]] = {}  # by axis
        self.listed: Template | None = None
        for key, value in (place / "when").table(table["when"]).items():
            at = place / "when" / key
            if key == "listed":
                self.listed = axes.scope.early().path(value, at)
            elif key in ("case", "test") or key in axes.sources:
                self.patterns[key] = [scalars.text(*item) for item in at.each(value)]
                for pattern in self.patterns[key]:
                    check_length(pattern, at)
            else:
                raise at.error(f"there is no axis {key!r}; {suggest(key, [*axes.sources, 'case', 'test', 'listed'])}")
        self.cases = self.patterns.pop("case", None)
        self.tests = None if "test" in axes.sources else self.patterns.pop("test", None)
        self.matched_tests: set[str] = set()  # the origins of its entries, or its own place, once they match a test
        self._marks = [key for key in _MARKS if key in table]
        others = [key for key in vars(self.fields) if key not in _MARKS]
        if self.cases is not None and others:
            raise (place / others[0]).error("a rule on cases can set only skip, xfail and quarantine")
        for axis, patterns in self.patterns.items():
            axes.expect_patterns(axis, patterns)
        self._condition_axes = {*self.patterns, *axes_in(self.listed)}
        self._matchers = [(axis, value_matcher(patterns)) for axis, patterns in self.patterns.items()]
        self._id_lists: dict[bytes, IdList] = {}

    def concerns(self, axes: Collection[str]) -> bool:
        """Says whether a task with these axes has all that the condition names."""
        return self._condition_axes.issubset(axes)

    def matches(self, point: Point) -> bool:
        return all(matches(point[axis]) for axis, matches in self._matchers if axis in point)

    def id_list(self, point: Point) -> IdList:
        """Returns the file that `when.listed` names for this point."""
        assert self.listed
        path = self.listed.join(self._axes.lookup(point))
        if path not in self._id_lists:
            label = escape_surrogates(to_text(path))
            place = self.place / "when" / "listed"
            lines = lines_of_file(self._axes.reader, self._axes.root, to_text(path), label=label, place=place)
            # With known/{cc}.txt, a compiler without known failures needs no file.
            if lines is None and not axes_in(self.listed):
                raise place.error(f"there is no file {label}")
            for number, line in enumerate(lines or (), 1):
                if len(line) > MAX_VALUE_LENGTH:
                    check_length(line, Place(f"{label}:{number}"))
            self._id_lists[path] = IdList(lines or [], label)
        return self._id_lists[path]

    def overrides(self, id: str, point: Point) -> Fields | None:
        """Returns the fields that it changes in a task that `matches`."""
        if self.cases is not None or self.tests is not None:
            return None
        return self._with_comment(self.id_list(point).for_task(id)) if self.listed else self.fields

    def overrides_for_test(self, id: str, name: str, point: Point) -> Fields | None:
        """Returns the fields that it changes in a test whose task `matches`."""
        if self.cases is not None or (self.tests is not None and not id_matcher(self.tests)(name)):
            return None
        self.matched_tests.add(self.place.key_path)
        if not self.listed:
            return self.fields
        entries = self.id_list(point).for_test(id, name)
        self.matched_tests.update(entry.origin for entry in entries)
        return self._with_comment(entries)

    def _with_comment(self, entries: list[IdListEntry]) -> Fields | None:
        if not entries:
            return None
        comment = escape_surrogates(entries[-1].reason).encode()
        parsed = vars(self.fields)
        return Fields(parsed | {mark: Template([comment], []) for mark in self._marks if comment and parsed[mark]})

    def case_rules(self, id: str, point: Point) -> list[CaseRule]:
        """Returns what it says about the cases of a task that `matches`."""
        if not self._marks or (self.cases is None and not self.listed):
            return []
        if not self.listed:
            return [self._case_rule(self.place.key_path, point)]
        id_list = self.id_list(point)
        rules = []
        if self.cases is not None:
            rules += [self._case_rule(entry.origin, point, entry.reason) for entry in id_list.for_task(id)[-1:]]
        for entry in id_list.for_cases(id):
            rules.append(self._case_rule(entry.origin, point, entry.reason, escape_surrogates(entry.id)))
        return rules

    def _case_rule(self, origin: str, point: Point, comment: str = "", id: str | None = None) -> CaseRule:
        rule = CaseRule(origin, self.cases, id)
        if "skip" in self._marks:
            rule.skip = self._reason(self.fields.skip, "skip", comment, point)
        if "xfail" in self._marks:
            rule.xfail = self._reason(self.fields.xfail, "xfail", comment, point)
        if "quarantine" in self._marks:
            rule.quarantine = self._reason(self.fields.quarantine, "quarantine", comment, point)
        return rule

    def _reason(self, own: Template | None, mark: str, comment: str, point: Point) -> str:
        """Returns the reason for a mark. A comment in the list of ids outranks the rule's own."""
        return escape_surrogates(comment) if own and comment else reason_text(own, mark, self._axes.lookup(point))


def apply_rules(
    rules: Iterable[Rule], fields: Fields, forced: Fields, id: str, point: Point, has_cases: bool
) -> tuple[Fields, list[CaseRule]]:
    """Returns a task's fields after the rules, and what the rules say about its cases."""
    id = without_repeat(id)
    case_rules: list[CaseRule] = []
    for rule in rules:
        if rule.matches(point):
            if overrides := rule.overrides(id, point):
                fields = fields.merged(overrides, forced)
            if has_cases:
                case_rules += rule.case_rules(id, point)
    return fields, case_rules


class RuleIndex:
    """A tree of conditions with a level for each axis, which finds the rules that may match without trying each."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = rules
        self._root = _RuleNode()
        if len(rules) <= _MAX_UNINDEXED_RULES:
            return
        for number, rule in enumerate(rules):
            # A rule is filed under each combination of its patterns, but for axes that would make too many.
            nodes = [self._root]
            for axis, patterns in sorted(rule.patterns.items()):
                if len(nodes) == 1 or len(nodes) * len(patterns) <= max(_MAX_NODES_PER_RULE, len(nodes)):
                    nodes = [node.child(axis, pattern) for node in nodes for pattern in set(patterns)]
            for node in nodes:
                node.rule_numbers.append(number)

    def candidates(self, point: Point) -> Sequence[Rule]:
        """Returns rules in the suite's order. Among them are all that match, if the point has their axes."""
        if len(self._rules) <= _MAX_UNINDEXED_RULES:
            return self._rules
        numbers: set[int] = set()
        nodes = [self._root]
        for node in nodes:
            numbers.update(node.rule_numbers)
            nodes += node.matching_children(point)
        return [self._rules[number] for number in sorted(numbers)]


class _RuleNode(Struct):
    """A node of a `RuleIndex`: the rules whose conditions end here, and a child for each further axis and pattern."""

    rule_numbers: list[int] = []
    children: dict[str, dict[str, "_RuleNode"]] = {}
    indexes: dict[str, ValueIndex] = {}

    def child(self, axis: str, pattern: str) -> "_RuleNode":
        return self.children.setdefault(axis, {}).setdefault(pattern, _RuleNode())

    def matching_children(self, point: Point) -> list["_RuleNode"]:
        found = []
        for axis, children in self.children.items():
            if axis not in self.indexes:
                self.indexes[axis] = ValueIndex(children)
            if axis in point:
                found += [children[pattern] for pattern in self.indexes[axis].matching(point[axis])]
        return found
