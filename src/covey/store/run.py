"""Reads a run and its results from the store. The functions after the class are for covey's use, not the public's."""

from __future__ import annotations

import contextlib
import functools
import os
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, msgpack

from covey.files.blobs import DamagedStore
from covey.model.attempt import Attempt
from covey.model.errors import InputError
from covey.model.failure import FAILING_CASES
from covey.model.history import Flaky, FlakyTable, History
from covey.model.ids import split_id, task_id, with_turn, without_repeat
from covey.model.matrix import Matrix
from covey.model.request import RunRequest, are_comparable
from covey.model.result import Result, ResultOrigin, TaskRecord, cases_of, failure_of, stands_for_children
from covey.model.task import Task
from covey.model.text import escape_surrogates
from covey.model.verdict import Verdict
from covey.store.database import (
    UNDECODABLE,
    Database,
    damaged,
    read_content,
    rest_of_result,
    results_by,
    without_checksum,
)
from covey.store.liveness import is_alive

_PAGE_ROWS = 1000
_COLUMNS = "position, id, verdict, reason, task, attempts"
_BY_POSITION = results_by("position")
RowKind = Literal["all", "notable", "verdicts"]
_FullRows = list[tuple[int, str, str, str, bytes, bytes]]
_HAS_DETAILS = (
    " OR ".join(f"instr(attempts, CAST('{key}' AS BLOB))" for key in ("case_counts", "notes", "children", "cache_note"))
    + " OR instr(task, CAST('quarantine' AS BLOB))"
)
_ROW_QUERIES: dict[RowKind, tuple[str, str, Any]] = {  # the columns, the condition, and the type of the rows
    "all": (_COLUMNS, "1", _FullRows),
    "notable": (_COLUMNS, f"(verdict != 'pass' OR {_HAS_DETAILS})", _FullRows),
    "verdicts": ("position, id, verdict", "1", list[tuple[int, str, str]]),
}
_Seconds = Annotated[float, Meta(gt=-1e11, lt=1e11)]  # a larger one is damaged: as a time, it is after the year 5138
_Count = Annotated[int, Meta(ge=0, lt=1 << 32)]
_RunRow = tuple[_Seconds, _Seconds, _Seconds | None, str, _Count, bytes | None, _Count, _Count, _Count]
_VERDICTS = {str(verdict): verdict for verdict in Verdict}
T = TypeVar("T")


