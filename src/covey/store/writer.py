"""Writes a run's results to the store."""

import os
import threading
import time
import zlib
from collections.abc import Callable, Container, Iterable, Sequence

from msgspec import Struct, msgpack
from msgspec.structs import replace

from covey.model.attempt import Contents
from covey.model.errors import RunError
from covey.model.matrix import Matrix
from covey.model.request import RunRequest
from covey.model.result import TaskRecord
from covey.store.cache import CacheChange, link_read_sets, update_cache
from covey.store.database import Database, for_each_row, rest_of_result, with_checksum
from covey.store.last_results import LastResult, last_result_of, update_last_results
from covey.store.liveness import RunLock
from covey.system.ipc import pack

_COMMIT_INTERVAL = 0.25
_MAX_BATCH_BYTES = 32 << 20
_ROW_BYTES = 2000
_encode = msgpack.Encoder().encode
_REPAIR_IF_DAMAGED = "ON CONFLICT (digest) DO UPDATE SET data = excluded.data WHERE data != excluded.data"


class _PendingWrites(Struct):
    """What the next transaction will write, with an estimate of its size in bytes."""

    rows: list[tuple[object, ...]] = []  # of `results`
    digests: set[str] = set()  # of the contents that those refer to
    last_results: list[LastResult] = []
    contents: Contents = {}
    read_sets: Contents = {}
    cache: list[CacheChange] = []
    size: int = 0


class RunWriter:
    """A writer that commits one run's results in batches from a thread, so that the disk holds up no task."""

    def __init__(
        self, database: Database, number: int, known_ids: Container[str] | None, on_stored: Callable[[int], object]
    ) -> None:
        """`known_ids` are those of the last results. With None, this run leaves those as they are."""
        self._on_stored = on_stored  # gets the number of results in each committed batch
        self._database = database
        self.number = number
        self._known_ids = known_ids
        self.failure: RunError | None = None
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._batch = _PendingWrites()
        self._closing = False
        self._thread = threading.Thread(target=self._write_batches, name="covey-store", daemon=True)
        self._thread.start()

    def add(self, record: TaskRecord, contents: Contents | None, cache: Sequence[CacheChange]) -> None:
        """Queues a result, and waits only if the disk is far behind."""
        # Encoded here, the record is still in the processor's cache, and its memory is free for the next task.
        try:
            row = _result_row(self.number, record)
        except (UnicodeError, OverflowError) as error:
            raise RunError(f"cannot store: {error!r}") from None
        with self._lock:
            batch = self._batch
            batch.rows.append(row)
            for attempt in record.attempts:
                batch.digests.update(attempt.digests())
            if self._known_ids is not None and (last := last_result_of(record, self._known_ids)):
                batch.last_results.append(last)
            batch.size += _ROW_BYTES
            if cache:
                batch.cache += cache
            if contents:
                batch.contents |= contents
                batch.size += sum(map(len, contents.values()))
            if batch.size > _MAX_BATCH_BYTES:
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._batch is not batch or self.failure)

    def add_to_cache(self, changes: list[CacheChange], read_sets: Contents) -> None:
        with self._lock:
            self._batch.cache += changes
            self._batch.contents |= read_sets
            self._batch.read_sets |= read_sets

    def add_fallback(self, record: TaskRecord) -> None:
        """Stores at once the result that a task gets if covey dies while it runs, under the negated run number."""
        row = _result_row(-self.number, record)
        with self._database.transaction() as connection:
            for_each_row(connection, "INSERT OR REPLACE INTO results {}", [row])

    def close(self, stop_reason: str, warnings: list[str], slots: int, seconds: float) -> None:
        """Writes the rest and ends the run. `seconds` is its time since the start or resume, by a monotonic clock."""
        with self._lock:
            self._closing = True
            self._changed.notify_all()
        self._thread.join()
        if self.failure:
            raise self.failure
        self._write(self._batch, ending=(seconds, stop_reason, msgpack.encode(warnings), slots))

    def _write_batches(self) -> None:
        while True:
            with self._lock:
                self._changed.wait_for(lambda: self._closing or self._batch.size > _MAX_BATCH_BYTES, _COMMIT_INTERVAL)
                if self._closing:
                    return
                batch = self._batch
                self._batch = _PendingWrites()
                self._changed.notify_all()
            try:
                if batch.rows or batch.cache or batch.read_sets:
                    self._write(batch)
            except Exception as error:
                with self._lock:
                    self.failure = error if isinstance(error, RunError) else RunError(f"cannot store: {error!r}")
                    self._changed.notify_all()
                return

    def _write(self, batch: _PendingWrites, ending: tuple[object, ...] = ()) -> None:
        number = self.number
        with self._database.transaction() as connection:
            for_each_row(connection, "INSERT INTO contents {} " + _REPAIR_IF_DAMAGED, list(batch.contents.items()))
            for_each_row(connection, "INSERT OR IGNORE INTO uses {}", [(number, digest) for digest in batch.digests])
            for_each_row(connection, "INSERT OR REPLACE INTO results {}", batch.rows)
            update_last_results(connection, number, batch.last_results)
            link_read_sets(connection, batch.read_sets)
            update_cache(connection, batch.cache)
            if ending:
                update = """UPDATE runs SET ended = ifnull(resumed, started) + ?,
                    stop_reason = ?, warnings = ?, slots = ? WHERE number = ?"""
                connection.execute(update, (*ending, number))
                connection.execute("DELETE FROM results WHERE run = ?", [-number])  # its fallbacks
        self._on_stored(len(batch.rows))


