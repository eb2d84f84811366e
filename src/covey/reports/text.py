"""Makes a task's bytes safe to show, and colours covey's own words."""

import os
import re
from collections.abc import Mapping
from typing import TextIO

from covey.model.text import to_text
from covey.model.verdict import Verdict

_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*[mK]")
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069\ufffe\uffff]")
WORKFLOW_COMMAND = re.compile(r"^[^\S\n]*::|##\[", re.MULTILINE)
"""The start of what GitHub Actions takes for a command in a job's output."""

BOLD = "1"
DIM = "2"
RED = "31"
GREEN = "32"
YELLOW = "33"
CYAN = "36"


def _escaped(match: re.Match[str]) -> str:
    code = ord(match[0])
    return f"\\x{code & 0xFF:02x}" if code < 0x100 or 0xDC80 <= code <= 0xDCFF else f"\\u{code:04x}"


def printable(text: str | bytes) -> str:
    """Returns the text fit for a terminal and for XML: control characters and stray bytes are spelled out."""
    return _UNPRINTABLE.sub(_escaped, to_text(text) if isinstance(text, bytes) else text)


def without_workflow_commands(text: str) -> str:
    return WORKFLOW_COMMAND.sub(lambda found: f"{found[0][:-1]}\\x{ord(found[0][-1]):02x}", text)


def output_lines(output: str | bytes) -> list[str]:
    """Returns a task's output as printable lines, without its colours, which would be noise if spelled out."""
    text = to_text(output) if isinstance(output, bytes) else output
    return printable(_COLOUR_CODE.sub("", text).replace("\r\n", "\n")).removesuffix("\n").split("\n")


def shortened(line: str, max_length: int) -> str:
    return line if len(line) <= max_length else line[: max_length - 3] + "..."


def commit_label(commit: str, branch: str = "", dirty: bool = False) -> str:
    """Returns a text such as "3b9d4ff012+ on main", in which the + means that the checkout had changes."""
    return printable(commit[:10] + ("+" if dirty else "") + (f" on {branch}" if branch else ""))


def metrics_text(metrics: Mapping[str, float | None]) -> str:
    """Returns a text such as "loss 0.25, steps 100". None stands for a value that is not finite."""
    values = {name: "not finite" if value is None else f"{value:.6g}" for name, value in metrics.items()}
    return printable(", ".join(f"{name} {value}" for name, value in values.items()))


def colour_of(verdict: Verdict) -> str:
    if verdict.red:
        return RED
    return GREEN if verdict is Verdict.PASS else YELLOW


def is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def wants_colour(stream: TextIO) -> bool:
    return not os.environ.get("NO_COLOR") and (is_terminal(stream) or bool(os.environ.get("FORCE_COLOR")))


class Palette:
    """Colours text when it is called, unless colours are off."""

    def __init__(self, coloured: bool) -> None:
        self.coloured = coloured

    def __call__(self, text: str, colour: str) -> str:
        return f"\x1b[{colour}m{text}\x1b[0m" if self.coloured else text

    def counts(self, counts: Mapping[Verdict, int]) -> str:
        """Returns a text such as "3 pass, 1 fail"."""
        return ", ".join(self(f"{counts[v]:,} {v}", colour_of(v)) for v in Verdict if counts.get(v))


PLAIN = Palette(coloured=False)
