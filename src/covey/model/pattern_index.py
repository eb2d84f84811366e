"""Finds which of a listed file's patterns match an id, without trying each."""

import functools
import re
from collections import Counter
from collections.abc import Sequence

from covey.model.ids import SPELLED, entry_matcher

_PIECE = 5
_FEW = 16
_NOT_PLAIN = re.compile(f"[*?]|{SPELLED.pattern}")


def _pieces(text: str) -> set[str]:
    return {text[at : at + _PIECE] for at in range(len(text) - _PIECE + 1)}


class PatternIndex:
    """Each pattern is filed under the rarest piece of its plain text, which any id that it matches must have."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._matcher = functools.cache(lambda number: entry_matcher(patterns[number]))
        self._unfiled: list[int] = []
        self._filed: dict[str, list[int]] = {}
        if len(patterns) <= _FEW:
            self._unfiled += range(len(patterns))
            return
        pieces = [{piece for text in _NOT_PLAIN.split(pattern) for piece in _pieces(text)} for pattern in patterns]
        uses = Counter(piece for own in pieces for piece in own)
        for number, own in enumerate(pieces):
            if own:
                self._filed.setdefault(min(own, key=uses.__getitem__), []).append(number)
            else:
                self._unfiled.append(number)

    def matching(self, id: str) -> list[int]:
        """Their places among the patterns, in no order."""
        likely = self._unfiled
        if filed := self._filed:
            likely = likely + [number for piece in _pieces(id) if piece in filed for number in filed[piece]]
        return [number for number in likely if self._matcher(number)(id)]
