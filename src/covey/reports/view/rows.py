"""The rows of the view's list: a run's tasks, their cases, and the changes from an earlier run."""

import zlib
from collections import Counter
from collections.abc import Mapping

from msgspec import Struct

from covey.model.history import Flaky, History
from covey.model.ids import parse_task_id, root_id, split_id, unescape, without_repeat
from covey.model.result import Result, cases_of, processes_of, stands_for_children
from covey.model.text import duration
from covey.model.verdict import NOT_RUN, SEVERITY, Verdict
from covey.reports.detail import FailureCause, FailureCauses, failure_text, one_line
from covey.reports.diff import Change, Diff, sections_of
from covey.reports.diff_text import section_title
from covey.reports.text import commit_label, printable, shortened
from covey.reports.workers import WORKER
from covey.store.run import Run, matrix_of

TASK_AXIS = "(task)"
_MAX_TEXT = 400
_MAX_CASES = 200_000  # of those that have passed, and as many of the others
_MAX_TASKS_IN_TIMELINE = 200_000
_GONE = -1  # in place of a verdict


class Row(Struct, array_like=True, gc=False):
    """One line of the list. `reason`, `marks` and `group` are indexes into its table's texts."""

    id: str
    label: str  # empty if it is the id
    verdict: int  # its SEVERITY
    reason: int
    seconds: float | None
    is_cached: bool = False
    marks: int = 0
    group: int = 0  # the key of a task's cause, or the title of a change's section
    values: tuple[int, ...] = ()  # for each axis, an index into its values
    attempts: tuple[tuple[int, float, float, int, int], ...] = ()  # slot, start, seconds, verdict and number


class RowTable(Struct):
    """Rows in the order in which they are shown. Each text is there once."""

    rows: list[Row] = []
    texts: dict[str, int] = {}  # in the order of their indexes
    axes: dict[str, dict[str, int]] = {}  # likewise the escaped values of each, where "" is for a task without it
    lanes: dict[int, str] = {}  # the worker of each slot
    left_out: int = 0

    def text(self, text: str) -> int:
        """Returns the index of a text, which it adds if it is new."""
        return self.texts.setdefault(text, len(self.texts))

    def part(self, most: int | None = None) -> dict[str, object]:
        """Returns what the script gets. With `most`, that is only enough to list so many rows."""
        if most is None:
            axes = [(printable(axis), [*map(label_of, values)]) for axis, values in self.axes.items()]
            return {
                "rows": self.rows,
                "texts": [*self.texts],
                "axes": axes,
                "lanes": self.lanes,
            }
        texts = [*self.texts]
        rows = self.rows[:most]
        used = {index: texts[index] for row in rows for index in (row.reason, row.marks, row.group)}
        return {"rows": rows, "texts": used, "axes": []}


def label_of(id: str) -> str:
    """Returns an id, or an escaped value, as people type it."""
    return printable(unescape(id))


def cause_key(cause: FailureCause) -> str:
    """Returns what names a cause in an address. It stays the same while a run goes on."""
    return f"{zlib.crc32(f'{cause.verdict} {cause.pattern}'.encode()):08x}"


def urgency(verdict: Verdict) -> int:
    """Returns a verdict's place in a list, which begins with the failures."""
    if verdict in NOT_RUN:
        return 2 if verdict is Verdict.BLOCKED else 4
    if verdict.red:
        return 1
    return 5 if verdict in (Verdict.PASS, Verdict.SKIP) else 3


_URGENCIES = [*map(urgency, Verdict)]


def _new_table() -> RowTable:
    return RowTable(texts={"": 0})


def _row(table: RowTable, id: str, verdict: Verdict | None, reason: str, seconds: float | None) -> Row:
    label = label_of(id) if "%" in id or not id.isprintable() else id
    return Row(
        id=id,
        label="" if label == id else label,
        verdict=SEVERITY[verdict] if verdict else _GONE,
        reason=table.text(shortened(one_line(reason), _MAX_TEXT)) if reason else 0,
        seconds=seconds and round(seconds, 4),
    )


