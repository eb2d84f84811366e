"""The store's tables, and a connection to them that reports each failure as a message for the user.

To change a table, add a step to STEPS, and a store of the new format to tests/stores. A released step never changes.
"""

import contextlib
import errno
import itertools
import os
import sqlite3
import struct
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from msgspec import MsgspecError, convert

from covey.files.blobs import DamagedStore, read_blob, verify_content
from covey.model.errors import DISK_FULL, InputError, RunError
from covey.model.text import to_bytes

STEPS: list[list[str]] = [
    [
        """CREATE TABLE runs (
            number INTEGER PRIMARY KEY AUTOINCREMENT,
            started REAL NOT NULL,
            resumed REAL,                -- when its latest stretch began, if that is not its first
            earlier_seconds REAL NOT NULL DEFAULT 0,
            ended REAL,                  -- NULL while it runs, and after its death
            stop_reason TEXT NOT NULL DEFAULT '',
            tasks INTEGER NOT NULL,      -- without children
            extent INTEGER NOT NULL,     -- the first position of a child
            slots INTEGER NOT NULL,
            warnings BLOB,               -- MessagePack
            request BLOB NOT NULL,       -- MessagePack in zlib
            matrix BLOB NOT NULL         -- MessagePack in zlib: every selected task, started or not
        )""",
        """CREATE TABLE results (
            run INTEGER NOT NULL,
            position INTEGER NOT NULL,
            id TEXT NOT NULL,
            verdict TEXT NOT NULL,
            reason TEXT NOT NULL,
            task BLOB NOT NULL,          -- MessagePack
            attempts BLOB NOT NULL,      -- MessagePack
            PRIMARY KEY (run, position)
        )""",
        "CREATE INDEX results_by_id ON results (run, id)",
        "CREATE TABLE contents (digest TEXT PRIMARY KEY, data BLOB NOT NULL)",
        """CREATE TABLE uses (
            owner NOT NULL,              -- a run's number, or a cache key
            digest TEXT NOT NULL,        -- in `contents`, or a file
            PRIMARY KEY (owner, digest)
        ) WITHOUT ROWID""",
        """CREATE TABLE history (        -- only tasks that were slow or red when they last ran
            id TEXT PRIMARY KEY,
            run INTEGER NOT NULL,
            red INTEGER NOT NULL,
            seconds REAL NOT NULL
        ) WITHOUT ROWID""",
        "CREATE INDEX history_by_urgency ON history (red, seconds)",
        """CREATE TABLE cache (
            key TEXT PRIMARY KEY,
            id TEXT NOT NULL,
            used REAL NOT NULL,
            size INTEGER NOT NULL,
            attempt BLOB NOT NULL,       -- MessagePack
            parts BLOB NOT NULL          -- MessagePack: what the key was made of
        )""",
        "CREATE INDEX cache_by_id ON cache (id)",
    ],
    [
        "ALTER TABLE runs ADD is_probe INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE runs ADD is_in_history INTEGER NOT NULL DEFAULT 0",
        """CREATE TABLE past_runs (      -- see history.py
            run INTEGER PRIMARY KEY,
            size INTEGER NOT NULL,       -- the bytes of its rows
            facts BLOB NOT NULL          -- MessagePack
        )""",
        "CREATE TABLE past_ids (number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE)",
        """CREATE TABLE past_results (
            block INTEGER NOT NULL,
            run INTEGER NOT NULL,
            counts BLOB NOT NULL,        -- zlib
            details BLOB NOT NULL,       -- MessagePack in zlib
            PRIMARY KEY (block, run)
        )""",
        "CREATE INDEX past_results_by_run ON past_results (run)",
    ],
]


class Schema(NamedTuple):
    """A kind of database file. Each step is the statements that lead from one format to the next."""

    file_name: str
    application_id: int
    steps: list[list[str]]


