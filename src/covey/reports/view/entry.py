"""All that the view shows of one task or case: its facts, output, curves and history."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

from msgspec import Struct, field

from covey.model.attempt import StoredOutput
from covey.model.control import SERIES_BYTES, TaskStatus
from covey.model.gang import member_name
from covey.model.history import History, HistoryEntry
from covey.model.ids import root_id, split_id, without_repeat
from covey.model.result import CaseResult, Result, cases_of, record_of
from covey.model.text import count, duration, size, to_text
from covey.model.verdict import Verdict, worse
from covey.reports.detail import excerpt, one_line
from covey.reports.history import history_conclusion, step_lines
from covey.reports.reproduce import reproduce_line
from covey.reports.show import result_facts
from covey.reports.text import PLAIN, commit_label, metrics_text, output_lines, printable, shortened
from covey.reports.view.rows import label_of, urgency
from covey.store.run import Run, histories, turns_of

T = TypeVar("T")
_MAX_RUNS = 60
_MAX_TRENDS = 8


class EntryLimits(Struct, frozen=True):
    """How much of a result an entry has."""

    lines: int  # of each output
    line_length: int
    cases: int
    members: int
    files: int
    curves: int


class Output(Struct, omit_defaults=True):
    """A stream or a diff as text."""

    title: str
    text: str
    cut: str = ""  # says which part it is, unless it is whole
    digest: str = ""  # by which a server gives all that is stored of it


class Section(Struct, omit_defaults=True):
    """A case, a gang's member or an earlier attempt, within the entry of its task."""

    title: str
    verdict: Verdict
    reason: str
    outputs: list[Output]
    id: str = ""  # of a case


class PastResult(Struct, array_like=True):
    """One run in a history."""

    run: int
    verdict: Verdict
    text: str


class Trend(Struct):
    """A metric over the runs in which a task has passed."""

    metric: str
    points: list[tuple[int, float]]
    lines: list[str]


class HistoryView(Struct):
    """The latest runs of a history, and what `covey history` concludes from all of it."""

    id: str
    results: list[PastResult]
    earlier: int
    conclusion: str
    trends: list[Trend]


class Entry(Struct, omit_defaults=True):
    """A task or a case. For an unfinished task, `verdict` is its state."""

    id: str
    label: str
    verdict: str
    reason: str
    is_live: bool = False
    facts: list[tuple[str, str]] = []
    notes: list[str] = []  # the judge's
    related: list[tuple[str, str, str]] = []  # a role, and the id and label of another task
    reproduce: str = ""
    sections: list[Section] = []
    outputs: list[Output] = []
    curves: Mapping[str, Sequence[tuple[int, float | None]]] = field(default_factory=dict)
    files: list[tuple[str, str, str]] = []  # the name, size and digest of each
    left_out: list[str] = []
    has_children: bool = False
    has_cases: bool = False
    history: HistoryView | None = None


def find_entry(run: Run, id: str, limits: EntryLimits) -> Entry | None:
    """Returns the entry of a task or a case that has a result. An id without its turn means the worst turn."""
    task, case_name = split_id(id)
    try:
        results = [run.result(task)]
    except KeyError:
        results = turns_of(run, task) if task == without_repeat(task) else []
    found: list[tuple[Result, Result | CaseResult]] = [(each, each) for each in results]
    if case_name is not None:
        found = [(each, case) for each in results for case in each.cases() if case.name == case_name]
    if not found:
        return None
    worst = functools.reduce(worse, (own.verdict for _, own in found))
    result, own = next(pair for pair in found if pair[1].verdict is worst)
    history = histories(run, [without_repeat(id)]).get(without_repeat(id))
    if isinstance(own, CaseResult):
        return case_entry(result, own, limits, with_result(history, run, own))
    return task_entry(result, limits, with_result(history, run, own))


