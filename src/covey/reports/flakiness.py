"""What a run's summary says of flaky and quarantined tasks."""

from collections import Counter
from collections.abc import Iterator, Mapping

from covey.model.failure import FAILING_CASES
from covey.model.history import Flaky
from covey.model.ids import readable_id, split_id, without_repeat
from covey.model.result import Result, cases_of, failure_of, record_of
from covey.model.text import count, join_truncated
from covey.model.verdict import NOT_RUN, Verdict
from covey.reports.text import BOLD, DIM, RED, YELLOW, Palette, printable

_MAX_LISTED = 20


class TurnCounter:
    """Counts the failed turns of each task and case of a run with --repeat, to tell the flaky from the broken."""

    def __init__(self, turns: int) -> None:
        self._turns = turns
        self._failed = Counter[str]()
        self._retried = Counter[str]()  # those that have passed after a failure
        self._untried = Counter[str]()

    def add(self, result: Result) -> None:
        """Takes each result that is no plain pass, and does not stand for children."""
        if (id := without_repeat(result.id)) == result.id:  # it has run once, as a need
            return
        if result.verdict in (*NOT_RUN, Verdict.SKIP):
            self._untried[id] += 1
        verdicts = {} if failure_of(result) == FAILING_CASES else {id: result.verdict}
        if set(result.case_counts()) - {Verdict.PASS, Verdict.SKIP}:
            verdicts |= {f"{id}::{case.name}": case.verdict for case in cases_of(result)}
        for each, verdict in verdicts.items():
            if verdict is Verdict.FLAKY:
                self._retried[each] += 1
            elif verdict is Verdict.QUARANTINED or (verdict.red and verdict not in NOT_RUN):
                self._failed[each] += 1

    def lines(self, recorded_turns: Mapping[str, int], paint: Palette) -> Iterator[str]:
        """`recorded_turns` has the turns of each task that have a result at all."""
        flaky: list[str] = []
        broken: list[str] = []
        for id, failed in (self._failed + self._retried).most_common():
            task = split_id(id)[0]
            tried = recorded_turns.get(task, self._turns) - self._untried[task]
            line = f"    {printable(readable_id(id))}: failed in {failed:,} of {count(tried, 'turn')}"
            (flaky if self._failed[id] < tried else broken).append(line)
        for title, lines, colour in (("Flaky", flaky, YELLOW), ("Broken", broken, RED)):
            if lines:
                yield paint(f"{title} ({len(lines):,})", f"{BOLD};{colour}")
                yield from _cut(lines, paint)


def known_flaky_lines(known: Mapping[str, Flaky], red_ids: Mapping[str, None], paint: Palette) -> Iterator[str]:
    """Yields a line for each of these red tasks and cases that is known to be flaky."""
    ids = [id for id in red_ids if id in known and known[id].id == id]
    if ids:
        yield paint(f"Red, but known to be flaky ({len(ids):,})", f"{BOLD};{YELLOW}")
        yield from _cut([f"    {printable(readable_id(id))}: {known[id].in_words()}" for id in ids], paint)


def _cut(lines: list[str], paint: Palette) -> Iterator[str]:
    yield from lines[:_MAX_LISTED]
    if len(lines) > _MAX_LISTED:
        yield paint(f"    and {len(lines) - _MAX_LISTED:,} more", DIM)


class QuarantineCounter:
    """Counts what a quarantine has kept from failing a run, and the quarantined tasks that have passed."""

    def __init__(self) -> None:
        self._failed: dict[str, None] = {}
        self._passed = 0

    def add(self, result: Result) -> None:
        task = record_of(result).task
        if Verdict.QUARANTINED in result.case_counts():
            cases = (case for case in cases_of(result) if case.verdict is Verdict.QUARANTINED)
            self._failed |= dict.fromkeys(without_repeat(case.id) for case in cases)
        elif result.verdict is Verdict.QUARANTINED:
            self._failed[without_repeat(result.id)] = None
        elif task and task.quarantine and result.verdict in (Verdict.PASS, Verdict.FLAKY):
            self._passed += 1

    def lines(self, paint: Palette) -> Iterator[str]:
        names = printable(join_truncated([*map(readable_id, self._failed)], 5))
        parts = [f"{len(self._failed):,} failed without failing the run ({names})"] if self._failed else []
        parts += [f"{self._passed:,} passed"] if self._passed else []
        if parts:
            yield f"{paint('quarantine:', YELLOW)} {'; '.join(parts)}"
