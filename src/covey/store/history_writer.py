"""Adds ended runs to a store's history, and keeps that within its size."""

import array
import contextlib
import itertools
import sqlite3
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec import Struct, msgpack

from covey.model.attempt import unpack_cases
from covey.model.failure import FAILING_CASES
from covey.model.history import FAILURES, PASSES
from covey.model.ids import without_repeat
from covey.model.request import RunRequest
from covey.model.verdict import Verdict, worse
from covey.store.database import UNDECODABLE, Database, read_content, results_by
from covey.store.history_format import (
    BLOCK_SIZE,
    CACHED,
    STORED_VERDICTS,
    PastRun,
    folder_in_history,
    pack_counts,
    pack_details,
    suite_in_history,
)
from covey.store.last_results import MAX_IDS_PER_QUERY
from covey.store.liveness import is_alive, store_lock

_RESULTS_PER_PAGE = 10_000
_MAX_REASON = 160
_ROW_BYTES = 100
_BYTES_PER_ID = 30  # besides its text, which is in the table and in its index
_CODES = {verdict: code for code, verdict in enumerate(STORED_VERDICTS)}


class _Attempt(Struct, gc=False):
    """The fields of a stored attempt that the history needs. Decoding only these is three times as quick."""

    verdict: Verdict
    seconds: float = 0.0
    cached: bool = False
    lost: bool = False
    interference: str = ""
    failure: str = ""
    cases: str = ""
    metrics: dict[str, float] | None = None


class _Entry(Struct, gc=False):
    """The result of one turn of a task or case."""

    id: str
    verdict: Verdict
    reason: str = ""
    seconds: float = 0.0
    cached: bool = False
    passes: int = 0
    failures: int = 0
    metrics: dict[str, float] | None = None


_decode_attempts = msgpack.Decoder(list[_Attempt]).decode


class _Block:
    """One run's results in one block, as they are gathered."""

    def __init__(self) -> None:
        self._verdicts = bytearray(BLOCK_SIZE)
        self._seconds = array.array("f", bytes(4 * BLOCK_SIZE))
        self._passes = array.array("I", bytes(4 * BLOCK_SIZE))
        self._failures = array.array("I", bytes(4 * BLOCK_SIZE))
        self._reasons: dict[int, str] = {}
        self._metrics: dict[int, dict[str, float]] = {}
        self._turns: dict[tuple[int, str], int] = {}  # of each repeated result's metrics, and under "" of its time

    def add(self, offset: int, entry: _Entry) -> None:
        self._passes[offset] += entry.passes
        self._failures[offset] += entry.failures
        earlier = STORED_VERDICTS[self._verdicts[offset] & ~CACHED]
        if not earlier or worse(earlier, entry.verdict) is not earlier:
            self._verdicts[offset] = _CODES[entry.verdict] | CACHED * entry.cached
            if entry.reason:
                self._reasons[offset] = entry.reason[:_MAX_REASON]
        self._seconds[offset] = self._mean(offset, "", self._seconds[offset] if earlier else None, entry.seconds)
        if entry.metrics:
            metrics = self._metrics.setdefault(offset, {})
            for name, value in entry.metrics.items():
                metrics[name] = self._mean(offset, name, metrics.get(name), value)

    def _mean(self, offset: int, name: str, so_far: float | None, value: float) -> float:
        if so_far is None:
            return value
        turns = self._turns[offset, name] = self._turns.get((offset, name), 1) + 1
        return so_far + (value - so_far) / turns

    def packed(self) -> tuple[bytes, bytes]:
        verdicts = bytes(self._verdicts.rstrip(b"\0"))
        used = len(verdicts)
        counts = pack_counts(self._passes[:used], self._failures[:used])
        return counts, pack_details(verdicts, self._seconds[:used], self._reasons, self._metrics)