WORK_FOLDER = "work"
CHECKPOINTS_FOLDER = "checkpoints"  # has a folder for each run
LOGS_FOLDER = "logs"  # has N.log, the last events of the scheduler of a run that broke
FILE_NAME = "store.sqlite"
STORE = Schema(FILE_NAME, int.from_bytes(b"covy"), STEPS)
LOCK_TIMEOUT = 20.0
_MAX_ROWS_PER_STATEMENT = 1000
_PAGES_PER_VACUUM = 4096

UNDECODABLE = (MsgspecError, zlib.error, ValueError, TypeError, OverflowError, RecursionError)
"""What decoding a damaged value may raise."""
_FAILURES = (sqlite3.DatabaseError, OSError, UnicodeDecodeError)  # the last if SQLite's message quotes damaged text
_DAMAGE_CODES = ("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_CONSTRAINT", "SQLITE_MISMATCH", "SQLITE_TOOBIG")
_DAMAGE_MESSAGES = ("no such table", "no such column", "has no column", "Could not decode", "unsupported file format")

T = TypeVar("T")


class DiskFull(RunError):
    """The store's disk has no free space."""


def lasting_folders(shared: bool, work: bool) -> list[str]:
    """Returns the names of the folders that `covey clean` removes for these flags."""
    return [name for name, is_asked in {"shared": shared, WORK_FOLDER: work}.items() if is_asked]


def damaged(place: str, file_name: str = FILE_NAME) -> DamagedStore:
    fix = "move it away, or choose another folder with --state"
    return DamagedStore(f"cannot use the store in {place}: {file_name} is damaged; {fix}")


