"""The catalogue's list of all runs, and who may do what with each. Their results are in their owners' stores."""

import time
from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct, msgpack

from covey.model.control import ControlRequest
from covey.protocol import http
from covey.server.accounts import User
from covey.server.errors import Forbidden, NotFound
from covey.server.summary import RunSummary
from covey.store.database import Database

AccessLevel = Literal["read", "full", "owner", "admin"]
_RANKS = {"read": 0, "full": 1, "owner": 2, "admin": 2}
_MAX_NUMBER = 1 << 62
_MAX_PAGE_SIZE = 500
_ENTRIES = """SELECT parts, tally, ended IS NULL, number, owner,
    users.name || CASE WHEN token IS NULL THEN ' (removed)' ELSE '' END AS owner_name,
    runs.name, description, priority,
    CASE WHEN owner = :id THEN 'owner' WHEN :is_admin THEN 'admin'
        ELSE (SELECT right FROM shares WHERE run = number AND user = :id) END AS access
    FROM runs JOIN users ON users.id = owner WHERE tally IS NOT NULL AND access IS NOT NULL"""
SERVER_USER = User(id=0, name="", is_admin=True)  # for what the server does by itself
_decode_parts = msgpack.Decoder(http.UploadParts).decode
_decode_summary = msgpack.Decoder(RunSummary).decode


class RunEntry(Struct):
    """A run's row in the catalogue, with the right that the user who asked has to it."""

    parts: http.UploadParts
    summary: RunSummary  # of an active run, as it was when accepted
    is_active: bool
    number: int
    owner: int
    owner_name: str
    name: str
    description: str
    priority: int
    right: AccessLevel

    def allows(self, needed: AccessLevel) -> bool:
        return _RANKS[self.right] >= _RANKS[needed]


