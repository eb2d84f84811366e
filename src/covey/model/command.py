"""What to start. Whatever the system sees is bytes."""

import enum
from collections.abc import Callable, Mapping

from msgspec import Struct
from msgspec.structs import replace


def late_mark(name: str) -> bytes:
    """Stands for a late placeholder. No argument, path or variable can hold a NUL of its own."""
    return b"\0" + name.encode() + b"\0"


class Quoting(enum.IntEnum):
    """Where in a shell script a placeholder stands."""

    BARE = 0
    DOUBLE = 1
    SINGLE = 2
    ARITHMETIC = 3
    EXPANSION = 4  # within ${...}
    COMMENT = 5


class Hole(Struct, array_like=True):
    quoting: Quoting
    words: list[bytes]


class Script(Struct, array_like=True):
    """A shell script, with its values kept apart: a hole stands between each two texts."""

    texts: list[bytes]
    holes: list[Hole]


class Command(Struct, omit_defaults=True):
    """What to start: an argv or a script."""

    cwd: bytes
    argv: list[bytes] = []
    script: Script | None = None
    env: dict[bytes, bytes] = {}
    stdin: list[bytes] = []
    merged: bool = False
    late: list[str] = []
    needs: dict[str, str] = {}
    """For each {needs.NAME}, the id of the task whose {out} it is."""
    written: list[bytes] = []
    """The script's texts as the suite has them, if covey has added to them."""


def filled(text: bytes, values: Mapping[str, bytes]) -> bytes:
    """Raises KeyError for a late mark without a value."""
    if b"\0" not in text:
        return text
    pieces = text.split(b"\0")
    pieces[1::2] = [values[name.decode()] for name in pieces[1::2]]
    return b"".join(pieces)


def with_words(command: Command, change: Callable[[bytes], bytes]) -> Command:
    """A copy in which each text that may hold a path or a late mark has gone through `change`."""
    script = command.script and Script(
        command.script.texts, [Hole(hole.quoting, [*map(change, hole.words)]) for hole in command.script.holes]
    )
    env = {name: change(value) for name, value in command.env.items()}
    argv, stdin = [*map(change, command.argv)], [*map(change, command.stdin)]
    return replace(command, cwd=change(command.cwd), argv=argv, script=script, env=env, stdin=stdin)
