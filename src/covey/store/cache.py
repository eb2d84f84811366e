"""The store's `cache` table: passed attempts by their cache key."""

import sqlite3
import time

from msgspec import Struct, msgpack

from covey.model.attempt import Attempt, KeyParts
from covey.store.database import UNDECODABLE, Database, for_each_row, with_checksum, without_checksum

_ROW_BYTES = 300
_READ_AHEAD = 64
_ENTRIES_FROM_KEY = "SELECT key, attempt FROM cache WHERE rowid >= (SELECT rowid FROM cache WHERE key = ?) LIMIT ?"
_decode_attempt = msgpack.Decoder(Attempt).decode


class CacheChange(Struct):
    """A change that stores `attempt` under the key, or without one marks the key as just used or forgets it."""

    key: str  # if empty, every key of the id is forgotten
    id: str = ""
    attempt: Attempt | None = None
    parts: KeyParts | None = None
    forget: bool = False


class CacheReader:
    """A reader that fetches the following entries too, since tasks are mostly looked up in their stored order."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._prefetched: dict[str, bytes] = {}

    def attempt(self, key: str) -> Attempt | None:
        if key not in self._prefetched:
            if len(self._prefetched) > 100 * _READ_AHEAD:
                self._prefetched.clear()
            self._prefetched.update(self._database.rows(list[tuple[str, bytes]], _ENTRIES_FROM_KEY, [key, _READ_AHEAD]))
        if key not in self._prefetched:
            return None
        try:
            return _decode_attempt(without_checksum(self._prefetched.pop(key), key.encode()))
        except UNDECODABLE:
            raise self._database.damaged() from None


def latest_parts(database: Database, id: str) -> KeyParts | None:
    """Returns what the task's most recently used key was made of, if it has one."""
    rows = database.query("SELECT parts FROM cache WHERE id = ? ORDER BY used DESC LIMIT 1", [id])
    try:
        return msgpack.decode(rows[0][0], type=KeyParts) if rows else None
    except UNDECODABLE:
        raise database.damaged() from None


def update_cache(connection: sqlite3.Connection, changes: list[CacheChange]) -> None:
    now = time.time()
    entries = []
    uses = []
    for change in changes:
        if attempt := change.attempt:
            encoded = with_checksum(msgpack.encode(attempt), change.key.encode())
            parts = msgpack.encode(change.parts)
            outputs = sum(min(output.size, 2 << 20) for output in (attempt.stdout, attempt.stderr) if output)
            size = _ROW_BYTES + len(encoded) + len(parts) + outputs + sum(file.size for file in attempt.files)
            entries.append((change.key, change.id, now, size, encoded, parts))
            uses += [(change.key, digest) for digest in attempt.digests()]
    for id in [change.id for change in changes if not change.key]:
        forget_keys(connection, connection.execute("SELECT key FROM cache WHERE id = ?", [id]).fetchall())
    forget_keys(connection, [(change.key,) for change in changes if change.forget or change.attempt])
    for_each_row(connection, "INSERT OR REPLACE INTO cache {}", entries)
    for_each_row(connection, "INSERT OR IGNORE INTO uses {}", uses)
    used = [(change.key,) for change in changes if not change.attempt]
    for_each_row(connection, f"UPDATE cache SET used = {now!r} WHERE key IN ({{}})", used)


def forget_keys(connection: sqlite3.Connection, keys: list[tuple[str]]) -> None:
    for_each_row(connection, "DELETE FROM cache WHERE key IN ({})", keys)
    for_each_row(connection, "DELETE FROM uses WHERE owner IN ({})", keys)
