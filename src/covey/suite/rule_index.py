"""Finds the rules that may match a task, without trying each."""

from collections.abc import Sequence

from covey.model.matrix import Point
from covey.suite.rules import Rule
from covey.suite.value_index import ValueIndex

_FEW = 8
_MAX_PLACES = 256
"""A rule is filed under each combination of its patterns, but for those of further axes that would make too many."""


class RuleIndex:
    """A tree of the rules' conditions, with a level for each axis."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = rules
        self._root = _Node()
        for number, rule in enumerate(rules) if len(rules) > _FEW else ():
            nodes = [self._root]
            for axis, patterns in sorted(rule.patterns.items()):
                if len(nodes) == 1 or len(nodes) * len(patterns) <= max(_MAX_PLACES, len(nodes)):
                    nodes = [node.below(axis, pattern) for node in nodes for pattern in set(patterns)]
            for node in nodes:
                node.numbers.append(number)

    def candidates(self, point: Point) -> Sequence[Rule]:
        """Returns them in the suite's order. Among them are all that match a point that has their axes."""
        if len(self._rules) <= _FEW:
            return self._rules
        numbers: set[int] = set()
        nodes = [self._root]
        for node in nodes:
            numbers.update(node.numbers)
            nodes += node.matching(point)
        return [self._rules[number] for number in sorted(numbers)]


class _Node:
    """The rules whose conditions end here, and the branches of those that have more, by axis and pattern."""

    def __init__(self) -> None:
        self.numbers: list[int] = []
        self._branches: dict[str, dict[str, _Node]] = {}
        self._indexes: dict[str, ValueIndex] = {}

    def below(self, axis: str, pattern: str) -> "_Node":
        return self._branches.setdefault(axis, {}).setdefault(pattern, _Node())

    def matching(self, point: Point) -> list["_Node"]:
        found = []
        for axis, branches in self._branches.items():
            if axis not in self._indexes:
                self._indexes[axis] = ValueIndex(branches)
            if axis in point:
                found += [branches[pattern] for pattern in self._indexes[axis].matching(point[axis])]
        return found
