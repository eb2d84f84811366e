"""Finds and describes what changed between two runs, two files that --json wrote, or two values of an axis."""

import codecs
import os
import re
from collections import Counter
from collections.abc import Iterator

from msgspec import DecodeError, Struct, json
from msgspec.structs import replace

from covey.model.errors import InputError, suggest
from covey.model.failure import crash_in
from covey.model.ids import escape, parse_task_id, readable_id, split_id, task_id
from covey.model.result import case_failures, failure_of, record_of, stands_for_children
from covey.model.text import count, duration, join_truncated, signal_name, size
from covey.model.verdict import NOT_RUN, SEVERITY, Verdict
from covey.reports.detail import one_line
from covey.reports.text import BOLD, DIM, GREEN, RED, YELLOW, Palette, colour_of, printable, shortened
from covey.store.run import Run, matrix_of, request_of

SLOWER_BY_FACTOR = 2.0
SLOWER_BY_SECONDS = 0.5
_MAX_SHOWN = 30
MAX_LINE_LENGTH = 128 << 20
_SHARD = re.compile(r"(?:^| )--shard ([0-9]+)/([0-9]+)")


class Change(Struct, frozen=True, gc=False):
    """A task or case whose result differs between the two sides of a diff."""

    id: str
    before: Verdict | None
    after: Verdict | None
    reason: str = ""
    seconds_before: float | None = None
    seconds_after: float | None = None


class Diff(Struct):
    """What changed between two runs.

    Each list has tasks and cases. The cases of a task that is added or gone are left out, unless they are red.
    """

    before: str
    after: str
    same_selection: bool
    unfinished: str
    """Why the later run is not whole; empty if it is."""
    newly_red: list[Change] = []
    fixed: list[Change] = []
    added: list[Change] = []
    gone: list[Change] = []
    newly_skipped: list[Change] = []
    newly_xfail: list[Change] = []
    slower: list[Change] = []
    still_red: int = 0
    otherwise_red: list[Change] = []
    """The results that are still red, but whose verdict or kind of failure has changed."""
    untried_before: int = 0
    """Green tasks that the earlier side had blocked or cancelled."""
    otherwise_xfail: list[Change] = []
    """Known failures that now fail in another way, or whose mark now covers a case that passed."""
    lost: list[Change] = []
    """The part of `gone` that is passing cases of a task that has run, and has failed."""
    passed_over: list[int] = []
    """The --failed runs that were left out in choosing the two sides."""
    problems: list[str] = []
    """The changes that make it not `ok`, such as "2 newly red"."""

    @property
    def ok(self) -> bool:
        return not self.problems


class ComparedResult(Struct, gc=False):
    """A task or case of one side. Its fields are named as in a line that --json wrote."""

    id: str
    verdict: Verdict
    reason: str = ""
    seconds: float | None = None
    cached: bool = False
    selection: str | None = None
    run_tasks: int | None = None
    failure: str | None = None
    """The kinds of its failure; None if it was recorded without them."""
    signal: str | None = None
    attempts: int | None = None
    own_verdict: Verdict | None = None
    """For a parent, its verdict without its children, which are compared themselves."""


