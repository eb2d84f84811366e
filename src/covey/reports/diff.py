"""Finds the changes between the two sides of a diff, and decides which of them make the later side worse."""

from collections.abc import Collection

from msgspec import Struct
from msgspec.structs import replace

from covey.model.errors import InputError, suggest
from covey.model.failure import crash_in
from covey.model.history import Flaky
from covey.model.ids import root_id, split_id
from covey.model.verdict import NOT_RUN, Verdict
from covey.reports.diff_sides import DiffSide
from covey.reports.json_reading import MISSING_TASK, JsonRow
from covey.reports.text import DIM, GREEN, RED, YELLOW

SLOWER_BY_FACTOR = 2.0
SLOWER_BY_SECONDS = 0.5
PROBLEMS = {
    "newly-red": "newly red",
    "added-red": "added and red",
    "newly-crashing": "newly crashing",
    "changed-xfail": "xfail in another way",
    "lost": "lost in a failure",
    "gone": "gone",
    "newly-skipped": "passed before and now skipped",
    "slower": "much slower",
}
"""The words of --fail-on, each with what messages call it."""
DEFAULT_PROBLEMS = [word for word in PROBLEMS if word != "slower"]


def checked_problems(words: Collection[str] | None) -> Collection[str]:
    """Returns what --fail-on chooses, or the default. Raises InputError."""
    if words is not None and not words:
        raise InputError(f"--fail-on: name at least one of {', '.join(PROBLEMS)}")
    for word in words or ():
        if word not in PROBLEMS:
            raise InputError(f"--fail-on: there is no change called {word!r}; {suggest(word, PROBLEMS)}")
    return words or DEFAULT_PROBLEMS


class Change(Struct, frozen=True, gc=False):
    """A task or case whose result differs between the two sides of a diff."""

    id: str
    before: Verdict | None
    after: Verdict | None
    reason: str = ""
    seconds_before: float | None = None
    seconds_after: float | None = None
    flaky: Flaky | None = None
    """Set if it is red, and earlier runs have shown it to be flaky."""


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
    """The runs that were left out in choosing the two sides, for --failed or as not comparable."""
    problems: list[str] = []
    """The changes that make it not `ok`, such as "2 newly red"."""
    newly_quarantined: list[Change] = []
    ignored: list[str] = []
    """The changes that would be problems but for `fail_on`."""

    @property
    def ok(self) -> bool:
        return not self.problems


def _change_of(before: Verdict, after: Verdict) -> str:
    """Returns the title of the section that such a change belongs in; empty if it is no change."""
    if after is Verdict.CANCELLED or after is before:
        return ""
    if after.red:  # blocked or cancelled before does not count as red before
        return "newly red" if not before.red or before in NOT_RUN else ""
    if after in (Verdict.SKIP, Verdict.XFAIL, Verdict.QUARANTINED):
        return "newly skipped" if after is Verdict.SKIP else f"newly {after}"
    has_failed = (before.red and before not in NOT_RUN) or before in (Verdict.XFAIL, Verdict.QUARANTINED)
    return "fixed" if has_failed else ""


