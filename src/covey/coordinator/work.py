"""Names the folders behind {work} and {setup.NAME}, and keeps two runs from using the former at once."""

import os
import re
from typing import IO, TYPE_CHECKING

from covey.files.inputs import Uncacheable, files_in_words
from covey.model.errors import InputError
from covey.model.result import TaskRecord
from covey.model.task import Task
from covey.model.text import escape_surrogates, to_bytes
from covey.model.worker import Worker
from covey.store.database import WORK_FOLDER
from covey.system.fs import try_lock

if TYPE_CHECKING:
    from covey.coordinator.task_files import TaskFiles


class WorkFolders:
    """The {work} folders of one suite. They are in the store where a worker sees that, and else in its own folder."""

    def __init__(self, store: str, root: bytes, are_emptied: bool = False) -> None:
        self.are_emptied = are_emptied
        self._folder = to_bytes(os.path.join(os.path.realpath(store), WORK_FOLDER))
        self._root = root
        self.is_shared = self._folder.startswith(os.path.realpath(root).rstrip(b"/") + b"/")
        """Whether all workers that see the suite's folder see these too."""
        self._lock: IO[bytes] | None = None
        self.setup_versions: dict[str, bytes] = {}  # by a placeholder's name, a digest of the set-up and its inputs
        self._setup_names: dict[str, bytes] = {}

    def name_setups(self, setups: list[Task], files: "TaskFiles") -> None:
        """Gives each set-up a folder of its version, so that nothing of an earlier one is in it. Raises InputError."""
        import hashlib

        for setup in setups:
            try:
                inputs = files.declared.of(setup, files_in_words(setup, files.disk))
            except Uncacheable as error:
                raise InputError(escape_surrogates(f"[{setup.id}]: {error}")) from None
            if inputs.unmatched:
                raise InputError(f"[{setup.id}]: no file matches {files.label(inputs.unmatched[0])} of its `inputs`")
            earlier = [self.setup_versions.get(name) for name in setup.command.late]
            text = repr((setup.command, inputs.parts, earlier)).replace(repr(self._root)[2:-1], "")
            version = self.setup_versions[setup.id] = hashlib.sha256(text.encode()).hexdigest()[:12].encode()
            self._setup_names[setup.id] = to_bytes(self.name(f"{setup.id} {os.uname().nodename}")) + b"/" + version

    def setups(self, worker: Worker) -> dict[str, bytes]:
        """Returns the folders of the set-ups. A remote worker has its own, even if it sees the store."""
        if worker.is_remote:
            return self._setup_names
        return {name: os.path.join(self._folder, folder) for name, folder in self._setup_names.items()}

    def setup_changes(self, record: TaskRecord) -> list[str]:
        """Names the set-ups of which a stored result has used another version."""
        used = record.attempts[-1].late if record.attempts and self.setup_versions else {}
        versions = self.setup_versions.items()
        return [f"[{name}]" for name, version in versions if not used.get(name, version).endswith(version)]

    def paths(self, task: Task, worker: Worker) -> dict[str, bytes]:
        """Returns the folder of each of a task's placeholders. A relative one is below the worker's own folder."""
        top = b"" if worker.has_own_work(self.is_shared) else self._folder
        return {name: os.path.join(top, to_bytes(self.name(id))) for name, id in task.command.work.items()}

    def try_lock(self) -> bool:
        """Takes the suite's lock if no other run has it. It covers the workers' own folders too."""
        if not self._lock:
            os.makedirs(self._folder, exist_ok=True)
            self._lock = open(self._folder + to_bytes(f"/{self.name('')}.lock"), "ab")  # noqa: SIM115 (see `close`)
        return try_lock(self._lock)

    def close(self) -> None:
        if self._lock:
            self._lock.close()

    def name(self, id: str) -> str:
        """Returns a name that no build tool or shell takes amiss. Each turn of --repeat but the first has its own."""
        id = re.sub(r"\[repeat=1\]|,repeat=1(?=[,\]])|(?<=\[)repeat=1,", "", id)
        return folder_name(id, self._root + b"\0" + to_bytes(id))


def folder_name(id: str, key: bytes) -> str:
    """Returns a plain name that begins like a task's id, and differs for each key."""
    import hashlib  # few runs need OpenSSL

    return "-".join([*re.findall(r"[A-Za-z0-9_.]+", id[:60]), hashlib.sha256(key).hexdigest()[:12]])
