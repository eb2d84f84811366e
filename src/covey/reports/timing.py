"""Where a run's time went."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator

from msgspec import Struct

from covey.judge.metrics import PHASE
from covey.model.ids import readable_id
from covey.model.result import processes_of, record_of
from covey.model.text import count, duration
from covey.reports.table import table
from covey.reports.text import BOLD, Palette, printable, shortened
from covey.store.run import Run, recorded_results

_MAX_SLOWEST = 10
_MAX_ROWS_PER_AXIS = 8


class TimeShare(Struct):
    """The sums over all attempts of some tasks."""

    tasks: int = 0
    seconds: float = 0.0
    phases: dict[str, float] = {}


class Timing(Struct, frozen=True):
    """Where a run's time went. Results from the cache took no time, and are left out."""

    by_task: dict[str, TimeShare]
    by_axis: dict[str, dict[str, TimeShare]]
    slowest: list[tuple[str, float]]
    seconds: float
    slots: int
    busy_seconds: float
    """A task that takes several slots counts for each."""

    @property
    def fullness(self) -> float:
        """The fraction of the slots' time in which they were busy."""
        return min(1.0, self.busy_seconds / (self.seconds * self.slots)) if self.seconds * self.slots else 0.0


def timing(run: Run) -> Timing:
    """Returns where a run's time went: by task, by axis value and by phase."""
    by_task: dict[str, TimeShare] = defaultdict(TimeShare)
    by_axis: dict[str, dict[str, TimeShare]] = defaultdict(lambda: defaultdict(TimeShare))
    slowest: list[tuple[float, str]] = []
    busy = 0.0
    last = run.started
    for result in recorded_results(run):
        record = record_of(result)
        if result.cached or not (record.attempts and record.task):
            continue
        seconds = sum(attempt.seconds for attempt in record.attempts)
        phases = defaultdict[str, float](float)
        for attempt in record.attempts:
            for name, spent in attempt.metrics.items():
                if name.startswith(PHASE) and math.isfinite(spent):
                    phases[name.removeprefix(PHASE)] += spent
            last = max(last, attempt.started + attempt.seconds)
        busy += sum(each.seconds for each in processes_of(result)) * (record.task.demand.cpus or run.slots)
        heapq.heappush(slowest, (seconds, result.id))
        if len(slowest) > _MAX_SLOWEST:
            heapq.heappop(slowest)
        for share in (by_task[result.task], *(by_axis[axis][value] for axis, value in result.axes.items())):
            share.tasks += 1
            share.seconds += seconds
            for name, spent in phases.items():
                share.phases[name] = share.phases.get(name, 0) + spent
    ranked = [(id, seconds) for seconds, id in sorted(slowest, reverse=True)]
    axes = {axis: dict(shares) for axis, shares in by_axis.items()}
    elapsed = last - run.started if run.seconds is None else run.seconds
    return Timing(dict(by_task), axes, slowest=ranked, seconds=elapsed, slots=run.slots, busy_seconds=busy)


def timing_lines(found: Timing, paint: Palette) -> Iterator[str]:
    phases = list({name: None for share in found.by_task.values() for name in share.phases})
    shares = [(f"task {name}", share) for name, share in found.by_task.items()]
    for axis, values in found.by_axis.items():
        ranked = sorted(values.items(), key=lambda item: -item[1].seconds)[:_MAX_ROWS_PER_AXIS]
        shares += [(f"{axis}={value}", share) for value, share in ranked if len(values) > 1]
    rows = [
        [
            shortened(label, 60),
            f"{share.tasks:,}",
            duration(share.seconds),
            duration(share.seconds / share.tasks),
            *(duration(share.phases[name]) if name in share.phases else "." for name in phases),
        ]
        for label, share in shares
    ]
    yield from table(["", "tasks", "total", "mean", *phases], rows, 1, paint)
    yield ""
    yield from table(
        ["slowest", ""], [[printable(readable_id(id)), duration(seconds)] for id, seconds in found.slowest], 1, paint
    )
    yield ""
    work = f"{duration(found.busy_seconds)} of work in {count(found.slots, 'slot')} over {duration(found.seconds)}"
    yield paint(f"The slots were {found.fullness:.0%} full", BOLD) + f": {work}"