def compare(earlier: DiffSide, later: DiffSide, fail_on: Collection[str] = DEFAULT_PROBLEMS) -> Diff:
    builder = _DiffBuilder(Diff(earlier.label, later.label, same_selection=True, unfinished=""), earlier)
    for entry in later.entries():
        builder.add(entry)
    return builder.finish(earlier, later, fail_on)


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
        self._sections = {title: changes for title, (changes, _) in sections_of(diff).items()}
        self._old = {
            each.id: _EarlierResult(each.verdict, each.seconds, each.failure, each.signal) for each in earlier.entries()
        }
        self._untried_before = {id for id, old in self._old.items() if old.verdict in (*NOT_RUN, Verdict.SKIP)}
        self._added: set[str] = set()
        self._untried: set[str] = set()
        self._failed: set[str] = set()
        self._quarantined: set[str] = set()  # their cases and children may be missing without being gone
        self._still_xfail: set[str] = set()
        self._new_crashes = 0
        self._passes_skipped = 0
        self._skipped_themselves = 0  # of `_passes_skipped`, those that ran and were not skipped by the suite
        self._has_pass = False

    def add(self, entry: JsonRow) -> None:
        diff = self._diff
        old = self._old.pop(entry.id, None)
        after = entry.verdict
        task = split_id(entry.id)[0]
        self._has_pass |= after in (Verdict.PASS, Verdict.FLAKY)
        if after in NOT_RUN:
            self._untried.add(entry.id)
        elif after is Verdict.QUARANTINED:
            self._quarantined.add(entry.id)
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
        elif title := _change_of(old.verdict, after):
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

    def _add_still_red(self, old: _EarlierResult, entry: JsonRow, change: Change) -> None:
        self._diff.still_red += 1
        if how := _other_failure(old, entry):
            self._new_crashes += bool(_crash_of(entry) and not _crash_of(old))
            self._diff.otherwise_red.append(replace(change, reason=f"{how}: {entry.reason}"))
        elif entry.verdict is not old.verdict:
            self._diff.otherwise_red.append(change)

    def finish(self, earlier: DiffSide, later: DiffSide, fail_on: Collection[str]) -> Diff:
        diff = self._diff
        self._old.pop(MISSING_TASK, None)
        for id, old in self._old.items():
            task = split_id(id)[0]
            is_excused = task in self._untried or task in self._quarantined or root_id(task) in self._quarantined
            if not is_excused and (task == id or task not in self._old):
                diff.gone.append(Change(earlier.own_id(id), old.verdict, None))
                if task in self._failed and old.verdict in (Verdict.PASS, Verdict.FLAKY):
                    diff.lost.append(diff.gone[-1])
        # A task whose red cases were only marked is not fixed.
        marks = (*diff.newly_xfail, *diff.newly_skipped, *diff.newly_quarantined)
        marked = {split_id(change.id)[0] for change in marks if change.before and change.before.red}
        marked -= {split_id(change.id)[0] for change in diff.fixed if split_id(change.id)[1] is not None}
        diff.fixed = [change for change in diff.fixed if change.id not in marked]
        diff.same_selection = None in (earlier.selection, later.selection) or earlier.selection == later.selection
        diff.unfinished = later.unfinished
        diff.slower.sort(key=lambda change: (change.seconds_before or 0) - (change.seconds_after or 0))
        diff.added.sort(key=lambda change: not (change.after and change.after.red))
        if diff.newly_red or diff.otherwise_red or any(change.after and change.after.red for change in diff.added[:1]):
            _mark_flaky(diff, later.known_flaky())
        for word, number in self._problem_counts().items():
            if number and word in (*fail_on, *DEFAULT_PROBLEMS):
                (diff.problems if word in fail_on else diff.ignored).append(f"{number:,} {PROBLEMS[word]}")
        if diff.unfinished:
            diff.problems.append(f"{diff.after} is unfinished")
        return diff

    def _problem_counts(self) -> dict[str, int]:
        diff = self._diff
        return {
            "newly-red": len(diff.newly_red),
            "added-red": sum(bool(change.after and change.after.red) for change in diff.added),
            "newly-crashing": self._new_crashes,
            "changed-xfail": len(diff.otherwise_xfail),
            "lost": len(diff.lost),
            "gone": len(diff.gone) - len(diff.lost) if diff.same_selection else 0,
            # A skip that the suite asks for is no problem, unless nothing passes any more.
            "newly-skipped": self._skipped_themselves if self._has_pass else self._passes_skipped,
            "slower": len(diff.slower),
        }


def _mark_flaky(diff: Diff, known: dict[str, Flaky]) -> None:
    for changes in (diff.newly_red, diff.otherwise_red, diff.added):
        changes[:] = [replace(change, flaky=known[change.id]) if change.id in known else change for change in changes]


def _other_failure(old: _EarlierResult, entry: JsonRow) -> str:
    """Says how the kind of failure has changed, if it has."""
    is_task = split_id(entry.id)[1] is None
    before = old.failure
    after = entry.failure
    if before is None or after is None or (is_task and not (before and after)):
        before = old.signal or ""
        after = entry.signal or ""
    return "" if before == after else f"was {before or 'a plain failure'}, now {after or 'a plain failure'}"


def _crash_of(entry: _EarlierResult | JsonRow) -> str:
    return entry.signal or crash_in(entry.failure or "")


def _is_much_slower(before: float | None, after: float | None) -> bool:
    return bool(before and after and after >= max(before * SLOWER_BY_FACTOR, before + SLOWER_BY_SECONDS))


def sections_of(diff: Diff) -> dict[str, tuple[list[Change], str]]:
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
        "newly quarantined": (diff.newly_quarantined, YELLOW),
        "much slower": (diff.slower, YELLOW),
    }
