"""The errors that covey raises on purpose. Each message names the place and the fix."""

from collections.abc import Iterable

from covey.model.text import join_truncated

DISK_FULL = "the disk is full; make room, or choose another folder with --state"


class CoveyError(Exception):
    """The base class of covey's errors."""


class InputError(CoveyError):
    """A mistake in a suite, a selection or an argument. Nothing has run."""


class NoTasks(InputError):
    """An axis or a selection is empty."""


class RunError(CoveyError):
    """A failure that kept covey from going on, such as a full disk, an unreadable store or a lost worker."""


def suggest(word: str, valid: Iterable[str]) -> str:
    """Returns the end of a message about an unknown word: the nearest valid one, or else a list of them."""
    import difflib

    words = list(valid)
    if nearest := difflib.get_close_matches(word, words, n=1):
        return f"did you mean {nearest[0]!r}?"
    return f"valid: {join_truncated(words)}" if words else "there are none"
