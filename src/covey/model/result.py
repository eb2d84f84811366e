"""The result of a task or a case, as the API and the reports see it."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import IO

from msgspec import Struct
from msgspec.structs import replace

from covey.model.attempt import Attempt, StoredOutput, unpack_cases, unpack_series
from covey.model.ids import parse_task_id, task_name, unescape
from covey.model.matrix import Matrix
from covey.model.request import RunRequest
from covey.model.task import Task
from covey.model.text import escape_surrogates
from covey.model.verdict import Verdict, worse


class TaskRecord(Struct, gc=False):
    """All that is stored of a task that has ended."""

    position: int
    id: str
    verdict: Verdict
    reason: str = ""
    task: Task | None = None
    """None if it never started."""
    attempts: list[Attempt] = []


class ResultOrigin(Struct):
    """The store and the run that a result is in, with the functions that read from there."""

    folder: str
    """The store's folder, or a server's URL."""
    run: int
    read: Callable[[str], bytes]
    """Gives a content by its digest."""
    request: Callable[[], RunRequest]
    """Gives what the run was asked to do."""
    download: Callable[[str], IO[bytes]] | None = None
    """On a server: opens a kept file by its digest."""
    matrix: Callable[[], Matrix] = lambda: Matrix({})

    @property
    def option(self) -> tuple[str, str]:
        """The command-line option that names this store."""
        return "--on" if self.download else "--state", self.folder


class CaseResult(Struct, frozen=True, gc=False):
    """A sub-result that a task reported."""

    id: str
    name: str
    verdict: Verdict
    reason: str
    seconds: float | None
    output: str


class MemberResult(Struct, frozen=True):
    """The result of one member of a gang."""

    rank: int
    role: str
    result: Result


_NO_ATTEMPT = Attempt(0, Verdict.CANCELLED)


class Result:
    """The result of a task. Figures and output are those of its last attempt."""

    __slots__ = ("_last", "_origin", "_read", "_record")

    def __init__(self, record: TaskRecord, origin: ResultOrigin) -> None:
        self._record = record
        self._origin = origin
        self._read = origin.read
        self._last = record.attempts[-1] if record.attempts else _NO_ATTEMPT

    def __repr__(self) -> str:
        return f"<Result {self.id} {self.verdict}>"

    @property
    def id(self) -> str:
        return self._record.id

    @property
    def task(self) -> str:
        """The task's name in the suite; for a child, that of the task that it descends from."""
        return task_name(self.id)

    @property
    def test(self) -> str | None:
        """For a test of another runner's suite, that runner's name for it."""
        task = self._record.task
        return task.test.name if task and task.test else None

    @property
    def axes(self) -> dict[str, str]:
        return {axis: escape_surrogates(unescape(value)) for axis, value in parse_task_id(self.id)[1].items()}

    @property
    def fields(self) -> dict[str, str]:
        """The fields of those of its axes' values that are tables, by names such as `cfg.kernel`."""
        matrix = self._origin.matrix()
        return matrix.fields_at(parse_task_id(self.id)[1]) if matrix.fields else {}

    @property
    def verdict(self) -> Verdict:
        return self._record.verdict

    @property
    def reason(self) -> str:
        return self._record.reason

    @property
    def attempts(self) -> int:
        return len(self._record.attempts)

    @property
    def worker(self) -> str | None:
        return self._last.worker or None

    @property
    def device(self) -> str | None:
        return self._last.device or None

    @property
    def seconds(self) -> float:
        return self._last.seconds

    @property
    def cpu_seconds(self) -> float:
        return self._last.cpu_seconds

    @property
    def peak_memory(self) -> int | None:
        """Bytes resident in its largest process, or None if that is too little to measure."""
        return self._last.peak_memory

    @property
    def exit_status(self) -> int | None:
        return self._last.exit_status

    @property
    def signal(self) -> int | None:
        return self._last.signal

    @property
    def cached(self) -> bool:
        """Whether it comes from the cache. Its figures and output are then those of the attempt that ran."""
        return self._last.cached

    @property
    def metrics(self) -> dict[str, float]:
        return dict(self._last.metrics)

    def series(self) -> dict[str, list[tuple[int, float]]]:
        """Returns up to 500 values of each metric that was reported repeatedly, each after its number, from 1."""
        return unpack_series(self._read(self._last.series)) if self._last.series else {}

    @property
    def notes(self) -> list[str]:
        return list(self._last.notes)

    @property
    def stdout(self) -> bytes:
        return self._output(self._last.stdout)

    @property
    def stderr(self) -> bytes:
        return self._output(self._last.stderr)

    @property
    def diff(self) -> bytes:
        """A unified diff from the expected file to the output; empty unless they differ."""
        return self._read(self._last.diff) if self._last.diff else b""

    def files(self) -> dict[str, int]:
        """Returns the sizes of the plain files kept from {out}, by their paths within it."""
        return {file.path.decode(errors="surrogateescape"): file.size for file in self._last.files if file.digest}

    def read_file(self, path: str) -> bytes:
        """Returns the content of one of `files()`."""
        digests = {file.path: file.digest for file in self._last.files if file.digest}
        return self._read(digests[path.encode(errors="surrogateescape")])

    def cases(self) -> list[CaseResult]:
        """Returns the last attempt's cases. One that passed only after a retry is flaky."""
        return list(cases_of(self))

    def case_counts(self) -> Mapping[Verdict, int]:
        if self.attempts < 2 and self.verdict is not Verdict.QUARANTINED:
            return self._last.case_counts
        return Counter(case.verdict for case in cases_of(self))

    def attempt(self, number: int) -> Result:
        """Returns the result as it stood after one attempt, counted from 1."""
        if not 1 <= number <= self.attempts:
            raise IndexError(f"{self.id} has no attempt {number}")
        attempts = self._record.attempts[:number]
        record = replace(self._record, verdict=attempts[-1].verdict, reason=attempts[-1].reason, attempts=attempts)
        return Result(record, self._origin)

    def members(self) -> list[MemberResult]:
        """Returns a gang's members, the one that decided its verdict first. A restarted rank comes once a start."""
        members = []
        for member in self._last.members:
            own = member.attempt
            record = replace(self._record, verdict=own.verdict, reason=own.reason, attempts=[own])
            members.append(MemberResult(member.rank, member.role, Result(record, self._origin)))
        return members

    def _output(self, output: StoredOutput | None) -> bytes:
        return self._read(output.digest) if output else b""


