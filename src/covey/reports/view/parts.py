"""Works out the parts of a run's view: a small overview, and the larger ones that the page loads when it needs them."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from msgspec import json

from covey.model.history import History
from covey.model.ids import without_repeat
from covey.model.result import CaseResult, Result, cases_of, stands_for_children
from covey.model.text import join_truncated
from covey.model.verdict import Verdict, worse
from covey.reports.diff import Diff, compare, sections_of
from covey.reports.diff_sides import DiffSide
from covey.reports.diff_text import section_title, totals
from covey.reports.history import FLAKY_HEADS, flaky_conclusion, flaky_texts
from covey.reports.summary import FinalSummary
from covey.reports.text import PLAIN, RED, commit_label, printable, shortened
from covey.reports.view import figures
from covey.reports.view.entry import Entry, EntryLimits, case_entry, task_entry, with_result
from covey.reports.view.heading import heading, summary_of
from covey.reports.view.rows import TASK_AXIS, RunRows, cause_key, label_of, urgency
from covey.reports.workers import WORKER
from covey.store.run import Run, flaky_so_far, histories, matrix_of, request_of, run_before

_FIRST_ROWS = 50  # a page of the list
_ENTRY_BYTES = 20 << 20
_PASS_BYTES = 3 << 20  # how much of that passing results may take
_MAX_CAUSES = 50
_MAX_FLAKY = 500
_MAX_NOTABLE = 10_000  # how many results of each urgency are kept in memory for their entries and histories
_MAX_PASSES = 1000
_PASS = urgency(Verdict.PASS)


class _Held(NamedTuple):
    """A result that may get an entry, or one of its cases."""

    result: Result
    own: Result | CaseResult


class RunView:
    """The view of one run. `gate` is the diff from a baseline; without it, the run is compared as `covey diff` does."""

    def __init__(self, run: Run, gate: Diff | None = None) -> None:
        self._run = run
        self._summary = FinalSummary(run, PLAIN)
        self._passed_over: list[int] = []
        self._previous = None if gate else run_before(run, self._passed_over)
        self._diff = compare(DiffSide(self._previous), DiffSide(run)) if self._previous else gate
        if self._diff and run.state == "running":  # what is missing may yet come
            self._diff.gone = self._diff.lost = []
        self._rows = RunRows(run)
        self._metrics: dict[str, set[str]] = {}  # the names of the tasks that have each
        self._fields: dict[str, set[str]] = {}
        self._held = self._read_results()
        self._histories = self._read_histories()
        previous = self._previous.number if self._previous else 0
        self._rows.mark(self._diff, previous, self._summary.known_flaky, self._histories)

    def _read_results(self) -> list[_Held]:
        """Fills the rows, and returns the first results of each urgency in the order of their rows."""
        held: list[_Held] = []
        numbers = Counter[tuple[int, bool]]()

        def hold(result: Result, own: Result | CaseResult) -> None:
            kind = urgency(own.verdict), stands_for_children(result)
            numbers[kind] += 1
            if numbers[kind] <= (_MAX_PASSES if kind[0] == _PASS else _MAX_NOTABLE):
                held.append(_Held(result, own))

        for result in self._run.results():
            self._rows.add(result)
            for name in result.metrics:
                self._metrics.setdefault(name, set()).add(result.task)
            for name, value in result.fields.items():
                self._fields.setdefault(name, set()).add(value)
            hold(result, result)
            if result.case_counts() and (len(held) < _MAX_PASSES or result.verdict is not Verdict.PASS):
                for case in cases_of(result):
                    hold(result, case)
        self._rows.sort(self._diff)
        first = {row.id: at for at, row in enumerate(self._rows.tasks.rows[:_MAX_NOTABLE])}

        def place(each: _Held) -> tuple[int, bool, int]:
            return urgency(each.own.verdict), each.own is not each.result, first.get(each.result.id, _MAX_NOTABLE)

        return sorted(held, key=place)

    def _read_histories(self) -> dict[str, History]:
        results = {without_repeat(each.own.id): each.own for each in self._held}
        found = histories(self._run, [*results])
        return {id: with_result(history, self._run, results[id]) or history for id, history in found.items()}

    def parts(self) -> Iterator[tuple[str, object]]:
        """Yields each part with its name."""
        run = self._run
        rows = self._rows
        axes = {axis: [*filter(None, values)] for axis, values in rows.tasks.axes.items()}
        reporting = self._metrics | {"seconds": set(axes[TASK_AXIS])}
        metrics = [*reporting]
        if not request_of(run).selection.repeat:
            compared: list[figures.Compared] = []
            not_compared = 0
        else:
            own = {axis: axes[axis] for axis in axes if axis not in (TASK_AXIS, WORKER, "repeat")}
            compared, not_compared = figures.comparisons(run, self._previous, metrics, own)
        plot_axes = {metric: self._plot_axes(axes, tasks) for metric, tasks in reporting.items()}
        plots = figures.plots(run, plot_axes)
        overview = self._overview(axes) | {
            "metrics": [(printable(metric), [*sizes]) for metric, sizes in plot_axes.items()],
            "plots": [(plot.metric, plot.by) for plot in plots],
            "comparisons": [each.title for each in compared],
            "not_compared": not_compared,
        }
        yield "overview", overview
        yield "tasks", rows.tasks.part()
        yield "cases", rows.cases.part()
        yield "changes", rows.changes.part()
        yield from ((f"plot-{index}", plot) for index, plot in enumerate(plots))
        yield from ((f"comparison-{index}", each) for index, each in enumerate(compared))

    def _plot_axes(self, axes: Mapping[str, list[str]], tasks: Collection[str]) -> dict[str, int]:
        """Returns the size of each axis and field of these tasks that a plot may have, the largest axes first."""
        own = self._axes_of(tasks, axes)
        sizes = {axis: len(axes[axis]) for axis in own}
        sizes |= {name: len(values) for name, values in self._fields.items() if name.partition(".")[0] in own}
        sizes.setdefault(WORKER, len(axes[WORKER]))
        return {axis: size for axis, size in sizes.items() if size > 1}

    def _axes_of(self, tasks: Collection[str], axes: Mapping[str, list[str]]) -> list[str]:
        """Returns those axes of some tasks that have several values, the largest first."""
        spaces = matrix_of(self._run).spaces
        own = {axis for name in tasks if name in spaces for axis in spaces[name].axes()}
        own -= {"repeat"} if request_of(self._run).selection.repeat else set()
        return sorted((axis for axis in axes if axis in own and axes[axis][1:]), key=lambda axis: -len(axes[axis]))

    def _grid_axes(self, axes: Mapping[str, list[str]], explaining: list[str]) -> list[str]:
        """Returns the axes for the grid's rows and columns: those of the reddest task that tell the most about it."""
        table = self._rows.tasks
        failures = [row for row in table.rows[:_MAX_NOTABLE] if row.group]
        names = Counter(row.values[0] for row in failures or table.rows)
        if not names:
            return []
        ((task, _),) = names.most_common(1)
        own = self._axes_of([axes[TASK_AXIS][task]], axes)
        columns = zip(*(row.values for row in failures if row.values[0] == task), strict=True)
        shared = [axis for axis, values in zip(axes, columns, strict=False) if axis in own and len(set(values)) == 1]
        likeliest = [*explaining, *(axis for axis in own if axis in shared), *own, TASK_AXIS, WORKER]
        chosen = [axis for axis in dict.fromkeys(likeliest) if axes.get(axis, [])[1:]][:2]
        return [*map(printable, sorted(chosen, key=lambda axis: -len(axes[axis])))]

    def _overview(self, axes: Mapping[str, list[str]]) -> dict[str, object]:
        run = self._run
        summary = self._summary
        explanations = summary.explanations()
        causes = self._rows.causes.commonest_first()
        return {
            "heading": heading(run.number, run.name, summary_of(run)),
            "notices": [line for line in summary.last_lines() if not line.startswith(f"Run {run.number} ")],
            "explanations": [each.text for each in explanations],
            "causes": [
                (
                    cause_key(cause),
                    cause.verdict,
                    cause.count,
                    shortened(cause.text, 300),
                    printable(join_truncated([*cause.workers], 4)),
                )
                for cause in causes[:_MAX_CAUSES]
            ],
            "with_other_causes": sum(cause.count for cause in causes[_MAX_CAUSES:]),
            "notes": [line.removeprefix("note    ") for line in summary.remark_lines()],
            "cache": [*summary.cache_lines()],
            "changes": self._diff and self._changes(self._diff),
            "flaky": self._flaky(),
            "grid": self._grid_axes(axes, [axis for each in explanations for axis in each.axes]),
            "first": self._rows.tasks.part(_FIRST_ROWS),
            "tasks": len(self._rows.tasks.rows),
            "cases": len(self._rows.cases.rows),
            "cases_left_out": self._rows.cases.left_out,
            "has_timeline": self._rows.has_timeline,
            "has_turns": bool(request_of(run).selection.repeat),
        }

    def _changes(self, diff: Diff) -> dict[str, object]:
        previous = self._previous
        sections = sections_of(diff).items()
        return {
            "before": printable(diff.before),
            "run": previous and previous.number,
            "commit": previous and previous.commit and commit_label(previous.commit, previous.branch, previous.dirty),
            "totals": totals(diff),
            "sections": [
                (section_title(diff, title), len(own), colour == RED) for title, (own, colour) in sections if own
            ],
            "first": self._rows.changes.part(5),
            "passed_over": join_truncated([*map(str, sorted(self._passed_over))], 5),
            "is_same_selection": diff.same_selection,
        }

    def _flaky(self) -> dict[str, object]:
        table = flaky_so_far(self._run)
        rows = table.rows if table else []
        return {
            "lines": [*self._summary.flakiness_lines()],
            "heads": FLAKY_HEADS,
            "rows": [(each.id, [label_of(each.id), *flaky_texts(each)[1:]]) for each in rows[:_MAX_FLAKY]],
            "left_out": max(0, len(rows) - _MAX_FLAKY),
            "conclusion": table and [*flaky_conclusion(table, PLAIN)],
        }

    def entries(self) -> dict[str, Entry | str]:
        """Returns the entries that fit in a file, the failures first. An id without a turn names its worst turn."""
        failures = sum(each.own.verdict.red for each in self._held)
        lines = 1000 if failures <= 20 else 200 if failures <= 500 else 40
        limits = EntryLimits(lines, line_length=1000, cases=20, members=16, files=100, curves=12)
        brief = EntryLimits(lines=20, line_length=200, cases=5, members=4, files=20, curves=6)
        entries: dict[str, Entry | str] = {}
        worst: dict[str, Verdict] = {}
        room = _ENTRY_BYTES
        for result, own in self._held:
            if room <= 0:
                break
            is_plain = urgency(own.verdict) == _PASS
            room = min(room, _PASS_BYTES) if is_plain else room
            id = without_repeat(own.id)
            history = self._histories.get(id)
            if isinstance(own, CaseResult):
                entry = case_entry(result, own, brief if is_plain else limits, history)
            else:
                entry = task_entry(result, brief if is_plain else limits, history)
            room -= len(json.encode(entry))
            entries[own.id] = entry
            if id != own.id and (id not in worst or worse(worst[id], own.verdict) is not worst[id]):
                worst[id] = own.verdict
                entries[id] = own.id
        return entries
