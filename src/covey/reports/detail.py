"""One result in words: what a failure shows, and all that `covey show` does."""

import sys
from collections.abc import Iterator

from msgspec import Struct

from covey.judge.diagnosis import diagnose
from covey.judge.text import without_colours
from covey.model.gang import member_name
from covey.model.result import CaseResult, MemberResult, Result, record_of
from covey.model.text import count, duration, to_text
from covey.model.verdict import Verdict
from covey.reports.reproduce import reproduce_line
from covey.reports.text import BOLD, CYAN, DIM, GREEN, RED, Palette, colour_of, output_lines, printable, shortened


class Limits(Struct):
    """How many lines, cases and characters are shown."""

    diff: int
    output: int
    cases: int
    case_output: int
    line: int
    members: int = 16


BRIEF = Limits(diff=40, output=15, cases=10, case_output=8, line=400, members=4)
LONG = Limits(diff=400, output=200, cases=50, case_output=0, line=2000)
WHOLE = Limits(*[sys.maxsize] * 6)

_LEAD = 2
"""How many lines are shown before the one that says what went wrong."""
_DIFF_COLOURS = {"-": RED, "+": GREEN, "@": CYAN}


def headline(result: Result | CaseResult, paint: Palette) -> str:
    word = paint(f"{result.verdict.upper():<7}", f"{BOLD};{colour_of(result.verdict)}")
    facts = [duration(result.seconds)] if result.seconds else []
    if isinstance(result, Result) and result.cached:
        facts = ["cached"]
    elif isinstance(result, Result) and result.attempts > 1:
        facts.append(f"{result.attempts} attempts")
    line = f"{word} {printable(result.id)}" + (paint(f" ({', '.join(facts)})", DIM) if facts else "")
    return f"{line}: {one_line(result.reason)}" if result.reason else line


def one_line(text: str) -> str:
    return shortened(" ".join(output_lines(text)), 1000)


def detail(result: Result, limits: Limits, paint: Palette, reproduce: bool = True) -> Iterator[str]:
    yield from (f"note: {printable(note)}" for note in result.notes)
    yield from _cases(result, limits, paint)
    members = result.members()
    yield from _members(members, limits, paint) if members else _outputs(result, limits, paint)
    if reproduce and (line := reproduce_line(result)):
        too_long = len(line) > 10 * limits.line
        yield paint("reproduce: ", DIM) + ("the line is long; `covey show` has it" if too_long else line)


def _members(members: list[MemberResult], limits: Limits, paint: Palette) -> Iterator[str]:
    for member in members[: limits.members]:
        own = member.result
        name = f"{member_name(member.rank, member.role)} on {printable(own.worker or '?')}"
        reason = f": {one_line(own.reason)}" if own.reason else ""
        yield f"{paint(name, BOLD)}: {paint(own.verdict, colour_of(own.verdict))}{reason}"
        yield from (f"  {line}" for line in _outputs(own, limits, paint))
    if len(members) > limits.members:
        yield paint(f"[{count(len(members) - limits.members, 'more member')}; `covey show` has them]", DIM)


def _outputs(result: Result, limits: Limits, paint: Palette) -> Iterator[str]:
    if diff := result.diff:
        lines = printable(diff).removesuffix("\n").split("\n")
        for line in lines[: limits.diff]:
            line = shortened(line, limits.line)
            yield paint(line, _DIFF_COLOURS[line[:1]]) if line[:1] in _DIFF_COLOURS else line
        if len(lines) > limits.diff:
            yield paint(f"[{len(lines) - limits.diff:,} more lines of diff]", DIM)
    if not diff or limits is not BRIEF:
        task = record_of(result).task
        yield from _stream("output" if task and task.command.merged else "stdout", result.stdout, limits, paint)
    yield from _stream("stderr", result.stderr, limits, paint)


def _cases(result: Result, limits: Limits, paint: Palette) -> Iterator[str]:
    if not (counts := result.case_counts()):
        return
    yield paint("cases: ", DIM) + paint.counts(counts)
    if limits is not WHOLE and not any(verdict.red for verdict in counts):
        return
    shown = [c for c in result.cases() if c.verdict.red or (limits is WHOLE and c.verdict is not Verdict.PASS)]
    for case in shown[: limits.cases]:
        reason = f": {one_line(case.reason)}" if case.reason else ""
        word = paint(case.verdict, colour_of(case.verdict))
        yield f"  {word} {shortened(printable(case.name) + reason, limits.line)}"
        if case.output and limits.case_output and case.output != case.reason:
            yield from (f"    {line}" for line in _excerpt(case.output, limits.case_output, limits.line, paint)[0])
    if len(shown) > limits.cases:
        yield paint(f"  [{len(shown) - limits.cases:,} more red cases]", DIM)


def _stream(name: str, data: bytes, limits: Limits, paint: Palette) -> Iterator[str]:
    if not data:
        return
    lines, part = _excerpt(to_text(data), limits.output, limits.line, paint)
    yield paint(f"{name}, {part}:" if part else f"{name}:", DIM)
    yield from (f"  {line}" for line in lines)


def _excerpt(output: str, most: int, longest: int, paint: Palette) -> tuple[list[str], str]:
    """Returns about `most` lines and, unless they are all, which part they are.

    They begin just before the line that says what went wrong, if there is one, and are else the end.
    """
    room = most * longest
    end = output_lines(output[-room:])
    is_whole = len(output) <= room and len(end) <= most
    output = "" if is_whole else without_colours(output)
    found = diagnose(output)
    if not found or (len(output) - found.offset <= room and output.count("\n", found.offset, -1) < most - _LEAD):
        return [shortened(line, longest) for line in end[-most:]], "" if is_whole else "the end of it"
    lead = output[max(0, found.offset - longest) : found.offset].splitlines()[-_LEAD:]
    lead = [line for line in lead if line.strip(" =-")]
    around = output_lines("\n".join([*lead, output[found.offset : found.offset + room]]))[: most - 1]
    first = output.count("\n", 0, found.offset) - len(lead)
    left_out = output.count("\n", 0, -1) + 1 - first - len(around)
    lines = [shortened(line, longest) for line in around]
    if left_out > 0:
        lines.append(paint(f"[{count(left_out, 'more line')}]", DIM))
    return lines, "where it went wrong"


def indented(head: str, lines: Iterator[str]) -> str:
    return "\n".join([head, *(f"    {line}" for line in lines)])
