"""The cases that one task reports, whatever their format."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from msgspec import Struct

from covey.judge.diagnosis import diagnose, is_from_sanitizer
from covey.model.attempt import Case
from covey.model.ids import escape
from covey.model.text import escape_surrogates, to_text
from covey.model.verdict import Verdict

MAX_CASES = 1_000_000
LONGEST_NAME = 4000
LONGEST_REASON = 500
LONGEST_OUTPUT = 8000
OUTPUT_OF_ALL_CASES = 32 << 20
NO_REASON = ("", "not ok", "Failed")
"""What producers write when they have nothing to say."""
TIMEOUT = "timeout"
"""A case that its driver has had to stop counts as a kind of crash."""
_SEARCHED_AT_EACH_END = 64 << 10
_CUT = "\n[covey: output cut here]\n"


class Unreadable(Exception):
    """The results cannot be trusted at all."""


class NotWritten(Unreadable):
    """The task wrote no results file."""


class TooManyCases(Unreadable):
    def __init__(self) -> None:
        super().__init__(f"more than {MAX_CASES:,} cases, which is the limit for one task; split the task")


class CaseOutput:
    """Collects one case's output. Of a long one it keeps both ends."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._size = 0

    def add(self, text: str) -> None:
        self._pieces.append(text)
        self._size += len(text)
        if self._size > 4 * _SEARCHED_AT_EACH_END:
            whole = self.text()
            self._pieces = [whole[:_SEARCHED_AT_EACH_END], _CUT, whole[-_SEARCHED_AT_EACH_END:]]
            self._size = 2 * _SEARCHED_AT_EACH_END

    def text(self) -> str:
        return "".join(self._pieces)


class Scope(Struct, frozen=True):
    """Where in the results a case stands. It tells cases of one name apart."""

    file: str = ""
    suite: str = ""


class Report:
    """A reader adds cases to it. Their names are final, and distinct, after `finish`."""

    def __init__(self, folders: Sequence[tuple[bytes, bytes]] = ()) -> None:
        self.cases: list[Case] = []
        self.incomplete = ""
        """Why cases are certainly missing: a broken plan, a bail-out."""
        self.shortfall = ""
        """Why cases may be missing: the report counts more than it shows."""
        self.has_begun = False
        """Whether the task has begun to write a report, if only its plan."""
        self.skipped_all: str | None = None
        self.notes: list[str] = []
        self.sanitized: list[Case] = []
        """The red cases whose own output has a sanitizer's report."""
        self.scope = Scope()
        """That of the cases that are added next."""
        self.former_names: dict[str, Case] = {}
        """What covey 0.1 called the cases that it named otherwise. Lists of known failures may hold these."""
        self.stable_name: Callable[[str], str] = str
        """Takes out of a former name what differs between runs."""
        self._folders = [(to_text(path), to_text(name)) for path, name in folders]
        self._scopes: list[Scope] = []
        self._renamed: dict[int, str] = {}
        self._output_left = OUTPUT_OF_ALL_CASES

    def add(
        self, name: str, verdict: Verdict, reason: str = "", seconds: float | None = None, former_name: str = ""
    ) -> Case:
        if len(self.cases) == MAX_CASES:
            raise TooManyCases
        if former_name and former_name != name:
            self._renamed[len(self.cases)] = self._spelled(former_name)
        case = Case(self._spelled(name), verdict, reason and one_line(reason), seconds)
        self.cases.append(case)
        self._scopes.append(self.scope)
        return case

    def rename(self, index: int, name: str) -> None:
        self._renamed.setdefault(index, self.cases[index].name)
        self.cases[index].name = self._spelled(name)

    def explain(self, case: Case, output: str) -> None:
        """Gives a red case its output, or as much as fits, and a better reason if the output has one."""
        if not case.verdict.red:
            return
        found = diagnose(output) if output else None
        crash = found if found and found.crash else diagnose(case.reason) if case.reason not in NO_REASON else None
        case.crash = escape_surrogates(crash.crash) if crash else ""
        if not crash and re.fullmatch(r"Timeout|timeout after \d+s|TIMEOUT.*", case.reason):  # CTest, bats, KTAP
            case.crash = TIMEOUT
        if crash and is_from_sanitizer(crash):
            self.sanitized.append(case)
        if found and (case.reason in NO_REASON or is_from_sanitizer(found)):
            case.reason = one_line(found.text)
        if len(output) > LONGEST_OUTPUT:
            half = LONGEST_OUTPUT // 2
            start = min(found.offset if found else len(output), len(output) - half)
            if start > half:
                output = output[: half - len(_CUT)] + _CUT + output[start:]
        case.output = escape_surrogates(output[: max(0, min(LONGEST_OUTPUT, self._output_left))])
        self._output_left -= len(case.output)

    def finish(self) -> None:
        """Names each case by its suite or file if it has a namesake elsewhere, and failing that by its order."""
        names = [case.name for case in self.cases]
        repeated = {name for name, uses in Counter(names).items() if uses > 1}
        if not repeated and not self._renamed:
            return
        former = _distinct(self._renamed.get(index, name) for index, name in enumerate(names))
        scopes: dict[str, set[Scope]] = defaultdict(set)
        for name, scope in zip(names, self._scopes, strict=True):
            if name in repeated:
                scopes[name].add(scope)
        suite_uses = Counter((name, scope.suite) for name, places in scopes.items() for scope in places)

        def qualified(name: str, scope: Scope) -> str:
            if len(scopes.get(name, ())) < 2:
                return name
            return self._within(name, scope.file if suite_uses[name, scope.suite] > 1 else "", scope.suite)

        final = _distinct(map(qualified, names, self._scopes))
        for case, name, former_name in zip(self.cases, final, former, strict=True):
            case.name = name
            if former_name != name:
                self.former_names[former_name] = case

    def qualified_names(self) -> Iterator[tuple[str, Case]]:
        """Yields what each case would be called beside a namesake, which may be absent from this run."""
        for case, scope in zip(self.cases, self._scopes, strict=True):
            if scope.suite:
                yield self._within(case.name, scope.suite), case
            if scope.file:
                yield self._within(case.name, scope.file, scope.suite), case

    def _within(self, name: str, *places: str) -> str:
        return "/".join([*(self._spelled(place) for place in places if place), name])

    def _spelled(self, name: str) -> str:
        for path, placeholder in self._folders:
            name = name.replace(path, placeholder)
        return escape(name[:LONGEST_NAME])


def one_line(reason: str) -> str:
    return escape_surrogates(reason.strip().partition("\n")[0][:LONGEST_REASON])


def _distinct(names: Iterable[str]) -> Iterator[str]:
    """The second use of a name gets #2, and so on."""
    uses: dict[str, int] = {}
    for name in names:
        distinct = name
        while distinct in uses:  # a case may itself be called "name#2"
            uses[name] += 1
            distinct = f"{name}#{uses[name]}"
        uses[distinct] = 1
        yield distinct
