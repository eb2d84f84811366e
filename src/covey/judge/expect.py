"""Compares output with expected files."""

import codecs
import contextlib
import io
from typing import IO

from covey.judge import text
from covey.judge.evidence import Evidence, Finding
from covey.model.attempt import ComparedFile
from covey.model.failure import CHANGED_EXPECTED, WRONG_OUTPUT
from covey.model.task import JudgeSpec
from covey.model.text import escape_surrogates, to_bytes
from covey.model.verdict import Verdict

_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def judge_output(check: JudgeSpec, evidence: Evidence) -> Finding:
    if evidence.rewritten:
        label = evidence.label(evidence.rewritten[0])
        reason = f"its expected file {label} was changed while it ran; a file that it makes belongs in {{scratch}}"
        return Finding(Verdict.ERROR, reason, kind=CHANGED_EXPECTED)
    with contextlib.ExitStack() as files:
        opened = ((index, evidence.open_file(entry.path)) for index, entry in enumerate(check.expect))
        existing = ((index, files.enter_context(file)) for index, file in opened if file is not None)
        index, file = next(existing, (len(check.expect), None))
        missing = [entry for entry in check.expect[:index] if entry.from_needed_task]
        if missing and not (file and check.expect[index].from_needed_task):
            return Finding(Verdict.ERROR, f"the needed task did not write {evidence.label(missing[-1].path)}")
        if file is None:
            label = evidence.label(check.expect[-1].path)
            if matches(check, evidence, io.BytesIO()):
                return Finding(Verdict.PASS, missing_expected=escape_surrogates(label))
            return Finding(Verdict.NEW, f"has output, but there is no {label}", compared=ComparedFile(None))

        entry = check.expect[index]
        label = evidence.label(entry.path)
        comparison = _Comparison(check, evidence, file)
        offset = comparison.difference()
        if offset is None:
            if entry.known_wrong:
                return Finding(Verdict.XFAIL, f"known-wrong output, as in {label}", kind=WRONG_OUTPUT)
            return Finding(Verdict.PASS)
        if entry.known_wrong:
            right = [file for later, file in existing if not check.expect[later].known_wrong]
            if not right and not all(later.known_wrong for later in check.expect):
                right = [io.BytesIO()]  # with no file, the right output is none
            if any(matches(check, evidence, file) for file in right):
                return Finding(Verdict.XPASS, f"the output is right now; remove {label}")

        verdict = Verdict.FAIL
        cause = ""
        if check.loose and comparison.difference(loosely=True) is None:
            verdict = Verdict.NEAR
            cause = " only in loose lines"
        elif _start(file).startswith(_UTF16_MARKS) and not _start(evidence.output).startswith(_UTF16_MARKS):
            cause = ", which is UTF-16; save it as UTF-8"
        elif comparison.differs_only_in_space():
            cause = " only in white space or line ends"
        reason = f"output differs from {label}{cause}"
        return Finding(
            verdict, reason, comparison.diff(offset, label), ComparedFile(index, digest_of(file)), WRONG_OUTPUT
        )


def matches(check: JudgeSpec, evidence: Evidence, expected: IO[bytes]) -> bool:
    return _Comparison(check, evidence, expected).difference() is None


def digest_of(stream: IO[bytes]) -> str:
    import hashlib

    digest = hashlib.sha256()
    for block in text.blocks(stream):
        digest.update(block)
    return digest.hexdigest()


def _start(stream: IO[bytes]) -> bytes:
    stream.seek(0)
    return stream.read(3)


class _Comparison:
    def __init__(self, check: JudgeSpec, evidence: Evidence, expected: IO[bytes]) -> None:
        self._check = check
        self._evidence = evidence
        self._expected = expected
        # An editor may add a byte order mark; one that the program prints is output like any other.
        self._drop_mark = not check.exact and _start(evidence.output) != codecs.BOM_UTF8

    def difference(self, loosely: bool = False) -> int | None:
        return text.first_difference(*self._sides(loosely))

    def differs_only_in_space(self) -> bool:
        expected, output = ((block.translate(None, b" \t\r\n") for block in side) for side in self._sides(False))
        return text.first_difference(expected, output) is None

    def diff(self, offset: int, label: str) -> bytes:
        from covey.judge.diff import unified_diff

        return unified_diff(*self._sides(loosely=False), offset, to_bytes(label))

    def _sides(self, loosely: bool) -> tuple[text.Blocks, text.Blocks]:
        expected = (
            block.removeprefix(codecs.BOM_UTF8) if self._drop_mark and not number else block
            for number, block in enumerate(text.blocks(self._expected))
        )
        return self._normal(expected, loosely), self._normal(text.blocks(self._evidence.output), loosely)

    def _normal(self, source: text.Blocks, loosely: bool) -> text.Blocks:
        check = self._check
        source = text.replaced(source, self._evidence.folders)
        if not check.exact:
            source = text.with_final_newline(text.replaced(source, [(b"\r\n", b"\n")]))
        if check.scrub:
            source = text.scrubbed(source, check.scrub)
        if loosely:
            source = text.without_lines(source, check.loose)
        return source if check.exact else text.with_final_newline(source)
