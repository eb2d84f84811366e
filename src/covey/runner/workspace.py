"""The folders of one attempt, and the task with their paths filled in."""

import os
from collections.abc import Callable

from msgspec.structs import replace

from covey.model.attempt import WORKSPACE
from covey.model.ids import to_text
from covey.model.task import NEEDS, Hole, Script, Task
from covey.runner.folders import make_folder, remove_tree
from covey.runner.messages import Settings, Start
from covey.runner.mirror import Mirror
from covey.runner.needed import NeededFolders
from covey.runner.spawn import CannotStart

_PRIVATE = ("scratch", "out")


class Workspace:
    """Makes a folder only if the task names it."""

    def __init__(self, needed: NeededFolders, mirror: Mirror) -> None:
        self._needed, self._mirror = needed, mirror
        self.values: dict[str, bytes] = {}

    def prepare(self, start: Start, settings: Settings) -> Task:
        name = ""
        try:
            for name in start.task.command.late:
                if name.startswith(NEEDS):
                    files = start.needed[name.removeprefix(NEEDS)]
                    self.values[name] = self._needed.folder(files, self.values.values())
                elif name == WORKSPACE:
                    self.values[name] = self._mirror.folder(start.files or [])
                else:
                    self.values[name] = b"%d" % start.cpus if name == "cpus" else _make(name, settings)
        except OSError as error:
            place = to_text(os.path.dirname(settings.shared if name == "shared" else settings.scratch_prefix))
            raise CannotStart(f"cannot make {{{name}}} in {place}: {error.strerror}") from None
        return with_texts(start.task, self._fill)

    def private_folders(self) -> list[bytes]:
        """Those that were made empty for this attempt."""
        return [self.values[name] for name in _PRIVATE if name in self.values]

    def remove(self) -> list[str]:
        """Returns notes on what would not go."""
        notes = []
        for folder in self.private_folders():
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


def with_texts(task: Task, fill: Callable[[bytes], bytes]) -> Task:
    """A copy in which each text that may hold a path has gone through `fill`."""
    command, check = task.command, task.check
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
    expect = [replace(entry, path=fill(entry.path)) for entry in check.expect]
    return replace(task, command=command, check=replace(check, expect=expect, results=results))


def _make(name: str, settings: Settings) -> bytes:
    if name == "slot":
        return b"%d" % settings.slot
    if name == "shared":
        os.makedirs(settings.shared, exist_ok=True)
        return settings.shared
    if name in ("children", "metrics"):
        remove_tree(path := slot_file(settings, name))  # whatever the last task made of it
        with open(path, "xb"):
            return path
    return make_folder(settings.scratch_prefix, name)


def slot_file(settings: Settings, name: str) -> bytes:
    return b"%s/%s-%d" % (settings.run_folder, name.encode(), os.getpid())
