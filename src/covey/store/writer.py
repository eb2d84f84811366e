"""Records one run. Results go to disk in batches, from a thread, so that the disk holds up no task."""

import threading
import time
import zlib

from msgspec import msgpack

from covey.model.attempt import Contents
from covey.model.errors import RunError
from covey.model.matrix import Matrix
from covey.model.result import Record
from covey.store.database import Database
from covey.store.liveness import LifeSign

COMMIT_EVERY = 0.25
_MOST_WAITING = 32 << 20
_ROW_BYTES = 2000
_ROWS_AT_ONCE = 100


class RunWriter:
    def __init__(self, database: Database, matrix: Matrix, selection: bytes, slots: int) -> None:
        self._database = database
        packed = zlib.compress(msgpack.encode(matrix), 1)
        with database.transaction() as connection:
            cursor = connection.execute(
                "INSERT INTO runs (started, tasks, slots, selection, matrix) VALUES (?, ?, ?, ?, ?)",
                (time.time(), len(matrix.positions()), slots, selection, packed),
            )
            self.number = cursor.lastrowid or 0
            self._life = LifeSign(database.folder, self.number)
        self.failure: RunError | None = None
        self._changed = threading.Condition()
        self._records: list[Record] = []
        self._contents: Contents = {}
        self._waiting = 0
        self._closing = False
        self._thread = threading.Thread(target=self._write_batches, name="covey-store", daemon=True)
        self._thread.start()

    def add(self, record: Record, contents: Contents) -> None:
        """Waits if the disk is far behind."""
        with self._changed:
            self._records.append(record)
            self._waiting += _ROW_BYTES
            if contents:
                self._contents |= contents
                self._waiting += sum(map(len, contents.values()))
            if self._waiting > _MOST_WAITING:
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._waiting <= _MOST_WAITING or self.failure)

    def close(self, stop_reason: str, warnings: list[str]) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        self._thread.join()
        try:
            if self.failure:
                raise self.failure
            self._write(self._records, self._contents, (time.time(), stop_reason, msgpack.encode(warnings)))
        finally:
            self._life.end()

    def _write_batches(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closing or self._waiting > _MOST_WAITING, COMMIT_EVERY)
                if self._closing:
                    return
                records, contents = self._records, self._contents
                self._records, self._contents, self._waiting = [], {}, 0
                self._changed.notify_all()
            try:
                if records:
                    self._write(records, contents)
            except Exception as error:
                with self._changed:
                    self.failure = error if isinstance(error, RunError) else RunError(f"cannot store: {error!r}")
                    self._changed.notify_all()
                return

    def _write(self, records: list[Record], contents: Contents, ending: tuple[object, ...] = ()) -> None:
        encode = msgpack.Encoder().encode
        with self._database.transaction() as connection:
            connection.executemany("INSERT OR IGNORE INTO contents VALUES (?, ?)", contents.items())
            # Many rows in a statement, since each statement hands the interpreter's lock over and back.
            for first in range(0, len(records), _ROWS_AT_ONCE):
                chunk, values = records[first : first + _ROWS_AT_ONCE], list[object]()
                for r in chunk:
                    seconds = r.attempts[-1].seconds if r.attempts else 0
                    values += (self.number, r.position, r.id, r.verdict.value, r.reason, seconds)
                    values += (encode(r.command), encode(r.attempts))
                connection.execute("INSERT INTO results VALUES " + ",".join(["(?,?,?,?,?,?,?,?)"] * len(chunk)), values)
            if ending:
                connection.execute(
                    "UPDATE runs SET ended = ?, stop_reason = ?, warnings = ? WHERE number = ?", (*ending, self.number)
                )
