"""What `covey history` and `covey flaky` print."""

import time
from collections.abc import Iterator

from covey.model.errors import InputError, suggest
from covey.model.history import Flaky, FlakyTable, History, HistoryEntry, MetricStep
from covey.model.ids import readable_id, split_id
from covey.model.text import change, count, duration
from covey.reports.detail import one_line
from covey.reports.known import list_entry
from covey.reports.table import table
from covey.reports.text import BOLD, DIM, GREEN, RED, Palette, colour_of, commit_label, printable, shortened

FLAKY_HEADS = ("id", "failed", "of", "rate", "95% interval", "last run")
_MAX_RUNS = 30
_MAX_FLAKY = 50
_MAX_STEPS = 10


def history_lines(history: History, metrics: list[str], paint: Palette, everything: bool) -> Iterator[str]:
    """Yields a row for each run, by default for the latest ones, and then since when the task has been red."""
    reported = {name: None for entry in history.entries for name in ("seconds", *entry.metrics)}
    for name in metrics:
        if name not in reported:
            raise InputError(f"{readable_id(history.id)} has never reported {name!r}; {suggest(name, reported)}")
    shown = history.entries if everything else history.entries[-_MAX_RUNS:]
    if len(shown) < len(history.entries):
        yield paint(f"[{count(len(history.entries) - len(shown), 'earlier run')}; -v lists all]", DIM)
    labels = {
        "run": [str(entry.run) for entry in shown],
        "started": [_date(entry) for entry in shown],
        "commit": [commit_label(entry.commit, dirty=entry.dirty) for entry in shown],
        "branch": [shortened(entry.branch, 30) for entry in shown],
        "name": [shortened(one_line(entry.name), 30) for entry in shown],
        "verdict": [*map(_verdict, shown)],
    }
    labels = {head: cells for head, cells in labels.items() if any(cells)}
    figures = [["cached" if entry.cached else duration(entry.seconds) for entry in shown]]
    columns = [name for name in metrics if name != "seconds" or any(name in entry.metrics for entry in shown)]
    figures += [[f"{entry.metrics[name]:.6g}" if name in entry.metrics else "." for entry in shown] for name in columns]
    steps = {name: history.steps(name) for name in metrics}
    lines = table([*labels, "time", *columns], list(zip(*labels.values(), *figures, strict=True)), len(labels), paint)
    yield next(lines)
    for line, entry in zip(lines, shown, strict=True):
        changes = (
            f"{name} {change(step.before, step.after)}"
            for name, own in steps.items()
            for step in own
            if step.first_after is entry
        )
        mark = "".join(paint(printable(f"  <- {text}"), BOLD) for text in changes)
        reason = f"  {shortened(one_line(entry.reason), 80)}" if entry.reason else ""
        yield (paint(line, colour_of(entry.verdict)) if entry.verdict.red else line) + mark + paint(reason, DIM)
    for name, own in steps.items():
        yield from map(printable, step_lines(name, own, [value for _, value in history.measurements(name)]))
    if history.other_suites:
        yield paint(f"[{count(history.other_suites, 'run')} of another suite with the same id left out]", DIM)
    yield history_conclusion(history, paint)


def step_lines(metric: str, steps: list[MetricStep], values: list[float]) -> Iterator[str]:
    if len(steps) > _MAX_STEPS:
        yield f"[{count(len(steps) - _MAX_STEPS, 'earlier step')} of {metric}]"
    for step in steps[-_MAX_STEPS:]:
        levels = f"from {step.before:.4g} to {step.after:.4g} ({change(step.before, step.after)})"
        yield f"{metric} went {levels} between {_run_label(step.last_before)} and {_run_label(step.first_after)}"
    if not steps:
        from statistics import median

        end = max(1, len(values) // 4)
        trend = (
            f"; from the first to the last: {change(median(values[:end]), median(values[-end:]))}" if values[1:] else ""
        )
        yield f"{metric} has no step that stands out from its noise in {count(len(values), 'run')}{trend}"


def _verdict(entry: HistoryEntry) -> str:
    attempts = entry.passes + entry.failures
    return f"{entry.verdict} ({entry.failures} of {attempts} failed)" if attempts > 1 else entry.verdict


def _date(entry: HistoryEntry) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.started))


def _run_label(entry: HistoryEntry) -> str:
    commit = f", {commit_label(entry.commit, entry.branch, entry.dirty)}" if entry.commit else ""
    return f"run {entry.run} ({_date(entry)}{commit})"


def history_conclusion(history: History, paint: Palette) -> str:
    id = printable(readable_id(history.id))
    last_pass = history.last_pass
    passed = "the history has no pass of it"
    if last_pass:
        passed = f"it last passed in {_run_label(last_pass)}"
    elif any(entry.passes for entry in history.entries):
        passed = "it has passed only in runs in which it has also failed"
    if since := history.red_since:
        return f"{paint(f'{id} has been red since {_run_label(since)}', f'{BOLD};{RED}')}; {passed}"
    latest = history.entries[-1]
    red = [entry for entry in history.entries if entry.verdict.red]
    was_red = f"it was last red in {_run_label(red[-1])}" if red else "it has never been red"
    before = passed if latest.verdict.red else was_red
    colour = RED if latest.verdict.red else GREEN
    return f"{paint(f'{id} is {latest.verdict} in run {latest.run}', f'{BOLD};{colour}')}; {before}"


def flaky_lines(found: FlakyTable, paint: Palette, everything: bool) -> Iterator[str]:
    shown = found.rows if everything else found.rows[:_MAX_FLAKY]
    if shown:
        yield from table(FLAKY_HEADS, [*map(flaky_texts, shown)], 1, paint)
    if len(shown) < len(found.rows):
        yield paint(f"and {len(found.rows) - len(shown):,} more; -v lists all", DIM)
    yield from flaky_conclusion(found, paint)


def flaky_texts(flaky: Flaky) -> list[str]:
    return [
        readable_id(flaky.id),
        f"{flaky.failures:,}",
        f"{flaky.attempts:,}",
        _percent(flaky.failures / flaky.attempts),
        f"{_percent(flaky.low)} to {_percent(flaky.high)}",
        str(flaky.last_run),
    ]


def flaky_conclusion(found: FlakyTable, paint: Palette) -> Iterator[str]:
    if found.runs_of_unknown_code:
        runs = count(found.runs_of_unknown_code, "run")
        yield paint(f"Of {runs}, only retries and repeats count, since git could not tell which code was tested", DIM)
    what = f"{len(found.rows):,} {'has' if len(found.rows) == 1 else 'have'}" if found.rows else "Nothing has"
    yield f"{what} both passed and failed on the same code, in {count(found.runs, 'run')}"


def flaky_list(found: FlakyTable) -> Iterator[str]:
    """Yields the lines of a file for a rule's `when.listed`."""
    for flaky in sorted(found.rows, key=lambda each: each.id):
        is_plain = split_id(flaky.id)[1] is None and "%" not in readable_id(flaky.id)
        id = readable_id(flaky.id) if is_plain and "%3A%3A" in flaky.id else flaky.id
        yield f"{list_entry(id)}  # flaky: failed {flaky.failures:,} of {flaky.attempts:,}"


def _percent(rate: float) -> str:
    return f"{rate:.0%}" if rate >= 0.095 else f"{rate * 100:.2g}%"