def _result_row(run: int, record: TaskRecord) -> tuple[object, ...]:
    verdict = str(record.verdict)
    attempts = _encode(record.attempts)
    task = with_checksum(_encode(record.task), rest_of_result(record.id, verdict, record.reason, attempts))
    # sqlite3 binds a bytearray at once, but looks for an adapter for each `bytes`.
    return run, record.position, record.id, verdict, record.reason, bytearray(task), bytearray(attempts)


def use_fallbacks(database: Database, number: int) -> None:
    """Makes its fallback the result of each task of a dead run that has none."""
    with database.transaction() as connection:
        connection.execute("UPDATE OR IGNORE results SET run = ? WHERE run = ?", (number, -number))
        connection.execute("DELETE FROM results WHERE run = ?", [-number])


NOT_BEGUN = "it has not begun"  # the stop reason of a server's run that waits for its first job; stored and compared
_OF_REQUEST = "tasks, extent, slots, request, matrix, is_probe"


def _run_row(
    database: Database, request: RunRequest, matrix: Matrix, slots: int, started: float | None = None
) -> tuple[object, ...]:
    """Returns the values of the column `started` or `resumed`, and of those in _OF_REQUEST."""
    source = request.source
    if source.path and not source.is_uploaded:  # relative, so that a project can be moved with its store
        folder = os.fsencode(os.path.realpath(database.folder))
        request = replace(request, source=replace(source, path=os.path.relpath(source.path, folder)))
    return (
        started or time.time(),
        len(matrix.positions()),
        matrix.extent,
        slots,
        pack(request),
        pack(matrix),
        request.is_probe,
    )


def open_new(
    database: Database, request: RunRequest, matrix: Matrix, slots: int, scratch_root: str, started: float | None = None
) -> tuple[int, RunLock]:
    """Adds a run, and returns its number and its lock, which is taken before any reader can see the run."""
    row = _run_row(database, request, matrix, slots, started)
    with database.transaction() as connection:
        insert = f"INSERT INTO runs (started, {_OF_REQUEST}) VALUES (?, ?, ?, ?, ?, ?, ?)"
        number = connection.execute(insert, row).lastrowid or 0
        return number, RunLock(database.folder, number, scratch_root)


def open_uploaded(
    database: Database,
    number: int,
    request: RunRequest,
    matrix: Matrix,
    digests: Iterable[str],
    started: float | None = None,
) -> None:
    """Adds a server's run as one that awaits its resume, and keeps its files. An existing run keeps its results."""
    row = _run_row(database, request, matrix, 0, started)
    with database.transaction() as connection:
        insert = f"INSERT OR IGNORE INTO runs (number, started, {_OF_REQUEST}) VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
        connection.execute(insert, (number, *row))
        update = "UPDATE runs SET ended = ifnull(ended, ifnull(resumed, started)), stop_reason = ? WHERE number = ?"
        connection.execute(update, (NOT_BEGUN, number))
        for_each_row(connection, "INSERT OR IGNORE INTO uses {}", [(number, digest) for digest in digests])


def forget_code(database: Database, number: int) -> None:
    """Records that a run's code has changed while it went on, so that no other run counts as having had the same."""
    with database.transaction() as connection:
        for (packed,) in connection.execute("SELECT request FROM runs WHERE number = ?", [number]).fetchall():
            request = msgpack.decode(zlib.decompress(packed), type=RunRequest)
            request.revision.code = ""
            connection.execute(
                "UPDATE runs SET request = ?, is_in_history = 0 WHERE number = ?", (pack(request), number)
            )


def close_idle(database: Database, number: int, reason: str) -> None:
    """Ends a server's run while no job is coordinating it."""
    with database.transaction() as connection:
        update = "UPDATE runs SET ended = ifnull(ended, ?), stop_reason = ? WHERE number = ?"
        connection.execute(update, (time.time(), reason, number))


def open_again(
    database: Database,
    number: int,
    request: RunRequest,
    matrix: Matrix,
    slots: int,
    seconds: float,
    moves: list[tuple[int, int | None]],
) -> None:
    """Reopens a run to resume it. `moves` pairs a result's old position with its new one, or with None to drop it."""
    row = _run_row(database, request, matrix, slots)
    with database.transaction() as connection:
        dropped = [(old,) for old, new in moves if new is None]
        for_each_row(connection, f"DELETE FROM results WHERE run = {number} AND position IN ({{}})", dropped)
        # By way of negative positions, since a new one may be another result's old one.
        moved = ((-1 - new, number, old) for old, new in moves if new is not None)
        connection.executemany("UPDATE results SET position = ? WHERE run = ? AND position = ?", moved)
        connection.execute("UPDATE results SET position = -1 - position WHERE run = ? AND position < 0", [number])
        connection.execute(
            """UPDATE runs SET resumed = ?, tasks = ?, extent = ?, slots = ?, request = ?, matrix = ?, is_probe = ?,
            earlier_seconds = ?, ended = NULL, stop_reason = '', warnings = NULL, is_in_history = 0 WHERE number = ?""",
            (*row, seconds, number),
        )
