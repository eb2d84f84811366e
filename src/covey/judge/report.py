"""The cases that one task reports, whatever their format."""

from collections.abc import Sequence

from covey.model.attempt import Case
from covey.model.ids import escape, to_text, unicode
from covey.model.verdict import Verdict

MOST_CASES = 1_000_000
LONGEST_NAME = 4000
LONGEST_REASON = 500
LONGEST_OUTPUT = 8000
OUTPUT_OF_ALL_CASES = 32 << 20


class Unreadable(Exception):
    """The results cannot be trusted at all."""


class NotWritten(Unreadable):
    pass


class TooManyCases(Unreadable):
    def __init__(self) -> None:
        super().__init__(f"more than {MOST_CASES:,} cases, which is the limit for one task; split the task")


class Report:
    def __init__(self, folders: Sequence[tuple[bytes, bytes]] = ()) -> None:
        self.cases: list[Case] = []
        self.incomplete = ""
        """Why cases are missing: a broken plan, a bail-out."""
        self.skipped_all: str | None = None
        self._folders = [(to_text(path), to_text(name)) for path, name in folders]
        self._uses: dict[str, int] = {}
        self._output_left = OUTPUT_OF_ALL_CASES

    def add(
        self, name: str, verdict: Verdict, reason: str = "", seconds: float | None = None, output: str = ""
    ) -> Case:
        if len(self.cases) == MOST_CASES:
            raise TooManyCases
        for path, placeholder in self._folders:
            name = name.replace(path, placeholder)
        reason = reason and unicode(reason.strip().partition("\n")[0][:LONGEST_REASON])
        case = Case(self._unique(escape(name[:LONGEST_NAME])), verdict, reason, seconds)
        self.cases.append(case)
        if output:
            self.add_output(case, output)
        return case

    def add_output(self, case: Case, text: str) -> None:
        """Only a red case keeps its output, and only the start of it."""
        if case.verdict.red:
            text = unicode(text[: max(0, min(LONGEST_OUTPUT - len(case.output), self._output_left))])
            case.output += text
            self._output_left -= len(text)

    def _unique(self, name: str) -> str:
        unique = name
        while unique in self._uses:  # a case may itself be called "name#2"
            self._uses[name] += 1
            unique = f"{name}#{self._uses[name]}"
        self._uses[unique] = 1
        return unique
