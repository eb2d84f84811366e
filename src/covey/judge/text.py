"""Output as a stream of blocks or lines, so that memory stays flat however long it is."""

import io
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import IO

from covey.model.text import to_bytes, to_text

BLOCK = 4 << 20
MAX_LINE_LENGTH = 1 << 20

_DIAGNOSED_AT_EACH_END = 1 << 20
_TERMINAL_CODE = r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]{0,2000}(?:\x07|\x1b\\)|[()][0-9A-B])"
_CONTROL = r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]"

Blocks = Iterator[bytes]


def blocks(stream: IO[bytes]) -> Blocks:
    """Yields the stream in pieces that end where a line does, unless the line is longer than a block."""
    stream.seek(0)
    while block := stream.read(BLOCK):
        if not block.endswith(b"\n"):
            block += stream.readline(BLOCK)
        if block.endswith(b"\r"):
            block += stream.read(1)
        yield block


def lines(stream: IO[bytes]) -> Iterator[str]:
    """Yields the lines without their ends (LF, CRLF or CR). An overlong one loses its middle."""
    stream.seek(0)
    text = io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape")
    try:
        while line := text.readline(MAX_LINE_LENGTH):
            if line[-1] == "\n":
                yield line[:-1]
                continue
            tail = ""
            while more := text.readline(MAX_LINE_LENGTH):
                tail = (tail + more)[-MAX_LINE_LENGTH:]
                if tail.endswith("\n"):
                    break
            yield line + tail.removesuffix("\n")
    finally:
        if not stream.closed:
            text.detach()


def plain(line: str) -> str:
    """Returns the line without colour codes and control bytes; the same object if it has none."""
    if line.isprintable() or not re.search(_CONTROL, line):
        return line
    return re.sub(f"{_TERMINAL_CODE}|{_CONTROL}", "", line)


def without_colours(output: str) -> str:
    """Returns output as a terminal would show it, with LF for line ends."""
    if "\x1b" in output:
        output = re.sub(_TERMINAL_CODE, "", output)
    return output.replace("\r\n", "\n")


def both_ends(stream: IO[bytes]) -> str:
    """Returns the start and the end of a stream, without colours."""
    size = stream.seek(0, io.SEEK_END)
    stream.seek(0)
    data = stream.read(_DIAGNOSED_AT_EACH_END)
    if size > 2 * _DIAGNOSED_AT_EACH_END:
        data += b"\n"
        stream.seek(-_DIAGNOSED_AT_EACH_END, io.SEEK_END)
    return without_colours(to_text(data + stream.read()))


def replaced(source: Blocks, pairs: Sequence[tuple[bytes, bytes]]) -> Blocks:
    for block in source:
        for old, new in pairs:
            block = block.replace(old, new)
        yield block


def scrubbed(source: Blocks, scrub: Sequence[tuple[str, str]]) -> Blocks:
    for block in source:
        text = to_text(block)
        for pattern, replacement in scrub:
            text = re.sub(pattern, replacement, text, flags=re.MULTILINE)
        yield to_bytes(text)


def without_lines(source: Blocks, patterns: Iterable[str]) -> Blocks:
    searches = [re.compile(pattern).search for pattern in patterns]
    for block in source:
        kept = io.BytesIO()
        for line in io.BytesIO(block):
            text = to_text(line.rstrip(b"\r\n"))
            if not any(search(text) for search in searches):
                kept.write(line)
        yield kept.getvalue()


def with_final_newline(source: Blocks) -> Blocks:
    last = b"\n"
    for block in source:
        last = block or last
        yield block
    if not last.endswith(b"\n"):
        yield b"\n"


def first_difference(left: Blocks, right: Blocks) -> int | None:
    """Returns the offset of the first byte that differs, or None if the two are equal."""
    left = filter(None, left)
    right = filter(None, right)
    offset = 0
    a = b""
    b = b""
    while True:
        a = a or next(left, b"")
        b = b or next(right, b"")
        if not a or not b:
            return offset if a or b else None
        shared = min(len(a), len(b))
        if a[:shared] != b[:shared]:
            return offset + _common_length(a[:shared], b[:shared])
        offset += shared
        a = a[shared:]
        b = b[shared:]


def _common_length(a: bytes, b: bytes) -> int:
    """Returns the length of the common start of two different texts of one length."""
    low = 0
    high = len(a)
    while high - low > 1:
        middle = (low + high) // 2
        if a[low:middle] == b[low:middle]:
            low = middle
        else:
            high = middle
    return low
