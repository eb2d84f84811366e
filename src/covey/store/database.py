"""A connection to a store, whose failures come as messages."""

import contextlib
import errno
import itertools
import os
import sqlite3
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from msgspec import MsgspecError, convert

from covey.files.blobs import DamagedStore
from covey.model.errors import DISK_FULL, InputError, RunError
from covey.store.schema import STORE, Layout, bring_up_to_date

FILE_NAME = STORE.file_name
LOCK_WAIT = 20.0
_ROWS_AT_ONCE = 1000
_PAGES_AT_ONCE = 4096

UNDECODABLE = (MsgspecError, zlib.error, ValueError, TypeError, OverflowError, RecursionError)
"""What decoding a damaged value may raise."""
_FAILURES = (sqlite3.DatabaseError, OSError, UnicodeDecodeError)
"""The last is for a message of SQLite's that quotes damaged text."""
_OF_DAMAGE = ("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_CONSTRAINT", "SQLITE_MISMATCH", "SQLITE_TOOBIG")
_SIGNS_OF_DAMAGE = ("no such table", "no such column", "has no column", "Could not decode", "unsupported file format")

T = TypeVar("T")


class DiskFull(RunError):
    """The store's disk has no room."""


def damaged(place: str, file_name: str = FILE_NAME) -> DamagedStore:
    fix = "move it away, or choose another folder with --state"
    return DamagedStore(f"cannot use the store in {place}: {file_name} is damaged; {fix}")


