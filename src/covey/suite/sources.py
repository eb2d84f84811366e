"""Where an axis gets its values."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from covey.model.command import Command
from covey.model.ids import value_matcher
from covey.model.text import to_bytes, to_text
from covey.suite import scalars
from covey.suite.files import Number
from covey.suite.listing import Listing, listing_of, range_listing
from covey.suite.place import Place
from covey.suite.reader import SourceReader
from covey.suite.template import Lookup, PlaceholderScope, Runnable, Template, axes_in
from covey.system.walk import OnError, describe_error, ignore_error

KINDS = ("values", "glob", "range", "lines", "command")
KEYS = (*KINDS, "exclude", "json", "optional", "default", "pipefail")


class Source:
    def __init__(
        self, definition: object, place: Place, names: PlaceholderScope, root: str, surroundings: SourceReader
    ) -> None:
        self.root = root
        self._surroundings = surroundings
        self.warnings: list[str] = []
        is_table = isinstance(definition, Mapping)
        if not is_table and not isinstance(definition, list | tuple | range):
            raise place.wrong(definition, 'a list of values, or a table such as { glob = "tests/*.c" }')
        table = place.table(definition, KEYS) if is_table else {"values": definition}
        kinds = [kind for kind in KINDS if kind in table]
        if len(kinds) != 1:
            raise place.error(f"an axis needs exactly one of {', '.join(KINDS)}")
        self.kind = kinds[0]
        self.place = place / self.kind if is_table else place
        self.given: Any = self._parse(table[self.kind], names) if is_table else definition
        self.exclude = [names.template(*item) for item in (place / "exclude").each(table.get("exclude", []))]
        self.optional = scalars.boolean(table.get("optional", False), place / "optional")
        self.json = scalars.boolean(table.get("json", False), place / "json")
        if self.json and self.kind not in ("lines", "command"):
            raise (place / "json").error("only `lines` and `command` can be JSON")
        self._pipefail = scalars.boolean(table["pipefail"], place / "pipefail") if "pipefail" in table else None
        if self.kind == "command":
            assert isinstance(self.given, Runnable)
            self.warnings += map(self.given.warning, self.given.traps_despite(self._pipefail))
        elif self._pipefail is not None:
            raise (place / "pipefail").error("only a `command` has pipelines")
        self.default: list[str] | None = None
        self.default_place = place / "default"
        if "default" in table:
            self.default = [scalars.text(*item) for item in self.default_place.each(table["default"])]
            if not self.default:
                raise self.default_place.error("name at least one value, or remove `default`")
        self.parents = axes_in([self.given if is_table else None, self.exclude])

    def _parse(self, value: Any, names: PlaceholderScope) -> Any:
        place = self.place
        match self.kind:
            case "command":
                return names.runnable(value, place)
            case "lines":
                return names.path(value, place)
            case "glob":
                return [names.path(*item) for item in place.each(value)]
            case "range" if not isinstance(value, list | tuple) or len(value) != 2:
                raise place.wrong(value, "[first, last]")
        if isinstance(value, range):
            return value
        return [names.template(item, at) if _has_braces(item) else item for item, at in place.each(value)]

    def read(self, lookup: Lookup, context: str) -> Listing:
        """`context` names the values of the axes that this one depends on."""
        patterns = [to_text(word) for template in self.exclude for word in template.words(lookup)]
        listing, emptiness = self._read(lookup, context, patterns)
        if self.exclude and listing.values:
            excluded = value_matcher(patterns)
            also = set(listing_of(self._glob(patterns, ignore_error), self.place)) if self.kind == "glob" else set()
            listing = Listing([v for v in listing if not excluded(v) and v not in also], listing.fields)
            emptiness = "`exclude` removes every value"
        if not listing.values and not self.optional:
            raise self.place.error(f"{emptiness}{context}; {self.place.hint_for_empty_axis}")
        return listing

    def _read(self, lookup: Lookup, context: str, excluded: list[str]) -> tuple[Listing, str]:
        """The values, and what to say if there are none."""
        place = self.place
        given = self.given
        if isinstance(given, range) and given.step == 1:
            return range_listing(given.start, given.stop - 1, place), "the range is empty"
        match self.kind:
            case "range":
                ends = [Number(to_text(end.join(lookup))) if isinstance(end, Template) else end for end in given]
                first, last = (scalars.integer(end, place) for end in ends)
                return range_listing(first, last, place), f"the range from {first} to {last} is empty"
            case "glob":
                quoted = [to_text(template.glob(lookup)) for template in given]
                on_error = self._refusal_unless(excluded)
                for pattern in quoted if quoted[1:] and not (self.parents or self.optional) else ():
                    if not self._glob([pattern], on_error):
                        self.warnings.append(f"{place}: no file matches {pattern}")
                paths = self._glob(quoted, on_error)
                return listing_of(paths, place), f"no file matches {', '.join(quoted)} in {self.root}"
            case "lines":
                path = to_text(given.join(lookup))
                lines = self._surroundings.lines(self.root, path, path, place.error)
                emptiness = f"there is no file {path}" if lines is None else f"{path} has no values"
                return self._of_lines(lines or [], path), emptiness
            case "command":
                return self._of_lines(self._run(given, lookup, context), "its output"), "it printed no values"
        return listing_of(_expanded(given, lookup), place), "there are no values"

    def _glob(self, patterns: list[str], on_error: OnError) -> list[str]:
        return sorted({path for each in patterns for path in self._surroundings.glob(self.root, each, on_error)})

    def _refusal_unless(self, excluded: list[str]) -> OnError:
        """A folder that a glob cannot read may hold tests, so it is a mistake unless all in it is excluded."""
        is_excluded = value_matcher([pattern for pattern in excluded if pattern.endswith("*")])

        def on_error(error: OSError) -> None:
            path = os.fsdecode(error.filename or "")
            folder = os.path.join(path, "")
            if not is_excluded(folder) and not is_excluded(folder.removeprefix(os.path.join(self.root, ""))):
                fix = 'narrow the glob, or leave the folder out with exclude = "FOLDER/*"'
                raise self.place.error(f"cannot read {describe_error(error, to_bytes(self.root))}; {fix}")

        return on_error

    def _run(self, command: Runnable, lookup: Lookup, context: str) -> list[str]:
        argv, script = command.fill(lookup, bool(self._pipefail))
        argv = Command(b"", argv, script).to_argv()
        return self._surroundings.output(self.root, argv, lambda message: self.place.error(message + context))

    def _of_lines(self, lines: list[str], label: str) -> Listing:
        if not self.json:
            return listing_of((line for line in lines if line.strip()), self.place)
        import json

        tables = []
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            try:
                tables.append(json.loads(line, parse_int=Number, parse_float=Number))
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", error)
                raise self.place.error(f"line {number} of {label} is not JSON: {cause}") from None
            if not isinstance(tables[-1], dict) or "name" not in tables[-1]:
                raise self.place.error(f'line {number} of {label} must be an object with a "name"')
        return listing_of(tables, self.place)


def _has_braces(item: object) -> bool:
    return isinstance(item, str) and "{" in item


def _expanded(items: list[object], lookup: Lookup) -> Iterator[object]:
    for item in items:
        if isinstance(item, Template):
            yield from map(to_text, item.words(lookup))
        else:
            yield item
