"""Groups red results by their cause, so that thousands of a kind take a few lines."""

import re

from msgspec import Struct

from covey.model.result import Result, is_diagnosed
from covey.model.verdict import Verdict
from covey.reports.detail import BRIEF, detail, headline, indented, one_line
from covey.reports.text import DIM, Palette, output_lines, shortened

IN_FULL_FOR_A_CAUSE = 3
IN_FULL = 20
LINES_FOR_A_CAUSE = 10
LINES = 100
_MAX_CAUSES = 1000
_EXAMPLES = 3

_PATH_OR_NUMBER = re.compile(r"[^\s/]*/\S*|\S+\.\w{1,4}\b|0x[0-9a-f]+|(?<!status )\b[0-9]+|(?<=[^\W\d])[0-9]+")


class Cause(Struct):
    verdict: Verdict
    text: str
    examples: list[str] = []
    count: int = 0


class Causes:
    def __init__(self) -> None:
        self._causes: dict[tuple[Verdict, str], Cause] = {}

    def add(self, result: Result) -> Cause:
        clue = _clue(result)
        text = one_line(result.reason) + (f": {clue}" if clue not in result.reason else "")
        general = text[:400]
        for value in result.axes.values():
            if len(value) > 1 and not value.isdigit():
                general = general.replace(value, "_")
        key = result.verdict, _PATH_OR_NUMBER.sub("_", general)
        if key not in self._causes and len(self._causes) >= _MAX_CAUSES:
            key = (result.verdict, "")
            text = "other causes"
        cause = self._causes.setdefault(key, Cause(result.verdict, text))
        cause.count += 1
        if len(cause.examples) < _EXAMPLES:
            cause.examples.append(result.id)
        return cause

    def commonest_first(self) -> list[Cause]:
        return sorted(self._causes.values(), key=lambda cause: -cause.count)


def _clue(result: Result) -> str:
    """The line of output that most likely tells one failure from another."""
    if members := result.members():
        result = members[0].result
    if result.case_counts() or result.verdict is Verdict.NEW or is_diagnosed(result):
        return ""
    if (result.exit_status != 0 or not result.diff) and (stderr := result.stderr[-2000:].strip()):
        lines = output_lines(stderr)
        return shortened(next((line for line in lines if "error" in line.lower()), lines[-1]).strip(), 200)
    changed = [line for line in output_lines(result.diff[:4000])[2:] if line.startswith(("+", "-"))]
    return shortened(next((line for line in changed if line[0] == "+"), changed[0]), 200) if changed else ""


class Failures:
    """Tells the first failures of each cause in full, the next in a line, and the rest not at all."""

    def __init__(self, paint: Palette, every_line: bool) -> None:
        self._paint = paint
        self._every_line = every_line
        self._causes = Causes()
        self._in_full = self._lines = 0

    def tell(self, result: Result) -> str | None:
        paint = self._paint
        if self._lines > LINES:
            return headline(result, paint) if self._every_line else None
        count = self._causes.add(result).count
        if count <= IN_FULL_FOR_A_CAUSE and self._in_full < IN_FULL:
            self._in_full += 1
            return indented(headline(result, paint), detail(result, BRIEF, paint))
        if count > LINES_FOR_A_CAUSE + 1 or self._every_line:
            return headline(result, paint) if self._every_line else None
        self._lines += 1
        if self._lines > LINES:
            return paint("[further failures are counted at the end; -v lists each]", DIM)
        if count > LINES_FOR_A_CAUSE:
            return paint("[further failures with this cause are counted at the end; -v lists each]", DIM)
        return headline(result, paint)
