"""The results that tasks get if their run dies first. They wait in `results`, under the run's number negated."""

import sqlite3
from collections.abc import Sequence

from covey.store.database import Database, for_each_row


def add_fallback(database: Database, number: int, row: Sequence[object]) -> None:
    """Returns once it is on the disk. `row` lacks the run."""
    with database.transaction() as connection:
        for_each_row(connection, "INSERT OR REPLACE INTO results {}", [(-number, *row)])


def use_fallbacks(database: Database, number: int) -> None:
    """For the tasks that have no result."""
    with database.transaction() as connection:
        connection.execute("UPDATE OR IGNORE results SET run = ? WHERE run = ?", (number, -number))
        drop_fallbacks(connection, number)


def drop_fallbacks(connection: sqlite3.Connection, number: int) -> None:
    connection.execute("DELETE FROM results WHERE run = ?", [-number])


def sweep_fallbacks(connection: sqlite3.Connection) -> None:
    connection.execute("DELETE FROM results WHERE run < 0 AND -run NOT IN (SELECT number FROM runs)")
