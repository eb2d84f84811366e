"""Reads the numbers that a task reports."""

import io
import math
import re
from collections.abc import Iterable, Mapping
from typing import IO

from covey.judge import text
from covey.judge.evidence import CheckFinding, JudgeInput, Judgement
from covey.model.attempt import Phase, Series
from covey.model.failure import BAD_METRIC
from covey.model.text import escape_surrogates
from covey.model.verdict import Verdict

PHASE = "phase."
MAX_METRICS = 10_000
MAX_PHASES = 1000
_THINNED_AT = 496  # with the last value and the three extremes, a series has at most 500 points
MAX_SERIES = 200
_MAX_PHASE_SECONDS = 1e12


class _SeriesRecorder:
    """Records each metric's values in bounded memory. When a series is full, every second value is dropped."""

    def __init__(self) -> None:
        self._last: dict[str, tuple[int, float]] = {}
        self._points: Series = {}  # those before the last
        self._strides: dict[str, int] = {}
        self._extremes: Series = {}  # the lowest, the highest, and the first that is not finite
        self.has_left_out = False

    def add(self, name: str, value: float) -> None:
        before = self._last.get(name)
        step = before[0] + 1 if before else 1
        self._last[name] = step, value
        self._update_extremes(name, step, value)
        if not before or (before[0] - 1) % self._strides.get(name, 1):
            return
        if name not in self._points and len(self._points) == MAX_SERIES:
            self.has_left_out = True
            return
        points = self._points.setdefault(name, [])
        points.append(before)
        if len(points) == _THINNED_AT:
            del points[1::2]
            self._strides[name] = 2 * self._strides.get(name, 1)

    def _update_extremes(self, name: str, step: int, value: float) -> None:
        point = step, value
        lowest, highest, not_finite = self._extremes.get(name, [point] * 3)
        if math.isfinite(value):
            if value < lowest[1] or not math.isfinite(lowest[1]):
                lowest = point
            if value > highest[1] or not math.isfinite(highest[1]):
                highest = point
        elif math.isfinite(not_finite[1]):
            not_finite = point
        self._extremes[name] = [lowest, highest, not_finite]

    def series(self) -> Series:
        return {
            name: sorted(dict([*points, *self._extremes[name], self._last[name]]).items())
            for name, points in self._points.items()
        }


def judge_metrics(declared: Mapping[str, str], evidence: JudgeInput, result: Judgement) -> CheckFinding:
    """Fills in the result's metrics and phases. The last value of a name counts, but phases add up."""
    recorder = _SeriesRecorder()
    flaw = _search_output(declared, evidence.streams(), result, recorder)
    file = evidence.open_file(evidence.metrics_file) if evidence.metrics_file else None
    if file:
        with file:
            flaw = _read_file(text.lines(file), result, recorder) or flaw
    result.series = recorder.series()
    if recorder.has_left_out:
        result.notes.append(f"only {MAX_SERIES} of its metrics keep their series")
    if flaw:
        return CheckFinding(Verdict.ERROR, flaw, kind=BAD_METRIC)
    if missing := [name for name in declared if name not in result.metrics]:
        return CheckFinding(Verdict.FAIL, f"did not report the metric {', '.join(missing)}", kind=BAD_METRIC)
    if undefined := [name for name in declared if math.isnan(result.metrics[name])]:
        return CheckFinding(Verdict.FAIL, f"the metric {', '.join(undefined)} is NaN", kind=BAD_METRIC)
    return CheckFinding(Verdict.PASS)


def metrics_so_far(
    declared: Mapping[str, str], outputs: Iterable[bytes], reported: bytes
) -> tuple[dict[str, float], Series]:
    """Returns the latest metrics and their series, from whole lines of a running task's outputs and its {metrics}."""
    result = Judgement(Verdict.PASS)
    recorder = _SeriesRecorder()
    _search_output(declared, map(io.BytesIO, outputs), result, recorder)
    _read_file(text.lines(io.BytesIO(reported)), result, recorder)
    return {name: value for name, value in result.metrics.items() if not name.startswith(PHASE)}, recorder.series()


def _search_output(
    declared: Mapping[str, str], streams: Iterable[IO[bytes]], result: Judgement, recorder: _SeriesRecorder
) -> str:
    """Adds the metrics that have a regex to the result, and returns the first flaw."""
    searches = [(name, re.compile(pattern).findall) for name, pattern in declared.items() if pattern]
    if not searches:
        return ""
    found: dict[str, str] = {}
    for stream in streams:
        for line in text.lines(stream):
            for name, search in searches:
                for word in search(line):
                    found[name] = word
                    if (value := _number(word)) is not None:
                        recorder.add(name, value)
    flaw = ""
    for name, word in found.items():
        value = _number(word)
        if value is None:
            flaw = flaw or f"the metric {name} is {word[:50]!r}, which is no number"
        else:
            result.metrics[name] = value
    return flaw


def _read_file(lines: Iterable[str], result: Judgement, recorder: _SeriesRecorder) -> str:
    """Adds the lines `name value` to the result, and returns the first flaw. A phase may add its start time."""
    metrics = result.metrics
    for number, line in enumerate(lines, 1):
        words = line.split()
        if not words:
            continue
        name = escape_surrogates(words[0])
        numbers = [value for value in map(_number, words[1:]) if value is not None]
        is_phase = name.startswith(PHASE)
        most_numbers = 2 if is_phase else 1
        if len(numbers) != len(words) - 1 or not 1 <= len(numbers) <= most_numbers:
            return f"line {number} of {{metrics}} is not `name value`: {line[:100]}"
        if is_phase and not 0 <= numbers[0] < _MAX_PHASE_SECONDS:
            return f"line {number} of {{metrics}} gives a phase no possible length: {line[:100]}"
        if name not in metrics and len(metrics) == MAX_METRICS:
            return f"more than {MAX_METRICS:,} metrics, which is the limit for one task"
        metrics[name] = numbers[0] + (metrics.get(name, 0) if is_phase else 0)
        if not is_phase:
            recorder.add(name, numbers[0])
        if numbers[1:] and abs(numbers[1]) < _MAX_PHASE_SECONDS and len(result.phases) < MAX_PHASES:
            result.phases.append(Phase(name.removeprefix(PHASE), numbers[1], numbers[0]))
    return ""


def _number(word: str) -> float | None:
    try:
        return float(word)
    except ValueError:
        return None
