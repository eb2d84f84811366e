"""Reads cases from lines that match a pattern of the user's."""

import re
from typing import IO

from covey.judge.cases import CaseReport
from covey.judge.text import lines, plain
from covey.model.task import CaseSource
from covey.model.text import count
from covey.model.verdict import Verdict


def read_cases(stream: IO[bytes], source: CaseSource, report: CaseReport) -> None:
    pattern = re.compile(source.pattern)
    ignore = None if source.ignore is None else re.compile(source.ignore)
    failure_word = _failure_word_regex(source)
    suspects = 0
    first_suspect = ""
    for number, raw in enumerate(lines(stream), 1):
        line = plain(raw)
        raw_match = None if line is raw else pattern.search(raw)  # a pattern may spell the colour codes out
        if match := pattern.search(line) or raw_match:
            _add_case(report, source, number, match, raw_match)
        elif ignore is None:
            if failure_word.search(line):
                suspects += 1
                first_suspect = first_suspect or line.strip()[:200]
        elif line.strip() and not (ignore.search(line) or ignore.search(raw)):
            report.add(f"line {number}", Verdict.ERROR, f"matches neither `pattern` nor `ignore`: {line}")
    if suspects:
        report.notes.append(
            f"`pattern` misses {count(suspects, 'line')} with a word for a failure, such as {first_suspect!r}; "
            "correct it, or list harmless lines in `ignore`"
        )


def _add_case(
    report: CaseReport, source: CaseSource, number: int, match: re.Match[str], raw_match: re.Match[str] | None
) -> None:
    """Adds the case of one line. `raw_match` is the match in the line with its colour codes, if it has any."""
    word = match["verdict"] or ""
    verdict = source.verdicts.get(word)
    if verdict is None and raw_match:
        verdict = source.verdicts.get(raw_match["verdict"] or "")
    if verdict is None:
        verdict = Verdict.ERROR
        reason = f"the verdict word {word!r} is not in `verdicts`"
    else:
        reason = match.groupdict().get("reason") or ("" if verdict is Verdict.PASS else match.string)
    former_name = (raw_match["name"] or "").strip() if raw_match else ""
    case = report.add((match["name"] or "").strip() or f"line {number}", verdict, reason, former_name=former_name)
    report.explain(case, "")


def _failure_word_regex(source: CaseSource) -> re.Pattern[str]:
    failures = (Verdict.FAIL, Verdict.TIMEOUT, Verdict.ERROR)
    words = [re.escape(word) for word, verdict in source.verdicts.items() if word and verdict in failures]
    return re.compile(rf"(?<![\w.-])(?:{'|'.join(words) or '(?!)'})(?![\w-])")
