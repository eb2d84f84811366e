"""Tells what a running task has written so far. Nothing here runs unless somebody asks."""

import contextlib
import math
import os
import re
from collections.abc import Callable
from typing import IO

from covey.judge.metrics import metrics_so_far
from covey.model.attempt import Attempt
from covey.model.control import FIRST_TAIL_BYTES, SERIES_BYTES, LiveOutput, LiveSeries, OutputPosition
from covey.model.task import Task
from covey.model.text import escape_surrogates, to_text
from covey.protocol.slot import PeekTask, TaskPeeked
from covey.slot.capture import KEPT_AT_EACH_END, OutputCapture

_SEARCHED_BYTES = 1 << 16
_MAX_LINE = 300
_MAX_METRICS = 50
_Opener = Callable[[bytes], IO[bytes] | None]


def peek(
    order: PeekTask,
    attempt: Attempt,
    task: Task,
    outputs: tuple[OutputCapture, OutputCapture],
    metrics_file: bytes,
    open_file: _Opener,
) -> TaskPeeked:
    reply = TaskPeeked(attempt.slot, order.request)
    if order.wants_output:
        reply.output = _output_since(order.since, attempt, *outputs)
        if not order.wants_series:
            return reply
    latest = max(outputs, key=lambda output: output.written_at).tail(_SEARCHED_BYTES)
    reply.last_line = escape_surrogates(to_text(re.split(rb"[\r\n]", latest.rstrip())[-1])[:_MAX_LINE])
    most = SERIES_BYTES if order.wants_series else _SEARCHED_BYTES
    ends = [output.tail(most) for output in outputs if task.judging.metrics]
    reported = _end_of_file(metrics_file, most, open_file)
    whole = [_whole_lines(end, most) for end in ends]
    metrics, series = metrics_so_far(task.judging.metrics, whole, _whole_lines(reported, most))
    reply.metrics = {name: _finite(value) for name, value in [*metrics.items()][:_MAX_METRICS]}
    if order.wants_series:
        shown = [*series.items()][:_MAX_METRICS]
        points = {name: [(number, _finite(value)) for number, value in own] for name, own in shown}
        reply.series = LiveSeries(points, is_cut=most in map(len, [*ends, reported]))
    return reply


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _output_since(
    since: OutputPosition | None, attempt: Attempt, stdout: OutputCapture, stderr: OutputCapture
) -> LiveOutput:
    position = OutputPosition(int(attempt.started * 1000), stdout.size, stderr.size)
    seen = (since.stdout, since.stderr) if since and since.started_ms == position.started_ms else (0, 0)
    most = KEPT_AT_EACH_END if since else FIRST_TAIL_BYTES
    sizes = min(stdout.size - seen[0], most), min(stderr.size - seen[1], most)
    new = (output.tail(size) if size > 0 else b"" for output, size in zip((stdout, stderr), sizes, strict=True))
    return LiveOutput(position, attempt.number, *new)


def _whole_lines(end: bytes, most: int) -> bytes:
    """Drops a last line that is still being written, and a first one that may have been cut."""
    first = end.find(b"\n") + 1 if len(end) == most else 0
    return end[first : max(end.rfind(b"\n"), end.rfind(b"\r")) + 1]


def _end_of_file(path: bytes, most: int, open_file: _Opener) -> bytes:
    with contextlib.suppress(OSError):
        if file := open_file(path):
            with file:
                return os.pread(file.fileno(), most, max(0, os.fstat(file.fileno()).st_size - most))
    return b""
