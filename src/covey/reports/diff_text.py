"""A diff as `covey diff` prints it, and as JSON Lines."""

from collections.abc import Iterator

from msgspec import to_builtins

from covey.model.ids import readable_id
from covey.model.text import duration, join_truncated
from covey.reports.detail import one_line
from covey.reports.diff import Change, Diff, sections_of
from covey.reports.json_lines import json_line
from covey.reports.target import Path, writing
from covey.reports.text import BOLD, DIM, GREEN, RED, YELLOW, Palette, colour_of, printable, shortened

_MAX_SHOWN = 30


def diff_lines(diff: Diff, paint: Palette, everything: bool) -> Iterator[str]:
    """Yields what `covey diff` prints. Without `everything`, long sections are cut."""
    for title, (changes, colour) in sections_of(diff).items():
        if not changes:
            continue
        head = section_title(diff, title)
        yield paint(f"{head[0].upper()}{head[1:]} ({len(changes):,})", f"{BOLD};{colour}")
        shown = changes if everything else changes[: _MAX_SHOWN if head == title else 3]
        yield from (f"  {change_line(change, paint, by_time=title == 'much slower')}" for change in shown)
        if len(shown) < len(changes):
            yield paint(f"  and {len(changes) - len(shown):,} more; -v lists all", DIM)
        yield ""
    if diff.unfinished:
        yield paint(f"Unfinished: {printable(diff.after)} {diff.unfinished}", f"{BOLD};{RED}")
    if diff.passed_over:
        runs = join_truncated([str(number) for number in diff.passed_over], 5)
        yield paint(
            f"Passed over, for --failed or another suite, name or selection: run {runs}; name a run to compare it", DIM
        )
    if diff.problems:
        yield paint(printable(f"Exit status 1 for: {', '.join(diff.problems)}"), RED)
    if diff.ignored:
        yield paint(f"Not counted, by --fail-on: {', '.join(diff.ignored)}", YELLOW)
    title = paint(printable(f"From {diff.before} to {diff.after}"), f"{BOLD};{GREEN if diff.ok else RED}")
    yield f"{title}: {totals(diff)}"


def section_title(diff: Diff, title: str) -> str:
    return f"only in {printable(diff.before)}" if title == "gone" and not diff.same_selection else title


def totals(diff: Diff) -> str:
    """Returns a text such as "2 newly red, 1 fixed"."""
    sections = sections_of(diff).items()
    counts = [f"{len(found):,} {section_title(diff, title)}" for title, (found, _) in sections if found]
    if diff.untried_before:
        counts.append(f"{diff.untried_before:,} not tried in {printable(diff.before)}")
    counts = counts or ["no change"]
    if diff.still_red:
        counts.append(f"{diff.still_red:,} still red")
    return ", ".join(counts)


def change_line(change: Change, paint: Palette, by_time: bool) -> str:
    if by_time:
        times = f"{duration(change.seconds_before or 0)} -> {duration(change.seconds_after or 0)}"
        return f"{times}  {printable(readable_id(change.id))}"
    verdicts = " -> ".join(paint(verdict, colour_of(verdict)) for verdict in (change.before, change.after) if verdict)
    reason = f": {shortened(one_line(change.reason), 200)}" if change.reason else ""
    flaky = paint(f" [known flaky: {change.flaky.in_words()}]", YELLOW) if change.flaky else ""
    return f"{verdicts}  {printable(readable_id(change.id))}{reason}{flaky}"


def write_diff_json(diff: Diff, path: Path) -> None:
    """Writes an object for each change, and a last one for the whole."""
    with writing(path) as file:
        for title, (changes, _) in sections_of(diff).items():
            head = {"kind": "change", "change": title.replace(" ", "-")}
            file.writelines(json_line(head | to_builtins(change)) for change in changes)
        keys = ("before", "after", "ok", "problems", "ignored", "unfinished", "still_red", "same_selection")
        file.write(json_line({"kind": "diff", **{key: getattr(diff, key) for key in keys}}))
