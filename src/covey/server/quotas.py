"""Measures how much disk each user's store takes, and compares that with their quota."""

import asyncio
import time

from msgspec import Struct

from covey.model.text import size
from covey.server.accounts import Accounts
from covey.server.state import ServerState
from covey.system.walk import disk_use

_MIN_LIFETIME = 1.0  # a measurement holds for so many seconds,
_LIFETIME_FACTOR = 20  # or for so many times as long as it took, if that is longer


class _Measurement(Struct):
    """A store's size, with what has been uploaded since it was measured."""

    bytes: int
    stale_at: float


class Quotas:
    """The limits on users' disk space. `default` applies to users without their own quota; 0 is no limit."""

    def __init__(self, state: ServerState, default: int) -> None:
        self._state = state
        self._accounts = Accounts(state.catalogue)
        self._default = default
        self._measurements: dict[int, _Measurement] = {}

    def limit(self, user: int) -> int:
        own = self._accounts.quota(user)
        return self._default if own is None else own

    async def excess(self, user: int, incoming: int = 0) -> str:
        """Returns a text with the user's use and quota if `incoming` more bytes would exceed it; otherwise empty."""
        if not (limit := self.limit(user)):
            return ""
        known = self._measurements.get(user)
        if not known or time.monotonic() > known.stale_at:
            began = time.monotonic()
            used = await asyncio.to_thread(disk_use, self._state.store_folder(user))
            now = time.monotonic()
            lifetime = max(_MIN_LIFETIME, _LIFETIME_FACTOR * (now - began))
            known = self._measurements[user] = _Measurement(used, stale_at=now + lifetime)
        total = known.bytes + incoming
        return f"{size(total)} on the server, and a quota of {size(limit)}" if total > limit else ""

    def add(self, user: int, uploaded: int) -> None:
        if known := self._measurements.get(user):
            known.bytes += uploaded

    def forget(self, user: int) -> None:
        self._measurements.pop(user, None)
