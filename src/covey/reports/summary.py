"""The summary at the end of a run: notes, failures by cause, verdicts by axis value, and the totals."""

import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterator
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec import Struct

from covey.model.history import Flaky
from covey.model.ids import readable_id, task_name, without_repeat
from covey.model.matrix import samples
from covey.model.result import Result, cases_of, record_of, stands_for_children
from covey.model.text import count, duration, join_truncated
from covey.model.verdict import GREEN as GREEN_VERDICTS, NOT_RUN, Verdict
from covey.reports.detail import FailureCauses, SharedValues, axis_pairs, headline
from covey.reports.flakiness import QuarantineCounter, TurnCounter, known_flaky_lines
from covey.reports.reads import CacheCauses
from covey.reports.table import verdict_table
from covey.reports.text import BOLD, DIM, GREEN, RED, YELLOW, Palette, printable, shortened
from covey.store.run import Run, cached_count, known_flaky, matrix_of, notable_results, recorded_verdicts, request_of

if TYPE_CHECKING:
    from covey.reports.explanation import Explanation

_MAX_CAUSES = 10
_MAX_REMARKS = 10
_MAX_WARNINGS = 20
_MAX_VALUES_OF_SMALL_AXIS = 12
_MAX_ROWS_OF_LARGE_AXIS = 5
_MAX_RED_VALUES = 20_000
_MAX_LABEL_LENGTH = 60
_VARYING_PARTS = r"(?<=known failure of ).*?(?= is a crash|, but it also|$)|(?<=failing case)s? \(.*\)|\d+"
"""The parts that differ between the judge's notes of one kind."""


class _Remark(Struct):
    """A note on a green task, or the headline of a flaky or quarantined one, which has no `id`."""

    id: str
    text: str
    others: int = 0


