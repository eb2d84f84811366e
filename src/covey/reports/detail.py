"""Turns results into text, and groups red ones by their cause, so that thousands of a kind take a few lines."""

import re
import sys
from collections import Counter
from collections.abc import Iterator

from msgspec import Struct, field

from covey.model.gang import member_name
from covey.model.ids import readable_id, root_id, without_repeat
from covey.model.result import CaseResult, MemberResult, Result, cases_of, is_diagnosed, record_of
from covey.model.text import count, duration, to_text
from covey.model.verdict import Verdict
from covey.reports.text import BOLD, CYAN, DIM, GREEN, RED, Palette, colour_of, output_lines, printable, shortened


class DetailLimits(Struct):
    """How many lines, cases and members of a result are shown, and how many characters of a line."""

    diff: int
    output: int
    cases: int
    case_output: int
    line: int
    members: int = 16


BRIEF = DetailLimits(diff=40, output=15, cases=10, case_output=8, line=400, members=4)
LONG = DetailLimits(diff=410, output=200, cases=50, case_output=0, line=2000)
WHOLE = DetailLimits(*[sys.maxsize] * 6)

_LEAD_LINES = 2
"""How many lines are shown before the one that says what went wrong."""
_DIFF_COLOURS = {"-": RED, "+": GREEN, "@": CYAN}
_MAX_IN_FULL = 20
_MAX_IN_FULL_PER_CAUSE = 3
_MAX_LINES = 100
_MAX_LINES_PER_CAUSE = 10
_MAX_CAUSES = 1000
_MAX_EXAMPLES = 3
_PATH_OR_NUMBER = r"[^\s/]*/\S*|\S+\.\w{1,4}\b|0x[0-9a-f]+|(?<!status )\b[0-9]+|(?<=[^\W\d])[0-9]+"


def headline(result: Result | CaseResult, paint: Palette) -> str:
    """Returns the line with a result's verdict, id, time and reason."""
    word = paint(f"{result.verdict.upper():<7}", f"{BOLD};{colour_of(result.verdict)}")
    facts = [duration(result.seconds)] if result.seconds else []
    if isinstance(result, Result) and result.cached:
        facts = ["cached"]
    elif isinstance(result, Result) and result.attempts > 1:
        facts.append(f"{result.attempts} attempts")
    if isinstance(result, Result) and (worker := _remote_worker(result)):
        facts.append(f"on {printable(worker)}")
    line = f"{word} {printable(readable_id(result.id))}" + (paint(f" ({', '.join(facts)})", DIM) if facts else "")
    return f"{line}: {one_line(result.reason)}" if result.reason else line


def _remote_worker(result: Result) -> str:
    """Returns the worker that a result ran on; empty in a local run. A gang's members name their own."""
    attempts = record_of(result).attempts
    return attempts[-1].worker if attempts and attempts[-1].is_remote and not attempts[-1].members else ""


def one_line(text: str) -> str:
    return shortened(" ".join(output_lines(text)), 1000)


def detail(result: Result, limits: DetailLimits, paint: Palette, reproduce: bool = True) -> Iterator[str]:
    """Yields the lines below a headline: notes, cases, diff, output, and how to reproduce it."""
    from covey.reports.reproduce import reproduce_line

    yield from (f"note: {printable(note)}" for note in result.notes)
    yield from _cases(result, limits, paint)
    if members := result.members():
        yield from _members(members, limits, paint)
    else:
        yield from _outputs(result, limits, paint)
    if reproduce and (line := reproduce_line(result)):
        too_long = len(line) > 10 * limits.line
        yield paint("reproduce: ", DIM) + ("the line is long; `covey show` has it" if too_long else line)


def _members(members: list[MemberResult], limits: DetailLimits, paint: Palette) -> Iterator[str]:
    for member in members[: limits.members]:
        own = member.result
        name = f"{member_name(member.rank, member.role)} on {printable(own.worker or '?')}"
        reason = f": {one_line(own.reason)}" if own.reason else ""
        yield f"{paint(name, BOLD)}: {paint(own.verdict, colour_of(own.verdict))}{reason}"
        yield from (f"  {line}" for line in _outputs(own, limits, paint))
    if len(members) > limits.members:
        yield paint(f"[{count(len(members) - limits.members, 'more member')}; `covey show` has them]", DIM)


