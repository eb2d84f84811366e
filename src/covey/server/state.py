"""A server's folder and its backup. It holds the catalogue, the runs' journals, and an ordinary store for each user."""

import contextlib
import os
import sqlite3
import tempfile
import threading

from covey.files.blobs import blob_path, copy_blob
from covey.model.errors import InputError
from covey.store.database import Database, Schema
from covey.store.liveness import store_lock
from covey.store.run import run_numbers
from covey.system.fs import remove_tree

CATALOGUE = Schema(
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
        ],
        [
            "ALTER TABLE users ADD COLUMN quota INTEGER",  # in bytes; NULL is the server's default, and 0 no limit
            """CREATE TABLE notifications (
                run INTEGER NOT NULL,
                destination TEXT NOT NULL,   -- its name in the admin's file
                occasion TEXT NOT NULL,
                url TEXT NOT NULL,           -- the server's, as the run's owner has reached it
                state TEXT NOT NULL,
                attempts INTEGER NOT NULL,
                due REAL NOT NULL,           -- of the next attempt, once the run has ended
                problem TEXT NOT NULL,
                PRIMARY KEY (run, destination)
            ) WITHOUT ROWID""",
            "CREATE INDEX notifications_due ON notifications (due) WHERE state IN ('waiting', 'retrying')",
        ],
    ],
)
"""The tables of users, runs and rights. To change one, add a step; see store/database.py."""


class ServerState:
    """The folder that `covey serve --state` names. Each user's store has its own cache and contents."""

    def __init__(self, folder: str, create: bool = False) -> None:
        if not os.path.exists(os.path.join(folder, CATALOGUE.file_name)):
            if not create:
                raise InputError(f"{folder} is no server's state; name the folder that `covey serve --state` has")
            _make_private(folder)
        self.catalogue = _with_wal(Database(folder, create, CATALOGUE))
        self.folder = self.catalogue.folder
        self.journals_folder = os.path.join(self.folder, "journals")
        self._stores: dict[int, Database] = {}

    def store_folder(self, user: int) -> str:
        return os.path.join(self.folder, "users", str(user))

    def store(self, user: int) -> Database:
        """Returns a user's store. The event loop keeps its connections; a thread may take long, so gets a new one."""
        stores = self._stores if threading.current_thread() is threading.main_thread() else {}
        if user not in stores:
            stores[user] = _with_wal(Database(self.store_folder(user), create=True))
        return stores[user]

    def users_with_stores(self) -> list[int]:
        return [id for (id,) in self.catalogue.query("SELECT id FROM users") if os.path.isdir(self.store_folder(id))]

    def journal_path(self, run: int) -> str:
        return os.path.join(self.journals_folder, str(run))


def _make_private(folder: str) -> None:
    try:
        os.makedirs(folder, exist_ok=True)
        if os.listdir(folder):
            raise InputError(f"{folder} holds other files; give the server an empty or new folder with --state")
        os.chmod(folder, 0o700)
    except OSError as error:
        raise InputError(f"cannot use {folder} as the server's state: {error.strerror}") from None


def _with_wal(database: Database) -> Database:
    """Turns on the write-ahead log, so that no read waits for a run's commit. It is why the disk must be local."""
    database.query("PRAGMA journal_mode = WAL")
    return database


def back_up(state: ServerState, target: str) -> int:
    """Copies the state, even of a live server, and returns the number of runs. `target` appears only once whole."""
    if os.path.lexists(target) and (not os.path.isdir(target) or os.listdir(target)):
        raise InputError(f"{target} is there already; name a new folder")
    parent = os.path.dirname(os.path.abspath(target))
    os.makedirs(parent, exist_ok=True)
    partial = tempfile.mkdtemp(prefix="partial-backup-", dir=parent)
    try:
        _copy_database(state.catalogue, partial)  # first, so that each of its runs is in a store by then
        copy = ServerState(partial)
        for user in state.users_with_stores():
            _copy_store(state.store(user), copy.store_folder(user))
            kept = {*run_numbers(Database(copy.store_folder(user)), with_probes=True)}
            for (number,) in copy.catalogue.query("SELECT number FROM runs WHERE owner = ?", [user]):
                if number not in kept:
                    copy.catalogue.query("DELETE FROM runs WHERE number = ?", [number])
        ((runs,),) = copy.catalogue.query("SELECT count(*) FROM runs WHERE tally IS NOT NULL")
        copy.catalogue.query("PRAGMA journal_mode = DELETE")
        os.sync()
        os.rename(partial, target)
    finally:
        with contextlib.suppress(OSError):
            remove_tree(os.fsencode(partial))
    return int(runs)


def _copy_store(store: Database, folder: str) -> None:
    with store_lock(store.folder):  # so that no sweep removes a blob meanwhile
        _copy_database(store, folder)
        for (digest,) in Database(folder).query("SELECT DISTINCT digest FROM uses"):  # one may be an output and a file
            source = blob_path(os.fsencode(store.folder), digest)
            target = blob_path(os.fsencode(folder), digest)
            if os.path.exists(source):
                os.makedirs(os.path.dirname(target), exist_ok=True)
                copy_blob(os.fsencode(store.folder), digest, target)
                os.chmod(target, os.stat(source).st_mode & 0o777)


def _copy_database(database: Database, folder: str) -> None:
    os.makedirs(folder, exist_ok=True)
    with (
        database.explained(),
        contextlib.closing(sqlite3.connect(database.path)) as source,
        contextlib.closing(sqlite3.connect(os.path.join(folder, os.path.basename(database.path)))) as target,
    ):
        source.backup(target)
