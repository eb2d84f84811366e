"""A run as JSON Lines: one object for each task, followed by one for each of its cases."""

from collections.abc import Iterator

from msgspec import json

from covey.model.result import MemberResult, Result, case_failures, failure_of, record_of, stands_for_children
from covey.model.text import escape_surrogates, signal_name
from covey.reports.target import Path, writing
from covey.store.run import Run, request_of


def write_json(run: Run, path: Path) -> None:
    """Writes what `--json` does. The path `-` is standard output."""
    encode = json.Encoder().encode
    of_run = {"selection": request_of(run).scope(), "run_tasks": run.tasks}
    with writing(path) as file:
        for result in run.results():
            file.writelines(encode(entry) + b"\n" for entry in _entries(result, run.number, of_run))


def _entries(result: Result, run: int, of_run: dict[str, object]) -> Iterator[dict[str, object]]:
    """Yields the object of a task, which has the fields `of_run` too, and then those of its cases."""
    common = {
        "id": result.id,
        "kind": "task",
        "verdict": result.verdict,
        "axes": result.axes,
        "reason": result.reason,
        "seconds": round(result.seconds, 6),
        "attempts": result.attempts,
        "cached": result.cached,
        "worker": result.worker,
        "run": run,
        "task": result.task,
    }
    yield common | {
        "test": result.test,
        "own_verdict": record_of(result).attempts[-1].verdict if stands_for_children(result) else None,
        "cpu_seconds": round(result.cpu_seconds, 6),
        "peak_memory": result.peak_memory,
        "exit_status": result.exit_status,
        "signal": result.signal and signal_name(result.signal),
        "failure": failure_of(result),
        "device": result.device,
        "notes": result.notes,
        "lost_attempts": sum(attempt.lost for attempt in record_of(result).attempts),
        "files": {escape_surrogates(path): size for path, size in result.files().items()},
        "cases": result.case_counts(),
        "metrics": result.metrics,
        "members": [_member(member) for member in result.members()],
        **of_run,
    }
    failures = case_failures(result)
    for case in result.cases():
        yield common | {
            "id": case.id,
            "kind": "case",
            "verdict": case.verdict,
            "reason": case.reason,
            "seconds": case.seconds,
            "name": case.name,
            "parent": result.id,
            "failure": failures.get(case.name, ""),
        }


def _member(member: MemberResult) -> dict[str, object]:
    own = member.result
    facts = {"verdict": own.verdict, "reason": own.reason, "seconds": round(own.seconds, 6), "worker": own.worker}
    return {"rank": member.rank, "role": member.role, **facts}