def with_result(history: History | None, run: Run, result: Result | CaseResult) -> History | None:
    """Returns a history that ends with this result. The stored history lacks a run until it has ended."""
    if not history or run.state != "running" or history.entries[-1].run == run.number:
        return history
    latest = HistoryEntry(
        run=run.number,
        started=run.started,
        name=run.name,
        commit=run.commit,
        branch=run.branch,
        dirty=run.dirty,
        verdict=result.verdict,
        reason=result.reason,
        seconds=result.seconds or 0.0,
        cached=isinstance(result, Result) and result.cached,
        passes=0,
        failures=0,
        metrics=result.metrics if isinstance(result, Result) else {},
    )
    return History(history.id, [*history.entries, latest])


def task_entry(result: Result, limits: EntryLimits, history: History | None) -> Entry:
    record = record_of(result)
    entry = Entry(result.id, label_of(result.id), result.verdict, one_line(result.reason))
    entry.facts = [("worker", printable(result.worker))] if result.worker else []
    entry.facts += [(name, shortened(text, 10 * limits.line_length)) for name, text in result_facts(result)]
    entry.notes = [*map(printable, result.notes)]
    entry.history = _history_view(history)
    if result.id != root_id(result.id) and record.task:
        entry.related.append(_related("A child of", _parent_id(result)))
    if record.task:
        entry.related += [_related("Uses the files of", id) for id in record.task.command.needs.values()]
    if not record.attempts:
        return entry
    last = record.attempts[-1]
    entry.reproduce = reproduce_line(result)
    entry.has_children = bool(last.children)
    if counts := result.case_counts():
        entry.has_cases = True
        entry.facts.append(("cases", PLAIN.counts(counts)))
        _add_cases(entry, result, limits)
    _add_other_processes(entry, result, limits)
    entry.outputs = [] if last.members else [*_outputs(result, limits)]
    series = result.series()
    entry.curves = {printable(name): series[name] for name in _first(entry, [*series], limits.curves, "curve")}
    files = _first(entry, [file for file in last.files if file.digest], limits.files, "kept file")
    entry.files = [(printable(file.path), size(file.size), file.digest) for file in files]
    return entry


def case_entry(result: Result, case: CaseResult, limits: EntryLimits, history: History | None) -> Entry:
    return Entry(
        case.id,
        label_of(case.id),
        case.verdict,
        one_line(case.reason),
        facts=[("time", duration(case.seconds))] if case.seconds else [],
        related=[_related("A case of", result.id)],
        reproduce=reproduce_line(result),
        outputs=[_output("output", case.output, limits)] if case.output else [],
        history=_history_view(history),
    )


def live_entry(status: TaskStatus, history: History | None) -> Entry:
    """Returns the entry of an unfinished task, with the end of its output."""
    entry = Entry(status.id, label_of(status.id), status.state, printable(status.why), is_live=True)
    entry.history = _history_view(history)
    if status.seconds is not None:
        entry.facts = [("worker", printable(status.worker or "")), ("time", duration(status.seconds))]
    if status.metrics:
        entry.facts.append(("metrics", metrics_text(status.metrics)))
    if output := status.output:
        entry.facts.append(("attempt", str(output.attempt)))
        streams = ("stdout", output.stdout, output.position.stdout), ("stderr", output.stderr, output.position.stderr)
        for title, data, written in streams:
            cut = f"the last {size(len(data))} of {size(written)}" if written > len(data) else ""
            lines = (line.rstrip(b"\r").rpartition(b"\r")[2] for line in data.split(b"\n"))  # as a terminal shows it
            entry.outputs += [Output(title, "\n".join(output_lines(b"\n".join(lines))), cut)] if data else []
    if status.series:
        entry.curves = {printable(name): points for name, points in status.series.points.items()}
        if status.series.is_cut:
            entry.left_out.append(f"Until it ends, its curves have only what the last {size(SERIES_BYTES)} report.")
    return entry


def _related(role: str, id: str) -> tuple[str, str, str]:
    return role, id, label_of(id)


def _parent_id(result: Result) -> str:
    """Returns the id of the task that has added this child. Only a test's own name may have a slash."""
    return root_id(result.id) if result.test else result.id.rpartition("/")[0]


def _first(entry: Entry, items: list[T], most: int, noun: str) -> list[T]:
    """Returns the first items, and notes in the entry how many others there are."""
    if len(items) > most:
        entry.left_out.append(f"Not shown here: {count(len(items) - most, f'more {noun}')}; `covey show` has all.")
    return items[:most]


