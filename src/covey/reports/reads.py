"""What `covey show --reads` prints, and what a run's summary says of the cache."""

import os
import re
from collections import Counter
from collections.abc import Iterator

from covey.model.attempt import NOT_KEPT
from covey.model.errors import InputError
from covey.model.ids import readable_id
from covey.model.reads import ABSENT, Aspect, Read, unpack_read_set
from covey.model.result import Result, origin_of, record_of
from covey.model.text import count
from covey.reports.text import printable, shortened

_MAX_CAUSES = 3


def read_lines(result: Result) -> Iterator[str]:
    """Yields a line for each path on which a result depends: the checkout's, relative to that, and then the others."""
    reads = {(os.path.isabs(read.path), read.path, _word(read)) for read in reads_of(result)}
    return (f"{word:<7}{printable(path)}" for _, path, word in sorted(reads))


def reads_of(result: Result) -> Iterator[Read]:
    attempts = record_of(result).attempts
    pending = [attempt.reads for attempt in attempts if attempt.reads][:1]
    if not pending:
        raise InputError(f"{readable_id(result.id)} was not observed; run it with --cache")
    seen = set(pending)
    for digest in pending:
        read_set = unpack_read_set(origin_of(result).read(digest))
        yield from read_set.reads
        pending += set(read_set.subsets) - seen
        seen.update(read_set.subsets)


def _word(read: Read) -> str:
    if read.aspect is Aspect.NAMES:
        return "listed"
    if read.state == ABSENT:
        return "absent"
    if read.state.startswith(b"l"):
        return "link"
    return "read" if read.state.startswith(b"f") and read.aspect is Aspect.CONTENT else "found"


class CacheCauses:
    """Counts the reasons why a run's tasks missed the cache, or were not kept in it."""

    def __init__(self) -> None:
        self._ran = 0
        self._verified = 0
        self._missed = Counter[str]()
        self._not_kept = Counter[str]()

    def add(self, note: str) -> None:
        why, _, obstacle = note.partition(NOT_KEPT)
        self._ran += 1
        if why == "verified":
            self._verified += 1
        elif why != "missed":
            self._missed[why] += 1
        if obstacle:
            self._not_kept["not kept: " + re.sub(r" port \d+", "", obstacle)] += 1

    def lines(self, reused: int) -> Iterator[str]:
        if not (self._ran or reused):
            return
        verified = f", {count(self._verified, 'hit')} among them to be verified" if self._verified else ""
        yield f"cache: {reused:,} reused, {self._ran:,} ran{verified}"
        for causes in (self._missed, self._not_kept):
            commonest = causes.most_common(_MAX_CAUSES)
            yield from (f"  {number:,} {shortened(printable(cause), 200)}" for cause, number in commonest)
            if rest := causes.total() - sum(number for _, number in commonest):
                yield f"  {rest:,} {'missed' if causes is self._missed else 'not kept'} for other causes"