class FinalSummary:
    """The text that is printed at the end of a run, and by `covey report`."""

    def __init__(self, run: Run, paint: Palette) -> None:
        self._run = run
        self._paint = paint
        self._causes = FailureCauses()
        self._cases = Counter[Verdict]()
        self._parents: dict[str, Verdict] = {}  # those that only sum up their children, and are not counted
        self._remarks: dict[str, _Remark] = {}
        self._cache = CacheCauses()
        self._cached_parents = 0
        self._more_remarks = 0
        self._skipped_for_need = 0
        self._skipped_example = ""
        self._all_red = SharedValues()
        self._red_ids: dict[str, None] = {}  # with cases, and without turns
        self._quarantine = QuarantineCounter()
        repeat = request_of(run).selection.repeat
        self._turns = TurnCounter(repeat) if repeat else None
        for result in notable_results(run):
            self._add(result)
        self._hits = cached_count(run) - self._cached_parents

    def _add(self, result: Result) -> None:
        self._cases.update(result.case_counts())
        attempts = record_of(result).attempts
        if attempts and attempts[0].cache_note and not stands_for_children(result):
            self._cache.add(attempts[0].cache_note)
        self._cached_parents += result.cached and stands_for_children(result)
        if stands_for_children(result):
            self._parents[result.id] = result.verdict
        else:
            self._quarantine.add(result)
            if self._turns:
                self._turns.add(result)
            if result.verdict.red:
                self._add_red(result)
                return
        task = record_of(result).task
        if result.verdict is Verdict.SKIP and task and not (task.skip or task.is_group or result.attempts):
            self._skipped_for_need += 1
            self._skipped_example = self._skipped_example or f"{result.id}: {result.reason}"
        for note in result.notes:
            # Notes of one kind take one line, so that hundreds of them hide no other.
            self._add_remark(re.sub(_VARYING_PARTS, "", note), result.id, note)
        if result.verdict in (Verdict.FLAKY, Verdict.QUARANTINED):
            self._add_remark(result.id, "", headline(result, self._paint))

    def _add_red(self, result: Result) -> None:
        if result.verdict is not Verdict.CANCELLED:
            self._causes.add(result)
        if result.verdict not in NOT_RUN:
            self._all_red.add(result)
            if len(self._red_ids) < _MAX_RED_VALUES:
                has_red_case = any(verdict.red for verdict in result.case_counts())
                cases = [case.id for case in cases_of(result) if case.verdict.red] if has_red_case else []
                self._red_ids |= dict.fromkeys(map(without_repeat, [result.id, *cases]))

    @cached_property
    def known_flaky(self) -> dict[str, Flaky]:
        return known_flaky(self._run) if self._red_ids else {}

    def explanations(self) -> "list[Explanation]":
        """Says which axis values or worker the failures have in common."""
        if not self._all_red.has_several_ids:
            return []
        from covey.reports.explanation import explanations

        return explanations(self._run, self._causes.commonest_first(), self._all_red, self._parents)

    def flakiness_lines(self) -> Iterator[str]:
        if self._turns:
            recorded = Counter(without_repeat(id) for _, id, _ in recorded_verdicts(self._run))
            yield from self._turns.lines(recorded, self._paint)
        yield from known_flaky_lines(self.known_flaky, self._red_ids, self._paint)

    def _add_remark(self, kind: str, id: str, text: str) -> None:
        if kind in self._remarks:
            self._remarks[kind].others += 1
        elif len(self._remarks) < _MAX_REMARKS:
            self._remarks[kind] = _Remark(id, text)
        else:
            self._more_remarks += 1

    def _remark_line(self, remark: _Remark) -> str:
        if not remark.id:
            return remark.text
        others = self._paint(f" [and {remark.others:,} more like it]", DIM) if remark.others else ""
        return f"{self._paint('note', YELLOW)}    {printable(f'{readable_id(remark.id)}: {remark.text}')}{others}"

    def notes(self) -> list[str]:
        """Returns the notes on green tasks, which even a quiet run shows, since they tell what a green may hide."""
        return [*(self._remark_line(remark) for remark in self._remarks.values() if remark.id), *self._skipped_lines()]

    def paragraphs(self, show_command: str) -> Iterator[str]:
        """Yields all that comes before the totals. `show_command` is how to call `covey show` for this run."""
        parts = (
            (self._paint(each.text, BOLD) for each in self.explanations()),
            self.remark_lines(),
            self.cache_lines(),
            self._cause_lines(show_command),
            _axis_table(self._run, self._parents, self._paint),
            self.flakiness_lines(),
        )
        return filter(None, map("\n".join, parts))

    def cache_lines(self) -> Iterator[str]:
        return self._cache.lines(self._hits)

    def remark_lines(self) -> Iterator[str]:
        yield from map(self._remark_line, self._remarks.values())
        if self._more_remarks:
            yield self._paint(f"[{self._more_remarks:,} more; --json has all]", DIM)
        yield from self._skipped_lines()

    def _skipped_lines(self) -> Iterator[str]:
        if self._skipped_for_need:
            text = f"{count(self._skipped_for_need, 'task')} did not run for a need that is skip, xfail or quarantined"
            yield f"{self._paint('note', YELLOW)}    {text}; {printable(self._skipped_example)}"

    def _cause_lines(self, show_command: str) -> Iterator[str]:
        paint = self._paint
        causes = self._causes.commonest_first()
        for cause in causes[:_MAX_CAUSES]:
            joint = ", such as: " if cause.count > 1 else ": "
            places = [
                f"{name} ({number:,})" if len(cause.workers) > 1 else name
                for name, number in cause.workers.most_common()
            ]
            where = printable(f" on {join_truncated(places, 4)}") if places else ""
            yield paint(f"{cause.count:,} {cause.verdict}", RED) + where + joint + shortened(cause.text, 300)
            yield from (f"    {printable(id)}" for id in cause.examples)
            if cause.count > len(cause.examples):
                yield paint(f"    and {cause.count - len(cause.examples):,} more", DIM)
        if rest := causes[_MAX_CAUSES:]:
            yield paint(f"and {sum(cause.count for cause in rest):,} more with other causes", RED)
        if causes:
            yield paint(f"All about one task: {show_command} ID", DIM)

    def last_lines(self) -> Iterator[str]:
        """Yields the warnings and the totals."""
        run = self._run
        paint = self._paint
        yield from (f"{paint('warning:', YELLOW)} {printable(text)}" for text in run.warnings[:_MAX_WARNINGS])
        if len(run.warnings) > _MAX_WARNINGS:
            yield paint(f"and {len(run.warnings) - _MAX_WARNINGS:,} more warnings", YELLOW)
        yield from self._quarantine.lines(paint)
        if undrawn := request_of(run).undrawn:
            yield f"{' '.join(request_of(run).selection.sample_options())} has left out {undrawn} of the tasks"
        if self._cases:
            yield f"{count(self._cases.total(), 'case')}: {paint.counts(self._cases)}"
        hits = self._hits
        cached = f" ({hits:,} cached)" if hits else ""
        took = "" if run.seconds is None else f" in {duration(run.seconds)}"
        colour = GREEN if run.ok else RED
        stopped = "is incomplete" if request_of(run).is_merged else "ended early"
        word = {"running": "is still running", "died": "died", "stopped": stopped}.get(run.state)
        title = paint(f"Run {run.number} {word or ('passed' if run.ok else 'failed')}", f"{BOLD};{colour}")
        cause = f" ({printable(run.stop_reason)})" if run.stop_reason else ""
        counts = Counter(run.counts) - Counter(self._parents.values())
        tasks = run.tasks - len(self._parents)
        yield f"{title}{cause}: {paint.counts(counts) or 'no result'}; {count(tasks, 'task')}{cached}{took}"
        if not tasks:
            yield paint("This shard is empty, since the others have all the tasks.", YELLOW)
        elif counts[Verdict.SKIP] == tasks:
            yield paint("WARNING: ALL TASKS WERE SKIPPED. Nothing was tested.", f"{BOLD};{YELLOW}")


