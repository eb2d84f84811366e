"""Finds in a store's history the tasks and cases that have both passed and failed on the same code.

A column of counts is handled as one large integer with 32 bits for each id, so that Python adds and masks a whole
block at once.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from covey.model.history import Flaky, FlakyTable, wilson_interval
from covey.model.ids import split_id, without_repeat
from covey.store.database import UNDECODABLE, Database
from covey.store.history_format import (
    BLOCK_SIZE,
    PastRun,
    block_count,
    ids_between,
    past_runs,
    rows_of_block,
    unpack_counts,
)
from covey.store.history_writer import known_numbers, update_history

_BITS = 32
_ALL_BITS = (1 << _BITS) - 1
_LOWEST_BITS = int.from_bytes((1).to_bytes(4, "little") * BLOCK_SIZE, "little")
_ALL_BUT_HIGHEST_BITS = _LOWEST_BITS * (_ALL_BITS >> 1)
_MAX_RED_TASKS = 20_000  # that are looked up for a report
_MAX_TASKS_WITH_CASES = 1000


def flaky_table(
    database: Database, last: int | None = None, folder: str | None = None, until: int = 1 << 62
) -> FlakyTable:
    """Ranks what is flaky in the `last` runs up to that numbered `until`. On a server, `folder` chooses the project."""
    update_history(database, range(until + 1))
    runs = [run for run in past_runs(database) if folder in (None, run.folder) and run.number <= until]
    runs = runs[-last:] if last else runs
    rows = _flaky_in(database, range(block_count(database)), runs)
    rows.sort(key=lambda flaky: (-flaky.low, flaky.id))
    return FlakyTable(rows, len(runs), sum(not run.revision.code for run in runs))


def flaky_before(database: Database, number: int, red_ids: Iterable[str]) -> list[Flaky]:
    """Returns those of these tasks, and of their cases, that the runs before this one have shown to be flaky."""
    ids = list(dict.fromkeys(map(without_repeat, itertools.islice(red_ids, _MAX_RED_TASKS))))
    if not ids:
        return []
    update_history(database, range(number + 1))
    blocks = {each // BLOCK_SIZE for each in known_numbers(database, ids).values()}
    of_cases = f"SELECT DISTINCT number / {BLOCK_SIZE} FROM past_ids WHERE id > ? AND id < ?"
    for id in ids[:_MAX_TASKS_WITH_CASES]:
        blocks.update(block for (block,) in database.rows(list[tuple[int]], of_cases, (f"{id}::", f"{id}:;")))
    runs = past_runs(database)
    own = {(run.folder, run.suite) for run in runs if run.number == number}
    runs = [run for run in runs if run.number < number and (run.folder, run.suite) in own]
    wanted = set(ids)
    return [flaky for flaky in _flaky_in(database, blocks, runs) if split_id(flaky.id)[0] in wanted]


def _flaky_in(database: Database, blocks: Iterable[int], runs: list[PastRun]) -> list[Flaky]:
    codes = _codes(runs)
    try:
        return [flaky for block in blocks for flaky in _flaky_in_block(database, block, codes)] if runs else []
    except UNDECODABLE:
        raise database.damaged() from None


def _codes(runs: list[PastRun]) -> dict[int, object]:
    """Returns for each run a value that is equal for the runs of the same code."""
    codes: dict[int, object] = {}
    previous: dict[str, PastRun] = {}
    edits: dict[str, int] = defaultdict(int)
    for run in runs:
        before = previous.get(run.folder)
        # What was written while the previous run went on is taken for that run's own output.
        is_written = before and run.revision.edited > max(before.ended, before.revision.edited)
        if is_written or (before and run.revision.other_files < before.revision.other_files):
            edits[run.folder] += 1
        previous[run.folder] = run
        codes[run.number] = (run.revision.code, run.folder, edits[run.folder]) if run.revision.code else run.number
    return codes


def _flaky_in_block(database: Database, block: int, codes: Mapping[int, object]) -> Iterator[Flaky]:
    passes_by_code: dict[object, int] = defaultdict(int)
    failures_by_run = []
    for run, counts, _ in rows_of_block(database, block, with_details=False):
        if run in codes:
            passes, failures = (int.from_bytes(column, "little") for column in unpack_counts(counts))
            passes_by_code[codes[run]] += passes
            if failures:
                failures_by_run.append((run, failures))
    all_failures = 0
    last_runs: dict[int, int] = {}  # by offset
    for run, failures in reversed(failures_by_run):
        failures &= _mask_of_nonzero(passes_by_code[codes[run]])
        last_runs |= dict.fromkeys(_offsets(failures & ~_mask_of_nonzero(all_failures)), run)
        all_failures += failures
    if not last_runs:
        return
    all_passes = sum(passes_by_code.values())
    ids = ids_between(database, block * BLOCK_SIZE, (block + 1) * BLOCK_SIZE)
    for offset, run in last_runs.items():
        failed = all_failures >> offset * _BITS & _ALL_BITS
        attempts = failed + (all_passes >> offset * _BITS & _ALL_BITS)
        if id := ids.get(block * BLOCK_SIZE + offset):
            yield Flaky(id, failed, attempts, *wilson_interval(failed, attempts), last_run=run)


def _mask_of_nonzero(column: int) -> int:
    """Returns a column that has all bits set for each count that is not 0."""
    has_carried = (column + _ALL_BUT_HIGHEST_BITS) >> _BITS - 1 & _LOWEST_BITS
    return (has_carried << _BITS) - has_carried


def _offsets(column: int) -> Iterator[int]:
    """Yields the offset of each count that is not 0."""
    while column:
        offset = (column.bit_length() - 1) // _BITS
        yield offset
        column &= (1 << offset * _BITS) - 1