def _add_cases(entry: Entry, result: Result, limits: EntryLimits) -> None:
    if set(result.case_counts()) <= {Verdict.PASS, Verdict.SKIP}:
        return
    notable = [case for case in cases_of(result) if case.verdict not in (Verdict.PASS, Verdict.SKIP)]
    notable.sort(key=lambda case: urgency(case.verdict))
    for case in notable[: limits.cases]:
        outputs = [_output("output", case.output, limits)] if case.output and case.output != case.reason else []
        entry.sections.append(Section(label_of(case.name), case.verdict, one_line(case.reason), outputs, case.id))
    if len(notable) > limits.cases:
        entry.left_out.append(f"Of the {len(notable):,} cases that did not pass, {limits.cases} are open here.")


def _add_other_processes(entry: Entry, result: Result, limits: EntryLimits) -> None:
    """Adds a gang's members, and the attempt before the last."""
    others = [(member_name(each.rank, each.role), each.result) for each in result.members()]
    others = _first(entry, others, limits.members, "member")
    if result.attempts > 1:
        earlier = result.attempt(result.attempts - 1)
        deciding = [member.result for member in earlier.members()[:1]]
        others += [(f"attempt {earlier.attempts}", own) for own in deciding or [earlier]]
    for name, own in others:
        title = printable(f"{name} on {own.worker}" if own.worker else name)
        entry.sections.append(Section(title, own.verdict, one_line(own.reason), [*_outputs(own, limits)]))


def _outputs(result: Result, limits: EntryLimits) -> Iterator[Output]:
    record = record_of(result)
    last = record.attempts[-1]
    if diff := result.diff:
        lines = printable(diff).removesuffix("\n").split("\n")
        most = max(limits.lines, 100)
        shown = (shortened(line, limits.line_length) for line in lines[:most])
        cut = f"the first {most:,} of {len(lines):,} lines" if len(lines) > most else ""
        yield Output("diff", "\n".join(shown), cut, last.diff)
    is_merged = record.task and record.task.command.merged
    if last.stdout:
        yield _output("output" if is_merged else "stdout", to_text(result.stdout), limits, last.stdout)
    if last.stderr:
        yield _output("stderr", to_text(result.stderr), limits, last.stderr)


def _output(title: str, text: str, limits: EntryLimits, stored: StoredOutput | None = None) -> Output:
    lines, part = excerpt(text, limits.lines, limits.line_length, PLAIN)
    whole = size(stored.size) if stored and stored.cut else count(text.count("\n", 0, -1) + 1, "line")
    cut = part and f"{part}: {count(len(lines), 'line')} of {whole}"
    if not cut and any(len(line) == limits.line_length for line in lines):
        cut = f"each line up to {limits.line_length:,} characters"
    return Output(title, "\n".join(lines), cut, stored.digest if stored else "")


def _history_view(history: History | None) -> HistoryView | None:
    if not history:
        return None
    shown = history.entries[-_MAX_RUNS:]
    metrics = [*{name: None for entry in shown[::-1] for name in entry.metrics} | {"seconds": None}][:_MAX_TRENDS]
    trends = []
    for metric in metrics:
        measured = history.measurements(metric)
        points = [(entry.run, value) for entry, value in measured if entry.run >= shown[0].run]
        if len(points) > 1:
            lines = step_lines(metric, history.steps(metric), [value for _, value in measured])
            trends.append(Trend(printable(metric), points, [*map(printable, lines)]))
    results = [PastResult(entry.run, entry.verdict, _past_in_words(entry)) for entry in shown]
    return HistoryView(
        history.id, results, len(history.entries) - len(shown), history_conclusion(history, PLAIN), trends
    )


def _past_in_words(entry: HistoryEntry) -> str:
    commit = commit_label(entry.commit, entry.branch, entry.dirty)
    took = "cached" if entry.cached else duration(entry.seconds)
    return ", ".join(filter(None, [shortened(one_line(entry.name), 40), commit, took]))
