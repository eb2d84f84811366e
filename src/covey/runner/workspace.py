"""The folders of one attempt, and the task with their paths filled in."""

import contextlib
import os
import stat

from msgspec.structs import replace

from covey.model.ids import to_text
from covey.model.task import Expected, Hole, Script, Task
from covey.runner.messages import Settings
from covey.runner.spawn import CannotStart

_PRIVATE = ("scratch", "out")


class Workspace:
    """Makes a folder only if the task names it."""

    def __init__(self) -> None:
        self.values: dict[str, bytes] = {}

    def prepare(self, task: Task, settings: Settings) -> Task:
        try:
            for name in task.command.late:
                self.values[name] = _make(name, settings)
        except OSError as error:
            place = to_text(os.path.dirname(error.filename))
            raise CannotStart(f"cannot make {{{name}}} in {place}: {error.strerror}") from None
        return self._fill_task(task)

    def private_folders(self) -> list[tuple[bytes, bytes]]:
        """Each path that only this attempt has, with its placeholder."""
        return [(self.values[name], b"{%s}" % name.encode()) for name in _PRIVATE if name in self.values]

    def remove(self) -> list[str]:
        """Returns notes on what would not go."""
        notes = []
        for folder, _ in self.private_folders():
            try:
                remove_tree(folder)
            except (OSError, RecursionError) as error:
                notes.append(f"could not remove {folder.decode(errors='replace')}: {error}")
        return notes

    def _fill(self, text: bytes) -> bytes:
        if b"\0" not in text:
            return text
        pieces = text.split(b"\0")
        pieces[1::2] = [self.values[name.decode()] for name in pieces[1::2]]
        return b"".join(pieces)

    def _fill_task(self, task: Task) -> Task:
        fill, command, check = self._fill, task.command, task.check
        script = command.script and Script(
            command.script.texts, [Hole(hole.quoting, [*map(fill, hole.words)]) for hole in command.script.holes]
        )
        command = replace(
            command,
            cwd=fill(command.cwd),
            argv=[*map(fill, command.argv)],
            script=script,
            env={name: fill(value) for name, value in command.env.items()},
            stdin=[*map(fill, command.stdin)],
        )
        results = check.results
        if results and results.file:
            results = replace(results, file=fill(results.file))
        expect = [Expected(fill(entry.path), entry.known_wrong) for entry in check.expect]
        return replace(task, command=command, check=replace(check, expect=expect, results=results))


def _make(name: str, settings: Settings) -> bytes:
    if name == "slot":
        return b"%d" % settings.slot
    if name == "shared":
        os.makedirs(shared := settings.state + b"/shared", exist_ok=True)
        return shared
    unique = os.urandom(6).hex().encode()
    folder = b"%s/covey-%s-%s" % (settings.scratch_root, name.encode(), unique)
    os.mkdir(folder, 0o700)
    return folder


def remove_tree(folder: bytes) -> None:
    """Also removes what a task made read-only. Never follows a link."""
    with contextlib.suppress(OSError):
        return os.rmdir(folder)
    if not os.path.lexists(folder):
        return None
    if os.path.islink(folder) or not os.path.isdir(folder):
        return os.unlink(folder)
    import shutil

    try:
        return shutil.rmtree(folder)
    except PermissionError:
        os.chmod(folder, stat.S_IRWXU)
        for parent, children, _ in os.walk(folder):
            for child in children:
                if not os.path.islink(path := os.path.join(parent, child)):
                    os.chmod(path, stat.S_IRWXU)
        return shutil.rmtree(folder)
