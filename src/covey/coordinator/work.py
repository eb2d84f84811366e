"""Names the folders behind {work}, and keeps two runs from using them at once."""

import os
import re
from typing import IO

from covey.model.task import Task
from covey.model.text import to_bytes
from covey.model.worker import Worker
from covey.store.database import WORK_FOLDER
from covey.system.fs import try_lock


class WorkFolders:
    """The {work} folders of one suite. They are in the store where a worker sees that, and else in its own folder."""

    def __init__(self, store: str, root: bytes) -> None:
        self._folder = to_bytes(os.path.join(os.path.realpath(store), WORK_FOLDER))
        self._root = root
        self.is_shared = self._folder.startswith(os.path.realpath(root).rstrip(b"/") + b"/")
        """Whether all workers that see the suite's folder see these too."""
        self._lock: IO[bytes] | None = None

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
        import hashlib  # few runs need OpenSSL

        id = re.sub(r"\[repeat=1\]|,repeat=1(?=[,\]])|(?<=\[)repeat=1,", "", id)
        digest = hashlib.sha256(self._root + b"\0" + to_bytes(id)).hexdigest()[:12]
        return "-".join([*re.findall(r"[A-Za-z0-9_.]+", id[:60]), digest])
