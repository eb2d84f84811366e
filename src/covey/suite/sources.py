"""The sources from which an axis gets its values. To add one, subclass `AxisSource`, and name it in `axes.SOURCES`."""

import abc
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

from covey.model.command import Command
from covey.model.errors import NoTasks
from covey.model.ids import value_matcher
from covey.model.text import to_bytes, to_text
from covey.suite import scalars
from covey.suite.axis_values import AxisValues, range_values, values_of
from covey.suite.files import SpelledNumber, read_list
from covey.suite.place import Place
from covey.suite.reader import SourceReader, lines_of_file
from covey.suite.template import CommandTemplate, Lookup, PlaceholderScope, Template, axes_in
from covey.system.walk import OnError, describe_error, glob, ignore_error

T = TypeVar("T")
OPTIONS = ("exclude", "json", "optional", "default", "pipefail", "decimal")


class AxisSource(abc.ABC, Generic[T]):
    """The declaration of one axis, where T is what `parse` makes of it. All I/O must go through `self.reader`."""

    key: str  # in the axis's table
    takes: str  # as in `Field`
    doc: str
    has_lines = False  # whether it takes `json`
    lists_files = False  # whether a task's value is one of its inputs
    runs_command = False  # whether reading it may have effects, and give another order on each host

    def __init__(
        self,
        given: Any,
        table: Mapping[str, Any],
        place: Place,
        scope: PlaceholderScope,
        root: str,
        reader: SourceReader,
    ) -> None:
        """`table` is the axis's whole table, and is empty for a plain list, in which braces are text."""
        self.root = root
        self.reader = reader
        self.warnings: list[str] = []
        self.place = place / self.key if table else place
        self.given: T = self.parse(given, scope) if table else given
        self._exclude = [scope.template(*item) for item in place.each_of(table, "exclude")]
        self.optional = scalars.boolean(table.get("optional", False), place / "optional")
        self._is_json = scalars.boolean(table.get("json", False), place / "json")
        if self._is_json and not self.has_lines:
            raise (place / "json").error("only `lines` and `command` can be JSON")
        self.pipefail = scalars.boolean(table["pipefail"], place / "pipefail") if "pipefail" in table else None
        if isinstance(self.given, CommandTemplate):
            self.warnings += map(self.given.warning, self.given.traps_despite(self.pipefail))
        elif self.pipefail is not None:
            raise (place / "pipefail").error("only a `command` has pipelines")
        self.decimal = scalars.choice(table["decimal"], place / "decimal", (".", ",")) if "decimal" in table else ""
        if self.decimal and self.key != "csv":
            raise (place / "decimal").error("only a `csv` file has a decimal mark to choose")
        self.default = [scalars.text(*item) for item in place.each_of(table, "default")]
        self.default_place = place / "default"
        if "default" in table and not self.default:
            raise self.default_place.error("name at least one value, or remove `default`")
        self.parents = axes_in([self.given, self._exclude]) if table else set()  # the axes that it depends on

    @abc.abstractmethod
    def parse(self, value: object, scope: PlaceholderScope) -> T:
        """Checks what the suite gives for `key`. The axis depends on the axes that templates in the result name."""

    @abc.abstractmethod
    def read(self, lookup: Lookup, context: str) -> tuple[AxisValues, str]:
        """Returns the values, and what to say if there are none."""

    def values(self, lookup: Lookup, context: str) -> AxisValues:
        """Returns the values that are not excluded. `context` names the parents' values, for the end of a message."""
        patterns = self.exclude_patterns(lookup)
        found, why_empty = self.read(lookup, context)
        if self._exclude and found.values:
            is_excluded = value_matcher(patterns)
            also = self.also_excluded(patterns)
            found = AxisValues([value for value in found if not is_excluded(value) and value not in also], found.fields)
            why_empty = "`exclude` removes every value"
        if not found.values and not self.optional:
            raise NoTasks(*self.place.error(f"{why_empty}{context}; {self.place.hint_for_empty_axis}").args)
        return found

    def exclude_patterns(self, lookup: Lookup) -> list[str]:
        return [to_text(word) for template in self._exclude for word in template.words(lookup)]

    def also_excluded(self, patterns: list[str]) -> set[str]:
        """Returns the values that `exclude` removes, beyond those that its patterns match as text."""
        return set()

    def values_of_lines(self, lines: list[str], label: str) -> AxisValues:
        """Returns a value for each line that is not blank."""
        if not self._is_json:
            return values_of((line for line in lines if line.strip()), self.place)
        import json

        tables = []
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            try:
                tables.append(json.loads(line, parse_int=SpelledNumber, parse_float=SpelledNumber))
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", error)
                raise self.place.error(f"line {number} of {label} is not JSON: {cause}") from None
            if not isinstance(tables[-1], dict) or "name" not in tables[-1]:
                raise self.place.error(f'line {number} of {label} must be an object with a "name"')
        return values_of(tables, self.place)