class RunRows:
    """The tables of one run. Call `add` with each result, then `sort`, then `mark`."""

    def __init__(self, run: Run) -> None:
        self._started = run.started
        self.has_timeline = run.tasks <= _MAX_TASKS_IN_TIMELINE
        self.tasks = _new_table()
        self.cases = _new_table()
        self.changes = _new_table()
        self.causes = FailureCauses()
        self._kept_cases = Counter[bool]()
        axes = [axis for space in matrix_of(run).spaces.values() for axis in space.axes()]
        self.tasks.axes = {axis: {} for axis in (TASK_AXIS, *axes, WORKER)}

    def add(self, result: Result) -> None:
        if result.case_counts():
            self._add_cases(result)
        if stands_for_children(result):
            return
        table = self.tasks
        has_cause = result.verdict.red and result.verdict is not Verdict.CANCELLED
        reason = failure_text(result) if has_cause else result.reason
        row = _row(table, result.id, result.verdict, reason, result.seconds if result.attempts else None)
        row.is_cached = result.cached
        if has_cause:
            row.group = table.text(cause_key(self.causes.add(result, reason)))
        values = {TASK_AXIS: result.task, WORKER: result.worker or ""} | parse_task_id(root_id(result.id))[1]
        row.values = tuple([known.setdefault(values.get(axis, ""), len(known)) for axis, known in table.axes.items()])
        processes = processes_of(result) if self.has_timeline else []
        for each in processes:
            if each.started:
                table.lanes[each.slot] = each.worker
                start = round(each.started - self._started, 4)
                row.attempts += ((each.slot, start, round(each.seconds, 4), SEVERITY[each.verdict], each.number),)
        table.rows.append(row)

    def _add_cases(self, result: Result) -> None:
        for case in cases_of(result):
            has_passed = case.verdict in (Verdict.PASS, Verdict.SKIP)
            if self._kept_cases[has_passed] == _MAX_CASES:
                self.cases.left_out += 1
            else:
                self._kept_cases[has_passed] += 1
                self.cases.rows.append(_row(self.cases, case.id, case.verdict, case.reason, case.seconds))

    def sort(self, diff: Diff | None) -> None:
        """Puts what is newly red first, then the other failures, and the passes last."""
        changes = [*diff.newly_red, *diff.added] if diff else []
        new = {change.id for change in changes if change.after and change.after.red}
        new |= {split_id(id)[0] for id in new}

        def place(row: Row) -> int:
            own = _URGENCIES[row.verdict]
            return 0 if own == 1 and without_repeat(row.id) in new else own

        self.tasks.rows.sort(key=place)
        self.cases.rows.sort(key=place)

    def mark(
        self, diff: Diff | None, previous: int, flaky: Mapping[str, Flaky], histories: Mapping[str, History]
    ) -> None:
        """Makes the rows of the changes, and says on each row how it has changed and since when it is red."""
        pasts = {id: _past(history) for id, history in histories.items()}
        newly_red = diff.newly_red if diff else []
        for change in newly_red:
            # A diff goes by a parent's own verdict, and the history by that of its children too.
            since = histories[change.id].red_since if change.id in histories else None
            if since and since.run <= previous:
                pasts[change.id] = f"it or a child has been {pasts[change.id]}"
        for id, known in flaky.items():
            pasts[id] = _joined(pasts.get(id, ""), f"known flaky: {known.in_words()}")
        marks = dict(pasts)
        if diff:
            for title, (changes, _) in sections_of(diff).items():
                for change in changes:
                    row = _row(self.changes, change.id, change.after, change.reason, change.seconds_after)
                    marks[change.id] = _joined(_change_in_words(title, change), pasts.get(change.id, ""))
                    row.group = self.changes.text(section_title(diff, title))
                    self.changes.rows.append(row)
        if not marks:
            return
        for table in (self.tasks, self.cases, self.changes):
            for row in table.rows:
                if text := marks.get(without_repeat(row.id)):
                    row.marks = table.text(text)


def _change_in_words(title: str, change: Change) -> str:
    if title == "much slower":
        return f"much slower, was {duration(change.seconds_before or 0)}"
    return f"{title}, was {change.before}" if change.before else title


def _past(history: History) -> str:
    since = history.red_since
    if not since or len(history.entries) == 1:
        return ""
    text = f"red since run {since.run}"
    if since.commit:
        text += f" at {commit_label(since.commit, dirty=since.dirty)}"
    if (last := history.last_pass) and last.commit:
        text += f", last passed at {commit_label(last.commit, dirty=last.dirty)}"
    return text


def _joined(*texts: str) -> str:
    return "; ".join(filter(None, texts))