class Run:
    """One execution of a selection of tasks. Its own fields are those of the moment it was opened."""

    number: int
    state: Literal["running", "finished", "stopped", "died"]
    stop_reason: str
    started: float  # seconds since the epoch
    seconds: float | None  # None for a run that died
    tasks: int  # with the children that have a result
    slots: int
    warnings: list[str]  # rules and listed entries that matched nothing

    def __init__(self, database: Database, number: int) -> None:
        self._database = database
        self.number = number
        # In this order, or a run that ends between the two would seem to have died.
        alive = is_alive(database.folder, number)
        query = """SELECT started, ifnull(resumed, started) - earlier_seconds, ended, stop_reason, slots,
            warnings, extent, tasks, (SELECT count(*) FROM results WHERE run = number AND position >= extent)
            FROM runs WHERE number = ?"""
        rows = database.rows(list[_RunRow], query, [number]) if 0 < number < 1 << 62 else []
        if not rows:
            raise InputError(f"there is no run {number} in {database.label}; `covey runs` lists them")
        self.started, since, ended, self.stop_reason, self.slots, warnings, self._extent = rows[0][:-2]
        self._own_tasks, children = rows[0][-2:]
        self.tasks = self._own_tasks + children
        read = functools.partial(read_content, database)
        self._origin = ResultOrigin(database.folder, number, read, lazy_request(self), matrix=lambda: self._matrix)
        self.warnings = self._decode(warnings, list[str]) if warnings else []
        self._ended = ended
        # Another process can tell only by the wall clock how long a run has gone on, and that may have been set back.
        if ended is not None:
            self.state = "stopped" if self.stop_reason else "finished"
            self.seconds = max(0.0, ended - since)
        elif alive or is_alive(database.folder, number):
            self.state = "running"
            self.seconds = max(0.0, time.time() - since)
        else:
            self.state = "died"
            self.seconds = None
            self.stop_reason = "covey was killed, or lost its store"

    def __repr__(self) -> str:
        return f"<Run {self.number} {self.state}>"

    @cached_property
    def name(self) -> str:
        """What --name has called it."""
        return request_of(self).name

    @cached_property
    def commit(self) -> str:
        """The full hash of its checkout's commit; empty if there was none."""
        return request_of(self).revision.commit

    @cached_property
    def branch(self) -> str:
        return request_of(self).revision.branch

    @cached_property
    def dirty(self) -> bool:
        """Whether a tracked file differed from the commit."""
        return request_of(self).revision.dirty

    @cached_property
    def counts(self) -> Mapping[Verdict, int]:
        """The number of tasks with each verdict; 0 for a verdict that none has."""
        counts = Counter[Verdict]()
        query = f"""SELECT verdict, count(*), max(position) FROM (
            SELECT verdict, position FROM {_BY_POSITION} WHERE run = ? AND position > ? ORDER BY position LIMIT 50000
        ) GROUP BY verdict"""
        after = -1
        while rows := self._database.rows(list[tuple[Verdict, int, int]], query, (self.number, after)):
            counts.update({verdict: number for verdict, number, _ in rows})
            after = self._check_advances(after, max(row[2] for row in rows))
        self._check_not_removed()
        if self.state == "finished" and counts.total() != self.tasks:
            self._check_not_resumed()
            raise self._damaged()
        if self.state != "running" and counts.total() < self.tasks:
            counts[Verdict.CANCELLED] += self.tasks - counts.total()
        return counts

    @property
    def ok(self) -> bool:
        """Whether every task has a result, and all are green."""
        green = sum(number for verdict, number in self.counts.items() if not verdict.red)
        return green == self.tasks and self.state != "running"

    def results(self) -> Iterator[Result]:
        """Yields the results in the suite's order, then children. Once over, tasks that never started are cancelled."""
        recorded = recorded_results(self)
        if self.state in ("running", "finished"):
            yield from recorded
            return
        next_result = next(recorded, None)
        for position in self._matrix.positions():
            if next_result and next_result._record.position == position:
                yield next_result
                next_result = next(recorded, None)
            else:
                yield self._never_started(position, task_id(*self._matrix.at(position)))
        if next_result:
            yield next_result
        yield from recorded

    def result(self, id: str) -> Result:
        """Returns a task's result, or raises KeyError if the run has none for it."""
        if row := self._row(escape_surrogates(id)):
            return self._result(*row)
        if self.state in ("stopped", "died") and (position := self._matrix.position_of(id)) is not None:
            return self._never_started(position, id)
        raise KeyError(id)

    @cached_property
    def _matrix(self) -> Matrix:
        return self._decode(self._packed("matrix"), Matrix, is_packed=True)

    def _rows(self, kind: RowKind) -> Iterator[Any]:
        after: int | None = -1
        seen = 0
        while after is not None:
            rows, next_after = self._page(kind, after)
            after = None if next_after is None else self._check_advances(after, next_after)
            seen += len(rows)
            yield from rows
        # A damaged index hides rows without an error, and the rest might all be green.
        if self.state == "finished" and kind != "notable" and seen != self.tasks:
            self._check_not_resumed()
            raise self._damaged()

    def _check_advances(self, before: int, after: int) -> int:
        """Returns `after` if it is further on. A damaged index could otherwise give the same page for ever."""
        if after <= before:
            raise self._damaged()
        return after

    def _decode(self, data: bytes, kind: type[T], is_packed: bool = False) -> T:
        try:
            return msgpack.decode(zlib.decompress(data) if is_packed else data, type=kind)
        except UNDECODABLE:
            raise self._damaged() from None

    def _damaged(self) -> DamagedStore:
        return damaged(self._origin.folder)

    # The methods that read the database. A server's client overrides these, and `counts`.

    def _packed(self, column: Literal["matrix", "request"]) -> bytes:
        rows = self._database.rows(list[tuple[bytes]], f"SELECT {column} FROM runs WHERE number = ?", [self.number])
        self._check_not_removed()
        return rows[0][0]

    def _row(self, id: str) -> Sequence[Any] | None:
        query = f"SELECT {_COLUMNS} FROM {results_by('id')} WHERE run = ? AND id = ?"
        return next(iter(self._database.rows(_FullRows, query, (self.number, id))), None)

    def _page(self, kind: RowKind, after: int, most: int = _PAGE_ROWS) -> tuple[Sequence[Any], int | None]:
        """Returns the rows after a position, and the position to ask with next if there may be more."""
        columns, condition, row_type = _ROW_QUERIES[kind]
        query = f"SELECT {columns} FROM {_BY_POSITION} WHERE run = ? AND position > ? AND {condition}"
        rows = self._database.rows(row_type, f"{query} ORDER BY position LIMIT {most}", (self.number, after))
        if kind == "verdicts" and any(row[2] not in _VERDICTS for row in rows):
            raise self._damaged()
        if len(rows) == most:
            return rows, rows[-1][0]
        self._check_not_removed()
        return rows, None

    def _cached_count(self) -> int:
        query = "SELECT count(*) FROM results WHERE run = ? AND position BETWEEN ? AND ? AND instr(attempts, ?)"
        mark = msgpack.encode({"cached": True})[1:]
        steps = range(0, self._extent + self.tasks, 50_000)
        return sum(self._database.query(query, (self.number, at, at + steps.step - 1, mark))[0][0] for at in steps)

    def _parent_counts(self) -> Mapping[Verdict, int]:
        if self.tasks == self._own_tasks:  # it has no child
            return {}
        return Counter(result.verdict for result in notable_results(self) if stands_for_children(result))

    def _earlier(self) -> Iterator[Run]:
        return (Run(self._database, number) for number in run_numbers(self._database)[::-1] if number < self.number)

    def _known_flaky(self) -> list[Flaky]:
        from covey.store.flakiness import flaky_before

        red = (id for _, id, verdict in recorded_verdicts(self) if _VERDICTS[verdict].red)
        return flaky_before(self._database, self.number, red)

    def _histories(self, ids: Sequence[str]) -> Mapping[str, History]:
        from covey.store.history import histories_until

        return histories_until(self._database, self.number, request_of(self), ids)

    def _flaky_so_far(self) -> FlakyTable | None:
        from covey.store.flakiness import flaky_table
        from covey.store.history_format import folder_in_history

        return flaky_table(self._database, folder=folder_in_history(request_of(self)), until=self.number)

    def _check_not_resumed(self) -> None:
        if Run(self._database, self.number)._ended != self._ended:
            raise InputError(f"run {self.number} was resumed while it was being read; try again when it has ended")

    def _check_not_removed(self) -> None:
        """Raises InputError if the run has been removed, since it would then read as a run without failures."""
        if not self._database.query("SELECT 1 FROM runs WHERE number = ?", [self.number]):
            raise InputError(f"run {self.number} has been removed from {self._database.label}")

    def _result(self, position: int, id: str, verdict: str, reason: str, task: bytes, attempts: bytes) -> Result:
        try:
            task = without_checksum(task, rest_of_result(id, verdict, reason, attempts))
            decode_task, decode_attempts = _row_decoders()
            record = TaskRecord(position, id, Verdict(verdict), reason, decode_task(task), decode_attempts(attempts))
        except UNDECODABLE:
            raise self._damaged() from None
        return Result(record, self._origin)

    def _never_started(self, position: int, id: str) -> Result:
        cause = "has no result" if self.state == "died" else "never started"
        return Result(TaskRecord(position, id, Verdict.CANCELLED, f"{cause}: {self.stop_reason}"), self._origin)


