"""Writes a run's row in the `runs` table when the run is started, submitted to a server, or resumed."""

import os
import time
from collections.abc import Iterable

from msgspec.structs import replace

from covey.model.matrix import Matrix
from covey.model.request import RunRequest
from covey.store.database import Database, for_each_row
from covey.store.liveness import RunLock
from covey.system.ipc import pack

NOT_BEGUN = "it has not begun"  # the stop reason of a server's run that waits for its first job; stored and compared


def _run_row(database: Database, request: RunRequest, matrix: Matrix, slots: int) -> tuple[object, ...]:
    """Returns the values of the columns started (or resumed), tasks, extent, slots, request and matrix."""
    source = request.recipe
    if source.path and not source.is_uploaded:  # relative, so that a project can be moved with its store
        folder = os.fsencode(os.path.realpath(database.folder))
        request = replace(request, recipe=replace(source, path=os.path.relpath(source.path, folder)))
    return time.time(), len(matrix.positions()), matrix.extent, slots, pack(request), pack(matrix)


def open_new(
    database: Database, request: RunRequest, matrix: Matrix, slots: int, scratch_root: str
) -> tuple[int, RunLock]:
    """Adds a run, and returns its number and its lock, which is taken before any reader can see the run."""
    row = _run_row(database, request, matrix, slots)
    with database.transaction() as connection:
        insert = "INSERT INTO runs (started, tasks, extent, slots, request, matrix) VALUES (?, ?, ?, ?, ?, ?)"
        number = connection.execute(insert, row).lastrowid or 0
        return number, RunLock(database.folder, number, scratch_root)


def open_uploaded(database: Database, number: int, request: RunRequest, matrix: Matrix, digests: Iterable[str]) -> None:
    """Adds a server's run as one that awaits its resume, and keeps its files. An existing run keeps its results."""
    row = _run_row(database, request, matrix, slots=0)
    with database.transaction() as connection:
        columns = "number, started, tasks, extent, slots, request, matrix"
        connection.execute(f"INSERT OR IGNORE INTO runs ({columns}) VALUES (?, ?, ?, ?, ?, ?, ?)", (number, *row))
        update = "UPDATE runs SET ended = ifnull(ended, ifnull(resumed, started)), stop_reason = ? WHERE number = ?"
        connection.execute(update, (NOT_BEGUN, number))
        for_each_row(connection, "INSERT OR IGNORE INTO uses {}", [(number, digest) for digest in digests])


def close_idle(database: Database, number: int, reason: str) -> None:
    """Ends a server's run while no job is coordinating it."""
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
    """Reopens a run to resume it. `moves` pairs a result's old position with its new one, or with None to drop it."""
    row = _run_row(database, request, matrix, slots)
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
