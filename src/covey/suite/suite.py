"""A suite as it was written, in a file or in Python."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import TYPE_CHECKING, Any, Unpack

from covey.model.errors import InputError
from covey.model.request import SuiteSource
from covey.model.text import escape_surrogates
from covey.suite.files import read_toml
from covey.suite.place import Place

if TYPE_CHECKING:
    from covey.suite.typed import AxisFields, CheckFields, ServiceFields, SetupFields, TaskFields, Word

SUITE_FILE = "covey.toml"


class Suite:
    """A set of axes, defaults and tasks. They are checked when the suite is run or listed."""

    def __init__(self, root: str | os.PathLike[str] = ".") -> None:
        """Paths in the suite are relative to `root`."""
        self.root = os.path.abspath(root)
        self._document: dict[str, Any] = {}
        self._place = Place()
        self._source = SuiteSource("python")

    def axis(self, name: str, values: Iterable[object] | None = None, **source: Unpack[AxisFields]) -> Suite:
        """Adds an axis with the given values, or with a source such as glob="tests/*.c"."""
        if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable | None):
            raise (self._place / "axes" / name).wrong(values, "a list of values")
        if values is None:
            return self._add("axes", name, source)
        if isinstance(values, Set):
            values = sorted(values, key=str)  # or shards would differ between processes
        listed: Sequence[object] = values if isinstance(values, range) else list(values)
        return self._add("axes", name, {"values": listed, **source} if source else listed)

    def task(self, name: str, **fields: Unpack[TaskFields]) -> Suite:
        """Adds a task, with the fields of a suite file."""
        return self._add("tasks", name, fields)

    def check(self, name: str, run: str | Sequence[Word], **fields: Unpack[CheckFields]) -> Suite:
        """Adds a command that must pass on a worker before it gets tasks."""
        return self._add("checks", name, {"run": run, **fields})

    def setup(self, name: str, run: str | Sequence[Word], **fields: Unpack[SetupFields]) -> Suite:
        """Adds a command that fills the folder {setup.NAME} on each worker."""
        return self._add("setup", name, {"run": run, **fields})

    def device(self, name: str, kind: str, **settings: object) -> Suite:
        """Declares a device, with the keys of a suite file."""
        return self._add("devices", name, {"kind": kind, **settings})

    def service(self, name: str, **fields: Unpack[ServiceFields]) -> Suite:
        """Declares a service, with the keys of a suite file."""
        return self._add("services", name, fields)

    def defaults(self, **fields: Unpack[TaskFields]) -> Suite:
        """Sets fields for all tasks."""
        self._source = SuiteSource("python")
        self._document["defaults"] = {**self._section("defaults"), **fields}
        return self

    def _add(self, section: str, name: str, definition: object) -> Suite:
        table = self._section(section)
        if name in table:
            raise InputError(f"{section}.{name} is defined twice; give one of them another name")
        self._source = SuiteSource("python")
        self._document[section] = {**table, name: definition}
        return self

    def _section(self, name: str) -> Mapping[str, Any]:
        return (self._place / name).table(self._document.get(name, {}))


def load(path: str | os.PathLike[str] = SUITE_FILE) -> Suite:
    """Reads a suite file, or the covey.toml in a folder."""
    file = os.path.join(path, SUITE_FILE) if os.path.isdir(path) else os.fspath(path)
    document, text = read_toml(file)
    name = escape_surrogates(os.path.basename(file))
    source = SuiteSource("file", os.fsencode(os.path.abspath(file)), label="" if name == SUITE_FILE else name)
    return make_suite(os.path.dirname(file), document, Place(file, text), source)


def make_suite(root: str, document: dict[str, Any], place: Place, source: SuiteSource) -> Suite:
    """Returns a suite for a document that has been read already."""
    suite = Suite(root)
    suite._document = document
    suite._place = place
    suite._source = source
    return suite


def document_of(suite: Suite) -> tuple[Mapping[str, Any], Place]:
    """Returns a suite's unchecked document, and its place for messages."""
    return suite._document, suite._place


def source_of(suite: Suite) -> SuiteSource:
    return suite._source
