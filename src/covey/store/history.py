"""What earlier runs say about how long tasks take, and which were red."""

import sqlite3
from collections.abc import Collection, Container, Iterable
from typing import Annotated

from msgspec import Meta

from covey.model.ids import without_repeat
from covey.model.result import TaskRecord
from covey.model.verdict import Verdict
from covey.store.database import Database, for_each_row

SLOW = 0.02
"""Below this many seconds, a task's place in the order makes no difference."""
FEW_TASKS = 900
"""So many ids fit one query in any SQLite."""
_MOST = 5000

History = dict[str, tuple[bool, float]]
"""By id: whether it was red, and its seconds."""


def load_history(database: Database, few_ids: Collection[str] | None) -> History:
    """Of these tasks; without any, of the few thousand longest red ones and as many green ones."""
    query = "SELECT id, red, seconds FROM history WHERE "
    kind = list[tuple[str, int, Annotated[float, Meta(gt=-1e11, lt=1e11)]]]
    if few_ids is not None:
        rows = database.rows(kind, query + f"id IN ({','.join('?' * len(few_ids))})", [*few_ids])
    else:
        query += f"red = ? ORDER BY seconds DESC LIMIT {_MOST}"
        rows = [*database.rows(kind, query, [False]), *database.rows(kind, query, [True])]
    return {id: (bool(red), seconds) for id, red, seconds in rows}


def update_history(
    connection: sqlite3.Connection, run: int, records: Iterable[TaskRecord], known: Container[str]
) -> None:
    notable = []
    no_longer = []
    for record in records:
        last = record.attempts[-1] if record.attempts else None
        if not last or record.verdict is Verdict.CANCELLED:
            continue
        # A cached result keeps the time of the attempt that ran, which is what a miss will cost.
        if record.verdict.red or last.seconds >= SLOW:
            notable.append((without_repeat(record.id), run, record.verdict.red, last.seconds))
        elif known and (id := without_repeat(record.id)) in known:
            no_longer.append((id,))
    for_each_row(connection, "DELETE FROM history WHERE id IN ({})", no_longer)
    for_each_row(connection, "INSERT OR REPLACE INTO history {}", notable)
