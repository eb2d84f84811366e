"""A task's command as text to read, and as one line that runs it again by hand."""

import os

from covey.model.command import Command, Script, late_mark
from covey.model.ids import root_id, to_bytes, to_text, without_repeat
from covey.model.result import Result, origin_of, record_of
from covey.model.script import SHELL, quote, readable, variable
from covey.model.task import NEEDS
from covey.reports.text import printable

_NEWLINE = '"${_nl%.}"'
_DEFINE_NEWLINE = "_nl=$(printf '\\n.') && "
_BUILT_INS = (b"echo", b"printf", b"test", b"[", b"time", b"kill", b"pwd")
"""A shell's own versions of these programs behave differently."""


def command_text(command: Command) -> str:
    script = command.script and Script(command.written or command.script.texts, command.script.holes)
    text = readable(script) if script else b" ".join(map(quote, command.argv))
    for name in command.late:
        text = text.replace(quote(late_mark(name)), b"{%s}" % name.encode())
    return printable(text.strip())


def reproduce_line(result: Result) -> str:
    """For any POSIX shell, from any folder. It holds printable characters only, and is empty if nothing ran."""
    record, origin = record_of(result), origin_of(result)
    if not (record.task and record.attempts):
        return ""
    if record.task.demand.device or record.task.services or record.task.gang:  # it takes covey to bring them up
        on = f" --on {_literal(to_bytes(origin.folder))}" if origin.download else ""
        return f"covey run{on} --no-cache -vv -k " + _literal(to_bytes(without_repeat(root_id(record.id))))
    command, steps = record.task.command, []
    for name in command.late:
        target = variable(name.encode()).decode()
        if name in ("shared", "slot", "cpus") or ("." in name and not name.startswith(NEEDS)):
            steps.append(f"export {target}={_word(record.attempts[-1].late.get(name, b'1'))}")
        else:
            steps.append(f"export {target}=$(mktemp{'' if name in ('children', 'metrics') else ' -d'})")
        if name.startswith(NEEDS):
            where = (*origin.option, "--run", str(origin.run), command.needs[name.removeprefix(NEEDS)])
            steps.append(f'covey show --out "${target}" ' + " ".join(_word(to_bytes(word)) for word in where))
    argv = command.argv
    if command.script:
        script = readable(command.script).strip(b"\n")
        argv = [SHELL, b"-ec", *([b"--"] if script.startswith((b"-", b"+")) else []), script]
    if command.env or argv[0] in _BUILT_INS:
        argv = [b"env", *(name + b"=" + value for name, value in command.env.items()), *argv]
    stdin = next((path for path in command.stdin if os.path.exists(path.replace(b"\0", b""))), b"/dev/null")
    steps += [f"cd {_word(command.cwd)}", " ".join(map(_word, argv)) + f" <{_word(stdin)}"]
    line = " && ".join(steps) + (" 2>&1" if command.merged else "")
    return f"({_DEFINE_NEWLINE if _NEWLINE in line else ''}{line})"


def _word(word: bytes) -> str:
    pieces = word.split(b"\0")
    quoted = (
        f'"${variable(piece).decode()}"' if index % 2 else _literal(piece)
        for index, piece in enumerate(pieces)
        if piece
    )
    return "".join(quoted) or "''"


def _literal(text: bytes) -> str:
    if to_text(text).isprintable():
        if b"'" in text and not any(char in text for char in b'"$`\\!'):
            return f'"{to_text(text)}"'
        return to_text(quote(text))
    body = text.rstrip(b"\n")  # $(...) would drop these
    escaped = "".join(map(_escaped, to_text(body)))
    return f'"$(printf %b {to_text(quote(to_bytes(escaped)))})"' + _NEWLINE * (len(text) - len(body))


def _escaped(char: str) -> str:
    if known := {"\\": "\\\\", "\n": "\\n", "\t": "\\t"}.get(char):
        return known
    return char if char.isprintable() else "".join(f"\\0{byte:03o}" for byte in to_bytes(char))
