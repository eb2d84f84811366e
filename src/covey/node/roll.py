"""Who has joined, where each listens, and how many barriers each has reached.

Each member tells rank 0 its own entry again and again, and rank 0 tells all whenever the whole changes. So a member
that is started again, rank 0 too, catches up with no special case.
"""

import threading
import time
from collections.abc import Callable

from msgspec import Struct

from covey.node.errors import NodeTimeout


class Entry(Struct, array_like=True, frozen=True):
    life: int
    """Differs for each process that has had the rank, and rises."""
    endpoint: str
    barriers: int = 0
    has_left: bool = False


class Roll:
    def __init__(self, size: int) -> None:
        self.size = size
        self.entries = dict[int, Entry]()
        self._changed = threading.Condition()

    def update(self, news: dict[int, Entry]) -> tuple[bool, list[int]]:
        """Returns whether any was news, and the ranks that have a new life. A barrier once reached stays so."""
        is_news = False
        reborn = []
        with self._changed:
            for rank, entry in news.items():
                if old := self.entries.get(rank):
                    if entry.life < old.life:
                        continue
                    has_left = entry.has_left or (old.has_left and entry.life == old.life)
                    entry = Entry(entry.life, entry.endpoint, max(entry.barriers, old.barriers), has_left)
                    reborn += [rank] if entry.life != old.life else []
                is_news |= entry != old
                self.entries[rank] = entry
            self._changed.notify_all()
        return is_news, reborn

    def wait_for_all(self, what: str, seconds: float, has_done_it: Callable[[Entry], bool]) -> None:
        def missing() -> list[int]:
            return [
                rank for rank in range(self.size) if rank not in self.entries or not has_done_it(self.entries[rank])
            ]

        with self._changed:
            if not self._changed.wait_for(lambda: not missing(), min(seconds, threading.TIMEOUT_MAX)):
                # Without rank 0, nothing is known of the others.
                raise NodeTimeout(what, missing() if 0 in self.entries else [0], seconds)


def new_life(restart: int) -> int:
    return (restart + 1) << 44 | time.time_ns() // 1_000_000 % (1 << 44)
