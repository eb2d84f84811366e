"""A task's command, as an argv or a shell script, and its forms for running and for reading. All text is bytes."""

import enum
import re
from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

SHELL = b"/bin/sh"
_SHELLS = frozenset({b"sh", b"bash", b"dash", b"ash", b"ksh", b"zsh"})


def late_mark(name: str) -> bytes:
    """Returns the marker for a placeholder that only the worker can fill. No real argument or path holds a NUL."""
    return b"\0" + name.encode() + b"\0"


class Quoting(enum.IntEnum):
    """Where in a shell script a placeholder stands."""

    BARE = 0
    DOUBLE = 1
    SINGLE = 2
    ARITHMETIC = 3
    EXPANSION = 4  # within ${...}
    COMMENT = 5


class Substitution(Struct, array_like=True):
    """The words that replace one placeholder of a script."""

    quoting: Quoting
    words: list[bytes]


class Script(Struct, array_like=True):
    """A shell script whose values are kept apart from its text. There is one of `holes` between each two `texts`."""

    texts: list[bytes]
    holes: list[Substitution]


class Command(Struct, omit_defaults=True, gc=False):
    """The program that a task starts, with its folder, variables and input. Copies share its collections."""

    cwd: bytes
    argv: list[bytes] = []
    script: Script | None = None
    env: Mapping[bytes, bytes] = {}
    stdin: Sequence[bytes] = []
    """Paths, of which the first that exists is the standard input."""
    merged: bool = False
    """Whether stderr goes to stdout."""
    late: list[str] = []
    """The names of the late placeholders that the task uses."""
    needs: Mapping[str, str] = {}
    """For each {needs.NAME}, the id of the task whose {out} it is."""
    written: list[bytes] = []
    """The script's texts as the suite has them, if covey has added to them."""
    work: Mapping[str, str] = {}
    """For {work} and each {work.NAME}, the id of the task whose folder it is."""
    gathers: Mapping[str, bool] = {}
    """For each {gather.NAME}, whether all those tasks must have passed."""

    @property
    def is_shell(self) -> bool:
        """Whether the first process is a shell, which reports a child's signal as an exit status above 128."""
        return self.script is not None or self.argv[0].rpartition(b"/")[2] in _SHELLS

    @property
    def is_shell_text(self) -> bool:
        """Whether it is a script, or an argv such as `bash -c TEXT`."""
        return self.is_shell and (not self.argv or any(re.fullmatch(rb"-\w*c\w*", word) for word in self.argv))

    def to_argv(self, exports: Sequence[bytes] = ()) -> list[bytes]:
        """Returns the words that start it. A script's shell first exports each NAME=VALUE of `exports`."""
        return shell_argv(self.script, exports) if self.script else self.argv


def fill_late(text: bytes, values: Mapping[str, bytes]) -> bytes:
    """Replaces each late mark in the text with its value. Raises KeyError for one that has none."""
    if b"\0" not in text:
        return text
    pieces = text.split(b"\0")
    pieces[1::2] = [values[name.decode()] for name in pieces[1::2]]
    return b"".join(pieces)


def flat_text(command: Command) -> bytes:
    """Returns a command's text with its values in place and unquoted. It is for searching, and never for a shell."""
    if not (script := command.script):
        return b" ".join(command.argv)
    values = [b" ".join(hole.words) for hole in script.holes]
    return b"".join(text + value for text, value in zip(script.texts, [*values, b""], strict=True))


def map_words(command: Command, change: Callable[[bytes], bytes]) -> Command:
    """Returns a copy in which `change` is applied to each text that may hold a path or a late mark."""
    script = command.script and Script(
        command.script.texts, [Substitution(hole.quoting, [*map(change, hole.words)]) for hole in command.script.holes]
    )
    env = {name: change(value) for name, value in command.env.items()}
    argv = [*map(change, command.argv)]
    stdin = [*map(change, command.stdin)]
    return replace(command, cwd=change(command.cwd), argv=argv, script=script, env=env, stdin=stdin)


_PLAIN = re.compile(rb"[A-Za-z0-9_@%+:,./-][A-Za-z0-9_@%+=:,./-]*")
_ASSIGNMENT = re.compile(rb"\w+\+?=")
_RESERVED = re.compile(rb"case|do|done|elif|else|esac|fi|for|function|if|in|select|then|time|until|while")


def shell_argv(script: Script, exports: Sequence[bytes] = ()) -> list[bytes]:
    """Returns the argv that runs a script. The shell first exports each NAME=VALUE of `exports`.

    The values are passed as parameters and the script holds only references to them, so the shell parses no value.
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


def readable_script(script: Script) -> bytes:
    """Returns a script for people with the same effect, in which the values stand in place where that is safe."""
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
    """Quotes one word for a shell. A late mark becomes a reference to a variable."""
    if _PLAIN.fullmatch(word):
        return word
    pieces = word.split(b"\0")
    quote_text = quote if len(pieces) > 1 else _single_quoted
    quoted = [
        b'"${%s}"' % shell_variable(piece) if index % 2 else quote_text(piece)
        for index, piece in enumerate(pieces)
        if piece
    ]
    return b"".join(quoted) or b"''"


def shell_variable(late_name: bytes) -> bytes:
    """Returns the name of the variable that stands for a late placeholder in a script for people."""
    return re.sub(rb"[^A-Za-z0-9_]", lambda match: b"_" if match[0] == b"." else b"_%x" % match[0][0], late_name)


def _single_quoted(text: bytes) -> bytes:
    return b"'" + text.replace(b"'", b"'\\''") + b"'"


def _references(hole: Substitution, values: list[bytes]) -> bytes:
    """Appends a substitution's words to `values`, and returns the script text that refers to them."""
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


def _in_place(hole: Substitution, before: bytes, after: bytes) -> bytes | None:
    """Returns a substitution's words as script text, or None if they are not safe between `before` and `after`."""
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
