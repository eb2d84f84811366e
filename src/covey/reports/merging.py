"""Makes one stored run of the files that --json wrote for its shards."""

import itertools
import signal
import time
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec import Struct

from covey.model import failure
from covey.model.attempt import Attempt, Case, Contents, StoredOutput, add_content, pack_series, set_cases
from covey.model.command import Command
from covey.model.errors import InputError
from covey.model.found_test import FoundTest, RunnerSpec
from covey.model.ids import parse_task_id, root_id, split_id, task_id
from covey.model.matrix import FieldTables, Matrix, space_of
from covey.model.request import REPEAT_IN_SCOPE, Revision, RunRequest, Selection, SuiteSource, scope_without_repeat
from covey.model.result import TaskRecord
from covey.model.task import JudgeSpec, Task
from covey.model.text import count, join_truncated
from covey.model.verdict import SEVERITY, Verdict
from covey.reports.json_reading import MISSING_TASK, JsonRow, ShardTally, read_rows
from covey.store.database import Database
from covey.store.writer import RunWriter

_MAX_SECONDS = 1e9


class _EarlierAttempt(Struct):
    """An item of a row's `earlier_attempts`."""

    verdict: Verdict
    reason: str = ""
    seconds: float = 0.0
    lost: bool = False
    failure: str = ""


class _Row(JsonRow, gc=False):
    """All that a merged run takes from a line."""

    branch: str | None = None
    dirty: bool = False
    code: str = ""
    run_name: str = ""
    test: str | None = None
    device: str | None = None
    started: float | None = None
    slot: int | None = None
    exit_status: int | None = None
    notes: list[str] = []
    files: dict[str, int] = {}
    fields: dict[str, str] = {}
    series: dict[str, list[tuple[int, float | None]]] = {}
    earlier_attempts: list[_EarlierAttempt] = []
    attempt_verdict: Verdict | None = None
    stdout: str = ""
    stderr: str = ""
    diff: str = ""
    output: str = ""
    reproduce: str = ""


