"""A unified diff of bounded size around the first difference of two streams."""

import difflib
import io

from covey.judge.text import Blocks

CONTEXT_LINES = 3
BYTES_BEFORE = 2000
BYTES_AFTER = 256 << 10
MAX_LINES_COMPARED = 1000
MAX_LINES_KEPT = 400
MAX_LINE_LENGTH = 2 * BYTES_BEFORE


def unified_diff(expected: Blocks, output: Blocks, offset: int, label: bytes) -> bytes:
    """Returns the diff from just before `offset`, that of the first byte that differs."""
    skipped, old, more_old = _window(expected, offset)
    _, new, more_new = _window(output, offset)
    hunks = list(difflib.SequenceMatcher(None, old, new).get_grouped_opcodes(CONTEXT_LINES))
    partial = more_old or more_new
    if partial and len(hunks) > 1 and hunks[-1][-1][0] != "equal":
        hunks.pop()  # only the edge of the window
    lines = [b"--- " + label + b"\n", b"+++ output\n"]
    for hunk in hunks:
        _, old_start, _, new_start, _ = hunk[0]
        _, _, old_end, _, new_end = hunk[-1]
        old_range = _hunk_range(skipped, old_start, old_end)
        new_range = _hunk_range(skipped, new_start, new_end)
        lines.append(b"@@ -%s +%s @@\n" % (old_range, new_range))
        for tag, i, i_end, j, j_end in hunk:
            lines += [_diff_line(b" " if tag == "equal" else b"-", line) for line in old[i:i_end]]
            if tag != "equal":
                lines += [_diff_line(b"+", line) for line in new[j:j_end]]
    if partial or len(lines) > MAX_LINES_KEPT:
        lines[MAX_LINES_KEPT:] = [b"[covey: later differences are left out]\n"]
    return b"".join(lines)


def _window(source: Blocks, offset: int) -> tuple[int, list[bytes], bool]:
    """Returns how many lines come before those around `offset`, these lines, and whether more follow."""
    to_skip = max(0, offset - BYTES_BEFORE)
    skipped_lines = 0
    data = b""
    lead = offset - to_skip
    for block in source:
        skipped_lines += block.count(b"\n", 0, to_skip)
        data += block[to_skip : to_skip + BYTES_AFTER + 1]
        to_skip = max(0, to_skip - len(block))
        if len(data) > BYTES_AFTER:
            break
    first = max(0, data.count(b"\n", 0, lead) - CONTEXT_LINES)
    lines = io.BytesIO(data[:BYTES_AFTER]).readlines()[first:]
    has_more = len(data) > BYTES_AFTER or len(lines) > MAX_LINES_COMPARED
    return skipped_lines + first, lines[:MAX_LINES_COMPARED], has_more


def _hunk_range(skipped: int, start: int, end: int) -> bytes:
    return b"%d,%d" % (skipped + start + (end > start), end - start)


def _diff_line(mark: bytes, line: bytes) -> bytes:
    if len(line) > MAX_LINE_LENGTH:
        return mark + line[:MAX_LINE_LENGTH] + b"...\n"
    return mark + line + (b"" if line.endswith(b"\n") else b"\n\\ No newline at end of file\n")