class Database:
    """A thread-safe connection to a store, or to a server's catalogue. Opening it migrates the file.

    It keeps SQLite's rollback journal, since WAL does not work on a network filesystem. A reader then blocks writers,
    so every query must fetch a bounded number of rows.
    """

    def __init__(self, folder: str, create: bool = False, schema: Schema = STORE) -> None:
        self.folder = os.path.abspath(folder)
        self.label = folder  # as the user wrote it, for messages
        path = self.path = os.path.join(self.folder, schema.file_name)
        self._lock = threading.Lock()
        self._is_open = False
        self._is_copy = False
        with self.explained():
            if create:
                _make_folder(self.folder)
            else:
                _check_exists(path, folder)
            self._connection = sqlite3.connect(
                path, timeout=LOCK_TIMEOUT, isolation_level=None, check_same_thread=False
            )
            weakref.finalize(self, self._connection.close)
            if self._read_format(schema) < len(schema.steps):
                if not create:
                    self.copy_if_read_only()
                self._migrate(schema)
        self._is_open = True

    @property
    def is_read_only(self) -> bool:
        return not (os.access(self.path, os.W_OK) and os.access(self.folder, os.W_OK))

    def copy_if_read_only(self) -> None:
        """Goes on with a temporary copy of a file that may not be written, so that a reader can bring it up to date."""
        with self._lock, self.explained():
            if self.is_read_only and not self._is_copy:
                copy = sqlite3.connect("", isolation_level=None, check_same_thread=False)
                weakref.finalize(self, copy.close)
                self._connection.backup(copy)
                self._connection = copy
                self._is_copy = True

    def _read_format(self, schema: Schema) -> int:
        """Returns the number of steps that the file has had, or raises RunError if this covey cannot use it."""
        query = "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        application, version, tables = self._connection.execute(query).fetchone()
        if version > len(schema.steps):
            raise RunError(
                f"the store in {self.label} has format {version}, from a newer covey, and this one reads up to "
                f"{len(schema.steps)}; upgrade covey, or choose another folder with --state"
            )
        if tables and application != schema.application_id:
            raise RunError(f"the database in {self.label} is not covey's; choose another folder with --state")
        return int(version)

    def _migrate(self, schema: Schema) -> None:
        """Applies the missing steps in one transaction, so that the file is never between two formats."""
        self.query("PRAGMA auto_vacuum = INCREMENTAL")
        with self.transaction() as connection:
            for step in schema.steps[self._read_format(schema) :]:  # another process may have been first
                for statement in step:
                    connection.execute(statement)
            connection.execute(f"PRAGMA application_id = {schema.application_id}")
            connection.execute(f"PRAGMA user_version = {len(schema.steps)}")

    def query(self, sql: str, parameters: Sequence[object] | dict[str, object] = ()) -> list[Any]:
        try:
            with self._lock:
                return self._connection.execute(sql, parameters).fetchall()
        except _FAILURES as error:
            raise self._explain(error) from None

    def rows(self, kind: type[T], sql: str, parameters: Sequence[object] = ()) -> T:
        """Returns the rows as `kind`, a list of tuples. SQLite itself hands out a damaged value of any type."""
        found = self.query(sql, parameters)
        try:
            return convert(found, kind, builtin_types=(bytes,))
        except UNDECODABLE:
            raise self.damaged() from None

    def damaged(self) -> DamagedStore:
        return damaged(self.label, os.path.basename(self.path))

    @contextlib.contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self.explained(), self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            yield self._connection

    def delete(self, step: Callable[[sqlite3.Connection], T]) -> T:
        """Runs a transaction that only deletes, even if the disk has no space for its journal."""

        def attempt() -> T:
            with self.transaction() as connection:
                return step(connection)

        return self._retry_on_full_disk(attempt)

    def vacuum(self) -> None:
        """Gives free pages back to the filesystem, in steps that each free space for the journal of the next."""

        def step() -> None:
            with self._lock, self.explained():
                self._connection.executescript(f"PRAGMA incremental_vacuum({_PAGES_PER_VACUUM})")

        ((free_pages,),) = self.query("PRAGMA freelist_count")
        for _ in range(0, min(free_pages, os.path.getsize(self.path) // 512), _PAGES_PER_VACUUM):
            self._retry_on_full_disk(step)

    def _retry_on_full_disk(self, step: Callable[[], T]) -> T:
        """Runs `step`. Its last try has the journal in memory, where a crash amid the commit would damage the store."""
        try:
            return step()
        except DiskFull:
            if self.query("PRAGMA journal_mode") != [("delete",)]:
                raise
        for setting in ("secure_delete = OFF", "temp_store = MEMORY"):  # both would need space on the disk
            self.query(f"PRAGMA {setting}")
        with contextlib.suppress(DiskFull):
            return step()
        self.query("PRAGMA journal_mode = MEMORY")
        try:
            return step()
        finally:
            self.query("PRAGMA journal_mode = DELETE")

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        """Turns an error of SQLite or the system inside the block into a RunError that names the fix."""
        try:
            yield
        except _FAILURES as error:
            raise self._explain(error) from None

    def _explain(self, error: Exception) -> RunError:
        code = getattr(error, "sqlite_errorname", "")
        number = getattr(error, "errno", None)
        prefix = f"cannot use the store in {self.label}"
        if self._is_open and not os.path.exists(self.path):
            fix = "choose a folder out of their way with --state"
            return RunError(f"{prefix}: it was removed while in use, perhaps by a task; {fix}")
        is_unreadable = isinstance(error, UnicodeDecodeError) or any(text in str(error) for text in _DAMAGE_MESSAGES)
        if code.startswith(_DAMAGE_CODES) or is_unreadable:
            return self.damaged()
        if code == "SQLITE_FULL" or number in (errno.ENOSPC, errno.EDQUOT) or self._disk_is_full():
            return DiskFull(f"{prefix}: {DISK_FULL}")
        if "BUSY" in code or "LOCK" in code or number in (errno.ENOLCK, errno.ENOTSUP, errno.ENOSYS):
            fix = "choose a local folder with --state"
            return RunError(f"{prefix}: it stays locked, or its filesystem has no locks; {fix}")
        return RunError(f"{prefix}: {getattr(error, 'strerror', None) or error}; choose another folder with --state")

    def _disk_is_full(self) -> bool:
        with contextlib.suppress(OSError):
            volume = os.statvfs(self.folder)
            return volume.f_blocks > 0 and volume.f_bavail == 0
        return False


def read_content(database: Database, digest: str) -> bytes:
    """Returns an output or a kept file, once it is found to match its hash."""
    if rows := database.rows(list[tuple[bytes]], "SELECT data FROM contents WHERE digest = ?", [digest]):
        return verify_content(rows[0][0], digest, database.label)
    return read_blob(to_bytes(database.folder), digest)


def _check_exists(path: str, label: str) -> None:
    try:
        os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        fix = "start one with `covey run`, or say where with --state or --on"
        raise InputError(f"there is no run in {label}; {fix}") from None


def _make_folder(folder: str) -> None:
    os.makedirs(folder, exist_ok=True)
    if not os.listdir(folder):  # in a folder with the user's files, this would hide them from git
        with open(os.path.join(folder, ".gitignore"), "w") as file:
            file.write("*\n")


def for_each_row(connection: sqlite3.Connection, sql: str, rows: Sequence[Sequence[object]]) -> None:
    """Runs `sql` with `{}` replaced by many rows at a time, since each statement releases and retakes the GIL."""
    if not rows:
        return
    chunk_size = min(_MAX_ROWS_PER_STATEMENT, connection.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER) // len(rows[0]))
    for first in range(0, len(rows), chunk_size):
        chunk = rows[first : first + chunk_size]
        marks = ",".join(["(" + ",".join("?" * len(chunk[0])) + ")"] * len(chunk))
        connection.execute(sql.format(f"VALUES {marks}"), [*itertools.chain.from_iterable(chunk)])


_MAP16 = b"\xde"  # MessagePack's mark of a map whose length takes two bytes
_CHECKSUM_KEY = b"\xa3crc\xce"  # the key `crc`, and the mark of a 32-bit number
_HEAD = struct.Struct(">cH5sI")  # the mark, the number of entries, that key and the checksum


def with_checksum(encoded: bytes, rest_of_row: bytes = b"") -> bytes:
    """Adds the checksum of an encoded map and of the rest of its row to the map. Returns any other value as it is."""
    if encoded[0] & 0xF0 == 0x80:
        count = encoded[0] & 0x0F
        entries = encoded[1:]
    elif encoded.startswith(_MAP16):
        count = int.from_bytes(encoded[1:3])
        entries = encoded[3:]
    else:
        return encoded
    return _HEAD.pack(_MAP16, count + 1, _CHECKSUM_KEY, zlib.crc32(entries, zlib.crc32(rest_of_row))) + entries


def without_checksum(stored: bytes, rest_of_row: bytes = b"") -> bytes:
    """Undoes `with_checksum`. Raises ValueError if the checksum does not match."""
    if not stored.startswith(_CHECKSUM_KEY, 3) or not stored.startswith(_MAP16):
        return stored
    entries = stored[_HEAD.size :]
    if zlib.crc32(entries, zlib.crc32(rest_of_row)).to_bytes(4) != stored[_HEAD.size - 4 : _HEAD.size]:
        raise ValueError("the checksum does not hold")
    return _MAP16 + (int.from_bytes(stored[1:3]) - 1).to_bytes(2) + entries


def rest_of_result(id: str, verdict: str, reason: str, attempts: bytes) -> bytes:
    """Returns what the checksum in a result's task also covers. That omits the position, which a resume moves."""
    return f"{id}\0{verdict}\0{reason}\0".encode() + attempts


def results_by(key: Literal["position", "id"]) -> str:
    """Returns the table `results` as a subquery that is searched by the run and this column.

    A damaged index can lead to another task's row, whose checksum holds. That row is left out here, and so is missed.
    """
    other = "id" if key == "position" else "position"
    return f"""(SELECT entry.run AS run, entry.{key} AS {key},
        found.{other} AS {other}, found.verdict AS verdict, found.reason AS reason,
        found.task AS task, found.attempts AS attempts
        FROM results AS entry CROSS JOIN results AS found
        ON found.rowid = entry.rowid AND +found.run = +entry.run AND +found.{key} = +entry.{key})"""
