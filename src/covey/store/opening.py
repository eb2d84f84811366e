"""Enters a run in the store: a new one, or an unfinished one once more."""

import os
import time
from collections.abc import Iterable

from msgspec.structs import replace

from covey.model.matrix import Matrix
from covey.model.request import RunRequest
from covey.store.database import Database, for_each_row
from covey.store.liveness import RunLock
from covey.system.ipc import pack

NOT_BEGUN = "it has not begun"


def _row(database: Database, request: RunRequest, matrix: Matrix, slots: int) -> tuple[object, ...]:
    """The suite's path is relative, so that a project can be moved with its store."""
    recipe = request.recipe
    folder = os.fsencode(os.path.realpath(database.folder))
    if recipe.path and not recipe.is_uploaded:
        recipe = replace(recipe, path=os.path.relpath(recipe.path, folder))
    return (
        time.time(),
        len(matrix.positions()),
        matrix.extent,
        slots,
        pack(replace(request, recipe=recipe)),
        pack(matrix),
    )


def open_new(
    database: Database, request: RunRequest, matrix: Matrix, slots: int, scratch_root: str
) -> tuple[int, RunLock]:
    row = _row(database, request, matrix, slots)
    with database.transaction() as connection:
        insert = "INSERT INTO runs (started, tasks, extent, slots, request, matrix) VALUES (?, ?, ?, ?, ?, ?)"
        number = connection.execute(insert, row).lastrowid or 0
        return number, RunLock(database.folder, number, scratch_root)


def open_uploaded(database: Database, number: int, request: RunRequest, matrix: Matrix, digests: Iterable[str]) -> None:
    """Enters a server's run as one that awaits its resume, and keeps its files. One that is there keeps its results."""
    row = _row(database, request, matrix, 0)
    with database.transaction() as connection:
        columns = "number, started, tasks, extent, slots, request, matrix"
        connection.execute(f"INSERT OR IGNORE INTO runs ({columns}) VALUES (?, ?, ?, ?, ?, ?, ?)", (number, *row))
        update = "UPDATE runs SET ended = ifnull(ended, ifnull(resumed, started)), stop_reason = ? WHERE number = ?"
        connection.execute(update, (NOT_BEGUN, number))
        for_each_row(connection, "INSERT OR IGNORE INTO uses {}", [(number, digest) for digest in digests])


def close_idle(database: Database, number: int, reason: str) -> None:
    """Ends a server's run between two of its stretches."""
    with database.transaction() as connection:
        update = "UPDATE runs SET ended = ifnull(ended, ?), stop_reason = ? WHERE number = ?"
        connection.execute(update, (time.time(), reason, number))


def open_again(
    database: Database,
    number: int,
    request: RunRequest,
    matrix: Matrix,
    slots: int,
    seconds: float,
    moves: list[tuple[int, int | None]],
) -> None:
    """`moves` has a result's new position, or None to drop it, wherever that is not its old one."""
    row = _row(database, request, matrix, slots)
    with database.transaction() as connection:
        dropped = [(old,) for old, new in moves if new is None]
        for_each_row(connection, f"DELETE FROM results WHERE run = {number} AND position IN ({{}})", dropped)
        # By way of negative positions, since a new one may be another result's old one.
        moved = ((-1 - new, number, old) for old, new in moves if new is not None)
        connection.executemany("UPDATE results SET position = ? WHERE run = ? AND position = ?", moved)
        connection.execute("UPDATE results SET position = -1 - position WHERE run = ? AND position < 0", [number])
        connection.execute(
            """UPDATE runs SET resumed = ?, tasks = ?, extent = ?, slots = ?, request = ?, matrix = ?,
            earlier_seconds = ?, ended = NULL, stop_reason = '', warnings = NULL WHERE number = ?""",
            (*row, seconds, number),
        )
