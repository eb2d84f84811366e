"""What is said at the end of a run."""

import re
from collections import Counter
from collections.abc import Iterator

from msgspec import Struct

from covey.model.result import Result, record_of
from covey.model.text import count, duration
from covey.model.verdict import Verdict
from covey.reports.axis_table import axis_table
from covey.reports.detail import headline
from covey.reports.failures import Causes
from covey.reports.text import BOLD, DIM, GREEN, RED, YELLOW, Palette, printable, shortened
from covey.store.run import Run, cached_count, notable_results

_CAUSES_SHOWN = 10
_REMARKS_SHOWN = 10
_WARNINGS_SHOWN = 20
_PARTICULARS = re.compile(r"(?<=known failure of ).*?(?= is a crash|, but it also|$)|(?<=failing case)s? \(.*\)|\d+")


class _Remark(Struct):
    """A note on a green task, or the headline of a flaky one, which has no `id`."""

    id: str
    text: str
    others: int = 0


class Summary:
    def __init__(self, run: Run, paint: Palette) -> None:
        self._run = run
        self._paint = paint
        self._causes = Causes()
        self._cases = Counter[Verdict]()
        self._remarks: dict[str, _Remark] = {}
        self._more_remarks = self._left_out = 0
        self._example = ""
        for result in notable_results(run):
            self._add(result)

    def _add(self, result: Result) -> None:
        self._cases.update(result.case_counts())
        if result.verdict.red:
            if result.verdict is not Verdict.CANCELLED:
                self._causes.add(result)
            return
        if result.verdict is Verdict.SKIP and (task := record_of(result).task) and not (task.skip or result.attempts):
            self._left_out += not task.is_group
            self._example = self._example or ("" if task.is_group else f"{result.id}: {result.reason}")
        for note in result.notes:
            # Notes of one kind take one line, so that hundreds of them hide no other.
            self._remark(_PARTICULARS.sub("", note), result.id, note)
        if result.verdict is Verdict.FLAKY:
            self._remark(result.id, "", headline(result, self._paint))

    def _remark(self, kind: str, id: str, text: str) -> None:
        if kind in self._remarks:
            self._remarks[kind].others += 1
        elif len(self._remarks) < _REMARKS_SHOWN:
            self._remarks[kind] = _Remark(id, text)
        else:
            self._more_remarks += 1

    def _remark_line(self, remark: _Remark) -> str:
        if not remark.id:
            return remark.text
        others = self._paint(f" [and {remark.others:,} more like it]", DIM) if remark.others else ""
        return f"{self._paint('note', YELLOW)}    {printable(f'{remark.id}: {remark.text}')}{others}"

    def notes(self) -> list[str]:
        """Returns the notes on green tasks, which even a quiet run shows, since they tell what a green may hide."""
        return [self._remark_line(remark) for remark in self._remarks.values() if remark.id]

    def paragraphs(self, show_command: str) -> Iterator[str]:
        """`show_command` is how to call `covey show` for this run."""
        more = [self._paint(f"[{self._more_remarks:,} more; --json has all]", DIM)] if self._more_remarks else []
        if self._left_out:
            text = f"{count(self._left_out, 'task')} did not run for a need that is skip or xfail; {self._example}"
            more.append(f"{self._paint('note', YELLOW)}    {printable(text)}")
        parts = (
            [*map(self._remark_line, self._remarks.values()), *more],
            self._red(show_command),
            axis_table(self._run, self._paint),
        )
        return filter(None, map("\n".join, parts))

    def _red(self, show_command: str) -> Iterator[str]:
        paint = self._paint
        causes = self._causes.commonest_first()
        for cause in causes[:_CAUSES_SHOWN]:
            joint = ", such as: " if cause.count > 1 else ": "
            yield paint(f"{cause.count:,} {cause.verdict}", RED) + joint + shortened(cause.text, 300)
            yield from (f"    {printable(id)}" for id in cause.examples)
            if cause.count > len(cause.examples):
                yield paint(f"    and {cause.count - len(cause.examples):,} more", DIM)
        if rest := causes[_CAUSES_SHOWN:]:
            yield paint(f"and {sum(cause.count for cause in rest):,} more with other causes", RED)
        if causes:
            yield paint(f"All about one task: {show_command} ID", DIM)

    def last_lines(self) -> Iterator[str]:
        run = self._run
        paint = self._paint
        yield from (f"{paint('warning:', YELLOW)} {printable(text)}" for text in run.warnings[:_WARNINGS_SHOWN])
        if len(run.warnings) > _WARNINGS_SHOWN:
            yield paint(f"and {len(run.warnings) - _WARNINGS_SHOWN:,} more warnings", YELLOW)
        if self._cases:
            yield f"{count(self._cases.total(), 'case')}: {paint.counts(self._cases)}"
        cached = f" ({number:,} cached)" if (number := cached_count(run)) else ""
        took = "" if run.seconds is None else f" in {duration(run.seconds)}"
        colour = GREEN if run.ok else RED
        word = {"running": "is still running", "died": "died", "stopped": "ended early"}.get(run.state)
        title = paint(f"Run {run.number} {word or ('passed' if run.ok else 'failed')}", f"{BOLD};{colour}")
        cause = f" ({printable(run.stop_reason)})" if run.stop_reason else ""
        yield f"{title}{cause}: {paint.counts(run.counts) or 'no result yet'}; {count(run.tasks, 'task')}{cached}{took}"
        if run.counts.get(Verdict.SKIP) == run.tasks:
            yield paint("WARNING: ALL TASKS WERE SKIPPED. Nothing was tested.", f"{BOLD};{YELLOW}")