def recorded_results(run: Run) -> Iterator[Result]:
    """Yields the results that have a row in the store."""
    return (run._result(*row) for row in run._rows("all"))


def notable_results(run: Run) -> Iterator[Result]:
    """Yields all results but the plain passes, which have no details and are by far the most."""
    return (run._result(*row) for row in run._rows("notable"))


def recorded_verdicts(run: Run) -> Iterator[tuple[int, str, str]]:
    """Yields the position, id and verdict of each stored result."""
    return run._rows("verdicts")


def turns_of(run: Run, id: str) -> list[Result]:
    """Returns a task's result, or with --repeat that of each turn. The id may be that of any turn."""
    id = without_repeat(id)
    with contextlib.suppress(KeyError):
        return [run.result(id)]
    turns = []
    for turn in range(1, (request_of(run).selection.repeat or 0) + 1):
        with contextlib.suppress(KeyError):
            turns.append(run.result(with_turn(id, turn)))
    return turns


def matrix_of(run: Run) -> Matrix:
    return run._matrix


def folder_of(run: Run) -> str:
    """Returns the folder of the run's store, or its server's URL."""
    return run._origin.folder


def store_option(run: Run) -> tuple[str, str]:
    """Returns the flag and value by which a command finds the run's store."""
    return run._origin.option


