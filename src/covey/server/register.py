"""The list of all runs, and who may do what with each. Their results are in their owners' stores."""

import time
from typing import Any, Literal

from msgspec import Struct, msgpack

from covey.model.control import ControlRequest
from covey.protocol import http
from covey.server.accounts import User
from covey.server.errors import Forbidden, NotFound
from covey.server.summary import RunSummary
from covey.store.database import Database

Right = Literal["read", "full", "owner", "admin"]
_RANKS = {"read": 0, "full": 1, "owner": 2, "admin": 2}
_LARGEST_NUMBER = 1 << 62
_ENTRIES = """SELECT number, owner,
    users.name || CASE WHEN token IS NULL THEN ' (removed)' ELSE '' END AS owner_name,
    runs.name, description, priority, ended IS NULL, parts, tally,
    CASE WHEN owner = :id THEN 'owner' WHEN :is_admin THEN 'admin'
        ELSE (SELECT right FROM shares WHERE run = number AND user = :id) END AS r
    FROM runs JOIN users ON users.id = owner WHERE tally IS NOT NULL AND r IS NOT NULL"""
SERVER = User(0, "", True)
"""For what the server does by itself."""


class Entry(Struct):
    number: int
    owner: int
    owner_name: str
    name: str
    description: str
    priority: int
    is_active: bool
    parts: http.Parts
    tally: RunSummary
    """Of an active run, as it was accepted."""
    right: Right

    def allows(self, needed: Right) -> bool:
        return _RANKS[self.right] >= _RANKS[needed]


class RunIndex:
    def __init__(self, catalogue: Database) -> None:
        self._catalogue = catalogue
        self._query = catalogue.query

    def entry(self, user: User, number: int, needed: Right = "read") -> Entry:
        """A run that the user may not see is not told from one that is not there."""
        if not (found := self._entries(user, "AND number = :n", n=max(0, min(number, _LARGEST_NUMBER)))):
            raise NotFound(f"there is no run {number} that you may see; check the number, or ask its owner")
        if not (entry := found[0]).allows(needed):
            whose = f"run {number} is {entry.owner_name}'s"
            if needed == "full":
                raise Forbidden(f"{whose}, and you may only read it; ask for `covey share {number} {user.name} full`")
            raise Forbidden(f"{whose}; this takes its owner or an admin")
        return entry

    def entries(self, user: User, owner: str | None, before: int | None, most: int) -> list[Entry]:
        """The latest first."""
        before = _LARGEST_NUMBER if before is None else max(0, min(before, _LARGEST_NUMBER))
        whose = "" if owner is None else "AND owner = :id" if owner == user.name else "AND owner_name = :owner"
        condition = f"{whose} AND number < :before ORDER BY number DESC LIMIT :most"
        return self._entries(user, condition, owner=owner, before=before, most=most)

    def active(self, user: User = SERVER) -> list[Entry]:
        return self._entries(user, "AND ended IS NULL ORDER BY number")

    def count_ended(self) -> int:
        return int(self._query("SELECT count(ended) FROM runs")[0][0])

    def with_key(self, user: User, key: str) -> int | None:
        rows = self._query("SELECT number FROM runs WHERE owner = ? AND key = ? AND tally IS NOT NULL", (user.id, key))
        return rows[0][0] if rows else None

    def draw_number(self, owner: int, submission: http.Submission) -> int:
        """Nobody sees the run until it is accepted."""
        s = submission
        row = owner, s.key, s.name, s.description, s.priority, msgpack.encode(s.parts), msgpack.encode([])
        with self._catalogue.transaction() as connection:
            return connection.execute("INSERT INTO runs VALUES (NULL,?,?,?,?,?,?,?,NULL,NULL)", row).lastrowid or 0

    def accept(self, number: int, submission: http.Submission, tally: RunSummary) -> None:
        values = submission.key, msgpack.encode(submission.parts), msgpack.encode([]), msgpack.encode(tally), number
        self._query(
            "UPDATE runs SET key = ?, parts = ?, questions = ?, tally = ?, ended = NULL WHERE number = ?", values
        )

    def forget_unaccepted(self, number: int | None = None) -> None:
        self._query("DELETE FROM runs WHERE tally IS NULL AND number = ifnull(?, number)", [number])

    def end(self, number: int, tally: RunSummary) -> None:
        self._query(
            "UPDATE runs SET tally = ?, ended = ? WHERE number = ?", (msgpack.encode(tally), time.time(), number)
        )

    def edit(self, number: int, edit: http.Edit) -> None:
        update = """UPDATE runs SET name = ifnull(?, name), description = ifnull(?, description),
            priority = ifnull(?, priority) WHERE number = ?"""
        self._query(update, (edit.name, edit.description, edit.priority, number))

    def remove(self, number: int) -> None:
        with self._catalogue.transaction() as connection:
            connection.execute("DELETE FROM runs WHERE number = ?", [number])
            connection.execute("DELETE FROM shares WHERE run = ?", [number])

    def numbers(self, owner: int) -> set[int]:
        """With those on their way in."""
        return {number for (number,) in self._query("SELECT number FROM runs WHERE owner = ?", [owner])}

    def expired(self, owner: int, most: int, seconds: float) -> list[int]:
        query = "SELECT number, ended FROM runs WHERE owner = ? AND ended IS NOT NULL ORDER BY ended DESC"
        rows = self._query(query, [owner])
        oldest = time.time() - seconds
        return [number for rank, (number, ended) in enumerate(rows) if rank >= most or ended < oldest]

    def questions(self, number: int) -> list[ControlRequest]:
        rows = self._query("SELECT questions FROM runs WHERE number = ?", [number])
        return msgpack.decode(rows[0][0], type=list[ControlRequest]) if rows else []

    def set_questions(self, number: int, questions: list[ControlRequest]) -> None:
        self._query("UPDATE runs SET questions = ? WHERE number = ?", (msgpack.encode(questions), number))

    def shares(self, number: int) -> dict[str, http.Right]:
        query = "SELECT name, right FROM shares JOIN users ON id = user WHERE run = ? AND token IS NOT NULL ORDER BY 1"
        return dict(self._query(query, [number]))

    def share(self, number: int, user: User, right: http.Right | None) -> None:
        if right:
            self._query("INSERT OR REPLACE INTO shares VALUES (?, ?, ?)", (number, user.id, right))
        else:
            self._query("DELETE FROM shares WHERE run = ? AND user = ?", (number, user.id))

    def share_alike(self, number: int, model: int) -> None:
        self._query("INSERT OR IGNORE INTO shares SELECT ?, user, right FROM shares WHERE run = ?", (number, model))

    def _entries(self, user: User, condition: str, **values: Any) -> list[Entry]:
        rows = self._query(f"{_ENTRIES} {condition}", {"id": user.id, "is_admin": user.is_admin, **values})
        return [
            Entry(number, owner, owner_name, name, text, priority, bool(is_active), _parts(parts), _tally(tally), right)
            for number, owner, owner_name, name, text, priority, is_active, parts, tally, right in rows
        ]


_parts = msgpack.Decoder(http.Parts).decode
_tally = msgpack.Decoder(RunSummary).decode
