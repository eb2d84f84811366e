"""A server's folder. Each user has an ordinary store in it, and with that a cache and contents of their own."""

import os
import threading

from covey.model.errors import InputError
from covey.store.database import Database
from covey.store.schema import Layout

CATALOGUE = Layout(
    "server.sqlite",
    int.from_bytes(b"covs"),
    [
        [
            """CREATE TABLE users (
                id INTEGER PRIMARY KEY AUTOINCREMENT,
                name TEXT NOT NULL COLLATE NOCASE,
                is_admin INTEGER NOT NULL,
                token TEXT UNIQUE            -- its SHA-256; NULL once the user is removed
            )""",
            "CREATE UNIQUE INDEX users_by_name ON users (name) WHERE token IS NOT NULL",
            """CREATE TABLE sign_ins (
                cookie TEXT PRIMARY KEY,     -- its SHA-256
                token TEXT NOT NULL,         -- it ends with the token that began it
                ends REAL NOT NULL
            )""",
            """CREATE TABLE runs (
                number INTEGER PRIMARY KEY AUTOINCREMENT,
                owner INTEGER NOT NULL,
                key TEXT NOT NULL,           -- of its latest submission
                name TEXT NOT NULL,
                description TEXT NOT NULL,
                priority INTEGER NOT NULL,
                parts BLOB NOT NULL,         -- MessagePack
                questions BLOB NOT NULL,     -- MessagePack: the pauses and stops that still hold
                tally BLOB,                  -- MessagePack; NULL until it is accepted
                ended REAL,
                UNIQUE (owner, key)
            )""",
            "CREATE INDEX runs_by_owner ON runs (owner, number)",
            "CREATE INDEX runs_by_end ON runs (ended)",
            """CREATE TABLE shares (
                run INTEGER NOT NULL,
                user INTEGER NOT NULL,
                right TEXT NOT NULL,
                PRIMARY KEY (run, user)
            ) WITHOUT ROWID""",
            """CREATE TABLE reservations (
                name TEXT NOT NULL,          -- of a group of workers
                user INTEGER NOT NULL,
                PRIMARY KEY (name, user)
            ) WITHOUT ROWID""",
        ]
    ],
)
"""A released step never changes; see store/schema.py."""


class State:
    def __init__(self, folder: str, create: bool = False) -> None:
        if not os.path.exists(os.path.join(folder, CATALOGUE.file_name)):
            if not create:
                raise InputError(f"{folder} is no server's state; name the folder that `covey serve --state` has")
            _make_private(folder)
        self.catalogue = _with_log(Database(folder, create, CATALOGUE))
        self.folder = self.catalogue.folder
        self._stores: dict[int, Database] = {}

    def store_folder(self, user: int) -> str:
        return os.path.join(self.folder, "users", str(user))

    def store(self, user: int) -> Database:
        """The event loop keeps its connections. A thread, whose work may be long, gets one of its own."""
        if threading.current_thread() is not threading.main_thread():
            return self._open_store(user)
        if user not in self._stores:
            self._stores[user] = self._open_store(user)
        return self._stores[user]

    def _open_store(self, user: int) -> Database:
        return _with_log(Database(self.store_folder(user), create=True))

    def users_with_stores(self) -> list[int]:
        ids = [id for (id,) in self.catalogue.query("SELECT id FROM users")]
        return [id for id in ids if os.path.isdir(self.store_folder(id))]

    def journal(self, run: int) -> str:
        return os.path.join(self.folder, "journals", str(run))


def _make_private(folder: str) -> None:
    try:
        os.makedirs(folder, exist_ok=True)
        if os.listdir(folder):
            raise InputError(f"{folder} holds other files; give the server an empty or new folder with --state")
        os.chmod(folder, 0o700)
    except OSError as error:
        raise InputError(f"cannot use {folder} as the server's state: {error.strerror}") from None


def _with_log(database: Database) -> Database:
    """With a write-ahead log, no page waits for a run's commit. It is why the folder must be on a local disk."""
    database.query("PRAGMA journal_mode = WAL")
    return database