def update_history(database: Database, only: Sequence[int] | None = None) -> None:
    """Adds the ended runs that the history lacks. Small ones wait for this until someone asks, or they are removed."""
    query = "SELECT number FROM runs WHERE NOT is_in_history AND NOT is_probe ORDER BY number"
    numbers = [number for (number,) in database.rows(list[tuple[int]], query) if only is None or number in only]
    numbers = [number for number in numbers if not is_alive(database.folder, number)]
    if not numbers:
        return
    database.copy_if_read_only()
    with database.explained(), contextlib.nullcontext() if database.is_read_only else store_lock(database.folder):
        for number in numbers:
            try:
                _add_run(database, number)
            except UNDECODABLE:
                raise database.damaged() from None


def _add_run(database: Database, number: int) -> None:
    times = "SELECT started, ifnull(ended, started), resumed, request FROM runs WHERE number = ?"
    before = database.query(times, [number])
    if not before:
        return
    blocks: dict[int, _Block] = defaultdict(_Block)
    for entries in _pages_of_entries(database, number):
        numbers = _numbers_of(database, [entry.id for entry in entries])
        for entry in entries:
            block, offset = divmod(numbers[entry.id], BLOCK_SIZE)
            blocks[block].add(offset, entry)
    rows = [(block, number, *gathered.packed()) for block, gathered in blocks.items()]
    started, ended, _, request = before[0]
    facts = msgpack.encode(_facts(number, started, ended, msgpack.decode(zlib.decompress(request), type=RunRequest)))
    size = len(facts) + sum(_ROW_BYTES + len(counts) + len(details) for _, _, counts, details in rows)
    with database.transaction() as connection:
        if connection.execute(times, [number]).fetchall() == before:  # or it has been resumed or removed meanwhile
            forget_runs(connection, [number])
            connection.executemany("INSERT INTO past_results VALUES (?, ?, ?, ?)", rows)
            connection.execute("INSERT INTO past_runs VALUES (?, ?, ?)", (number, size, facts))
            connection.execute("UPDATE runs SET is_in_history = 1 WHERE number = ?", [number])


def _facts(number: int, started: float, ended: float, request: RunRequest) -> PastRun:
    suite = suite_in_history(request)
    return PastRun(number, started, ended, request.name, suite, folder_in_history(request), request.revision)


def _pages_of_entries(database: Database, number: int) -> Iterator[list[_Entry]]:
    query = f"""SELECT position, id, verdict, reason, attempts FROM {results_by("position")}
        WHERE run = ? AND position > ? AND verdict != 'cancelled' ORDER BY position LIMIT ?"""
    after = -1
    while rows := database.rows(list[tuple[int, str, Verdict, str, bytes]], query, (number, after, _RESULTS_PER_PAGE)):
        if rows[-1][0] <= after:
            raise database.damaged()
        after = rows[-1][0]
        entries = []
        for _, id, verdict, reason, encoded in rows:
            attempts = _decode_attempts(encoded)
            entry = _task_entry(without_repeat(id), verdict, reason, attempts)
            cases = _case_entries(database, entry, attempts) if attempts and attempts[-1].cases else ()
            for each in itertools.chain([entry], cases):
                entries.append(each)
                if len(entries) > 10 * _RESULTS_PER_PAGE:
                    yield entries
                    entries = []
        yield entries


def _task_entry(id: str, verdict: Verdict, reason: str, attempts: list[_Attempt]) -> _Entry:
    if not attempts:
        return _Entry(id, verdict, reason)
    last = attempts[-1]
    entry = _Entry(id, verdict, reason, last.seconds, last.cached, metrics=last.metrics)
    for attempt in attempts:
        if not (attempt.cached or attempt.lost or attempt.interference):
            entry.passes += attempt.verdict in PASSES
            is_own = attempt.failure != FAILING_CASES and not (attempt.cases and attempt.verdict is Verdict.FLAKY)
            entry.failures += attempt.verdict in FAILURES and is_own
    return entry


