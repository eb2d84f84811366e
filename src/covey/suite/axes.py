"""A suite's axes: the table of their sources, what their placeholders stand for, and their combinations."""

import itertools
import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from covey.model.command import late_mark
from covey.model.errors import InputError, suggest
from covey.model.ids import is_pattern, unescape
from covey.model.matrix import FieldTables, ListAxis, Point, ProductSpace, Space, SumSpace
from covey.model.text import to_bytes
from covey.suite import number_sources, sources
from covey.suite.axis_values import AxisValues, ValueField, flattened
from covey.suite.files import MAX_TASKS
from covey.suite.place import Place
from covey.suite.reader import NotRecorded, SourceReader
from covey.suite.template import NAME, RESERVED, Lookup, Placeholder, PlaceholderScope

Narrowing = Mapping[str, Sequence[str]]  # patterns for the values of some axes

SOURCES: dict[str, type[sources.AxisSource[Any]]] = {
    source.key: source
    for source in (
        sources.ValuesSource,
        sources.GlobSource,
        number_sources.RangeSource,
        number_sources.LinspaceSource,
        number_sources.LogspaceSource,
        sources.LinesSource,
        sources.CsvSource,
        sources.CommandSource,
    )
}
KEYS = (*SOURCES, *sources.OPTIONS)
MAX_AXES = 256
MAX_CHAIN_LENGTH = 32
_PATH_PARTS = ("stem", "name", "dir", "abs")


