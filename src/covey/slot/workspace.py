"""Makes the folders of one attempt, and fills the task's late placeholders with their paths."""

import os

from covey.files.copies import NeededFolders, ShippedFiles, update_lasting_copy
from covey.model.attempt import WORKSPACE
from covey.model.command import fill_late
from covey.model.device import DEVICE_PREFIX, NO_DEVICE
from covey.model.gang import GANG_PREFIX
from covey.model.ids import root_id
from covey.model.task import NEEDS_PREFIX, WORK, Task, map_paths
from covey.model.text import to_text
from covey.protocol.slot import SlotConfig, StartTask
from covey.slot.spawn import CannotStart
from covey.system.fs import make_folder, remove_tree

_PRIVATE = ("scratch", "out")


class Workspace:
    """The `values` of an attempt's late placeholders. A folder is made only if the task names it."""

    def __init__(self, needed: NeededFolders, shipped: ShippedFiles) -> None:
        self._needed = needed
        self.shipped = shipped
        self.values: dict[str, bytes] = {}
        self.folders: dict[bytes, bool] = {}
        """Whether an isolated task may write to each of its folders. A service may set a value, but adds none here."""
        self.service_pids: list[int] = []

    def prepare(self, start: StartTask, config: SlotConfig) -> Task:
        """Makes what the task's late placeholders stand for, and returns the task with them filled in."""
        name = ""
        try:
            for name in start.task.command.late:
                if name in self.values:  # from a wrapper, or from an earlier test of the batch
                    continue
                self.values[name] = self._value_of(name, start, config)
        except OSError as error:
            place = to_text(os.path.dirname(config.shared if name == "shared" else config.scratch_prefix))
            raise CannotStart(f"cannot make {{{name}}} in {place}: {error.strerror}") from None
        task = map_paths(start.task, lambda text: fill_late(text, self.values))
        # A path that began with a value such as {gang.rank} is still relative.
        for entry in task.judging.expect:
            entry.path = os.path.join(task.command.cwd, entry.path)
        if task.judging.results and task.judging.results.file:
            task.judging.results.file = os.path.join(task.command.cwd, task.judging.results.file)
        return task

    def _value_of(self, name: str, start: StartTask, config: SlotConfig) -> bytes:
        if name in start.work:
            return self.own(_work_folder(start, name, config))
        if name in start.setups:
            return self.own(os.path.join(config.work, start.setups[name]), is_writable=name == start.task.id)
        if name.startswith(NEEDS_PREFIX) or f"{{{name}}}" in start.needed:
            files = start.needed[name.removeprefix(NEEDS_PREFIX) if name.startswith(NEEDS_PREFIX) else f"{{{name}}}"]
            return self.own(self._needed.folder(files, self.values.values()), is_writable=False)
        if "." in name:
            return _value_without_device(name, self.values)
        if name == WORKSPACE:
            folder = self._shipped_folder(start, config)
            # Another slot may update a lasting copy at any time, and must meet no link of a task's there.
            return folder and self.own(folder, is_writable=not start.work)
        if name in (*_PRIVATE, "shared"):
            return self.own(_make_folder(name, config))
        if name in ("children", "metrics"):
            return _make_file(name, config)
        return b"%d" % (start.cpus if name == "cpus" else config.slot)

    def own(self, folder: bytes, is_writable: bool = True) -> bytes:
        """Notes a folder as the attempt's, and returns it."""
        self.folders[folder] = is_writable
        return folder

    def _shipped_folder(self, start: StartTask, config: SlotConfig) -> bytes:
        """Lays a task's shipped files out, and returns what is put before their original paths."""
        task_id = root_id(start.task.id) if start.task.runner else start.task.id
        if start.is_mirrored:
            if start.tree and not os.path.exists(mark := config.mirror + b"." + start.tree.digest.encode()):
                files = self.shipped.all_files(start)
                update_lasting_copy(config.mirror, files, config.store, task_id, config.scratch_prefix, is_owner=False)
                open(mark, "ab").close()
            return b""
        if not start.work:
            return self.shipped.folder(start.files or [], start.tree, with_stand_ins=bool(start.observation))
        build = min(start.work, key=lambda each: each == WORK)
        folder = os.path.join(config.work, start.work[build]) + b".files"  # a build tree holds its sources' paths
        if start.files is not None:
            files = self.shipped.all_files(start)
            update_lasting_copy(folder, files, config.store, task_id, config.scratch_prefix, is_owner=build == WORK)
        return folder

    def private_folders(self) -> list[bytes]:
        """Returns the folders that were made empty for this attempt."""
        return [self.values[name] for name in _PRIVATE if name in self.values]

    def is_private(self, path: bytes) -> bool:
        return (os.path.normpath(path) + b"/").startswith(tuple(folder + b"/" for folder in self.private_folders()))

    def remove(self) -> list[str]:
        """Removes the private folders, and returns notes on what would not go."""
        notes = []
        for folder in self.private_folders():
            try:
                remove_tree(folder)
            except (OSError, RecursionError) as error:
                notes.append(f"could not remove {folder.decode(errors='replace')}: {error}")
        return notes


def _value_without_device(name: str, values: dict[str, bytes]) -> bytes:
    """Returns the host's name and key as those of a device, and raises CannotStart for any other field."""
    if name.startswith(GANG_PREFIX):
        raise CannotStart(f"cannot fill {{{name}}}: the task is no gang")
    fields = [known.removeprefix(DEVICE_PREFIX) for known in values if known.startswith(DEVICE_PREFIX)]
    if "kind" not in fields and name in ("device.name", "device.key"):
        return NO_DEVICE.encode()
    owner = f"its device has only {', '.join(fields)}" if "kind" in fields else "the task has no device"
    raise CannotStart(f"cannot fill {{{name}}}: {owner}")


def _work_folder(start: StartTask, name: str, config: SlotConfig) -> bytes:
    folder = os.path.join(config.work, start.work[name])
    if name == WORK:
        if start.empties_work:
            remove_tree(folder)
        os.makedirs(folder, exist_ok=True)
    elif not os.path.isdir(folder):
        raise CannotStart(f"{{{name}}} is gone from this worker; run {start.task.command.work[name]} again")
    return folder


def _make_folder(name: str, config: SlotConfig) -> bytes:
    if name == "shared":
        os.makedirs(config.shared, exist_ok=True)
        return config.shared
    return make_folder(config.scratch_prefix, name)


def _make_file(name: str, config: SlotConfig) -> bytes:
    path = slot_file(config, name)
    remove_tree(path)  # whatever the last task made of it
    with open(path, "xb"):
        return path


def slot_file(config: SlotConfig, name: str) -> bytes:
    """Returns the path of a file that a task writes for its slot. An isolated task gets the folder of those."""
    return b"%s/slot-%d/%s" % (config.run_folder, os.getpid(), name.encode())
