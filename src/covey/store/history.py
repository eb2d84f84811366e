"""Follows tasks and cases through a store's history."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from covey.model.errors import InputError, suggest
from covey.model.history import History, HistoryEntry
from covey.model.ids import ids_meant, readable_id, with_sorted_axes, without_repeat
from covey.model.request import RunRequest
from covey.model.text import join_truncated
from covey.store.database import UNDECODABLE, Database
from covey.store.history_format import (
    BLOCK_SIZE,
    CACHED,
    STORED_VERDICTS,
    PastRun,
    block_count,
    count_at,
    folder_in_history,
    ids_between,
    past_runs,
    rows_of_block,
    suite_in_history,
    unpack_counts,
    unpack_details,
)
from covey.store.history_writer import known_numbers, update_history

AMBIGUOUS = "is not one id; it could mean"
_MAX_COMPARED = 5000  # ids that are searched for a suggestion
_MAX_ENTRIES = 100_000  # of several histories together
_MIN_HISTORIES = 200


def history_of(database: Database, text: str, folder: str | None = None) -> History:
    """Returns the history of the one task or case that a user means. On a server, `folder` chooses the project."""
    update_history(database)
    id, number = _find(database, without_repeat(text))
    runs = {run.number: run for run in past_runs(database) if folder in (None, run.folder)}
    entries = _entries(database, [number], runs)[number]
    if not entries:
        raise InputError(f"no run in the history has {readable_id(id)}")
    suite = runs[entries[-1].run].suite
    own = [entry for entry in entries if runs[entry.run].suite == suite]
    return History(id, own, other_suites=len(entries) - len(own))


def histories_until(database: Database, number: int, request: RunRequest, ids: Sequence[str]) -> dict[str, History]:
    """Returns the histories of the first of these ids, in the runs of one suite up to this one."""
    update_history(database, range(number + 1))
    own = folder_in_history(request), suite_in_history(request)
    runs = {run.number: run for run in past_runs(database) if run.number <= number and (run.folder, run.suite) == own}
    numbers = known_numbers(database, ids[: max(_MIN_HISTORIES, _MAX_ENTRIES // (len(runs) or 1))])
    entries = _entries(database, numbers.values(), runs)
    return {id: History(id, entries[each]) for id, each in numbers.items() if entries[each]}


def _find(database: Database, text: str) -> tuple[str, int]:
    for found in known_numbers(database, [text]).items() or known_numbers(database, [with_sorted_axes(text)]).items():
        return found
    meant = ids_meant(text, _all_ids(database))
    if len(meant) > 1:
        raise InputError(f"{text} {AMBIGUOUS} {join_truncated([*map(readable_id, meant)], 5)}")
    if not meant:
        similar = [*itertools.islice((id for id in map(readable_id, _all_ids(database)) if text in id), 6)]
        some = itertools.islice(_all_ids(database), _MAX_COMPARED)
        advice = f"it could mean {', '.join(similar[:5])}" if similar else suggest(text, map(readable_id, some))
        raise InputError(f"no run in the history has {text}; {advice}")
    return meant[0], known_numbers(database, meant)[meant[0]]


def _all_ids(database: Database) -> Iterator[str]:
    step = 16 * BLOCK_SIZE
    for first in range(0, block_count(database) * BLOCK_SIZE, step):
        yield from ids_between(database, first, first + step).values()


def _entries(database: Database, numbers: Iterable[int], runs: dict[int, PastRun]) -> dict[int, list[HistoryEntry]]:
    """Returns the results in these runs by the number of their id. It unpacks each block once."""
    entries: dict[int, list[HistoryEntry]] = {number: [] for number in sorted(numbers)}
    try:
        for block, in_block in itertools.groupby(entries, lambda number: number // BLOCK_SIZE):
            own = list(in_block)
            for run, counts, packed in rows_of_block(database, block, with_details=True):
                if run in runs:
                    for number, entry in _entries_of_row(runs[run], own, counts, packed):
                        entries[number].append(entry)
    except (*UNDECODABLE, IndexError):
        raise database.damaged() from None
    return entries


def _entries_of_row(
    run: PastRun, numbers: list[int], counts: bytes, packed: bytes
) -> Iterator[tuple[int, HistoryEntry]]:
    details = unpack_details(packed)
    passes, failures = unpack_counts(counts)
    for number in numbers:
        offset = number % BLOCK_SIZE
        code = details.verdicts[offset] if offset < len(details.verdicts) else 0
        if verdict := STORED_VERDICTS[code & ~CACHED]:
            entry = HistoryEntry(
                run=run.number,
                started=run.started,
                name=run.name,
                commit=run.revision.commit,
                branch=run.revision.branch,
                dirty=run.revision.dirty,
                verdict=verdict,
                reason=details.reasons.get(offset, ""),
                seconds=details.seconds_at(offset),
                cached=bool(code & CACHED),
                passes=count_at(passes, offset),
                failures=count_at(failures, offset),
                metrics=details.metrics.get(offset, {}),
            )
            yield number, entry