def record_of(result: Result) -> TaskRecord:
    """Returns a result's record, which covey's own reports use and which is no part of the API."""
    return result._record


def members_by_rank(result: Result) -> dict[int, Result]:
    """Returns the result of each member of a gang; for a rank that was restarted, that of its last start."""
    pairs = sorted(zip(result._last.members, result.members(), strict=True), key=lambda pair: pair[0].attempt.started)
    return {member.rank: member.result for _, member in pairs}


def stands_for_children(result: Result) -> bool:
    """Says whether a result only sums up those of a task's children, so that reports need not count it."""
    last = result._last
    return bool(last.children) and not last.verdict.red


def stands_for_tests(result: Result) -> bool:
    """Says whether a result only sums up the tests of another runner, whose own reports would have no such entry."""
    task = result._record.task
    return bool(task and task.runner) and stands_for_children(result)


def processes_of(result: Result) -> list[Attempt]:
    """Returns the attempts that occupied a slot for this result in its run."""
    return [] if result.cached else [each for attempt in result._record.attempts for each in attempt.processes()]


def measurements_of(result: Result) -> dict[str, float]:
    """Returns the metrics of a result that has run, with those that covey takes of every task."""
    if not result.attempts:
        return {}
    last = result._last
    return measurements(result.seconds, result.cpu_seconds, result.peak_memory, last.metrics, last.is_continued)


def measurements(
    seconds: float, cpu_seconds: float, peak_memory: int | None, metrics: Mapping[str, float], is_continued: bool
) -> dict[str, float]:
    """Returns an attempt's figures by name. The times of one that went on from a checkpoint are only a part."""
    times = {} if is_continued else {"seconds": seconds, "cpu_seconds": cpu_seconds}
    memory = {} if peak_memory is None else {"peak_memory": peak_memory}
    return {**times, **memory, **metrics}


def worst_turn(turns: list[Result]) -> Result:
    """Returns the result that stands for all turns of a repeated task."""
    verdict = functools.reduce(worse, (turn.verdict for turn in turns))
    return next(turn for turn in turns if turn.verdict is verdict)


def failure_of(result: Result) -> str:
    """Returns the kinds of its failure, which are unknown for a result that covey 0.1 stored."""
    return result._last.failure


def is_diagnosed(result: Result) -> bool:
    return result._last.is_diagnosed


def cases_of(result: Result) -> Iterator[CaseResult]:
    """Yields what `Result.cases` returns, without holding all of it."""
    if not result._last.cases:
        return
    red_before = {
        case.name
        for attempt in result._record.attempts[:-1]
        if attempt.cases and not attempt.lost
        for case in unpack_cases(result._read(attempt.cases))
        if case.verdict.red
    }
    prefix = f"{result.id}::"
    for case in unpack_cases(result._read(result._last.cases)):
        verdict = Verdict.FLAKY if case.verdict is Verdict.PASS and case.name in red_before else case.verdict
        if verdict.red and result.verdict is Verdict.QUARANTINED:
            verdict = Verdict.QUARANTINED
        yield CaseResult(prefix + case.name, case.name, verdict, case.reason, seconds=case.seconds, output=case.output)


def case_failures(result: Result) -> dict[str, str]:
    """Returns the kinds of failure by the case's name, for each case that has crashed or has failing subtests."""
    if all(verdict in (Verdict.PASS, Verdict.SKIP) for verdict in result._last.case_counts):
        return {}
    cases = unpack_cases(result._read(result._last.cases))
    return {case.name: case.failure for case in cases if case.failure}


def origin_of(result: Result) -> ResultOrigin:
    return result._origin
