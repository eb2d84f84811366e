"""What changed between two runs."""

from collections.abc import Iterator

from msgspec import Struct

from covey.model.ids import split_id
from covey.model.units import duration
from covey.model.verdict import UNTRIED, Verdict
from covey.reports.detail import one_line
from covey.reports.sides import Side
from covey.reports.text import BOLD, DIM, GREEN, RED, YELLOW, Palette, colour_of, printable, shortened

SLOWER_BY_FACTOR, SLOWER_BY_SECONDS = 2.0, 0.5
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
    """Those of the still red whose verdict has changed."""
    untried_before: int = 0
    """Green tasks that the earlier side had blocked or cancelled."""

    @property
    def ok(self) -> bool:
        added_red = any(change.after and change.after.red for change in self.added)
        return not (self.newly_red or added_red or self.unfinished or (self.gone and self.same_selection))


def change_of(before: Verdict, after: Verdict) -> str:
    """Its title in a diff; empty if it is none."""
    if after is Verdict.CANCELLED or after is before:
        return ""
    if after.red:  # that it never ran before does not show that it was red
        return "newly red" if not before.red or before in UNTRIED else ""
    if after in (Verdict.SKIP, Verdict.XFAIL):
        return "newly skipped" if after is Verdict.SKIP else "newly xfail"
    return "fixed" if (before.red and before not in UNTRIED) or before is Verdict.XFAIL else ""


def compare(a: Side, b: Side) -> Diff:
    old = {entry.id: (entry.verdict, entry.seconds) for entry in a.entries()}
    diff, added, untried = Diff(a.label, b.label, True, ""), set(), set()
    sections = {title: changes for title, (changes, _) in _sections(diff).items()}
    untried_before = {id for id, (verdict, _) in old.items() if verdict in (*UNTRIED, Verdict.SKIP)}
    for entry in b.entries():
        before, seconds = old.pop(entry.id, (None, None))
        after, change = entry.verdict, Change(entry.id, before, entry.verdict, entry.reason, seconds, entry.seconds)
        task = split_id(entry.id)[0]
        if after in UNTRIED:
            untried.add(entry.id)
        if after is Verdict.CANCELLED:
            continue
        if before is None:
            added.add(entry.id)
            if task == entry.id or after.red or not (task in added or task in untried_before):
                diff.added.append(change)
        elif title := change_of(before, after):
            sections[title].append(change)
        elif after.red:
            diff.still_red += 1
            diff.otherwise_red += [change] * (after is not before)
        elif before in UNTRIED:
            diff.untried_before += 1
        elif not entry.cached and _is_much_slower(seconds, entry.seconds):
            diff.slower.append(change)
    for id, (verdict, _) in old.items():
        task = split_id(id)[0]
        if task not in untried and (task == id or task not in old):
            diff.gone.append(Change(a.own_id(id), verdict, None))
    # A task whose red cases were only marked is not mended.
    marked = {split_id(c.id)[0] for c in (*diff.newly_xfail, *diff.newly_skipped) if c.before and c.before.red}
    marked -= {task for change in diff.fixed if (task := split_id(change.id)[0]) != change.id}
    diff.fixed = [change for change in diff.fixed if change.id not in marked]
    diff.same_selection = None in (a.selection, b.selection) or a.selection == b.selection
    diff.unfinished = b.unfinished
    diff.slower.sort(key=lambda change: (change.seconds_before or 0) - (change.seconds_after or 0))
    diff.added.sort(key=lambda change: not (change.after and change.after.red))
    return diff


def _is_much_slower(before: float | None, after: float | None) -> bool:
    return bool(before and after and after >= max(before * SLOWER_BY_FACTOR, before + SLOWER_BY_SECONDS))


def _sections(diff: Diff) -> dict[str, tuple[list[Change], str]]:
    """By title, each with its colour."""
    return {
        "newly red": (diff.newly_red, RED),
        "fixed": (diff.fixed, GREEN),
        "added": (diff.added, YELLOW),
        "gone": (diff.gone, RED if diff.same_selection else DIM),
        "red in another way": (diff.otherwise_red, YELLOW),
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
