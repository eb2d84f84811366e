"""Finds where a script that runs under `sh -e` would go on, or pass, although a command has failed."""

import re
from collections.abc import Iterator

from covey.model.text import to_text
from covey.suite.shell.scanner import HOLE, Token
from covey.suite.shell.syntax import AndOr, Command, Pipeline, pipelines_in
from covey.suite.shell.trap import Trap, TrapKind

_CANNOT_FAIL = (b"echo", b"printf", b"yes", b"true", b":")
_LEAVING = (b"exit", b"return", b"break", b"continue", b"false")
_TRANSPARENT = (b"exec", b"env", b"command", b"eval", b"time")
"""These succeed if no command follows them."""
_ASSIGNMENT = re.compile(rb"[A-Za-z_]\w*=")
_VARIABLE = re.compile(rb"\$[A-Za-z_]\w*|\$\{[A-Za-z_]\w*\}")


def find_traps(script: bytes, statements: list[AndOr]) -> list[Trap]:
    """Returns the first trap of each kind."""
    first: dict[TrapKind, int] = {}
    for kind, offset in _in_list(script, statements, is_result=True):
        first.setdefault(kind, offset)
    if re.search(rb"\bset\b[^\n;&|]*-\w*o +pipefail|PIPESTATUS", script):
        first.pop("pipeline", None)
    return [trap_at(kind, script, offset) for kind, offset in first.items()]


def trap_at(kind: TrapKind, script: bytes, offset: int) -> Trap:
    start = script.rfind(b"\n", 0, offset) + 1
    line = to_text(script[start:].partition(b"\n")[0].strip())
    return Trap(kind, script.count(b"\n", 0, offset) + 1, line, script.count(HOLE, 0, start))


def vanishing_commands(script: bytes, statements: list[AndOr]) -> Iterator[tuple[int, list[int] | None]]:
    """Yields each simple command's offset and, if it has no words but placeholders, the numbers of those."""
    for pipeline in pipelines_in(statements):
        for command in pipeline.stages:
            if command.lists:
                continue
            words = _after_prefixes(command)
            if words and all(word.text == HOLE for word in words):
                yield command.start, [script.count(HOLE, 0, word.start) for word in words]
            else:
                yield command.start, None


def sole_variables(statements: list[AndOr]) -> list[bytes]:
    """Returns the script's words if it is one command that has only variables, such as `$CC $FLAGS`."""
    pipelines = list(pipelines_in(statements))
    if len(pipelines) != 1 or len(pipelines[0].stages) != 1:
        return []
    words = [word.text for word in _after_prefixes(pipelines[0].stages[0])]
    return words if all(map(_VARIABLE.fullmatch, words)) else []


def _after_prefixes(command: Command) -> list[Token]:
    words = command.words
    while words and (words[0].text in _TRANSPARENT or _ASSIGNMENT.match(words[0].text)):
        words = words[1:]
    return words


def _in_list(script: bytes, statements: list[AndOr], is_result: bool) -> Iterator[tuple[TrapKind, int]]:
    """`is_result` says whether the status of the list's last statement counts."""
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
                yield from _in_pipeline(script, pipeline, counts or pipeline is not last)


def _in_pipeline(script: bytes, pipeline: Pipeline, counts: bool) -> Iterator[tuple[TrapKind, int]]:
    stages = pipeline.stages
    if any(stage.lists or not stage.words or stage.words[0].text not in _CANNOT_FAIL for stage in stages[:-1]):
        yield "pipeline", stages[0].start
    for stage in stages:
        for role, inner in stage.lists:
            if role != "condition":
                yield from _in_list(script, inner, role == "call" or (role == "branch" and (counts or len(stages) > 1)))
        # Only in a bare assignment does a substitution's status count at all.
        if all(_ASSIGNMENT.match(word.text) for word in stage.words):
            for _, inner in stage.substitutions:
                yield from _in_list(script, inner, is_result=True)


def _program(pipeline: Pipeline) -> bytes:
    """Returns the first word of the command that it ends with."""
    command = pipeline.stages[-1]
    if command.lists and (inner := command.lists[-1][1]):
        return _program(inner[-1].pipelines[-1])
    return command.words[0].text if command.words else b""
