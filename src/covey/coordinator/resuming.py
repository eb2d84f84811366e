"""Decides which results of an unfinished run still hold for the suite as it is now."""

from collections import Counter

from msgspec import Struct

from covey.model.ids import root_id
from covey.model.result import Record, record_of
from covey.model.verdict import RETRIED, Verdict
from covey.store.run import Run, matrix_of, recorded_results
from covey.suite.plan import Plan


class Carried(Struct):
    verdicts: dict[int, Verdict] = {}
    """By new position."""
    moves: list[tuple[int, int | None]] = []
    children: dict[str, Record] = {}
    """Results of children whose parents will run again, and may add them again."""
    seconds: float = 0.0

    def counts(self) -> Counter[Verdict]:
        return Counter(self.verdicts.values())


def carry_over(run: Run, plan: Plan) -> Carried:
    """Tasks are matched by id. One runs again if its definition changed, or if something that it needs does."""
    matrix, carried = plan.matrix, Carried()
    old_extent, kept, old_positions, children = matrix_of(run).extent, carried.verdicts, {}, []
    first, last = float("inf"), 0.0
    for record in map(record_of, recorded_results(run)):
        for attempt in record.attempts:
            if not attempt.cached:
                first, last = min(first, attempt.started), max(last, attempt.started + attempt.seconds)
        if record.position >= old_extent:
            children.append(record)
        elif (new := matrix.position_of(record.id)) is not None and _is_final(record) and record.task == plan.task(new):
            kept[new] = record.verdict
            if new != record.position:
                old_positions[new] = record.position
        else:
            carried.moves.append((record.position, None))
    carried.seconds = max(0.0, last - first) if run.seconds is None else run.seconds

    for position in sorted(kept):
        # A result that came from its needs alone is worked out again, since the needs may be others now.
        if (needs := plan.needs(position)) and (
            kept[position] in (Verdict.BLOCKED, Verdict.SKIP)
            or not all(kept.get(need) in (Verdict.PASS, Verdict.FLAKY) for need in needs)
        ):
            del kept[position]
            carried.moves.append((old_positions.pop(position, position), None))
    carried.moves += [(old, new) for new, old in old_positions.items()]

    free = matrix.extent
    for record in children:
        if matrix.position_of(root_id(record.id)) in kept:
            kept[free] = record.verdict
            carried.moves.append((record.position, free))
            free += 1
        else:
            carried.moves.append((record.position, None))
            if _is_final(record) and record.attempts and not record.attempts[-1].children:
                carried.children[record.id] = record
    return carried


def _is_final(record: Record) -> bool:
    if record.verdict is Verdict.CANCELLED or not record.task:
        return False
    if not record.attempts:
        return record.verdict is not Verdict.ERROR  # it did not fit, and -j may be another now
    return not (record.attempts[-1].verdict in RETRIED and len(record.attempts) <= record.task.retries)
