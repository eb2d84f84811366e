"""Tells what a running task has written so far. Nothing here runs unless somebody asks."""

import contextlib
import math
import os
import re
import stat

from covey.judge.metrics import latest_metrics
from covey.model.attempt import Attempt
from covey.model.control import FIRST_TAIL_BYTES, LiveOutput, OutputPosition
from covey.model.task import Task
from covey.model.text import escape_surrogates, to_text
from covey.protocol.slot import PeekTask, TaskPeeked
from covey.slot.capture import KEPT_AT_EACH_END, OutputCapture

_SEARCHED_BYTES = 1 << 16
_MAX_LINE = 300
_MAX_METRICS = 50


def peek(
    order: PeekTask, attempt: Attempt, task: Task, outputs: tuple[OutputCapture, OutputCapture], metrics_file: bytes
) -> TaskPeeked:
    reply = TaskPeeked(attempt.slot, order.request)
    if order.wants_output:
        reply.output = _output_since(order.since, attempt, *outputs)
        return reply
    latest = max(outputs, key=lambda output: output.written_at).tail(_SEARCHED_BYTES)
    reply.last_line = escape_surrogates(to_text(re.split(rb"[\r\n]", latest.rstrip())[-1])[:_MAX_LINE])
    ends = [_whole_lines(output.tail(_SEARCHED_BYTES)) for output in outputs]
    metrics = latest_metrics(task.judging.metrics, ends, _whole_lines(_end_of_file(metrics_file)))
    reply.metrics = {name: value if math.isfinite(value) else None for name, value in [*metrics.items()][:_MAX_METRICS]}
    return reply


def _output_since(
    since: OutputPosition | None, attempt: Attempt, stdout: OutputCapture, stderr: OutputCapture
) -> LiveOutput:
    position = OutputPosition(int(attempt.started * 1000), stdout.size, stderr.size)
    seen = (since.stdout, since.stderr) if since and since.started_ms == position.started_ms else (0, 0)
    most = KEPT_AT_EACH_END if since else FIRST_TAIL_BYTES
    sizes = min(stdout.size - seen[0], most), min(stderr.size - seen[1], most)
    new = (output.tail(size) if size > 0 else b"" for output, size in zip((stdout, stderr), sizes, strict=True))
    return LiveOutput(position, attempt.number, *new)


def _whole_lines(end: bytes) -> bytes:
    """Drops a last line that is still being written, and a first one that may have been cut."""
    first = end.find(b"\n") + 1 if len(end) == _SEARCHED_BYTES else 0
    return end[first : max(end.rfind(b"\n"), end.rfind(b"\r")) + 1]


def _end_of_file(path: bytes) -> bytes:
    with contextlib.suppress(OSError):
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode):
            with open(path, "rb") as file:
                return os.pread(file.fileno(), _SEARCHED_BYTES, max(0, status.st_size - _SEARCHED_BYTES))
    return b""