class DiffSide:
    """One side of a diff: a stored run, or a file that --json wrote."""

    def __init__(self, source: Run | str | os.PathLike[str]) -> None:
        self._source = source
        self.label = f"run {source.number}" if isinstance(source, Run) else os.fspath(source)
        self.selection: str | None = None
        self.unfinished = ""

    def entries(self) -> Iterator[ComparedResult]:
        """Yields each task, followed by its cases. `selection` and `unfinished` are known after the last."""
        source = self._source
        cancelled = 0
        entries = self._of_run(source) if isinstance(source, Run) else self._of_file()
        for entry in entries:
            entry.verdict = entry.own_verdict or entry.verdict
            cancelled += entry.verdict is Verdict.CANCELLED
            yield entry
        if cancelled and not self.unfinished:
            self.unfinished = f"has {count(cancelled, 'cancelled task')}"

    def own_id(self, id: str) -> str:
        """Returns what an entry is called on this side alone."""
        return id

    def _of_run(self, run: Run) -> Iterator[ComparedResult]:
        self.selection = request_of(run).scope()
        self.unfinished = "is still running" if run.state == "running" else ""
        for result in run.results():
            entry = ComparedResult(result.id, result.verdict, result.reason, result.seconds, result.cached)
            entry.failure = failure_of(result) or None
            entry.signal = signal_name(result.signal) if result.signal else None
            entry.attempts = result.attempts
            entry.own_verdict = record_of(result).attempts[-1].verdict if stands_for_children(result) else None
            yield entry
            failures = case_failures(result)
            for case in result.cases():
                failure = failures.get(case.name, "")
                yield ComparedResult(case.id, case.verdict, case.reason, case.seconds, result.cached, failure=failure)

    def _of_file(self) -> Iterator[ComparedResult]:
        """Reads a file, which may be those of several shards joined. A task in several counts at its worst."""
        entries: dict[str, ComparedResult] = {}
        found = Counter[str | None]()
        declared = dict[str | None, int | None]()
        for entry in self._read_file():
            if split_id(entry.id)[1] is None:
                found[entry.selection] += 1
                declared[entry.selection] = entry.run_tasks
            if entry.id not in entries or SEVERITY[entry.verdict] > SEVERITY[entries[entry.id].verdict]:
                entries[entry.id] = entry
        if not found:
            raise InputError(f"{self.label} has no results; a run that is killed leaves its --json file empty")
        for selection, whole in declared.items():
            if whole and found[selection] > whole:
                raise InputError(f"{self.label} holds more than one run of the same tasks; join only different shards")
            if whole and found[selection] < whole:
                self.unfinished = f"has only {found[selection]:,} of its {whole:,} tasks"
        self.selection = next(iter(found)) if len(found) == 1 else self._joined_selection([*map(str, found)])
        return iter(entries.values())

    def _joined_selection(self, selections: list[str]) -> str:
        """Returns the one selection that these are shards of, or else a list of them."""
        shards = [*filter(None, map(_SHARD.search, selections))]
        wholes = {(_SHARD.sub("", shard.string).strip(), int(shard[2])) for shard in shards}
        if len(shards) < len(selections) or len(wholes) > 1:
            return " and ".join(sorted(selections))
        ((selection, number),) = wholes
        if len(shards) < number:
            self.unfinished = f"has only {len(shards)} of {number} shards"
        return selection

    def _read_file(self) -> Iterator[ComparedResult]:
        decode = json.Decoder(ComparedResult).decode
        number = 0
        try:
            with open(self.label, "rb") as file:
                for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_LENGTH + 1), b""), 1):
                    if len(line) > MAX_LINE_LENGTH:
                        limit = f"it has more than {size(MAX_LINE_LENGTH)}, which is the limit"
                        raise InputError(f"{self.label}:{number}: not a line that --json wrote: {limit}")
                    if line := line.removeprefix(codecs.BOM_UTF8).strip():
                        yield decode(line)
        except OSError as error:
            hint = "give a run's number or a --json file"
            raise InputError(f"cannot read {self.label}: {error.strerror}; {hint}") from None
        except (DecodeError, UnicodeError, RecursionError) as error:
            raise InputError(f"{self.label}:{number}: not a line that --json wrote, in UTF-8: {error}") from None


class AxisValueSide(DiffSide):
    """The tasks of a run that have one value of an axis. Their ids get the value `alias`, to meet the other side's."""

    def __init__(self, run: Run, axis: str, value: str, alias: str) -> None:
        super().__init__(run)
        combinations = (parse_task_id(id)[1] for id in matrix_of(run).ids())
        known = {values[axis]: None for values in combinations if axis in values}
        if not known:
            axes = {name: None for space in matrix_of(run).spaces.values() for name in space.axes()}
            raise InputError(f"{axis}={value}: run {run.number} has no axis {axis!r}; {suggest(axis, axes)}")
        self._axis = axis
        self._value = value if value in known else escape(value.replace("\\,", ","))
        self._alias = alias if alias in known else escape(alias.replace("\\,", ","))
        if self._value not in known:
            raise InputError(f"{axis} has no value {value!r} in run {run.number}; {suggest(value, known)}")
        self.label = f"{axis}={value}"

    def own_id(self, id: str) -> str:
        return self._with_value(self._value, id)

    def _with_value(self, value: str, id: str) -> str:
        name, values = parse_task_id(id)
        return task_id(name, values | {self._axis: value}) + id.partition("]")[2]

    def _of_run(self, run: Run) -> Iterator[ComparedResult]:
        for entry in super()._of_run(run):
            name, values = parse_task_id(entry.id)
            if values.get(self._axis) == self._value and re.fullmatch(r"[\w.+-]+", name):
                entry.id = self._with_value(self._alias, entry.id)
                yield entry
        self.selection = self.label
        self.unfinished = self.unfinished and f"is in run {run.number}, which {self.unfinished}"


def change_of(before: Verdict, after: Verdict) -> str:
    """Returns the title of the section that such a change belongs in; empty if it is no change."""
    if after is Verdict.CANCELLED or after is before:
        return ""
    if after.red:  # that it never ran before does not show that it was red
        return "newly red" if not before.red or before in NOT_RUN else ""
    if after in (Verdict.SKIP, Verdict.XFAIL):
        return "newly skipped" if after is Verdict.SKIP else "newly xfail"
    return "fixed" if (before.red and before not in NOT_RUN) or before is Verdict.XFAIL else ""


