"""A task's command as text to read, and as one line that runs it again by hand."""

import itertools
import os
import shlex

from covey.model.command import SHELL, Command, Script, late_mark, quote, readable_script, shell_variable
from covey.model.device import NO_DEVICE
from covey.model.ids import root_id, without_repeat
from covey.model.request import CACHE_BY_DEFAULT, ISOLATE, RunRequest
from covey.model.result import Result, ResultOrigin, TaskRecord, origin_of, record_of
from covey.model.task import CHECKPOINT, NEEDS_PREFIX, Task
from covey.model.text import to_bytes, to_text
from covey.reports.text import printable

_NEWLINE = '"${_nl%.}"'
_DEFINE_NEWLINE = "_nl=$(printf '\\n.') && "
_BUILT_INS = (b"echo", b"printf", b"test", b"[", b"time", b"kill", b"pwd")
"""A shell's own versions of these programs behave differently."""


def command_text(command: Command) -> str:
    script = command.script and Script(command.written or command.script.texts, command.script.holes)
    text = readable_script(script) if script else b" ".join(map(quote, command.argv))
    for name in command.late:
        text = text.replace(quote(late_mark(name)), b"{%s}" % name.encode())
    return printable(text.strip())


def reproduce_line(result: Result) -> str:
    """Returns a printable line that runs the task again in any POSIX shell and folder; empty if none ran."""
    record = record_of(result)
    origin = origin_of(result)
    if not (record.task and record.attempts):
        return ""
    if record.task.is_group:  # it is a merged run's
        return printable(record.attempts[-1].reproduce)
    is_listing = record.task.runner and not (record.task.test and record.task.test.outcome is None)
    task = record.task
    takes_covey = task.demand.device or task.services or task.gang or task.command.gathers or task.isolate
    if takes_covey or is_listing:
        steps = _through_covey(without_repeat(record.id if record.task.test else root_id(record.id)), origin)
    else:
        steps = _by_hand(record, record.task, origin)
    line = " && ".join(steps)
    return f"({_DEFINE_NEWLINE if _NEWLINE in line else ''}{line})"


def _through_covey(id: str, origin: ResultOrigin) -> list[str]:
    """Returns the steps that run one task of the same suite in the same place."""
    request = origin.request()
    suite = request.source
    if suite.kind == "python":
        advice = f"its suite was built in Python; call covey.run(suite, match={id!r}, cache=False) there"
        return [f"echo {_literal(to_bytes(advice))} >&2", "false"]
    words = [*request.launcher, "covey", "run"]
    if suite.kind == "file":
        folder, file = os.path.split(suite.path)
        words.append(os.path.join(".", to_text(file)))
    else:
        folder = suite.path
        words += itertools.takewhile(lambda word: word != "--", shlex.split(suite.label))
    words += [*origin.option, *request.placement, *_selection_options(request), "--no-cache", "-vv", "-k", id]
    if suite.kind == "command":
        import json  # which a green run does not need

        task, *_ = json.loads(suite.document)["tasks"].values()
        words += [word for pattern in task.get("inputs", ()) for word in ("--input", pattern)]
        command = task["tests"]["args"] if "tests" in task else task["run"]
        words += ["--", *([command] if isinstance(command, str) else command)]
    return [f"cd {_literal(folder)}", " ".join(_literal(to_bytes(word)) for word in words)]


def _selection_options(request: RunRequest) -> list[str]:
    """Returns the run's -s and overriding options. A value beyond an axis's default needs its -s."""
    words = request.selection.sample_options()
    for axis, values in request.selection.values.items():
        words += ["-s", f"{axis}=" + ",".join(value.replace(",", "\\,") for value in values)]
    for name, value in request.forced.items():
        if name == ISOLATE:
            words.append("--isolate")
        elif value is not None and name != CACHE_BY_DEFAULT:
            words += [f"--{name}", str(value)]
    return words


def _by_hand(record: TaskRecord, task: Task, origin: ResultOrigin) -> list[str]:
    """Returns the steps that run the task's command without covey."""
    command = task.command
    steps = [step for name in command.late for step in _late_steps(name, record, task, origin)]
    argv = command.argv
    if command.script:
        script = readable_script(command.script).strip(b"\n")
        argv = [SHELL, b"-ec", *([b"--"] if script.startswith((b"-", b"+")) else []), script]
    last = record.attempts[-1]
    if task.judging.metrics or last.metrics or any(b"COVEY_METRICS" in word for word in argv):
        steps.append("export COVEY_METRICS=" + ('"$metrics"' if "metrics" in command.late else "$(mktemp)"))
    env = dict(command.env) | ({b"CUDA_VISIBLE_DEVICES": to_bytes(last.gpus)} if last.gpus else {})
    if b"=" in argv[0] or argv[0].startswith(b"-"):  # which env would not take for a program
        argv = [SHELL, b"-c", b'exec "$@"', b"sh", *argv]
    if env or argv[0] in _BUILT_INS:
        argv = [b"env", *(name + b"=" + value for name, value in env.items()), *argv]
    steps.append(f"cd {_shell_word(command.cwd)}")
    stdin = _shell_word(command.stdin[0]) if command.stdin else "/dev/null"
    if command.stdin[1:]:
        steps.append(f'for _in in {" ".join(map(_shell_word, command.stdin))}; do [ ! -e "$_in" ] || break; done')
        stdin = '"$_in"'
    return [*steps, " ".join(map(_shell_word, argv)) + f" <{stdin}" + (" 2>&1" if command.merged else "")]


def _late_steps(name: str, record: TaskRecord, task: Task, origin: ResultOrigin) -> list[str]:
    """Returns the steps that give a variable what a placeholder such as {scratch} stood for."""
    target = shell_variable(name.encode()).decode()
    if name == CHECKPOINT:  # the stored one is left as it is, for a resume
        return [f"export {target}=$(mktemp -d)"]
    if name in ("children", "metrics"):
        return [f"export {target}=$(mktemp)"]
    if name.startswith(NEEDS_PREFIX):
        where = (*origin.option, "--run", str(origin.run), "--", task.command.needs[name.removeprefix(NEEDS_PREFIX)])
        fetch = f'covey show --out "${target}" ' + " ".join(_shell_word(to_bytes(word)) for word in where)
        return [f"export {target}=$(mktemp -d)", fetch]
    # An attempt that was lost with its worker has reported nothing.
    known = next((attempt.late[name] for attempt in reversed(record.attempts) if name in attempt.late), None)
    if name == "shared" and (known or not origin.download):
        folder = known or to_bytes(os.path.join(origin.folder, "shared"))
        return [f"export shared={_shell_word(folder)}", 'mkdir -p "$shared"']
    if name in ("scratch", "out", "shared"):
        return [f"export {target}=$(mktemp -d)"]
    if name == "cpus" and not known and not task.demand.cpus:
        return ["export cpus=$(getconf _NPROCESSORS_ONLN)"]
    likely = {"slot": str(record.attempts[-1].slot), "cpus": str(task.demand.cpus)}.get(name, NO_DEVICE)
    return [f"export {target}={_shell_word(known or to_bytes(likely))}"]


def _shell_word(word: bytes) -> str:
    """Quotes a word for a shell, with a variable in place of each late mark."""
    pieces = word.split(b"\0")
    quoted = (
        f'"${shell_variable(piece).decode()}"' if index % 2 else _literal(piece)
        for index, piece in enumerate(pieces)
        if piece
    )
    return "".join(quoted) or "''"


def _literal(text: bytes) -> str:
    """Quotes any bytes for a shell, in printable characters."""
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
