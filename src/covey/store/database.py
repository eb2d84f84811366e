"""A connection to a store, whose failures come as messages."""

import contextlib
import errno
import itertools
import os
import sqlite3
import threading
import weakref
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import msgpack

from covey.model.errors import DISK_FULL, InputError, RunError
from covey.store.schema import STORE, Layout, bring_up_to_date

FILE_NAME = STORE.file_name
LOCK_WAIT = 20.0
_ROWS_AT_ONCE = 1000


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
        except sqlite3.DatabaseError as error:
            raise self._explain(error) from None

    @contextlib.contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with self._turn, self.explained(), self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            yield self._connection

    def give_space_back(self) -> None:
        with self._turn, self.explained():
            self._connection.executescript("PRAGMA incremental_vacuum")

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.DatabaseError, OSError) as error:
            raise self._explain(error) from None

    def _explain(self, error: Exception) -> RunError:
        return RunError(f"cannot use the store in {self.label}: {self._cause(error)}")

    def _cause(self, error: Exception) -> str:
        code, number = getattr(error, "sqlite_errorname", ""), getattr(error, "errno", None)
        if self._is_open and not os.path.exists(self.path):
            return "it was removed while in use, perhaps by a task; choose a folder out of their way with --state"
        if code == "SQLITE_FULL" or number in (errno.ENOSPC, errno.EDQUOT) or self._disk_is_full():
            return DISK_FULL
        if "BUSY" in code or "LOCK" in code or number in (errno.ENOLCK, errno.ENOTSUP, errno.ENOSYS):
            return "it stays locked, or its filesystem has no locks; choose a local folder with --state"
        if code in ("SQLITE_CORRUPT", "SQLITE_NOTADB"):
            return f"{os.path.basename(self.path)} is damaged; move it away, or choose another folder with --state"
        return f"{getattr(error, 'strerror', None) or error}; choose another folder with --state"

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


def packed(value: object) -> bytes:
    return zlib.compress(msgpack.encode(value), 1)
