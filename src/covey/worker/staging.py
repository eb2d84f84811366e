"""Holds an agent's tasks back until their files have come."""

import itertools
from collections.abc import Callable, Iterator

from covey.files.blobs import blob_path
from covey.files.copies import read_tree
from covey.files.transfers import FileTransfers
from covey.model.attempt import FileEntry, error_attempt
from covey.model.errors import RunError
from covey.model.text import escape_surrogates, to_text
from covey.protocol.slot import (
    AttemptFinished,
    EndBatch,
    ReturnPrefetched,
    SlotConfig,
    SlotOrder,
    StartTask,
    TasksReturned,
)
from covey.protocol.worker import FromAgent
from covey.worker.runtime import WorkerRuntime


class FileStager:
    """Fetches each task's files, and then passes it to the runtime. `reply` sends a message to the coordinator."""

    def __init__(self, runtime: WorkerRuntime, config: SlotConfig, reply: Callable[[FromAgent], object]) -> None:
        self._runtime = runtime
        self._config = config
        self._reply = reply
        self._waiting: dict[int, list[tuple[StartTask, set[str]]]] = {}  # by slot, each with the digests that it lacks
        self._batch_ends: dict[int, EndBatch] = {}  # by slot; each must not overtake its batch
        self._complete_trees: set[str] = set()
        store = config.store
        self.transfers = FileTransfers(
            store, send=reply, source=lambda digest: blob_path(store, digest), on_end=self._on_download_end
        )

    def send(self, slot: int, order: SlotOrder) -> None:
        if isinstance(order, EndBatch):
            self._batch_ends[slot] = order
            self._start_ready_tasks()
        elif not isinstance(order, StartTask):
            self._runtime.send(slot, order)
            # A slot returns its queue at any order, but ReturnPrefetched leaves it the task that is to run.
            kept = 1 if isinstance(order, ReturnPrefetched) and not self._runtime.slots.queues.get(slot) else 0
            if returned := self._waiting.get(slot, [])[kept:]:
                del self._waiting[slot][kept:]
                self._reply(TasksReturned(slot, [start.task.id for start, _ in returned]))
                self._start_ready_tasks()
                wanted = (digest for queue in self._waiting.values() for _, missing in queue for digest in missing)
                self.transfers.cancel_except(set(wanted))
        elif order.files is None and not (order.needed or order.checkpoint) and slot not in self._waiting:
            self._runtime.send(slot, order)
        else:
            self._waiting.setdefault(slot, []).append((order, self.transfers.fetch(self._files(order))))
            self._start_ready_tasks()

    def _on_download_end(self, digest: str, error: OSError | None) -> None:
        if error and error.errno:  # this host's disk, and not the file
            raise RunError(f"cannot keep files in {to_text(self._config.store)}: {error.strerror}")
        for slot, queue in self._waiting.items():
            for start, missing in [entry for entry in queue if digest in entry[1]]:
                missing.remove(digest)
                if error:
                    queue.remove((start, missing))
                    path = next(file.path for file in self._files(start, with_tree=True) if file.digest == digest)
                    reason = escape_surrogates(f"cannot ship {to_text(path)}: {error.strerror}")
                    attempt = error_attempt(start.attempt, reason, self._config.worker, slot)
                    self._reply(AttemptFinished(start.task.id, attempt))
        self._start_ready_tasks()

    def _start_ready_tasks(self) -> None:
        for slot, queue in list(self._waiting.items()):
            while queue and not queue[0][1] and self._has_tree(*queue[0]):
                start, _ = queue.pop(0)
                self._runtime.send(slot, start)
            if not queue:
                del self._waiting[slot]
        for slot in self._batch_ends.keys() - self._waiting.keys():
            self._runtime.send(slot, self._batch_ends.pop(slot))

    def _has_tree(self, start: StartTask, missing: set[str]) -> bool:
        """Says whether all files of a task's tree are here, or else fetches them as further `missing` ones."""
        if start.tree and start.tree.digest not in self._complete_trees:
            missing |= self.transfers.fetch(read_tree(self._config.store, start.tree.digest))
            if not missing:
                self._complete_trees.add(start.tree.digest)
        return not missing

    def _files(self, start: StartTask, with_tree: bool = False) -> Iterator[FileEntry]:
        yield from itertools.chain(start.files or (), *start.needed.values())
        if start.checkpoint and start.checkpoint.packed:
            yield start.checkpoint.packed
        if start.tree:
            yield start.tree
            if with_tree:
                yield from read_tree(self._config.store, start.tree.digest)
