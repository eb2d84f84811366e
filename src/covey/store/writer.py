"""Writes a run's results to the store."""

import threading
from collections.abc import Callable, Container

from msgspec import Struct, msgpack

from covey.model.attempt import Contents
from covey.model.errors import RunError
from covey.model.result import TaskRecord
from covey.store.cache import CacheChange, update_cache
from covey.store.database import Database, for_each_row, rest_of_result, with_checksum
from covey.store.history import update_history

_COMMIT_INTERVAL = 0.25
_MAX_BATCH_BYTES = 32 << 20
_ROW_BYTES = 2000
_REPAIR_IF_DAMAGED = "ON CONFLICT (digest) DO UPDATE SET data = excluded.data WHERE data != excluded.data"


class _PendingWrites(Struct):
    """What the next transaction will write, with an estimate of its size in bytes."""

    records: list[TaskRecord] = []
    contents: Contents = {}
    cache: list[CacheChange] = []
    size: int = 0


class RunWriter:
    """A writer that commits one run's results in batches from a thread, so that the disk holds up no task."""

    def __init__(
        self, database: Database, number: int, in_history: Container[str], on_stored: Callable[[int], object]
    ) -> None:
        self._on_stored = on_stored  # gets the number of results in each committed batch
        self._database = database
        self.number = number
        self._in_history = in_history
        self.failure: RunError | None = None
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._batch = _PendingWrites()
        self._closing = False
        self._thread = threading.Thread(target=self._write_batches, name="covey-store", daemon=True)
        self._thread.start()

    def add(self, record: TaskRecord, contents: Contents | None, cache: CacheChange | None) -> None:
        """Queues a result, and waits only if the disk is far behind."""
        with self._lock:
            batch = self._batch
            batch.records.append(record)
            batch.size += _ROW_BYTES
            if cache:
                batch.cache.append(cache)
            if contents:
                batch.contents |= contents
                batch.size += sum(map(len, contents.values()))
            if batch.size > _MAX_BATCH_BYTES:
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._batch is not batch or self.failure)

    def add_fallback(self, record: TaskRecord) -> None:
        """Stores at once the result that a task gets if covey dies while it runs, under the negated run number."""
        row = (-self.number, *_result_row(record, msgpack.encode))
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
                if batch.records:
                    self._write(batch)
            except Exception as error:
                with self._lock:
                    self.failure = error if isinstance(error, RunError) else RunError(f"cannot store: {error!r}")
                    self._changed.notify_all()
                return

    def _write(self, batch: _PendingWrites, ending: tuple[object, ...] = ()) -> None:
        number = self.number
        encode = msgpack.Encoder().encode
        rows = []
        digests = set()
        for record in batch.records:
            rows.append((number, *_result_row(record, encode)))
            for attempt in record.attempts:
                digests.update(attempt.digests())
        with self._database.transaction() as connection:
            for_each_row(connection, "INSERT INTO contents {} " + _REPAIR_IF_DAMAGED, list(batch.contents.items()))
            for_each_row(connection, "INSERT OR IGNORE INTO uses {}", [(number, digest) for digest in digests])
            for_each_row(connection, "INSERT OR REPLACE INTO results {}", rows)
            update_history(connection, number, batch.records, self._in_history)
            update_cache(connection, batch.cache)
            if ending:
                update = """UPDATE runs SET ended = ifnull(resumed, started) + ?,
                    stop_reason = ?, warnings = ?, slots = ? WHERE number = ?"""
                connection.execute(update, (*ending, number))
                connection.execute("DELETE FROM results WHERE run = ?", [-number])  # its fallbacks
        self._on_stored(len(rows))


def _result_row(record: TaskRecord, encode: Callable[[object], bytes]) -> tuple[object, ...]:
    verdict = str(record.verdict)
    attempts = encode(record.attempts)
    task = with_checksum(encode(record.task), rest_of_result(record.id, verdict, record.reason, attempts))
    return record.position, record.id, verdict, record.reason, task, attempts


def use_fallbacks(database: Database, number: int) -> None:
    """Makes its fallback the result of each task of a dead run that has none."""
    with database.transaction() as connection:
        connection.execute("UPDATE OR IGNORE results SET run = ? WHERE run = ?", (number, -number))
        connection.execute("DELETE FROM results WHERE run = ?", [-number])
