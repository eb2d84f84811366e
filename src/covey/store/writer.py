"""Records one run. Results go to disk in batches, from a thread, so that the disk holds up no task."""

import sqlite3
import threading
from collections.abc import Callable, Container, Sequence

from msgspec import Struct, msgpack

from covey.model.attempt import Contents
from covey.model.errors import RunError
from covey.model.result import TaskRecord
from covey.store.cache import CacheChange, update_cache
from covey.store.database import Database, for_each_row, rest_of_result, with_checksum
from covey.store.history import update_history

COMMIT_EVERY = 0.25
_MAX_WAITING = 32 << 20
_ROW_BYTES = 2000
_ADD_CONTENTS = (
    "INSERT INTO contents {} ON CONFLICT (digest) DO UPDATE SET data = excluded.data WHERE data != excluded.data"
)
"""A content that is there already is replaced if it has been damaged."""


class _Batch(Struct):
    records: list[TaskRecord] = []
    contents: Contents = {}
    cache: list[CacheChange] = []
    size: int = 0


class RunWriter:
    def __init__(
        self, database: Database, number: int, in_history: Container[str], on_stored: Callable[[int], object]
    ) -> None:
        self._on_stored = on_stored
        self._database = database
        self.number = number
        self._in_history = in_history
        self.failure: RunError | None = None
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._batch = _Batch()
        self._closing = False
        self._thread = threading.Thread(target=self._write_batches, name="covey-store", daemon=True)
        self._thread.start()

    def add(self, record: TaskRecord, contents: Contents | None, cache: CacheChange | None) -> None:
        """Waits if the disk is far behind."""
        with self._lock:
            batch = self._batch
            batch.records.append(record)
            batch.size += _ROW_BYTES
            if cache:
                batch.cache.append(cache)
            if contents:
                batch.contents |= contents
                batch.size += sum(map(len, contents.values()))
            if batch.size > _MAX_WAITING:
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._batch is not batch or self.failure)

    def add_fallback(self, record: TaskRecord) -> None:
        add_fallback(self._database, self.number, _row(record, msgpack.encode))

    def close(self, stop_reason: str, warnings: list[str], slots: int, seconds: float) -> None:
        """`seconds` is how long this stretch of the run took, which the wall clock cannot be trusted to tell."""
        with self._lock:
            self._closing = True
            self._changed.notify_all()
        self._thread.join()
        if self.failure:
            raise self.failure
        self._write(self._batch, (seconds, stop_reason, msgpack.encode(warnings), slots))

    def _write_batches(self) -> None:
        while True:
            with self._lock:
                self._changed.wait_for(lambda: self._closing or self._batch.size > _MAX_WAITING, COMMIT_EVERY)
                if self._closing:
                    return
                batch = self._batch
                self._batch = _Batch()
                self._changed.notify_all()
            try:
                if batch.records:
                    self._write(batch)
            except Exception as error:
                with self._lock:
                    self.failure = error if isinstance(error, RunError) else RunError(f"cannot store: {error!r}")
                    self._changed.notify_all()
                return

    def _write(self, batch: _Batch, ending: tuple[object, ...] = ()) -> None:
        number = self.number
        encode = msgpack.Encoder().encode
        rows = []
        digests = set()
        for r in batch.records:
            rows.append((number, *_row(r, encode)))
            for attempt in r.attempts:
                digests.update(attempt.digests())
        with self._database.transaction() as connection:
            for_each_row(connection, _ADD_CONTENTS, list(batch.contents.items()))
            for_each_row(connection, "INSERT OR IGNORE INTO uses {}", [(number, digest) for digest in digests])
            for_each_row(connection, "INSERT OR REPLACE INTO results {}", rows)
            update_history(connection, number, batch.records, self._in_history)
            update_cache(connection, batch.cache)
            if ending:
                update = """UPDATE runs SET ended = ifnull(resumed, started) + ?,
                    stop_reason = ?, warnings = ?, slots = ? WHERE number = ?"""
                connection.execute(update, (*ending, number))
                drop_fallbacks(connection, number)
        self._on_stored(len(rows))


def _row(r: TaskRecord, encode: Callable[[object], bytes]) -> tuple[object, ...]:
    verdict = str(r.verdict)
    attempts = encode(r.attempts)
    task = with_checksum(encode(r.task), rest_of_result(r.id, verdict, r.reason, attempts))
    return r.position, r.id, verdict, r.reason, task, attempts


def add_fallback(database: Database, number: int, row: Sequence[object]) -> None:
    """Returns once it is on the disk. `row` lacks the run."""
    with database.transaction() as connection:
        for_each_row(connection, "INSERT OR REPLACE INTO results {}", [(-number, *row)])


def use_fallbacks(database: Database, number: int) -> None:
    """For the tasks that have no result."""
    with database.transaction() as connection:
        connection.execute("UPDATE OR IGNORE results SET run = ? WHERE run = ?", (number, -number))
        drop_fallbacks(connection, number)


def drop_fallbacks(connection: sqlite3.Connection, number: int) -> None:
    connection.execute("DELETE FROM results WHERE run = ?", [-number])


def sweep_fallbacks(connection: sqlite3.Connection) -> None:
    connection.execute("DELETE FROM results WHERE run < 0 AND -run NOT IN (SELECT number FROM runs)")