class Axes:
    """All axes of a suite. It reads each one's values on first use, and fills placeholders with them."""

    def __init__(
        self, given: object, place: Place, root: str, tasks: Collection[str] = (), reader: SourceReader | None = None
    ) -> None:
        self.reader = reader or SourceReader()
        table = place.table(given)
        if len(table) > MAX_AXES:
            raise place.error(f"more than {MAX_AXES} axes, which is the limit; one axis of tables can stand for many")
        for name in table:
            if not isinstance(name, str) or not re.fullmatch(NAME, name):
                raise (place / name).error("an axis's name is a letter, then letters, digits, _ or -")
            if name in RESERVED:
                raise (place / name).error(f"{name!r} is reserved for covey's own use; rename the axis")
        self.root = root
        self._root_prefix = to_bytes(os.path.join(root, ""))
        self.root_path = to_bytes(root)
        self.scope = PlaceholderScope(list(table), tasks=tasks)
        self.sources = {name: self._source(table[name], place / name) for name in table}
        self.values_read: dict[str, dict[tuple[str, ...], AxisValues]] = {name: {} for name in table}
        """By axis, and then by the values of its parents."""
        self.may_read = True  # whether a source may still run a command
        self._expected: dict[str, set[str]] = {name: set() for name in table}
        self._parents = {name: sorted(source.parents) for name, source in self.sources.items()}
        self._ancestors: dict[str, set[str]] = {}
        self._depths: dict[str, int] = {}
        for name in table:
            self._find_ancestors(name, [])

    def _source(self, given: object, place: Place) -> sources.AxisSource[Any]:
        scope = self.scope.early()
        if isinstance(given, list | tuple | range):
            return sources.ValuesSource(given, table={}, place=place, scope=scope, root=self.root, reader=self.reader)
        if not isinstance(given, Mapping):
            raise place.wrong(given, 'a list of values, or a table such as { glob = "tests/*.c" }')
        keys = [key for key in place.table(given, KEYS) if key in SOURCES]
        if len(keys) != 1:
            raise place.error(f"an axis needs exactly one of {', '.join(SOURCES)}")
        source = SOURCES[keys[0]]
        return source(given[source.key], table=given, place=place, scope=scope, root=self.root, reader=self.reader)

    def _find_ancestors(self, name: str, trail: list[str]) -> set[str]:
        """Returns the axis and all that it depends on. `trail` has the axes that led here."""
        if name in trail:
            cycle = " -> ".join([*trail[trail.index(name) :], name])
            raise self.sources[name].place.error(f"axes depend on each other in a circle: {cycle}")
        if name not in self._ancestors:
            above = [self._find_ancestors(parent, [*trail, name]) for parent in self._parents[name]]
            self._ancestors[name] = {name}.union(*above)
            self._depths[name] = 1 + max((self._depths[parent] for parent in self._parents[name]), default=0)
            if self._depths[name] > MAX_CHAIN_LENGTH:
                limit = f"more than {MAX_CHAIN_LENGTH} axes depend on each other in a row, which is the limit"
                raise self.sources[name].place.error(limit)
        return self._ancestors[name]

    def expect_patterns(self, name: str, patterns: Sequence[str]) -> None:
        """Notes patterns that the axis will be narrowed to, so that its values are searched once for all of them."""
        self._expected[name].update(filter(is_pattern, patterns))

    def check_name(self, name: str, place: Place) -> str:
        if name not in self.sources:
            raise place.error(f"there is no axis {name!r}; {suggest(name, self.sources)}")
        return name

    def with_ancestors(self, names: Collection[str]) -> list[str]:
        """Returns these axes and those that they depend on, in the suite's order."""
        needed = set[str]().union(*(self._ancestors[name] for name in names))
        return [name for name in self.sources if name in needed]

    def listing(self, name: str, point: Point) -> AxisValues:
        """Returns an axis's values, given a value in `point` for each of its parents."""
        parents = self._parents[name]
        key = tuple([point[parent] for parent in parents])
        axis_values = self.values_read[name].get(key)
        if axis_values is None:
            if not self.may_read and self.sources[name].runs_command:
                raise NotRecorded
            context = ", ".join(f"{parent}={point[parent]}" for parent in parents)
            axis_values = self.sources[name].values(self.lookup(point), context and f" (for {context})")
            self.values_read[name][key] = axis_values
        return axis_values

    def fields(self, names: Collection[str]) -> dict[str, FieldTables]:
        """Returns the fields of the values that have been read, for those of these axes that have some."""
        found = {}
        for name in filter(names.__contains__, self.sources):
            tables = {
                ",".join([*parents, value]): {key: text for key, text in flattened(table) if key != "name"}
                for parents, axis_values in self.values_read[name].items()
                for value, table in axis_values.fields.items()
            }
            if tables:
                found[name] = FieldTables(self._parents[name], tables)
        return found

    def space(self, names: list[str], narrowing: Narrowing, sort: bool = False, is_sampled: bool = False) -> Space:
        """Returns the combinations of these axes. `sort` gives a command's values the same order on all hosts."""
        branches = itertools.count()

        def build(names: list[str], point: Point) -> Space:
            return ProductSpace([part(group, point) for group in self._groups(names)])

        def part(group: list[str], point: Point) -> Space:
            root = next(name for name in group if not any(parent in group for parent in self._parents[name]))
            axis_values = self.listing(root, point)
            if root in narrowing:
                axis_values = AxisValues(axis_values.matching(narrowing[root], self._expected[root]))
            if sort and self.sources[root].runs_command:
                axis_values = AxisValues(sorted(axis_values))
            rest = [name for name in group if name != root]
            if not rest:
                return axis_values.space(root)
            parts: list[Space] = []
            total = 0
            for value in axis_values:
                below = build(rest, {**point, root: value})
                if below.size:
                    parts.append(ProductSpace([ListAxis(root, [value]), below]))
                total += below.size
                if (next(branches) if is_sampled else total) > MAX_TASKS:
                    raise too_many_tasks(f"{', '.join(group)} alone make more")
            return SumSpace(parts)

        return build(names, {})

    def _groups(self, names: list[str]) -> list[list[str]]:
        """Splits the axes into groups that do not depend on each other."""
        groups: list[set[str]] = []
        for name in names:
            group = self._ancestors[name].intersection(names)
            joined = group.union(*(other for other in groups if other & group))
            groups = [*(other for other in groups if not other & group), joined]
        ordered = [[name for name in names if name in group] for group in groups]
        return sorted(ordered, key=lambda group: names.index(group[0]))

    def in_root(self, path: bytes) -> bytes:
        """Returns a path with the suite's folder before it, unless it is absolute or begins with a late mark."""
        return path if path.startswith((b"/", b"\0")) else self._root_prefix + path.removeprefix(b"./")

    def lookup(self, point: Point) -> Lookup:
        """Returns the function that gives a placeholder's words at this point."""

        def words(placeholder: Placeholder) -> list[bytes]:
            if not placeholder.is_axis:
                if placeholder.is_late:
                    return [late_mark(placeholder.dotted)]
                return [to_bytes(self.root if placeholder.name == "root" else point.get("repeat", "1"))]
            value = point[placeholder.name]
            if placeholder.path:
                return self._field_words(placeholder, value, self.listing(placeholder.name, point))
            found = [to_bytes(unescape(value) if "%" in value else value)]
            return placeholder.check(found) if placeholder.quoting else found

        return words

    def _field_words(self, placeholder: Placeholder, value: str, axis_values: AxisValues) -> list[bytes]:
        """Returns the words of a placeholder such as {cc.flags} or {file.stem}, for one value."""
        table = axis_values.fields.get(value, {})
        found: ValueField = table if placeholder.path and placeholder.path[0] in table else unescape(value)
        for depth, key in enumerate(placeholder.path):
            if isinstance(found, dict) and key in found:
                found = found[key]
            elif key == "index" and not depth:
                found = str(axis_values.index(value))
            elif key in _PATH_PARTS and not isinstance(found, dict):
                paths = [found] if isinstance(found, str) else found
                found = [self._path_part(path, key) for path in paths]
            else:
                of_text = _PATH_PARTS if depth else [*table, "index", *_PATH_PARTS]
                hint = suggest(key, found if isinstance(found, dict) else of_text)
                raise placeholder.place.error(f"{placeholder}: {placeholder.name}={value} has no field {key!r}; {hint}")
        if isinstance(found, dict):
            hint = f"name one of {', '.join(found)}"
            raise placeholder.place.error(f"{placeholder} is a table for {placeholder.name}={value}; {hint}")
        return placeholder.check([to_bytes(found)] if isinstance(found, str) else [*map(to_bytes, found)])

    def _path_part(self, path: str, part: str) -> str:
        if part == "abs":
            return os.path.join(self.root, path.removeprefix("./"))
        folder, name = os.path.split(path.rstrip("/") or path)
        if part == "dir":
            return folder or "."
        return name if part == "name" else os.path.splitext(name)[0]

    def doubtful_values(self, placeholder: Placeholder) -> set[str]:
        """Returns those of the values read so far that cannot fill the placeholder, or that fill it with nothing."""
        doubtful = set()
        for axis_values in self.values_read.get(placeholder.name, {}).values():
            is_sure = not axis_values.fields and not placeholder.is_number and set(placeholder.path) <= set(_PATH_PARTS)
            if is_sure and not isinstance(axis_values.values, range) and "" in axis_values.values:
                doubtful.add("")
            if is_sure or (isinstance(axis_values.values, range) and placeholder.path in ((), ("index",))):
                continue
            for value in axis_values:
                try:
                    if not any(self._field_words(placeholder, value, axis_values)[:1]):
                        doubtful.add(value)
                except InputError:
                    doubtful.add(value)
        return doubtful


def too_many_tasks(cause: str) -> InputError:
    advice = "narrow it with -s or -t, or draw from it with --sample"
    return InputError(f"a run may have {MAX_TASKS:,} tasks at most, and {cause}; {advice}")
