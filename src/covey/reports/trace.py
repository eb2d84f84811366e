"""A run in Chrome's trace format, which Perfetto opens: a lane for each slot."""

from collections.abc import Iterator

from msgspec import json

from covey.model.attempt import Attempt
from covey.model.ids import readable_id
from covey.model.result import Result, processes_of
from covey.reports.target import Path, writing
from covey.store.run import Run, recorded_results


def write_trace(run: Run, path: Path) -> None:
    """Writes what `--trace` does. The path `-` is standard output."""
    encode = json.Encoder().encode
    slots = set()
    with writing(path) as file:
        file.write(b'{"traceEvents":[\n')
        for result in recorded_results(run):
            for attempt in processes_of(result):
                slots.add(attempt.slot)
                file.writelines(encode(event) + b",\n" for event in _events(result, attempt, run.started))
        file.writelines(encode(_name_event("thread", slot, f"slot {slot}")) + b",\n" for slot in sorted(slots))
        file.write(encode(_name_event("process", 0, f"covey run {run.number}")) + b"\n]}\n")


def _name_event(kind: str, slot: int, name: str) -> dict[str, object]:
    return {"ph": "M", "name": f"{kind}_name", "pid": 1, "tid": slot + 1, "args": {"name": name}}


def _events(result: Result, attempt: Attempt, run_started: float) -> Iterator[dict[str, object]]:
    """Yields the event of an attempt, and one for each of its phases. Their times are in microseconds."""

    def span(started: float, seconds: float) -> tuple[int, int]:
        return round((started - run_started) * 1e6), round((started - run_started + seconds) * 1e6)

    def event(name: str, category: str, start: int, end: int) -> dict[str, object]:
        lane = attempt.slot + 1
        return {"ph": "X", "name": name, "cat": category, "ts": start, "dur": end - start, "pid": 1, "tid": lane}

    first, last = span(attempt.started, attempt.seconds)
    facts: dict[str, object] = {"verdict": attempt.verdict, "reason": attempt.reason, "attempt": attempt.number}
    # A metric's name has no space, so no other metric can take this one.
    facts |= {f"metric {name}" if name in facts else name: value for name, value in attempt.metrics.items()}
    yield event(readable_id(result.id), attempt.verdict, first, last) | {"args": facts}
    # Events in one lane must nest, so a phase that outlasts the one that it began in is cut short.
    ends = [last]
    for phase in sorted(attempt.phases, key=lambda phase: (phase.started, -phase.seconds)):
        start, end = span(phase.started, phase.seconds)
        if first <= start < last:
            while ends[-1] <= start:
                ends.pop()
            ends.append(max(start, min(end, ends[-1])))
            yield event(phase.name, "phase", start, ends[-1])
