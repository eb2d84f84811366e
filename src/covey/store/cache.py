"""The store's `cache` table: for each key, the latest results with the reads that each depends on."""

import sqlite3
import time
from collections.abc import Sequence

from msgspec import Struct, msgpack

from covey.model.attempt import Attempt, Contents, KeyParts
from covey.model.reads import unpack_read_set
from covey.store.database import UNDECODABLE, Database, for_each_row, with_checksum, without_checksum

SUBSETS_OF = "+"
"""Before a read set's digest, the owner in `uses` of that set's subsets."""
_ROW_BYTES = 300
_READ_AHEAD = 256
_ENTRIES_FROM_KEY = "SELECT key, attempt FROM cache WHERE rowid >= (SELECT rowid FROM cache WHERE key = ?) LIMIT ?"


class CachedResult(Struct, omit_defaults=True):
    """A green attempt to be reused, or the verdict and reads of another, which shows the task to be flaky."""

    attempt: Attempt
    checkout: bytes = b""
    """Where it ran, if its files or children may have that path in them."""
    read_bytes: int = 0  # of the read sets that came with it


class CacheEntry(Struct, omit_defaults=True):
    """What the cache has under one key."""

    results: list[CachedResult] = []
    """The most recently used first."""
    why_unobserved: str = ""
    """Set if observing has disturbed the task, so that it is not tried again."""


class CacheChange(Struct):
    """A change that stores `entry` under the key, or without one marks the key as just used or forgets it."""

    key: str  # if empty, every key of the id is forgotten
    id: str = ""
    entry: CacheEntry | None = None
    parts: KeyParts | None = None
    part_sets: Sequence[str] = ()  # the read sets that the parts name
    forget: bool = False


class CacheReader:
    """A reader that fetches the following entries too, since tasks are mostly looked up in their stored order."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._prefetched: dict[str, bytes] = {}

    def entry(self, key: str) -> CacheEntry | None:
        if key not in self._prefetched:
            if len(self._prefetched) > 200 * _READ_AHEAD:
                self._prefetched.clear()
            self._prefetched.update(self._database.rows(list[tuple[str, bytes]], _ENTRIES_FROM_KEY, [key, _READ_AHEAD]))
        if key not in self._prefetched:
            return None
        try:
            return msgpack.decode(without_checksum(self._prefetched.pop(key), key.encode()), type=CacheEntry)
        except UNDECODABLE:
            raise self._database.damaged() from None


def latest_parts(database: Database, id: str) -> KeyParts | None:
    """Returns what the task's most recently used key was made of, if it has one."""
    rows = database.query("SELECT parts FROM cache WHERE id = ? ORDER BY used DESC LIMIT 1", [id])
    try:
        return msgpack.decode(rows[0][0], type=KeyParts) if rows else None
    except UNDECODABLE:
        raise database.damaged() from None


def link_read_sets(connection: sqlite3.Connection, read_sets: Contents) -> None:
    """Has each set keep its subsets in the store."""
    uses = [(SUBSETS_OF + digest, each) for digest, data in read_sets.items() for each in unpack_read_set(data).subsets]
    for_each_row(connection, "INSERT OR IGNORE INTO uses {}", uses)


def update_cache(connection: sqlite3.Connection, changes: list[CacheChange]) -> None:
    now = time.time()
    latest: dict[str, CacheChange] = {}  # of those that store or forget
    for change in changes:
        if not change.key:
            forget_keys(connection, connection.execute("SELECT key FROM cache WHERE id = ?", [change.id]).fetchall())
            latest = {key: other for key, other in latest.items() if other.id != change.id}
        elif change.entry or change.forget:
            latest[change.key] = change
    rows = []
    uses = []
    for key, change in latest.items():
        if entry := change.entry:
            encoded = with_checksum(msgpack.encode(entry), key.encode())
            parts = msgpack.encode(change.parts)
            size = _ROW_BYTES + len(encoded) + len(parts) + sum(map(_size_of, entry.results))
            rows.append((key, change.id, now, size, encoded, parts))
            uses += [(key, digest) for result in entry.results for digest in result.attempt.digests()]
            uses += [(key, digest) for digest in change.part_sets]
    forget_keys(connection, [(key,) for key in latest])
    for_each_row(connection, "INSERT OR REPLACE INTO cache {}", rows)
    for_each_row(connection, "INSERT OR IGNORE INTO uses {}", uses)
    used = [(change.key,) for change in changes if not change.entry]
    for_each_row(connection, f"UPDATE cache SET used = {now!r} WHERE key IN ({{}})", used)


def _size_of(result: CachedResult) -> int:
    attempt = result.attempt
    outputs = sum(min(output.size, 2 << 20) for output in (attempt.stdout, attempt.stderr) if output)
    return outputs + sum(file.size for file in attempt.files) + result.read_bytes


def forget_keys(connection: sqlite3.Connection, keys: list[tuple[str]]) -> None:
    for_each_row(connection, "DELETE FROM cache WHERE key IN ({})", keys)
    for_each_row(connection, "DELETE FROM uses WHERE owner IN ({})", keys)
