"""A suite's axes: what their placeholders stand for, and the space of their combinations."""

import os
import re
from collections.abc import Collection, Mapping, Sequence

from covey.model.command import late_mark
from covey.model.errors import InputError, suggest
from covey.model.ids import is_pattern, unescape
from covey.model.matrix import ListAxis, Point, ProductSpace, Space, SumSpace
from covey.model.text import to_bytes
from covey.suite.files import MAX_TASKS
from covey.suite.listing import Field, Listing
from covey.suite.place import Place
from covey.suite.reader import NotRecorded, SourceReader
from covey.suite.sources import Source
from covey.suite.template import NAME, RESERVED, Lookup, Placeholder, PlaceholderScope

Narrowing = Mapping[str, Sequence[str]]
"""Patterns for the values of some axes."""

_OF_PATHS = ("stem", "name", "dir", "abs")
MAX_AXES = 256
LONGEST_CHAIN = 32


class Axes:
    def __init__(
        self,
        definitions: object,
        place: Place,
        root: str,
        tasks: Collection[str] = (),
        surroundings: SourceReader | None = None,
    ) -> None:
        self.surroundings = around = surroundings or SourceReader()
        table = place.table(definitions)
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
        self.names = PlaceholderScope(list(table), tasks=tasks)
        self.sources = {name: Source(table[name], place / name, self.names.early(), root, around) for name in table}
        self.read: dict[str, dict[tuple[str, ...], Listing]] = {name: {} for name in table}
        self.may_read = True
        self._expected: dict[str, set[str]] = {name: set() for name in table}
        self._parents = {name: sorted(source.parents) for name, source in self.sources.items()}
        self._ancestors: dict[str, set[str]] = {}
        self._depths: dict[str, int] = {}
        for name in table:
            self._trace(name, [])

    def _trace(self, name: str, trail: list[str]) -> set[str]:
        if name in trail:
            cycle = " -> ".join([*trail[trail.index(name) :], name])
            raise self.sources[name].place.error(f"axes depend on each other in a circle: {cycle}")
        if name not in self._ancestors:
            above = [self._trace(parent, [*trail, name]) for parent in self._parents[name]]
            self._ancestors[name] = {name}.union(*above)
            self._depths[name] = 1 + max((self._depths[parent] for parent in self._parents[name]), default=0)
            if self._depths[name] > LONGEST_CHAIN:
                limit = f"more than {LONGEST_CHAIN} axes depend on each other in a row, which is the limit"
                raise self.sources[name].place.error(limit)
        return self._ancestors[name]

    def expect_patterns(self, name: str, patterns: Sequence[str]) -> None:
        """Notes patterns that the axis will be narrowed to, so that its values are searched once for all of them."""
        self._expected[name].update(filter(is_pattern, patterns))

    def check_name(self, name: str, place: Place) -> str:
        if name not in self.sources:
            raise place.error(f"there is no axis {name!r}; {suggest(name, self.sources)}")
        return name

    def closure(self, names: Collection[str]) -> list[str]:
        """With the axes that they depend on, in the suite's order."""
        needed = set[str]().union(*(self._ancestors[name] for name in names))
        return [name for name in self.sources if name in needed]

    def listing(self, name: str, point: Point) -> Listing:
        parents = self._parents[name]
        key = tuple([point[parent] for parent in parents])
        if (listing := self.read[name].get(key)) is None:
            if not self.may_read and self.sources[name].kind == "command":
                raise NotRecorded
            context = ", ".join(f"{parent}={point[parent]}" for parent in parents)
            listing = self.sources[name].read(self.lookup(point), context and f" (for {context})")
            self.read[name][key] = listing
        return listing

    def space(self, names: list[str], narrowing: Narrowing, sort: bool = False) -> Space:
        """`sort` gives values from a command an order that does not vary between hosts."""

        def build(names: list[str], point: Point) -> Space:
            return ProductSpace([part(group, point) for group in self._groups(names)])

        def part(group: list[str], point: Point) -> Space:
            root = next(name for name in group if not any(parent in group for parent in self._parents[name]))
            listing = self.listing(root, point)
            if root in narrowing:
                listing = Listing(listing.matching(narrowing[root], self._expected[root]))
            if sort and self.sources[root].kind == "command":
                listing = Listing(sorted(listing))
            if not (rest := [name for name in group if name != root]):
                return listing.space(root)
            parts: list[Space] = []
            total = 0
            for value in listing:
                if (below := build(rest, {**point, root: value})).size:
                    parts.append(ProductSpace([ListAxis(root, [value]), below]))
                    if (total := total + below.size) > MAX_TASKS:
                        raise too_many_tasks(f"{', '.join(group)} alone make more")
            return SumSpace(parts)

        return build(names, {})

    def _groups(self, names: list[str]) -> list[list[str]]:
        """Splits the axes into groups that do not depend on each other."""
        groups: list[set[str]] = []
        for name in names:
            group = self._ancestors[name].intersection(names)
            groups = [*(g for g in groups if not g & group), group.union(*(g for g in groups if g & group))]
        return sorted(([name for name in names if name in g] for g in groups), key=lambda g: names.index(g[0]))

    def in_root(self, path: bytes) -> bytes:
        return path if path.startswith((b"/", b"\0")) else self._root_prefix + path.removeprefix(b"./")

    def lookup(self, point: Point) -> Lookup:
        return lambda ref: self.words(ref, point)

    def words(self, ref: Placeholder, point: Point) -> list[bytes]:
        if not ref.is_axis:
            if ref.is_late:
                return [late_mark(ref.dotted)]
            return [to_bytes(self.root if ref.name == "root" else point.get("repeat", "1"))]
        if not ref.path:
            words = [to_bytes(unescape(point[ref.name]))]
            return ref.check(words) if ref.quoting else words
        return self.field_words(ref, point[ref.name], self.listing(ref.name, point))

    def field_words(self, ref: Placeholder, value: str, listing: Listing) -> list[bytes]:
        table = listing.fields.get(value, {})
        found: Field = table if ref.path and ref.path[0] in table else unescape(value)
        for depth, key in enumerate(ref.path):
            if isinstance(found, dict) and key in found:
                found = found[key]
            elif key == "index" and not depth:
                found = str(listing.index(value))
            elif key in _OF_PATHS and not isinstance(found, dict):
                found = [self._of_path(path, key) for path in ([found] if isinstance(found, str) else found)]
            else:
                valid = found if isinstance(found, dict) else _OF_PATHS if depth else [*table, "index", *_OF_PATHS]
                raise ref.place.error(f"{ref}: {ref.name}={value} has no field {key!r}; {suggest(key, valid)}")
        if isinstance(found, dict):
            raise ref.place.error(f"{ref} is a table for {ref.name}={value}; name one of {', '.join(found)}")
        return ref.check([to_bytes(found)] if isinstance(found, str) else [*map(to_bytes, found)])

    def _of_path(self, path: str, part: str) -> str:
        if part == "abs":
            return os.path.join(self.root, path.removeprefix("./"))
        folder, name = os.path.split(path.rstrip("/") or path)
        return (folder or ".") if part == "dir" else name if part == "name" else os.path.splitext(name)[0]

    def doubtful_values(self, ref: Placeholder) -> set[str]:
        """Those of the values read so far that cannot fill the placeholder, or that fill it with nothing."""
        doubtful = set()
        for listing in self.read[ref.name].values():
            is_sure = not listing.fields and all(key in _OF_PATHS for key in ref.path) and not ref.is_number
            if is_sure and not isinstance(listing.values, range) and "" in listing.values:
                doubtful.add("")
            if is_sure or (isinstance(listing.values, range) and ref.path in ((), ("index",))):
                continue
            for value in listing:
                try:
                    if not any(self.field_words(ref, value, listing)[:1]):
                        doubtful.add(value)
                except InputError:
                    doubtful.add(value)
        return doubtful


def too_many_tasks(cause: str) -> InputError:
    return InputError(f"a run may have {MAX_TASKS:,} tasks at most, and {cause}; narrow it with -s or -t")
