"""Files by hash between two hosts. The one that lacks a file asks for it, a few pieces at a time."""

import hashlib
import itertools
import os
import re
from collections.abc import Callable, Iterable

from msgspec import Struct

from covey.files.blobs import BlobWriter, blob_path, has_blob
from covey.model.attempt import FileEntry
from covey.protocol.worker import FetchChunk, FileChunk

CHUNK_BYTES = 1 << 19
TRIES = 3
_MAX_READ_AGAIN = 64 << 20
_WINDOW_BYTES = 4 * CHUNK_BYTES
_WINDOW_PIECES = 256


class _Incoming(Struct, eq=False):
    digest: str
    size: int
    tries: int = 1
    asked: int = 0
    file: BlobWriter | None = None


class FileTransfers:
    def __init__(
        self,
        state: bytes,
        send: Callable[[FetchChunk | FileChunk], object],
        source: Callable[[str], bytes | None],
        on_end: Callable[[str, OSError | None], object],
    ) -> None:
        """`source` gives the path of a content that the other side may have. `on_end` gets each fetched digest."""
        self._state = state
        self._send = send
        self._source = source
        self._on_end = on_end
        self._incoming: dict[str, _Incoming] = {}
        self._unasked: dict[str, _Incoming] = {}
        self._asked: dict[int, tuple[_Incoming, int]] = {}
        self._sound: set[str] = set()
        self._tickets = itertools.count()
        self._in_flight = 0
        self.moved = self.due_here = self.due_there = 0

    def fetch(self, files: Iterable[FileEntry]) -> set[str]:
        """Returns the digests that are not here yet."""
        missing = set()
        for file in files:
            if not (digest := file.digest) or not re.fullmatch("[0-9a-f]{64}", digest):
                continue
            if digest not in self._incoming:
                if self._has(digest, file.size):
                    continue
                self._begin(_Incoming(digest, file.size))
            missing.add(digest)
        self._ask()
        return missing

    def _has(self, digest: str, size: int) -> bool:
        """A large one is not read again, which could take longer than the lease."""
        if not has_blob(self._state, digest, size):
            return False
        if digest not in self._sound and size <= _MAX_READ_AGAIN:
            with open(path := blob_path(self._state, digest), "rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != digest:
                    os.unlink(path)
                    return False
            self._sound.add(digest)
        return True

    def keep_only(self, digests: set[str]) -> None:
        for digest in self._incoming.keys() - digests:
            self._forget(self._incoming[digest])

    def on_fetch(self, fetch: FetchChunk) -> None:
        try:
            if not (path := self._source(fetch.digest)):
                raise OSError(0, "it was not offered")
            with open(path, "rb", buffering=0) as file:
                chunk = FileChunk(fetch.ticket, os.pread(file.fileno(), min(fetch.size, CHUNK_BYTES), fetch.offset))
        except OSError as error:
            chunk = FileChunk(fetch.ticket, b"", error.strerror or "it cannot be read")
        self.moved += len(chunk.data)
        self.due_there = fetch.due
        self._send(chunk)

    def on_chunk(self, chunk: FileChunk) -> None:
        incoming, size = self._asked.pop(chunk.ticket)
        self._in_flight -= size
        if self._incoming.get(incoming.digest) is incoming:
            try:
                self._take(incoming, chunk, size)
            except OSError as error:
                self._forget(incoming)
                if incoming.tries < TRIES:
                    self._begin(_Incoming(incoming.digest, incoming.size, incoming.tries + 1))
                else:
                    self._on_end(incoming.digest, error)
        self._ask()

    def _take(self, incoming: _Incoming, chunk: FileChunk, size: int) -> None:
        if chunk.problem or len(chunk.data) != size:
            raise OSError(0, chunk.problem or "it changed while it was being sent")
        file = incoming.file = incoming.file or BlobWriter(self._state)
        file.write(chunk.data)
        self.moved += size
        if file.size == incoming.size:
            if file.digest() != incoming.digest:
                raise OSError(0, "it changed while it was being sent")
            file.keep()
            self._forget(incoming)
            self._on_end(incoming.digest, None)

    def _begin(self, incoming: _Incoming) -> None:
        self._incoming[incoming.digest] = self._unasked[incoming.digest] = incoming
        self.due_here += incoming.size

    def _forget(self, incoming: _Incoming) -> None:
        del self._incoming[incoming.digest]
        self._unasked.pop(incoming.digest, None)
        self.due_here -= incoming.size - incoming.asked
        if incoming.file:
            incoming.file.close()

    def _ask(self) -> None:
        """In turns among the first few, so that a large file holds up no small one."""
        while self._unasked:
            for incoming in list(itertools.islice(self._unasked.values(), 16)):
                if self._in_flight >= _WINDOW_BYTES or len(self._asked) >= _WINDOW_PIECES:
                    return
                size = min(CHUNK_BYTES, incoming.size - incoming.asked)
                ticket = next(self._tickets)
                self._asked[ticket] = incoming, size
                self._in_flight += size
                self.due_here -= size
                self._send(FetchChunk(ticket, incoming.digest, incoming.asked, size, self.due_here))
                incoming.asked += size
                if incoming.asked == incoming.size:
                    del self._unasked[incoming.digest]
