"""A connection to a store, whose failures come as messages."""

import contextlib
import errno
import os
import sqlite3
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from covey.model.errors import DISK_FULL, InputError, RunError
from covey.store.schema import bring_up_to_date

FILE_NAME = "store.sqlite"
LOCK_WAIT = 20.0


class Database:
    """It keeps SQLite's rollback journal, since WAL does not work on a network filesystem.

    A reader there holds up writers, so every query fetches a bounded page and lets go.
    """

    def __init__(self, folder: str, create: bool = False) -> None:
        self.folder = os.path.abspath(folder)
        self.label = folder
        path = os.path.join(self.folder, FILE_NAME)
        if not create and not os.path.exists(path):
            raise InputError(f"there is no run in {folder}; start one with `covey run`, or name a folder with --state")
        self._turn = threading.Lock()
        with self.explained():
            if create:
                _make_folder(self.folder)
            self._connection = sqlite3.connect(path, LOCK_WAIT, isolation_level=None, check_same_thread=False)
            weakref.finalize(self, self._connection.close)
            bring_up_to_date(self._connection, folder)

    def query(self, sql: str, parameters: Sequence[object] = ()) -> list[Any]:
        with self._turn, self.explained():
            return self._connection.execute(sql, parameters).fetchall()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with self._turn, self.explained(), self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            yield self._connection

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.DatabaseError, OSError) as error:
            raise RunError(f"cannot use the store in {self.label}: {self._cause(error)}") from None

    def _cause(self, error: Exception) -> str:
        code, number = getattr(error, "sqlite_errorname", ""), getattr(error, "errno", None)
        if code == "SQLITE_FULL" or number in (errno.ENOSPC, errno.EDQUOT) or self._disk_is_full():
            return DISK_FULL
        if "BUSY" in code or "LOCK" in code or number in (errno.ENOLCK, errno.ENOTSUP, errno.ENOSYS):
            return "it stays locked, or its filesystem has no locks; choose a local folder with --state"
        if code in ("SQLITE_CORRUPT", "SQLITE_NOTADB"):
            return f"{FILE_NAME} is damaged; move it away, or choose another folder with --state"
        return f"{getattr(error, 'strerror', None) or error}; choose another folder with --state"

    def _disk_is_full(self) -> bool:
        with contextlib.suppress(OSError):
            volume = os.statvfs(self.folder)
            return volume.f_blocks > 0 and volume.f_bavail == 0
        return False


def _make_folder(folder: str) -> None:
    os.makedirs(folder, exist_ok=True)
    if not os.listdir(folder):  # in a folder with the user's files, this would hide them from git
        with open(os.path.join(folder, ".gitignore"), "w") as file:
            file.write("*\n")
