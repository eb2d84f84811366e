"""The sides of a diff: a stored run, a file that --json wrote, or a run's tasks with one value of an axis."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from covey.model.errors import InputError, suggest
from covey.model.history import Flaky
from covey.model.ids import escape, parse_task_id, root_id, task_id, without_repeat
from covey.model.request import scope_without_repeat
from covey.model.result import case_failures, cases_of, failure_of, record_of, stands_for_children
from covey.model.text import count, signal_name
from covey.model.verdict import NOT_RUN, SEVERITY, Verdict, worse
from covey.reports.json_reading import JsonRow, ShardTally, is_empty_file, read_rows
from covey.store.run import Run, known_flaky, matrix_of, request_of


class DiffSide:
    """A stored run, or a file that --json wrote. The turns of a repeated task count as one result, at their worst."""

    axis = ""
    """The axis whose values tell it from the other side, if any."""

    def __init__(self, source: Run | str | os.PathLike[str]) -> None:
        self._source = source
        self.label = f"run {source.number}" if isinstance(source, Run) else os.fspath(source)
        self.selection: str | None = None
        self.unfinished = ""
        self._loaded: list[JsonRow] | None = None

    def load(self) -> None:
        """Reads it now, for a comparison after a run that may remove it. Raises InputError."""
        self._loaded = list(self.entries())

    def entries(self) -> Iterator[JsonRow]:
        """Yields each task, followed by its cases. `selection` and `unfinished` are known after the last."""
        if self._loaded is not None:
            yield from self._loaded
            return
        source = self._source
        cancelled = 0
        for entry in self._of_run(source) if isinstance(source, Run) else self._of_file():
            cancelled += entry.verdict is Verdict.CANCELLED
            yield entry
        if cancelled and not self.unfinished:
            self.unfinished = f"has {count(cancelled, 'cancelled task')}"

    def turns(self) -> Iterator[JsonRow]:
        """Yields each turn of each task with its figures. `unfinished` is known after the last."""
        for _ in self.entries():  # which checks a file, and finds what is missing
            pass
        if not isinstance(self._source, Run):
            yield from read_rows(self.label, self.label, JsonRow)
            return
        for result in self._source.results():
            row = JsonRow(result.id, result.verdict, seconds=result.seconds, attempts=result.attempts)
            row.own_verdict = result.verdict if stands_for_children(result) else None
            row.worker = result.worker
            row.continued = any(each.is_continued for each in record_of(result).attempts[-1:])
            row.cpu_seconds = result.cpu_seconds
            row.peak_memory = result.peak_memory
            row.metrics = dict(result.metrics)
            yield row

    def own_id(self, id: str) -> str:
        """Returns an entry's real id, where `entries` has changed it to match the other side."""
        return id

    def known_flaky(self) -> dict[str, Flaky]:
        return known_flaky(self._source) if isinstance(self._source, Run) else {}

    def _of_run(self, run: Run) -> Iterator[JsonRow]:
        request = request_of(run)
        self.selection = scope_without_repeat(request.scope())
        self.unfinished = "is still running" if run.state == "running" else ""
        if request.is_merged and run.stop_reason:
            self.unfinished = f"is incomplete: {run.stop_reason}"
        return self._joined(_rows_of(run)) if request.selection.repeat else _rows_of(run)

    def _of_file(self) -> Iterator[JsonRow]:
        """Reads a file, which may be those of several shards joined."""
        tally = ShardTally()

        def rows() -> Iterator[JsonRow]:
            for row in read_rows(self.label, self.label, JsonRow):
                tally.add(row)
                row.verdict = row.own_verdict or row.verdict
                if row.id:
                    yield row

        joined = self._joined(rows())
        selections = tally.selections
        if not selections:
            raise InputError(f"{self.label} has no results; a run that is killed leaves its --json file empty")
        tally.check_no_run_twice(self.label)
        whole = tally.whole_selection() if len(selections) > 1 else None
        selection = whole[0] if whole else " and ".join(sorted(map(str, selections)))
        self.selection = None if selections == [None] else scope_without_repeat(selection)
        self.unfinished = next(tally.gaps(), self.unfinished)
        if whole and (missing := tally.missing_shards()):
            self.unfinished = f"has only {whole[1] - len(missing)} of {whole[1]} shards"
        return joined

    def _joined(self, rows: Iterable[JsonRow]) -> Iterator[JsonRow]:
        """Returns one row for the turns of a task, or for its results in several shards."""
        worst: dict[str, JsonRow] = {}
        turns = Counter[str]()
        failed_turns = Counter[str]()
        for row in rows:
            if row.verdict is Verdict.CANCELLED:  # noted here, since the joined row may be that of a turn that ran
                self.unfinished = self.unfinished or ("has cancelled turns" if "repeat=" in row.id else "")
            id = without_repeat(row.id)
            earlier = worst.setdefault(id, row)
            if id == row.id:
                is_worse = SEVERITY[row.verdict] > SEVERITY[earlier.verdict]
            else:
                is_worse = worse(earlier.verdict, row.verdict) is not earlier.verdict
                turns[id] += row.verdict not in NOT_RUN
                failed_turns[id] += row.verdict.red and row.verdict not in NOT_RUN
            if is_worse:
                worst[id] = row
        for id, row in worst.items():
            row.id = id
            if failed_turns[id]:
                row.reason = f"in {failed_turns[id]:,} of {count(turns[id], 'turn')}: {row.reason}"
        return iter(worst.values())


