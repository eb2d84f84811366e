"""What changed between two runs."""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from covey.model.failure import crash_in
from covey.model.ids import split_id
from covey.model.text import duration, join_truncated
from covey.model.verdict import NOT_RUN, Verdict
from covey.reports.detail import one_line
from covey.reports.sides import Entry, Side
from covey.reports.text import BOLD, DIM, GREEN, RED, YELLOW, Palette, colour_of, printable, shortened

SLOWER_BY_FACTOR = 2.0
SLOWER_BY_SECONDS = 0.5
_SHOWN = 30


class Change(Struct, frozen=True, gc=False):
    id: str
    before: Verdict | None
    after: Verdict | None
    reason: str = ""
    seconds_before: float | None = None
    seconds_after: float | None = None


class Diff(Struct):
    """Each list has tasks and cases. The cases of a task that is added or gone are left out, unless they are red."""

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
    """Those of the still red whose verdict, or kind of failure, has changed."""
    untried_before: int = 0
    """Green tasks that the earlier side had blocked or cancelled."""
    otherwise_xfail: list[Change] = []
    """Known failures that now fail in another way, or whose mark now covers a case that passed."""
    lost: list[Change] = []
    """Those of `gone` that are passing cases of a task that has run, and has failed."""
    passed_over: list[int] = []
    """The --failed runs that were left out in choosing the two sides."""
    problems: list[str] = []
    """The changes that make it not `ok`, such as "2 newly red"."""

    @property
    def ok(self) -> bool:
        return not self.problems


def change_of(before: Verdict, after: Verdict) -> str:
    """Its title in a diff; empty if it is none."""
    if after is Verdict.CANCELLED or after is before:
        return ""
    if after.red:  # that it never ran before does not show that it was red
        return "newly red" if not before.red or before in NOT_RUN else ""
    if after in (Verdict.SKIP, Verdict.XFAIL):
        return "newly skipped" if after is Verdict.SKIP else "newly xfail"
    return "fixed" if (before.red and before not in NOT_RUN) or before is Verdict.XFAIL else ""


def compare(a: Side, b: Side) -> Diff:
    comparison = _Comparison(Diff(a.label, b.label, True, ""), a)
    for entry in b.entries():
        comparison.add(entry)
    return comparison.finish(a, b)


class _Before(Struct, gc=False):
    """What is kept of each entry of the earlier side, of which there may be millions."""

    verdict: Verdict
    seconds: float | None
    failure: str | None
    signal: str | None


class _Comparison:
    """Sorts the later side's entries into a diff. A task must come before its cases."""

    def __init__(self, diff: Diff, earlier: Side) -> None:
        self._diff = diff
        self._sections = {title: changes for title, (changes, _) in _sections(diff).items()}
        self._old = {
            each.id: _Before(each.verdict, each.seconds, each.failure, each.signal) for each in earlier.entries()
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

    def add(self, entry: Entry) -> None:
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
                diff.added.append(Change(entry.id, None, after, entry.reason, None, entry.seconds))
            return
        change = Change(entry.id, old.verdict, after, entry.reason, old.seconds, entry.seconds)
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
        elif after is Verdict.XFAIL and (how := _other_failure(old, entry)):
            diff.otherwise_xfail.append(replace(change, reason=how))
        elif not entry.cached and _is_much_slower(old.seconds, entry.seconds):
            diff.slower.append(change)
        if task == entry.id and old.verdict is after is Verdict.XFAIL:
            self._still_xfail.add(task)

    def _add_still_red(self, old: _Before, entry: Entry, change: Change) -> None:
        self._diff.still_red += 1
        if how := _other_failure(old, entry):
            self._new_crashes += bool(_crash_of(entry) and not _crash_of(old))
            self._diff.otherwise_red.append(replace(change, reason=f"{how}: {entry.reason}"))
        elif entry.verdict is not old.verdict:
            self._diff.otherwise_red.append(change)

    def finish(self, a: Side, b: Side) -> Diff:
        diff = self._diff
        for id, old in self._old.items():
            task = split_id(id)[0]
            if task not in self._untried and (task == id or task not in self._old):
                diff.gone.append(Change(a.own_id(id), old.verdict, None))
                if task in self._failed and old.verdict in (Verdict.PASS, Verdict.FLAKY):
                    diff.lost.append(diff.gone[-1])
        # A task whose red cases were only marked is not mended.
        marked = {split_id(c.id)[0] for c in (*diff.newly_xfail, *diff.newly_skipped) if c.before and c.before.red}
        marked -= {task for change in diff.fixed if (task := split_id(change.id)[0]) != change.id}
        diff.fixed = [change for change in diff.fixed if change.id not in marked]
        diff.same_selection = None in (a.selection, b.selection) or a.selection == b.selection
        diff.unfinished = b.unfinished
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


def _other_failure(old: _Before, entry: Entry) -> str:
    """Says how the kind of failure has changed, if it has."""
    is_task = split_id(entry.id)[1] is None
    before = old.failure
    after = entry.failure
    if before is None or after is None or (is_task and not (before and after)):
        before = old.signal or ""
        after = entry.signal or ""
    return "" if before == after else f"was {before or 'a plain failure'}, now {after or 'a plain failure'}"


def _crash_of(entry: _Before | Entry) -> str:
    return entry.signal or crash_in(entry.failure or "")


def _is_much_slower(before: float | None, after: float | None) -> bool:
    return bool(before and after and after >= max(before * SLOWER_BY_FACTOR, before + SLOWER_BY_SECONDS))


def _sections(diff: Diff) -> dict[str, tuple[list[Change], str]]:
    """By title, each with its colour."""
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
    sections = _sections(diff)
    words = {} if diff.same_selection else {"gone": f"only in {printable(diff.before)}"}
    for title, (changes, colour) in sections.items():
        if not changes:
            continue
        head = words.get(title, title)
        yield paint(f"{head[0].upper()}{head[1:]} ({len(changes):,})", f"{BOLD};{colour}")
        shown = changes if everything else changes[: 3 if title in words else _SHOWN]
        yield from (f"  {_describe(change, paint, title == 'much slower')}" for change in shown)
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
        return (
            f"{duration(change.seconds_before or 0)} -> {duration(change.seconds_after or 0)}  {printable(change.id)}"
        )
    verdicts = " -> ".join(paint(verdict, colour_of(verdict)) for verdict in (change.before, change.after) if verdict)
    reason = f": {shortened(one_line(change.reason), 200)}" if change.reason else ""
    return f"{verdicts}  {printable(change.id)}{reason}"
