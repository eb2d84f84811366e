"""Compares output with expected files."""

import codecs
import contextlib
import io
from typing import IO

from covey.judge import text
from covey.judge.evidence import CheckFinding, JudgeInput
from covey.model.attempt import ComparedFile
from covey.model.failure import CHANGED_EXPECTED, WRONG_OUTPUT
from covey.model.task import JudgeSpec
from covey.model.text import escape_surrogates, to_bytes
from covey.model.verdict import Verdict


def judge_output(spec: JudgeSpec, evidence: JudgeInput) -> CheckFinding:
    """Compares the output with the first of the expected files that exists."""
    if evidence.rewritten:
        label = evidence.label(evidence.rewritten[0])
        reason = f"its expected file {label} was changed while it ran; a file that it makes belongs in {{scratch}}"
        return CheckFinding(Verdict.ERROR, reason, kind=CHANGED_EXPECTED)
    with contextlib.ExitStack() as files:
        opened = ((index, evidence.open_file(entry.path)) for index, entry in enumerate(spec.expect))
        existing = ((index, files.enter_context(file)) for index, file in opened if file is not None)
        index, file = next(existing, (len(spec.expect), None))
        missing = [entry for entry in spec.expect[:index] if entry.from_needed_task]
        if missing and not (file and spec.expect[index].from_needed_task):
            return CheckFinding(Verdict.ERROR, f"the needed task did not write {evidence.label(missing[-1].path)}")
        if file is None:
            label = evidence.label(spec.expect[-1].path)
            if matches(spec, evidence, io.BytesIO()):
                return CheckFinding(Verdict.PASS, missing_expected=escape_surrogates(label))
            return CheckFinding(Verdict.NEW, f"has output, but there is no {label}", compared=ComparedFile(None))

        entry = spec.expect[index]
        label = evidence.label(entry.path)
        comparison = _OutputComparison(spec, evidence, file)
        offset = comparison.difference()
        if offset is None:
            if entry.known_wrong:
                return CheckFinding(Verdict.XFAIL, f"known-wrong output, as in {label}", kind=WRONG_OUTPUT)
            return CheckFinding(Verdict.PASS)
        if entry.known_wrong:
            right = [file for later, file in existing if not spec.expect[later].known_wrong]
            if not right and not all(later.known_wrong for later in spec.expect):
                right = [io.BytesIO()]  # with no file, the right output is none
            if any(matches(spec, evidence, file) for file in right):
                return CheckFinding(Verdict.XPASS, f"the output is right now; remove {label}")
        return comparison.mismatch(offset, label, index)


def matches(spec: JudgeSpec, evidence: JudgeInput, expected: IO[bytes]) -> bool:
    """Says whether the output would pass if this were its expected file."""
    return _OutputComparison(spec, evidence, expected).difference() is None


def digest_of(stream: IO[bytes]) -> str:
    import hashlib

    digest = hashlib.sha256()
    for block in text.blocks(stream):
        digest.update(block)
    return digest.hexdigest()


def _first_bytes(stream: IO[bytes]) -> bytes:
    stream.seek(0)
    return stream.read(3)


def _is_utf16(stream: IO[bytes]) -> bool:
    return _first_bytes(stream).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))


class _OutputComparison:
    """A comparison of a task's output with one expected file, after the changes that its spec asks for."""

    def __init__(self, spec: JudgeSpec, evidence: JudgeInput, expected: IO[bytes]) -> None:
        self._spec = spec
        self._evidence = evidence
        self._expected = expected
        # An editor may add a byte order mark; one that the program prints is output like any other.
        self._drops_bom = not spec.exact and _first_bytes(evidence.output) != codecs.BOM_UTF8

    def difference(self, loosely: bool = False) -> int | None:
        """Returns the offset of the first difference, if there is one. `loosely` drops the loose lines first."""
        return text.first_difference(*self._sides(loosely))

    def mismatch(self, offset: int, label: str, index: int) -> CheckFinding:
        """Returns the finding on a difference at `offset` from the file that has this index in `expect`."""
        from covey.judge.diff import unified_diff

        verdict = Verdict.FAIL
        cause = ""
        if self._spec.loose and self.difference(loosely=True) is None:
            verdict = Verdict.NEAR
            cause = " only in loose lines"
        elif _is_utf16(self._expected) and not _is_utf16(self._evidence.output):
            cause = ", which is UTF-16; save it as UTF-8"
        elif self._differs_only_in_space():
            cause = " only in white space or line ends"
        diff = unified_diff(*self._sides(), offset, to_bytes(label))
        compared = ComparedFile(index, digest_of(self._expected))
        return CheckFinding(verdict, f"output differs from {label}{cause}", diff, compared, kind=WRONG_OUTPUT)

    def _differs_only_in_space(self) -> bool:
        expected, output = ((block.translate(None, b" \t\r\n") for block in side) for side in self._sides())
        return text.first_difference(expected, output) is None

    def _sides(self, loosely: bool = False) -> tuple[text.Blocks, text.Blocks]:
        expected = (
            block.removeprefix(codecs.BOM_UTF8) if self._drops_bom and not number else block
            for number, block in enumerate(text.blocks(self._expected))
        )
        return self._normalised(expected, loosely), self._normalised(text.blocks(self._evidence.output), loosely)

    def _normalised(self, source: text.Blocks, loosely: bool) -> text.Blocks:
        spec = self._spec
        source = text.replaced(source, self._evidence.folders)
        if not spec.exact:
            source = text.with_final_newline(text.replaced(source, [(b"\r\n", b"\n")]))
        if spec.scrub:
            source = text.scrubbed(source, spec.scrub)
        if loosely:
            source = text.without_lines(source, spec.loose)
        return source if spec.exact else text.with_final_newline(source)
