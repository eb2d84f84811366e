"""Copies blobs between a coordinator and an agent. The side that lacks a blob asks for it, a few chunks at a time."""

import itertools
import os
from collections.abc import Callable, Iterable

from msgspec import Struct

from covey.files.blobs import BlobWriter, has_blob, is_digest, remove_if_damaged
from covey.model.attempt import FileEntry
from covey.protocol.worker import FetchChunk, FileChunk

CHUNK_BYTES = 1 << 19
_MAX_TRIES = 3
_MAX_VERIFIED_BYTES = 64 << 20
_WINDOW_BYTES = 4 * CHUNK_BYTES
_WINDOW_CHUNKS = 256


class _Download(Struct, eq=False):
    """A blob that is on its way here."""

    digest: str
    size: int
    tries: int = 1
    requested: int = 0
    file: BlobWriter | None = None


class FileTransfers:
    """One side of the transfers on one connection."""

    def __init__(
        self,
        store: bytes,
        send: Callable[[FetchChunk | FileChunk], object],
        source: Callable[[str], bytes | None],
        on_end: Callable[[str, OSError | None], object],
    ) -> None:
        """`source` gives the path of a blob that the other side may fetch. `on_end` is called as a download ends."""
        self._store = store
        self._send = send
        self._source = source
        self._on_end = on_end
        self._downloads: dict[str, _Download] = {}
        self._unrequested: dict[str, _Download] = {}
        self._requests: dict[int, tuple[_Download, int]] = {}
        self._verified: set[str] = set()
        self._request_numbers = itertools.count()
        self._in_flight = 0
        self.moved = 0  # the bytes sent and received so far
        self.due_here = 0  # the bytes that this side has yet to request
        self.due_there = 0  # and those that the other side has, as it last said

    def fetch(self, files: Iterable[FileEntry]) -> set[str]:
        """Starts to fetch these files, and returns the digests that are not here yet."""
        missing = set()
        for file in files:
            digest = file.digest
            if not is_digest(digest):
                continue
            if digest not in self._downloads:
                if self._has_blob(digest, file.size):
                    continue
                self._begin(_Download(digest, file.size))
            missing.add(digest)
        self._request_chunks()
        return missing

    def _has_blob(self, digest: str, size: int) -> bool:
        """Says whether a blob is here. A large one is not read, which could outlast the heartbeat timeout."""
        if not has_blob(self._store, digest, size):
            return False
        if digest not in self._verified and size <= _MAX_VERIFIED_BYTES:
            if remove_if_damaged(self._store, digest):
                return False
            self._verified.add(digest)
        return True

    def cancel_except(self, digests: set[str]) -> None:
        for digest in self._downloads.keys() - digests:
            self._drop(self._downloads[digest])

    def on_fetch(self, fetch: FetchChunk) -> None:
        try:
            path = self._source(fetch.digest)
            if not path:
                raise OSError(0, "it was not offered")
            with open(path, "rb", buffering=0) as file:
                chunk = FileChunk(fetch.request, os.pread(file.fileno(), min(fetch.size, CHUNK_BYTES), fetch.offset))
        except OSError as error:
            chunk = FileChunk(fetch.request, b"", error.strerror or "it cannot be read")
        self.moved += len(chunk.data)
        self.due_there = fetch.due
        self._send(chunk)

    def on_chunk(self, chunk: FileChunk) -> None:
        download, size = self._requests.pop(chunk.request)
        self._in_flight -= size
        if self._downloads.get(download.digest) is download:
            try:
                self._write_chunk(download, chunk, size)
            except OSError as error:
                self._drop(download)
                if download.tries < _MAX_TRIES:
                    self._begin(_Download(download.digest, download.size, download.tries + 1))
                else:
                    self._on_end(download.digest, error)
        self._request_chunks()

    def _write_chunk(self, download: _Download, chunk: FileChunk, size: int) -> None:
        if chunk.problem or len(chunk.data) != size:
            raise OSError(0, chunk.problem or "it changed while it was being sent")
        file = download.file = download.file or BlobWriter(self._store)
        file.write(chunk.data)
        self.moved += size
        if file.size == download.size:
            if file.digest() != download.digest:
                raise OSError(0, "it changed while it was being sent")
            file.commit()
            self._drop(download)
            self._on_end(download.digest, None)

    def _begin(self, download: _Download) -> None:
        self._downloads[download.digest] = self._unrequested[download.digest] = download
        self.due_here += download.size

    def _drop(self, download: _Download) -> None:
        del self._downloads[download.digest]
        self._unrequested.pop(download.digest, None)
        self.due_here -= download.size - download.requested
        if download.file:
            download.file.close()

    def _request_chunks(self) -> None:
        """Requests chunks of the first few downloads in turn, so that a large one holds up no small one."""
        while self._unrequested:
            for download in list(itertools.islice(self._unrequested.values(), 16)):
                if self._in_flight >= _WINDOW_BYTES or len(self._requests) >= _WINDOW_CHUNKS:
                    return
                size = min(CHUNK_BYTES, download.size - download.requested)
                request = next(self._request_numbers)
                self._requests[request] = download, size
                self._in_flight += size
                self.due_here -= size
                self._send(FetchChunk(request, download.digest, download.requested, size, self.due_here))
                download.requested += size
                if download.requested == download.size:
                    del self._unrequested[download.digest]
