"""A run as Markdown, for a comment on a pull request or a job's summary.

A task's text stands only within code, so it can neither add markup nor mention anyone.
"""

import itertools
import re
from collections.abc import Iterable, Iterator

from covey.model.ids import readable_id, without_repeat
from covey.model.result import Result
from covey.model.text import count
from covey.reports.detail import DetailLimits, FailureCauses, detail, one_line
from covey.reports.diff import Diff, compare, sections_of
from covey.reports.diff_sides import DiffSide
from covey.reports.diff_text import change_line, section_title, totals
from covey.reports.new_failures import failures
from covey.reports.summary import FinalSummary
from covey.reports.target import STANDARD_OUTPUT, Path, writing
from covey.reports.text import PLAIN, commit_label, printable, shortened, without_workflow_commands
from covey.store.run import Run, comparable_run

MAX_BYTES = 60_000
"""GitHub takes 65,536 characters in a comment and 1 MiB in a step's summary, and GitLab more in a note."""
_BYTES_FOR_LATER_SECTIONS = 20_000
_BYTES_PER_SECTION = 3000
_BYTES_FOR_CUTS = 2000  # for headings, and the lines that say what is left out
_LIMITS = DetailLimits(diff=25, output=20, cases=10, case_output=8, line=200, members=2)
_MAX_DETAIL_BYTES = 6000
_MAX_IN_FULL_PER_CAUSE = 3
_MAX_IN_FULL = 15


def write_summary(run: Run, path: Path, gate: Diff | None = None) -> None:
    """Writes the summary. `gate` is the diff from a baseline; without it, the last comparable run tells what is new."""
    previous = None if gate else comparable_run(run, [])
    diff = compare(DiffSide(previous), DiffSide(run)) if previous else gate
    text = "\n\n".join(_MarkdownSummary(run, diff, is_gate=bool(gate)).blocks()) + "\n"
    with writing(path) as file:
        file.write((without_workflow_commands(text) if path in STANDARD_OUTPUT else text).encode())


def _code(text: str) -> str:
    text = shortened(one_line(text), 300)
    ticks = "`" * (1 + _longest_ticks(text))
    return f"{ticks} {text} {ticks}" if "`" in text or not text.strip() else f"`{text}`"


def _fenced(lines: Iterable[str], max_bytes: int) -> str:
    """Returns a block of code with as many of the lines as fit."""
    kept = []
    rest = iter(lines)
    for line in rest:
        line = re.sub("`{20,}", "`" * 20, shortened(line, 1000))
        max_bytes -= len(line.encode()) + 1
        if max_bytes < 0:
            kept.append(f"[{count(1 + sum(1 for _ in rest), 'more line')}]")
            break
        kept.append(line)
    text = "\n".join(kept)
    fence = "`" * max(3, 1 + _longest_ticks(text))
    return f"{fence}text\n{text}\n{fence}"


def _longest_ticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)


class _MarkdownSummary:
    """Makes the blocks of the summary, the most pressing first, while there is room."""

    def __init__(self, run: Run, diff: Diff | None, is_gate: bool) -> None:
        self._run = run
        self._diff = diff
        self._is_gate = is_gate
        self._summary = FinalSummary(run, PLAIN)
        self._room = MAX_BYTES - _BYTES_FOR_CUTS

    def blocks(self) -> Iterator[str]:
        for block in itertools.chain(self._head(), self._new_failures(), self._later_sections()):
            self._room -= len(block.encode()) + 2
            yield block

    def _head(self) -> Iterator[str]:
        run = self._run
        diff = self._diff
        outcome = "passed" if run.ok else "failed"
        if diff and self._is_gate:
            outcome = "worse than the baseline" if not diff.ok else "passed" if run.ok else "no worse than the baseline"
        yield f"## covey{f' {_code(run.name)}' if run.name else ''}: {outcome}"
        lines = list(self._summary.last_lines())
        warnings = [line for line in lines if line.startswith("warning:")]
        lines = [line for line in lines if not line.startswith("warning:")]
        if run.commit:
            lines.append(f"Commit {commit_label(run.commit, run.branch, run.dirty)}")
        if diff:
            lines.append(f"From {printable(diff.before)}: {totals(diff)}")
        if diff and self._is_gate:
            lines += [printable(f"Exit status 1 for: {', '.join(diff.problems)}")] if diff.problems else []
            lines += [f"Not counted, by --fail-on: {', '.join(diff.ignored)}"] if diff.ignored else []
        lines += [each.text for each in self._summary.explanations()]
        yield _fenced([*lines, *warnings], 2 * _BYTES_PER_SECTION)

    def _new_failures(self) -> Iterator[str]:
        results = list(failures(self._run, self._diff, are_new=True))
        if not results:
            return
        yield f"### {'New failures' if self._diff else 'Failures'} ({len(results):,})"
        causes = FailureCauses()
        brief = []
        in_full = 0
        for result in sorted(results, key=lambda each: without_repeat(each.id) in self._summary.known_flaky):
            has_room = in_full < _MAX_IN_FULL and self._room > _BYTES_FOR_LATER_SECTIONS + 2 * _MAX_DETAIL_BYTES
            if has_room and causes.add(result).count <= _MAX_IN_FULL_PER_CAUSE:
                in_full += 1
                yield self._line(result)
                if lines := list(detail(result, _LIMITS, PLAIN)):
                    yield _fenced(lines, _MAX_DETAIL_BYTES)
            else:
                brief.append(result)
        if brief:
            yield self._list(brief, self._room - _BYTES_FOR_LATER_SECTIONS)

    def _later_sections(self) -> Iterator[str]:
        for title, changes in self._other_changes():
            yield from self._section(title, changes)
        if old := list(failures(self._run, self._diff, are_new=False)):
            yield f"### Red before too ({len(old):,})"
            yield self._list(old, min(self._room, 2 * _BYTES_PER_SECTION))
        yield from self._section("Flakiness", list(self._summary.flakiness_lines()), is_counted=False)
        yield from self._section("Notes", list(self._summary.remark_lines()), is_counted=False)

    def _other_changes(self) -> Iterator[tuple[str, list[str]]]:
        diff = self._diff
        if not diff:
            return
        for title, (changes, _) in sections_of(diff).items():
            if title not in ("newly red", "red in another way"):
                others = [change for change in changes if not (change.after and change.after.red)]
                lines = [change_line(change, PLAIN, by_time=title == "much slower") for change in others]
                yield "Only in the baseline" if section_title(diff, title) != title else title.capitalize(), lines

    def _section(self, title: str, lines: list[str], is_counted: bool = True) -> Iterator[str]:
        if lines:
            yield f"### {title} ({len(lines):,})" if is_counted else f"### {title}"
            yield _fenced(lines, min(self._room, _BYTES_PER_SECTION))

    def _line(self, result: Result) -> str:
        reason = f": {_code(result.reason)}" if result.reason else ""
        flaky = self._summary.known_flaky.get(without_repeat(result.id))
        mark = f" (known flaky: {flaky.in_words()})" if flaky else ""
        return f"**{result.verdict}** {_code(readable_id(result.id))}{reason}{mark}"

    def _list(self, results: list[Result], max_bytes: int) -> str:
        lines: list[str] = []
        for result in results:
            line = f"- {self._line(result)}"
            max_bytes -= len(line.encode()) + 1
            if max_bytes < 0:
                return "\n".join([*lines, f"- and {len(results) - len(lines):,} more"])
            lines.append(line)
        return "\n".join(lines)
