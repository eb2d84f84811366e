"""The cases that one task reports, whatever their format."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from msgspec import Struct

from covey.judge.diagnosis import diagnose, fork_failure, is_from_sanitizer
from covey.model.attempt import Case
from covey.model.ids import escape
from covey.model.text import escape_surrogates, to_text
from covey.model.verdict import Verdict

MAX_CASES = 1_000_000
MAX_NAME_LENGTH = 4000
MAX_REASON_LENGTH = 500
MAX_CASE_OUTPUT = 8000
MAX_TOTAL_OUTPUT = 32 << 20
NO_REASON = ("", "not ok", "Failed")
"""What drivers write when they give no reason."""
TIMEOUT = "timeout"
"""The kind of crash of a case that its driver has had to stop."""
_SEARCHED_AT_EACH_END = 64 << 10
_SLOTS_PER_NAME = 2
_CUT = "\n[covey: output cut here]\n"


class UnreadableResults(Exception):
    """A flaw for which a task's results cannot be trusted at all."""


class ResultsNotWritten(UnreadableResults):
    """The task wrote no results file. A second argument is advice for a task that has exited well."""


class TooManyCases(UnreadableResults):
    """The task reported more than MAX_CASES cases."""

    def __init__(self) -> None:
        super().__init__(f"more than {MAX_CASES:,} cases, which is the limit for one task; split the task")


class CaseOutput(Struct):
    """Collects one case's output. Of a long one it keeps both ends."""

    _pieces: list[str] = []
    _size: int = 0

    def add(self, text: str) -> None:
        self._pieces.append(text)
        self._size += len(text)
        if self._size > 4 * _SEARCHED_AT_EACH_END:
            whole = self.text()
            self._pieces = [whole[:_SEARCHED_AT_EACH_END], _CUT, whole[-_SEARCHED_AT_EACH_END:]]
            self._size = 2 * _SEARCHED_AT_EACH_END

    def text(self) -> str:
        return "".join(self._pieces)


class CaseScope(Struct, frozen=True):
    """The file and suite that a case is in, which tell cases of one name apart."""

    file: str = ""
    suite: str = ""


