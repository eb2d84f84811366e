"""Finds which of many patterns match a value of an axis, without trying each."""

import re
from collections import Counter
from collections.abc import Iterable

from covey.model.ids import is_pattern, unescape, value_matcher

_EDGE = "\0"
"""It stands before and after a value, and so tells `ab*` from `*ab*`. No value has it."""


class ValueIndex:
    """Each pattern is filed under the rarest stretch of its plain text, which any value that it matches must have."""

    def __init__(self, patterns: Iterable[str]) -> None:
        distinct = set(patterns)
        self._plain = {pattern for pattern in distinct if not is_pattern(pattern)}
        self._matchers = {pattern: value_matcher([pattern]) for pattern in distinct - self._plain}
        stretches = {pattern: _stretches(pattern) for pattern in self._matchers}
        uses = Counter(stretch for own in stretches.values() for stretch in own)
        self._filed: dict[str, list[str]] = {}
        for pattern, own in stretches.items():
            rarest = min(own, key=lambda stretch: (uses[stretch], -len(stretch)), default="")
            self._filed.setdefault(rarest, []).append(pattern)
        self._lengths = {len(stretch) for stretch in self._filed}

    def matching(self, value: str) -> set[str]:
        """Returns the patterns that match an escaped value, in either of its spellings."""
        spellings = {value, unescape(value)}
        found = spellings & self._plain
        for spelling in spellings if self._filed else ():
            text = _EDGE + spelling + _EDGE
            stretches = {text[at : at + length] for length in self._lengths for at in range(len(text) - length + 1)}
            for stretch in self._filed.keys() & stretches:
                found.update(pattern for pattern in self._filed[stretch] if self._matchers[pattern](value))
        return found


def _stretches(pattern: str) -> set[str]:
    return set(re.split("[*?]", _EDGE + pattern + _EDGE)) - {"", _EDGE}