def _axis_table(run: Run, left_out: Container[str], paint: Palette) -> Iterator[str]:
    """Yields a table of verdicts by axis value, in which "only tcc fails" is plain to see."""
    rows = list(_axis_rows(run, left_out))
    counted = [(label, counts) for label, counts in rows if counts]
    if not counted:
        return
    lines = verdict_table("", counted, paint)
    yield next(lines)
    for label, counts in rows:
        yield next(lines) if counts else paint(label, DIM)


def _axis_rows(run: Run, left_out: Container[str]) -> Iterator[tuple[str, Counter[str]]]:
    """Yields a label and the counts for each value of a small axis, and for the reddest values of a large one.

    A row without counts is a remark.
    """
    small, large = _small_and_large_axes(run)
    if not small and not any(verdict.red and verdict is not Verdict.CANCELLED for verdict in run.counts):
        return
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    red_values = 0
    for pairs, verdict in _verdicts(run, left_out):
        for pair in pairs:
            if pair.partition("=")[0] in small:
                counts[pair][verdict] += 1
            elif verdict not in GREEN_VERDICTS and (pair in counts or red_values < _MAX_RED_VALUES):
                red_values += pair not in counts
                counts[pair][verdict] += 1
    by_axis: dict[str, list[str]] = defaultdict(list)
    for pair in counts:
        by_axis[pair.partition("=")[0]].append(pair)
    for axis in small:
        yield from ((_label(pair), counts[pair]) for pair in by_axis[axis])

    worst = {a: sorted(by_axis[a], key=lambda pair: -counts[pair].total())[:_MAX_ROWS_OF_LARGE_AXIS] for a in large}
    if shown := {pair for pairs in worst.values() for pair in pairs}:
        for pairs, verdict in _verdicts(run, left_out):
            if verdict in GREEN_VERDICTS:
                for pair in shown.intersection(pairs):
                    counts[pair][verdict] += 1
    for axis, pairs in worst.items():
        yield from ((_label(pair), counts[pair]) for pair in pairs)
        if more := len(by_axis[axis]) - len(pairs):
            about = "at least " if red_values == _MAX_RED_VALUES else ""
            yield f"[{axis} has {about}{count(more, 'more value')} with red]", Counter()


def _small_and_large_axes(run: Run) -> tuple[list[str], list[str]]:
    """Returns the axes that have several values in this run. The tasks' names count as the axis ''."""
    spaces = matrix_of(run).spaces
    values: dict[str, set[str]] = {"": set(spaces)}
    for space in spaces.values():
        for axis, some in samples(space, _MAX_VALUES_OF_SMALL_AXIS + 1):
            known = values.setdefault(axis, set())
            if len(known) <= _MAX_VALUES_OF_SMALL_AXIS:
                known.update(some)
    values.pop("repeat", None)
    several = {axis: len(known) for axis, known in values.items() if len(known) > 1 and run.tasks > 1}
    small = [axis for axis, number in several.items() if number <= _MAX_VALUES_OF_SMALL_AXIS]
    return small, [axis for axis in several if axis not in small]


def _verdicts(run: Run, left_out: Container[str]) -> Iterator[tuple[list[str], str]]:
    """Yields each task's "axis=value" pairs and its verdict."""
    for _, id, verdict in recorded_verdicts(run):
        if verdict != Verdict.CANCELLED and id not in left_out:
            yield [f"={task_name(id)}", *axis_pairs(id)], verdict


def _label(pair: str) -> str:
    return shortened(printable(f"task {pair[1:]}" if pair.startswith("=") else pair), _MAX_LABEL_LENGTH)
