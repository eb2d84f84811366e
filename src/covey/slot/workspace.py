"""The folders of one attempt, and the task with their paths filled in."""

import os

from covey.files.copies import NeededFolders, ShippedFiles
from covey.model.attempt import WORKSPACE
from covey.model.command import fill_late
from covey.model.device import DEVICE_PREFIX, NO_DEVICE
from covey.model.gang import GANG_PREFIX
from covey.model.task import NEEDS_PREFIX, Task, map_paths
from covey.model.text import to_text
from covey.protocol.slot import SlotConfig, StartTask
from covey.slot.spawn import CannotStart
from covey.system.fs import make_folder, remove_tree

_PRIVATE = ("scratch", "out")


class Workspace:
    """Makes a folder only if the task names it."""

    def __init__(self, needed: NeededFolders, mirror: ShippedFiles) -> None:
        self._needed = needed
        self._mirror = mirror
        self.values: dict[str, bytes] = {}

    def prepare(self, start: StartTask, settings: SlotConfig) -> Task:
        name = ""
        try:
            for name in start.task.command.late:
                if name.startswith(NEEDS_PREFIX):
                    files = start.needed[name.removeprefix(NEEDS_PREFIX)]
                    self.values[name] = self._needed.folder(files, self.values.values())
                elif "." in name:
                    if name not in self.values:
                        self.values[name] = _of_no_device(name, self.values)
                elif name == WORKSPACE:
                    self.values[name] = self._mirror.folder(start.files or [])
                else:
                    self.values[name] = b"%d" % start.cpus if name == "cpus" else _make(name, settings)
        except OSError as error:
            place = to_text(os.path.dirname(settings.shared if name == "shared" else settings.scratch_prefix))
            raise CannotStart(f"cannot make {{{name}}} in {place}: {error.strerror}") from None
        task = map_paths(start.task, lambda text: fill_late(text, self.values))
        # A path that began with a value such as {gang.rank} is still relative.
        for entry in task.judging.expect:
            entry.path = os.path.join(task.command.cwd, entry.path)
        if task.judging.results and task.judging.results.file:
            task.judging.results.file = os.path.join(task.command.cwd, task.judging.results.file)
        return task

    def private_folders(self) -> list[bytes]:
        """Those that were made empty for this attempt."""
        return [self.values[name] for name in _PRIVATE if name in self.values]

    def is_private(self, path: bytes) -> bool:
        return (os.path.normpath(path) + b"/").startswith(tuple(folder + b"/" for folder in self.private_folders()))

    def remove(self) -> list[str]:
        """Returns notes on what would not go."""
        notes = []
        for folder in self.private_folders():
            try:
                remove_tree(folder)
            except (OSError, RecursionError) as error:
                notes.append(f"could not remove {folder.decode(errors='replace')}: {error}")
        return notes


def _of_no_device(name: str, values: dict[str, bytes]) -> bytes:
    """The host is a device with a name, and no more."""
    if name.startswith(GANG_PREFIX):
        raise CannotStart(f"cannot fill {{{name}}}: the task is no gang")
    fields = [known.removeprefix(DEVICE_PREFIX) for known in values if known.startswith(DEVICE_PREFIX)]
    if "kind" not in fields and name in ("device.name", "device.key"):
        return NO_DEVICE.encode()
    owner = f"its device has only {', '.join(fields)}" if "kind" in fields else "the task has no device"
    raise CannotStart(f"cannot fill {{{name}}}: {owner}")


def _make(name: str, settings: SlotConfig) -> bytes:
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


def slot_file(settings: SlotConfig, name: str) -> bytes:
    return b"%s/%s-%d" % (settings.run_folder, name.encode(), os.getpid())
