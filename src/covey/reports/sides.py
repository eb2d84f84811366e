"""One side of a comparison: a stored run, a file that --json wrote, or a run's tasks with one value."""

import codecs
import os
import re
from collections import Counter
from collections.abc import Iterator

from msgspec import DecodeError, Struct, json

from covey.model.errors import InputError, suggest
from covey.model.ids import escape, parse_task_id, split_id, task_id
from covey.model.result import case_failures, failure_of
from covey.model.text import count, signal_name, size
from covey.model.verdict import SEVERITY, Verdict
from covey.store.run import Run, matrix_of, request_of

LONGEST_LINE = 128 << 20
_SHARD = re.compile(r"(?:^| )--shard ([0-9]+)/([0-9]+)")


class Entry(Struct, gc=False):
    id: str
    verdict: Verdict
    reason: str = ""
    seconds: float | None = None
    cached: bool = False
    selection: str | None = None
    run_tasks: int | None = None
    failure: str | None = None
    """The kinds of its failure; None if it was recorded without them."""
    signal: str | None = None
    attempts: int | None = None


class Side:
    def __init__(self, source: Run | str | os.PathLike[str]) -> None:
        self._source = source
        self.label = f"run {source.number}" if isinstance(source, Run) else os.fspath(source)
        self.selection: str | None = None
        self.unfinished = ""

    def entries(self) -> Iterator[Entry]:
        """`selection` and `unfinished` are known once all have been read."""
        source = self._source
        cancelled = 0
        for entry in self._of_run(source) if isinstance(source, Run) else self._of_file():
            cancelled += entry.verdict is Verdict.CANCELLED
            yield entry
        if cancelled and not self.unfinished:
            self.unfinished = f"has {count(cancelled, 'cancelled task')}"

    def own_id(self, id: str) -> str:
        """What an entry is called on this side alone."""
        return id

    def _of_run(self, run: Run) -> Iterator[Entry]:
        self.selection = request_of(run).scope()
        self.unfinished = "is still running" if run.state == "running" else ""
        for result in run.results():
            entry = Entry(result.id, result.verdict, result.reason, result.seconds, result.cached)
            entry.failure = failure_of(result) or None
            entry.signal = signal_name(result.signal) if result.signal else None
            entry.attempts = result.attempts
            yield entry
            failures = case_failures(result)
            for case in result.cases():
                failure = failures.get(case.name, "")
                yield Entry(case.id, case.verdict, case.reason, case.seconds, result.cached, failure=failure)

    def _of_file(self) -> Iterator[Entry]:
        """It may be the files of a run's shards, joined. A task that several of them needed counts at its worst."""
        entries: dict[str, Entry] = {}
        found = Counter[str | None]()
        promised = dict[str | None, int | None]()
        for entry in self._lines():
            if split_id(entry.id)[1] is None:
                found[entry.selection] += 1
                promised[entry.selection] = entry.run_tasks
            if entry.id not in entries or SEVERITY[entry.verdict] > SEVERITY[entries[entry.id].verdict]:
                entries[entry.id] = entry
        if not found:
            raise InputError(f"{self.label} has no results; a run that is killed leaves its --json file empty")
        for selection, whole in promised.items():
            if whole and found[selection] > whole:
                raise InputError(f"{self.label} holds more than one run of the same tasks; join only different shards")
            if whole and found[selection] < whole:
                self.unfinished = f"has only {found[selection]:,} of its {whole:,} tasks"
        self.selection = next(iter(found)) if len(found) == 1 else self._join([*map(str, found)])
        return iter(entries.values())

    def _join(self, selections: list[str]) -> str:
        shards = [shard for selection in selections if (shard := _SHARD.search(selection))]
        wholes = {(_SHARD.sub("", shard.string).strip(), int(shard[2])) for shard in shards}
        if len(shards) < len(selections) or len(wholes) > 1:
            return " and ".join(sorted(selections))
        ((selection, number),) = wholes
        if len(shards) < number:
            self.unfinished = f"has only {len(shards)} of {number} shards"
        return selection

    def _lines(self) -> Iterator[Entry]:
        decode = json.Decoder(Entry).decode
        number = 0
        try:
            with open(self.label, "rb") as file:
                for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE + 1), b""), 1):
                    if len(line) > LONGEST_LINE:
                        limit = f"it has more than {size(LONGEST_LINE)}, which is the limit"
                        raise InputError(f"{self.label}:{number}: not a line that --json wrote: {limit}")
                    if line := line.removeprefix(codecs.BOM_UTF8).strip():
                        yield decode(line)
        except OSError as error:
            hint = "give a run's number or a --json file"
            raise InputError(f"cannot read {self.label}: {error.strerror}; {hint}") from None
        except (DecodeError, UnicodeError, RecursionError) as error:
            raise InputError(f"{self.label}:{number}: not a line that --json wrote, in UTF-8: {error}") from None


class ValueSide(Side):
    def __init__(self, run: Run, axis: str, value: str, called: str) -> None:
        """Its ids have the value `called`, so that they meet those of the other side."""
        super().__init__(run)
        known = {each: None for id in matrix_of(run).ids() if (each := parse_task_id(id)[1].get(axis)) is not None}
        if not known:
            axes = {name: None for space in matrix_of(run).spaces.values() for name in space.axes()}
            raise InputError(f"{axis}={value}: run {run.number} has no axis {axis!r}; {suggest(axis, axes)}")
        self._axis = axis
        self._value, self._called = (
            each if each in known else escape(each.replace("\\,", ",")) for each in (value, called)
        )
        if self._value not in known:
            raise InputError(f"{axis} has no value {value!r} in run {run.number}; {suggest(value, known)}")
        self.label = f"{axis}={value}"

    def own_id(self, id: str) -> str:
        return self._with(self._value, id)

    def _with(self, value: str, id: str) -> str:
        name, values = parse_task_id(id)
        return task_id(name, values | {self._axis: value}) + id.partition("]")[2]

    def _of_run(self, run: Run) -> Iterator[Entry]:
        for entry in super()._of_run(run):
            name, values = parse_task_id(entry.id)
            if values.get(self._axis) == self._value and re.fullmatch(r"[\w.+-]+", name):
                entry.id = self._with(self._called, entry.id)
                yield entry
        self.selection = self.label
        self.unfinished = self.unfinished and f"is in run {run.number}, which {self.unfinished}"