class MergedRun:
    """The results of several shards, of which each task has its worst. Raises InputError if they are not of one run."""

    def __init__(self, files: Mapping[str, str | bytes], name: str = "") -> None:
        """`files` has each path by what messages call it."""
        self._tally = ShardTally()
        self._tasks: dict[str, _Row] = {}
        self._cases: dict[str, list[_Row]] = defaultdict(list)  # by their task's id
        self._of_shards: dict[str | None, _Row] = {}  # a row of each, by its selection
        self._starts: dict[str | None, float] = {}  # each shard's first start, by its selection
        self._slots: dict[tuple[str | None, int | None], int] = {}  # the merged number of each shard's slot
        self.warnings = [
            f"{label} is empty, as a killed run leaves it"
            for label, path in files.items()
            if not self._read(path, label)
        ]
        scope = self._check_one_run(join_truncated(list(files), 3))
        self.stop_reason = "; ".join(itertools.islice(self._gaps(), 3))
        if self.stop_reason:
            self._tasks[MISSING_TASK] = _Row(MISSING_TASK, Verdict.CANCELLED, self.stop_reason, attempts=0)
        if kept := sum(bool(row.files) for row in self._tasks.values()):
            self.warnings.append(
                f"the files that {count(kept, 'task')} kept from {{out}} are only in the shards' stores"
            )
        repeat = REPEAT_IN_SCOPE.search(scope)
        source = SuiteSource("python", label=scope_without_repeat(scope))
        self.request = RunRequest(source, Selection(repeat=repeat and int(repeat[1])), is_merged=True)
        self.request.name = name or next(iter(self._of_shards.values())).run_name
        self.request.revision = self._revision()
        self.matrix = _matrix_of([id for id in self._tasks if root_id(id) == id])
        self.matrix.fields = _fields_of(self._tasks.values())
        self.seconds = max((self._offset(row) + (row.seconds or 0) for row in self._tasks.values()), default=0.0)
        self.seconds = min(max(self.seconds, 0.0), _MAX_SECONDS)

    @property
    def tasks(self) -> int:
        return len(self._tasks)

    @property
    def slots(self) -> int:
        return len(self._slots)

    def _read(self, path: str | bytes, label: str) -> bool:
        """Adds a file's rows, and says whether it has any."""
        row = None
        chosen = ""  # the task whose cases follow, if it is the worst so far
        for row in read_rows(path, label, _Row):
            self._tally.add(row)
            if row.id and not row.is_task:
                if chosen == split_id(row.id)[0]:
                    self._cases[chosen].append(row)
                continue
            self._of_shards.setdefault(row.selection, row)
            if row.started and not row.cached:
                self._starts[row.selection] = min(row.started, self._starts.get(row.selection, row.started))
                self._slots.setdefault((row.selection, row.slot), len(self._slots))
            earlier = self._tasks.get(row.id)
            chosen = ""
            if row.id and (not earlier or _severity(row) > _severity(earlier)):
                chosen = row.id
                self._tasks[row.id] = row
                self._cases.pop(row.id, None)
        return row is not None

    def _check_one_run(self, label: str) -> str:
        """Returns the selection of the whole run."""
        tally = self._tally
        selections = tally.selections
        if not self._tasks and not selections:
            raise InputError(f"there is no result in {label}; a run that is killed leaves its --json file empty")
        tally.check_no_run_twice(label)
        whole = tally.whole_selection()
        if not whole and len(selections) > 1:
            names = join_truncated([repr(selection or "the whole suite") for selection in selections], 3)
            raise InputError(f"these are not the shards of one run: {names}; merge only those of one command")
        if len(commits := {row.commit[:10] for row in self._of_shards.values() if row.commit}) > 1:
            raise InputError(
                f"the shards are of different commits, {join_truncated(sorted(commits), 3)}; run them anew"
            )
        return whole[0] if whole else selections[0] or ""

    def _gaps(self) -> Iterator[str]:
        if (whole := self._tally.whole_selection()) and (missing := self._tally.missing_shards()):
            numbers = join_truncated([*map(str, missing)], 10)
            yield f"shard {numbers} of {whole[1]} {'are' if missing[1:] else 'is'} missing"
        elif self.warnings and not whole:
            yield self.warnings[0]
        yield from (f"it {gap}" for gap in self._tally.gaps())
        if cancelled := sum(row.verdict is Verdict.CANCELLED for row in self._tasks.values()):
            yield f"a shard has stopped, with {count(cancelled, 'task')} cancelled"

    def _revision(self) -> Revision:
        rows = list(self._of_shards.values())
        known = next((row for row in rows if row.commit), rows[0])
        codes = sorted({row.code for row in rows})
        code = f"{zlib.crc32(repr(codes).encode()):08x}-{known.commit}" if all(codes) else ""
        return Revision(known.commit or "", known.branch or "", any(row.dirty for row in rows), code)

    def _offset(self, row: _Row) -> float:
        """Returns how long after its shard's first task a task has started."""
        return row.started - self._starts[row.selection] if row.started and not row.cached else 0.0

    def store(self, database: Database, number: int, started: float) -> None:
        """Writes the results into a run that has just been opened with this one's request and matrix, and ends it."""
        writer = RunWriter(database, number, known_ids={}, on_stored=lambda _: None)
        children = itertools.count(self.matrix.extent)
        with_tests = {root_id(id) for id, row in self._tasks.items() if row.test is not None}
        try:
            for id, row in self._tasks.items():
                position = self.matrix.position_of(id) if root_id(id) == id else next(children)
                assert position is not None
                contents: Contents = {}
                task = Task(id, Command(b""), JudgeSpec(), test=None if row.test is None else FoundTest(row.test))
                task.runner = RunnerSpec("", []) if root_id(id) in with_tests else None
                attempts = self._attempts(row, started, contents) if row.attempts else []
                record = TaskRecord(position, id, row.verdict, row.reason, task if attempts else None, attempts)
                writer.add(record, contents, ())
        finally:
            writer.close(self.stop_reason, self.warnings, self.slots, self.seconds)

    def _attempts(self, row: _Row, run_started: float, contents: Contents) -> list[Attempt]:
        slot = self._slots.get((row.selection, row.slot), 0)
        started = run_started + self._offset(row)
        worker = row.worker or ""
        attempts = [
            Attempt(
                number=number,
                verdict=each.verdict,
                reason=each.reason,
                worker=worker,
                slot=slot,
                started=started,
                seconds=each.seconds,
                lost=each.lost,
                failure=each.failure,
            )
            for number, each in enumerate(row.earlier_attempts, 1)
        ]
        verdict = row.own_verdict or row.attempt_verdict or row.verdict
        if verdict is Verdict.FLAKY and attempts:
            verdict = Verdict.PASS
        last = Attempt(
            number=len(attempts) + 1,
            verdict=verdict,
            reason=row.reason,
            worker=worker,
            slot=slot,
            started=started,
            seconds=row.seconds or 0.0,
            cpu_seconds=row.cpu_seconds,
            peak_memory=row.peak_memory,
            exit_status=row.exit_status,
            signal=signal.Signals.__members__.get(row.signal or ""),
            device=row.device or "",
            cached=row.cached,
            is_continued=row.continued,
            notes=row.notes,
            failure=row.failure or "",
            reproduce=row.reproduce,
            metrics={name: _or_nan(value) for name, value in (row.metrics or {}).items()},
        )
        if row.series:
            series = {name: [(at, _or_nan(value)) for at, value in own] for name, own in row.series.items()}
            last.series = add_content(contents, pack_series(series))
        last.stdout = _stored(row.stdout, contents)
        last.stderr = _stored(row.stderr, contents)
        last.diff = add_content(contents, row.diff.encode()) if row.diff else ""
        last.children = add_content(contents, b"") if row.own_verdict else ""
        if cases := self._cases.get(row.id):
            set_cases(last, [*map(_case, cases)], contents)
        return [*attempts, last]

    def start_time(self) -> float:
        """Returns the start time that makes the merged run end now."""
        return time.time() - self.seconds