def compare(earlier: DiffSide, later: DiffSide) -> Diff:
    builder = _DiffBuilder(Diff(earlier.label, later.label, same_selection=True, unfinished=""), earlier)
    for entry in later.entries():
        builder.add(entry)
    return builder.finish(earlier, later)


class _EarlierResult(Struct, gc=False):
    """What is kept of each entry of the earlier side, of which there may be millions."""

    verdict: Verdict
    seconds: float | None
    failure: str | None
    signal: str | None


class _DiffBuilder:
    """Sorts the later side's entries into a diff. A task must come before its cases."""

    def __init__(self, diff: Diff, earlier: DiffSide) -> None:
        self._diff = diff
        self._sections = {title: changes for title, (changes, _) in _sections(diff).items()}
        self._old = {
            each.id: _EarlierResult(each.verdict, each.seconds, each.failure, each.signal) for each in earlier.entries()
        }
        self._untried_before = {id for id, old in self._old.items() if old.verdict in (*NOT_RUN, Verdict.SKIP)}
        self._added: set[str] = set()
        self._untried: set[str] = set()
        self._failed: set[str] = set()
        self._still_xfail: set[str] = set()
        self._new_crashes = 0
        self._passes_skipped = 0
        self._skipped_themselves = 0
        self._has_pass = False

    def add(self, entry: ComparedResult) -> None:
        diff = self._diff
        old = self._old.pop(entry.id, None)
        after = entry.verdict
        task = split_id(entry.id)[0]
        self._has_pass |= after in (Verdict.PASS, Verdict.FLAKY)
        if after in NOT_RUN:
            self._untried.add(entry.id)
        elif task == entry.id and (after.red or after is Verdict.XFAIL):
            self._failed.add(task)
        if after is Verdict.CANCELLED:
            return
        if old is None:
            self._added.add(entry.id)
            if task == entry.id or after.red or not (task in self._added or task in self._untried_before):
                diff.added.append(Change(entry.id, None, after, entry.reason, seconds_after=entry.seconds))
            return
        change = Change(
            entry.id, old.verdict, after, entry.reason, seconds_before=old.seconds, seconds_after=entry.seconds
        )
        has_passed = old.verdict in (Verdict.PASS, Verdict.FLAKY)
        if after is Verdict.XFAIL and has_passed and task in self._still_xfail:
            diff.otherwise_xfail.append(replace(change, reason="its task's xfail covers it"))
        elif title := change_of(old.verdict, after):
            self._sections[title].append(change)
            if after is Verdict.SKIP and has_passed:
                self._passes_skipped += 1
                self._skipped_themselves += entry.attempts != 0
        elif after.red:
            self._add_still_red(old, entry, change)
        elif old.verdict in NOT_RUN:
            diff.untried_before += 1
        elif after is Verdict.XFAIL and _other_failure(old, entry):
            diff.otherwise_xfail.append(replace(change, reason=_other_failure(old, entry)))
        elif not entry.cached and _is_much_slower(old.seconds, entry.seconds):
            diff.slower.append(change)
        if task == entry.id and old.verdict is after is Verdict.XFAIL:
            self._still_xfail.add(task)

    def _add_still_red(self, old: _EarlierResult, entry: ComparedResult, change: Change) -> None:
        self._diff.still_red += 1
        if how := _other_failure(old, entry):
            self._new_crashes += bool(_crash_of(entry) and not _crash_of(old))
            self._diff.otherwise_red.append(replace(change, reason=f"{how}: {entry.reason}"))
        elif entry.verdict is not old.verdict:
            self._diff.otherwise_red.append(change)

    def finish(self, earlier: DiffSide, later: DiffSide) -> Diff:
        diff = self._diff
        for id, old in self._old.items():
            task = split_id(id)[0]
            if task not in self._untried and (task == id or task not in self._old):
                diff.gone.append(Change(earlier.own_id(id), old.verdict, None))
                if task in self._failed and old.verdict in (Verdict.PASS, Verdict.FLAKY):
                    diff.lost.append(diff.gone[-1])
        # A task whose red cases were only marked is not fixed.
        marked = {split_id(c.id)[0] for c in (*diff.newly_xfail, *diff.newly_skipped) if c.before and c.before.red}
        marked -= {split_id(change.id)[0] for change in diff.fixed if split_id(change.id)[1] is not None}
        diff.fixed = [change for change in diff.fixed if change.id not in marked]
        diff.same_selection = None in (earlier.selection, later.selection) or earlier.selection == later.selection
        diff.unfinished = later.unfinished
        diff.slower.sort(key=lambda change: (change.seconds_before or 0) - (change.seconds_after or 0))
        diff.added.sort(key=lambda change: not (change.after and change.after.red))
        diff.problems = self._problems()
        return diff

    def _problems(self) -> list[str]:
        diff = self._diff
        numbers = {
            "newly red": len(diff.newly_red),
            "added and red": sum(bool(change.after and change.after.red) for change in diff.added),
            "newly crashing": self._new_crashes,
            "xfail in another way": len(diff.otherwise_xfail),
            "lost in a failure": len(diff.lost),
            "gone": len(diff.gone) - len(diff.lost) if diff.same_selection else 0,
            # A skip that the suite asks for is meant, unless it leaves nothing.
            "passed before and now skipped": self._skipped_themselves if self._has_pass else self._passes_skipped,
        }
        problems = [f"{number:,} {words}" for words, number in numbers.items() if number]
        return [*problems, f"{diff.after} is unfinished"] if diff.unfinished else problems


