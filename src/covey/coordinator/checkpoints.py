"""Keeps each task's {checkpoint} in the store, between its attempts and for a resume.

A task's place has a folder, which workers that see the store use as it is, or else a packed copy from another worker.
"""

import contextlib
import glob
import hashlib
import os
import stat
import time
from collections.abc import Callable

from msgspec import Struct, msgpack

from covey.coordinator.work import folder_name
from covey.files.blobs import blob_path, remove_blob
from covey.files.checkpoints import pack, unpack
from covey.model.attempt import Attempt, FileEntry
from covey.model.errors import RunError
from covey.model.ids import readable_id
from covey.model.task import CHECKPOINT, Task
from covey.model.text import escape_surrogates, to_text
from covey.protocol.slot import Checkpoint, CheckpointCopied, CopyCheckpoint
from covey.protocol.worker import WorkerOrder
from covey.system.fs import remove_tree

_MIN_INTERVAL = 2.0
_MAX_INTERVAL = 60.0  # unless a copy takes long
_INTERVAL_PER_AGE = 0.05
_INTERVAL_PER_COPY_TIME = 20
_FOLDER = b"folder"
_PACKED = b"packed-"


class _RemoteAttempt(Struct):
    """A running attempt whose {checkpoint} is on its worker."""

    task: Task
    slot: int
    started: float
    due: float | None  # None while a copy is on its way
    asked: float = 0.0


class CheckpointKeeper:
    """The owner of one run's checkpoints, which are below `folder`. It calls `send` with its orders for slots."""

    def __init__(
        self, store: bytes, folder: bytes, send: Callable[[int, WorkerOrder], None], warn: Callable[[str], object]
    ) -> None:
        self._store = store
        self._folder = folder
        self._send = send
        self._warn = warn
        self._remote: dict[str, _RemoteAttempt] = {}  # by id
        self._notes: dict[str, str] = {}  # likewise
        self._places: dict[str, bytes] = {}  # likewise

    def settle_place(self, task: Task, inputs: Callable[[], object]) -> None:
        """Chooses a task's place by its command and by what `inputs` gives, since other ones' state may not suit it."""
        if task.id not in self._places:  # so what a task itself writes among its inputs costs a retry nothing
            command = task.command
            digest = hashlib.sha256(msgpack.encode((command.argv, command.script, command.env, inputs())))
            self._places[task.id] = os.path.join(self._folder_of(task), digest.hexdigest()[:12].encode())

    def for_attempt(self, task: Task, slot: int, is_direct: bool, is_first_rank: bool) -> Checkpoint:
        """Returns what a slot gets. The form of the stored checkpoint changes if the worker needs the other."""
        place = self._places[task.id]
        try:
            if not os.path.isdir(place) and os.path.isdir(os.path.dirname(place)):
                self._notes[task.id] = "it began with an empty {checkpoint}, since its command or inputs have changed"
            os.makedirs(place, exist_ok=True)
            if is_direct:
                return Checkpoint(self._as_folder(place))
            if is_first_rank:
                now = time.monotonic()
                self._remote[task.id] = _RemoteAttempt(task, slot, now, now + _MIN_INTERVAL)
            return Checkpoint(packed=self._as_blob(place), is_copied_back=is_first_rank)
        except OSError as error:
            raise self._failure(task, error) from None

    def ask_for_copies(self) -> None:
        now = time.monotonic()
        for id, remote in self._remote.items():
            if remote.due is not None and remote.due <= now:
                remote.due = None
                remote.asked = now
                self._send(remote.slot, CopyCheckpoint(id))

    def on_copied(self, copied: CheckpointCopied) -> None:
        remote = self._remote.get(copied.id)
        if remote and remote.slot == copied.slot:
            now = time.monotonic()
            usual = min(max(_MIN_INTERVAL, (now - remote.started) * _INTERVAL_PER_AGE), _MAX_INTERVAL)
            remote.due = now + max(usual, (now - remote.asked) * _INTERVAL_PER_COPY_TIME if copied.checkpoint else 0)
            if copied.problem:
                self._warn(f"cannot copy the {{checkpoint}} of {readable_id(copied.id)}: {copied.problem}")
        self.on_packed(copied.id, copied.slot, copied.checkpoint)

    def on_packed(self, id: str, slot: int, packed: FileEntry | None) -> None:
        """Takes a copy that has come into the blob store. One from an attempt that is over is dropped."""
        remote = self._remote.get(id)
        if packed and remote and remote.slot == slot:
            try:
                self._replace(self._places[id], packed)
            except OSError as error:
                raise self._failure(remote.task, error) from None
        elif packed:
            remove_blob(self._store, packed.digest)

    def on_attempt_ended(self, task: Task, attempt: Attempt) -> None:
        self._remote.pop(task.id, None)
        if note := self._notes.pop(task.id, None):
            attempt.notes.append(note)

    def remove(self, task: Task) -> None:
        if CHECKPOINT not in task.command.late:
            return
        with contextlib.suppress(OSError):  # it goes with its run at the latest
            remove_tree(self._folder_of(task))
            os.rmdir(self._folder)

    def _folder_of(self, task: Task) -> bytes:
        return os.path.join(self._folder, folder_name(task.id, task.id.encode()).encode())

    def _as_folder(self, place: bytes) -> bytes:
        folder = os.path.join(place, _FOLDER)
        if packed := _packed_in(place):
            remove_tree(folder)
            os.mkdir(folder)
            unpack(packed[-1], folder)
            for path in packed:
                os.unlink(path)
        return folder

    def _as_blob(self, place: bytes) -> FileEntry | None:
        """Returns the packed checkpoint with its path here, or None if there is none."""
        folder = os.path.join(place, _FOLDER)
        if not _packed_in(place) and os.path.isdir(folder) and os.listdir(folder):
            self._replace(place, pack(folder, self._store))
        for path in _packed_in(place)[-1:]:
            return FileEntry(path, stat.S_IFREG, os.path.getsize(path), _digest_of(path))
        return None

    def _replace(self, place: bytes, packed: FileEntry) -> None:
        older = _packed_in(place)
        os.rename(blob_path(self._store, packed.digest), os.path.join(place, _PACKED + packed.digest.encode()))
        for path in older:
            os.unlink(path)
        remove_tree(os.path.join(place, _FOLDER))

    def _failure(self, task: Task, error: OSError) -> RunError:
        where = f"the {{checkpoint}} of {task.id} in {to_text(self._folder)}"
        return RunError(escape_surrogates(f"cannot keep {where}: {error.strerror}"))


def _packed_in(place: bytes) -> list[bytes]:
    """Returns a place's packed copies, the latest last. Only a crash leaves more than one."""
    return sorted(glob.glob(os.path.join(glob.escape(place), _PACKED + b"*")), key=os.path.getmtime)


def _digest_of(path: bytes) -> str:
    return path.rpartition(_PACKED)[2].decode()