def _severity(row: _Row) -> tuple[bool, int]:
    """Orders the results of one task in several shards. Its own failure says more than its children's."""
    return (row.own_verdict or row.verdict).red, SEVERITY[row.verdict]


def _or_nan(value: float | None) -> float:
    return float("nan") if value is None else value


def _stored(text: str, contents: Contents) -> StoredOutput | None:
    data = text.encode()
    return StoredOutput(add_content(contents, data), len(data)) if data else None


def _case(row: _Row) -> Case:
    kinds = row.failure or ""
    own = failure.of_case(failure.crash_in(kinds), failure.subtests_in(kinds))
    return Case(split_id(row.id)[1] or "", row.verdict, row.reason, row.seconds, row.output, own)


def _matrix_of(ids: Sequence[str]) -> Matrix:
    """Returns a matrix with just these tasks."""
    points: dict[str, list[dict[str, str]]] = defaultdict(list)
    for id in ids:
        name, point = parse_task_id(id)
        others = points[name]
        if task_id(name, point) != id or (others and others[0].keys() != point.keys()):
            raise InputError(
                f"{id} is no id of a task, or its axes differ between the shards; merge those of one suite"
            )
        others.append(point)
    spaces = {}
    for name, own in points.items():
        rows = sorted((tuple(point.values()) for point in own), key=lambda row: [*map(_natural, row)])
        spaces[name] = space_of(rows, list(own[0]))
    return Matrix(spaces)


def _fields_of(rows: Iterable[_Row]) -> dict[str, FieldTables]:
    """Returns the fields of the axes' values, without those that depend on the value of another axis."""
    texts: dict[tuple[str, str, str], set[str]] = defaultdict(set)
    for row in rows:
        point = parse_task_id(row.id)[1] if row.fields else {}
        for name, text in row.fields.items():
            axis, _, key = name.partition(".")
            texts[axis, point.get(axis, ""), key].add(text)
    found: dict[str, FieldTables] = {}
    for (axis, value, key), own in texts.items():
        if len(own) == 1:
            found.setdefault(axis, FieldTables([], {})).tables.setdefault(value, {})[key] = own.pop()
    return found


def _natural(value: str) -> tuple[int, str]:
    return len(value) if value.isdecimal() else 0, value