class CaseReport:
    """The cases of one task, as a format's reader adds them. Their names are final and distinct after `finish`."""

    def __init__(self, folders: Sequence[tuple[bytes, bytes]] = ()) -> None:
        self.cases: list[Case] = []
        self.incomplete = ""
        """Why cases are certainly missing: a broken plan, a bail-out."""
        self.shortfall = ""
        """Why cases may be missing: the report counts more than it shows."""
        self.has_stopped_early = False
        """Whether the report shows that its driver has run no case after one that failed."""
        self.failed_assertions = 0
        """How many failures the report has, if a case may have several."""
        self.has_begun = False
        """Whether the task has begun to write a report, if only its plan."""
        self.skip_reason: str | None = None
        """Why the task has no cases, if its report says that it skips them all."""
        self.notes: list[str] = []
        self.with_sanitizer_report: list[Case] = []
        """The red cases whose own output has a sanitizer's report."""
        self.covered: list[Case] = []
        """The cases that were red, and that an `xfail`, `skip` or `quarantine` rule has made green."""
        self.scope = CaseScope()
        """The scope of the cases that are added next."""
        self.former_names: dict[str, Case] = {}
        """What covey 0.1 called the cases that it named otherwise. Lists of known failures may hold these."""
        self.stable_name: Callable[[str], str] = str
        """Removes from a former name what differs between runs, such as a time. By default it removes nothing."""
        self._folders = [(to_text(path), to_text(name)) for path, name in folders]
        self._scope_changes: dict[int, CaseScope] = {}  # by the index of the first case in that scope
        self._last_scope: CaseScope | None = None
        self._renamed: dict[int, str] = {}
        self._output_left = MAX_TOTAL_OUTPUT

    def add(
        self, name: str, verdict: Verdict, reason: str = "", seconds: float | None = None, former_name: str = ""
    ) -> Case:
        """Adds a case in the current scope. `former_name` is what covey 0.1 called it."""
        if len(self.cases) == MAX_CASES:
            raise TooManyCases
        if former_name and former_name != name:
            self._renamed[len(self.cases)] = self._escaped(former_name)
        case = Case(self._escaped(name), verdict, reason and first_line(reason), seconds)
        if self.scope is not self._last_scope:
            self._last_scope = self._scope_changes[len(self.cases)] = self.scope
        self.cases.append(case)
        return case

    def clear(self) -> None:
        self.cases.clear()
        self._scope_changes.clear()
        self._last_scope = None

    def rename(self, index: int, name: str) -> None:
        """Renames a case, and keeps its first name as its former one."""
        self._renamed.setdefault(index, self.cases[index].name)
        self.cases[index].name = self._escaped(name)

    def explain(self, case: Case, output: str) -> None:
        """Gives a red case its output, or as much as fits, and a better reason if the output has one."""
        if not case.verdict.red:
            return
        found = diagnose(output) if output else None
        crash = found if found and found.crash else None
        if not crash and case.reason not in NO_REASON:
            crash = diagnose(case.reason)
        case.set_crash(escape_surrogates(crash.crash) if crash else "")
        if not crash and re.fullmatch(r"Timeout|timeout after \d+s|TIMEOUT.*", case.reason):  # CTest, bats, KTAP
            case.set_crash(TIMEOUT)
        if crash and is_from_sanitizer(crash):
            self.with_sanitizer_report.append(case)
        if found and (case.reason in NO_REASON or is_from_sanitizer(found)):
            case.reason = first_line(found.text)
        if reason := fork_failure(output):
            case.verdict = Verdict.ERROR
            case.reason = first_line(reason)
        if len(output) > MAX_CASE_OUTPUT:
            half = MAX_CASE_OUTPUT // 2
            start = min(found.offset if found else len(output), len(output) - half)
            if start > half:
                output = output[: half - len(_CUT)] + _CUT + output[start:]
        case.output = escape_surrogates(output[: max(0, min(MAX_CASE_OUTPUT, self._output_left))])
        self._output_left -= len(case.output)

    def finish(self) -> None:
        """Makes the names distinct: by putting the suite or file before a repeated one, or else by numbering it."""
        repeated = _repeated_names(self.cases)
        if not repeated and not self._renamed:
            return
        names = [case.name for case in self.cases]
        former = _distinct(self._renamed.get(index, name) for index, name in enumerate(names))
        scopes: dict[str, set[CaseScope]] = defaultdict(set)
        for name, scope in zip(names, self._scopes(), strict=True):
            if name in repeated:
                scopes[name].add(scope)
        suite_uses = Counter((name, scope.suite) for name, places in scopes.items() for scope in places)

        def qualified(name: str, scope: CaseScope) -> str:
            if len(scopes.get(name, ())) < 2:
                return name
            return self._qualified(name, scope.file if suite_uses[name, scope.suite] > 1 else "", scope.suite)

        final = _distinct(map(qualified, names, self._scopes()))
        for case, name, former_name in zip(self.cases, final, former, strict=True):
            case.name = name
            if former_name != name:
                self.former_names[former_name] = case

    def qualified_names(self) -> Iterator[tuple[str, Case]]:
        """Yields the names that each case would get if another had its name, since a rule may use those."""
        for case, scope in zip(self.cases, self._scopes(), strict=True):
            if scope.suite:
                yield self._qualified(case.name, scope.suite), case
            if scope.file:
                yield self._qualified(case.name, scope.file, scope.suite), case

    def _scopes(self) -> Iterator[CaseScope]:
        """Yields the scope of each case."""
        scope = CaseScope()
        for index in range(len(self.cases)):
            scope = self._scope_changes.get(index, scope)
            yield scope

    def _qualified(self, name: str, *scopes: str) -> str:
        return "/".join([*(self._escaped(scope) for scope in scopes if scope), name])

    def _escaped(self, name: str) -> str:
        for path, placeholder in self._folders:
            name = name.replace(path, placeholder)
        return escape(name[:MAX_NAME_LENGTH])


def first_line(reason: str) -> str:
    return escape_surrogates(reason.strip().partition("\n")[0][:MAX_REASON_LENGTH])


def _repeated_names(cases: list[Case]) -> set[str]:
    """Returns the names that several cases have. A table of hashes rules most out, so that few are sorted."""
    uses = bytearray(_SLOTS_PER_NAME * len(cases))
    for case in cases:
        slot = hash(case.name) % len(uses)
        uses[slot] = min(uses[slot] + 1, 2)
    in_order = sorted(case.name for case in cases if uses[hash(case.name) % len(uses)] > 1)
    return {name for name, following in itertools.pairwise(in_order) if name == following}


def _distinct(names: Iterable[str]) -> Iterator[str]:
    """Yields the names, with #2 added to the second use of a name, and so on."""
    uses: dict[str, int] = {}
    for name in names:
        distinct = name
        while distinct in uses:  # a case may itself be called "name#2"
            uses[name] += 1
            distinct = f"{name}#{uses[name]}"
        uses[distinct] = 1
        yield distinct