class ValuesSource(AxisSource[Sequence[object]]):
    """Values that are written out in the suite."""

    key = "values"
    takes = "Values | Word"
    doc = "The values themselves."

    def parse(self, value: object, scope: PlaceholderScope) -> Sequence[object]:
        if isinstance(value, range):
            return value
        items = self.place.each(value)
        return [scope.template(item, at) if isinstance(item, str) and "{" in item else item for item, at in items]

    def read(self, lookup: Lookup, context: str) -> tuple[AxisValues, str]:
        if isinstance(self.given, range) and self.given.step == 1:
            return range_values(self.given.start, self.given.stop - 1, self.place), "the range is empty"
        return values_of(self._filled(lookup), self.place), "there are no values"

    def _filled(self, lookup: Lookup) -> Iterator[object]:
        for item in self.given:
            if isinstance(item, Template):
                yield from map(to_text, item.words(lookup))
            else:
                yield item


class GlobSource(AxisSource[list[Template]]):
    """The paths that match one or more globs."""

    key = "glob"
    takes = "Paths"
    doc = "The matching paths, sorted."
    lists_files = True

    def parse(self, value: object, scope: PlaceholderScope) -> list[Template]:
        return [scope.path(*item) for item in self.place.each(value)]

    def read(self, lookup: Lookup, context: str) -> tuple[AxisValues, str]:
        patterns = [to_text(template.glob(lookup)) for template in self.given]
        on_error = self._refuse_unless(self.exclude_patterns(lookup))
        paths: set[str] = set()
        for pattern in patterns:
            matches = self._glob(pattern, on_error)
            paths.update(matches)
            if not matches and len(patterns) > 1 and not (self.parents or self.optional):
                self.warnings.append(f"{self.place}: no file matches {pattern}")
        return values_of(sorted(paths), self.place), f"no file matches {', '.join(patterns)} in {self.root}"

    def also_excluded(self, patterns: list[str]) -> set[str]:
        return set(values_of({path for each in patterns for path in self._glob(each, ignore_error)}, self.place))

    def _glob(self, pattern: str, on_error: OnError) -> list[str]:
        def search() -> list[str]:
            return [*map(to_text, glob(to_bytes(pattern), to_bytes(self.root), on_error=on_error).paths)]

        return self.reader.read(f"glob {pattern}", search)

    def _refuse_unless(self, excluded: list[str]) -> OnError:
        """Returns a handler that refuses an unreadable folder, which may hold tests, unless all in it is excluded."""
        is_excluded = value_matcher([pattern for pattern in excluded if pattern.endswith("*")])

        def on_error(error: OSError) -> None:
            folder = os.path.join(os.fsdecode(error.filename or ""), "")
            if not is_excluded(folder) and not is_excluded(folder.removeprefix(os.path.join(self.root, ""))):
                fix = 'narrow the glob, or leave the folder out with exclude = "FOLDER/*"'
                raise self.place.error(f"cannot read {describe_error(error, to_bytes(self.root))}; {fix}")

        return on_error


class LinesSource(AxisSource[Template]):
    """The lines of a file."""

    key = "lines"
    takes = "Path"
    doc = "A file with a value on each line."
    has_lines = True

    def parse(self, value: object, scope: PlaceholderScope) -> Template:
        return scope.path(value, self.place)

    def read(self, lookup: Lookup, context: str) -> tuple[AxisValues, str]:
        path = to_text(self.given.join(lookup))
        lines = lines_of_file(self.reader, self.root, path, label=path, place=self.place)
        why_empty = f"there is no file {path}" if lines is None else f"{path} has no values"
        return self.values_of_lines(lines or [], path), why_empty


class CsvSource(AxisSource[Template]):
    """The rows of a spreadsheet."""

    key = "csv"
    takes = "Path"
    doc = "A CSV file. Each row is a value, and each column a field. It is named by the column `name`, or its cells."

    def parse(self, value: object, scope: PlaceholderScope) -> Template:
        return scope.path(value, self.place)

    def read(self, lookup: Lookup, context: str) -> tuple[AxisValues, str]:
        from covey.suite.sheet import rows_of_sheet

        path = to_text(self.given.join(lookup))
        lines = self.reader.read(
            f"sheet {path}", lambda: read_list(os.path.join(self.root, path), path, self.place.error, strips=False)
        )
        rows = rows_of_sheet(lines or [], self.decimal, lambda message: self.place.error(f"{path}: {message}"))
        return values_of(rows, self.place), f"there is no file {path}" if lines is None else f"{path} has no rows"


class CommandSource(AxisSource[CommandTemplate]):
    """The lines that a command prints."""

    key = "command"
    takes = "Command"
    doc = "Prints a value on each line. It runs in the suite's folder."
    has_lines = True
    runs_command = True

    def parse(self, value: object, scope: PlaceholderScope) -> CommandTemplate:
        return scope.runnable(value, self.place)

    def read(self, lookup: Lookup, context: str) -> tuple[AxisValues, str]:
        argv = Command(b"", *self.given.fill(lookup, bool(self.pipefail))).to_argv()

        def run() -> list[str]:
            from covey.suite.source_command import output_lines

            return output_lines(argv, to_bytes(self.root), lambda message: self.place.error(message + context))

        return self.values_of_lines(self.reader.read(f"output {argv!r}", run), "its output"), "it printed no values"