def _outputs(result: Result, limits: DetailLimits, paint: Palette) -> Iterator[str]:
    if diff := result.diff:
        lines = printable(diff).removesuffix("\n").split("\n")
        for line in lines[: limits.diff]:
            line = shortened(line, limits.line)
            yield paint(line, _DIFF_COLOURS[line[:1]]) if line[:1] in _DIFF_COLOURS else line
        if len(lines) > limits.diff:
            yield paint(f"[{count(len(lines) - limits.diff, 'more line')} of diff]", DIM)
    if not diff or limits is not BRIEF:
        task = record_of(result).task
        yield from _stream("output" if task and task.command.merged else "stdout", result.stdout, limits, paint)
    yield from _stream("stderr", result.stderr, limits, paint)


def _cases(result: Result, limits: DetailLimits, paint: Palette) -> Iterator[str]:
    counts = result.case_counts()
    if not counts:
        return
    yield paint("cases: ", DIM) + paint.counts(counts)
    if limits is not WHOLE and not any(verdict.red for verdict in counts):
        return
    shown = [c for c in cases_of(result) if c.verdict.red or (limits is WHOLE and c.verdict is not Verdict.PASS)]
    for case in shown[: limits.cases]:
        reason = f": {one_line(case.reason)}" if case.reason else ""
        word = paint(case.verdict, colour_of(case.verdict))
        yield f"  {word} {shortened(printable(case.name) + reason, limits.line)}"
        if case.output and limits.case_output and case.output != case.reason:
            lines, part = excerpt(case.output, limits.case_output, limits.line, paint)
            if part:
                yield paint(f"    output, {part}:", DIM)
            yield from (f"    {line}" for line in lines)
    if len(shown) > limits.cases:
        yield paint(f"  [{len(shown) - limits.cases:,} more red cases]", DIM)


def _stream(name: str, data: bytes, limits: DetailLimits, paint: Palette) -> Iterator[str]:
    if not data:
        return
    lines, part = excerpt(to_text(data), limits.output, limits.line, paint)
    yield paint(f"{name}, {part}:" if part else f"{name}:", DIM)
    yield from (f"  {line}" for line in lines)


def excerpt(output: str, max_lines: int, max_length: int, paint: Palette) -> tuple[list[str], str]:
    """Returns about `max_lines` lines and, unless they are all, which part they are.

    They begin just before the line that says what went wrong, if there is one, and are else the end.
    """
    from covey.judge.diagnosis import diagnose
    from covey.judge.text import without_colours

    max_size = max_lines * max_length
    end = output_lines(output[-max_size:])
    is_whole = len(output) <= max_size and len(end) <= max_lines
    output = "" if is_whole else without_colours(output)
    found = diagnose(output)
    if not found or (
        len(output) - found.offset <= max_size and output.count("\n", found.offset, -1) < max_lines - _LEAD_LINES
    ):
        return [shortened(line, max_length) for line in end[-max_lines:]], "" if is_whole else "the end of it"
    lead = output[max(0, found.offset - max_length) : found.offset].splitlines()[-_LEAD_LINES:]
    lead = [line for line in lead if line.strip(" =-")]
    around = output_lines("\n".join([*lead, output[found.offset : found.offset + max_size]]))[: max_lines - 1]
    first = output.count("\n", 0, found.offset) - len(lead)
    left_out = output.count("\n", 0, -1) + 1 - first - len(around)
    lines = [shortened(line, max_length) for line in around]
    if left_out > 0:
        lines.append(paint(f"[{count(left_out, 'more line')}]", DIM))
    return lines, "where it went wrong"


def indented(head: str, lines: Iterator[str]) -> str:
    return "\n".join([head, *(f"    {line}" for line in lines)])


def axis_pairs(id: str) -> list[str]:
    """Returns an id's values, each as "axis=value"."""
    inside = root_id(id).partition("[")[2]
    return inside[:-1].split(",") if inside else []


