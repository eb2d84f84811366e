"""What a stored result says about a task's output, and whether that can be trusted."""

import io
import math

from covey.judge import text
from covey.judge.evidence import Ending, Evidence
from covey.judge.expect import matches
from covey.judge.verdict import judge_status
from covey.model.attempt import varying_paths
from covey.model.result import Result, record_of
from covey.model.task import Task
from covey.model.verdict import Verdict


def objection(result: Result, now: Task | None) -> str:
    """Why its output cannot stand for the task as it is `now`; empty if it can."""
    record = record_of(result)
    then = record.task
    attempt = record.attempts[-1] if record.attempts else None
    if not (then and attempt) or attempt.verdict in (Verdict.ERROR, Verdict.CANCELLED):
        return "it did not run to its end"
    if attempt.verdict is Verdict.TIMEOUT:
        return "it timed out"
    if attempt.interference:
        return f"{attempt.interference}; run it again"
    if attempt.may_lack_files:
        return "it may have missed a file that was not shipped; add that to `inputs`"
    status = judge_status(then.judging, Ending(attempt.exit_status, attempt.signal, then.command.is_shell))
    if status.verdict is not Verdict.PASS:
        return f"it ended badly: {status.reason}"
    if attempt.stdout and attempt.stdout.cut:
        return "its output was too long to keep whole"
    if now is None or _essence(now) != _essence(then):
        return "the suite has changed since it ran; run it again"
    return ""


def other_trouble(result: Result) -> str:
    """Why its output is no model, although it is whole."""
    task = record_of(result).task
    if any(verdict.red for verdict in result.case_counts()):
        return "some of its cases are red"
    lacking = [
        name for name in (task.judging.metrics if task else ()) if math.isnan(result.metrics.get(name, math.nan))
    ]
    return f"the metric {lacking[0]} is missing or NaN" if lacking else ""


def _essence(task: Task) -> object:
    command = task.command
    check = task.judging
    return (
        command.argv,
        command.script,
        command.env,
        command.stdin,
        command.merged,
        check.expect,
        check.scrub,
        check.exact,
    )


def gave(result: Result, content: bytes) -> bool:
    """Whether it would match an expected file with this content."""
    record = record_of(result)
    evidence = Evidence(io.BytesIO(result.stdout), lambda _: None, str, varying_paths(record.attempts[-1].late))
    return record.task is not None and matches(record.task.judging, evidence, io.BytesIO(content))


def content_for(result: Result) -> bytes:
    """Its output without what differs each time, if that still matches."""
    record = record_of(result)
    (plain,) = text.replaced(iter([result.stdout]), varying_paths(record.attempts[-1].late))
    (scrubbed,) = text.scrubbed(iter([plain]), record.task.judging.scrub if record.task else [])
    return scrubbed if gave(result, scrubbed) else plain
