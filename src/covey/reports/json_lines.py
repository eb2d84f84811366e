"""A run as JSON Lines: one object for each task, followed by one for each of its cases."""

import zlib
from collections.abc import Iterator, Mapping

from msgspec import json

from covey.model.found_test import unpack_tests
from covey.model.result import (
    MemberResult,
    Result,
    case_failures,
    cases_of,
    failure_of,
    origin_of,
    record_of,
    stands_for_children,
    stands_for_tests,
)
from covey.model.text import escape_surrogates, signal_name, to_text
from covey.model.verdict import Verdict
from covey.reports.reproduce import reproduce_line
from covey.reports.target import Path, writing
from covey.store.run import Run, request_of

OUTPUT_BUDGET = 64 << 20
_HEAD = 8 << 10
_TAIL = 24 << 10


def write_json(run: Run, path: Path) -> None:
    """Writes what `--json` does. The path `-` is standard output."""
    request = request_of(run)
    common = {"run": run.number, "commit": run.commit or None, "branch": run.branch or None, "dirty": run.dirty}
    of_run = {"selection": request.scope(), "run_tasks": run.tasks, "run_name": run.name, "code": request.revision.code}
    if request.selection.shard:
        of_run["shard_basis"] = request.shard_basis
    outputs = _FailureOutputs()
    with writing(path) as file:
        if not run.tasks:  # an empty file is that of a run that was killed
            file.write(json_line({"kind": "run", **common, **of_run}))
        for result in run.results():
            file.writelines(map(json_line, _entries(result, common, of_run, outputs)))


_encode = json.Encoder().encode


def json_line(value: object) -> bytes:
    """Returns a line of JSON, spelled so that GitHub does not take it for a workflow command if it is printed."""
    return _encode(value).replace(b"##[", b"##\\u005b") + b"\n"


class _FailureOutputs:
    """Turns the output of failures into text, within a budget for the whole file."""

    def __init__(self) -> None:
        self._budget = OUTPUT_BUDGET

    def of_task(self, result: Result) -> dict[str, str]:
        if not (result.verdict.red or result.verdict is Verdict.QUARANTINED) or stands_for_children(result):
            return {}
        deciding = next((member.result for member in result.members()), result)
        streams = {name: self.text(to_text(getattr(deciding, name))) for name in ("stdout", "stderr", "diff")}
        return streams | {"reproduce": reproduce_line(result)}

    def text(self, output: str) -> str:
        if self._budget <= 0:
            return output and "[left out to keep this file small]\n"
        if len(output) > _HEAD + _TAIL:
            output = f"{output[:_HEAD]}\n[{len(output) - _HEAD - _TAIL:,} characters left out]\n{output[-_TAIL:]}"
        self._budget -= len(output)
        return escape_surrogates(output)


def _listing_digest(result: Result) -> str:
    """Returns a checksum of the tests that a task has listed, by which a merge sees that shards agree on them."""
    tests = unpack_tests(origin_of(result).read(record_of(result).attempts[-1].children))
    return f"{len(tests)}-{zlib.crc32(_encode(sorted((test.scope, test.name, test.group) for test in tests))):08x}"


def _entries(
    result: Result, of_all: Mapping[str, object], of_run: Mapping[str, object], outputs: _FailureOutputs
) -> Iterator[dict[str, object]]:
    """Yields the object of a task, which has the fields `of_run` too, and then those of its cases."""
    attempts = record_of(result).attempts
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
        "task": result.task,
        **of_all,
    }
    task = common | {
        "test": result.test,
        "own_verdict": attempts[-1].verdict if stands_for_children(result) else None,
        "cpu_seconds": round(result.cpu_seconds, 6),
        "peak_memory": result.peak_memory,
        "exit_status": result.exit_status,
        "signal": result.signal and signal_name(result.signal),
        "failure": failure_of(result),
        "device": result.device,
        "notes": result.notes,
        "lost_attempts": sum(attempt.lost for attempt in attempts),
        "files": {escape_surrogates(path): size for path, size in result.files().items()},
        "cases": result.case_counts(),
        "metrics": result.metrics,
        "members": [_member(member) for member in result.members()],
        "started": round(attempts[-1].started, 6) if attempts else None,
        "slot": attempts[-1].slot if attempts else None,
        **of_run,
        **outputs.of_task(result),
    }
    if fields := result.fields:
        task["fields"] = fields
    if series := result.series():
        task["series"] = series
    if attempts and attempts[-1].is_continued:
        task["continued"] = True
    if len(attempts) > 1:
        keys = ("verdict", "reason", "seconds", "lost", "failure")
        task["earlier_attempts"] = [{key: getattr(attempt, key) for key in keys} for attempt in attempts[:-1]]
    if result.verdict is Verdict.QUARANTINED:
        task["attempt_verdict"] = attempts[-1].verdict
    if "shard_basis" in of_run and stands_for_tests(result):
        task["listing"] = _listing_digest(result)
    yield task
    failures = case_failures(result)
    for case in cases_of(result):
        entry = common | {
            "id": case.id,
            "kind": "case",
            "verdict": case.verdict,
            "reason": case.reason,
            "seconds": case.seconds,
            "name": case.name,
            "parent": result.id,
            "failure": failures.get(case.name, ""),
        }
        if case.verdict.red or case.verdict is Verdict.QUARANTINED:
            entry["output"] = outputs.text(case.output)
        yield entry


def _member(member: MemberResult) -> dict[str, object]:
    own = member.result
    facts = {"verdict": own.verdict, "reason": own.reason, "seconds": round(own.seconds, 6), "worker": own.worker}
    return {"rank": member.rank, "role": member.role, **facts}