class SharedValues(Struct):
    """What all the results of a group have in common."""

    count: int = 0
    pairs: set[str] = set()  # each as "axis=value"
    worker: str = ""  # only a remote one
    names: set[str] = set()  # those of all its tasks
    first_id: str = ""
    has_several_ids: bool = False  # false if all are turns of one task

    def add(self, result: Result) -> None:
        id = without_repeat(result.id)
        if not self.count:
            self.first_id = id
            self.pairs = set(axis_pairs(id))
            self.worker = _remote_worker(result)
        self.count += 1
        self.has_several_ids |= id != self.first_id
        self.names.add(result.task)
        if self.pairs:
            self.pairs.intersection_update(axis_pairs(id))
        if self.worker and self.worker != _remote_worker(result):
            self.worker = ""


class FailureCause(Struct):
    """A group of red results whose reasons differ only in paths, numbers and axis values."""

    verdict: Verdict
    text: str
    pattern: str  # the text without what may differ
    examples: list[str] = []
    count: int = 0
    workers: Counter[str] = field(default_factory=Counter)
    shared: SharedValues = field(default_factory=SharedValues)


class FailureCauses:
    """Sorts red results into their causes."""

    def __init__(self) -> None:
        self._causes: dict[tuple[Verdict, str], FailureCause] = {}

    def add(self, result: Result, text: str | None = None) -> FailureCause:
        """Adds a result. A caller that has its `failure_text` may give that."""
        text = failure_text(result) if text is None else text
        general = text[:400]
        for value in result.axes.values():
            if len(value) > 1 and not value.isdigit():
                general = general.replace(value, "_")
        key = result.verdict, re.sub(_PATH_OR_NUMBER, "_", general)
        if key not in self._causes and len(self._causes) >= _MAX_CAUSES:
            key = (result.verdict, "")
            text = "other causes"
        cause = self._causes.setdefault(key, FailureCause(result.verdict, text, key[1]))
        cause.count += 1
        cause.shared.add(result)
        if worker := _remote_worker(result):
            cause.workers[worker] += 1
        if len(cause.examples) < _MAX_EXAMPLES:
            cause.examples.append(readable_id(result.id))
        return cause

    def commonest_first(self) -> list[FailureCause]:
        return sorted(self._causes.values(), key=lambda cause: -cause.count)


def failure_text(result: Result) -> str:
    """Returns a red result's reason on one line, with the line of output that best tells it from other failures."""
    line = _distinguishing_line(result)
    return one_line(result.reason) + (f": {line}" if line not in result.reason else "")


def _distinguishing_line(result: Result) -> str:
    """Returns the line of output that most likely tells this failure from another."""
    if members := result.members():
        result = members[0].result
    if result.test or result.case_counts() or result.verdict is Verdict.NEW or is_diagnosed(result):
        return ""
    stderr = result.stderr[-2000:].strip() if result.exit_status != 0 or not result.diff else b""
    if stderr:
        lines = output_lines(stderr)
        return shortened(next((line for line in lines if "error" in line.lower()), lines[-1]).strip(), 200)
    changed = [line for line in output_lines(result.diff[:4000])[2:] if line.startswith(("+", "-"))]
    return shortened(next((line for line in changed if line[0] == "+"), changed[0]), 200) if changed else ""


class FailureFormatter:
    """Gives the first failures of each cause in full, the next in a line, and the rest not at all."""

    def __init__(self, paint: Palette, lists_all: bool) -> None:
        self._paint = paint
        self._lists_all = lists_all
        self._causes = FailureCauses()
        self._in_full = 0
        self._lines = 0

    def format(self, result: Result) -> str | None:
        paint = self._paint
        if self._lines > _MAX_LINES:
            return None
        number = self._causes.add(result).count
        if number <= _MAX_IN_FULL_PER_CAUSE and self._in_full < _MAX_IN_FULL:
            self._in_full += 1
            return indented(headline(result, paint), detail(result, BRIEF, paint))
        if self._lists_all:
            return headline(result, paint)
        if number > _MAX_LINES_PER_CAUSE + 1:
            return None
        self._lines += 1
        if self._lines > _MAX_LINES:
            return paint("[further failures are counted at the end; -v lists each]", DIM)
        if number > _MAX_LINES_PER_CAUSE:
            return paint("[further failures with this cause are counted at the end; -v lists each]", DIM)
        return headline(result, paint)
