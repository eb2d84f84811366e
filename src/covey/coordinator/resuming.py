"""Decides which results of an unfinished run still hold for the suite as it is now."""

from collections import Counter
from collections.abc import Callable

from msgspec import Struct

from covey.model.errors import InputError
from covey.model.ids import root_id
from covey.model.result import Record, origin_of, record_of
from covey.model.verdict import Verdict
from covey.store.run import Run, matrix_of, recorded_results
from covey.suite.plan import Plan

_FROM_NEEDS = (Verdict.BLOCKED, Verdict.SKIP)


class Carried(Struct):
    verdicts: dict[int, Verdict] = {}
    """By new position."""
    moves: list[tuple[int, int | None]] = []
    children: dict[str, Record] = {}
    """Results of children whose parents will run again, and may add them again."""
    seconds: float = 0.0

    def counts(self) -> Counter[Verdict]:
        return Counter(self.verdicts.values())


def carry_over(run: Run, plan: Plan, has_other_files: Callable[[Record], bool]) -> Carried:
    """Tasks are matched by id. One runs again if its definition changed, or if something that it needs does."""
    matrix, carried, old_extent = plan.matrix, Carried(), matrix_of(run).extent
    kept, old_positions = carried.verdicts, dict[int, int]()
    children: dict[str, Record] = {}
    parents: list[tuple[Record, Callable[[str], bytes]]] = []
    outdated: set[int | None] = set()
    first, last = float("inf"), 0.0

    def drop(position: int) -> None:
        if kept.pop(position, None):
            carried.moves.append((old_positions.pop(position, position), None))

    for result in recorded_results(run):
        record = record_of(result)
        for attempt in () if result.cached else record.attempts:
            first, last = min(first, attempt.started), max(last, attempt.started + attempt.seconds)
        if record.attempts and record.attempts[-1].children:
            parents.append((record, origin_of(result).read))
        if record.position >= old_extent:
            if has_other_files(record):
                carried.moves.append((record.position, None))
            else:
                children[record.id] = record
            continue
        new = matrix.position_of(record.id)
        if new is not None and record.task and (record.task != plan.task(new) or has_other_files(record)):
            outdated.add(new)
        if new is None or new in outdated or not is_final(record):
            carried.moves.append((record.position, None))
        else:
            kept[new] = record.verdict
            if new != record.position:
                old_positions[new] = record.position
    carried.seconds = max(0.0, last - first) if run.seconds is None else run.seconds

    for parent, read in parents:
        root = matrix.position_of(root_id(parent.id))
        if root is not None and root in kept and not _children_hold(plan, parent, read, children):
            drop(root)
    for position in sorted(kept):
        # A result that came from its needs alone is worked out again, since the needs may be others now.
        if plan.needs(position) and (kept[position] in _FROM_NEEDS or not _needs_hold(plan, position, kept)):
            drop(position)
    carried.moves += [(old, new) for new, old in old_positions.items()]

    free = matrix.extent
    for record in children.values():
        if (root := matrix.position_of(root_id(record.id))) in kept:
            kept[free] = record.verdict
            carried.moves.append((record.position, free))
            free += 1
            continue
        carried.moves.append((record.position, None))
        is_leaf = record.attempts and not record.attempts[-1].children
        if is_leaf and is_final(record) and root is not None and root not in outdated and _needs_hold(plan, root, kept):
            carried.children[record.id] = record
    return carried


def _needs_hold(plan: Plan, position: int, kept: dict[int, Verdict]) -> bool:
    return all(kept.get(need) in (Verdict.PASS, Verdict.FLAKY) for need in plan.needs(position))


def _children_hold(plan: Plan, parent: Record, read: Callable[[str], bytes], stored: dict[str, Record]) -> bool:
    """The same lines make other children once the defaults or an axis's fields have changed."""
    attempt = parent.attempts[-1]
    try:
        children = plan.children(parent.task, read(attempt.children)) if parent.task else []
    except InputError:
        return attempt.verdict is Verdict.ERROR
    return all(
        (record := stored.get(child.task.id)) is not None and record.task == child.task and is_final(record)
        for child in children
    )


def is_final(record: Record) -> bool:
    if record.verdict is Verdict.CANCELLED or not record.task:
        return False
    if not record.attempts:
        return record.verdict is not Verdict.ERROR  # it did not fit, and -j may be another now
    if record.attempts[-1].lost or record.attempts[-1].interference:
        return not record.task.rerun
    return not record.task.is_retried_after(record.attempts[-1])
