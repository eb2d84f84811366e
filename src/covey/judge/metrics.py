"""Reads the numbers that a task reports."""

import math
import re
from collections.abc import Iterable, Mapping

from covey.judge import text
from covey.judge.evidence import CheckFinding, JudgeInput, Judgement
from covey.model.attempt import Phase
from covey.model.failure import BAD_METRIC
from covey.model.text import escape_surrogates
from covey.model.verdict import Verdict

PHASE = "phase."
MAX_METRICS = 10_000
MAX_PHASES = 1000
_MAX_PHASE_SECONDS = 1e12


def judge_metrics(declared: Mapping[str, str], evidence: JudgeInput, result: Judgement) -> CheckFinding:
    """Fills in the result's metrics and phases. The last value of a name counts, but phases add up."""
    flaw = _search_output(declared, evidence, result)
    file = evidence.open_file(evidence.metrics_file) if evidence.metrics_file else None
    if file:
        with file:
            flaw = _read_file(text.lines(file), result) or flaw
    if flaw:
        return CheckFinding(Verdict.ERROR, flaw, kind=BAD_METRIC)
    if missing := [name for name in declared if name not in result.metrics]:
        return CheckFinding(Verdict.FAIL, f"did not report the metric {', '.join(missing)}", kind=BAD_METRIC)
    if undefined := [name for name in declared if math.isnan(result.metrics[name])]:
        return CheckFinding(Verdict.FAIL, f"the metric {', '.join(undefined)} is NaN", kind=BAD_METRIC)
    return CheckFinding(Verdict.PASS)


def _search_output(declared: Mapping[str, str], evidence: JudgeInput, result: Judgement) -> str:
    """Adds the metrics that have a regex to the result, and returns the first flaw."""
    searches = [(name, re.compile(pattern).findall) for name, pattern in declared.items() if pattern]
    if not searches:
        return ""
    found: dict[str, str] = {}
    for stream in evidence.streams():
        for line in text.lines(stream):
            for name, search in searches:
                if words := search(line):
                    found[name] = words[-1]
    flaw = ""
    for name, word in found.items():
        value = _number(word)
        if value is None:
            flaw = flaw or f"the metric {name} is {word[:50]!r}, which is no number"
        else:
            result.metrics[name] = value
    return flaw


def _read_file(lines: Iterable[str], result: Judgement) -> str:
    """Adds the lines `name value` to the result, and returns the first flaw. A phase may add its start time."""
    metrics = result.metrics
    for number, line in enumerate(lines, 1):
        words = line.split()
        if not words:
            continue
        name = escape_surrogates(words[0])
        numbers = [value for value in map(_number, words[1:]) if value is not None]
        is_phase = name.startswith(PHASE)
        if not 0 < len(numbers) == len(words) - 1 <= (2 if is_phase else 1):
            return f"line {number} of {{metrics}} is not `name value`: {line[:100]}"
        if is_phase and not 0 <= numbers[0] < _MAX_PHASE_SECONDS:
            return f"line {number} of {{metrics}} gives a phase no possible length: {line[:100]}"
        if name not in metrics and len(metrics) == MAX_METRICS:
            return f"more than {MAX_METRICS:,} metrics, which is the limit for one task"
        metrics[name] = numbers[0] + (metrics.get(name, 0) if is_phase else 0)
        if numbers[1:] and abs(numbers[1]) < _MAX_PHASE_SECONDS and len(result.phases) < MAX_PHASES:
            result.phases.append(Phase(name.removeprefix(PHASE), numbers[1], numbers[0]))
    return ""


def _number(word: str) -> float | None:
    try:
        return float(word)
    except ValueError:
        return None
