"""Compares output with expected files."""

import codecs
import contextlib
import io
from typing import IO

from covey.judge import text
from covey.judge.evidence import Evidence, Finding
from covey.model.ids import to_bytes
from covey.model.task import Check
from covey.model.verdict import Verdict

_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def judge_output(check: Check, evidence: Evidence) -> Finding:
    with contextlib.ExitStack() as files:
        existing = (
            (entry, files.enter_context(file))
            for entry in check.expect
            if (file := evidence.open_file(entry.path)) is not None
        )
        first = next(existing, None)
        if first is None:
            if _Comparison(check, evidence, io.BytesIO()).difference() is None:
                return Finding(Verdict.PASS)
            return Finding(Verdict.NEW, f"has output, but there is no {evidence.label(check.expect[-1].path)}")

        entry, file = first
        label = evidence.label(entry.path)
        comparison = _Comparison(check, evidence, file)
        offset = comparison.difference()
        if offset is None:
            if entry.known_wrong:
                return Finding(Verdict.XFAIL, f"known-wrong output, as in {label}")
            return Finding(Verdict.PASS)
        if entry.known_wrong:
            right = [file for later, file in existing if not later.known_wrong]
            if not right and not all(later.known_wrong for later in check.expect):
                right = [io.BytesIO()]  # with no file, the right output is none
            if any(_Comparison(check, evidence, file).difference() is None for file in right):
                return Finding(Verdict.XPASS, f"the output is right now; remove {label}")

        diff = comparison.diff(offset, label)
        if check.loose and comparison.difference(loosely=True) is None:
            return Finding(Verdict.NEAR, f"output differs from {label} only in loose lines", diff)
        if _start(file).startswith(_UTF16_MARKS) and not _start(evidence.output).startswith(_UTF16_MARKS):
            return Finding(Verdict.FAIL, f"output differs from {label}, which is UTF-16; save it as UTF-8", diff)
        cause = " only in white space or line ends" if comparison.differs_only_in_space() else ""
        return Finding(Verdict.FAIL, f"output differs from {label}{cause}", diff)


def _start(stream: IO[bytes]) -> bytes:
    stream.seek(0)
    return stream.read(3)


class _Comparison:
    def __init__(self, check: Check, evidence: Evidence, expected: IO[bytes]) -> None:
        self._check, self._evidence, self._expected = check, evidence, expected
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