def run_numbers(database: Database, with_probes: bool = False) -> list[int]:
    query = "SELECT number FROM runs WHERE ? OR NOT is_probe ORDER BY number"
    return [number for (number,) in database.rows(list[tuple[int]], query, [with_probes])]


def request_of(run: Run) -> RunRequest:
    return run._origin.request()


def lazy_request(run: Run) -> Callable[[], RunRequest]:
    """Returns a function that reads the run's request, once."""

    @functools.cache
    def read() -> RunRequest:
        request = run._decode(run._packed("request"), RunRequest, is_packed=True)
        folder = os.fsencode(os.path.realpath(folder_of(run)))
        source = request.source
        source.path = source.path and os.path.normpath(os.path.join(folder, source.path))
        return request

    return read


def cached_count(run: Run) -> int:
    return run._cached_count()


def parent_counts(run: Run) -> Mapping[Verdict, int]:
    """Returns how many results with each verdict only sum up their children, and so are not shown as tasks."""
    return run._parent_counts()


def earlier_runs(run: Run) -> Iterator[Run]:
    """Yields the runs before this one, the latest first."""
    return run._earlier()


def comparable_run(run: Run, passed_over: list[int]) -> Run | None:
    """Returns the latest earlier run with the same suite, name and selection, and lists those in between."""
    request = request_of(run)
    between: list[int] = []
    for other in earlier_runs(run):
        if other.name == run.name and are_comparable(request, request_of(other)):
            passed_over += between
            return other
        between.append(other.number)
    return None


def first_whole(runs: Iterable[Run], passed_over: list[int]) -> Run | None:
    """Returns the first that is no --failed run, which has only what was red already, and lists those before it."""
    between: list[int] = []
    for run in runs:
        if not request_of(run).failed_in:
            passed_over += between
            return run
        between.append(run.number)
    return None


def run_before(run: Run, passed_over: list[int]) -> Run | None:
    """Returns the run that `covey diff` compares this one with, and lists those in between."""
    return comparable_run(run, passed_over) or first_whole(run._earlier(), passed_over) or next(run._earlier(), None)


def histories(run: Run, ids: Sequence[str]) -> Mapping[str, History]:
    """Returns by id the results up to this run of the first of these tasks and cases, as many as are quick to read."""
    return run._histories(ids)


def flaky_so_far(run: Run) -> FlakyTable | None:
    """Returns what `covey flaky` said just after this run, or None if the reader may not see the other runs."""
    return run._flaky_so_far()


def known_flaky(run: Run) -> dict[str, Flaky]:
    """Returns by id those of the run's red tasks, and of their cases, that earlier runs have shown to be flaky.

    A task that is red only for its cases is among them if all of those are.
    """
    known = {flaky.id: flaky for flaky in run._known_flaky()}
    for task in {split_id(id)[0] for id in known}:
        for result in turns_of(run, task):
            if failure_of(result) == FAILING_CASES:
                of_cases = [known.get(without_repeat(case.id)) for case in cases_of(result) if case.verdict.red]
                known.pop(task, None)
                if of_cases and all(of_cases) and of_cases[0]:
                    known[task] = of_cases[0]
    return known


def result_again(run: Run, id: str) -> Result:
    """Returns a result that `results` has given. If its id does not lead to it, an index is damaged."""
    try:
        return run.result(id)
    except KeyError:
        run._check_not_resumed()
        raise run._damaged() from None


@functools.cache
def _row_decoders() -> tuple[Callable[[bytes], Task | None], Callable[[bytes], list[Attempt]]]:
    """Returns the decoders of a task and of its attempts. They are slow to make, and a green run needs neither."""
    return msgpack.Decoder(Task | None).decode, msgpack.Decoder(list[Attempt]).decode
