"""Gives an attempt its {checkpoint}, and packs that for the coordinator if it is not in the store."""

import contextlib
import os
from collections.abc import Callable

from covey.files.blobs import blob_path, remove_blob
from covey.files.checkpoints import pack, stamps_of, unpack
from covey.judge.evidence import ProcessExit
from covey.model.attempt import FileEntry
from covey.model.command import Command
from covey.model.task import CHECKPOINT
from covey.model.text import escape_surrogates
from covey.model.verdict import Verdict
from covey.protocol.slot import AttemptFinished, CheckpointCopied, TasksReturned
from covey.slot.attempt import AttemptRunner
from covey.system.fs import make_folder, remove_tree


class CheckpointWrapper:
    """The CommandWrapper of a task with {checkpoint}."""

    def __init__(self, runner: AttemptRunner) -> None:
        assert runner.start.checkpoint
        self._runner = runner
        self._given = runner.start.checkpoint
        self._folder = self._given.folder
        self._is_unpacked = False
        self._copied: object = None  # the stamps of the state that the coordinator has

    def run(self, inner: Callable[[], AttemptFinished | TasksReturned]) -> AttemptFinished | TasksReturned:
        runner = self._runner
        try:
            if problem := self._prepare():
                if self._has_lost_its_copy():
                    return TasksReturned(runner.config.slot, [runner.task.id])
                runner.record.set_error(escape_surrogates(problem))
                return AttemptFinished(runner.task.id, runner.record)
            finished = inner()
            if isinstance(finished, AttemptFinished) and not self._given.folder:
                self._copy_at_end(finished)
            return finished
        finally:
            if self._folder and not self._given.folder:
                with contextlib.suppress(OSError):
                    remove_tree(self._folder)

    def execute(self, inner: Callable[[Command], ProcessExit], command: Command) -> ProcessExit:
        self._runner.copy_checkpoint = self._copy_while_running
        try:
            return inner(command)
        finally:
            self._runner.copy_checkpoint = None

    def _prepare(self) -> str:
        """Makes the folder, and returns what keeps the task from starting."""
        runner = self._runner
        if runner.start.device and not runner.task.on_host:
            return 'a device has no {checkpoint}; keep it on the host, with where = "host"'
        try:
            if self._given.folder:
                os.makedirs(self._folder, exist_ok=True)
            else:
                self._folder = make_folder(runner.config.scratch_prefix, CHECKPOINT)
                if packed := self._given.packed:
                    unpack(blob_path(runner.config.store, packed.digest), self._folder)
                    self._is_unpacked = True
                    if not runner.task.is_member:  # or another rank may need it too
                        remove_blob(runner.config.store, packed.digest)
                self._copied = stamps_of(self._folder)
            runner.record.is_continued = bool(os.listdir(self._folder))
        except OSError as error:
            return f"cannot make {{checkpoint}}: {error.strerror}"
        runner.workspace.values[CHECKPOINT] = runner.workspace.own(self._folder)
        return ""

    def _has_lost_its_copy(self) -> bool:
        """Says whether the copy must be fetched again, since a worker with the same folder has sent and dropped it."""
        runner = self._runner
        if not (packed := self._given.packed) or not self._folder or runner.task.is_member or self._is_unpacked:
            return False
        return not os.path.exists(blob_path(runner.config.store, packed.digest))

    def _copy_while_running(self) -> CheckpointCopied:
        runner = self._runner
        reply = CheckpointCopied(runner.config.slot, runner.task.id)
        monitor = runner.monitor
        if not monitor or monitor.interrupted or runner.inbox.cancel:  # the copy at its end is near
            return reply
        try:
            reply.checkpoint = self._pack_if_changed()
        except OSError:  # it has changed meanwhile, so the task must hold still
            try:
                with monitor.holding_still():
                    reply.checkpoint = self._pack_if_changed()
            except OSError as error:
                reply.problem = escape_surrogates(error.strerror or str(error))
        return reply

    def _copy_at_end(self, finished: AttemptFinished) -> None:
        attempt = finished.attempt
        cancel = self._runner.inbox.cancel
        if (attempt.verdict is Verdict.PASS and not self._runner.task.is_member) or (cancel and cancel.at_once):
            return
        if not self._given.is_copied_back:
            if stamps_of(self._folder) != self._copied:
                attempt.notes.append(
                    "a worker of the gang does not see the store, so only what rank 0 writes to {checkpoint} is kept"
                )
            return
        try:
            finished.checkpoint = self._pack_if_changed()
        except OSError as error:
            attempt.notes.append(escape_surrogates(f"cannot copy {{checkpoint}}: {error.strerror or error}"))

    def _pack_if_changed(self) -> FileEntry | None:
        """Returns the folder as it was at one moment, unless the coordinator has that. Raises OSError."""
        store = self._runner.config.store
        stamps = stamps_of(self._folder)
        if stamps == self._copied:
            return None
        packed = pack(self._folder, store)
        if stamps_of(self._folder) != stamps:
            remove_blob(store, packed.digest)
            raise OSError(0, "it changes all the time")
        self._copied = stamps
        return packed


wrapper = CheckpointWrapper
