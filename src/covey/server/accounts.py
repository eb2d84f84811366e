"""Users, their tokens and sign-ins, and the groups of workers that are reserved for some."""

import hashlib
import secrets
import time

from msgspec import Struct

from covey.model.errors import suggest
from covey.protocol.http import checked_name
from covey.server.errors import Conflict, NotFound
from covey.store.database import Database

SIGN_IN_SECONDS = 30 * 86400


class User(Struct, frozen=True):
    """An account on a server."""

    id: int
    name: str
    is_admin: bool


def _hash(secret: str) -> str:
    """Returns what is stored of a token or cookie. A secret has 256 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def _new_secret() -> str:
    return f"covey_{secrets.token_hex(32)}"


class Accounts:
    """The catalogue's tables of users, sign-ins and reservations."""

    def __init__(self, catalogue: Database) -> None:
        self._catalogue = catalogue

    def users(self) -> list[User]:
        return self._users("ORDER BY name")

    def named(self, name: str) -> User:
        if found := self._users("AND name = ?", name):
            return found[0]
        raise NotFound(f"there is no user {name!r}; {suggest(name, [user.name for user in self.users()])}")

    def with_id(self, id: int) -> User | None:
        return next(iter(self._users("AND id = ?", id)), None)

    def with_token(self, token: str) -> User | None:
        return next(iter(self._users("AND token = ?", _hash(token))), None)

    def with_cookie(self, cookie: str) -> User | None:
        condition = "AND token = (SELECT token FROM sign_ins WHERE cookie = ? AND ends > ?)"
        return next(iter(self._users(condition, _hash(cookie), time.time())), None)

    def add(self, name: str, is_admin: bool) -> str:
        """Adds a user, and returns their token."""
        checked_name(name)
        token = _new_secret()
        insert = "INSERT OR IGNORE INTO users (name, is_admin, token) VALUES (?, ?, ?)"
        with self._catalogue.transaction() as connection:
            if not connection.execute(insert, (name, is_admin, _hash(token))).rowcount:
                raise Conflict(f"there is a user {name} already; `covey user token {name}` replaces the token")
        return token

    def replace_token(self, name: str) -> str:
        token = _new_secret()
        self._catalogue.query("UPDATE users SET token = ? WHERE id = ?", (_hash(token), self.named(name).id))
        return token

    def remove(self, name: str) -> None:
        """Removes a user's token. The row stays, so that a later user of the same name inherits nothing."""
        self._catalogue.query("UPDATE users SET token = NULL WHERE id = ?", [self.named(name).id])

    def quota(self, id: int) -> int | None:
        """Returns a user's own quota in bytes. 0 means unlimited, and None means that the server's default applies."""
        return next((quota for (quota,) in self._catalogue.query("SELECT quota FROM users WHERE id = ?", [id])), None)

    def set_quota(self, name: str, quota: int | None) -> None:
        self._catalogue.query("UPDATE users SET quota = ? WHERE id = ?", (quota, self.named(name).id))

    def sign_in(self, token: str) -> str:
        """Begins a browser's session, and returns its cookie."""
        cookie = _new_secret()
        now = time.time()
        with self._catalogue.transaction() as connection:
            connection.execute("DELETE FROM sign_ins WHERE ends < ?", [now])
            row = (_hash(cookie), _hash(token), now + SIGN_IN_SECONDS)
            connection.execute("INSERT INTO sign_ins VALUES (?,?,?)", row)
        return cookie

    def sign_out(self, cookie: str) -> None:
        self._catalogue.query("DELETE FROM sign_ins WHERE cookie = ?", [_hash(cookie)])

    def reservations(self) -> dict[str, list[str]]:
        """Returns the users of each reserved group. A group whose users are all removed stays reserved."""
        query = """SELECT r.name, CASE WHEN token IS NOT NULL THEN users.name END
            FROM reservations AS r JOIN users ON id = user ORDER BY 1, 2"""
        found: dict[str, list[str]] = {}
        for group, user in self._catalogue.query(query):
            found.setdefault(group, []).extend([user] if user else [])
        return found

    def reserve(self, group: str, names: list[str]) -> None:
        """Reserves a group of workers for these users, or with no names ends its reservation."""
        rows = {(group, self.named(name).id) for name in names}
        with self._catalogue.transaction() as connection:
            connection.execute("DELETE FROM reservations WHERE name = ?", [group])
            connection.executemany("INSERT INTO reservations VALUES (?, ?)", rows)

    def forbidden_groups(self, user: User) -> list[str]:
        """Returns the groups of workers that are reserved for others."""
        reserved = self.reservations()
        return [] if user.is_admin else [group for group, names in reserved.items() if user.name not in names]

    def _users(self, condition: str, *values: object) -> list[User]:
        query = f"SELECT id, name, is_admin = 1 FROM users WHERE token IS NOT NULL {condition}"
        return [User(id, name, bool(is_admin)) for id, name, is_admin in self._catalogue.query(query, values)]
