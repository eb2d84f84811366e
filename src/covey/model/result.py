"""The result of a task or a case, as the API and the reports see it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from typing import IO

from msgspec import Struct

from covey.model import failure
from covey.model.attempt import Attempt, Output, unpack_cases
from covey.model.ids import parse_task_id, task_name, unescape, unicode
from covey.model.request import Request
from covey.model.task import Task
from covey.model.verdict import Verdict


class Record(Struct):
    """All that is known of a task that has ended."""

    position: int
    id: str
    verdict: Verdict
    reason: str = ""
    task: Task | None = None
    """None if it never started."""
    attempts: list[Attempt] = []


class Origin(Struct):
    """Where a result is stored."""

    folder: str
    """Or a server's URL."""
    run: int
    read: Callable[[str], bytes]
    """Gives a content by its digest."""
    request: Callable[[], Request]
    """Gives what the run was asked to do."""
    download: Callable[[str], IO[bytes]] | None = None
    """On a server: opens a kept file by its digest."""

    @property
    def option(self) -> tuple[str, str]:
        """What names its store on the command line."""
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
    rank: int
    role: str
    result: Result


_NO_ATTEMPT = Attempt(0, Verdict.CANCELLED)


class Result:
    """How a task ended. Figures and output are those of its last attempt."""

    __slots__ = ("_last", "_origin", "_read", "_record")

    def __init__(self, record: Record, origin: Origin) -> None:
        self._record = record
        self._origin, self._read = origin, origin.read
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
    def axes(self) -> dict[str, str]:
        return {axis: unicode(unescape(value)) for axis, value in parse_task_id(self.id)[1].items()}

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
        """The sizes of the plain files kept from {out}, by their paths within it."""
        return {file.path.decode(errors="surrogateescape"): file.size for file in self._last.files if file.digest}

    def read_file(self, path: str) -> bytes:
        """The content of one of `files()`."""
        digests = {file.path: file.digest for file in self._last.files if file.digest}
        return self._read(digests[path.encode(errors="surrogateescape")])

    def cases(self) -> list[CaseResult]:
        """The last attempt's cases. One that passed only after a retry is flaky."""
        if not self._last.cases:
            return []
        red_before = {
            case.name
            for attempt in self._record.attempts[:-1]
            if attempt.cases and not attempt.lost
            for case in unpack_cases(self._read(attempt.cases))
            if case.verdict.red
        }
        prefix = f"{self.id}::"
        return [
            CaseResult(
                prefix + case.name,
                case.name,
                Verdict.FLAKY if case.name in red_before and case.verdict is Verdict.PASS else case.verdict,
                case.reason,
                case.seconds,
                case.output,
            )
            for case in unpack_cases(self._read(self._last.cases))
        ]

    def case_counts(self) -> Mapping[Verdict, int]:
        return self._last.case_counts if self.attempts < 2 else Counter(case.verdict for case in self.cases())

    def attempt(self, number: int) -> Result:
        """The result as it stood after one attempt, counted from 1."""
        if not 1 <= number <= self.attempts:
            raise IndexError(f"{self.id} has no attempt {number}")
        whole = self._record
        last = whole.attempts[number - 1]
        record = Record(whole.position, whole.id, last.verdict, last.reason, whole.task, whole.attempts[:number])
        return Result(record, self._origin)

    def members(self) -> list[MemberResult]:
        """A gang's, the one that decided its verdict first. A rank that was started again comes once for each time."""
        whole = self._record
        records = (
            Record(whole.position, whole.id, m.attempt.verdict, m.attempt.reason, whole.task, [m.attempt])
            for m in self._last.members
        )
        return [
            MemberResult(m.rank, m.role, Result(r, self._origin))
            for m, r in zip(self._last.members, records, strict=True)
        ]

    def _output(self, output: Output | None) -> bytes:
        return self._read(output.digest) if output else b""


def record_of(result: Result) -> Record:
    """For covey's own reports; the record is no part of the API."""
    return result._record


def processes_of(result: Result) -> list[Attempt]:
    """All that held a slot for it in this run."""
    return [] if result.cached else [each for attempt in result._record.attempts for each in attempt.processes()]


def failure_of(result: Result) -> str:
    """Returns the kinds of its failure, which are unknown for a result that covey 0.1 stored."""
    return result._last.failure


def is_diagnosed(result: Result) -> bool:
    return result._last.is_diagnosed


def case_failures(result: Result) -> dict[str, str]:
    """Returns the kinds of failure by the case's name, for each case that has crashed or has failing subtests."""
    if all(verdict in (Verdict.PASS, Verdict.SKIP) for verdict in result._last.case_counts):
        return {}
    cases = unpack_cases(result._read(result._last.cases))
    return {case.name: kinds for case in cases if (kinds := failure.of_case(case.crash, case.failed_subtests))}


def origin_of(result: Result) -> Origin:
    return result._origin
