"""Finds the one or two axis values, or the worker, that a group of failures has in common beyond chance."""

import itertools
import math
from collections import Counter
from collections.abc import Container, Iterator, Sequence

from msgspec import Struct

from covey.model.ids import task_name, without_repeat
from covey.model.result import record_of
from covey.model.verdict import NOT_RUN, Verdict
from covey.reports.detail import FailureCause, SharedValues, axis_pairs
from covey.reports.text import printable, shortened
from covey.store.run import Run, recorded_results, recorded_verdicts

_MAX_CHANCE = 0.02
_MAX_CAUSES = 5
_MAX_VALUES = 8  # how many of a group's shared values are tried
_WORKER = "\0worker="  # no axis is called so


class Explanation(Struct):
    """A line that says what some failures have in common, and the axes that it names."""

    text: str
    axes: list[str]


def explanations(
    run: Run, causes: Sequence[FailureCause], all_red: SharedValues, left_out: Container[str]
) -> list[Explanation]:
    """Returns one for all failures together if they can be explained, or else one for each such cause."""
    groups = [(f"{all_red.count:,} red", all_red)]
    if len(own := [cause for cause in causes if cause.verdict not in NOT_RUN]) > 1:
        groups += [(f"{each.count:,} {each.verdict} ({shortened(each.text, 60)})", each.shared) for each in own]
    tallies = [_Tally(label, shared) for label, shared in groups[: _MAX_CAUSES + 1] if shared.has_several_ids]
    tallies = [tally for tally in tallies if tally.values]
    if not tallies:
        return []
    with_workers = any(tally.shared.worker for tally in tallies)
    for id, pairs, has_passed in _results(run, left_out, with_workers):
        name = task_name(id)
        for tally in tallies:
            if name in tally.shared.names:
                tally.add(pairs, has_passed)
    found = [tally.explanation() for tally in tallies]
    return [found[0]] if tallies[0].shared is all_red and found[0] else [*filter(None, found)]


def _results(run: Run, left_out: Container[str], with_workers: bool) -> Iterator[tuple[str, set[str], bool]]:
    """Yields each task that has run, with its values and whether it has passed."""
    rows: Iterator[tuple[str, str, str]] = ((id, verdict, "") for _, id, verdict in recorded_verdicts(run))
    if with_workers:
        results = (result for result in recorded_results(run) if record_of(result).attempts and not result.cached)
        rows = ((result.id, result.verdict, result.worker or "") for result in results)
    for id, verdict, worker in rows:
        if verdict not in (*NOT_RUN, Verdict.SKIP) and id not in left_out:
            yield id, {*axis_pairs(without_repeat(id)), _WORKER + worker}, verdict in (Verdict.PASS, Verdict.FLAKY)


class _Tally:
    """Counts the tasks with the same names as a group of failures, by which of the group's shared values they have."""

    def __init__(self, label: str, shared: SharedValues) -> None:
        self._label = label
        self.shared = shared
        worker = [_WORKER + shared.worker] if shared.worker else []
        self.values = frozenset([*sorted(shared.pairs)[:_MAX_VALUES], *worker])
        self._tasks = Counter[frozenset[str]]()
        self._passes = Counter[frozenset[str]]()

    def add(self, pairs: set[str], has_passed: bool) -> None:
        own = self.values & pairs
        self._tasks[own] += 1
        self._passes[own] += has_passed

    def explanation(self) -> Explanation | None:
        failures = self.shared.count
        chosen: tuple[str, ...] = ()
        having = self._tasks.total()
        for size in (1, 2):
            values = min(itertools.combinations(sorted(self.values), size), key=self._tasks_having, default=())
            if self._is_significant(self._tasks_having(values), among=having):  # a second value must add to the first
                chosen = values
                having = self._tasks_having(values)
        if not chosen:
            return None
        parts = [f"have {' and '.join(axes)}"] if (axes := [each for each in chosen if each[0] != "\0"]) else []
        parts += [f"ran on {each.removeprefix(_WORKER)}" for each in chosen if each[0] == "\0"]
        where = "with both" if len(chosen) == 2 else "with it" if axes else "there"
        passes = sum(number for own, number in self._passes.items() if own.issuperset(chosen))
        others = having - failures
        if not passes:
            rest = f"no task {where} has passed"
        elif passes == others:
            rest = f"the other {others:,} {where} {'passes' if others == 1 else 'pass'}"
        else:
            rest = f"of the other {others:,} {where}, {passes:,} {'passes' if passes == 1 else 'pass'}"
        text = printable(f"{self._label}: all {failures:,} {shortened(' and '.join(parts), 300)}; {rest}")
        return Explanation(text, [each.lstrip("\0").partition("=")[0] for each in chosen])

    def _tasks_having(self, values: tuple[str, ...]) -> int:
        return sum(number for own, number in self._tasks.items() if own.issuperset(values))

    def _is_significant(self, having: int, among: int) -> bool:
        """Says whether it is no chance that the failures are all within `having` of `among` tasks."""
        failures = self.shared.count
        if not failures <= having < among:
            return False
        log_chance = sum(math.log((having - each) / (among - each)) for each in range(failures))
        return having == failures or log_chance < math.log(_MAX_CHANCE)
