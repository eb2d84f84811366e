"""The store's tables, as the steps that lead from each format to the next.

A released step never changes. To change the format, add a step, and a store of the new format to
tests/stores.
"""

import sqlite3
from typing import NamedTuple

from covey.model.errors import RunError

APPLICATION_ID = int.from_bytes(b"covy")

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
    ]
]


class Layout(NamedTuple):
    file_name: str
    application_id: int
    steps: list[list[str]]


STORE = Layout("store.sqlite", APPLICATION_ID, STEPS)


def bring_up_to_date(connection: sqlite3.Connection, place: str, layout: Layout) -> None:
    """All steps happen in one transaction, so a store is always whole in some format."""
    if _format_of(connection, place, layout) == len(layout.steps):
        return
    connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        for step in layout.steps[_format_of(connection, place, layout) :]:  # another process may have been first
            for statement in step:
                connection.execute(statement)
        connection.execute(f"PRAGMA application_id = {layout.application_id}")
        connection.execute(f"PRAGMA user_version = {len(layout.steps)}")


def _format_of(connection: sqlite3.Connection, place: str, layout: Layout) -> int:
    application, version, tables = connection.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if version > len(layout.steps):
        raise RunError(
            f"the store in {place} has format {version}, from a newer covey, and this one reads up to "
            f"{len(layout.steps)}; upgrade covey, or choose another folder with --state"
        )
    if tables and application != layout.application_id:
        raise RunError(f"the database in {place} is not covey's; choose another folder with --state")
    return int(version)
