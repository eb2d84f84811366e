"""Finds where a script that runs under `sh -e` would go on, or pass, although a command has failed."""

import re
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from covey.model.text import escape_surrogates, to_text
from covey.suite.shell_scanner import PLACEHOLDER, ShellToken
from covey.suite.shell_syntax import AndOrList, Pipeline, ShellCommand, pipelines_in

_CANNOT_FAIL = (b"echo", b"printf", b"yes", b"true", b":")
_LEAVING = (b"exit", b"return", b"break", b"continue", b"false")
_TRANSPARENT = (b"exec", b"env", b"command", b"eval", b"time")  # these succeed if no command follows them
_ASSIGNMENT = re.compile(rb"[A-Za-z_]\w*=")
_VARIABLE = re.compile(rb"\$[A-Za-z_]\w*|\$\{[A-Za-z_]\w*\}")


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
_MAX_SHOWN = 80


class ShellTrap(Struct, frozen=True):
    """A line of a script that can hide a failure."""

    kind: TrapKind
    line: int
    text: str  # the line, with a NUL for each placeholder
    first_placeholder: int  # the index of the line's first placeholder

    def message(self, placeholders: list[str]) -> str:
        pieces = self.text.split("\0")
        names = [*placeholders[self.first_placeholder :][: len(pieces) - 1], ""]
        text = "".join(piece + name for piece, name in zip(pieces, names, strict=True))
        shown = text if len(text) <= _MAX_SHOWN else text[: _MAX_SHOWN - 3] + "..."
        return escape_surrogates(f"line {self.line} of the script, `{shown}`, {_ADVICE[self.kind]}")


def find_traps(script: bytes, statements: list[AndOrList]) -> list[ShellTrap]:
    """Returns the first trap of each kind."""
    first: dict[TrapKind, int] = {}
    for kind, offset in _traps_in_list(script, statements, is_result=True):
        first.setdefault(kind, offset)
    if re.search(rb"\bset\b[^\n;&|]*-\w*o +pipefail|PIPESTATUS", script):
        first.pop("pipeline", None)
    return [trap_at(kind, script, offset) for kind, offset in first.items()]


def trap_at(kind: TrapKind, script: bytes, offset: int) -> ShellTrap:
    start = script.rfind(b"\n", 0, offset) + 1
    line = to_text(script[start:].partition(b"\n")[0].strip())
    return ShellTrap(kind, script.count(b"\n", 0, offset) + 1, line, script.count(PLACEHOLDER, 0, start))


def vanishing_commands(script: bytes, statements: list[AndOrList]) -> Iterator[tuple[int, list[int] | None]]:
    """Yields each simple command's offset and, if it has no words but placeholders, the numbers of those."""
    for pipeline in pipelines_in(statements):
        for command in pipeline.stages:
            if command.lists:
                continue
            words = _after_prefixes(command)
            if words and all(word.text == PLACEHOLDER for word in words):
                yield command.start, [script.count(PLACEHOLDER, 0, word.start) for word in words]
            else:
                yield command.start, None


def sole_variables(statements: list[AndOrList]) -> list[bytes]:
    """Returns the script's words if it is one command that has only variables, such as `$CC $FLAGS`."""
    pipelines = list(pipelines_in(statements))
    if len(pipelines) != 1 or len(pipelines[0].stages) != 1:
        return []
    words = [word.text for word in _after_prefixes(pipelines[0].stages[0])]
    return words if all(map(_VARIABLE.fullmatch, words)) else []


def _after_prefixes(command: ShellCommand) -> list[ShellToken]:
    """Returns a command's words without the assignments and the words such as `exec` before them."""
    words = command.words
    while words and (words[0].text in _TRANSPARENT or _ASSIGNMENT.match(words[0].text)):
        words = words[1:]
    return words


def _traps_in_list(script: bytes, statements: list[AndOrList], is_result: bool) -> Iterator[tuple[TrapKind, int]]:
    """Yields the kind and offset of each trap. `is_result` says whether the last statement's status counts."""
    for index, statement in enumerate(statements):
        following = statements[index + 1 : index + 2]
        counts = b"$?" in script[following[0].start : following[0].end] if following else is_result
        last = statement.pipelines[-1]
        is_waived = statement.operators[-1:] == [b"||"] and _program(last) in (b"true", b":")
        if statement.in_background or is_waived:
            continue
        if not counts:
            if statement.operators[-1:] == [b"&&"] and _program(last) not in _LEAVING:
                yield "and", statement.start
            elif last.is_negated:
                yield "not", last.stages[0].start
        for pipeline in statement.pipelines:
            if not pipeline.is_negated:
                yield from _traps_in_pipeline(script, pipeline, counts or pipeline is not last)


def _traps_in_pipeline(script: bytes, pipeline: Pipeline, counts: bool) -> Iterator[tuple[TrapKind, int]]:
    stages = pipeline.stages
    if any(stage.lists or not stage.words or stage.words[0].text not in _CANNOT_FAIL for stage in stages[:-1]):
        yield "pipeline", stages[0].start
    for stage in stages:
        for role, inner in stage.lists:
            if role != "condition":
                is_result = role == "call" or (role == "branch" and (counts or len(stages) > 1))
                yield from _traps_in_list(script, inner, is_result)
        # Only in a bare assignment does a substitution's status count at all.
        if all(_ASSIGNMENT.match(word.text) for word in stage.words):
            for _, inner in stage.substitutions:
                yield from _traps_in_list(script, inner, is_result=True)


def _program(pipeline: Pipeline) -> bytes:
    """Returns the first word of the command that it ends with."""
    command = pipeline.stages[-1]
    inner = command.lists[-1][1] if command.lists else []
    if inner:
        return _program(inner[-1].pipelines[-1])
    return command.words[0].text if command.words else b""
