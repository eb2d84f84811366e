"""Turns a script and its values into something to run, and into something to read."""

import re
from collections.abc import Sequence

from covey.model.command import Hole, Quoting, Script

SHELL = b"/bin/sh"

_PLAIN = re.compile(rb"[A-Za-z0-9_@%+:,./-][A-Za-z0-9_@%+=:,./-]*")
_ASSIGNMENT = re.compile(rb"\w+\+?=")
_RESERVED = re.compile(rb"case|do|done|elif|else|esac|fi|for|function|if|in|select|then|time|until|while")


def shell_argv(script: Script, exports: Sequence[bytes] = ()) -> list[bytes]:
    """The values travel as parameters and the script holds only references, so none is parsed.

    The shell first exports each NAME=VALUE of `exports`.
    """
    values: list[bytes] = []
    parts = [script.texts[0]]
    for hole, text in zip(script.holes, script.texts[1:], strict=True):
        parts += (_references(hole, values), text)
    # Named copies, since $1 means something else within a function. On one line, to keep line numbers.
    copies = [b"_covey_%d=${%d}" % (number, number) for number in range(1, len(values) + 1)]
    prologue = b" ".join(copies) + b"; set --; " if values else b""
    if exports:
        prologue = b'export "$1"; shift; ' * len(exports) + prologue
    return [SHELL, b"-e", b"-c", b"--", prologue + b"".join(parts), b"sh", *exports, *values]


def readable(script: Script) -> bytes:
    """A script with the same effect, in which the values stand in place wherever that is safe."""
    values: list[bytes] = []
    parts = [script.texts[0]]
    for number, hole in enumerate(script.holes):
        # Next to another hole, anything may stand.
        before = script.texts[number] or (b"$" if number else b" ")
        after = script.texts[number + 1] or (b"=" if number + 1 < len(script.holes) else b" ")
        parts += (_in_place(hole, before, after) or _references(hole, values), script.texts[number + 1])
    copies = [b"_covey_%d=%s; " % (number, quote(value)) for number, value in enumerate(values, 1)]
    return b"".join(copies + parts)


def quote(word: bytes) -> bytes:
    """One shell word. Late marks stay outside the quotes, as quoted variables."""
    if _PLAIN.fullmatch(word):
        return word
    pieces = word.split(b"\0")
    quoted = [
        b'"${%s}"' % variable(piece) if index % 2 else quote(piece) if len(pieces) > 1 else _single_quoted(piece)
        for index, piece in enumerate(pieces)
        if piece
    ]
    return b"".join(quoted) or b"''"


def variable(late_name: bytes) -> bytes:
    """What a script for people calls {scratch} and its like."""
    return re.sub(rb"[^A-Za-z0-9_]", lambda match: b"_" if match[0] == b"." else b"_%x" % match[0][0], late_name)


def _single_quoted(text: bytes) -> bytes:
    return b"'" + text.replace(b"'", b"'\\''") + b"'"


def _references(hole: Hole, values: list[bytes]) -> bytes:
    first = len(values) + 1
    values += hole.words
    names = [b"${_covey_%d}" % number for number in range(first, len(values) + 1)]
    match hole.quoting:
        case Quoting.BARE:
            return b" ".join([b'"%s"' % name for name in names])
        case Quoting.SINGLE:
            return b"'\"%s\"'" % b" ".join(names)
        case Quoting.EXPANSION:
            return b'"%s"' % b" ".join(names)
        case Quoting.ARITHMETIC if hole.words[0].startswith((b"-", b"+")):
            return b"(%s)" % names[0]  # or 1-{n} would read 1--1
        case _:
            return b" ".join(names)


def _in_place(hole: Hole, before: bytes, after: bytes) -> bytes | None:
    if hole.quoting is not Quoting.BARE:
        return None
    words = []
    for word in hole.words:
        if word.startswith(b"\0") and word.count(b"\0") == 2 and word.endswith(b"\0"):
            words.append(quote(word))
        elif not _PLAIN.fullmatch(word):
            return None  # its quoting would differ within backquotes
        elif before[-1] in b" \n/" and after[0] in b" \n;/." and not _changes_meaning_bare(word):
            words.append(word)
        else:
            words.append(_single_quoted(word))
    return b" ".join(words)


def _changes_meaning_bare(word: bytes) -> bool:
    return bool(_RESERVED.fullmatch(word) or _ASSIGNMENT.match(word))
