"""Rules: fields that hold for some of a task's combinations or cases."""

from collections.abc import Collection, Iterable

from covey.model.errors import suggest
from covey.model.ids import value_matcher
from covey.model.matrix import Point
from covey.model.task import CaseRule
from covey.model.text import escape_surrogates, to_text
from covey.suite import scalars
from covey.suite.axes import Axes
from covey.suite.fields import PARSERS, Fields, merged, parse_fields
from covey.suite.listed import Listed
from covey.suite.listing import LONGEST_VALUE, check_length
from covey.suite.place import Place
from covey.suite.template import Template, axes_in

MARKS = ("skip", "xfail")


class Rule:
    def __init__(self, definition: object, place: Place, axes: Axes) -> None:
        table = place.table(definition, ["when", *PARSERS])
        if not table.get("when"):
            raise place.error('a rule needs a condition, such as when = { cc = "tcc" }')
        self.place = place
        self._axes = axes
        self.fields = parse_fields(table, place, axes.names)
        if not self.fields:
            raise place.error('the rule changes nothing; add a field such as xfail = "reason"')
        self.patterns: dict[str, list[str]] = {}
        self.listed: Template | None = None
        for key, value in (place / "when").table(table["when"]).items():
            at = place / "when" / key
            if key == "listed":
                self.listed = axes.names.early().path(value, at)
            elif key == "case" or key in axes.sources:
                self.patterns[key] = [scalars.text(*item) for item in at.each(value)]
                for pattern in self.patterns[key]:
                    check_length(pattern, at)
            else:
                raise at.error(f"there is no axis {key!r}; {suggest(key, [*axes.sources, 'case', 'listed'])}")
        self.cases = self.patterns.pop("case", None)
        if self.cases is not None and (others := [key for key in self.fields if key not in MARKS]):
            raise (place / others[0]).error("a rule on cases can set only skip and xfail")
        for axis, patterns in self.patterns.items():
            axes.expect_patterns(axis, patterns)
        self.condition_axes = {*self.patterns, *axes_in(self.listed)}
        self._matchers = [(axis, value_matcher(patterns)) for axis, patterns in self.patterns.items()]
        self._files: dict[bytes, Listed] = {}

    def concerns(self, axes: Collection[str]) -> bool:
        return self.condition_axes.issubset(axes)

    def matches(self, point: Point) -> bool:
        return all(matches(point[axis]) for axis, matches in self._matchers if axis in point)

    def file(self, point: Point) -> Listed:
        assert self.listed
        path = self.listed.join(self._axes.lookup(point))
        if path not in self._files:
            label = escape_surrogates(to_text(path))
            place = self.place / "when" / "listed"
            lines = self._axes.surroundings.lines(self._axes.root, to_text(path), label, place.error)
            # With known/{cc}.txt, a compiler without known failures needs no file.
            if lines is None and not axes_in(self.listed):
                raise place.error(f"there is no file {label}")
            for number, line in enumerate(lines or (), 1):
                if len(line) > LONGEST_VALUE:
                    check_length(line, Place(f"{label}:{number}"))
            self._files[path] = Listed(lines or [], label)
        return self._files[path]

    def overrides(self, id: str, point: Point) -> Fields | None:
        """What it changes in a task that `matches`."""
        if self.cases is not None:
            return None
        if not self.listed:
            return self.fields
        if not (entries := self.file(point).for_task(id)):
            return None
        entry = entries[-1]
        reason = Template([escape_surrogates(entry.reason).encode()], [])
        return self.fields | {mark: reason for mark in MARKS if entry.reason and self.fields.get(mark)}

    def case_rules(self, id: str, point: Point) -> list[CaseRule]:
        """What it says about the cases of a task that `matches`."""
        if not any(mark in self.fields for mark in MARKS) or (self.cases is None and not self.listed):
            return []

        def reasons(given: str) -> list[str | None]:
            return [self._reason(mark, given, point) for mark in MARKS]

        if not self.listed:
            return [CaseRule(self.place.key_path, self.cases, None, *reasons(""))]
        file = self.file(point)
        rules = [
            CaseRule(e.origin, self.cases, escape_surrogates(e.id), *reasons(e.reason)) for e in file.for_cases(id)
        ]
        for entry in file.for_task(id)[-1:] if self.cases is not None else ():
            rules.insert(0, CaseRule(entry.origin, self.cases, None, *reasons(entry.reason)))
        return rules

    def _reason(self, mark: str, given: str, point: Point) -> str | None:
        if mark not in self.fields:
            return None
        if not self.fields[mark]:
            return ""
        return escape_surrogates(given or to_text(self.fields[mark].join(self._axes.lookup(point))) or mark)


def ruled(
    fields: Fields, rules: Iterable[Rule], id: str, point: Point, has_cases: bool, forced: Fields
) -> tuple[Fields, list[CaseRule]]:
    """A task's fields after the rules, and what they say about its cases."""
    case_rules: list[CaseRule] = []
    for rule in rules:
        if rule.matches(point):
            if overrides := rule.overrides(id, point):
                fields = merged(fields, overrides) | forced
            case_rules += rule.case_rules(id, point) if has_cases else ()
    return fields, case_rules
