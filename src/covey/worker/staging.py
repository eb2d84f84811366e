"""Holds a worker's tasks back until their files have come."""

import itertools
import time
from collections.abc import Callable, Iterator

from covey.files.blobs import blob_path
from covey.files.transfers import FileTransfers
from covey.model.attempt import Attempt, FileEntry
from covey.model.errors import RunError
from covey.model.text import escape_surrogates, to_text
from covey.model.verdict import Verdict
from covey.protocol.slot import AttemptFinished, ReturnPrefetched, SlotConfig, SlotOrder, StartTask, TasksReturned
from covey.protocol.worker import FetchChunk, FileChunk
from covey.worker.slots import SlotPool


class Staging:
    def __init__(
        self,
        slots: SlotPool,
        settings: SlotConfig,
        say: Callable[[FetchChunk | FileChunk | AttemptFinished | TasksReturned], object],
    ) -> None:
        self._slots = slots
        self._settings = settings
        self._say = say
        self._waiting: dict[int, list[tuple[StartTask, set[str]]]] = {}
        self.transfers = FileTransfers(
            settings.state, say, lambda digest: blob_path(settings.state, digest), self._on_end
        )

    def send(self, slot: int, order: SlotOrder) -> None:
        if not isinstance(order, StartTask):
            self._slots.send(slot, order)
            # As a slot does at any order. A recall leaves the slot its first task, though.
            spared = int(isinstance(order, ReturnPrefetched) and not self._slots.lines.get(slot))
            if returned := self._waiting.get(slot, [])[spared:]:
                del self._waiting[slot][spared:]
                self._say(TasksReturned(slot, [start.task.id for start, _ in returned]))
                self._start_what_is_ready()
                self._drop_unwanted_files()
        elif order.files is None and not order.needed and slot not in self._waiting:
            self._slots.send(slot, order)
        else:
            self._waiting.setdefault(slot, []).append((order, self.transfers.fetch(_files(order))))
            self._start_what_is_ready()

    def _on_end(self, digest: str, error: OSError | None) -> None:
        if error and error.errno:  # this host's disk, and not the file
            raise RunError(f"cannot keep files in {to_text(self._settings.state)}: {error.strerror}")
        for slot, line in self._waiting.items():
            for start, missing in [entry for entry in line if digest in entry[1]]:
                missing.remove(digest)
                if error:
                    line.remove((start, missing))
                    path = next(file.path for file in _files(start) if file.digest == digest)
                    reason = escape_surrogates(f"cannot ship {to_text(path)}: {error.strerror}")
                    attempt = Attempt(start.attempt, Verdict.ERROR, reason, self._settings.worker, slot, time.time())
                    self._say(AttemptFinished(start.task.id, attempt))
        self._start_what_is_ready()

    def _start_what_is_ready(self) -> None:
        for slot, line in list(self._waiting.items()):
            while line and not line[0][1]:
                self._slots.send(slot, line.pop(0)[0])
            if not line:
                del self._waiting[slot]

    def _drop_unwanted_files(self) -> None:
        lines = self._waiting.values()
        self.transfers.keep_only({digest for line in lines for _, missing in line for digest in missing})


def _files(start: StartTask) -> Iterator[FileEntry]:
    return itertools.chain(start.files or (), *start.needed.values())