class RunIndex:
    """The catalogue's tables of runs and shares. A run's `tally` column holds its RunSummary."""

    def __init__(self, catalogue: Database) -> None:
        self._catalogue = catalogue
        self._query = catalogue.query

    def entry(self, user: User, number: int, needed: AccessLevel = "read") -> RunEntry:
        """Returns a run if the user has the needed right. Raises Forbidden, or NotFound if they may not even see it."""
        found = self._entries(user, "AND number = :number", number=max(0, min(number, _MAX_NUMBER)))
        if not found:
            raise NotFound(f"there is no run {number} that you may see; check the number, or ask its owner")
        if found[0].allows(needed):
            return found[0]
        whose = f"run {number} is {found[0].owner_name}'s"
        if needed == "full":
            raise Forbidden(f"{whose}, and you may only read it; ask for `covey share {number} {user.name} full`")
        raise Forbidden(f"{whose}; this takes its owner or an admin")

    def entries(self, user: User, owner: str | None, before: int | None, limit: int) -> list[RunEntry]:
        """Returns the runs that the user may see, the latest first."""
        before = _MAX_NUMBER if before is None else max(0, min(before, _MAX_NUMBER))
        condition = "AND number < :before ORDER BY number DESC LIMIT :limit"
        if owner is not None:
            condition = ("AND owner = :id " if owner == user.name else "AND owner_name = :owner ") + condition
        return self._entries(user, condition, owner=owner, before=before, limit=limit)

    def all_entries(self, user: User, before: int | None, page_size: int) -> Iterator[RunEntry]:
        """Yields the runs that the user may see, the latest first. It reads them in pages that grow."""
        while entries := self.entries(user, None, before, page_size):
            yield from entries
            before = entries[-1].number
            page_size = min(2 * page_size, _MAX_PAGE_SIZE)

    def named_entries(self, user: User, limit: int) -> list[RunEntry]:
        return self._entries(user, "AND runs.name != '' ORDER BY number DESC LIMIT :limit", limit=limit)

    def active(self, user: User = SERVER_USER) -> list[RunEntry]:
        return self._entries(user, "AND ended IS NULL ORDER BY number")

    def count_ended(self) -> int:
        return int(self._query("SELECT count(ended) FROM runs")[0][0])

    def find_by_key(self, user: User, key: str) -> int | None:
        """Returns the number of the user's accepted run with this submission key, if there is one."""
        rows = self._query("SELECT number FROM runs WHERE owner = ? AND key = ? AND tally IS NOT NULL", (user.id, key))
        return rows[0][0] if rows else None

    def add_unaccepted(self, owner: int, submission: http.RunSubmission) -> int:
        """Adds a run that nobody sees until it is accepted, and returns its number."""
        labels = (submission.name, submission.description, submission.priority)
        row = (owner, submission.key, *labels, msgpack.encode(submission.parts), msgpack.encode([]))
        with self._catalogue.transaction() as connection:
            return connection.execute("INSERT INTO runs VALUES (NULL,?,?,?,?,?,?,?,NULL,NULL)", row).lastrowid or 0

    def accept(self, number: int, submission: http.RunSubmission, summary: RunSummary, url: str) -> None:
        """Makes a new or resumed run visible and active. `url` is the server's, for the links in its messages."""
        update = "UPDATE runs SET key = ?, parts = ?, questions = ?, tally = ?, ended = NULL WHERE number = ?"
        messages = [(number, destination, submission.notify_on, url) for destination in submission.notify]
        with self._catalogue.transaction() as connection:
            connection.execute(update, (submission.key, *map(msgpack.encode, (submission.parts, [], summary)), number))
            connection.execute(
                "UPDATE notifications SET state = 'waiting', attempts = 0, due = 0, problem = '' WHERE run = ?",
                [number],
            )
            connection.executemany(
                "INSERT OR REPLACE INTO notifications VALUES (?, ?, ?, ?, 'waiting', 0, 0, '')", messages
            )

    def notifications(self, number: int) -> list[http.Notification]:
        query = "SELECT destination, state, attempts, problem FROM notifications WHERE run = ? ORDER BY destination"
        return [http.Notification(*row) for row in self._query(query, [number])]

    def count_undelivered(self) -> int:
        return int(self._query("SELECT count(*) FROM notifications WHERE problem != ''")[0][0])

    def remove_unaccepted(self, number: int | None = None) -> None:
        """Removes this run if it has not been accepted, or without a number all such runs."""
        self._query("DELETE FROM runs WHERE tally IS NULL AND number = ifnull(?, number)", [number])

    def end(self, number: int, summary: RunSummary) -> None:
        update = "UPDATE runs SET tally = ?, ended = ? WHERE number = ?"
        self._query(update, (msgpack.encode(summary), time.time(), number))

    def edit(self, number: int, edit: http.RunEdit) -> None:
        update = """UPDATE runs SET name = ifnull(?, name), description = ifnull(?, description),
            priority = ifnull(?, priority) WHERE number = ?"""
        self._query(update, (edit.name, edit.description, edit.priority, number))

    def remove(self, number: int) -> None:
        with self._catalogue.transaction() as connection:
            connection.execute("DELETE FROM runs WHERE number = ?", [number])
            connection.execute("DELETE FROM shares WHERE run = ?", [number])
            connection.execute("DELETE FROM notifications WHERE run = ?", [number])

    def numbers(self, owner: int) -> set[int]:
        """Returns all of an owner's runs, also those not yet accepted."""
        return {number for (number,) in self._query("SELECT number FROM runs WHERE owner = ?", [owner])}

    def names(self, owner: int) -> dict[int, str]:
        return dict(self._query("SELECT number, name FROM runs WHERE owner = ?", [owner]))

    def expired(self, owner: int, keep: int, seconds: float) -> list[int]:
        """Returns an owner's ended runs that are not among the latest `keep`, or ended more than `seconds` ago."""
        query = "SELECT number, ended FROM runs WHERE owner = ? AND ended IS NOT NULL ORDER BY ended DESC"
        rows = self._query(query, [owner])
        oldest = time.time() - seconds
        return [number for rank, (number, ended) in enumerate(rows) if rank >= keep or ended < oldest]

    def control_requests(self, number: int) -> list[ControlRequest]:
        """Returns the pauses and stops that still hold for a run, which each new job of it is given."""
        rows = self._query("SELECT questions FROM runs WHERE number = ?", [number])
        return msgpack.decode(rows[0][0], type=list[ControlRequest]) if rows else []

    def set_control_requests(self, number: int, requests: list[ControlRequest]) -> None:
        self._query("UPDATE runs SET questions = ? WHERE number = ?", (msgpack.encode(requests), number))

    def shares(self, number: int) -> dict[str, http.Right]:
        query = "SELECT name, right FROM shares JOIN users ON id = user WHERE run = ? AND token IS NOT NULL ORDER BY 1"
        return dict(self._query(query, [number]))

    def share(self, number: int, user: User, right: http.Right | None) -> None:
        if right:
            self._query("INSERT OR REPLACE INTO shares VALUES (?, ?, ?)", (number, user.id, right))
        else:
            self._query("DELETE FROM shares WHERE run = ? AND user = ?", (number, user.id))

    def copy_shares(self, number: int, source: int) -> None:
        self._query("INSERT OR IGNORE INTO shares SELECT ?, user, right FROM shares WHERE run = ?", (number, source))

    def _entries(self, user: User, condition: str, **values: Any) -> list[RunEntry]:
        rows = self._query(f"{_ENTRIES} {condition}", {"id": user.id, "is_admin": user.is_admin, **values})
        return [
            RunEntry(_decode_parts(parts), _decode_summary(summary), bool(is_active), *columns)
            for parts, summary, is_active, *columns in rows
        ]
