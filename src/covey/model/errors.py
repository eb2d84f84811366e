"""The errors that covey raises on purpose. Each message names the place and the fix."""

from collections.abc import Iterable, Sequence

DISK_FULL = "the disk is full; make room, or choose another folder with --state"


class CoveyError(Exception):
    """The base of covey's errors."""


class InputError(CoveyError):
    """A mistake in a suite, a selection or an argument. Nothing has run."""


class RunError(CoveyError):
    """covey could not go on: a full disk, an unreadable store, a lost worker."""


def suggest(word: str, valid: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest valid one, or else a list of them."""
    import difflib

    words = list(valid)
    if nearest := difflib.get_close_matches(word, words, n=1):
        return f"did you mean {nearest[0]!r}?"
    return f"valid: {listing(words)}" if words else "there are none"


def listing(words: Sequence[str], most: int = 40) -> str:
    shown = ", ".join(words[:most])
    return shown if len(words) <= most else f"{shown} and {len(words) - most:,} more"
