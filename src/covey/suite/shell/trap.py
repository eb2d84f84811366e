"""What a run says about a line of a script that can hide a failure."""

from typing import Literal

from msgspec import Struct

from covey.model.text import escape_surrogates

TrapKind = Literal["pipeline", "pipeline in an argv", "and", "not", "empty"]

_ADVICE: dict[TrapKind, str] = {
    "pipeline": "passes although a stage before the last fails; add pipefail = true, or false if that is meant",
    "pipeline in an argv": (
        "passes although a stage before the last fails; make the script the whole of `run` and add pipefail = true, "
        "or add pipefail = false if that is meant"
    ),
    "and": (
        "goes on although the left of && fails; give each command a line of its own, write a condition with `if`, "
        "or add pipefail = false if that is meant"
    ),
    "not": "goes on although the command after ! succeeds; add `|| exit 1`, or pipefail = false if that is meant",
    "empty": "runs nothing for some values; skip those with a rule, or add pipefail = false if that is meant",
}
_LONGEST_SHOWN = 80


class Trap(Struct, frozen=True):
    kind: TrapKind
    line: int
    text: str
    """The line, with a NUL for each placeholder."""
    first_hole: int
    """The number of the line's first placeholder."""

    def message(self, placeholders: list[str]) -> str:
        pieces = self.text.split("\0")
        names = [*placeholders[self.first_hole :][: len(pieces) - 1], ""]
        text = "".join(piece + name for piece, name in zip(pieces, names, strict=True))
        shown = text if len(text) <= _LONGEST_SHOWN else text[: _LONGEST_SHOWN - 3] + "..."
        return escape_surrogates(f"line {self.line} of the script, `{shown}`, {_ADVICE[self.kind]}")
