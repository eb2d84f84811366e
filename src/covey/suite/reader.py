"""Does all the I/O of expanding a suite, so that a server can replay what its client has read."""

import os
from collections.abc import Callable
from typing import TypeVar

from covey.suite.files import read_list
from covey.suite.place import Place

T = TypeVar("T")


class NotRecorded(Exception):
    """The answer would need a source that this selection had no reason to read."""


class SourceReader:
    """Reads files and runs commands for a suite. It has only one method, so that a subclass can miss none."""

    def read(self, key: str, function: Callable[[], T]) -> T:
        """Returns `function()`, which must be JSON data. `key` names the read within a suite, and servers store it."""
        return function()


def lines_of_file(reader: SourceReader, root: str, path: str, label: str, place: Place) -> list[str] | None:
    """Returns the lines of a file that messages call `label`, or None if there is no such file."""
    return reader.read(f"lines {path}", lambda: read_list(os.path.join(root, path), label, place.error))
