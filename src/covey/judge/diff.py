"""A unified diff of bounded size around the first difference of two streams."""

import difflib
import io

from msgspec import Struct

from covey.judge.text import Blocks
from covey.model.text import count

CONTEXT_LINES = 3
BYTES_BEFORE = 2000
BYTES_AFTER = 256 << 10
MAX_LINES_COMPARED = 1000
MAX_LINES_KEPT = 400
MAX_LINE_LENGTH = 2 * BYTES_BEFORE


class _Window(Struct):
    """The lines of a stream around its first difference."""

    skipped: int
    lines: list[bytes]
    total: int
    is_cut: bool


def unified_diff(expected: Blocks, output: Blocks, offset: int, label: bytes) -> bytes:
    """Returns the diff from just before `offset`, that of the first byte that differs."""
    old = _window(expected, offset)
    new = _window(output, offset)
    hunks = list(difflib.SequenceMatcher(None, old.lines, new.lines).get_grouped_opcodes(CONTEXT_LINES))
    is_cut = old.is_cut or new.is_cut
    if is_cut and len(hunks) > 1 and hunks[-1][-1][0] != "equal":
        hunks.pop()  # only the edge of the window
    lines = [b"--- " + label + b"\n", b"+++ output\n"]
    old_end = new_end = 0
    for hunk in hunks:
        _, old_start, _, new_start, _ = hunk[0]
        body: list[bytes] = []
        is_full = False
        for tag, i, i_end, j, j_end in hunk:
            room = max(0, MAX_LINES_KEPT - len(lines) - len(body) - 1)
            if tag == "equal":
                removed = added = min(i_end - i, room)
            else:
                removed = min(i_end - i, max(room // 2, room - (j_end - j)))
                added = min(j_end - j, room - removed)
            old_end = i + removed
            new_end = j + added
            body += [_diff_line(b" " if tag == "equal" else b"-", line) for line in old.lines[i:old_end]]
            if tag != "equal":
                body += [_diff_line(b"+", line) for line in new.lines[j:new_end]]
            if is_full := (old_end, new_end) != (i_end, j_end):
                break
        if body:
            ranges = _hunk_range(old.skipped, old_start, old_end), _hunk_range(new.skipped, new_start, new_end)
            lines += [b"@@ -%s +%s @@\n" % ranges, *body]
        if is_full:
            is_cut = True
            break
    if is_cut:
        old_rest = count(old.total - old.skipped - old_end, "line")
        new_rest = new.total - new.skipped - new_end
        lines.append(f"[covey: the last {old_rest} of the file and {new_rest:,} of the output are left out]\n".encode())
    return b"".join(lines)


def _window(source: Blocks, offset: int) -> _Window:
    to_skip = max(0, offset - BYTES_BEFORE)
    skipped_lines = 0
    newlines = 0
    last_byte = b"\n"
    data = b""
    lead = offset - to_skip
    for block in source:
        newlines += block.count(b"\n")
        last_byte = block[-1:] or last_byte
        if len(data) <= BYTES_AFTER:
            skipped_lines += block.count(b"\n", 0, to_skip)
            data += block[to_skip : to_skip + BYTES_AFTER + 1]
            to_skip = max(0, to_skip - len(block))
    first = max(0, data.count(b"\n", 0, lead) - CONTEXT_LINES)
    lines = io.BytesIO(data[:BYTES_AFTER]).readlines()[first:]
    is_cut = len(data) > BYTES_AFTER or len(lines) > MAX_LINES_COMPARED
    return _Window(skipped_lines + first, lines[:MAX_LINES_COMPARED], newlines + (last_byte != b"\n"), is_cut)


def _hunk_range(skipped: int, start: int, end: int) -> bytes:
    return b"%d,%d" % (skipped + start + (end > start), end - start)


def _diff_line(mark: bytes, line: bytes) -> bytes:
    if len(line) > MAX_LINE_LENGTH:
        return mark + line[:MAX_LINE_LENGTH] + b"...\n"
    return mark + line + (b"" if line.endswith(b"\n") else b"\n\\ No newline at end of file\n")
