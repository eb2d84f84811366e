"""Where in a suite something stands, for messages."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from covey.model.errors import InputError, suggest
from covey.suite.toml_text import line_of


class Place:
    hint_for_empty_axis = "correct it, or add optional = true"

    def __init__(self, file: str = "", text: str = "", path: tuple[str | int, ...] = ()) -> None:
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
        """The value as a table, which has no keys but the given ones."""
        if not isinstance(value, Mapping):
            raise self.wrong(value, "a table")
        for key in value:
            if keys is not None and key not in keys:
                raise (self / str(key)).error(f"unknown key; {suggest(str(key), keys)}")
        return value

    def each(self, value: object) -> list[tuple[Any, Place]]:
        """The items of a list, or a single value, with their places."""
        if isinstance(value, list | tuple):
            return [(item, self / index) for index, item in enumerate(value)]
        return [(value, self)]


def _describe(value: object) -> str:
    if isinstance(value, Mapping):
        return "a table"
    if isinstance(value, list | tuple):
        return "a list" if value else "an empty list"
    return str(value).lower() if isinstance(value, bool) else repr(value)[:80]
