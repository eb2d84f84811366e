"""The position of a value in a suite, and the errors that name it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from covey.model.errors import InputError, suggest
from covey.suite.files import KeyPath, line_of


class Place:
    """A file and a path of keys in it, or the name of an option. `place / key` is the place one level down."""

    hint_for_empty_axis = "correct it, or add optional = true"

    def __init__(self, file: str = "", text: str = "", path: KeyPath = ()) -> None:
        self.file = file
        self.text = text
        self.path = path

    def __truediv__(self, key: str | int) -> Place:
        return type(self)(self.file, self.text, (*self.path, key))

    def __str__(self) -> str:
        line = line_of(self.text, self.path)
        return ": ".join(filter(None, (f"{self.file}:{line}" if line else self.file, self.key_path)))

    @property
    def key_path(self) -> str:
        return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in self.path).lstrip(".")

    def error(self, message: str) -> InputError:
        return InputError(": ".join(filter(None, (str(self), message))))

    def wrong(self, value: object, wanted: str) -> InputError:
        return self.error(f"expected {wanted}, not {_describe(value)}")

    def table(self, value: object, keys: Collection[str] | None = None) -> Mapping[str, Any]:
        """Returns the value if it is a table with no keys but the given ones. Raises InputError otherwise."""
        if not isinstance(value, Mapping):
            raise self.wrong(value, "a table")
        for key in value:
            if keys is not None and key not in keys:
                raise (self / str(key)).error(f"unknown key; {suggest(str(key), keys)}")
        return value

    def each(self, value: object) -> list[tuple[Any, Place]]:
        """Returns the items of a list, or else the single value, each with its place."""
        if isinstance(value, list | tuple):
            return [(item, self / index) for index, item in enumerate(value)]
        return [(value, self)]

    def each_of(self, table: Mapping[str, Any], key: str) -> list[tuple[Any, Place]]:
        """Returns `each` for one key of the table at this place. A missing key has no items."""
        return (self / key).each(table.get(key, []))


def _describe(value: object) -> str:
    if isinstance(value, Mapping):
        return "a table"
    if isinstance(value, list | tuple):
        return "a list" if value else "an empty list"
    return str(value).lower() if isinstance(value, bool) else repr(value)[:80]
