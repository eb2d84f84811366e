"""Stores which tasks were slow or red when they last ran, to order the next run. The table is called `history`."""

import sqlite3
from collections.abc import Collection, Container
from typing import Annotated

from msgspec import Meta

from covey.model.ids import without_repeat
from covey.model.result import TaskRecord
from covey.model.verdict import GREEN, Verdict
from covey.store.database import Database, for_each_row

_MIN_SECONDS = 0.02  # below this, a task's place in the order makes no difference
MAX_IDS_PER_QUERY = 900  # so many ids fit one query in any SQLite
_MAX_LOADED = 5000

LastResult = tuple[str, bool, float, bool]  # a task's id, whether it was red, its seconds, and whether to store it
LastResults = dict[str, tuple[bool, float]]  # by id: whether the task was red, and its seconds


def load_last_results(database: Database, few_ids: Collection[str] | None) -> LastResults:
    """Returns the last results of these tasks, or with None those of the few thousand longest red and green ones."""
    query = "SELECT id, red, seconds FROM history WHERE "
    kind = list[tuple[str, int, Annotated[float, Meta(gt=-1e11, lt=1e11)]]]
    if few_ids is not None:
        rows = database.rows(kind, query + f"id IN ({','.join('?' * len(few_ids))})", [*few_ids])
    else:
        query += f"red = ? ORDER BY seconds DESC LIMIT {_MAX_LOADED}"
        rows = [*database.rows(kind, query, [False]), *database.rows(kind, query, [True])]
    return {id: (bool(red), seconds) for id, red, seconds in rows}


def last_result_of(record: TaskRecord, known: Container[str]) -> LastResult | None:
    """Returns what the table is to learn of a result: that it was slow or red, or that a `known` task no longer is."""
    if not record.attempts or record.verdict is Verdict.CANCELLED:
        return None
    # A cached result keeps the time of the attempt that ran, which is what a miss will cost.
    seconds = record.attempts[-1].seconds
    id = without_repeat(record.id)
    is_red = record.verdict not in GREEN
    is_notable = is_red or seconds >= _MIN_SECONDS
    return (id, is_red, seconds, is_notable) if is_notable or id in known else None


def update_last_results(connection: sqlite3.Connection, run: int, results: list[LastResult]) -> None:
    """Stores the tasks that were slow or red, and drops the others."""
    # sqlite3 binds an int much more quickly than a bool.
    notable = [(id, run, int(is_red), seconds) for id, is_red, seconds, is_notable in results if is_notable]
    no_longer_notable = [(id,) for id, _, _, is_notable in results if not is_notable]
    for_each_row(connection, "DELETE FROM history WHERE id IN ({})", no_longer_notable)
    for_each_row(connection, "INSERT OR REPLACE INTO history {}", notable)