def _case_entries(database: Database, task: _Entry, attempts: list[_Attempt]) -> Iterator[_Entry]:
    entries: dict[str, _Entry] = {}
    for attempt in attempts:
        if attempt.cases and not attempt.lost:
            counts = not (attempt.cached or attempt.interference)
            for case in unpack_cases(read_content(database, attempt.cases)):
                entry = entries.get(case.name) or _Entry(f"{task.id}::{case.name}", case.verdict, cached=task.cached)
                is_retried = entry.verdict.red and case.verdict is Verdict.PASS
                is_covered = task.verdict is Verdict.QUARANTINED and case.verdict.red
                entry.verdict = Verdict.FLAKY if is_retried else task.verdict if is_covered else case.verdict
                entry.reason = case.reason
                entry.seconds = case.seconds or 0.0
                entry.passes += counts and case.verdict in PASSES
                entry.failures += counts and case.verdict in FAILURES
                if len(attempts) == 1:  # then it is complete, and need not be held
                    yield entry
                else:
                    entries[case.name] = entry
    yield from entries.values()


def known_numbers(database: Database, ids: Sequence[str]) -> dict[str, int]:
    """Returns the numbers of those of these ids that the history has."""
    numbers: dict[str, int] = {}
    for first in range(0, len(ids), MAX_IDS_PER_QUERY):
        some = ids[first : first + MAX_IDS_PER_QUERY]
        query = f"SELECT id, number FROM past_ids WHERE id IN ({','.join('?' * len(some))})"
        found = dict(database.rows(list[tuple[str, int]], query, some))
        if not found.keys() <= set(some):  # the index and the table disagree
            raise database.damaged()
        numbers |= found
    return numbers


def _numbers_of(database: Database, ids: list[str]) -> dict[str, int]:
    numbers = known_numbers(database, ids)
    if new := [id for id in dict.fromkeys(ids) if id not in numbers]:
        with database.transaction() as connection:
            connection.executemany("INSERT OR IGNORE INTO past_ids (id) VALUES (?)", zip(new))
        numbers |= known_numbers(database, new)
        if not all(id in numbers for id in new):
            raise database.damaged()
    return numbers


def forget_runs(connection: sqlite3.Connection, numbers: Sequence[int]) -> None:
    for table in ("past_results", "past_runs"):
        connection.executemany(f"DELETE FROM {table} WHERE run = ?", zip(numbers))


def forget_unused_ids(connection: sqlite3.Connection) -> None:
    """Removes the blocks of ids that no run has. Nobody else may be adding to the history."""
    unused = f"SELECT DISTINCT number / {BLOCK_SIZE} FROM past_ids EXCEPT SELECT DISTINCT block FROM past_results"
    for (block,) in connection.execute(unused).fetchall():
        first = block * BLOCK_SIZE
        connection.execute("DELETE FROM past_ids WHERE number >= ? AND number < ?", (first, first + BLOCK_SIZE))


def history_size(database: Database) -> int:
    """Returns about how many bytes the history takes. The ids are estimated from a sample."""
    query = """SELECT (SELECT total(size) FROM past_runs),
        (SELECT count(*) FROM past_ids),
        (SELECT ifnull(avg(length(id)), 0) FROM (SELECT id FROM past_ids ORDER BY number DESC LIMIT 2000))"""
    ((of_runs, ids, length),) = database.rows(list[tuple[float, int, float]], query)
    return int(min(max(of_runs + ids * (2 * length + _BYTES_PER_ID), 0), 1e18))


def trim_history(database: Database, max_bytes: int) -> None:
    """Removes the oldest runs until the history fits. Nobody else may be adding to it."""

    def remove(connection: sqlite3.Connection, numbers: list[int]) -> None:
        forget_runs(connection, numbers)
        forget_unused_ids(connection)

    while history_size(database) > max_bytes:
        numbers = [run for (run,) in database.rows(list[tuple[int]], "SELECT run FROM past_runs ORDER BY run")]
        oldest = numbers[: 1 + len(numbers) // 20]
        database.delete(lambda connection: remove(connection, oldest))  # noqa: B023 (it is called at once)
        if not oldest:
            break
