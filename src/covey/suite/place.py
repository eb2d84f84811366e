"""Where in a suite something stands, for messages."""

from __future__ import annotations

import contextlib
import itertools
import tomllib
from collections.abc import Collection, Mapping
from typing import Any

from covey.model.errors import InputError, suggest

_MOST_PARSED = 2 << 20
"""Bytes of TOML that the search for one line number may parse."""


class Place:
    hint_for_empty_axis = "correct it, or add optional = true"

    def __init__(self, file: str = "", text: str = "", path: tuple[str | int, ...] = ()) -> None:
        self.file, self.text, self.path = file, text, path

    def __truediv__(self, key: str | int) -> Place:
        return type(self)(self.file, self.text, (*self.path, key))

    def __str__(self) -> str:
        line = self._line()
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

    def _line(self) -> int | None:
        """tomllib gives no positions; so find the first mention of the key after which it exists."""
        keys = [index for index, key in enumerate(self.path) if isinstance(key, str)]
        if not keys:
            return None
        lines, budget = self.text.split("\n"), _MOST_PARSED
        ends = list(itertools.accumulate(len(line) + 1 for line in lines))
        key = str(self.path[keys[-1]])
        for number, line in enumerate(lines):
            if key not in line or line.lstrip().startswith("#"):
                continue
            for end in ends[number:]:
                if (budget := budget - end) < 0:
                    return None
                with contextlib.suppress(tomllib.TOMLDecodeError):
                    if _has(tomllib.loads(self.text[:end]), self.path):
                        return number + 1
                    break
        return None


def _has(document: Any, path: tuple[str | int, ...]) -> bool:
    try:
        for key in path:
            document = document[key]
    except (LookupError, TypeError):
        return False
    return True


def _describe(value: object) -> str:
    if isinstance(value, Mapping):
        return "a table"
    if isinstance(value, list | tuple):
        return "a list" if value else "an empty list"
    return str(value).lower() if isinstance(value, bool) else repr(value)[:80]