class Database:
    """It keeps SQLite's rollback journal, since WAL does not work on a network filesystem.

    A reader there holds up writers, so every query fetches a bounded page and lets go.
    """

    def __init__(self, folder: str, create: bool = False, layout: Layout = STORE) -> None:
        self.folder = os.path.abspath(folder)
        self.label = folder
        path = self.path = os.path.join(self.folder, layout.file_name)
        self._turn = threading.Lock()
        self._is_open = False
        with self.explained():
            if create:
                _make_folder(self.folder)
            else:
                _check_exists(path, folder)
            self._connection = sqlite3.connect(path, timeout=LOCK_WAIT, isolation_level=None, check_same_thread=False)
            weakref.finalize(self, self._connection.close)
            bring_up_to_date(self._connection, folder, layout)
        self._is_open = True

    def query(self, sql: str, parameters: Sequence[object] | dict[str, object] = ()) -> list[Any]:
        try:
            with self._turn:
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
        with self._turn, self.explained(), self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            yield self._connection

    def remove(self, step: Callable[[sqlite3.Connection], T]) -> T:
        """Runs a transaction that only deletes, even if the disk has no room for its journal."""

        def attempt() -> T:
            with self.transaction() as connection:
                return step(connection)

        return self._even_on_a_full_disk(attempt)

    def give_space_back(self) -> None:
        """It goes in steps, so that each makes room for the journal of the next."""

        def step() -> None:
            with self._turn, self.explained():
                self._connection.executescript(f"PRAGMA incremental_vacuum({_PAGES_AT_ONCE})")

        ((free_pages,),) = self.query("PRAGMA freelist_count")
        for _ in range(0, min(free_pages, os.path.getsize(self.path) // 512), _PAGES_AT_ONCE):
            self._even_on_a_full_disk(step)

    def _even_on_a_full_disk(self, step: Callable[[], T]) -> T:
        """A journal in memory is the last resort, since a crash amid the commit would then damage the store."""
        try:
            return step()
        except DiskFull:
            if self.query("PRAGMA journal_mode") != [("delete",)]:
                raise
        for setting in ("secure_delete = OFF", "temp_store = MEMORY"):  # both would need room on the disk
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
        try:
            yield
        except _FAILURES as error:
            raise self._explain(error) from None

    def _explain(self, error: Exception) -> RunError:
        code = getattr(error, "sqlite_errorname", "")
        number = getattr(error, "errno", None)
        lead = f"cannot use the store in {self.label}"
        if self._is_open and not os.path.exists(self.path):
            fix = "choose a folder out of their way with --state"
            return RunError(f"{lead}: it was removed while in use, perhaps by a task; {fix}")
        is_unreadable = isinstance(error, UnicodeDecodeError) or any(sign in str(error) for sign in _SIGNS_OF_DAMAGE)
        if code.startswith(_OF_DAMAGE) or is_unreadable:
            return self.damaged()
        if code == "SQLITE_FULL" or number in (errno.ENOSPC, errno.EDQUOT) or self._disk_is_full():
            return DiskFull(f"{lead}: {DISK_FULL}")
        if "BUSY" in code or "LOCK" in code or number in (errno.ENOLCK, errno.ENOTSUP, errno.ENOSYS):
            fix = "choose a local folder with --state"
            return RunError(f"{lead}: it stays locked, or its filesystem has no locks; {fix}")
        return RunError(f"{lead}: {getattr(error, 'strerror', None) or error}; choose another folder with --state")

    def _disk_is_full(self) -> bool:
        with contextlib.suppress(OSError):
            volume = os.statvfs(self.folder)
            return volume.f_blocks > 0 and volume.f_bavail == 0
        return False


def _check_exists(path: str, label: str) -> None:
    try:
        os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(
            f"there is no run in {label}; start one with `covey run`, or say where with --state or --on"
        ) from None


def _make_folder(folder: str) -> None:
    os.makedirs(folder, exist_ok=True)
    if not os.listdir(folder):  # in a folder with the user's files, this would hide them from git
        with open(os.path.join(folder, ".gitignore"), "w") as file:
            file.write("*\n")


def for_each_row(connection: sqlite3.Connection, sql: str, rows: Sequence[Sequence[object]]) -> None:
    """`{}` in the statement stands for many rows, since each statement hands the interpreter's lock over and back."""
    if not rows:
        return
    most = min(_ROWS_AT_ONCE, connection.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER) // len(rows[0]))
    for first in range(0, len(rows), most):
        chunk = rows[first : first + most]
        marks = ",".join(["(" + ",".join("?" * len(chunk[0])) + ")"] * len(chunk))
        connection.execute(sql.format(f"VALUES {marks}"), [*itertools.chain.from_iterable(chunk)])


_LONG_MAP = b"\xde"
_KEY = b"\xa3crc\xce"
"""The key `crc`, and the mark of a 32-bit number."""
_FIRST_ENTRY = 3 + len(_KEY) + 4


def with_checksum(encoded: bytes, rest_of_row: bytes = b"") -> bytes:
    """Adds the checksum of a map and of the rest of its row to the map. Any other value is returned as it is."""
    if encoded[0] & 0xF0 == 0x80:
        count = encoded[0] & 0x0F
        entries = encoded[1:]
    elif encoded.startswith(_LONG_MAP):
        count = int.from_bytes(encoded[1:3])
        entries = encoded[3:]
    else:
        return encoded
    checksum = zlib.crc32(entries, zlib.crc32(rest_of_row))
    return b"".join((_LONG_MAP, (count + 1).to_bytes(2), _KEY, checksum.to_bytes(4), entries))


def without_checksum(stored: bytes, rest_of_row: bytes = b"") -> bytes:
    """Returns the map as it was given. Raises ValueError if the checksum does not hold."""
    if not stored.startswith(_KEY, 3) or not stored.startswith(_LONG_MAP):
        return stored
    entries = stored[_FIRST_ENTRY:]
    if zlib.crc32(entries, zlib.crc32(rest_of_row)).to_bytes(4) != stored[_FIRST_ENTRY - 4 : _FIRST_ENTRY]:
        raise ValueError("the checksum does not hold")
    return _LONG_MAP + (int.from_bytes(stored[1:3]) - 1).to_bytes(2) + entries


def rest_of_result(id: str, verdict: str, reason: str, attempts: bytes) -> bytes:
    """A result's checksum is in its task, and covers these too. Its position is left out, since a resume moves it."""
    return f"{id}\0{verdict}\0{reason}\0".encode() + attempts