def _rows_of(run: Run) -> Iterator[JsonRow]:
    for result in run.results():
        verdict = record_of(result).attempts[-1].verdict if stands_for_children(result) else result.verdict
        row = JsonRow(result.id, verdict, result.reason, result.seconds, result.cached, attempts=result.attempts)
        row.failure = failure_of(result) or None
        row.signal = signal_name(result.signal) if result.signal else None
        yield row
        failures = case_failures(result)
        for case in cases_of(result):
            failure = failures.get(case.name, "")
            yield JsonRow(case.id, case.verdict, case.reason, case.seconds, result.cached, failure=failure)


class AxisValueSide(DiffSide):
    """The tasks of a run that have one value of an axis. Their ids get the value `alias`, so both sides' match."""

    def __init__(self, run: Run, axis: str, value: str, alias: str) -> None:
        super().__init__(run)
        combinations = (parse_task_id(id)[1] for id in matrix_of(run).ids())
        known = {values[axis]: None for values in combinations if axis in values}
        if not known:
            axes = {name: None for space in matrix_of(run).spaces.values() for name in space.axes()}
            raise InputError(f"{axis}={value}: run {run.number} has no axis {axis!r}; {suggest(axis, axes)}")
        self.axis = axis
        self._value = value if value in known else escape(value.replace("\\,", ","))
        self._alias = alias if alias in known else escape(alias.replace("\\,", ","))
        if self._value not in known:
            raise InputError(f"{axis} has no value {value!r} in run {run.number}; {suggest(value, known)}")
        self.label = f"{axis}={value}"

    def own_id(self, id: str) -> str:
        return self._with_value(self._value, id)

    def known_flaky(self) -> dict[str, Flaky]:
        known = super().known_flaky().items()
        return {id: flaky for id, flaky in known if parse_task_id(id)[1].get(self.axis) == self._value}

    def turns(self) -> Iterator[JsonRow]:
        return (row for row in super().turns() if parse_task_id(root_id(row.id))[1].get(self.axis) == self._value)

    def _with_value(self, value: str, id: str) -> str:
        name, values = parse_task_id(id)
        return task_id(name, values | {self.axis: value}) + id.partition("]")[2]

    def _of_run(self, run: Run) -> Iterator[JsonRow]:
        rows = _rows_of(run) if self.axis == "repeat" else super()._of_run(run)
        for entry in rows:
            name, values = parse_task_id(entry.id)
            if values.get(self.axis) == self._value and re.fullmatch(r"[\w.+-]+", name):
                entry.id = self._with_value(self._alias, entry.id)
                yield entry
        self.selection = self.label
        self.unfinished = self.unfinished and f"is in run {run.number}, which {self.unfinished}"


def seconds_by_id(source: Run | str) -> dict[str, float]:
    """Returns how long each task has taken that has run. Raises InputError if none has, unless the file is empty."""
    if is_empty_file(source):
        return {}
    side = DiffSide(source)
    seconds = {
        row.id: round(min(row.seconds, 1e7), 3)
        for row in side.entries()
        if row.is_task and row.seconds is not None and row.seconds >= 0 and row.verdict not in NOT_RUN
    }
    if not seconds:
        raise InputError(f"--timings: {side.label} has no task that has run")
    return seconds