def _other_failure(old: _EarlierResult, entry: ComparedResult) -> str:
    """Says how the kind of failure has changed, if it has."""
    is_task = split_id(entry.id)[1] is None
    before = old.failure
    after = entry.failure
    if before is None or after is None or (is_task and not (before and after)):
        before = old.signal or ""
        after = entry.signal or ""
    return "" if before == after else f"was {before or 'a plain failure'}, now {after or 'a plain failure'}"


def _crash_of(entry: _EarlierResult | ComparedResult) -> str:
    return entry.signal or crash_in(entry.failure or "")


def _is_much_slower(before: float | None, after: float | None) -> bool:
    return bool(before and after and after >= max(before * SLOWER_BY_FACTOR, before + SLOWER_BY_SECONDS))


def _sections(diff: Diff) -> dict[str, tuple[list[Change], str]]:
    """Returns each section's changes and colour, by its title."""
    lost = {change.id for change in diff.lost}
    return {
        "newly red": (diff.newly_red, RED),
        "fixed": (diff.fixed, GREEN),
        "added": (diff.added, YELLOW),
        "lost in a failure": (diff.lost, RED),
        "gone": ([change for change in diff.gone if change.id not in lost], RED if diff.same_selection else DIM),
        "red in another way": (diff.otherwise_red, YELLOW),
        "xfail in another way": (diff.otherwise_xfail, RED),
        "newly skipped": (diff.newly_skipped, YELLOW),
        "newly xfail": (diff.newly_xfail, YELLOW),
        "much slower": (diff.slower, YELLOW),
    }


def diff_lines(diff: Diff, paint: Palette, everything: bool) -> Iterator[str]:
    """Yields what `covey diff` prints. Without `everything`, long sections are cut."""
    sections = _sections(diff)
    words = {} if diff.same_selection else {"gone": f"only in {printable(diff.before)}"}
    for title, (changes, colour) in sections.items():
        if not changes:
            continue
        head = words.get(title, title)
        yield paint(f"{head[0].upper()}{head[1:]} ({len(changes):,})", f"{BOLD};{colour}")
        shown = changes if everything else changes[: 3 if title in words else _MAX_SHOWN]
        yield from (f"  {_describe(change, paint, by_time=title == 'much slower')}" for change in shown)
        if len(shown) < len(changes):
            yield paint(f"  and {len(changes) - len(shown):,} more; -v lists all", DIM)
        yield ""
    if diff.unfinished:
        yield paint(f"Unfinished: {printable(diff.after)} {diff.unfinished}", f"{BOLD};{RED}")
    if diff.passed_over:
        runs = join_truncated([str(number) for number in diff.passed_over], 5)
        yield paint(f"Passed over for --failed: run {runs}; name a run to compare it", DIM)
    if diff.problems:
        yield paint(printable(f"Exit status 1 for: {', '.join(diff.problems)}"), RED)
    counts = [f"{len(found):,} {words.get(title, title)}" for title, (found, _) in sections.items() if found]
    if diff.untried_before:
        counts.append(f"{diff.untried_before:,} not tried in {printable(diff.before)}")
    counts = counts or ["no change"]
    if diff.still_red:
        counts.append(f"{diff.still_red:,} still red")
    title = paint(printable(f"From {diff.before} to {diff.after}"), f"{BOLD};{GREEN if diff.ok else RED}")
    yield f"{title}: {', '.join(counts)}"


def _describe(change: Change, paint: Palette, by_time: bool) -> str:
    if by_time:
        times = f"{duration(change.seconds_before or 0)} -> {duration(change.seconds_after or 0)}"
        return f"{times}  {printable(readable_id(change.id))}"
    verdicts = " -> ".join(paint(verdict, colour_of(verdict)) for verdict in (change.before, change.after) if verdict)
    reason = f": {shortened(one_line(change.reason), 200)}" if change.reason else ""
    return f"{verdicts}  {printable(readable_id(change.id))}{reason}"
